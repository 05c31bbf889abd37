"""The solvers for Cube, Budget, Permutahedron and OrderSimplex."""

import itertools

import mpmath
import numpy as np
import pytest
from scipy.optimize import isotonic_regression
from scipy.special import expit, logsumexp, softmax, xlogy

import fysolve as fy
from fysolve.prediction import predict_and_vjp

INF = np.inf
D = 6
MASKABLE = [
    fy.Cube(),
    fy.Cube(0, np.linspace(0, 1, D)),
    fy.Budget(2, 2),
    fy.Budget(4, 4),
    fy.Budget(2, 3),
    fy.Budget(0, 1),
    fy.Budget(0, 0),
    fy.Permutahedron([0, 1, 0.3, 0.3, 0, 0.8]),
    fy.Permutahedron([0, 1, 1, 1, 0, 1]),
    fy.Permutahedron(np.zeros(D)),
    fy.OrderSimplex(),
]
IN_UNIT_BOX = [*MASKABLE, fy.Cube(0.25, 0.75), fy.Permutahedron(np.linspace(0.1, 0.9, D))]
POWER_REGULARIZERS = [
    fy.SquaredL2(),
    fy.SquaredL2(0.3),
    fy.Shannon(0.7),
    *(fy.Tsallis(alpha, 1.5) for alpha in (1.2, 1.5, 2, 2.5)),
]
OMEGAS = [*POWER_REGULARIZERS, fy.BinaryEntropy(0.8)]
PAIRS = [
    *itertools.product(IN_UNIT_BOX, OMEGAS),
    *((fy.Permutahedron(), omega) for omega in POWER_REGULARIZERS),
    (fy.Permutahedron([-2, 5, 0, 1, 1, -3]), fy.SquaredL2(0.5)),
    (fy.Cube(-1, 2), fy.SquaredL2(0.5)),
]
GIBBS = [(oracle, fy.Gibbs(0.6)) for oracle in (*MASKABLE[:2], fy.OrderSimplex(), fy.Cube(-1, 2))]


def parametrize_pairs(pairs):
    return pytest.mark.parametrize(("oracle", "omega"), pairs, ids=repr)


def make_scores(oracle, seed=0, batch_size=12):
    """Return rows of several scales. Every third row has two -inf if `oracle` allows them."""
    rng = np.random.default_rng(seed)
    theta = rng.normal(size=(batch_size, D)) * rng.choice([0.1, 1, 3], (batch_size, 1))
    theta += rng.normal(size=(batch_size, 1))
    if oracle in MASKABLE:
        for row in theta[::3]:
            row[rng.choice(D, 2, replace=False)] = -INF
    return theta


def make_targets(oracle, theta):
    """Return two vertices and a convex combination of them, all 0 where `theta` is -inf."""
    rng = np.random.default_rng(5)
    a, b = (oracle(np.where(theta > -INF, rng.normal(size=theta.shape), -INF)) for _ in range(2))
    return a, b, 0.25 * a + 0.75 * b


def compute_inner_product(theta, y):
    return (np.where(y != 0, theta, 0) * y).sum(axis=-1)


@parametrize_pairs(PAIRS)
def test_prediction_and_loss_match_frank_wolfe(oracle, omega):
    theta = make_scores(oracle)
    solution, mu = fy.frank_wolfe(theta, oracle, omega), fy.predict(theta, oracle, omega)
    np.testing.assert_allclose(mu, solution.mu, atol=2e-4)
    assert not mu[theta == -INF].any()
    assert (
        compute_inner_product(theta, mu) - omega.compute_values(mu) >= solution.value - 1e-12
    ).all()
    for y in make_targets(oracle, theta):
        loss, grad = fy.fy_loss_and_grad(theta, y, oracle, omega)
        expected = solution.value + omega.compute_values(y) - compute_inner_product(theta, y)
        np.testing.assert_allclose(loss, expected, atol=2e-9)
        np.testing.assert_allclose(grad, mu - y, atol=1e-14)


@parametrize_pairs(PAIRS + GIBBS)
def test_vjp_matches_finite_differences(oracle, omega):
    theta = make_scores(oracle, seed=1)
    theta[1], theta[2], theta[4] = 0.37, [7.1, 0.23, 0.23, 0.23, 0.4, 0.4], [9, 9, 0.1, -9, -9, -9]
    g = np.random.default_rng(2).normal(size=theta.shape)
    mu, vjp = predict_and_vjp(theta, oracle, omega)
    forward, backward = ((fy.predict(theta + h * g, oracle, omega) - mu) / h for h in (1e-7, -1e-7))
    is_smooth = np.abs(forward - backward).max(axis=1) < 2e-6
    assert is_smooth.sum() >= 9
    np.testing.assert_allclose(vjp(g)[is_smooth], ((forward + backward) / 2)[is_smooth], atol=1e-6)
    assert np.isfinite(vjp(g)).all()
    assert not vjp(g)[theta == -INF].any()


@parametrize_pairs(PAIRS + GIBBS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loss_is_zero_at_prediction_with_masks(oracle, omega, dtype):
    theta = make_scores(oracle, seed=3).astype(dtype)
    theta[1, 2], theta[2, 4:], theta[4, 0], theta[5] = -1e9, np.finfo(dtype).min, 1e30, 0
    mu = fy.predict(theta, oracle, omega)
    loss = fy.fy_loss(theta, mu, oracle, omega)
    assert mu.dtype == loss.dtype == dtype
    assert (loss >= 0).all()
    # Rounding a bound or a weight to float32 changes the loss by eps · score.
    is_moderate = np.abs(np.where(theta > -INF, theta, 0)).max(axis=1) < (
        1e3 if dtype == np.float32 else INF
    )
    assert loss[is_moderate].max() <= (1e-5 if dtype == np.float32 else 1e-13)
    per_row = [fy.predict(row, oracle, omega) for row in theta]
    np.testing.assert_array_equal(mu, per_row)
    assert fy.fy_loss(theta[:0], mu[:0], oracle, omega).shape == (0,)


@parametrize_pairs(
    [
        pair
        for pair in PAIRS + GIBBS
        if pair[0] in (fy.Cube(), fy.Budget(2, 3), MASKABLE[7], fy.OrderSimplex())
    ]
)
def test_finite_mask_matches_infinite_mask(oracle, omega):
    theta = make_scores(oracle)
    mu, y = fy.predict(theta, oracle, omega), make_targets(oracle, theta)[0]
    for mask in (-1e9, np.finfo(float).min):
        masked = np.maximum(theta, mask)
        np.testing.assert_allclose(fy.predict(masked, oracle, omega), mu, atol=1e-14)
        np.testing.assert_allclose(
            fy.fy_loss(masked, y, oracle, omega), fy.fy_loss(theta, y, oracle, omega), atol=1e-13
        )
    forbidden_target = oracle(np.where(theta[0] == -INF, 9.0, 1.0))
    loss, grad = fy.fy_loss_and_grad(theta[0], forbidden_target, oracle, omega)
    assert loss == INF
    np.testing.assert_allclose(grad, mu[0] - forbidden_target, atol=1e-15)


@parametrize_pairs(list(itertools.product([fy.Budget(2, 2), MASKABLE[7]], OMEGAS)))
def test_loss_is_shift_invariant(oracle, omega):
    theta = np.round(make_scores(oracle) * 64) / 64
    for y in make_targets(oracle, theta):
        expected = fy.fy_loss_and_grad(theta, y, oracle, omega)
        actual = fy.fy_loss_and_grad(theta + 1e12, y, oracle, omega)
        np.testing.assert_array_equal(actual[0], expected[0])
        np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.parametrize("alpha", [1, 1 + 1e-9, 1.3, 2, 3, 10, 50])
@pytest.mark.parametrize("scale", [1e-3, 0.1, 3])
def test_top_1_matches_entmax(alpha, scale):
    theta = scale * np.random.default_rng(0).normal(size=(30, 41))
    theta[0], theta[1, :20] = 0, theta[1].max()
    for oracle in (fy.Budget(1, 1), fy.Permutahedron(np.eye(41)[0])):
        mu = fy.predict(theta, oracle, fy.Tsallis(alpha))
        np.testing.assert_allclose(mu, fy.entmax(theta, alpha), atol=1e-12)


@pytest.mark.parametrize("omega", [*OMEGAS, fy.Tsallis(50)], ids=repr)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_top_k_matches_binary_permutahedron(omega, scale):
    theta = scale * np.random.default_rng(0).normal(size=(4, 300))
    theta[0] = np.round(theta[0] / scale) * scale
    for k in (3, 150, 299):
        mu = fy.predict(theta, fy.Budget(k, k), omega)
        np.testing.assert_allclose(mu.sum(axis=1), k, rtol=1e-13)
        ranks = fy.predict(theta, fy.Permutahedron(np.arange(300) < k), omega)
        np.testing.assert_allclose(mu, ranks, atol=1e-11)


@pytest.mark.parametrize("scale", [0.1, 300, 1e5])
def test_long_rows_match_scipy(scale):
    theta = scale * np.random.default_rng(0).normal(size=2001)
    order = np.argsort(theta)
    expected = theta[order] - isotonic_regression(theta[order] - np.arange(1, 2002)).x
    np.testing.assert_allclose(fy.predict(theta, fy.Permutahedron())[order], expected, atol=1e-9)
    expected = isotonic_regression(theta, increasing=False).x.clip(0, 1)
    np.testing.assert_allclose(fy.predict(theta, fy.OrderSimplex()), expected, atol=1e-9)


@pytest.mark.parametrize("scale", [0.1, 3, 100])
def test_pava_matches_divide_and_conquer(scale):
    theta = scale * np.random.default_rng(0).normal(size=(3, 500))
    for pava_alpha, perturbed_alpha in [(1, 1 + 1e-13), (2, 2 - 1e-13)]:
        np.testing.assert_allclose(
            fy.predict(
                theta, fy.Permutahedron(), fy.Tsallis(pava_alpha, 100.0 ** (1 - pava_alpha))
            ),
            fy.predict(
                theta, fy.Permutahedron(), fy.Tsallis(perturbed_alpha, 100.0 ** (1 - pava_alpha))
            ),
            atol=1e-7,
        )


@pytest.mark.parametrize(
    ("oracle", "vertices"),
    [
        (fy.Cube(), list(itertools.product([0, 1], repeat=D))),
        (fy.Cube(-1, 2), list(itertools.product([-1, 2], repeat=D))),
        (fy.Cube(0, [0, 1, 2] * 2), list(itertools.product(*[[0], [0, 1], [0, 2]] * 2))),
        (fy.OrderSimplex(), np.tri(D + 1, D, -1)),
    ],
)
def test_gibbs_matches_enumeration(oracle, vertices):
    theta, vertices, omega = make_scores(oracle), np.array(vertices, float), fy.Gibbs(0.6)
    logits = compute_inner_product(theta[:, None], vertices) / 0.6
    mu = softmax(logits, axis=1) @ vertices
    np.testing.assert_allclose(fy.predict(theta, oracle, omega), mu, atol=1e-14)
    y = make_targets(oracle, theta)[0]
    expected = 0.6 * logsumexp(logits, axis=1) - compute_inner_product(theta, y)
    np.testing.assert_allclose(fy.fy_loss(theta, y, oracle, omega), expected, atol=1e-13)
    # The mean of another Gibbs distribution is a target whose entropy is known.
    other = softmax(logits / 2, axis=1)
    expected = 0.6 * (xlogy(other, other) - xlogy(other, softmax(logits, axis=1))).sum(axis=1)
    np.testing.assert_allclose(
        fy.fy_loss(theta, other @ vertices, oracle, omega), expected, atol=1e-12
    )


def test_ordinal_gibbs_large_score_does_not_absorb_small_scores():
    mu = fy.predict([1e300, 0.3, -0.2], fy.OrderSimplex(), fy.Gibbs())
    np.testing.assert_allclose(mu[1:], fy.predict([0.3, -0.2], fy.OrderSimplex(), fy.Gibbs()))


def test_unbounded_cube_gives_squared_loss():
    theta, y = np.array([[1e12, -3.0], [1e8 + 0.5, 2.0]]), np.array([[1e12 + 1, -1.0], [1e8, 2.0]])
    loss, grad = fy.fy_loss_and_grad(theta, y, fy.Cube(-INF, INF))
    assert loss.tolist() == [2.5, 0.125]
    np.testing.assert_array_equal(grad, theta - y)
    with pytest.raises(ValueError, match="unbounded"):
        fy.predict(theta, fy.Cube(-INF, INF), fy.Gibbs())


def test_nonnegative_orthant_gives_poisson_loss():
    theta, y = np.array([[0.5, -900.0], [900.0, 0.0]]), np.array([[3.0, 1.0], [1.0, 1.0]])
    expected = (np.exp(theta[0] - 1) + xlogy(y[0], y[0]) - theta[0] * y[0]).sum()
    np.testing.assert_allclose(fy.fy_loss(theta, y, fy.Cube(0, INF), fy.Shannon()), [expected, INF])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [1, 7, 1024, 2500])
def test_unit_cube_gives_logistic_loss(dtype, d):
    rng = np.random.default_rng(d)
    theta = (4 * rng.normal(size=(200 if d < 9 else 3, d))).astype(dtype)
    y = rng.random(theta.shape).astype(dtype)
    y[1:] = y[1:].round()
    x, p = theta.astype(float), y.astype(float)
    terms = (
        p * np.logaddexp(0, -x) + (1 - p) * np.logaddexp(0, x) + xlogy(p, p) + xlogy(1 - p, 1 - p)
    )
    loss, grad = fy.fy_loss_and_grad(theta, y, fy.Cube(), fy.BinaryEntropy())
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(loss, terms.sum(axis=1), rtol=50 * eps)
    np.testing.assert_allclose(grad, expit(x) - p, atol=2 * eps)


def make_small_loss_cases():
    exp, log, mpf = mpmath.exp, mpmath.log, mpmath.mpf
    with mpmath.workdps(120):
        softplus = log(1 + exp(-40))
        p = 1 / (1 + exp(-mpf(1e-6)))
        m = exp(mpf(1 - 1e-6) - 1)
        return [
            (fy.Cube(), fy.BinaryEntropy(), [40, -40], [1, 0], 2 * softplus),
            (fy.Cube(), fy.Gibbs(), [40, -40], [1, 0], 2 * softplus),
            (fy.Cube(), fy.BinaryEntropy(), [1e-6], [0.5], -log(4 * p * (1 - p)) / 2),
            (fy.Cube(), fy.SquaredL2(), [1 - 2.0**-40, -3], [1, 0], 2.0**-81),
            (fy.Cube(), fy.Shannon(), [1 - 1e-6], [1], m - 1 - log(m)),
            (fy.Budget(1, 1), fy.Shannon(), [40, 0], [1, 0], softplus),
            (fy.Budget(1, 1), fy.BinaryEntropy(), [80, 0], [1, 0], 2 * softplus),
            (fy.Budget(1, 1), fy.Tsallis(1.25), [3.999, 0], [1, 0], 7.812499999919e-19),
            (fy.Permutahedron([0, 1]), fy.Shannon(), [40, 0], [1, 0], softplus),
            (fy.Permutahedron(), fy.SquaredL2(), [5, 6 - 2.0**-30], [1, 2], 2.0**-62),
            (fy.OrderSimplex(), fy.BinaryEntropy(), [30, 50], 2, 2 * softplus),
            (fy.OrderSimplex(), fy.Gibbs(), [40, -40], 1, log(1 + 2 * exp(-40))),
            (fy.OrderSimplex(), fy.Gibbs(), [1e-6], [0.5], -log(4 * p * (1 - p)) / 2),
        ]


@pytest.mark.parametrize(("oracle", "omega", "theta", "y", "expected"), make_small_loss_cases())
def test_relative_accuracy_of_small_losses(oracle, omega, theta, y, expected):
    np.testing.assert_allclose(fy.fy_loss(theta, y, oracle, omega), float(expected), rtol=1e-8)


@pytest.mark.parametrize("d", [1, 2, 9, 64, 65, 513])
@pytest.mark.parametrize("omega", [fy.SquaredL2(0.7), fy.Shannon(), fy.Tsallis(1.5)], ids=repr)
def test_row_is_independent_of_batch(d, omega):
    rng = np.random.default_rng(d)
    theta = rng.normal(size=(70, d)) * rng.choice([0.1, 3, 1e4], (70, 1))
    theta[::4, d - d // 3 :] = -INF
    weights = np.maximum(np.arange(d) - d // 3, 0) / 7
    for oracle in (
        fy.Cube(),
        fy.Budget(d // 4, d // 2),
        fy.Permutahedron(weights),
        fy.OrderSimplex(),
    ):
        y, g = make_targets(oracle, theta)[2], rng.normal(size=theta.shape)
        results = []
        for rows in (slice(None), slice(3, None, 5)):
            mu, vjp = predict_and_vjp(theta[rows], oracle, omega)
            results.append((mu, vjp(g[rows]), fy.fy_loss(theta[rows], y[rows], oracle, omega)))
        for full_batch, subset in zip(*results):
            np.testing.assert_array_equal(full_batch[3::5], subset)


@pytest.mark.parametrize("omega", [fy.SquaredL2(1e3), fy.BinaryEntropy(1e3)], ids=repr)
def test_finite_mask_does_not_amplify_rounding_error(omega):
    theta = np.random.default_rng(0).normal(size=(50, 300))
    theta[:, 0] = np.finfo(float).min
    oracle = fy.Permutahedron(np.eye(300)[0] / 3)
    assert fy.fy_loss(theta, fy.predict(theta, oracle, omega), oracle, omega).max() <= 1e-20


@parametrize_pairs(
    [
        (oracle, type(omega)(1e-310))
        for oracle, omega in PAIRS + GIBBS
        if type(omega) is not fy.Tsallis
    ]
)
def test_subnormal_gamma_gives_maximizer(oracle, omega):
    theta = np.array([2.0, 0.0, 0.0, -1.0, 0.5, 3.0])
    assert theta @ fy.predict(theta, oracle, omega) == pytest.approx(theta @ oracle(theta))


@pytest.mark.parametrize("nonfinite_value", [-np.inf, np.nan])
@pytest.mark.parametrize(
    ("oracle", "omega"),
    [
        *itertools.product(
            [fy.Cube(), fy.Budget(1, 2), fy.Permutahedron([0, 0.25, 0.5, 1]), fy.OrderSimplex()],
            [fy.SquaredL2(), fy.Shannon(), fy.Tsallis(1.5), fy.BinaryEntropy()],
        ),
        (fy.Cube(), fy.Gibbs()),
        (fy.OrderSimplex(), fy.Gibbs()),
    ],
    ids=repr,
)
def test_vjp_ignores_forbidden_coordinates(oracle, omega, nonfinite_value):
    vjp = fy.predict_and_vjp([0.6, 0.5, 0.4, -np.inf], oracle, omega)[1]
    assert np.array_equal(vjp([1, 0, 2, nonfinite_value]), vjp([1, 0, 2, 0]))


def test_binary_entropy_on_simplex_is_optimal():
    x, pair = np.random.default_rng(0).normal(size=(3, 3000)), (fy.Simplex(), fy.BinaryEntropy())
    mu = fy.predict(x, *pair)
    assert np.ptp(x - np.log(mu / (1 - mu)), axis=1).max() < 1e-12
    assert np.allclose(mu.sum(axis=1), 1, rtol=1e-12)
    with pytest.raises(ValueError, match=r"instance 1.*forbidden"):
        fy.predict([[0, 1], [-np.inf, -np.inf]], *pair)
