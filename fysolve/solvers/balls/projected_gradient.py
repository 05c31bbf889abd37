"""A user's regularizer on a curved ball, by the spectral projected gradient method.

Frank-Wolfe converges sublinearly on a face of the nuclear-norm ball, and a projection costs little
more than an oracle call. The oracle still certifies the result with the Frank-Wolfe gap.

See Birgin, Martínez and Raydan, "Nonmonotone Spectral Projected Gradient Methods on Convex Sets",
SIAM Journal on Optimization, 2000.
"""

from collections import deque

import numpy as np

from fysolve.arrays import EPS, Floats, Parts
from fysolve.engine.jacobian import make_curved_set_error
from fysolve.problem.oracle_call import find_dense_vertices
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega
from fysolve.regularizers.custom import Regularizer
from fysolve.solvers.balls.nuclear import MIN_PARTIAL_SIZE, SubspaceProjector
from fysolve.solvers.balls.projection import get_ball, project
from fysolve.solvers.base import Prediction, Solver
from fysolve.solvers.frank_wolfe import FrankWolfeSolver
from fysolve.threads import check_interrupt

_HISTORY_LENGTH = 10  # of the objective values that the line search compares with
_MAX_BACKTRACKS = 30
_STEPS_PER_GAP = 3
# After this many checks of the gap that do not halve it, as at a kink of Ω, Frank-Wolfe is used.
_MAX_STAGNANT_CHECKS = 200
# The rounding error of a projection, relative to its argument.
_ROUNDING = 64 * EPS


class ProjectedGradientSolver(Solver):
    def is_applicable(self, problem: Problem, omega: Omega) -> bool:
        context = problem.context
        return problem.oracle.is_curved and context.store is None and context.max_iter != 0

    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        assert isinstance(omega, Regularizer)
        problem = problem.to_float64()
        mu, gaps = np.empty(problem.scores.shape), np.empty(len(problem))
        for row in range(len(problem)):
            instance = problem.take(slice(row, row + 1))
            prediction = _solve_instance(instance, omega)
            prediction = prediction or FrankWolfeSolver().predict(instance, omega)
            mu[row : row + 1], gaps[row : row + 1] = prediction.mu[0], prediction.gap
        problem.record_gaps(gaps)
        return Prediction((mu,), gaps)

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        raise make_curved_set_error(problem, omega)


def _solve_instance(problem: Problem, omega: Regularizer) -> Prediction | None:
    """Return the prediction of a batch of one instance, or None if the method stalls."""
    ball, theta, context = get_ball(problem), problem.scores, problem.context
    mu, is_large = (
        np.zeros(theta.shape),
        theta.ndim == 3 and min(theta.shape[1:]) >= MIN_PARTIAL_SIZE,
    )
    projector = SubspaceProjector(theta.shape[2]) if is_large else None
    gradient, value = omega.compute_gradient(mu[0]), omega.compute_values(mu)[0]
    history = deque([-value], _HISTORY_LENGTH)
    ascent, theta_norm = theta - gradient, _compute_norm(theta)
    step_size = ball.radius / (_compute_norm(ascent) or 1)
    # Until Ω's curvature is measured, only a gap at rounding level terminates the solve.
    curvature, reference_gap, stagnant_count, check_count = 0.0, np.inf, 0, 0

    while stagnant_count <= _MAX_STAGNANT_CHECKS:
        for _ in range(_STEPS_PER_GAP):
            if projector:
                target = projector.project((mu + step_size * ascent)[0] / ball.radius)
                direction = ball.radius * target - mu
            else:
                direction = project(ball, mu + step_size * ascent) - mu
            slope = np.vdot(ascent, direction)
            noise = _ROUNDING * (abs(value) + theta_norm * _compute_norm(mu))
            for _ in range(_MAX_BACKTRACKS):
                point = mu + direction
                value = omega.compute_values(point)[0]
                objective = np.vdot(theta, point) - value
                if objective >= min(history) + 1e-4 * slope - noise:
                    break
                direction, slope = direction / 2, slope / 2
            else:
                return None
            history.append(objective)
            previous, mu, gradient = gradient, point, omega.compute_gradient(point[0])
            ascent, change = theta - gradient, gradient - previous
            if (product := np.vdot(direction, change)) > 0:
                # The shorter Barzilai-Borwein step, which rarely needs backtracking.
                step_size = product / np.vdot(change, change)
                curvature = 1 / step_size
            else:
                step_size *= 10
            step_size = min(step_size, 1e6 * ball.radius / (_compute_norm(ascent) or 1))
            check_interrupt()

        size, check_count = _compute_norm(mu), check_count + 1
        magnitude = theta_norm + _compute_norm(gradient) + curvature * size
        target_gap = max(
            context.tol * min(omega.gamma, curvature * ball.radius**2),
            _ROUNDING * magnitude * (size + ball.radius),
        )
        # A lower bound on the gap saves the oracle calls that cannot terminate the solve.
        gap, is_last = 0.0, check_count == context.max_iter
        if projector:
            gap = ball.radius * projector.bound_spectral_norm(ascent[0]) - np.vdot(ascent, mu)
        if gap <= target_gap or is_last:
            edge = find_dense_vertices(problem, ascent)[0] - mu
            if (gap := float(np.vdot(ascent, edge))) <= target_gap or is_last:
                # The gap is a bound only if `grad` is a subgradient.
                omega.check_tangent(mu, np.concatenate([mu / 2, mu + edge / 2]))
                return Prediction((mu,), max(gap, 0.0))
        is_halved = gap < reference_gap / 2
        reference_gap, stagnant_count = (
            (gap, 0) if is_halved else (reference_gap, stagnant_count + 1)
        )
    return None


def _compute_norm(x: Floats) -> float:
    return float(np.linalg.norm(x))
