"""A mixed-integer linear program in the caller's units, and its feasibility test."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fysolve.arrays import EPS, Bools, Floats, Ints

# Relative to a row's sum of absolute terms, if the row has a continuous variable.
FEASIBILITY_TOLERANCE = 1e-13
_MAX_PROPAGATION_ROUNDS = 8


class SolveError(ValueError):
    """The program has no optimum, or HiGHS found none."""


class InfeasibleError(SolveError):
    def __init__(self) -> None:
        super().__init__("the program is infeasible")


class UnboundedError(SolveError):
    def __init__(self) -> None:
        super().__init__("the program is unbounded: pass finite bounds for its variables")


@dataclass(frozen=True, eq=False)
class Program:
    """The x with `low ≤ matrix @ x ≤ high` and `lower ≤ x ≤ upper`.

    `integrality` has the codes of `scipy.optimize.milp`. `matrix` is a CSR array.
    """

    matrix: Any
    low: Floats
    high: Floats
    lower: Floats
    upper: Floats
    integrality: Ints

    @cached_property
    def is_integer(self) -> Bools:
        return self.integrality % 2 == 1

    @cached_property
    def is_semicontinuous(self) -> Bools:
        """Which variables may be 0 as well as between their bounds, semi-integers included."""
        return self.integrality >= 2

    @cached_property
    def box(self) -> tuple[Floats, Floats]:
        """The bounds, extended to 0 for semi-continuous variables."""
        is_semi, is_empty = self.is_semicontinuous, self.lower > self.upper
        return (
            np.where(is_semi, np.where(is_empty, 0, np.minimum(self.lower, 0)), self.lower),
            np.where(is_semi, np.where(is_empty, 0, np.maximum(self.upper, 0)), self.upper),
        )

    @cached_property
    def absolute_matrix(self) -> Any:
        return abs(self.matrix)

    @cached_property
    def entry_rows(self) -> Ints:
        """The row index of each stored coefficient."""
        return np.repeat(np.arange(len(self.low)), np.diff(self.matrix.indptr))

    @cached_property
    def is_integer_row(self) -> Bools:
        return self.absolute_matrix @ ~self.is_integer == 0

    @cached_property
    def is_integral_row(self) -> Bools:
        """Which rows have only integer variables and integer coefficients."""
        return self.is_integer_row & (self.sum_by_row(self.matrix.data % 1 != 0) == 0)

    @cached_property
    def _row_tolerances(self) -> Floats:
        # Decimal data has a representation error: 0.1 + 0.2 ≤ 0.3 must hold.
        rounding = EPS * (8 + np.sqrt(np.diff(self.matrix.indptr)))
        return np.where(self.is_integer_row, rounding, FEASIBILITY_TOLERANCE + rounding)

    def sum_by_row(self, entries: Floats | Bools) -> Floats:
        return np.bincount(self.entry_rows, entries, len(self.low)).astype(np.float64)

    def find_violated_rows(self, x: Floats, tolerance: float = 0.0) -> Ints:
        """Return the rows that `x` violates by more than rounding plus a relative `tolerance`."""
        activity = self.matrix @ x
        violation = np.maximum(self.low - activity, activity - self.high)
        (rows,) = (violation > 0).nonzero()
        if not rows.size:
            return rows
        magnitude = self.absolute_matrix @ np.abs(x)
        allowed = (self._row_tolerances + tolerance) * magnitude
        # Sums of integers below 2**53 are exact, so a violation of 1 is not a rounding error.
        allowed = np.where(
            self.is_integral_row & (magnitude < 2**53), allowed.clip(0, 0.5), allowed
        )
        return rows[violation[rows] > allowed[rows]]

    def restrict_bounds(
        self, columns: Any, lower: Floats | float, upper: Floats | float
    ) -> "Program":
        """Return the program with new bounds on `columns`, which stop being semi-continuous."""
        new_lower, new_upper = self.lower.copy(), self.upper.copy()
        new_lower[columns], new_upper[columns] = lower, upper
        integrality = self.integrality.copy()
        integrality[columns] %= 2
        return replace(self, lower=new_lower, upper=new_upper, integrality=integrality)

    def translate_origin(self, origin: Floats) -> "Program":
        """Return the program in `x - origin`. A shifted variable stops being semi-continuous."""
        activity, magnitude = self.matrix @ origin, self.absolute_matrix @ np.abs(origin)
        is_exact = self.is_integral_row & (magnitude < 2**53)
        rounding = np.where(is_exact, 0, 2 * EPS * magnitude)
        low, high = self.low - activity - rounding, self.high - activity + rounding
        integrality = np.where(origin == 0, self.integrality, self.integrality % 2)
        lower, upper = self.lower - origin, self.upper - origin
        return Program(self.matrix, low, high, lower, upper, integrality)

    @cached_property
    def implied_box(self) -> tuple[Floats, Floats]:
        """`box`, tightened by bound propagation. It contains every feasible point."""
        lower, upper = self.box
        columns, rows = self.matrix.indices, self.entry_rows
        for _ in range(_MAX_PROPAGATION_ROUNDS):
            new_lower, new_upper = lower.copy(), upper.copy()
            for data, limit in ((self.matrix.data, self.high), (-self.matrix.data, -self.low)):
                is_positive = data > 0
                terms = data * np.where(is_positive, lower[columns], upper[columns])
                is_infinite = np.isinf(terms)
                terms[is_infinite] = 0
                margin = 4 * self._row_tolerances * (self.sum_by_row(abs(terms)) + abs(limit))
                with np.errstate(over="ignore", invalid="ignore"):
                    bound = ((limit + margin - self.sum_by_row(terms))[rows] + terms) / data
                is_valid = (self.sum_by_row(is_infinite)[rows] == is_infinite) & np.isfinite(bound)
                selected = is_valid & is_positive
                np.minimum.at(new_upper, columns[selected], bound[selected])
                selected = is_valid & ~is_positive
                np.maximum.at(new_lower, columns[selected], bound[selected])
            new_lower = np.where(self.is_integer, np.ceil(new_lower), new_lower)
            new_upper = np.where(self.is_integer, np.floor(new_upper), new_upper)
            if (new_lower > new_upper).any():
                break  # HiGHS decides whether the program is infeasible.
            is_converged = np.allclose([lower, upper], [new_lower, new_upper], rtol=0.1, atol=0)
            lower, upper = new_lower, new_upper
            if is_converged:
                break
        return lower, upper
