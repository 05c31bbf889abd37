"""The default stopping rule does not depend on the units of the objective or of the polytope."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax, xlogy

import fysolve as fy

RNG = np.random.default_rng(0)
THETA, COTANGENT, DESIGN = RNG.normal(size=16) / 2, RNG.normal(size=16), RNG.normal(size=(40, 16))
RESPONSE = DESIGN[:, :3].sum(axis=1) / 5 + RNG.normal(size=40) / 10
# The factors on the objective and on the polytope.
UNITS = [(1e-8, 1), (1e8, 1), (1, 1e-8), (1, 1e8), (1e-16, 1e-8), (1e16, 1e8)]


def maximize_on_l1_ball(scores):
    return np.eye(len(scores))[np.abs(scores).argmax()] * np.copysign(1, scores)


def maximize_assignment(scores):
    return np.eye(4)[linear_sum_assignment(scores.reshape(4, 4), maximize=True)[1]].ravel()


ORACLES = {"l1": maximize_on_l1_ball, "cube": lambda s: s > 0, "assignment": maximize_assignment}


def make_custom(value, grad):
    def scale_problem(c, length):
        omega = fy.Regularizer(
            lambda x: c * value(x / length), lambda x: c / length * grad(x / length)
        )
        return omega, c / length * THETA

    return scale_problem


# Each maps the two factors to a regularizer and scores whose solution is scaled by `length`.
PROBLEMS = {
    "squared": lambda c, length: (fy.SquaredL2(c / length**2), c / length * THETA),
    "norm": lambda c, length: (fy.Norm(3, c / length), c / length * THETA),
    "least-squares": make_custom(
        lambda x: np.sum((DESIGN @ x - RESPONSE) ** 2) / 2,
        lambda x: DESIGN.T @ (DESIGN @ x - RESPONSE),
    ),
    "quartic": make_custom(lambda x: np.sum(x**4), lambda x: 4 * x**3),
    "elastic-net": make_custom(
        lambda x: np.sum(np.abs(x) / 10 + x * x / 2), lambda x: np.sign(x) / 10 + x
    ),
    "shannon": lambda c, length: (fy.Shannon(c / length), c / length * (THETA + np.log(length))),
    "tsallis": lambda c, length: (
        fy.Tsallis(1.5, c / length**1.5),
        c / length * THETA + c / length**1.5 * (length**0.5 - 1) / 0.75,
    ),
    "custom-entropy": make_custom(lambda x: xlogy(x, x).sum(), lambda x: np.log(x) + 1),
}
ENTROPIES = "shannon", "tsallis", "custom-entropy"


@pytest.mark.parametrize(
    "problem, polytope",
    [(a, b) for a in PROBLEMS for b in ORACLES if not (a in ENTROPIES and b == "l1")],
)
def test_accuracy_calls_and_derivative_do_not_depend_on_units(problem, polytope):
    def solve(c, length):
        omega, theta = PROBLEMS[problem](c, length)
        return fy.frank_wolfe(theta, lambda s: length * ORACLES[polytope](s), omega)

    expected = solve(1, 1.0)
    derivative = expected.vjp(COTANGENT)
    for c, length in UNITS:
        actual = solve(c, length)
        assert_allclose(actual.mu / length, expected.mu, atol=1e-6)
        assert_allclose(actual.vjp(COTANGENT) * c / length**2, derivative, atol=1e-4)
        assert actual.n_iter <= 1.5 * expected.n_iter + 10
        assert actual.gap <= max(1e-9 * PROBLEMS[problem](c, length)[0].gamma, 1e-11 * c)


@pytest.mark.parametrize("length", [1e-8, 1e-4, 1e4, 1e8])
def test_scaled_simplex_matches_closed_forms(length):
    hull = fy.Hull(length * np.eye(16))
    assert_allclose(fy.predict(length * THETA, hull) / length, fy.sparsemax(THETA), atol=1e-12)
    assert_allclose(fy.predict(THETA, hull, fy.Shannon()) / length, softmax(THETA), atol=1e-8)


def test_small_polytope_whose_first_vertex_is_zero():
    theta = THETA - 22
    solution = fy.frank_wolfe(theta, lambda s: 1e-8 * (s > 0), fy.Shannon())
    assert_allclose(solution.mu, np.exp(theta - 1), rtol=1e-4)


@pytest.mark.parametrize("length", [1e-8, 1e-4, 1e8])
@pytest.mark.parametrize("callback", [None, lambda n_iter, gap: None])
def test_regularizer_is_evaluated_near_polytope_whose_first_vertex_is_zero(length, callback):
    theta, center = -np.abs(THETA), np.linspace(0, 1.5, 16)
    omega = fy.Regularizer(
        lambda x: np.cosh(x / length - center).sum(),
        lambda x: np.sinh(x / length - center) / length,
    )
    solution = fy.frank_wolfe(theta / length, lambda s: length * (s > 0), omega, callback=callback)
    assert_allclose(solution.mu / length, (center + np.arcsinh(theta)).clip(0, 1), atol=1e-6)


def test_fast_growing_regularizer_does_not_loosen_the_gap():
    omega, theta = fy.Regularizer(lambda x: np.exp(x).sum(), np.exp), np.array([2.0, 5.0, 0.5])
    solution = fy.frank_wolfe(theta, lambda s: 30.0 * (s > 0), omega)
    assert solution.gap <= 1e-9
    assert_allclose(solution.mu, np.log(theta).clip(0), atol=1e-6)


def test_regularizer_offset_does_not_change_prediction():
    omega = fy.Regularizer(lambda x: 1e10 + x @ x / 2, lambda x: x)
    assert_allclose(fy.predict(THETA, fy.Simplex(), omega), fy.sparsemax(THETA), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_ill_conditioned_active_set_stops_at_its_rounding_level(seed):
    theta, tree = np.random.default_rng(seed).normal(size=(100, 100)), fy.Tree()
    expected = fy.frank_wolfe(theta, tree)
    actual = fy.frank_wolfe(1e8 * theta, lambda s: 1e8 * tree(s))
    assert_allclose(actual.mu / 1e8, expected.mu, atol=1e-8)
    assert actual.n_iter < 1.5 * expected.n_iter
