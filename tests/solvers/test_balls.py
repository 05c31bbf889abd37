"""`NormBall` and `NuclearBall`, against SciPy, optimality conditions and finite differences."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import fysolve as fy

ORDERS = [1, 1.001, 1.5, 2, 3, 200, np.inf]
CASES = [(fy.NormBall(p, 1.5), (6,)) for p in ORDERS]
CASES += [(fy.NuclearBall(1.5), shape) for shape in [(3, 5), (5, 3), (1, 4)]]
CURVED = [(fy.NormBall(3, 1.5), (4,)), (fy.NuclearBall(1.5), (3, 4))]
with_balls = pytest.mark.parametrize(("ball", "shape"), CASES, ids=repr)
with_curved_balls = pytest.mark.parametrize(("ball", "shape"), CURVED, ids=repr)


def make_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def make_batch(shape):
    """Return instances inside, near and far outside the ball, with a zero score in each."""
    theta = make_normal(4, *shape) * np.reshape([0.05, 1, 3, 100], (4, *[1] * len(shape)))
    theta.reshape(4, -1)[:, 1] = 0
    return theta


def compute_norm(ball, x, is_dual=False):
    if isinstance(ball, fy.NuclearBall):
        return np.linalg.norm(x, 2 if is_dual else "nuc")
    p = {1: np.inf, np.inf: 1}.get(ball.p) or ball.p / (ball.p - 1) if is_dual else ball.p
    scale = np.abs(x).max() or 1
    return scale * np.linalg.norm(x / scale, p)


def compute_gap(ball, ascent, mu):
    assert compute_norm(ball, mu) <= ball.radius * (1 + 1e-12)
    return ball.radius * compute_norm(ball, ascent, is_dual=True) - np.vdot(ascent, mu)


def with_radius(ball, radius):
    return (
        fy.NuclearBall(radius) if isinstance(ball, fy.NuclearBall) else fy.NormBall(ball.p, radius)
    )


def make_squared_error(observed, weights):
    return fy.Regularizer(
        lambda x: np.sum(weights * (x - observed) ** 2) / 2, lambda x: weights * (x - observed)
    )


@pytest.mark.parametrize(("ball", "shape"), [*CASES, (fy.NuclearBall(1.5), (90, 80))], ids=repr)
def test_oracle_attains_dual_norm(ball, shape):
    theta = make_batch(shape)
    theta[0] = 0
    vertices = ball(theta)
    assert_array_equal(ball(theta), vertices)
    for scores, vertex in zip(theta, vertices):
        assert compute_norm(ball, vertex) == pytest.approx(1.5, rel=1e-12)
        assert abs(compute_gap(ball, scores, vertex)) <= 1e-12 * np.abs(scores).sum()


@with_balls
def test_projection_is_optimal(ball, shape):
    theta = make_batch(shape)
    mu = fy.predict(theta, ball, fy.SquaredL2(2))
    for scores, point in zip(theta, mu):
        assert compute_gap(ball, scores - 2 * point, point) <= 1e-12 * np.abs(scores).sum()
    assert fy.predict(theta.astype(np.float32), ball).dtype == np.float32
    assert fy.predict(theta[:0], ball).shape == (0, *shape)


@pytest.mark.parametrize("p", [1.5, 2, 4])
def test_projection_matches_scipy(p):
    theta = 2 * make_normal(5)
    expected = minimize(
        lambda x: np.sum((x - theta) ** 2),
        np.zeros(5),
        constraints={"type": "ineq", "fun": lambda x: 1 - np.sum(np.abs(x) ** p)},
        tol=1e-13,
    )
    assert_allclose(fy.predict(theta, fy.NormBall(p)), expected.x, atol=1e-6)


@pytest.mark.parametrize("radius", [1e-3, 5, 100, 500, 1e4])
@pytest.mark.parametrize("decay", [1, 0.5])
def test_large_nuclear_projection_matches_svd(radius, decay):
    theta = make_normal(90, 70) * decay ** np.arange(70)
    left, values, right = np.linalg.svd(theta, full_matrices=False)
    shrunk = fy.project_simplex(values, radius) if values.sum() > radius else values
    expected = (left * shrunk) @ right
    assert_allclose(fy.predict(theta, fy.NuclearBall(radius)), expected, atol=1e-12)


def check_derivative(theta, ball):
    g, omega = make_normal(*theta.shape, seed=1), fy.SquaredL2(0.7)
    forward, backward = (fy.predict(theta + step * g, ball, omega) for step in (1e-6, -1e-6))
    expected = (forward - backward) / 2e-6
    assert_allclose(fy.predict_and_vjp(theta, ball, omega)[1](g), expected, atol=1e-6)


@with_balls
def test_vjp_matches_finite_differences(ball, shape):
    # For these orders, a difference across a score of 0 has an error of first order in the step.
    check_derivative(make_batch(shape) + 0.01 * (getattr(ball, "p", 2) in (1.5, 3)), ball)


@pytest.mark.parametrize("values", [[3, 3, 3], [3, 3, 0], [3, 0.1, 0.1], [3, 0, 0], [0, 0, 0]])
def test_vjp_at_repeated_singular_values(values):
    left, right = np.linalg.qr(make_normal(3, 3))[0], np.linalg.qr(make_normal(5, 3))[0]
    check_derivative((left * values) @ right.T, fy.NuclearBall(1.5))


@with_balls
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_results_are_scale_invariant(ball, shape, unit):
    theta, g, scaled = make_batch(shape), make_normal(4, *shape), with_radius(ball, 1.5 * unit)
    mu, vjp = fy.predict_and_vjp(theta, ball)
    scaled_mu, scaled_vjp = fy.predict_and_vjp(theta * unit, scaled)
    assert_allclose(scaled_mu / unit, mu, atol=1e-11)
    assert_allclose(scaled_vjp(g), vjp(g), atol=1e-9)
    losses = fy.fy_loss(theta * unit, mu[::-1] * unit, scaled)
    assert_allclose(losses / unit**2, fy.fy_loss(theta, mu[::-1], ball), rtol=1e-9)
    solution = fy.frank_wolfe(theta[2] * unit, scaled)
    assert_allclose(solution.mu / unit, mu[2], atol=1e-4)


@with_balls
@pytest.mark.parametrize("scale", [1e12, 1e300])
def test_large_scores_select_the_vertex(ball, shape, scale):
    theta = make_normal(*shape)
    assert_allclose(fy.predict(scale * theta, ball), ball(theta), atol=1e-8)
    assert_allclose(fy.frank_wolfe(scale * theta, ball).mu, ball(theta), atol=1e-8)
    loss = fy.fy_loss(scale * theta, np.zeros(shape), ball)
    assert loss / scale == pytest.approx(np.vdot(theta, ball(theta)))


@with_balls
def test_targets_are_checked_and_renormalized(ball, shape):
    theta, y = make_normal(*shape), ball(make_normal(*shape, seed=1))
    mu = fy.predict(theta, ball)
    loss, gradient = fy.fy_loss_and_grad(theta, 1.005 * y, ball)
    assert loss == pytest.approx((np.sum((y - theta) ** 2) - np.sum((mu - theta) ** 2)) / 2)
    assert_allclose(gradient, mu - y, atol=1e-12)
    assert fy.fy_loss(theta, mu, ball) <= 1e-13
    with pytest.raises(ValueError, match="the target has the norm 1.53"):
        fy.fy_loss(theta, 1.02 * y, ball)


@with_curved_balls
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("radius", [1.5, 50])
def test_user_regularizer_is_certified(ball, shape, unit, radius):
    observed, weights = 2 * make_normal(*shape), make_normal(*shape, seed=1).clip(0)
    theta, omega = 0.1 * make_normal(2, *shape), make_squared_error(unit * observed, weights)
    for scores, mu in zip(theta, fy.predict(unit * theta, with_radius(ball, radius * unit), omega)):
        ascent = scores - weights * (mu / unit - observed)
        assert compute_gap(with_radius(ball, radius), ascent, mu / unit) <= 1e-9 * radius**2 * 3


@pytest.mark.parametrize("shape", [(70, 90), (90, 70)])
def test_matrix_completion_recovers_low_rank_matrix(shape):
    matrix = make_normal(shape[0], 2) @ make_normal(2, shape[1], seed=1)
    mask = make_normal(*shape, seed=2) > 0
    ball = fy.NuclearBall(0.9 * np.linalg.norm(matrix, "nuc"))
    mu = fy.predict(np.zeros(shape), ball, make_squared_error(matrix, mask))
    assert compute_gap(ball, mask * (matrix - mu), mu) <= 2e-9
    assert np.linalg.matrix_rank(mu, tol=1e-6) == 2


def test_user_regularizer_with_kinks():
    theta, omega = np.array([3, 0.5, -2]), fy.Regularizer(lambda x: np.abs(x).sum(), np.sign)
    assert_allclose(fy.predict(theta, fy.NormBall(), omega), [2, 0, -1] / np.sqrt(5), atol=1e-4)


def test_wrong_gradient_raises():
    omega = fy.Regularizer(lambda x: -x @ x / 2, lambda x: -x)
    with pytest.raises(fy.RegularizerError, match="not convex"):
        fy.predict([1.0, 2.0], fy.NormBall(), omega)


@with_curved_balls
@pytest.mark.parametrize("omega", [fy.Zero(), fy.Norm(2), make_squared_error(0, 1)], ids=type)
def test_unsupported_derivative_raises(ball, shape, omega):
    theta = 3 * make_normal(*shape)
    with pytest.raises(fy.OracleError, match="curved"):
        fy.predict_and_vjp(theta, ball, omega)[1](theta)
    with pytest.raises(fy.OracleError, match="curved"):
        fy.frank_wolfe(theta, ball).vjp(theta)


@pytest.mark.parametrize("p", [1, np.inf])
def test_frank_wolfe_vjp_on_polyhedral_ball(p):
    theta, g, ball = make_batch((6,)), make_normal(4, 6), fy.NormBall(p, 1.5)
    expected = fy.predict_and_vjp(theta, ball)[1](g)
    assert_allclose(fy.frank_wolfe(theta, ball).vjp(g), expected, atol=1e-9)


@with_balls
def test_pickle_round_trip(ball, shape):
    restored = pickle.loads(pickle.dumps(ball))
    assert restored == ball != with_radius(ball, 2)
    assert restored.signature.ndim == len(shape)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fy.NormBall(0.5), ValueError, "p must be at least 1"),
        (lambda: fy.NormBall(np.nan), ValueError, "p must be at least 1"),
        (lambda: fy.NormBall("2"), TypeError, "p must be a real number"),
        (lambda: fy.NuclearBall(0), ValueError, "radius must be positive"),
        (lambda: fy.NuclearBall([1, 2]), TypeError, "radius must be a real number"),
        (lambda: fy.NormBall()([-np.inf, 1]), ValueError, "-inf"),
        (lambda: fy.NuclearBall()(np.zeros((0, 2))), ValueError, "nonempty"),
        (lambda: fy.predict([1.0], fy.NormBall(), fy.Shannon()), ValueError, "negative"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
