"""The interior-point method for SparseMAP on chains, against Frank-Wolfe and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from fysolve.solvers.frank_wolfe import FrankWolfeSolver

LENGTH, TAG_COUNT = 40, 6


@pytest.fixture
def no_fallback(monkeypatch):
    """Fail if an instance falls back to an unbounded Frank-Wolfe solve."""
    monkeypatch.delattr(FrankWolfeSolver, "predict")


def make_case(name):
    rng = np.random.default_rng(0)
    unary, transitions = (
        0.1 * rng.normal(size=(2, LENGTH, TAG_COUNT)),
        0.1 * rng.normal(size=(6, 6)),
    )
    chain, gamma = fy.Chain(), 1.0
    if name == "by-position":
        transitions = 0.1 * rng.normal(size=(2, LENGTH - 1, TAG_COUNT, TAG_COUNT))
    elif name == "mask":
        chain = fy.Chain(mask=rng.random((2, LENGTH)) < 0.9)
    elif name in ("forbidden", "finite-mask"):
        value = -np.inf if name == "forbidden" else -1e9
        unary[:, ::7, 1], transitions[[0, 2, 3, 4, 5], 2] = value, value
    elif name == "gamma":
        unary, transitions, gamma = 1e-6 * unary, 1e-6 * transitions, 1e-6
    elif name == "mixed-batch":
        unary[0] *= 30
    elif name == "tiny":
        unary, transitions = 1e-2 * unary, 1e-2 * transitions
    return (unary, transitions), chain, fy.SquaredL2(gamma)


@pytest.mark.parametrize(
    "name",
    ["shared", "by-position", "mask", "forbidden", "finite-mask", "gamma", "mixed-batch", "tiny"],
)
def test_prediction_and_derivative_match_frank_wolfe(name, no_fallback):
    theta, chain, omega = make_case(name)
    expected = fy.frank_wolfe(theta, chain, omega, tol=0)
    mu, vjp = fy.predict_and_vjp(theta, chain, omega)
    g = tuple(np.random.default_rng(1).normal(size=part.shape) for part in mu)
    for actual_part, expected_part in zip(mu, expected.mu):
        assert_allclose(actual_part, expected_part, atol=1e-8)
    assert_array_equal(mu[0] > 0, expected.mu[0] > 1e-12)
    for actual_part, expected_part in zip(vjp(g), expected.vjp(g)):
        assert_allclose(omega.gamma * actual_part, omega.gamma * expected_part, atol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-6, 0.01])
def test_zero_transitions_give_sparsemax_and_its_derivative(scale, no_fallback):
    unary, g = np.random.default_rng(0).normal(size=(2, 100, 20))
    mu, vjp = fy.predict_and_vjp((scale * unary, np.zeros((20, 20))), fy.Chain())
    expected, expected_vjp = fy.predict_and_vjp(scale * unary, fy.Simplex())
    assert_allclose(mu[0], expected, atol=1e-10)
    assert_allclose(vjp((g, None))[0], expected_vjp(g), atol=1e-9)


@pytest.mark.parametrize("has_ties", [False, True])
def test_long_chain_has_a_small_gap(has_ties, no_fallback):
    rng = np.random.default_rng(0)
    unary, transitions = rng.normal(size=(1500, 9)), rng.normal(size=(9, 9))
    unary, transitions = (0.25 * (np.rint(x) if has_ties else x) for x in (unary, transitions))
    tags, counts = fy.predict((unary, transitions), fy.Chain())
    best = (scores := unary - tags)[0]
    for row in scores[1:]:
        best = (best[:, None] + transitions).max(axis=0) + row
    assert abs(best.max() - np.sum(scores * tags) - np.sum(transitions * counts)) < 1e-9
    assert_allclose(counts.sum(axis=1), tags[:-1].sum(axis=0), atol=1e-9)


def test_unavoidable_finite_mask_falls_back_to_frank_wolfe():
    (unary, transitions), chain, _ = make_case("shared")
    expected = fy.frank_wolfe((unary * (np.arange(LENGTH) != 3)[:, None], transitions), chain)
    unary[:, 3] = -1e9
    assert_allclose(fy.predict((unary, transitions), chain)[0], expected.mu[0], atol=1e-7)
