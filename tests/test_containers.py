"""Masked arrays, nullable pandas objects and sparse arrays, in every entry point."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
import fysolve.jax as fyj
import fysolve.torch as fyt
from fysolve.maps import entmax_loss_and_grad, entmax_vjp

SCORES = np.array([[1.0, 0.5, 3.0], [0.0, 4.0, 0.25], [2.0, 1.0, 1.5]])
MASK = SCORES > 2.5
LABELS = np.array([0, 2, 1])
TARGET = np.eye(3)[LABELS]
TRANSITIONS = np.eye(3) / 2


def find_best_class(scores):
    return np.eye(3)[scores.argmax()]


SCORE_FUNCTIONS = {
    "softmax": fy.softmax,
    "sparsemax": fy.sparsemax,
    "entmax": lambda x: fy.entmax(x, axis=0),
    "project_simplex": lambda x: fy.project_simplex(x, 2),
    "entmax_loss_and_grad": lambda x: entmax_loss_and_grad(x, LABELS, 1.5)[1],
    "hungarian": fy.hungarian,
    "viterbi unary": lambda x: fy.viterbi(x, TRANSITIONS),
    "viterbi transitions": lambda x: fy.viterbi(TRANSITIONS, x),
    "Tree": fy.Tree(),
    "Budget": fy.Budget(1, 2),
    "Hull": fy.Hull(np.eye(3)),
    "LinearProgram": fy.LinearProgram((np.ones((1, 3)), 1, 1)),
    "Oracle": fy.Oracle(find_best_class, 1),
    "Oracle second part": lambda x: fy.Oracle(lambda s: (s[0] > 0, s[1] > 0), (1, 2))((LABELS, x))[
        1
    ],
    "function": lambda x: fy.predict(x, lambda scores: scores > 0),
    "predict": lambda x: fy.predict(x, fy.Birkhoff()),
    "predict unary": lambda x: fy.predict((x, TRANSITIONS), fy.Chain(), fy.Gibbs())[0],
    "predict transitions": lambda x: fy.predict((TRANSITIONS, x), fy.Chain())[1],
    "predict_and_vjp": lambda x: fy.predict_and_vjp(x, fy.Simplex())[1](SCORES),
    "frank_wolfe": lambda x: fy.frank_wolfe(x, fy.Simplex()).mu,
    "fy_loss": lambda x: fy.fy_loss(x, TARGET, fy.Cube()),
    "fy_loss_and_grad": lambda x: fy.fy_loss_and_grad(x, LABELS, fy.Simplex(), cost="hamming")[1],
    "decode": lambda x: fy.decode(fy.softmax(SCORES), fy.Simplex(), x),
    "torch.sparsemax": fyt.sparsemax,
    "torch.predict": lambda x: fyt.predict(x, fy.Birkhoff()),
    "torch.entmax_loss": lambda x: fyt.entmax_loss(x, LABELS),
    "jax.sparsemax": fyj.sparsemax,
    "jax.fy_loss": lambda x: fyj.fy_loss(x, LABELS, fy.Simplex()),
}
MASKED_FORMS = {
    "array": lambda x: x,
    "list of rows": list,
    "nested lists": lambda x: [list(row) for row in x],
}
CONTAINERS = {
    "Float64": lambda x: pd.DataFrame(x, dtype="Float64"),
    "Int64 and Float64": lambda x: pd.DataFrame(x).convert_dtypes(),
    "list of series": lambda x: [pd.Series(row, dtype="Float64") for row in x],
    "csr_array": scipy.sparse.csr_array,
    "coo_matrix": scipy.sparse.coo_matrix,
    "dok_array": scipy.sparse.dok_array,
    "empty mask": lambda x: np.ma.array(x, mask=False),
}


@pytest.mark.parametrize("form", MASKED_FORMS)
@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_masked_score_is_forbidden(name, form):
    function, masked = SCORE_FUNCTIONS[name], np.ma.array(SCORES, mask=MASK, copy=True)
    expected = function(np.where(MASK, -np.inf, SCORES))
    assert not np.allclose(expected, function(SCORES))
    assert_array_equal(function(MASKED_FORMS[form](masked)), expected)
    assert_array_equal(masked.data, SCORES)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_scores_are_converted(name, container):
    function = SCORE_FUNCTIONS[name]
    assert_array_equal(function(CONTAINERS[container](SCORES)), function(SCORES))


@pytest.mark.parametrize(
    "dtype, expected", [("f2", "f4"), ("f4", "f4"), (">f8", "f8"), ("u1", "f8"), ("?", "f8")]
)
def test_masked_scores_keep_their_precision(dtype, expected):
    actual = fy.softmax(np.ma.array([1, 1, 1], dtype, mask=[0, 1, 0]))
    assert type(actual) is np.ndarray and actual.dtype == expected
    assert_array_equal(actual, [0.5, 0, 0.5])


def test_masked_nan_is_not_read():
    scores = np.ma.masked_invalid([1.0, np.nan, np.inf])
    assert_array_equal(fy.predict(scores, fy.Simplex()), [1, 0, 0])


TARGET_FUNCTIONS = {
    "Simplex": lambda y: fy.fy_loss(SCORES, y, fy.Simplex()),
    "Birkhoff": lambda y: fy.fy_loss(SCORES, y, fy.Birkhoff()),
    "entmax_loss_and_grad": lambda y: entmax_loss_and_grad(SCORES, y, 2)[0],
    "torch.entmax_loss": lambda y: fyt.entmax_loss(torch.tensor(SCORES), y),
    "torch.fy_loss": lambda y: fyt.fy_loss(torch.tensor(SCORES), y, fy.Simplex()),
    "jax.entmax_loss": lambda y: fyj.entmax_loss(SCORES, y),
    "jax.fy_loss": lambda y: fyj.fy_loss(SCORES, y, fy.Simplex()),
}
TARGETS = {
    **{name: convert(TARGET) for name, convert in CONTAINERS.items()},
    "Int64 labels": pd.Series(LABELS, dtype="Int64"),
    "Float64 labels": pd.array(LABELS, dtype="Float64"),
    "categorical labels": pd.Series(LABELS, dtype="category"),
    "sparse labels": scipy.sparse.coo_array(LABELS),
    "boolean": pd.DataFrame(TARGET).astype("boolean"),
    "bool and float": pd.DataFrame(TARGET).astype({0: bool}),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TARGET_FUNCTIONS)
def test_targets_are_converted(name, target):
    function = TARGET_FUNCTIONS[name]
    assert_allclose(function(TARGETS[target]), function(LABELS), rtol=1e-6)


@pytest.mark.parametrize("container", CONTAINERS)
def test_vertices_and_tuple_targets_are_converted(container):
    convert = CONTAINERS[container]
    assert fy.Hull(convert(TARGET)) == fy.Hull(TARGET)
    assert_allclose(fy.predict(SCORES, lambda s: convert(1.0 * (s > 0))), SCORES.clip(0, 1))
    theta, y = (SCORES, TRANSITIONS), (TARGET, TARGET[:-1].T @ TARGET[1:])
    actual = fy.fy_loss(theta, tuple(map(convert, y)), fy.Chain())
    assert_allclose(actual, fy.fy_loss(theta, LABELS, fy.Chain()))


@pytest.mark.parametrize("dtype", ["Float32", "Int64", "boolean"])
def test_missing_value_is_nan(dtype):
    frame = pd.DataFrame([[1, 0], [pd.NA, 1]], dtype=dtype)
    assert_array_equal(fy.sparsemax(frame), [[1, 0], [np.nan, np.nan]])
    assert np.isnan(fy.sparsemax(frame[0])).all()
    with pytest.raises(ValueError, match="NaN"):
        fy.predict(frame, fy.Simplex())
    with pytest.raises(ValueError, match="NaN"):
        fy.fy_loss(np.zeros((2, 2)), frame, fy.Cube())
    with pytest.raises(ValueError, match="whole numbers"):
        fy.fy_loss(np.zeros((2, 2)), frame[0], fy.Simplex())


def mask_last_entry(values):
    masked = np.ma.array(values, mask=False, copy=True)
    masked[(-1,) * masked.ndim] = np.ma.masked
    return masked


OTHER_ARGUMENTS = {
    **{f"{name} labels": (function, LABELS) for name, function in TARGET_FUNCTIONS.items()},
    **{f"{name} target": (function, TARGET) for name, function in TARGET_FUNCTIONS.items()},
    "levels": (lambda y: fy.fy_loss(SCORES, y, fy.OrderSimplex()), LABELS),
    "Cube target": (lambda y: fy.fy_loss(SCORES, y, fy.Cube()), TARGET),
    "lengths": (lambda lengths: fy.Chain(lengths), [1, 2]),
    "mask": (lambda mask: fy.Chain(mask=mask), [True, True]),
    "torch lengths": (lambda n: fyt.predict(np.ones((2, 3, 3)), fy.Tree(n)), [1, 2]),
    "cotangent": (lambda g: fy.frank_wolfe(SCORES, fy.Simplex()).vjp(g), SCORES),
    "entmax cotangent": (lambda g: entmax_vjp(TARGET, g, 2), SCORES),
    "mu": (lambda mu: fy.decode(mu, fy.Simplex()), TARGET),
    "alpha": (lambda alpha: entmax_loss_and_grad(SCORES, LABELS, alpha), [1.5, 2, 2]),
    "class weights": (lambda w: fyt.entmax_loss(SCORES, LABELS, weight=w), [1.0, 2, 3]),
    "jax class weights": (lambda w: fyj.entmax_loss(SCORES, LABELS, weight=w), [1.0, 2, 3]),
    "Knapsack weights": (lambda weights: fy.Knapsack(weights, 2), [1, 2]),
    "Permutahedron weights": (fy.Permutahedron, [1, 2]),
    "Cube bounds": (lambda upper: fy.Cube(0, upper), [1, 2]),
    "constraint matrix": (lambda A: fy.LinearProgram((A, 0, 1)), TARGET),
    "constraint bounds": (lambda ub: fy.LinearProgram([(TARGET, 0, ub)]), [1, 2, 3]),
    "variable bounds": (lambda ub: fy.LinearProgram(None, (0, ub)), [1, 2]),
    "integrality": (lambda kinds: fy.LinearProgram(None, (0, 1), kinds), [0, 1]),
    "Hull vertices": (fy.Hull, TARGET),
    "args": (lambda data: fy.Oracle(find_best_class, 1, args=(data,)), [1, 2]),
}


@pytest.mark.parametrize("name", OTHER_ARGUMENTS)
def test_other_masked_argument_raises(name):
    function, values = OTHER_ARGUMENTS[name]
    function(np.ma.array(values, mask=False))
    with pytest.raises(ValueError, match="must have no masked entries, got 1"):
        function(mask_last_entry(values))


def test_masked_vertex_raises():
    with pytest.raises(fy.OracleError, match="masked"):
        fy.predict(SCORES[0], lambda scores: mask_last_entry(find_best_class(scores)))


def test_list_of_tracers_is_not_converted():
    actual = jax.jit(lambda x: fyj.sparsemax([x, 0.5]))(1.0)
    assert_allclose(actual, [0.75, 0.25])
