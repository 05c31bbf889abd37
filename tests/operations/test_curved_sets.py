"""Derivatives on balls in both frameworks."""

import pytest

import fysolve as fy

CURVED = [(fy.NormBall(3, 0.5), (2, 4)), (fy.NuclearBall(2), (2, 3, 4))]


@pytest.mark.parametrize(("ball", "shape"), CURVED, ids=repr)
def test_first_derivative_and_loss_hessian(
    framework, rng, assert_close, finite_difference, ball, shape
):
    theta, v = rng.normal(size=(2, *shape))
    y = ball(v) / 2
    expected = finite_difference(lambda x: fy.predict(x, ball), theta, v)
    gradient = framework.grad(lambda x: framework.lib.fy_loss(x, y, ball, reduction="sum"))
    assert_close(framework.vjp(lambda x: framework.lib.predict(x, ball), theta, v), expected, 1e-7)
    assert_close(framework.jvp(gradient, theta, v), expected, 1e-7)


@pytest.mark.parametrize(("ball", "shape"), CURVED, ids=repr)
def test_second_derivative_raises(framework, rng, ball, shape):
    theta, v = rng.normal(size=(2, *shape))
    gradient = framework.grad(lambda x: framework.lib.predict(x, ball).sum())
    for differentiate in framework.jvp, framework.vjp:
        with pytest.raises(NotImplementedError, match="curved set"):
            differentiate(gradient, theta, v)


def test_second_derivative_on_polyhedral_ball_is_zero(framework, rng, assert_close):
    theta, v = rng.normal(size=(2, 4))
    gradient = framework.grad(lambda x: framework.lib.predict(x, fy.NormBall(1)).sum())
    assert_close(framework.jvp(gradient, theta, v), 0 * v)


def test_ball_is_constructed_under_compilation(framework, rng, assert_close):
    theta = rng.normal(size=(2, 4))
    predict = framework.jit(lambda x: framework.lib.predict(x, fy.NormBall(1.5, 0.5)))
    assert_close(framework(predict, theta), fy.predict(theta, fy.NormBall(1.5, 0.5)))
