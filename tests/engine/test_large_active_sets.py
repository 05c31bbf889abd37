"""Sparse iterations, diagonal factors, and merging under a lowered memory budget."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from fysolve._kernels.frank_wolfe import active_set_batch

BUDGET = 48


@pytest.fixture
def low_budget(monkeypatch):
    monkeypatch.setattr(active_set_batch, "MAX_VERTICES", BUDGET)


def make_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def maximize_on_l1_ball(scores):
    index = np.abs(scores).argmax()
    return np.where(np.arange(len(scores)) == index, np.sign(scores), 0)


MERGED_CASES = {
    "cube": (make_normal(400), fy.Cube(), fy.SquaredL2()),
    "budget": (0.1 * make_normal(400), fy.Budget(3, 3), fy.SquaredL2()),
    "birkhoff": (0.1 * make_normal(10, 10), fy.Birkhoff(), fy.SquaredL2()),
    "entropy": (make_normal(200), fy.Cube(), fy.BinaryEntropy()),
}


@pytest.mark.parametrize("oracle", [fy.Simplex(), fy.Budget(2, 2), fy.Budget(0, 1)], ids=repr)
@pytest.mark.parametrize("scale", [1e-3, 3e-2])  # the support outgrows its tracking, or does not
def test_sparse_iterations_match_closed_form(oracle, scale):
    theta = scale * make_normal(2100)
    theta[::7] = -np.inf
    solution = fy.frank_wolfe(theta, oracle, tol=0)
    assert_allclose(solution.mu, fy.predict(theta, oracle), atol=1e-10)
    resumed = fy.frank_wolfe(theta * 1.1, oracle, tol=0, warm_start=solution)
    assert_allclose(resumed.mu, fy.predict(theta * 1.1, oracle), atol=1e-10)


def test_user_oracle_may_keep_its_scores():
    theta, queries = 0.1 * make_normal(3000), []
    fy.frank_wolfe(theta, lambda scores: queries.append(scores) or fy.Simplex()(scores))
    assert len({query.tobytes() for query in queries}) == len(queries) > 10


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Shannon(), fy.Tsallis(1.5)], ids=repr)
def test_disjoint_vertices_are_not_merged(low_budget, omega):
    theta, g = 0.01 * make_normal(300), make_normal(300, seed=1)
    solution = fy.frank_wolfe(theta, fy.Simplex(), omega)
    mu, vjp = fy.predict_and_vjp(theta, fy.Simplex(), omega)
    assert not solution.is_merged
    assert_array_equal(np.sort(solution.structures), np.flatnonzero(mu))
    assert_allclose(solution.mu, mu, atol=1e-7)
    assert_allclose(solution.vjp(g), vjp(g), atol=1e-6)


def test_overlapping_vertex_after_disjoint_ones():
    theta = make_normal(100)
    theta *= 0.99 / np.abs(theta).sum()
    assert_allclose(fy.frank_wolfe(theta, maximize_on_l1_ball).mu, theta, atol=1e-9)


@pytest.mark.parametrize("case", MERGED_CASES)
def test_merged_solution_is_certified(low_budget, case):
    theta, oracle, omega = MERGED_CASES[case]
    solution = fy.frank_wolfe(theta, oracle, omega)
    expected = fy.predict(theta, oracle, omega)
    assert solution.is_merged and solution.converged and len(solution.weights) <= 1.5 * BUDGET
    assert np.vdot(theta, expected) - omega(expected) <= solution.value + solution.gap + 1e-12
    assert_allclose(solution.mu, expected, atol=1e-4)
    assert_allclose(np.tensordot(solution.weights, solution.vertices, 1), solution.mu, atol=1e-14)
    assert_allclose(fy.predict(solution.vertices, oracle), solution.vertices, atol=1e-8)

    resumed = fy.frank_wolfe(theta * 1.01, oracle, omega, warm_start=solution)
    assert resumed.is_merged
    assert_allclose(resumed.mu, fy.predict(theta * 1.01, oracle, omega), atol=1e-4)
    with pytest.raises(AttributeError, match="merged"):
        resumed.structures  # noqa: B018


@pytest.mark.parametrize("case", MERGED_CASES)
def test_vjp_of_merged_solution(low_budget, case):
    theta, oracle, omega = MERGED_CASES[case]
    g = make_normal(*theta.shape, seed=1)
    expected = fy.predict_and_vjp(theta, oracle, omega)[1](g)
    assert_allclose(fy.frank_wolfe(theta, oracle, omega).vjp(g), expected, atol=1e-4)


def test_merging_keeps_linear_parts(monkeypatch):
    theta = 0.2 * make_normal(2, 12, 5), 0.01 * make_normal(5, 5)
    expected = fy.frank_wolfe(theta, fy.Chain())
    monkeypatch.setattr(active_set_batch, "MAX_VERTICES", 20)  # so low that it must grow
    solution = fy.frank_wolfe(theta, fy.Chain())
    assert solution.is_merged.all()
    assert (expected.value <= solution.value + solution.gap + 1e-12).all()
    assert_allclose(solution.value, expected.value, atol=1e-8)
    assert_allclose(solution.mu[1].sum(axis=(1, 2)), 11)


def test_entry_budget_bounds_the_vertices(monkeypatch):
    monkeypatch.setattr(active_set_batch, "MAX_ENTRIES", 6000)
    theta = make_normal(400)
    solution = fy.frank_wolfe(theta, fy.Cube())
    assert solution.is_merged and np.count_nonzero(solution.vertices) < 8000
    assert_allclose(solution.mu, theta.clip(0, 1), atol=1e-6)


def test_vjp_on_tied_face_beyond_budget(low_budget):
    g = make_normal(200)
    solution = fy.frank_wolfe(np.full(200, 0.5), fy.Cube())
    assert not solution.is_merged
    assert_allclose(solution.vjp(g), g, atol=1e-5)
