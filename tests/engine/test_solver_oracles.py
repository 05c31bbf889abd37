"""Oracles that are real solvers: with tolerances, and with limits on the signs of their scores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, milp

import fysolve as fy
from tests.regularizer_formulas import FORMULAS

# The constraints of a transportation problem with 3 sources and 4 sinks.
MARGINAL_CONSTRAINTS = np.vstack([np.kron(np.eye(3), np.ones(4)), np.tile(np.eye(4), 3)])


def maximize_on_simplex(scores):
    return np.eye(len(scores))[scores.argmax()]


@pytest.mark.parametrize("unit", [1e-8, 1, 1e4])
def test_linprog_oracle_is_scale_invariant(unit):
    rng = np.random.default_rng(0)
    theta, g = rng.normal(size=(2, 4, 4))
    constraints = np.vstack([np.kron(np.eye(4), np.ones(4)), np.tile(np.eye(4), 4)])

    def maximize(scores):
        return linprog(-scores.ravel(), A_eq=constraints, b_eq=np.ones(8)).x.reshape(4, 4)

    expected, vjp = fy.predict_and_vjp(theta, fy.Birkhoff())
    solution = fy.frank_wolfe(unit * theta, maximize, fy.SquaredL2(unit))
    assert_allclose(solution.mu, expected, atol=1e-6)
    assert_allclose(unit * solution.vjp(g), vjp(g), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_linprog_rounding_with_large_marginals(seed):
    rng = np.random.default_rng(seed)
    supply, theta = rng.uniform(1e3, 9e3, 3), -rng.uniform(1, 10, 12)
    b = np.r_[supply, rng.dirichlet(np.full(4, 5)) * supply.sum()]
    actual = fy.predict(theta, lambda scores: linprog(-scores, A_eq=MARGINAL_CONSTRAINTS, b_eq=b).x)
    assert_allclose(
        actual, fy.predict(theta, fy.LinearProgram((MARGINAL_CONSTRAINTS, b, b))), atol=1e-4
    )


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Tsallis(1.5), fy.Zero()])
@pytest.mark.parametrize("tolerance", [1e-12, 1e-7, 1e-4])
def test_suboptimality_within_tolerance_is_accepted(omega, tolerance):
    def maximize(scores):
        """The worst vertex within a relative `tolerance` of the best."""
        is_acceptable = scores >= scores.max() - tolerance * abs(scores.max())
        return maximize_on_simplex(np.where(is_acceptable, -scores, -np.inf))

    for seed in range(10):
        theta = 10 + np.random.default_rng(seed).normal(size=30) / 100
        solution, exact = (
            fy.frank_wolfe(theta, maximize, omega),
            fy.frank_wolfe(theta, fy.Simplex(), omega),
        )
        assert solution.converged and exact.value - solution.value <= 11 * tolerance + 1e-9
        assert fy.fy_loss(theta, exact.mu, maximize, omega) < 1e-8


def test_observed_suboptimality_is_in_the_gap():
    vertices = iter([[1, 0, 0], [0, 1, 0], [0, 0, 1]])
    solution = fy.frank_wolfe([1.0, 1.0, 0.5 - 1e-6], lambda _: next(vertices))
    assert solution.converged and solution.gap == pytest.approx(1e-6)


def make_cost_oracle(polytope, scale):
    def maximize(scores):
        assert scores.max() <= 0
        return scale * polytope(scores)

    return maximize


@pytest.mark.parametrize("power", [2, 3, 5, 9])
@pytest.mark.parametrize("with_hessian", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_congestion_costs_give_only_negative_scores(power, with_hessian, seed):
    rng = np.random.default_rng(seed)
    edges = [(a, b) for a in range(7) for b in range(a + 1, min(a + 4, 7))]
    path, (time, capacity) = fy.Path(edges, 0, 6), rng.uniform(1, 5, (2, len(edges)))
    time[rng.integers(len(edges))] = 1e-7
    omega = fy.Regularizer(
        lambda x: np.sum(capacity * (x / capacity) ** power) / power,
        lambda x: (x / capacity) ** (power - 1),
        (lambda x: (power - 1) / capacity * (x / capacity) ** (power - 2))
        if with_hessian
        else None,
    )
    solution = fy.frank_wolfe(-time, make_cost_oracle(path, 12), omega)
    scores = -time - omega.grad(solution.mu)
    assert scores @ (12 * path(scores) - solution.mu) < 1e-6
    g, step = rng.normal(size=len(edges)), 1e-8
    perturbed = fy.frank_wolfe(-time + step * g, lambda s: 12 * path(s), omega)
    assert_allclose(solution.mu, perturbed.mu, atol=1e-3)
    assert_allclose(solution.vjp(g), perturbed.vjp(g), atol=1e-3)


@pytest.mark.parametrize("name", ["squared", "tsallis-3", "tsallis-10", "norm-5", "custom-power"])
def test_regularizers_keep_costs_negative(name):
    omega = FORMULAS[name].make(1)
    for seed in range(5):
        theta = -0.17 - np.random.default_rng(seed).random((4, 4)) / 5
        actual = fy.predict(theta, make_cost_oracle(fy.Birkhoff(), 1), omega)
        assert_allclose(actual, fy.predict(theta, fy.Birkhoff(), omega), atol=1e-5)


def test_derivative_keeps_a_zero_cost_nonpositive():
    theta, oracle = np.array([0.0, 0.0, -0.1, -3.0]), make_cost_oracle(fy.Cube(), 1)
    assert not fy.frank_wolfe(theta, oracle).vjp(np.ones(4)).any()


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Shannon()])
@pytest.mark.parametrize("earlier", [lambda s: s > 0, fy.Cube()], ids=["function", "built-in"])
def test_warm_start_from_another_oracle_is_a_cold_start(earlier, omega):
    theta = np.array([0.2, 0.1, -1.0])
    previous, cold = (fy.frank_wolfe(theta, f, omega) for f in (earlier, maximize_on_simplex))
    actual = fy.frank_wolfe(theta, maximize_on_simplex, omega, warm_start=previous)
    assert actual.n_iter == cold.n_iter and actual.mu.tolist() == cold.mu.tolist()
    assert fy.frank_wolfe(theta, maximize_on_simplex, omega, warm_start=cold).n_iter < cold.n_iter


def test_built_in_polytope_ignores_a_warm_start_from_a_function():
    theta = np.array([0.2, 0.1, -1.0])
    previous = fy.frank_wolfe(theta, lambda s: s > 0)
    assert_allclose(fy.frank_wolfe(theta, fy.Simplex(), warm_start=previous).mu, [0.55, 0.45, 0])


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    "omega",
    [fy.Shannon(), fy.BinaryEntropy(), fy.Tsallis(1.5), fy.SquaredL2(), fy.Zero()],
    ids=repr,
)
def test_rounding_errors_in_vertices_are_removed(omega, vectorized):
    def maximize(scores):
        vertex = np.where(np.eye(4)[scores.argmax(axis=-1)], 1 + 1e-15, -1e-15)
        return np.where(scores == -np.inf, 1e-13, vertex)

    theta = np.array([[0.3, -0.2, 0.1, -np.inf], [0.5, 0.4, -0.3, 0.2]])
    actual = fy.predict(theta, fy.Oracle(maximize, 1, vectorized), omega)
    assert_allclose(actual, fy.frank_wolfe(theta, fy.Simplex(), omega).mu, atol=1e-5)
    assert actual[0, 3] == 0


@pytest.mark.parametrize(
    "vertex", [[-1e-15, 1e-15, 0], [-1e-15, 0, 0], [-1e-12, -1, 1], [1 + 1e-12, 2, 0]], ids=str
)
def test_signed_small_and_large_vertices_are_unchanged(vertex):
    assert fy.Oracle(lambda scores: vertex, 1)(np.ones(3)).tolist() == vertex


def test_forbidden_coordinate_of_small_vertex_raises():
    with pytest.raises(ValueError, match="-inf forbids"):
        fy.Oracle(lambda scores: [1e-13, 1e-13], 1)([0, -np.inf])


@pytest.mark.parametrize("omega", [fy.Shannon(), fy.BinaryEntropy()], ids=repr)
@pytest.mark.parametrize("solver", ["linprog", "milp"])
def test_scipy_solvers_under_entropies(solver, omega):
    rng = np.random.default_rng(0)
    matrix = rng.uniform(0.1, 1, (3, 6))
    b, theta = matrix @ [1, 0, 1, 0, 0, 1], rng.normal(size=6)

    def maximize(scores):
        if solver == "linprog":
            return linprog(-scores, A_eq=matrix, b_eq=b, bounds=(0, 1)).x
        return milp(-scores, constraints=(matrix, b, b), bounds=(0, 1)).x

    expected = fy.predict(theta, fy.LinearProgram((matrix, b, b), (0, 1)), omega)
    assert_allclose(fy.predict(theta, maximize, omega), expected, atol=1e-4)
