"""Oracles that return an upper bound, and heuristics, against the enumerated polytope."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from fysolve.testing import check_oracle

WEIGHTS, CAPACITY = np.array([7, 5, 9, 4, 6, 3, 8, 5]), 19
SUBSETS = np.array(list(itertools.product([0.0, 1.0], repeat=8)))
VERTICES = SUBSETS[SUBSETS @ WEIGHTS <= CAPACITY]
EXACT = fy.Hull(VERTICES)
REGULARIZERS = [
    fy.SquaredL2(),
    fy.Zero(),
    fy.BinaryEntropy(),
    fy.Tsallis(1.5),
    fy.Norm(1.5),
]
regularizers = pytest.mark.parametrize("omega", REGULARIZERS, ids=repr)


def pack_greedily(scores):
    vertex, capacity = np.zeros(8), CAPACITY
    for item in np.argsort(-scores / WEIGHTS, kind="stable").tolist():
        if scores[item] > 0 and WEIGHTS[item] <= capacity:
            vertex[item], capacity = 1, capacity - WEIGHTS[item]
    return vertex


def pack_with_bound(scores):
    """The greedy vertex, and the value of the linear relaxation."""
    order = np.argsort(-scores / WEIGHTS)
    fractions = ((CAPACITY - WEIGHTS[order].cumsum()) / WEIGHTS[order] + 1).clip(0, 1)
    return fy.OracleResult(pack_greedily(scores), scores[order].clip(0) @ fractions)


HEURISTIC, BOUNDED = fy.Oracle(pack_greedily, 1, exact=False), fy.Oracle(pack_with_bound, 1)
oracles = pytest.mark.parametrize("oracle", [HEURISTIC, BOUNDED], ids=["heuristic", "bounded"])


def draw_scores(count=6, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, (count, 8)) * WEIGHTS / 2


def test_undeclared_heuristic_raises():
    with pytest.raises(fy.OracleError, match="exact=False"):
        fy.frank_wolfe(draw_scores(), fy.Oracle(pack_greedily, 1))


@regularizers
@pytest.mark.parametrize("max_iter", [None, 1, 3])
def test_gap_bounds_the_error(omega, max_iter):
    theta = draw_scores()
    solution = fy.frank_wolfe(theta, BOUNDED, omega, max_iter=max_iter)
    errors = fy.frank_wolfe(theta, EXACT, omega).value - solution.value
    assert errors.max() > 0.01 and (errors >= -1e-8).all()
    assert (errors <= solution.gap + 1e-12).all()
    assert not solution.converged[solution.gap > 1e-8].any()
    assert max_iter or np.isfinite(solution.gap).all()


@pytest.mark.parametrize("scale", [1e-8, 1e9])
@oracles
def test_gap_bounds_the_error_of_extreme_scores(oracle, scale):
    theta = draw_scores() * scale
    solution = fy.frank_wolfe(theta, oracle)
    errors = fy.frank_wolfe(theta, EXACT).value - solution.value
    assert (errors <= solution.gap + 1e-13 * scale).all()


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_bound_is_in_the_callers_units(scale, vectorized):
    def maximize(scores):
        best = sum(part.max(axis=-1) for part in scores)
        vertex = tuple(np.eye(part.shape[-1])[part.argmax(axis=-1)] for part in scores)
        return fy.OracleResult(vertex, best + abs(best) / 2)

    theta = scale * np.array([[1.0, 2.0], [4.0, 3.0]]), scale * np.array([0.0, 2.0, 1.0])
    solution = fy.frank_wolfe(theta, fy.Oracle(maximize, (1, 1), vectorized), fy.Zero())
    assert_allclose(solution.gap, [2 * scale, 3 * scale])


@regularizers
def test_tight_bound_converges(omega):
    def maximize(scores):
        return fy.OracleResult(EXACT(scores), (VERTICES @ scores).max())

    solution = fy.frank_wolfe(draw_scores(2), fy.Oracle(maximize, 1), omega)
    assert solution.converged.all()
    assert_allclose(solution.mu, fy.predict(draw_scores(2), EXACT, omega), atol=1e-4)


@regularizers
def test_loose_bound_does_not_end_the_solve_early(omega):
    oracle = fy.Oracle(lambda scores: fy.OracleResult(EXACT(scores), 1e6), 1)
    theta, g = draw_scores(2), draw_scores(2, seed=1)
    solution, expected = (fy.frank_wolfe(theta, x, omega) for x in (oracle, EXACT))
    assert_allclose(solution.mu, expected.mu, atol=1e-4)
    assert_allclose(solution.vjp(g), expected.vjp(g), atol=1e-2)


@pytest.mark.parametrize(
    ("bound", "message"),
    [(np.nan, "not NaN"), (None, "must be real"), ([1, 2], "of shape"), (-3.0, "negate its bound")],
)
def test_invalid_bound_raises(bound, message):
    with pytest.raises(fy.OracleError, match=message):
        fy.predict([3.0, 1.0], lambda scores: fy.OracleResult([1, 0], bound))


def test_bound_below_a_known_vertex_raises():
    def maximize(scores):
        return fy.OracleResult(vertex := pack_greedily(scores), scores @ vertex + 1e-6)

    with pytest.raises(fy.OracleError, match="worse than an earlier one"):
        fy.frank_wolfe(draw_scores(), fy.Oracle(maximize, 1))


@regularizers
def test_heuristic_is_optimal_over_its_active_vertices(omega):
    theta, g = draw_scores(3), draw_scores(3, seed=1)
    solutions = fy.frank_wolfe(theta, HEURISTIC, omega)
    assert (solutions.gap == np.inf).all() and not solutions.converged.any()
    assert solutions.n_iter.max() < 200
    for solution, scores, cotangent in zip(solutions, theta, g):
        expected = fy.frank_wolfe(scores, fy.Hull(solution.vertices), omega)
        assert_allclose(solution.mu, expected.mu, atol=1e-4)
        assert_allclose(solution.vjp(cotangent), expected.vjp(cotangent), atol=1e-2)


@regularizers
def test_random_vertices_do_not_raise(omega):
    rng = np.random.default_rng(0)
    oracle = fy.Oracle(lambda scores: rng.choice(VERTICES), 1, exact=False)
    for max_iter in (None, 2):
        solution = fy.frank_wolfe(draw_scores(3), oracle, omega, max_iter=max_iter)
        assert (solution.mu @ WEIGHTS <= CAPACITY + 1e-9).all()
        assert np.isfinite(solution.vjp(draw_scores(3))).all()


@regularizers
def test_heuristic_keeps_better_warm_start_vertices(omega):
    is_exact = [True]
    oracle = fy.Oracle(lambda s: EXACT(s) if is_exact[0] else np.zeros(8), 1, exact=False)
    first = fy.frank_wolfe(draw_scores(2), oracle, omega)
    is_exact[0] = False
    second = fy.frank_wolfe(draw_scores(2), oracle, omega, warm_start=first)
    assert_allclose(second.value, first.value, atol=1e-7)


@regularizers
@oracles
def test_loss_uses_a_better_target(oracle, omega):
    theta = draw_scores()
    y = EXACT(theta)
    loss, gradient = fy.fy_loss_and_grad(theta, y, oracle, omega)
    # The loss is the objective at y + gradient, minus that at y.
    penalties = [omega((b + g).clip(0, 1)) - omega(b) for b, g in zip(y, gradient)]
    assert_allclose(loss, (theta * gradient).sum(axis=1) - penalties, atol=1e-7)
    assert (loss <= fy.fy_loss(theta, y, EXACT, omega) + 1e-8).all()


def test_target_above_the_upper_bound_raises():
    with pytest.raises(ValueError, match="outside the polytope"):
        fy.fy_loss(5 * draw_scores(), np.ones((6, 8)), BOUNDED)


def test_cache_does_not_store_the_target():
    cache, oracle = fy.VertexCache(), fy.Oracle(lambda scores: np.zeros(2), 1, exact=False)
    assert fy.fy_loss([3.0, 3.0], [1.0, 1.0], oracle, cache=cache) == 0
    assert_array_equal(fy.predict([3.0, 3.0], oracle, cache=cache), 0)


def make_dataset():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(48, 3))
    values = WEIGHTS / 6 * (1 + features @ rng.normal(size=(3, 8)) / 2)
    return np.c_[features, np.ones(48)], values, EXACT(values)


def compute_regret(scores, values):
    return 1 - (EXACT(np.asarray(scores, float)) * values).sum() / (EXACT(values) * values).sum()


def make_gradient_function(framework, oracle, y):
    if framework == "numpy":
        return lambda theta: fy.fy_loss_and_grad(theta, y, oracle)[1]
    if framework == "torch":
        torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
        gradient = torch.func.grad(
            lambda t: adapter.fy_loss(t, torch.tensor(y), oracle, reduction="sum")
        )
        return lambda theta: gradient(torch.tensor(theta)).numpy()
    jax, adapter = pytest.importorskip("jax"), pytest.importorskip("fysolve.jax")
    return jax.jit(jax.grad(lambda theta: adapter.fy_loss(theta, y, oracle, reduction="sum")))


@oracles
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_model_learns_through_a_greedy_knapsack(framework, oracle):
    features, values, y = make_dataset()
    coef = np.random.default_rng(1).normal(size=(4, 8))
    compute_gradient = make_gradient_function(framework, oracle, y)
    assert compute_regret(features @ coef, values) > 0.3
    for _ in range(15):
        coef -= features.T @ np.asarray(compute_gradient(features @ coef)) / len(y)
    assert compute_regret(features @ coef, values) < 0.05


@oracles
def test_estimator_learns_through_a_greedy_knapsack(oracle):
    adapter = pytest.importorskip("fysolve.sklearn")
    features, values, y = make_dataset()
    model = adapter.FYStructuredEstimator(oracle).fit(features, y)
    assert compute_regret(model.decision_function(features), values) < 0.03
    assert model.score(features, y) > 0.85


@oracles
def test_check_oracle_reports_suboptimality(oracle):
    report = check_oracle(oracle, draw_scores(1)[0], VERTICES)
    assert 0.05 < report.suboptimal_fraction < 0.9
    assert 0 < report.mean_suboptimality < report.max_suboptimality < 1
    assert check_oracle(EXACT, draw_scores(1)[0], VERTICES).max_suboptimality == 0


def test_check_oracle_rejects_faulty_inexact_oracles():
    def maximize(scores):
        return fy.OracleResult(vertex := pack_greedily(scores), 1.0001 * scores @ vertex)

    with pytest.raises(AssertionError, match=r"suboptimal in [\d.]+% of"):
        check_oracle(pack_greedily, 8)
    with pytest.raises(AssertionError, match=r"wrong upper_bound|not exact"):
        check_oracle(maximize, 8)
    with pytest.raises(AssertionError, match="minimizes"):
        check_oracle(fy.Oracle(lambda scores: scores < 0, 1, exact=False), 8)
