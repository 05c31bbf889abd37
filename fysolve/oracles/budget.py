"""Subsets with cardinality constraints."""

from dataclasses import replace
from functools import partial

import numpy as np

from fysolve._kernels.common import forbidden
from fysolve._kernels.discrete import top_k
from fysolve.arrays import Floats, Parts, PointLike, as_ints, sum_instances
from fysolve.oracles.base import BuiltinPolytope
from fysolve.problem.offsets import shift_scores
from fysolve.problem.problem import Problem, Vertices
from fysolve.problem.signature import Signature
from fysolve.problem.targets import check_range, divide_by_sums, tighten_if_integral
from fysolve.threads import run_parallel


class Budget(BuiltinPolytope, public=True):
    """Subsets of `lower` to `upper` items, which is top-k selection if the two are equal.

    The polytope is 0 ≤ μ ≤ 1 with `lower` ≤ Σ μ ≤ `upper`. One instance has shape ``(d,)``.
    Maximization takes O(d), breaks ties by the lowest index, and selects an item with a score of 0
    only to satisfy `lower`.

    Parameters
    ----------
    lower : int
        The minimum number of items, at least 0.
    upper : int
        The maximum number of items, at least `lower`. It may exceed d.

    Raises
    ------
    ValueError
        If a bound is negative or fractional, or `lower` exceeds `upper`. A call raises it if an
        instance has fewer than `lower` scores above ``-inf``.

    References
    ----------
    .. [1] M. Blondel, "Structured Prediction with Projection Oracles", NeurIPS, 2019.

    Examples
    --------
    >>> Budget(2, 2)([0.5, -2.0, -1.0])
    array([1., 0., 1.])
    """

    signature = Signature((("item",),))
    accepts_float32 = True
    lower: int
    upper: int
    gibbs_unsupported_reason = "is not built in for Budget (BinaryEntropy is the most similar)"

    def __init__(self, lower: int, upper: int) -> None:
        lower, upper = _as_count(lower, "lower"), _as_count(upper, "upper")
        if lower > upper:
            raise ValueError(
                f"the budget is infeasible: lower must be at most upper={upper}, got lower={lower}"
            )
        self._set(lower=lower, upper=upper)

    def bind(self, theta: PointLike) -> Problem:
        problem = super().bind(theta)
        d = problem.scores.shape[1]
        if self.lower > d:
            raise ValueError(
                "the budget is infeasible: "
                f"theta.shape[-1] must be at least lower={self.lower}, got {d}"
            )
        if (row := forbidden.find_row_exceeding(problem.scores, d - self.lower)) is not None:
            raise ValueError(
                f"{problem.describe_instance(row)}: the budget is infeasible: theta must have at "
                f"least lower={self.lower} scores above -inf, "
                f"got {np.count_nonzero(problem.scores[row] > -np.inf)}"
            )
        return problem

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        (batch_size, d), sets = scores.shape, np.empty_like(scores)
        run_parallel(
            partial(top_k.select_top_sets, scores, self.lower, self.upper, sets), batch_size, 30 + d
        )
        return (sets,)

    def center(self, problem: Problem, large: float) -> Problem:
        d = problem.scores.shape[1]
        if not 0 < self.lower == min(self.upper, d):
            return problem
        # The solution depends on the scores near the k-th largest, so center at that one.
        problem = problem.to_float64()
        kth_largest = np.partition(problem.scores, d - self.lower, axis=1)[:, [d - self.lower]]
        shift = np.where(np.abs(kth_largest) > large, kth_largest, 0)
        return replace(problem, scores=shift_scores(problem.scores, shift))

    def check_point(self, problem: Problem, point: Parts, rounding: float) -> None:
        sums = sum_instances(point[0])[:, None]
        if not np.count_nonzero((sums < self.lower - 1e-14) | (sums > self.upper + 1e-14)):
            return
        units = np.maximum(sums.clip(self.lower, self.upper), 1)
        tolerance = tighten_if_integral(problem, point[0], rounding) * units
        check_range(problem, sums, self.lower, self.upper, tolerance, "the target sums to")

    def rescale_point(self, problem: Problem, point: Parts) -> Parts:
        sums = sum_instances(point[0])[:, None]
        allowed_sums = sums.clip(self.lower, self.upper)
        ratios = np.divide(sums, allowed_sums, out=np.ones_like(sums), where=allowed_sums > 0)
        return (divide_by_sums(point[0], ratios, problem.target_rounding),)


def _as_count(value: int, name: str) -> int:
    count = as_ints(value, name)
    if count.ndim or count < 0:
        raise ValueError(f"{name} must be a non-negative integer scalar, got {value}")
    return int(count)
