"""Removal of large offsets from scores."""

from collections.abc import Iterable

import numpy as np

from fysolve.arrays import Floats, Ints, as_rows
from fysolve.problem.oracle_call import find_dense_vertices
from fysolve.problem.problem import Problem


def subtract_with_error(scores: Floats, shift: Floats) -> tuple[Floats, Floats]:
    """Return `scores - shift` and its rounding error (Knuth's two-sum), without overflow."""
    difference = shift_scores(scores, shift)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded_shift = scores - difference
        error = (scores - (difference + rounded_shift)) + (rounded_shift - shift)
    return difference, np.where(
        np.abs(difference) < 1e308, np.nan_to_num(error, posinf=0, neginf=0), 0
    )


def remove_group_offsets(problem: Problem, groups: Iterable[Ints], threshold: float) -> Problem:
    """Return an equivalent problem, given groups of flat indices whose sum all vertices share."""
    problem = problem.to_float64(copy=True)
    scores, best = as_rows(problem.scores), None
    errors = np.zeros(scores.shape)
    for group in groups:
        if best is None:
            best = as_rows(find_dense_vertices(problem, problem.scores)[0])
        # Use the least magnitude in the optimal vertex's support: an outlier is not an offset.
        magnitudes = np.where(best[:, group] != 0, np.abs(scores[:, group]), np.inf)
        shift = scores[np.arange(len(scores)), group[magnitudes.argmin(axis=1)]]
        min_magnitude = magnitudes.min(axis=1)
        shift = np.where((min_magnitude > threshold) & (min_magnitude < np.inf), shift, 0)
        scores[:, group], error = subtract_with_error(scores[:, group], shift[:, None])
        errors[:, group] += error
    scores += errors
    return problem


def shift_scores(scores: Floats, shift: Floats) -> Floats:
    """Return `scores - shift`, clipped so that a finite score stays finite."""
    limit = np.finfo(scores.dtype).max
    with np.errstate(over="ignore"):
        return np.where(scores == -np.inf, scores, np.clip(scores - shift, -limit, limit))
