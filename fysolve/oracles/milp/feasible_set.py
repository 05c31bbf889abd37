"""One program with its solver, and the properties of its solutions that take a solve to find."""

from functools import cached_property

import numpy as np

from fysolve.arrays import Floats
from fysolve.oracles.milp.highs import Limits
from fysolve.oracles.milp.program import Program, SolveError, UnboundedError
from fysolve.oracles.milp.solver import ProgramSolver


class FeasibleSet:
    def __init__(self, program: Program, limits: Limits) -> None:
        self.program, self.solver = program, ProgramSolver(program, limits=limits)
        # A sign needs a proof, so it is solved without limits.
        self._exact_solver = self.solver if limits == Limits() else ProgramSolver(program)
        self._is_negative: dict[int, bool] = {}

    def can_be_negative(self, column: int) -> bool:
        if column not in self._is_negative:
            direction = -np.eye(1, len(self.program.lower), column)[0]
            point = _find_extreme_point(self._exact_solver, direction)
            self._is_negative[column] = point[column] < 0
        return self._is_negative[column]

    @cached_property
    def extent(self) -> tuple[float, float] | None:
        """The range of the coordinates, or None if the constraints may be much tighter."""
        lower, upper = self.program.box
        low, high = float(lower.min()), float(upper.max())
        if low >= 0:
            return (low, high) if high <= 1 else None
        has_negative = any(map(self.can_be_negative, np.flatnonzero(lower < 0).tolist()))
        return (low, high) if has_negative else None

    @cached_property
    def is_binary(self) -> bool:
        """Whether two sampled vertices are binary."""
        directions = np.random.default_rng(0).uniform(1, 2, (2, len(self.program.lower)))
        sample = [_find_extreme_point(self.solver, c) for c in directions * [[1], [-1]]]
        return bool(np.isin(sample, (0, 1)).all())


def _find_extreme_point(solver: ProgramSolver, direction: Floats) -> Floats:
    """Maximize `direction`. Return infinities if it is unbounded, and zeros if infeasible."""
    try:
        return solver.maximize(direction).vertex
    except UnboundedError:
        return np.copysign(np.inf, direction)
    except SolveError:
        return np.zeros_like(direction)
