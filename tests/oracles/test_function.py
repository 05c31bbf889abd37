import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy

THETA = np.random.default_rng(0).standard_normal((2, 3, 5))


def maximize_on_cube(scores):
    return scores > 0


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        np.ndarray.tolist,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.longdouble),
        lambda x: np.asfortranarray(x, np.uint8),
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    ],
)
@pytest.mark.parametrize("vectorized", [False, True])
def test_any_real_array_is_accepted(convert, vectorized):
    assert_array_equal(fy.Oracle(lambda s: convert(s > 0), 2, vectorized)(THETA), THETA > 0)


def test_function_may_retain_overwrite_and_reuse_arrays():
    buffer, received = np.empty(5), []

    def overwrite_and_reuse(scores, lower):
        received.append(scores)
        buffer[:] = np.where(scores > 0, 1, lower)
        scores[:] = lower[:] = len(received)
        return buffer

    oracle = fy.Oracle(overwrite_and_reuse, 1, args=(np.zeros((2, 3, 5)),))
    assert_allclose(fy.predict(THETA, oracle), THETA.clip(0, 1), atol=1e-12)
    assert [scores[0] for scores in received] == list(range(1, len(received) + 1))


@pytest.mark.parametrize("vectorized", [False, True])
def test_args_are_sliced_per_instance(vectorized):
    upper_bounds = np.arange(1, 7).reshape(2, 3) / 4
    oracle = fy.Oracle(lambda s, upper: ((s > 0).T * upper).T, 1, vectorized, (upper_bounds,))
    assert_allclose(fy.predict(THETA, oracle), THETA.clip(0, upper_bounds[..., None]), atol=1e-12)


def test_args_may_hold_objects():
    allowed = np.array([{0}, {1, 2}])
    oracle = fy.Oracle(lambda s, a: np.eye(3)[max(a, key=s.__getitem__)], 1, args=(allowed,))
    assert_array_equal(oracle([[0, 1, 2], [5, 2, 1]]), [[1, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize("vectorized", [False, True])
def test_tuples_shared_parts_scalars_and_empty_batches(vectorized):
    oracle = fy.Oracle(lambda parts: [part > 0 for part in parts], (1, 1, 0), vectorized)
    first, shared, scalar = oracle((THETA, np.float32([1, -1]), THETA[..., 0]))
    assert_array_equal(first, THETA > 0)
    assert_array_equal(shared, np.broadcast_to([1, 0], (2, 3, 2)))
    assert_array_equal(scalar, THETA[..., 0] > 0)
    assert fy.Oracle(lambda s: 1 / 0, 1, vectorized)(THETA[:0]).shape == (0, 3, 5)
    assert_array_equal(fy.Oracle(maximize_on_cube, 0, vectorized)([1, -1]), [1, 0])


@pytest.mark.parametrize(
    "output, message",
    [
        (None, "None"),
        (np.zeros(3), "shape"),
        (np.zeros((1, 2)), "shape"),
        ([[1], [1, 2]], "no array"),
        (np.zeros(2, complex), "complex"),
        (np.array([np.nan, 0]), "NaN"),
        ([np.inf, 0], "infinity"),
    ],
)
def test_invalid_output_raises(output, message):
    with pytest.raises(fy.OracleError, match=message):
        fy.frank_wolfe([1, 2], lambda s: output)


def test_vertex_with_forbidden_coordinate_raises():
    with pytest.raises(ValueError, match=r"instance 1: .* -inf forbids"):
        fy.Oracle(np.ones_like, 1)([[1, 2], [1, -np.inf]])


def test_pickle_and_deepcopy():
    oracle = fy.Oracle(maximize_on_cube, 1, args=([1, 2],))
    assert pickle.loads(pickle.dumps(oracle)) == copy.deepcopy(oracle) == oracle
