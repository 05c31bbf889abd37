"""`SquaredL2` on a ball: the Euclidean projection of θ / gamma."""

import math

import numpy as np

from fysolve.arrays import Floats, Parts
from fysolve.oracles.ball import Ball, normalize_magnitudes
from fysolve.oracles.norm_ball import NormBall
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega, reshape_per_instance
from fysolve.solvers.balls import nuclear, p_norm
from fysolve.solvers.base import Prediction, Solver

# In radii. A point that is further away is scaled to this distance, so that norms cannot overflow.
_MAX_DISTANCE = 1e250


class ProjectionSolver(Solver):
    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        return Prediction((project(get_ball(problem), problem.scores, omega.gamma),))

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        ball, cotangent = get_ball(problem), g[0].astype(np.float64, copy=False)
        x = _divide_by_radius(ball, problem.scores, omega.gamma)
        if isinstance(ball, NormBall):
            return (p_norm.multiply_jacobian(x, cotangent, ball.p) / omega.gamma,)
        return (nuclear.multiply_jacobian(x, cotangent) / omega.gamma,)


def get_ball(problem: Problem) -> Ball:
    assert isinstance(problem.oracle, Ball)
    return problem.oracle


def project(ball: Ball, scores: Floats, gamma: float = 1.0) -> Floats:
    """Return the projection of each instance of `scores / gamma`, in float64."""
    x = _divide_by_radius(ball, scores, gamma)
    unit = p_norm.project(x, ball.p) if isinstance(ball, NormBall) else nuclear.project(x)
    return ball.radius * unit


def _divide_by_radius(ball: Ball, scores: Floats, gamma: float) -> Floats:
    scores = scores.astype(np.float64, copy=False)
    with np.errstate(over="ignore"):
        x = scores / gamma / ball.radius
    is_separable = isinstance(ball, NormBall) and ball.p == math.inf
    if is_separable or max(x.max(initial=0), -x.min(initial=0)) <= _MAX_DISTANCE:
        return x
    is_far = (np.abs(x) > _MAX_DISTANCE).any(axis=tuple(range(1, x.ndim)))
    far = _MAX_DISTANCE * normalize_magnitudes(scores)[0]
    return np.where(reshape_per_instance(is_far, x), far, x)
