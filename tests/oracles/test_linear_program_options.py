"""`LinearProgram` with limits on the solver, and with bounds that differ by instance."""

import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import LinearConstraint
from scipy.sparse import csr_array

import fysolve as fy

WEIGHTS = np.array([[3.0, 2, 2, 4, 1], [1, 3, 2, 1, 2]])
CAPACITIES = np.array([[4.0, 5], [7, 3], [6, 6]])
UPPER = np.array([[1.0, 1, 1, 1, 1], [2, 0, 1, 1, 1], [1, 1, 2, 0, 2]])
THETA = np.random.default_rng(0).uniform(0, 2, (3, 5))


def make_program(capacities=CAPACITIES, upper=UPPER, integrality=1, matrix=WEIGHTS):
    return fy.LinearProgram((matrix, -np.inf, capacities), (0, upper), integrality)


def make_hull(row):
    points = np.array(list(itertools.product(*[range(int(x) + 1) for x in UPPER[row]])))
    return fy.Hull(points[(points @ WEIGHTS.T <= CAPACITIES[row]).all(axis=1)])


EXPECTED = np.array([fy.predict(THETA[row], make_hull(row)) for row in range(3)])


def test_instances_match_enumeration():
    solution = fy.frank_wolfe(THETA, make_program())
    assert_allclose(solution.mu, EXPECTED, atol=1e-8)
    for row in range(3):
        expected = fy.frank_wolfe(THETA[row], make_hull(row)).vjp(THETA[0])
        assert_allclose(solution[row].vjp(THETA[0]), expected, atol=1e-7)


@pytest.mark.parametrize("offset", [0, 1e8])
def test_equalities_broadcast_over_batch_axes(offset):
    totals = np.array([[1.0], [2], [3]])
    constraints = [(np.ones(5), totals, totals), LinearConstraint(np.eye(1, 5), 0, 1)]
    theta = np.stack([THETA, -THETA]) + offset
    actual = fy.predict(theta, fy.LinearProgram(constraints, (0, 1)))
    for row in range(3):
        expected = fy.predict(theta[:, row] - offset, fy.Budget(row + 1, row + 1))
        assert_allclose(actual[:, row], expected, atol=1e-7)


def test_warm_start_compares_each_instance():
    solution = fy.frank_wolfe(THETA, make_program())
    second = make_program(CAPACITIES[1], UPPER[1])
    assert fy.frank_wolfe(THETA[1], second, warm_start=solution[1]).n_iter == 1
    assert (fy.frank_wolfe(THETA, make_program(), warm_start=solution).n_iter == 1).all()
    with pytest.raises(ValueError, match="another polytope"):
        fy.frank_wolfe(THETA[1], second, warm_start=solution[0])


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_cache_separates_instances_and_matrices(convert):
    cache = fy.VertexCache()
    for rows in ([0, 1, 2], [2, 0], [1]):
        oracle = make_program(CAPACITIES[rows], UPPER[rows], matrix=convert(WEIGHTS))
        assert_allclose(fy.predict(THETA[rows], oracle, cache=cache), EXPECTED[rows], atol=1e-8)
    with pytest.raises(ValueError, match="another oracle"):
        fy.predict(THETA, make_program(matrix=convert(2 * WEIGHTS)), cache=cache)


def test_targets_are_checked_against_their_instance():
    oracle = make_program()
    assert_allclose(fy.fy_loss(THETA, EXPECTED, oracle), 0, atol=1e-7)
    with pytest.raises(ValueError, match="instance 1: the target violates a constraint"):
        fy.fy_loss(THETA, [[0, 0, 1, 0, 1]] * 3, oracle)
    with pytest.raises(ValueError, match="instance 2: the target has the coordinate"):
        fy.fy_loss(THETA, [[0, 0, 0, 1, 0]] * 3, oracle)


def test_invalid_instances_and_arguments_raise():
    with pytest.raises(ValueError, match="instance 1: the program is infeasible"):
        make_program(CAPACITIES * [[1], [-1], [1]])(THETA)
    with pytest.raises(ValueError, match=r"must broadcast to \(2, 2\)"):
        make_program()(THETA[:2])
    with pytest.raises(ValueError, match="time_limit must be positive"):
        fy.LinearProgram(None, time_limit=0)
    with pytest.raises(ValueError, match="mip_rel_gap must be at least 0"):
        fy.LinearProgram(None, mip_rel_gap=np.nan)


def test_pickle_and_equality():
    assert pickle.loads(pickle.dumps(make_program())) == make_program()
    assert make_program() != make_program(CAPACITIES + 1)
    assert fy.LinearProgram(None, mip_rel_gap=0.1) != fy.LinearProgram(None)


def test_torch_isolates_an_invalid_instance():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    oracle, theta = make_program(torch.tensor(CAPACITIES)), torch.tensor(THETA)
    mapped = torch.vmap(lambda t: adapter.predict(t, oracle))(theta.expand(2, 3, 5))
    assert_allclose(mapped[1], EXPECTED, atol=1e-8)
    mapped = torch.vmap(lambda t, b, u: adapter.predict(t, make_program(b, u)))
    assert_allclose(mapped(theta, *map(torch.tensor, (CAPACITIES, UPPER))), EXPECTED, atol=1e-8)
    theta[0, 0] = torch.nan
    actual = adapter.predict(theta, oracle)
    assert actual[0].isnan().all()
    assert_allclose(actual[1:], EXPECTED[1:], atol=1e-8)


def test_jax_traces_the_bounds():
    jax, adapter = pytest.importorskip("jax"), pytest.importorskip("fysolve.jax")

    def predict(theta, capacities, upper):
        return adapter.predict(theta, make_program(capacities, upper))

    assert_allclose(jax.vmap(predict)(THETA, CAPACITIES, UPPER), EXPECTED, atol=1e-5)
    actual = jax.jit(predict)(THETA * [[np.nan], [1], [1]], CAPACITIES, UPPER)
    assert np.isnan(actual[0]).all()
    assert_allclose(actual[1:], EXPECTED[1:], atol=1e-5)
    oracle = make_program()
    gradient = jax.jit(jax.grad(lambda t: 3 * adapter.fy_loss(t, 0 * THETA, oracle)))(THETA)
    assert_allclose(gradient, EXPECTED, atol=1e-5)


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Zero()], ids=repr)
def test_mip_rel_gap_enters_the_gap(omega):
    rng = np.random.default_rng(0)
    weights = rng.integers(10, 100, 24)
    theta, capacity = weights / 5 + rng.uniform(0, 4, (4, 24)), weights.sum() // 3
    oracle = fy.LinearProgram((weights, -np.inf, capacity), (0, 1), 1, mip_rel_gap=0.2)
    solution, exact = fy.frank_wolfe(theta, oracle, omega), fy.Knapsack(weights, capacity)
    errors = fy.frank_wolfe(theta, exact, omega).value - solution.value
    assert errors.max() > 0.01 and (errors <= solution.gap).all()
    assert (solution.gap <= 0.25 * solution.value).all()
    for y in (exact(theta), fy.predict(theta, exact) * 1.001):
        assert (fy.fy_loss(theta, y, oracle, omega) >= 0).all()


def test_time_limit_returns_a_feasible_vertex_and_a_bound():
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 1000, (30, 250))
    constraints = weights, -np.inf, weights.sum(axis=1) // 2
    theta = weights.mean(axis=0) + rng.uniform(0, 500, 250)
    oracle = fy.LinearProgram(constraints, (0, 1), 1, time_limit=0.5)
    solution = fy.frank_wolfe(theta, oracle, max_iter=1)
    assert (weights @ solution.mu <= constraints[2]).all() and solution.gap > 1
    # The relaxation's vertex, rounded down, is feasible.
    rounded = np.floor(fy.LinearProgram(constraints, (0, 1))(theta))
    assert solution.value + solution.gap >= (theta - 0.5) @ rounded


def test_time_limit_without_a_solution_raises():
    sums = np.vstack([np.kron(np.eye(20), np.ones(20)), np.tile(np.eye(20), 20)])
    with pytest.raises(ValueError, match="no solution within time_limit=1e-09"):
        fy.LinearProgram((sums, 1, 1), time_limit=1e-9)(np.random.default_rng(0).random(400))


def test_model_is_freed_without_garbage_collection():
    oracle = fy.LinearProgram((WEIGHTS, -np.inf, 4), (0, 1))
    assert_array_equal(oracle(np.eye(5)[4] - 0.5), np.eye(5)[4])
    model = weakref.ref(oracle._get_shared_set(5).solver._local.model._highs)
    gc.disable()
    try:
        del oracle
        assert model() is None
    finally:
        gc.enable()
