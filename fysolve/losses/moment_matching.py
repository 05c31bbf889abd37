"""Fitting a Gibbs distribution to given marginals, as a membership test for dense targets.

A point y is in the polytope if and only if log Z(θ) − ⟨θ, y⟩ is bounded below. The gradient of that
function is μ(θ) − y, and every μ(θ) is in the polytope (Wainwright and Jordan, 2008, chapter 3).
"""

import math

import numpy as np

from fysolve.arrays import Floats
from fysolve.problem.flattening import flatten_parts, replace_scores
from fysolve.problem.oracle_call import call_oracle
from fysolve.problem.problem import Problem
from fysolve.problem.targets import TARGET_TOLERANCE
from fysolve.regularizers.gibbs import Gibbs
from fysolve.solvers.registry import find_specialized_solver, select_solver

# A target that the marginals match this closely counts as a point of the polytope.
MATCH_TOLERANCE = 1e-6
# The fit stops after this many evaluations without a 10% decrease in the distance. The second
# limit applies while stopping could reject a valid target.
_MAX_STALLED_COUNT, _MAX_STALLED_COUNT_IF_UNDECIDED = 30, 300
# Added to each variance in the diagonal preconditioner, to bound the steps on tiny marginals.
_VARIANCE_EPSILON = 1e-4
_GIBBS = Gibbs()


def has_marginals(problem: Problem) -> bool:
    """Return whether a solver computes the Gibbs marginals that `match_moments` needs."""
    solver = find_specialized_solver(problem, _GIBBS)
    return solver is not None and not solver.exceeds_size_limit(problem)


def match_moments(problem: Problem, y: Floats, scale: Floats) -> tuple[Floats, float, bool]:
    """Minimize log Z(θ) − ⟨θ, y⟩ by L-BFGS for one instance, with θ = -inf where `y` is 0.

    Returns the marginals nearest to `y`, their max-norm distance in units of `scale`, and whether a
    negative objective has proved that `y` is outside. The distance is infinite if the support of
    `y` contains no vertex.
    """
    from scipy.optimize import minimize

    support = np.flatnonzero(y > 0)
    moments, theta = y[support], np.full((1, len(y)), -np.inf)
    theta[0, support] = initial_scores = np.log(moments)
    try:
        vertex = call_oracle(replace_scores(problem, theta)).vertices
    except ValueError:
        return y, math.inf, True
    # The loss of a vertex is log Z(θ) − ⟨θ, vertex⟩.
    offset = flatten_parts(problem.to_dense(vertex))[0, support] - moments
    solver, preconditioner = (
        select_solver(problem, _GIBBS),
        1 / np.sqrt(moments + _VARIANCE_EPSILON),
    )
    nearest, distances, is_outside = y, [math.inf], False

    def evaluate_objective(z: Floats) -> tuple[float, Floats]:
        nonlocal nearest, is_outside
        theta[0, support] = scores = initial_scores + preconditioner * z
        losses, prediction = solver.compute_loss_and_prediction(
            replace_scores(problem, theta), _GIBBS, vertex
        )
        marginals, value = flatten_parts(prediction.mu)[0], losses[0] + scores @ offset
        distance = float(np.abs((marginals - y) / scale).max())
        if distance < distances[-1]:
            nearest = marginals
        distances.append(min(distance, distances[-1]))
        is_outside |= value < -MATCH_TOLERANCE
        return value, preconditioner * (marginals[support] - moments)

    def check_progress(intermediate_result: object) -> None:
        is_near = distances[-1] <= TARGET_TOLERANCE / 4
        count = _MAX_STALLED_COUNT if is_near or is_outside else _MAX_STALLED_COUNT_IF_UNDECIDED
        earlier_distance = distances[max(len(distances) - 1 - count, 0)]
        is_decided = is_outside and distances[-1] <= TARGET_TOLERANCE / 10
        if distances[-1] <= MATCH_TOLERANCE or distances[-1] > 0.9 * earlier_distance or is_decided:
            raise StopIteration

    minimize(
        evaluate_objective,
        np.zeros(len(support)),
        jac=True,
        method="L-BFGS-B",
        callback=check_progress,
        options={"ftol": 0.0, "gtol": 0.0},
    )
    return nearest, distances[-1], is_outside
