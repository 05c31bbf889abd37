"""Solve a relaxation with HiGHS, and repair its solution until the original constraints hold."""

import math
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fysolve._kernels.common.scan import compute_max_magnitude
from fysolve.arrays import Bools, Floats, Ints
from fysolve.oracles.milp.formulation import add_exact_row, build_relaxation
from fysolve.oracles.milp.highs import HighsModel, HighsSolution, Limits
from fysolve.oracles.milp.program import InfeasibleError, Program, SolveError
from fysolve.threads import check_interrupt

# Far larger scores are clipped to this multiple of those that decide the solution.
_OUTLIER_RATIO = 4
_RELATIVE_NOISE = 1e-14
# Iterative refinement magnifies the largest violation to this, over 100 times HiGHS's tolerance.
_MAGNIFIED_VIOLATION = 2.0**-15
_MAX_REFINEMENTS = 8
# An LP that is infeasible by this relative amount counts as feasible: its data may be rounded.
_DATA_TOLERANCE = 1e-7
# Branch if rounding the integers loses more than this fraction of the objective's absolute terms.
_MAX_ROUNDING_LOSS = 1e-12
_MAX_SAFE_INTEGER = 2**18
_MAX_NODES = 10_000
# Each node is a MILP. After this many, a small remaining gap goes into the suboptimality bound.
_EXACT_NODE_COUNT, _RELAXED_RELATIVE_GAP = 16, 1e-6
_MAX_CACHED_BASES = 1024
_NO_LIMITS = Limits()


class Optimum(NamedTuple):
    vertex: Floats
    suboptimality_bound: float


class _NodeResult(NamedTuple):
    """A feasible point or None, the relaxation's objective, and subproblems left to solve."""

    vertex: Floats | None
    objective: float
    suboptimality_bound: float
    children: tuple[Program, ...] = ()


class ProgramSolver:
    """Maximizes scores over one program, with one HiGHS model for each calling thread."""

    def __init__(
        self, program: Program, data_tolerance: float = _DATA_TOLERANCE, limits: Limits = _NO_LIMITS
    ) -> None:
        self.program, self._data_tolerance, self._limits = program, data_tolerance, limits
        self._is_mip = bool(program.integrality.any())
        self._local = threading.local()
        self._bases: dict[bytes, Any] = {}

    @cached_property
    def _formulation(self) -> tuple[Program, Floats]:
        return build_relaxation(self.program)

    @cached_property
    def _cost_scales(self) -> Floats:
        """The column scales, with 0 for fixed variables, whose scores have no effect."""
        relaxation, scales = self._formulation
        return scales * (relaxation.lower != relaxation.upper)[: len(scales)]

    @cached_property
    def _has_fixed_variables(self) -> bool:
        return not self._cost_scales.all()

    def maximize(self, scores: Floats, initial_scores: Floats | None = None) -> Optimum:
        """Return the optimal vertex, with 0 wherever a score is -inf.

        A small LP starts from the optimal basis for `initial_scores`. The result depends only on
        the arguments, as that basis is cached by value.
        """
        # A model is returned to its thread only on success: after an interrupt it may be running.
        model = vars(self._local).pop("model", None) or HighsModel(
            self._formulation[0], self._limits
        )
        basis = key = None
        if model.is_small_lp and initial_scores is not None:
            key = initial_scores.tobytes()
            if key != scores.tobytes():
                basis, key = self._get_initial_basis(model, initial_scores, key), None
        run_count = model.run_count
        optimum = self._maximize_with_clipping(model, *self._split_scores(scores), basis)
        if key is not None and model.run_count == run_count + 1:
            self._store_basis(model, key)
        self._local.model = model
        return optimum

    def _split_scores(self, scores: Floats) -> tuple[Floats, Bools]:
        """Return the scores with 0 for fixed and forbidden variables, and the mask of -inf."""
        forbidden_mask = scores == -np.inf
        if not (self._has_fixed_variables or np.count_nonzero(forbidden_mask)):
            return scores, forbidden_mask
        return np.where(forbidden_mask | (self._cost_scales == 0), 0.0, scores), forbidden_mask

    def _get_initial_basis(self, model: HighsModel, scores: Floats, key: bytes) -> Any:
        basis = self._bases.get(key)
        if basis is None:
            with suppress(SolveError):
                self._solve_relaxation(model, *self._split_scores(scores))
                basis = self._store_basis(model, key)
        return basis

    def _store_basis(self, model: HighsModel, key: bytes) -> Any:
        if len(self._bases) >= _MAX_CACHED_BASES:
            self._bases.clear()
        basis = self._bases[key] = model.get_basis()
        return basis

    def _maximize_with_clipping(
        self, model: HighsModel, scores: Floats, forbidden_mask: Bools, basis: Any
    ) -> Optimum:
        """Solve again with outliers clipped, as they set the scale of HiGHS's dual tolerance.

        If a variable stays at the bound that its score favours, clipping that score does not
        change the optimum.
        """
        optimum = self._maximize_verified(model, scores, forbidden_mask, basis)
        scales, (lower, upper) = self._formulation[1], self.program.box
        magnitudes, favoured_bounds = np.abs(scores) * scales, np.where(scores > 0, upper, lower)
        largest, decisive_magnitude = compute_max_magnitude(magnitudes), 0.0
        while True:
            is_free = optimum.vertex != favoured_bounds
            decisive_magnitude = max(
                decisive_magnitude, compute_max_magnitude(magnitudes * is_free)
            )
            if decisive_magnitude == 0:
                return Optimum(optimum.vertex, 0.0)
            limit = _OUTLIER_RATIO * decisive_magnitude
            if limit > largest / _OUTLIER_RATIO:
                return optimum
            clipped_scores = scores.clip(-limit / scales, limit / scales)
            try:
                candidate = self._maximize_verified(model, clipped_scores, forbidden_mask, basis)
            except SolveError:
                return optimum
            if (candidate.vertex == favoured_bounds)[magnitudes > limit].all():
                optimum, largest, decisive_magnitude = candidate, limit, 0.0
            else:
                decisive_magnitude = _OUTLIER_RATIO * limit

    def _maximize_verified(
        self, model: HighsModel, scores: Floats, forbidden_mask: Bools, basis: Any
    ) -> Optimum:
        if not self._is_mip:
            return self._solve_lp(model, scores, forbidden_mask, basis)
        optimum = self._branch_and_bound(model, scores, forbidden_mask)
        is_large = self.program.is_integer & (np.abs(optimum.vertex) > _MAX_SAFE_INTEGER)
        if not is_large.any():
            return optimum
        # HiGHS prunes wrongly among large integers, so solve again for the offset from them.
        origin = np.where(is_large, optimum.vertex, 0)
        solver = ProgramSolver(self.program.translate_origin(origin), limits=self._limits)
        with suppress(SolveError):
            model = HighsModel(solver._formulation[0], self._limits)
            offset, bound = solver._branch_and_bound(model, scores, forbidden_mask)
            vertex = origin + offset
            is_feasible = not self.program.find_violated_rows(vertex).size
            if is_feasible and scores @ (vertex - optimum.vertex) > 0:
                return Optimum(vertex, max(bound, optimum.suboptimality_bound))
        return optimum

    def _branch_and_bound(
        self, model: HighsModel, scores: Floats, forbidden_mask: Bools
    ) -> Optimum:
        """Solve a MILP. It branches only where HiGHS's solution relies on its tolerances."""
        best, upper_bounds = None, []
        nodes = [self._solve_node(model, scores, forbidden_mask)]
        for node_count in range(_MAX_NODES):
            check_interrupt()
            node = nodes.pop()
            if node.vertex is not None and (best is None or scores @ (node.vertex - best) > 0):
                best = node.vertex
            cutoff = -math.inf if best is None else scores @ best
            if best is not None and node_count >= _EXACT_NODE_COUNT:
                cutoff += _RELAXED_RELATIVE_GAP * (np.abs(scores) @ np.abs(best))
            if node.children and node.objective > cutoff:
                for program in node.children:
                    child = ProgramSolver(program, limits=self._limits)
                    with suppress(InfeasibleError):
                        child_model = HighsModel(child._formulation[0], self._limits)
                        nodes.append(child._solve_node(child_model, scores, forbidden_mask))
                nodes.sort(key=lambda node: node.objective)
            else:
                upper_bounds.append((node.objective, node.suboptimality_bound))
            if not nodes:
                if best is None:
                    raise InfeasibleError
                value = float(scores @ best)
                gaps = (max(objective - value, 0) + bound for objective, bound in upper_bounds)
                return Optimum(best, max(gaps, default=0.0))
        raise SolveError(
            f"HiGHS found no verified optimum in {_MAX_NODES} subproblems: tighten the bounds, or "
            "reduce the range of the coefficients"
        )

    def _solve_relaxation(
        self, model: HighsModel, scores: Floats, forbidden_mask: Bools, basis: Any = None
    ) -> HighsSolution:
        model.set_bounds(*self._get_bounds(model.program, forbidden_mask))
        model.set_row_bounds(model.program.low, model.program.high)
        costs = scores * self._cost_scales
        if auxiliary_count := len(model.program.lower) - len(scores):
            costs = np.append(costs, np.zeros(auxiliary_count))
        return model.maximize(costs, basis)

    @staticmethod
    def _get_bounds(relaxation: Program, forbidden_mask: Bools) -> tuple[Floats, Floats]:
        if not np.count_nonzero(forbidden_mask):
            return relaxation.lower, relaxation.upper
        columns = np.flatnonzero(forbidden_mask)
        lower, upper = relaxation.lower.copy(), relaxation.upper.copy()
        lower[columns], upper[columns] = lower[columns].clip(0, None), upper[columns].clip(None, 0)
        return lower, upper

    def _unscale_solution(self, x: Floats, noise_scale: Floats | None = None) -> Floats:
        """Convert `x` to the caller's units, and round it to nearby integers and bounds."""
        program, scales = self.program, self._formulation[1]
        vertex = x * scales
        rounded = np.rint(vertex)
        if np.count_nonzero(vertex != rounded):
            min_scale = min(np.abs(x).max(), 1.0) if noise_scale is None else noise_scale
            noise = _RELATIVE_NOISE * np.maximum(np.abs(x), min_scale) * scales
            for exact in (rounded, program.lower, program.upper):
                np.copyto(vertex, exact, where=np.abs(vertex - exact) <= noise)
        return np.minimum(np.maximum(vertex, program.box[0]), program.box[1]) + 0.0

    def _solve_lp(
        self, model: HighsModel, scores: Floats, forbidden_mask: Bools, basis: Any
    ) -> Optimum:
        x, bound = self._solve_relaxation(model, scores, forbidden_mask, basis)
        noise_scale = None
        relaxation, scales = self._formulation
        for _ in range(_MAX_REFINEMENTS):
            vertex = self._unscale_solution(x, noise_scale)
            vertex[forbidden_mask] = 0
            rows = self.program.find_violated_rows(vertex)
            if not rows.size:
                return Optimum(vertex, bound)
            # Iterative refinement: solve for the correction, in units of the violation.
            origin = vertex / scales
            activity = relaxation.matrix @ origin
            low, high = relaxation.low - activity, relaxation.high - activity
            violation = np.maximum(low, -high)[rows].max()
            if violation <= 0:
                break
            unit = math.ldexp(1 / _MAGNIFIED_VIOLATION, math.frexp(violation)[1])
            lower, upper = self._get_bounds(relaxation, forbidden_mask)
            basis = model.get_basis()
            model.set_bounds((lower - origin) / unit, (upper - origin) / unit)
            model.set_row_bounds(low / unit, high / unit)
            try:
                costs = scores * self._cost_scales
                correction = model.maximize(costs, basis, is_feasible=False).x
            except InfeasibleError:
                if self.program.find_violated_rows(vertex, self._data_tolerance).size:
                    raise
                return Optimum(vertex, bound)
            x = origin + unit * correction
            noise_scale = np.maximum(np.abs(origin), min(unit, 1.0) * _MAGNIFIED_VIOLATION)
        if (rows := self.program.find_violated_rows(vertex, self._data_tolerance)).size:
            raise SolveError(f"HiGHS found no solution that satisfies constraint {rows[0]}")
        return Optimum(vertex, bound)

    def _solve_node(self, model: HighsModel, scores: Floats, forbidden_mask: Bools) -> _NodeResult:
        """Solve the relaxation, adding the exact form of each integer row that it violates."""
        program, scales = self.program, self._formulation[1]
        exact_sides: set[tuple[int, int]] = set()
        while True:
            x, bound = self._solve_relaxation(model, scores, forbidden_mask)
            x = x[: len(scores)]
            objective = float(scores @ (x * scales))
            rounded = np.where(program.is_integer, np.rint(x), x)
            vertex = self._unscale_solution(rounded)
            vertex[forbidden_mask] = 0
            rows = program.find_violated_rows(vertex)
            integer_rows = rows[program.is_integer_row[rows]]
            signs = np.where(program.matrix @ vertex > program.high, 1, -1)[integer_rows]
            sides = sorted(set(zip(integer_rows.tolist(), signs.tolist())) - exact_sides)
            if not sides:
                break
            exact_sides.update(sides)
            relaxation = model.program
            for row, sign in sides:
                relaxation = add_exact_row(relaxation, program, row, sign)
            model = HighsModel(relaxation, self._limits)

        # Continuous variables may have exploited an integer's tolerance, so solve for them again.
        is_outside = (vertex < program.lower) | (vertex > program.upper)
        feasible_vertex: Floats | None = vertex
        errors = np.abs(x * scales - vertex)
        has_continuous = not program.is_integer.all()
        if rows.size or (is_outside & (vertex != 0)).any() or (has_continuous and errors.any()):
            feasible_vertex = None
            with suppress(SolveError):
                feasible_vertex = self._solve_continuous(vertex, scores, forbidden_mask)
        if feasible_vertex is not None:
            allowed_loss = bound + _MAX_ROUNDING_LOSS * (np.abs(scores) @ np.abs(vertex))
            if not has_continuous or objective - scores @ feasible_vertex <= allowed_loss:
                return _NodeResult(feasible_vertex, objective, bound)
        children = tuple(self._split_program(vertex, errors, rows, forbidden_mask))
        if not children:
            if feasible_vertex is None:
                raise InfeasibleError
            objective = float(scores @ feasible_vertex)
        return _NodeResult(feasible_vertex, objective, bound, children)

    def _solve_continuous(self, vertex: Floats, scores: Floats, forbidden_mask: Bools) -> Floats:
        """Return the optimal point with the discrete choices of `vertex`."""
        program = self.program
        is_zero = program.is_semicontinuous & (2 * np.abs(vertex) < self._get_thresholds())
        is_fixed = program.is_integer | is_zero | forbidden_mask
        values = np.where(is_zero, 0, vertex)
        is_outside = (values < program.lower) | (values > program.upper)
        if (is_fixed & is_outside & (values != 0)).any():
            raise InfeasibleError
        lower = np.where(is_fixed, values, program.lower)
        upper = np.where(is_fixed, values, program.upper)
        integrality = np.zeros_like(program.integrality)
        continuous = Program(program.matrix, program.low, program.high, lower, upper, integrality)
        result = ProgramSolver(continuous, data_tolerance=0.0).maximize(scores).vertex
        if program.find_violated_rows(result).size:
            raise InfeasibleError
        return result

    def _get_thresholds(self) -> Floats:
        """Return the distance from 0 to each variable's interval."""
        program = self.program
        distances = np.maximum(program.lower, -program.upper)
        return np.where(program.lower > program.upper, np.inf, distances)

    def _split_program(
        self, vertex: Floats, errors: Floats, violated_rows: Ints, forbidden_mask: Bools
    ) -> Iterator[Program]:
        """Split the program on the discrete variable most likely to have exploited a tolerance."""
        program = self.program
        lower, upper = program.box
        is_candidate = (program.integrality > 0) & (lower < upper) & ~forbidden_mask
        if not is_candidate.any():
            return
        is_in_gap = (vertex != 0) & (np.abs(vertex) < self._get_thresholds())
        weights = program.absolute_matrix[violated_rows].sum(axis=0)
        priorities = weights, errors * program.is_integer, weights > 0, is_in_gap, is_candidate
        column = np.lexsort(priorities)[-1]
        lower, upper, value = program.lower[column], program.upper[column], vertex[column]
        intervals = [(lower, value - 1), (value, value), (value + 1, upper)]
        if program.is_semicontinuous[column]:
            intervals = [(0.0, 0.0), (lower, upper)]
        for lower, upper in intervals:
            if lower <= upper:
                yield program.restrict_bounds(column, lower, upper)
