"""The options of Frank-Wolfe in the PyTorch, JAX and scikit-learn interfaces."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fysolve as fy

RNG = np.random.default_rng(0)
KNAPSACK = fy.Knapsack(RNG.integers(3, 9, 8), 15)
THETA = RNG.normal(size=(4, 8)).astype(np.float32)
TARGET = KNAPSACK(RNG.normal(size=THETA.shape))


@pytest.mark.parametrize("options", [{"tol": 0.1}, {"max_iter": 2}, {"rtol": 0.3}])
def test_torch_loss_matches_numpy(options):
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    theta, gaps = torch.tensor(THETA, requires_grad=True), []
    options = options | {"gap_callback": gaps.append}
    module = adapter.FYLoss(KNAPSACK, reduction="sum", cache=fy.VertexCache(), **options)
    module(theta, TARGET).backward()
    expected = fy.fy_loss_and_grad(THETA, TARGET, KNAPSACK, cache=fy.VertexCache(), **options)[1]
    assert_allclose(theta.grad, expected, atol=1e-6)
    assert len(gaps) == 2 and gaps[0].max() > 1e-3 and module.cache.calls
    assert_allclose(*gaps)


def test_torch_layer_keeps_options_when_compiled_and_pickled():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    theta, module = torch.tensor(THETA), adapter.Predict(KNAPSACK, max_iter=2)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_allclose(compiled(theta), fy.predict(THETA, KNAPSACK, max_iter=2))
    module.cache, module.max_iter = fy.VertexCache(), None
    assert_allclose(
        torch.compile(module, backend="eager")(theta), fy.predict(THETA, KNAPSACK), atol=1e-6
    )
    restored = pickle.loads(pickle.dumps(module))
    restored(theta)
    assert restored.cache.calls == module.cache.calls + len(theta)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("invalid_rows", [[1], [0, 1, 2, 3]])
def test_instance_with_invalid_scores_has_nan_gap(framework, invalid_rows):
    adapter = pytest.importorskip(f"fysolve.{framework}")
    convert = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework)).asarray
    theta, gaps = THETA.copy(), []
    expected = fy.frank_wolfe(THETA, KNAPSACK, max_iter=2).gap.copy()
    theta[invalid_rows, 0] = expected[invalid_rows] = np.nan
    theta, options = convert(theta.reshape(2, 2, 8)), {"max_iter": 2, "gap_callback": gaps.append}
    transform = pytest.importorskip("jax").jit if framework == "jax" else lambda f: f
    target = TARGET.reshape(2, 2, 8)
    np.asarray(transform(lambda t: adapter.predict(t, KNAPSACK, **options))(theta))
    np.asarray(transform(lambda t: adapter.fy_loss(t, target, KNAPSACK, **options))(theta))
    assert_allclose(gaps, [expected.reshape(2, 2)] * 2)


def test_crf_reports_gaps():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    emissions, tags, gaps = torch.tensor(THETA[None]), torch.tensor([[0, 1, 2, 3]]), []
    crf = adapter.CRF(8, fy.SquaredL2(), max_iter=2, gap_callback=gaps.append)
    inexact = crf(emissions, tags).item()
    crf.marginals(emissions)
    crf.max_iter = None
    assert 1e-3 < crf(emissions, tags).item() - inexact <= gaps[0][0] == gaps[1][0]


def test_jax_functions_use_options_under_jit():
    jax, adapter = pytest.importorskip("jax"), pytest.importorskip("fysolve.jax")
    cache, gaps = fy.VertexCache(), []
    mu = jax.jit(lambda t: adapter.predict(t, KNAPSACK, max_iter=2, gap_callback=gaps.append))(
        THETA
    )
    expected = fy.frank_wolfe(THETA, KNAPSACK, max_iter=2)
    assert_allclose(mu, expected.mu, atol=1e-6)
    assert_allclose(gaps, [expected.gap])

    step = jax.jit(
        jax.grad(lambda t: adapter.fy_loss(t, TARGET, KNAPSACK, None, "sum", cache=cache))
    )
    assert_allclose(step(THETA), fy.predict(THETA, KNAPSACK) - TARGET, atol=1e-6)
    call_count = cache.calls
    step(THETA).block_until_ready()
    assert cache.calls == call_count + len(THETA)


def test_estimator_reuses_vertices():
    adapter = pytest.importorskip("fysolve.sklearn")
    features, calls = RNG.normal(size=(10, 3)), []
    y = KNAPSACK(features @ RNG.normal(size=(3, 8)))

    def solve_knapsack(scores):
        calls.append(scores)
        return KNAPSACK(scores)

    model = adapter.FYStructuredEstimator(solve_knapsack).fit(features, y)
    expected = adapter.FYStructuredEstimator(KNAPSACK).fit(features, y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)
    assert len(calls) < 2 * len(y) * model.n_iter_ and model.solver_gap_ <= 1e-9

    expected.set_params(solver_max_iter=1)
    assert np.isin(expected.predict_marginals(features), (0, 1)).all()
    assert 1e-9 < model.set_params(solver_tol=0.1, tol=0.1).fit(features, y).solver_gap_ <= 0.1


@pytest.mark.parametrize("is_builtin", [False, True])
def test_estimator_learns_with_one_call_for_each_solve(is_builtin):
    # At zero scores one call gives a loss of 0, since all vertices have the same norm.
    adapter, rng = pytest.importorskip("fysolve.sklearn"), np.random.default_rng(0)
    hull = fy.Hull(np.eye(6) + np.roll(np.eye(6), 1, axis=1))
    features = rng.normal(size=(20, 3))
    y = hull(features @ rng.normal(size=(3, 6)))
    oracle = hull if is_builtin else lambda scores: hull(scores)
    model = adapter.FYStructuredEstimator(oracle, solver_max_iter=1).fit(features, y)
    expected = adapter.FYStructuredEstimator(hull).fit(features, y)
    assert_allclose(model.coef_, expected.coef_, atol=0.02)
