"""The 0/1 knapsack polytope."""

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.discrete import knapsack, ranking
from fysolve.arrays import Bools, Floats, Ints, Parts, PointLike, as_ints, copy_readonly
from fysolve.oracles.base import BuiltinPolytope
from fysolve.problem.problem import Problem, VertexBatch, Vertices
from fysolve.problem.rescaling import maximize_with_rescaling
from fysolve.problem.signature import Signature
from fysolve.problem.targets import divide_by_sums
from fysolve.threads import run_parallel

MAX_CELLS = 2**31
MAX_CAPACITY = 2**24


class Knapsack(BuiltinPolytope, public=True):
    """The convex hull of the sets of items whose total weight is at most a capacity.

    One instance has shape ``(d,)``, and a vertex is the 0/1 indicator of a set.

    Parameters
    ----------
    weights : array_like of int, shape (d,)
        The non-negative weight of each item.
    capacity : int
        The maximum total weight, at least 0.

    Raises
    ------
    ValueError
        If an argument is negative, fractional or of the wrong shape, or exceeds the limits below.

    Notes
    -----
    The oracle is exact. The bound of the linear relaxation fixes most items, and dynamic
    programming decides the rest, in at most O(d · capacity) time and as many bits. In units of the
    weights' greatest common divisor, the capacity is limited to 2²⁴ and the table to 2³¹ cells
    (512 MB for each thread at both limits). `LinearProgram` has no such limit.

    Examples
    --------
    >>> Knapsack([3, 2, 2], capacity=4)([5.0, 3.0, 3.0])
    array([0., 1., 1.])
    """

    signature = Signature((("item",),))
    weights: Ints
    capacity: int
    gibbs_unsupported_reason = "is #P-hard for a knapsack"
    _reduced_weights: (
        Ints  # with `_reduced_capacity`, a smaller instance with the same feasible sets
    )
    _reduced_capacity: int
    _inverse_weights: Floats

    def __init__(self, weights: ArrayLike, capacity: int) -> None:
        weights, limit = as_ints(weights, "weights"), as_ints(capacity, "capacity")
        if weights.ndim != 1 or not weights.size or limit.ndim:
            raise ValueError(
                "weights must have shape (d,) with d >= 1 and capacity must be a scalar, got "
                f"shapes {weights.shape} and {limit.shape}"
            )
        if weights.min() < 0:
            raise ValueError(f"weights must not be negative, got {weights.min()}")
        if limit < 0:
            raise ValueError(
                f"the knapsack is infeasible: capacity must be at least 0, got {limit}"
            )
        reduced_weights, reduced_capacity = _reduce_weights(weights, int(limit))
        self._set(weights=copy_readonly(weights), capacity=int(limit))
        self._set(
            _reduced_weights=reduced_weights,
            _reduced_capacity=reduced_capacity,
            _inverse_weights=1 / np.maximum(reduced_weights, 1),
        )

    def prepare(self, theta: PointLike) -> Problem:
        problem = super().prepare(theta)
        if (d := problem.scores.shape[1]) != len(self.weights):
            raise ValueError(
                f"theta must have one score per weight, got {d} scores, but "
                f"{len(self.weights)} weights"
            )
        return problem

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        size, d = scores.shape
        selected = np.zeros((size, d))

        def solve_chunk(start: int, stop: int) -> None:
            block = scores[start:stop]
            order = ranking.argsort_descending(block * self._inverse_weights)
            knapsack.solve_knapsacks(
                block, order, self._reduced_weights, self._reduced_capacity, selected[start:stop]
            )

        run_parallel(
            solve_chunk,
            size,
            d * (10 + self._reduced_capacity / 20),
            max_chunk_size=ranking.count_rows_in_cache(d),
        )
        return (selected,)

    def maximize_own_scores(self, problem: Problem) -> VertexBatch:
        return maximize_with_rescaling(problem)

    def check_point(self, problem: Problem, point: Parts, rounding: float) -> None:
        weights = point[0].astype(np.float64, copy=False) @ self.weights
        is_integral = (point[0] == np.rint(point[0])).all(axis=1)
        # An integral target is compared in `_reduced_weights`, whose sums are exact in float64.
        is_overweight = np.where(
            is_integral,
            point[0] @ self._reduced_weights > self._reduced_capacity,
            weights > self.capacity + rounding * max(self.capacity, 1),
        )
        if is_overweight.any():
            problem.raise_if_any(
                is_overweight,
                f"the target weighs {weights[is_overweight][0]:.16g}, "
                f"which exceeds the capacity of {self.capacity}",
            )

    def rescale_point(self, problem: Problem, point: Parts) -> Parts:
        ratios = (point[0] @ self.weights / max(self.capacity, 1)).clip(min=1)
        return (divide_by_sums(point[0], ratios[:, None], problem.target_rounding),)

    def is_check_sufficient(self, problem: Problem, point: Parts, is_integral: Bools) -> Bools:
        # Systematic sampling in order of weight writes y as a mean of sets, each of which
        # exceeds the weight of y by less than the heaviest fractional item.
        (y,) = point
        max_weight = np.where((y > 0) & (y < 1), self._reduced_weights, 0).max(axis=1)
        return is_integral | (y @ self._reduced_weights + max_weight <= self._reduced_capacity)


def _reduce_weights(weights: Ints, capacity: int) -> tuple[Ints, int]:
    is_feasible = weights <= capacity
    if sum(weights[is_feasible].tolist()) <= capacity:
        return (~is_feasible).astype(np.int64), 0
    divisor = int(np.gcd.reduce(weights[is_feasible]))
    reduced_capacity, count = capacity // divisor, np.count_nonzero(weights[is_feasible])
    if reduced_capacity > MAX_CAPACITY or count * reduced_capacity > MAX_CELLS:
        raise ValueError(
            f"the knapsack's table of {count} items by a capacity of {reduced_capacity} is too "
            f"large: the limit is {MAX_CELLS} cells and a capacity of {MAX_CAPACITY}. Round the "
            "weights to a coarser unit, or use LinearProgram"
        )
    return np.where(is_feasible, weights // divisor, reduced_capacity + 1), reduced_capacity
