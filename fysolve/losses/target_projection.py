"""Projection of a fractional target onto its polytope, which also decides membership.

The target's parts are concatenated and divided by a scale for each coordinate, so that the linear
parts count in the distance and the tolerances do not depend on the units.
"""

import numpy as np

from fysolve.arrays import Bools, Floats, Ints, Parts, as_rows
from fysolve.engine.batch import solve_batch
from fysolve.losses.moment_matching import MATCH_TOLERANCE, has_marginals, match_moments
from fysolve.oracles.base import BuiltinPolytope, get_polytope
from fysolve.problem.context import SolveContext
from fysolve.problem.flattening import flatten_parts, replace_scores, split_parts
from fysolve.problem.oracle_call import call_oracle
from fysolve.problem.problem import Problem, VertexBatch, Vertices
from fysolve.problem.targets import TARGET_TOLERANCE, round_near_integers
from fysolve.regularizers.squared_l2 import SquaredL2
from fysolve.solvers.frank_wolfe import FrankWolfeSolver
from fysolve.solvers.registry import select_solver

# An exact penalty on mass where the target is 0. Unlike -inf, it keeps the projection feasible.
_ZERO_PENALTY = 100.0
# Wolfe's method needs up to one oracle call for each nonzero coordinate of the target. Above this
# many, moment matching comes first where the polytope has marginals.
_MAX_WOLFE_SUPPORT = 200
# A fit that stalls this near a target, without any evidence against it, leaves it unchanged.
_STALL_TOLERANCE = 1e-3
# A target that is provably too far away is rejected after the first number of oracle calls. The
# second limits Wolfe's method where it follows moment matching.
_EARLY_CALL_COUNT, _MAX_DENSE_CALL_COUNT = 64, 1000
# A gap of g bounds the error in the projection by √(2g).
_WOLFE_GAP = 1e-14
_WOLFE_ACCURACY = (2 * _WOLFE_GAP) ** 0.5
_EUCLIDEAN = SquaredL2()


def project_target(problem: Problem, target: Vertices) -> Vertices:
    """Project the instances in `problem.unverified_targets` onto the polytope.

    An instance that is already in the polytope is unchanged. One that is more than 1% away, or is
    integral and outside, raises `ValueError`.
    """
    if problem.unverified_targets is None:
        return target
    (rows, is_near, is_inexact), problem.unverified_targets = problem.unverified_targets, None
    point = tuple([part.copy() for part in problem.to_dense(target)])
    problem = problem.take(rows).to_float64()
    # The projection is exact whatever the loss's tolerances are. A cache only counts its calls.
    problem.context = SolveContext(store=problem.context.store)
    original = tuple([part[rows].astype(np.float64) for part in point])
    y, scale = flatten_parts(original), _get_scale(problem, original)

    projection = _project_point(problem, y, scale, is_near, is_inexact)
    distance = np.abs(projection - y) / scale
    tolerance = np.maximum(problem.target_rounding, np.where(is_inexact, 0, _WOLFE_ACCURACY))
    is_outside = distance.max(axis=1) > tolerance
    # A Euclidean projection can move one coordinate further than the max-norm projection.
    is_far = ~is_near & (distance.max(axis=1) > 2 * TARGET_TOLERANCE)
    is_integral = round_near_integers(problem, original)[1]
    _reject_targets(problem, is_far | (is_outside & is_integral & ~is_near), y, projection, scale)

    projected = round_near_integers(problem, split_parts(problem, projection))[0]
    extent = problem.oracle.get_extent(problem) or (-np.inf, np.inf)
    for part, values in zip(point, (projected[0].clip(*extent), *projected[1:])):
        part[rows[is_outside]] = values[is_outside]
    return point


def _get_scale(problem: Problem, point: Parts) -> Floats:
    """Return each coordinate's unit `(B, size)`. A linear part's is its maximum, at least 1."""
    first, *linear = point
    scales = [
        np.broadcast_to(get_polytope(problem).get_coordinate_scale(problem, first), first.shape)
    ]
    for rows in map(as_rows, linear):
        scales.append(np.broadcast_to(rows.max(axis=1, initial=1, keepdims=True), rows.shape))
    return flatten_parts(tuple(scales))


def _project_point(
    problem: Problem, y: Floats, scale: Floats, is_near: Bools, is_inexact: Bools
) -> Floats:
    """Return a point of the polytope near each row of `y`, with the same zeros if feasible."""
    extent = problem.oracle.get_extent(problem)
    penalty = _ZERO_PENALTY * (y == 0) * (extent is None or extent[0] >= 0)
    penalty[(y == 0) & (flatten_parts(problem.get_parts()) == -np.inf)] = np.inf

    solver = select_solver(problem, _EUCLIDEAN)
    if not isinstance(solver, FrankWolfeSolver):  # a closed form or a specialized solver
        projection_problem = replace_scores(problem, y - penalty * scale)
        projection_problem.check_scores()
        return flatten_parts(solver.predict(projection_problem, _EUCLIDEAN).mu)

    projection, distances = y.copy(), np.full(len(y), np.inf)
    is_dense = (np.count_nonzero(y, axis=1) > _MAX_WOLFE_SUPPORT) & has_marginals(problem)
    is_solved = np.zeros(len(y), bool)
    # A point is a convex combination of vertices that share its ones, so try that face first.
    is_binary = (np.arange(y.shape[1]) < problem.scores[0].size) & (extent == (0, 1))
    is_one = is_binary & (y >= 1 - 1e-12)
    if (rows := np.flatnonzero(is_one.any(axis=1) & ~is_inexact & ~is_dense)).size:
        arguments = y[rows], scale[rows], (penalty - _ZERO_PENALTY * is_one)[rows], rows >= 0
        projection[rows] = _run_wolfe(problem.take(rows), *arguments, _MAX_DENSE_CALL_COUNT)[0]
        is_solved[rows] = np.abs(projection - y)[rows].max(axis=1) <= _WOLFE_ACCURACY

    is_outside = is_inexact.copy()
    for row in np.flatnonzero(is_dense):
        instance = problem.take(slice(row, row + 1))
        projection[row], distances[row], is_proved = match_moments(instance, y[row], scale[row])
        is_outside[row] |= is_proved
    is_solved |= distances <= np.where(is_outside, TARGET_TOLERANCE / 2, _STALL_TOLERANCE)

    # The active set is no larger than the support, so a small support allows more calls.
    support_size = max(int(np.count_nonzero(y, axis=1).max()), 1)
    call_count = _MAX_DENSE_CALL_COUNT * max(2000 // support_size, 1)
    stages = (True, _EARLY_CALL_COUNT), (is_dense, call_count), (~is_dense, None)
    for is_selected, max_iter in stages:
        if (rows := np.flatnonzero(is_selected & ~is_solved)).size:
            arguments = y[rows], scale[rows], penalty[rows], is_near[rows]
            iterates, is_solved[rows] = _run_wolfe(problem.take(rows), *arguments, max_iter)
            errors = (np.abs(iterates - y[rows]) / scale[rows]).max(axis=1)
            is_better = is_solved[rows] | (errors < distances[rows]) | ~is_dense[rows]
            projection[rows[is_better]] = iterates[is_better]
            distances[rows[is_better]] = errors[is_better]
    is_unchanged = is_dense & (distances <= np.where(is_outside, MATCH_TOLERANCE, _STALL_TOLERANCE))
    return np.where(is_unchanged[:, None], y, projection)


def _run_wolfe(
    problem: Problem,
    y: Floats,
    scale: Floats,
    penalty: Floats,
    is_near: Bools,
    max_iter: int | None,
) -> tuple[Floats, Bools]:
    """Return the minimum-norm-point iterates for `y`, and which of them have converged.

    `penalty` is a linear cost on each coordinate. An instance that is provably over 1% from the
    polytope raises `ValueError`, unless `is_near` is True for it.
    """
    rows = np.arange(len(y), dtype=np.int64)
    flat = Problem(_ScaledPolytope(problem, scale), y / scale - penalty, (len(y),), args=(rows,))
    flat.check_scores()
    batch_result = solve_batch(flat, _EUCLIDEAN, _WOLFE_GAP, max_iter)
    projection = batch_result.mu[0] * scale

    # The residual w separates y from the polytope by ‖w‖² − gap, so the distance in max norm is at
    # least that over ‖w‖₁. With mass on a penalized coordinate, the gap belongs to other scores.
    residual = (y - projection) / scale
    separation = np.vecdot(residual, residual) - batch_result.gap
    is_far = separation > TARGET_TOLERANCE * np.abs(residual).sum(axis=1)
    is_far &= ~is_near & ~((penalty > 0) & (projection != 0)).any(axis=1)
    _reject_targets(problem, is_far, y, projection, scale)
    return projection, batch_result.n_iter < (max_iter or np.inf)


def _reject_targets(
    problem: Problem, is_rejected: Bools, y: Floats, projection: Floats, scale: Floats
) -> None:
    if is_rejected.any():
        row = is_rejected.argmax()
        index = (np.abs(y[row] - projection[row]) / scale[row]).argmax()
        problem.raise_if_any(
            is_rejected,
            f"the target is outside the hull of {type(problem.oracle).__name__}'s vertices: it has "
            f"{y[row, index]:.7g} at flat index {index}, where its projection has "
            f"{projection[row, index]:.7g}",
        )


class _ScaledPolytope(BuiltinPolytope):
    """The vertices of `problem`, flattened and divided by `scale`. `args[0]` selects the rows."""

    problem: Problem
    scale: Floats

    def __init__(self, problem: Problem, scale: Floats) -> None:
        oracle = problem.oracle
        self._set(
            problem=problem,
            scale=scale,
            is_compiled=oracle.is_compiled,
            vectorized=oracle.vectorized,
        )

    def _unscale_scores(self, rows: Ints, scores: Floats) -> Problem:
        return replace_scores(self.problem.take(rows), scores / self.scale[rows])

    def maximize(self, problem: Problem, scores: Floats) -> VertexBatch:
        original = self._unscale_scores(problem.args[0], scores)
        vertices, bound = call_oracle(original, original.scores)
        scaled = flatten_parts(original.to_dense(vertices)) / self.scale[problem.args[0]]
        return VertexBatch((scaled,), bound if original.oracle.is_external else None)

    def get_extent(self, problem: Problem) -> None:
        return None
