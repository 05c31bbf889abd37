import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from fysolve.prediction import predict_and_vjp

INF = math.inf
SIMPLEX = fy.Simplex()
FAMILIES = {
    "l2": fy.SquaredL2,
    "shannon": fy.Shannon,
    "gibbs": fy.Gibbs,
    "tsallis-1.3": lambda gamma: fy.Tsallis(1.3, gamma),
    "tsallis-1.5": lambda gamma: fy.Tsallis(1.5, gamma),
    "tsallis-3": lambda gamma: fy.Tsallis(3, gamma),
    "norm-1.2": lambda gamma: fy.Norm(1.2, gamma),
    "norm-2": lambda gamma: fy.Norm(2, gamma),
    "norm-5": lambda gamma: fy.Norm(5, gamma),
}
parametrize_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES.keys())


def make_scores(seed=0):
    """Return multiples of 1/64, so that adding an offset is exact."""
    return np.round(np.random.default_rng(seed).normal(size=(5, 6)) * 32) / 64


def make_targets():
    return np.arange(5), np.random.default_rng(1).multinomial(8, np.full(6, 1 / 6), 5) / 8


@pytest.mark.parametrize(
    ("x", "y", "alpha", "expected"),
    [
        ([1, 0.5, -INF], 1, 2, 0.5625),
        ([1, 0.5, -INF], 1, 1.5, 0.6843713789181),
        ([3.999, 0], 0, 1.25, 7.812499999919e-19),
        ([40, 0], 0, 1, 4.248354255292e-18),
        ([0, -0.1], 0, 10, 6.364909152845e-05),
        ([1e12 + 1, 1e12 + 0.5, 1e12 + 0.25], 0, 1.5, 0.2324027189194),
        ([1, 1, -2], 2, INF, 3),
        ([1, 1, -2], [0.25, 0.25, 0.5], INF, 1.5),
    ],
)
def test_known_losses(x, y, alpha, expected):
    assert_allclose(fy.fy_loss(x, y, SIMPLEX, fy.Tsallis(alpha)), expected, rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_score_gap_of_margin_gives_exact_vertex_and_zero_loss(dtype):
    rng = np.random.default_rng(0)
    for gamma, power in np.exp(rng.normal(size=(100, 2)) * 2):
        omegas = [fy.Tsallis(alpha, gamma) for alpha in (1 + power, 1.5, 2)]
        for omega in (*omegas, fy.Norm(1 + power, gamma)):
            gap = dtype(omega.margin)
            gap = gap if float(gap) >= omega.margin else np.nextafter(gap, INF)
            for length in (1, 3, 200):
                vertex = np.eye(1, length, dtype=dtype)[0]
                assert_array_equal(fy.predict(gap * vertex, SIMPLEX, omega), vertex)
                assert fy.fy_loss(gap * vertex, 0, SIMPLEX, omega) == 0
                assert fy.fy_loss(gap * vertex, vertex, SIMPLEX, omega) == 0


def test_infinite_alpha_is_uniform_on_ties():
    mu, vjp = predict_and_vjp([1, 1, -2], SIMPLEX, fy.Tsallis(INF))
    assert_array_equal(mu, [0.5, 0.5, 0])
    assert_array_equal(vjp([1, 2, 3]), 0)


@parametrize_family
def test_prediction_and_loss_match_frank_wolfe(family):
    x, omega = make_scores(), family(0.7)
    reference_omega = fy.Shannon(0.7) if isinstance(omega, fy.Gibbs) else omega
    solution = fy.frank_wolfe(x, SIMPLEX, reference_omega)
    mu = fy.predict(x, SIMPLEX, omega)
    assert_allclose(mu, solution.mu, atol=1e-4)
    for target in make_targets():
        y = np.eye(6)[target] if target.ndim == 1 else target
        losses, gradient = fy.fy_loss_and_grad(x, target, SIMPLEX, omega)
        assert_allclose(
            losses, solution.value + reference_omega.compute_values(y) - np.vecdot(x, y), atol=2e-9
        )
        assert_allclose(gradient, mu - y, atol=1e-15)
        assert_array_equal(fy.fy_loss(x, target, SIMPLEX, omega), losses)


@parametrize_family
def test_vjp_matches_finite_differences(family):
    x, g, h = make_scores() * 0.937, make_scores(1), 1e-7
    x[:, 2] = -INF
    product = predict_and_vjp(x, SIMPLEX, family(0.7))[1](g)
    forward, backward = (fy.predict(x + step * g, SIMPLEX, family(0.7)) for step in (h, -h))
    assert_allclose(product, (forward - backward) / (2 * h), atol=1e-6)
    assert_array_equal(product[:, 2], 0)


@parametrize_family
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [("f4", -100), ("f4", -30), ("f4", 30), ("f4", 100), ("f8", -1000), ("f8", 20), ("f8", 1000)],
)
def test_scale_and_shift_invariance(family, dtype, exponent):
    gamma, x = 2.0**exponent, make_scores()
    theta, tolerance = ((x + 2**14) * gamma).astype(dtype), 100 * np.finfo(dtype).eps
    mu, vjp = predict_and_vjp(theta, SIMPLEX, family(gamma))
    expected, expected_vjp = predict_and_vjp(x, SIMPLEX, family(1))
    assert mu.dtype == dtype
    assert_allclose(mu, expected, atol=tolerance)
    assert_allclose(vjp(x) * gamma, expected_vjp(x), atol=10 * tolerance)
    for y in make_targets():
        losses = fy.fy_loss(theta, y, SIMPLEX, family(gamma))
        assert_allclose(losses / gamma, fy.fy_loss(x, y, SIMPLEX, family(1)), rtol=tolerance)


@parametrize_family
@pytest.mark.parametrize("gamma", [1e-300, 1e-5])
def test_loss_when_scores_over_gamma_overflow(family, gamma):
    x = [[1e307, 0.0, -INF]] * 2
    assert_allclose(fy.fy_loss(x, [1, 2], SIMPLEX, family(gamma)), [1e307, INF])
    assert_allclose(fy.fy_loss(x[0], [0.5, 0.5, 0], SIMPLEX, family(gamma)), 5e306)


@parametrize_family
def test_all_forbidden_row_raises_with_instance_index(family):
    x = np.zeros((2, 2, 3))
    x[1, 0] = -INF
    for gamma in (1, 1e-20):
        with pytest.raises(ValueError, match=r"instance \(1, 0\): every class is forbidden"):
            fy.predict(x, SIMPLEX, family(gamma))
        with pytest.raises(ValueError, match=r"instance \(1, 0\): every class is forbidden"):
            fy.fy_loss(x, np.zeros((2, 2), int), SIMPLEX, family(gamma))


@parametrize_family
def test_empty_batch(family):
    losses, gradient = fy.fy_loss_and_grad(np.empty((0, 3)), np.empty(0, int), SIMPLEX, family(1))
    assert losses.shape == (0,) and gradient.shape == (0, 3)


@pytest.mark.parametrize("q", [1.01, 1.5, 2, 10])
def test_relative_accuracy_of_small_norm_losses(q):
    def compute_reference_loss(gap, y):
        dual = mpmath.mpf(q) / (mpmath.mpf(q) - 1)
        low, high = mpmath.mpf(gap) - 1, mpmath.mpf(0)
        for _ in range(600):
            tau = (low + high) / 2
            low, high = (tau, high) if (gap - tau) ** dual + (-tau) ** dual > 1 else (low, tau)
        norm = sum(mpmath.mpf(v) ** q for v in y) ** (1 / mpmath.mpf(q))
        return float(tau + norm - mpmath.mpf(gap) * y[0])

    first = np.round(fy.predict([0.01, 0], SIMPLEX, fy.Norm(q))[0] * 2**22 + 2) / 2**22
    for gap, y in ((0.9999 if q > 1.1 else 0.5, [1, 0]), (0.01, [first, 1 - first])):
        with mpmath.workdps(200):
            expected = compute_reference_loss(gap, y)
        assert_allclose(fy.fy_loss([gap, 0], y, SIMPLEX, fy.Norm(q)), expected, rtol=1e-6)


@pytest.mark.parametrize("q", [1 + 1e-6, 1.5, 50, 1e6])
def test_norm_is_uniform_on_ties(q):
    assert_allclose(fy.predict([3, 3, 3, -INF], SIMPLEX, fy.Norm(q)), [1 / 3] * 3 + [0])
