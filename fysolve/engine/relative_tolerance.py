"""The stopping rule of a loss: a gap of at most `rtol` times the loss."""

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import CONVERGED
from fysolve.arrays import Bools, Floats, Ints, Parts
from fysolve.engine.model import Model
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega


class RelativeTolerance:
    """Each oracle call bounds Ω*(θ) from above, and the bound remains valid as μ improves.

    The objective at μ minus that at the target bounds the loss from below.
    """

    def __init__(self, problem: Problem, omega: Omega, target: Parts) -> None:
        self.rtol = problem.context.rtol
        penalties = omega.compute_values(target[0].clip(*omega.domain))
        with np.errstate(over="ignore"):
            self.target_values = problem.compute_inner_product(target) - penalties
        # The smallest upper bound so far, and the dual point that certifies it.
        self.upper_bounds = np.full(len(problem), np.inf)
        self.duals = np.zeros((len(problem), problem.scores[0].size))

    def update_bounds(self, model: Model, rows: Ints, duals: Floats | None) -> None:
        """Record the bounds from the gaps of an oracle call at the dual points `duals`."""
        state = model.state
        bounds = (model.compute_objective() + state.gap + state.rounding)[rows]
        is_lower = bounds < self.upper_bounds[rows]
        self.upper_bounds[rows[is_lower]] = bounds[is_lower]
        self.duals[rows[is_lower]] = (state.gradient[rows] if duals is None else duals)[is_lower]

    def terminate_rows(self, model: Model, rows: Ints) -> Bools:
        """Mark the `rows` that meet the tolerance as converged, and return a mask of the others."""
        state, values = model.state, model.compute_objective()[rows]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = self.upper_bounds[rows] - values
            max_gaps = self.rtol * (values - self.target_values[rows])
        # An infinite loss, from a forbidden target, says nothing about the accuracy.
        is_met = (gaps <= max_gaps) & (max_gaps < np.inf)
        rows = rows[is_met]
        state.status[rows], state.gradient[rows] = CONVERGED, self.duals[rows]
        state.gap[rows] = np.maximum(gaps[is_met], 0)
        return ~is_met
