"""Rounding errors in targets and oracles, and masked entries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fysolve as fy
from fysolve.sklearn import FYClassifier, FYStructuredEstimator

X = np.random.default_rng(0).normal(size=(30, 4))
LABELS = X.argmax(axis=1)
SUBSETS = fy.Budget(2, 2)(X)


def perturb_entries(values, error):
    """Add a relative error, or an absolute one at 0, whose sign depends on the index."""
    noise = np.cos(np.arange(values.size)).reshape(values.shape)
    return values + error * noise * np.where(values == 0, 1, values)


@pytest.mark.parametrize("error", [1e-15, 1e-6])
@pytest.mark.parametrize(
    "oracle, y, kind",
    [
        (fy.Simplex(), LABELS, "labels"),
        (fy.Birkhoff(), X.argsort(), "labels"),
        (fy.Simplex(), np.eye(4)[LABELS], "binary"),
        (fy.Cube(), 1.0 * (X > 0), "binary"),
        (fy.Budget(2, 2), SUBSETS, "binary"),
        (fy.Oracle(fy.Budget(2, 2), 1), SUBSETS, "binary"),
        (fy.Permutahedron(), fy.Permutahedron()(X), "vertices"),
        (fy.Permutahedron([0, 0.3, 0.5, 0.9]), fy.Permutahedron([0, 0.3, 0.5, 0.9])(X), "vertices"),
    ],
)
def test_rounding_errors_in_targets_are_ignored(oracle, y, kind, error):
    exact = FYStructuredEstimator(oracle, tol=1e-2).fit(X, y)
    model = clone(exact).fit(X, perturb_entries(y, error))
    assert model.target_kind_ == kind
    assert_array_equal(model.predict(X), exact.predict(X))
    assert model.score(X, perturb_entries(y, error)) == exact.score(X, y)


def test_rounding_errors_in_sequence_tags_are_ignored():
    sequences, tags = np.split(X, [1, 10]), np.split(LABELS, [1, 10])
    rounded = [perturb_entries(values, 1e-6) for values in tags]
    model = FYStructuredEstimator(fy.Chain(), fy.Gibbs())
    expected = model.fit(sequences, tags).score(sequences, tags)
    assert model.fit(sequences, rounded).score(sequences, rounded) == expected


@pytest.mark.parametrize("error", [1e-15, 1e-6])
@pytest.mark.parametrize("kind", ["function", "Hull"])
def test_rounding_errors_in_vertices_are_ignored(kind, error):
    def find_subset(scores):
        return perturb_entries(fy.Budget(2, 2)(scores), error)

    hull = fy.Hull(perturb_entries(np.unique(SUBSETS, axis=0), error))
    oracle = hull if kind == "Hull" else find_subset
    y = np.array([oracle(scores) for scores in X])
    exact = FYStructuredEstimator(fy.Budget(2, 2), tol=1e-2).fit(X, SUBSETS)
    model = clone(exact).set_params(oracle=oracle).fit(X, y)
    assert model.target_kind_ == "binary"
    assert_array_equal(model.predict(X), exact.predict(X))
    assert model.score(X, y) == exact.score(X, SUBSETS)


def test_targets_in_small_units_are_not_rounded():
    oracle = fy.Oracle(lambda scores: 1e-9 * (scores > 0), 1)
    model = FYStructuredEstimator(oracle).fit(X, 1e-9 * fy.softmax(X))
    assert model.target_kind_ == "points"
    ranks = fy.Permutahedron(1e-9 * np.arange(4))
    model = FYStructuredEstimator(ranks).fit(X, ranks(X))
    assert model.target_kind_ == "vertices"
    assert model.score(X, model.predict(X)[:, ::-1]) == 0


def test_padding_does_not_change_the_target_kind():
    oracle, y = fy.Birkhoff(np.full((30, 2), 2)), np.full((30, 3, 3), -100.0)
    y[:, :2, :2] = fy.Birkhoff()(X.reshape(30, 2, 2))
    assert FYStructuredEstimator(oracle, tol=0.1).fit(X, y).target_kind_ == "binary"


def test_proportions_are_renormalized():
    exact, model = fy.softmax(X), FYStructuredEstimator(fy.Simplex(), tol=1e-9)
    expected = model.fit(X, exact).coef_
    assert_allclose(model.fit(X, 0.991 * exact).coef_, expected, atol=1e-7)


@pytest.mark.parametrize("model", [FYClassifier(), FYStructuredEstimator(fy.Simplex())])
@pytest.mark.parametrize("method", ["fit", "score"])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
def test_masked_entry_raises(model, method, name):
    arguments = {"X": X, "y": LABELS, "sample_weight": np.ones(30)}
    model = clone(model).fit(**arguments)
    arguments[name] = np.ma.array(arguments[name], copy=True)
    arguments[name][0] = np.ma.masked
    with pytest.raises(ValueError, match=f"{name} must have no masked entries"):
        getattr(model, method)(**arguments)


@pytest.mark.parametrize("method", ["fit", "score"])
@pytest.mark.parametrize("name", ["X", "y"])
def test_masked_entry_of_a_sequence_raises(method, name):
    arguments = {"X": np.split(X, [10]), "y": np.split(LABELS, [10])}
    model = FYStructuredEstimator(fy.Chain(), tol=1).fit(**arguments)
    arguments[name][1] = np.ma.masked_greater(arguments[name][1], 1)
    with pytest.raises(ValueError, match=f"{name} must have no masked entries"):
        getattr(model, method)(**arguments)
