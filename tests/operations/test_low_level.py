"""A `scipy.LowLevelCallable` works in the frameworks wherever a Python oracle does."""

import copy
import ctypes

import numpy as np
import pytest
from scipy import LowLevelCallable

import fysolve as fy

DOUBLES, VOID = ctypes.POINTER(ctypes.c_double), ctypes.c_void_p
SIZES, VOIDS = ctypes.POINTER(ctypes.c_ssize_t), ctypes.POINTER(VOID)


@ctypes.CFUNCTYPE(ctypes.c_int, DOUBLES, DOUBLES, ctypes.c_ssize_t, VOID)
def maximize_simplex(scores, vertex, size, user_data):
    vertex[np.argmax(scores[:size])] = 1
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int, DOUBLES, DOUBLES, SIZES, VOIDS, VOID)
def maximize_scaled_simplex(scores, vertex, shape, args, user_data):
    vertex[np.argmax(scores[: shape[0]])] = ctypes.cast(args[0], DOUBLES)[0]
    return 0


FLAT_CALLBACK, SHAPED_CALLBACK = (
    LowLevelCallable(maximize_simplex),
    LowLevelCallable(maximize_scaled_simplex),
)
PREBUILT_ORACLE = fy.Oracle(SHAPED_CALLBACK, 1, args=(2.0,))
# Each takes one row of scores, and a radius of 2.
PREDICTORS = {
    "unwrapped": lambda lib, x, radius: 2 * lib.predict(x / 2, FLAT_CALLBACK),
    "wrapped": lambda lib, x, radius: 2 * lib.predict(x / 2, fy.Oracle(FLAT_CALLBACK, 1)),
    "constant args": lambda lib, x, radius: lib.predict(x, PREBUILT_ORACLE),
    "traced args": lambda lib, x, radius: lib.predict(
        x, fy.Oracle(SHAPED_CALLBACK, 1, args=(radius,))
    ),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_transforms(framework, rng, assert_close, name):
    x, radii = rng.normal(size=(2, 3)), np.full(2, 2.0)
    expected, vjp = fy.predict_and_vjp(x / 2, fy.Simplex())

    def predict(x, radius):
        return PREDICTORS[name](framework.lib, x, radius)

    gradient = framework.grad(lambda x, radius: predict(x, radius)[0])
    assert_close(framework(framework.vmap(predict), x, radii), 2 * expected)
    assert_close(framework(gradient, x[0], radii[0]), vjp(np.eye(3)[[0, 0]])[0])
    assert_close(framework(framework.vmap(gradient), x, radii), vjp(np.eye(3)[[0, 0]]))
    if framework.raises_when_traced:
        framework.xp.compiler.reset()
        compiled = framework.xp.compile(predict, backend="aot_eager")
    else:
        compiled = framework.jit(predict)
    assert_close(framework(compiled, x[0], radii[0]), 2 * expected[0])


@pytest.mark.parametrize(
    "oracle", [FLAT_CALLBACK, fy.Oracle(FLAT_CALLBACK, 1)], ids=["unwrapped", "wrapped"]
)
def test_modules_copy_print_and_compile(oracle):
    torch, fyt = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    torch.compiler.reset()
    x, y = torch.tensor([1.0, 0.5]), torch.tensor([0.0, 1.0])
    layer, loss = copy.deepcopy((fyt.Predict(oracle), fyt.FYLoss(oracle)))
    assert "LowLevelCallable" in repr(layer) and layer.oracle == oracle
    assert torch.compile(layer, backend="aot_eager")(x).tolist() == [0.75, 0.25]
    assert torch.compile(loss, backend="aot_eager")(x, y) == 0.5625


def test_oracles_of_one_function_are_equal():
    assert fy.Oracle(LowLevelCallable(maximize_simplex), 1) == fy.Oracle(FLAT_CALLBACK, 1)
    assert fy.Oracle(SHAPED_CALLBACK, 1) != fy.Oracle(FLAT_CALLBACK, 1)
    assert fy.Oracle(LowLevelCallable(maximize_simplex, VOID(8)), 1) != fy.Oracle(FLAT_CALLBACK, 1)
