"""Arrays of more than 2³¹ elements, whose last instances must match a separate call on them.

Run `python -m tests.large_arrays`. It needs 20 GB of memory, so CI skips it.
"""

from functools import partial

import numpy as np
import pytest

import fysolve as fy

SIZE = 2**31 + 2**20
TRANSITIONS = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)


def check_last_instances(name, function, shape):
    # Pages of zeros that are only read take no memory.
    scores = np.zeros(SIZE, np.float32).reshape(-1, *shape)
    scores[-3:] = np.random.default_rng(0).normal(size=(3, *shape))
    np.testing.assert_allclose(function(scores)[-3:], function(scores[-3:]), atol=1e-6)
    print(f"{name}: passed", flush=True)


def check_long_row():
    scores = np.zeros(SIZE, np.float32)
    scores[-2:] = 5.0, 5.5
    np.testing.assert_array_equal(fy.sparsemax(scores)[-3:], [0, 0.25, 0.75])
    print("sparsemax of one row: passed", flush=True)


def check_engine_limits():
    with pytest.raises(fy.ConvergenceError, match="limit of .* nonzeros"):
        fy.frank_wolfe(np.random.default_rng(0).random(4_000_000), fy.Cube())
    with pytest.raises(ValueError, match="limit"):
        fy.frank_wolfe(np.zeros(SIZE, np.float32), fy.Simplex())
    print("engine limits: passed", flush=True)


def main():
    check_engine_limits()
    check_last_instances("sparsemax", fy.sparsemax, (1024,))
    check_last_instances("entmax on short rows", partial(fy.entmax, alpha=1.3), (16,))
    check_last_instances("softmax on another axis", partial(fy.softmax, axis=1), (32, 32))
    check_long_row()
    check_last_instances("viterbi", partial(fy.viterbi, transitions=TRANSITIONS), (64, 16))
    check_last_instances("hungarian", fy.hungarian, (32, 32))
    labels = np.zeros(SIZE // 1024, int)
    check_last_instances(
        "the logistic loss",
        lambda x: fy.fy_loss(x, labels[: len(x)], fy.Simplex(), fy.Shannon()),
        (1024,),
    )
    check_last_instances("predict on Cube", partial(fy.predict, oracle=fy.Cube()), (1024,))


if __name__ == "__main__":
    main()
