"""Solving with rescaled scores, under a certificate that holds for the original scores."""

from collections.abc import Callable

import numpy as np

from fysolve._kernels.common.scan import compute_max_magnitude
from fysolve._kernels.frank_wolfe.iteration import MAX_ITER_REACHED
from fysolve.arrays import Floats, Parts, as_rows
from fysolve.engine.batch_result import BatchResult
from fysolve.problem.oracle_call import find_dense_vertices
from fysolve.problem.problem import Problem
from fysolve.problem.rescaling import RESCALING_THRESHOLD, rescale_scores
from fysolve.regularizers.base import Omega
from fysolve.regularizers.squared_l2 import SquaredL2


def estimate_scale(problem: Problem, omega: Omega, points: Parts | None = None) -> Floats | float:
    """Estimate the magnitude of ∇Ω: gamma, times that of the coordinates under `SquaredL2`.

    If the polytope's extent is unknown, `points` give the coordinates for each instance.
    """
    if type(omega) is not SquaredL2:
        return omega.gamma
    if (extent := problem.oracle.get_extent(problem)) is not None:
        size = max(-extent[0], extent[1])
        return omega.gamma * size if 0 < size < np.inf else omega.gamma
    if points is None:
        return omega.gamma
    sizes = np.abs(as_rows(points[0])).max(axis=1, initial=0).astype(np.float64)
    return omega.gamma * np.where(sizes > 0, sizes, 1)


def solve_with_rescaling(
    solve: Callable[[Problem, bool], BatchResult], original: Problem, omega: Omega
) -> BatchResult:
    """Call `solve(problem, is_first_call)` until rescaling has changed no instance's solution."""
    scale, best_vertices, latest = estimate_scale(original, omega), None, None

    def solve_equivalent(problem: Problem) -> BatchResult:
        result = solve(problem, latest is None)
        if problem is not original:
            penalties = omega.compute_values(result.mu[0])
            result.value = original.compute_inner_product(result.mu) - penalties
        return result

    is_scale_unknown = type(omega) is SquaredL2 and original.oracle.get_extent(original) is None
    if original.max_magnitude <= RESCALING_THRESHOLD * scale:
        latest = solve_equivalent(original.remove_offsets(float(scale)))
        # Only the solution shows whether the scores are large relative to the coordinates.
        if not is_scale_unknown:
            return latest
        threshold = RESCALING_THRESHOLD * scale * compute_max_magnitude(latest.mu[0])
        if not 0 < threshold < original.max_magnitude:
            return latest
    if is_scale_unknown:
        best_vertices = find_dense_vertices(original)
        scale = estimate_scale(original, omega, best_vertices)

    growth = 16.0
    while True:
        rescaled = rescale_scores(original, scale, best_vertices)
        if latest is not None and latest.problem is rescaled.problem:
            return latest
        latest, rows = solve_equivalent(rescaled.problem), rescaled.rows
        if not rows.size:
            return latest
        suboptimality = rescaled.compute_suboptimality(latest.mu)
        latest.gap[rows] += suboptimality
        is_changed = suboptimality > latest.rounding[rows]
        changed = rows[is_changed & (latest.status[rows] != MAX_ITER_REACHED)]
        if not changed.size:
            return latest
        # ∇Ω exceeded its estimate, as a user's regularizer may, and selected another face.
        scale = np.full(len(original), scale)
        gradient_size = np.abs(as_rows(latest.dual[changed])).max(axis=1)
        with np.errstate(over="ignore"):
            scale[changed] = np.fmax(growth * scale[changed], gradient_size)
        growth *= growth
