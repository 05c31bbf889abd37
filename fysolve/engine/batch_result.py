"""The final state of a batch, collected block by block."""

from functools import cached_property

import numpy as np

from fysolve.arrays import Bools, Floats, Ints, Parts
from fysolve.engine.convex_combinations import Block, ConvexCombinations
from fysolve.engine.model import Model
from fysolve.engine.newton import Newton
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega


class BatchResult:
    """Arrays with the batch on one axis, in float64."""

    mu: Parts
    value: Floats
    gap: Floats
    rounding: Floats
    unit: Floats
    scale: Floats  # of Ω, for Newton's method
    n_iter: Ints
    status: Ints
    is_merged: Bools
    dual: Floats  # the dual point u that certifies the gap

    def __init__(self, problem: Problem, omega: Omega, has_hessian: bool) -> None:
        self.problem, self.omega, self.has_hessian = problem, omega, has_hessian
        self._blocks: dict[int, Block] = {}
        # A single instance is one block, whose arrays are kept without a copy.
        if (size := len(problem.scores)) != 1:
            self.mu = tuple([np.zeros((size, *shape)) for shape in problem.shapes])
            self.value, self.gap, self.rounding, self.unit, self.scale = np.empty((5, size))
            self.n_iter, self.status = np.empty((2, size), np.int64)
            self.is_merged, self.dual = np.empty(size, bool), np.empty(problem.scores.shape)

    def record_block(self, block_slice: slice, model: Model) -> None:
        state, problem = model.state, self.problem
        if model.has_hessian or self.omega.is_zero:
            self.omega.check_extent(state.low.min(), state.high.max())
        points = model.get_points(slice(None))
        arrays = {
            "value": model.compute_objective(),
            "gap": state.gap,
            "rounding": state.rounding,
            "unit": state.unit,
            "scale": model.units.scale if isinstance(model, Newton) else state.unit,
            "n_iter": state.n_iter,
            "status": state.status,
            "is_merged": state.is_merged,
            "dual": state.gradient.reshape(points.shape),
        }
        if len(problem.scores) == 1:
            vars(self).update(arrays)
            self.mu = points, *[np.zeros((1, *part.table.shape[1:])) for part in problem.linear]
        else:
            self.mu[0][block_slice] = points
            for name, array in arrays.items():
                getattr(self, name)[block_slice] = array
        for p, part in enumerate(self.mu[1:]):
            state.add_linear_part(p, part[block_slice])
        self._blocks[block_slice.start] = Block(*state.export_vertices(), state.is_merged)

    @cached_property
    def combinations(self) -> ConvexCombinations:
        return ConvexCombinations([self._blocks[start] for start in sorted(self._blocks)])
