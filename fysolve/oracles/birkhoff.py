"""Assignments of rows to columns."""

import functools
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.assignment import assignment
from fysolve.arrays import Bools, Floats, Ints, Parts, PointLike, as_rows, as_scores
from fysolve.oracles.base import BuiltinPolytope
from fysolve.oracles.labelled import Labelled
from fysolve.problem.offsets import shift_scores
from fysolve.problem.padding import as_lengths, broadcast_lengths, make_padding_mask, pad_matrices
from fysolve.problem.problem import OFFSET_THRESHOLD, Labels, Problem, Vertices, has_large_scores
from fysolve.problem.signature import Signature
from fysolve.problem.targets import check_unit_sums
from fysolve.threads import run_parallel

INFEASIBLE_MESSAGE = "no assignment is feasible: each one uses a pair that -inf forbids"


class Birkhoff(BuiltinPolytope, Labelled, public=True):
    """The polytope of assignments of n rows to distinct columns, out of m.

    One instance has shape ``(n, m)``. For n = m the vertices are the permutation matrices, whose
    convex hull is the set of doubly stochastic matrices. Otherwise the shorter side is fully
    matched. ``-inf`` forbids a pair. A target's labels are the rows' columns, or -1 if unmatched.

    Parameters
    ----------
    lengths : array_like of int, shape (..., 2), optional
        The numbers of rows and columns of each instance, broadcast to the batch. The rest is
        padding. By default there is no padding.
    partial : bool, default False
        Whether any row or column may stay unmatched, for a score of 0.

    Raises
    ------
    ValueError
        If `lengths` has the wrong shape or a negative entry. A call raises it if no assignment is
        feasible.

    Notes
    -----
    The oracle is `hungarian`. With `SquaredL2`, `Shannon`, `Tsallis` or `BinaryEntropy`, `predict`
    takes Newton steps on the dual variables of the rows and columns, each in O(n²m) for n ≤ m.

    References
    ----------
    M. Blondel, V. Seguy and A. Rolet, "Smooth and Sparse Optimal Transport", AISTATS, 2018.

    Examples
    --------
    >>> Birkhoff()([[1.0, 3.0, 0.0], [0.0, 4.0, -1.0]])
    array([[1., 0., 0.],
           [0., 1., 0.]])
    >>> Birkhoff(partial=True)([[1.0, 3.0], [-2.0, 1.0]])
    array([[0., 1.],
           [0., 0.]])
    """

    signature = Signature((("row", "column"),), "one_hot", {"lengths": 1})
    lengths: Ints | None
    partial: bool
    gibbs_unsupported_reason = "for assignments is a permanent, and #P-complete"

    def __init__(self, lengths: ArrayLike | None = None, partial: bool = False) -> None:
        self._set(lengths=as_lengths(lengths, pairs=True), partial=bool(partial))

    def prepare(self, theta: PointLike) -> Problem:
        problem = super().prepare(theta)
        if self.lengths is not None:
            _, n, m = problem.scores.shape
            lengths = broadcast_lengths(problem, self.lengths, (n, m))
            problem.args = (lengths,)
            pad_matrices(problem, lengths[:, 0], lengths[:, 1])
        return problem

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        labels = self._solve_assignments(problem, scores)
        problem.raise_if_any(labels == assignment.UNSOLVED, INFEASIBLE_MESSAGE)
        return (Labels(labels, scores.shape[2]),)

    def _solve_assignments(self, problem: Problem, scores: Floats) -> Ints:
        labels = np.empty(scores.shape[:2], np.int64)
        kernel = functools.partial(
            assignment.solve_batch, scores, get_lengths(problem), self.partial, labels
        )
        run_parallel(kernel, len(scores), _estimate_cost(scores))
        return labels

    def get_required_lines(self, problem: Problem) -> tuple[Bools, Bools]:
        """Return masks of the rows `(B, n)` and the columns `(B, m)` that every vertex matches."""
        _, n, m = problem.scores.shape
        rows, columns = (problem.args[0] if problem.args else np.full((len(problem), 2), (n, m))).T
        return (
            ~make_padding_mask(rows * (rows <= columns) * (not self.partial), n),
            ~make_padding_mask(columns * (columns <= rows) * (not self.partial), m),
        )

    def get_required_rows(self, problem: Problem) -> Bools:
        return self.get_required_lines(problem)[0]

    def encode_labels(self, problem: Problem, labels: Ints) -> Vertices:
        size, _, m = problem.scores.shape
        indices = labels + 1 + (m + 1) * np.arange(size)[:, None]
        counts = np.bincount(indices.ravel(), minlength=size * (m + 1)).reshape(size, m + 1)[:, 1:]
        problem.raise_if_any(
            counts > 1, "the target must be an assignment, got two rows with the same column"
        )
        problem.raise_if_any(
            (counts == 0) & self.get_required_lines(problem)[1],
            "the target leaves a column unmatched, which requires partial=True",
        )
        return super().encode_labels(problem, labels)

    def check_point(self, problem: Problem, point: Parts, rounding: float) -> None:
        for axis, side, is_equality in zip(
            (2, 1), ("row", "column"), self.get_required_lines(problem)
        ):
            sums = point[0].sum(axis=axis, dtype=np.float64)
            check_unit_sums(problem, sums, is_equality, rounding, f"a {side} of the target")

    def center(self, problem: Problem, large: float) -> Problem:
        if self.partial or not has_large_scores(problem.scores, large):
            return problem
        problem = problem.to_float64()
        scores, magnitudes = problem.scores, np.abs(problem.scores)
        rows, columns = self.get_required_lines(problem)
        is_square = np.logical_and(rows.any(axis=1), columns.any(axis=1))

        # If n ≠ m, only the shorter side can shift. The least magnitude in a line adds no rounding.
        for axis, is_required in ((2, rows), (1, columns)):
            shift = np.take_along_axis(problem.scores, magnitudes.argmin(axis, keepdims=True), axis)
            is_shiftable = np.expand_dims(is_required & ~is_square[:, None], axis) & np.isfinite(
                shift
            )
            scores = shift_scores(
                scores, np.where(is_shiftable & (np.abs(shift) > large), shift, 0)
            )

        # If n = m, rows and columns shift together, by the dual prices of the optimal assignment.
        square_rows = np.flatnonzero(
            is_square & as_rows((magnitudes > large) & (magnitudes < np.inf)).any(axis=1)
        )
        subset = problem.take(square_rows)
        reduced = subset.scores.copy()
        kernel = functools.partial(
            assignment.subtract_prices,
            subset.scores,
            get_lengths(subset),
            large / OFFSET_THRESHOLD,
            reduced,
        )
        run_parallel(kernel, len(subset), _estimate_cost(scores))
        scores[square_rows] = reduced
        return replace(problem, scores=scores, max_magnitude=np.inf)


def get_lengths(problem: Problem) -> Ints | None:
    """Return each instance's (rows, columns), or None if the polytope has no `lengths`."""
    return problem.args[0] if problem.args else None


def _estimate_cost(scores: Floats) -> float:
    return 100 + 5 * scores.shape[1] * scores.shape[2]


_DEFAULT_BIRKHOFF = Birkhoff()


def hungarian(scores: ArrayLike) -> Ints:
    """Solve the linear assignment problem: match rows to columns for the maximum total score.

    The shorter side is fully matched, and ties are broken deterministically. Scores of large
    magnitude, such as a mask of ``finfo.min``, cause no rounding error in the others.

    Parameters
    ----------
    scores : array_like of shape (..., n, m)
        The score of each pair, converted to float64. ``-inf`` forbids a pair.

    Returns
    -------
    ndarray of int64, shape (..., n)
        The column of each row, or -1 if the row is unmatched.

    Raises
    ------
    ValueError
        If `scores` has fewer than 2 axes, contains NaN or ``+inf``, or forbids every assignment.

    Notes
    -----
    The shortest augmenting path method takes O(n²m) time in the worst case for n ≤ m, and about
    O(nm) on random scores.

    References
    ----------
    R. Jonker and A. Volgenant, "A Shortest Augmenting Path Algorithm for Dense and Sparse Linear
    Assignment Problems", Computing 38, 1987.

    Examples
    --------
    >>> hungarian([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
    array([0, 2, 1])
    >>> hungarian([[1.0], [3.0], [2.0]])
    array([-1,  0, -1])
    """
    if (labels := assignment.solve_matrix(scores)) is not None:
        return labels
    problem = _DEFAULT_BIRKHOFF.prepare(as_scores(scores, dtype=np.float64))
    labels = _DEFAULT_BIRKHOFF._solve_assignments(problem, problem.scores)
    if labels.size and labels.min() == assignment.UNSOLVED:
        problem.check_scores()
        problem.raise_if_any(labels == assignment.UNSOLVED, INFEASIBLE_MESSAGE)
    return labels.reshape(problem.batch_shape + labels.shape[1:])
