"""The permutahedron: the convex hull of rankings."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.common import forbidden
from fysolve._kernels.discrete import ranking
from fysolve.arrays import Floats, Parts, PointLike, as_floats, copy_readonly, sum_instances
from fysolve.oracles.base import BuiltinPolytope
from fysolve.oracles.labelled import take_at_labels
from fysolve.problem.offsets import shift_scores
from fysolve.problem.problem import Problem, Vertices
from fysolve.problem.signature import Signature
from fysolve.problem.targets import divide_by_sums, tighten_if_integral
from fysolve.threads import run_parallel


class Permutahedron(BuiltinPolytope, public=True):
    """The convex hull of the permutations of `weights`.

    One instance has shape ``(d,)``. Maximization assigns the weights in the order of the scores, in
    O(d log d). Among tied scores, the lower index gets the higher weight. With the default weights,
    `predict` returns soft ranks, from 1 for the lowest score.

    If no weight is negative, an instance may have one score of ``-inf`` for each weight of 0.

    Parameters
    ----------
    weights : array_like of shape (d,), optional
        Finite weights in any order. The default is 1 to d.

    Raises
    ------
    ValueError
        If `weights` is empty, is not one-dimensional, or contains NaN or infinity.

    References
    ----------
    .. [1] M. Blondel, O. Teboul, Q. Berthet and J. Djolonga, "Fast Differentiable Sorting and
       Ranking", ICML, 2020.

    Examples
    --------
    >>> Permutahedron()([0.5, -2.0, 1.0])
    array([2., 1., 3.])
    """

    signature = Signature((("item",),))
    accepts_float32 = True
    weights: Floats | None
    gibbs_unsupported_reason = "for rankings is as hard as computing a permanent"
    _sorted_weights: Floats
    _max_forbidden: int

    def __init__(self, weights: ArrayLike | None = None) -> None:
        if weights is None:
            self._set(weights=None)
            return
        weights = as_floats(weights, "weights", np.float64)
        if weights.ndim != 1 or not weights.size:
            raise ValueError(f"weights must have shape (d,) with d >= 1, got {weights.shape}")
        if not np.isfinite(weights).all():
            raise ValueError(f"weights must not contain NaN or infinity, got {weights}")
        self._set(
            weights=copy_readonly(weights), _sorted_weights=copy_readonly(np.sort(weights)[::-1])
        )
        self._set(_max_forbidden=np.count_nonzero(weights == 0) if weights.min() == 0 else 0)

    def get_descending_weights(self, d: int) -> Floats:
        """Return the `d` weights in descending order."""
        return np.arange(d, 0.0, -1) if self.weights is None else self._sorted_weights

    def bind(self, theta: PointLike) -> Problem:
        problem = super().bind(theta)
        scores = problem.scores
        if self.weights is not None and scores.shape[1] != len(self.weights):
            raise ValueError(
                f"theta.shape[-1] must equal len(weights)={len(self.weights)}, "
                f"got {scores.shape[1]}"
            )
        max_forbidden = 0 if self.weights is None else self._max_forbidden
        if (row := forbidden.find_row_exceeding(scores, max_forbidden)) is not None:
            cause = (
                f"no ranking is feasible: theta must have at most {max_forbidden} scores of -inf, "
                f"one per zero weight, got {np.count_nonzero(scores[row] == -np.inf)}"
                if max_forbidden
                else "theta must be finite unless min(weights) is 0, got -inf on a coordinate "
                "that can be negative or cannot be 0"
            )
            raise ValueError(f"{problem.describe_instance(row)}: {cause}")
        return problem

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        batch_size, d = scores.shape
        vertices = np.empty((batch_size, d))
        task = partial(ranking.assign_weights, scores, self.get_descending_weights(d), vertices)
        run_parallel(task, batch_size, 8 * d, ranking.count_rows_in_cache(d))
        return (vertices,)

    def get_extent(self, problem: Problem) -> tuple[float, float]:
        if self.weights is None:
            return 1.0, float(problem.scores.shape[1])
        return float(self._sorted_weights[-1]), float(self._sorted_weights[0])

    def is_binary(self, problem: Problem) -> bool:
        weights = self.get_descending_weights(problem.scores.shape[1])
        return bool(np.all((weights == 0) | (weights == 1)))

    def center(self, problem: Problem, large: float) -> Problem:
        # A ranking depends on every score. Centering at the one nearest 0 absorbs none of them.
        problem = problem.to_float64()
        nearest = take_at_labels(problem.scores, np.abs(problem.scores).argmin(axis=1))
        shift = np.where((np.abs(nearest) > large) & (nearest > -np.inf), nearest, 0)
        return replace(problem, scores=shift_scores(problem.scores, shift[:, None]))

    def check_point(self, problem: Problem, point: Parts, rounding: float) -> None:
        y = np.sort(point[0], axis=1).astype(np.float64, copy=False)
        weights = self.get_descending_weights(y.shape[1])[::-1]
        if (y == weights).all():
            return
        relative = tighten_if_integral(problem, y, rounding)
        absolute = np.minimum(relative, problem.target_rounding) * np.abs(weights).max()
        # Majorization: for each k, a bound on the sum of the k smallest and of the k largest.
        deficits = (weights - y).cumsum(axis=1)
        if max(deficits.max(), -deficits[:, -1].min()) <= absolute.min() / 2:
            return  # With the correct total, the first bounds imply the second.
        for sign, side, bound in ((1, "smallest", "at least"), (-1, "largest", "at most")):
            entries, limits = y[:, ::sign], weights[::sign]
            tolerance = relative * np.abs(limits).cumsum() + absolute
            is_violated = sign * (limits - entries).cumsum(axis=1) > tolerance
            if is_violated.any():
                row = is_violated.any(axis=1).argmax()
                k = np.flatnonzero(is_violated[row])[-1] + 1
                problem.raise_if_any(
                    is_violated,
                    "the target is neither a permutation of the weights nor a convex combination "
                    f"of permutations: its {k} {side} entries sum to "
                    f"{entries[row, :k].sum():.12g}, expected {bound} {limits[:k].sum():.12g}",
                )

    def rescale_point(self, problem: Problem, point: Parts) -> Parts:
        weights = self.get_descending_weights(point[0].shape[1])
        if weights[-1] < 0 or weights[0] == 0:  # The sum may be 0, so it determines no scale.
            return point
        ratios = sum_instances(point[0])[:, None] / weights.sum()
        return (divide_by_sums(point[0], ratios, problem.target_rounding),)
