"""`tol`, `max_iter`, `rtol` and `gap_callback`, against exact solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy

RNG = np.random.default_rng(0)
KNAPSACK = fy.Knapsack(RNG.integers(3, 9, 12), 20)
THETA = 0.5 * RNG.normal(size=(2, 3, 12))
TARGET = KNAPSACK(RNG.normal(size=THETA.shape))
# The first is solved by Frank-Wolfe, and the second by the interior-point method.
CHAINS = [(scale * RNG.normal(size=(2, 60, 8)), np.zeros((8, 8))) for scale in (3, 0.05)]
CASES = [(THETA, TARGET, KNAPSACK)]
CASES += [(theta, RNG.integers(8, size=(2, 60)), fy.Chain()) for theta in CHAINS]


@pytest.mark.parametrize("options", [{"tol": 0.05}, {"max_iter": 3}, {"rtol": 0.1}])
@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.parametrize("theta, y, oracle", CASES)
def test_gap_bounds_loss_error(theta, y, oracle, has_cache, options):
    gaps, cache = [], fy.VertexCache() if has_cache else None
    losses = fy.fy_loss(theta, y, oracle, cache=cache, gap_callback=gaps.append, **options)
    (gap,), errors = gaps, fy.fy_loss(theta, y, oracle) - losses
    assert gap.shape == losses.shape
    assert (errors >= -1e-9).all() and (errors <= gap + 1e-9).all()
    if "max_iter" in options:
        assert gap.max() > 1e-3
    else:
        assert (gap <= options.get("tol", 0) + options.get("rtol", 0) * losses + 1e-9).all()


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Shannon()])
@pytest.mark.parametrize("cost", [None, "hamming"])
def test_rtol_saves_oracle_calls(omega, cost):
    caches = fy.VertexCache(), fy.VertexCache()
    exact, inexact = (
        fy.fy_loss_and_grad(THETA, TARGET, KNAPSACK, omega, cost, cache=cache, rtol=rtol)[0]
        for cache, rtol in zip(caches, (0, 0.1))
    )
    assert caches[1].calls < 0.8 * caches[0].calls
    assert (inexact <= exact + 1e-9).all() and (exact <= 1.1 * inexact).all()


@pytest.mark.parametrize("options", [{"tol": 0.05}, {"max_iter": 3}])
def test_predict_matches_frank_wolfe(options):
    gaps, solution = [], fy.frank_wolfe(THETA, KNAPSACK, **options)
    mu, vjp = fy.predict_and_vjp(THETA, KNAPSACK, gap_callback=gaps.append, **options)
    assert_array_equal(mu, solution.mu)
    assert_array_equal(fy.predict(THETA, KNAPSACK, gap_callback=gaps.append, **options), mu)
    assert_array_equal(gaps, [solution.gap] * 2)
    assert_allclose(vjp(TARGET), solution.vjp(TARGET))


def test_vjp_without_oracle_calls_is_that_of_cached_hull():
    cache, vertices = fy.VertexCache(), TARGET.reshape(-1, 12)
    cache.add(vertices)
    actual = fy.predict_and_vjp(THETA, KNAPSACK, cache=cache, max_iter=0)[1](TARGET)
    assert_allclose(actual, fy.predict_and_vjp(THETA, fy.Hull(vertices))[1](TARGET), atol=1e-9)
    assert cache.calls == 0


def test_closed_form_has_zero_gap():
    gaps = []
    mu = fy.predict(THETA, fy.Simplex(), max_iter=1, gap_callback=gaps.append)
    assert_array_equal(mu, fy.sparsemax(THETA))
    assert_array_equal(gaps, np.zeros((1, 2, 3)))


@pytest.mark.parametrize(
    "name, value", [("tol", -1), ("tol", np.nan), ("max_iter", 0), ("rtol", -1), ("rtol", np.inf)]
)
def test_invalid_option_raises(name, value):
    with pytest.raises(ValueError, match=f"^{name} must .* got {value}"):
        fy.fy_loss(THETA, TARGET, KNAPSACK, **{name: value})


@pytest.mark.parametrize("name, value", [("tol", None), ("rtol", "0.1"), ("max_iter", 1.5)])
def test_type_error_names_option(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be .*, got {value!r}"):
        fy.fy_loss([1.0, 0.0], 0, fy.Simplex(), **{name: value})
