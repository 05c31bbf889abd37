"""The probability simplex."""

import numpy as np

from fysolve._kernels.common.forbidden import find_row_exceeding
from fysolve.arrays import Floats, Parts
from fysolve.oracles.base import BuiltinPolytope
from fysolve.oracles.labelled import Labelled
from fysolve.problem.problem import Labels, Problem, Vertices
from fysolve.problem.signature import Signature
from fysolve.problem.targets import (
    FLOAT64_ROUNDING,
    TARGET_TOLERANCE,
    check_range,
    check_unit_sums,
    divide_by_sums,
)

ALL_FORBIDDEN_MESSAGE = "every class is forbidden: theta must have a finite score, got only -inf"


class Simplex(BuiltinPolytope, Labelled, public=True):
    """The probability simplex: μ ≥ 0 with Σ μ = 1.

    One instance has shape ``(d,)``, and a vertex is the one-hot vector of a class. A target is an
    integer label or ``(d,)`` proportions. Proportions that sum to 1 within 1% are divided by their
    sum. An instance whose scores are all ``-inf`` raises `ValueError`.

    References
    ----------
    .. [1] M. Blondel, A. Martins and V. Niculae, "Learning with Fenchel-Young Losses", JMLR 21(35),
       2020.

    Examples
    --------
    >>> Simplex()([0.5, 2.0, 1.0])
    array([0., 1., 0.])
    """

    signature = Signature((("class",),), "one_hot", gibbs_family="categorical")
    accepts_float32 = True

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        labels = scores.argmax(axis=1)
        # For a row of only -inf, argmax returns 0.
        if find_row_exceeding(scores[:, :1].copy(), 0) is not None:
            problem.raise_if_any((labels == 0) & (scores[:, 0] == -np.inf), ALL_FORBIDDEN_MESSAGE)
        return (Labels(labels[:, None], scores.shape[1]),)

    def _validate_point(self, problem: Problem, point: Parts, span: tuple[float, float]) -> Parts:
        if type(self).check_point is not Labelled.check_point:
            return super()._validate_point(problem, point, span)  # a subclass adds constraints
        # One pass for the sums, and one for the division if any row needs it.
        (y,) = point
        if span[0] < -TARGET_TOLERANCE:
            check_range(problem, y, 0, 1, TARGET_TOLERANCE, "the target has the coordinate")
        sums = y.sum(axis=1, dtype=np.float64, keepdims=True)
        if span == (0, 1) and (sums == 1).all() and np.count_nonzero(y) == len(y):
            return point  # one-hot rows
        check_unit_sums(problem, sums, True, TARGET_TOLERANCE, "the target")
        if span[0] < 0:
            y = np.maximum(y, 0)
            sums = y.sum(axis=1, dtype=np.float64, keepdims=True)
        y = divide_by_sums(y, sums, 4 * float(np.finfo(y.dtype).eps))
        return (_round_near_vertices(y, sums[:, 0]) if span[1] > 1 - FLOAT64_ROUNDING else y,)


def _round_near_vertices(y: Floats, sums: Floats) -> Floats:
    """Replace each row that is within float64 rounding error of a one-hot row by that row."""
    # Exact one-hot rows have a sum and a maximum of 1. Few float32 softmax rows have such a sum.
    rows = np.flatnonzero(np.abs(sums - 1) <= FLOAT64_ROUNDING)
    maxima = (y if len(rows) == len(y) else y[rows]).max(axis=1).astype(np.float64)
    rows = rows[(maxima >= 1 - FLOAT64_ROUNDING) & ((maxima != 1) | (sums[rows] != 1))]
    if rows.size:
        y = y.copy()
        y[rows] = np.rint(y[rows])
    return y
