"""A HiGHS model that persists between solves, and stops when its caller is interrupted."""

import math
import struct
import threading
from typing import Any, NamedTuple

import numpy as np

from fysolve._kernels.common.scan import compute_max_magnitude
from fysolve.arrays import Floats
from fysolve.oracles.milp.program import InfeasibleError, Program, SolveError, UnboundedError
from fysolve.threads import check_interrupt

# HiGHS's tolerances are absolute, so the largest cost is scaled to 2**24. From 2**30 on it often
# fails. The smaller exponents are for programs on which it fails sooner.
_COST_EXPONENTS = (24, 16, 8, 0)
# HiGHS's default `mip_abs_gap` and `dual_feasibility_tolerance`.
_ABSOLUTE_GAP, _DUAL_TOLERANCE = 1e-6, 1e-7
_POLL_SECONDS = 0.05

# `mip_feasibility_tolerance` keeps its default: with a smaller one, HiGHS cuts off some optima.
_OPTIONS: dict[str, Any] = {
    "output_flag": False,
    "threads": 1,
    "small_matrix_value": 1e-12,
}
# On a small program these steps take longer than the search that they shorten.
_SMALL_PROGRAM_OPTIONS: dict[str, Any] = {
    "presolve": "off",
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
}
_DUAL_SIMPLEX_OPTIONS: dict[str, Any] = {
    "simplex_strategy": 1,
    "simplex_primal_edge_weight_strategy": -1,
    "primal_simplex_bound_perturbation_multiplier": 1.0,
    "simplex_iteration_limit": 2**31 - 1,
}
# A feasible basis is a few pivots from the optimum, so edge weights and perturbation cost more than
# they save. If degenerate pivots reach the limit, the dual simplex method solves from scratch.
_PRIMAL_SIMPLEX_OPTIONS: dict[str, Any] = {
    "simplex_strategy": 4,
    "simplex_primal_edge_weight_strategy": 0,
    "primal_simplex_bound_perturbation_multiplier": 0.0,
    "simplex_iteration_limit": 2000,
}
_SMALL_MILP_COLUMNS = 64
_SMALL_LP_ROWS, _SMALL_LP_COLUMNS, _SMALL_LP_NONZEROS = 200, 2500, 10_000


class Limits(NamedTuple):
    """The conditions under which a run of HiGHS returns a suboptimal solution."""

    time_limit: float = math.inf
    mip_rel_gap: float = 0.0


class HighsSolution(NamedTuple):
    x: Floats
    suboptimality_bound: float


class HighsModel:
    """Maximizes costs over a program with no semi-continuous variable. It is not thread-safe."""

    def __init__(self, program: Program, limits: Limits) -> None:
        from highspy import Highs, MatrixFormat, ObjSense

        matrix = program.matrix
        row_count, column_count = matrix.shape
        self.program, self._is_mip = program, bool(program.integrality.any())
        self.is_small_lp = (
            not self._is_mip
            and row_count <= _SMALL_LP_ROWS
            and column_count <= _SMALL_LP_COLUMNS
            and matrix.nnz <= _SMALL_LP_NONZEROS
        )
        is_small = self.is_small_lp or column_count <= _SMALL_MILP_COLUMNS
        self._columns = np.arange(column_count, dtype=np.int32)
        # It converts a list of floats three times as fast as NumPy does.
        self._column_struct = struct.Struct(f"{column_count}d")
        ranges = program.upper - program.lower
        self._total_range = float(ranges.sum(where=np.isfinite(ranges)))
        self._bounds = program.lower, program.upper
        self._row_bounds = program.low, program.high
        self._time_limit, self._uses_primal, self.run_count = limits.time_limit, False, 0
        self._highs: Any = Highs()
        # The callbacks form reference cycles, which would delay freeing the model.
        self._highs.disableCallbacks()
        self._highs.callbacks.clear()
        self._highs.setOptionValue("mip_rel_gap", limits.mip_rel_gap)
        for name, value in (_OPTIONS | (_SMALL_PROGRAM_OPTIONS if is_small else {})).items():
            self._highs.setOptionValue(name, value)
        status = self._highs.passModel(
            column_count,
            row_count,
            matrix.nnz,
            int(MatrixFormat.kRowwise),
            int(ObjSense.kMaximize),
            0.0,
            np.zeros(column_count),
            *self._bounds,
            *self._row_bounds,
            matrix.indptr,
            matrix.indices,
            matrix.data,
            program.integrality.astype(np.int32),
        )
        if status.name == "kError":
            # The matrix is finite and scaled, which leaves a lower bound of +inf, or the reverse.
            raise InfeasibleError

    def set_bounds(self, lower: Floats, upper: Floats) -> None:
        if lower is not self._bounds[0] or upper is not self._bounds[1]:
            self._highs.changeColsBounds(len(lower), self._columns, lower, upper)
            self._bounds = lower, upper

    def set_row_bounds(self, low: Floats, high: Floats) -> None:
        if low is not self._row_bounds[0] or high is not self._row_bounds[1]:
            self._highs.changeRowsBounds(len(low), np.arange(len(low), dtype=np.int32), low, high)
            self._row_bounds = low, high

    def get_basis(self) -> Any:
        return self._highs.getBasis()

    def maximize(self, costs: Floats, basis: Any = None, is_feasible: bool = True) -> HighsSolution:
        """Solve from `basis` or from scratch, so that earlier solves cannot break a tie.

        `is_feasible` is whether `basis` is primal feasible.
        """
        largest_exponent = math.frexp(compute_max_magnitude(costs))[1]
        for attempt, exponent in enumerate(_COST_EXPONENTS):
            shift = exponent - largest_exponent
            # A product is faster than `ldexp`, but its factor overflows for tiny costs.
            scaled = costs * 2.0**shift if shift < 1024 else np.ldexp(costs, shift)
            status = self._solve_model(scaled, basis, is_feasible)
            if status == "kIterationLimit":
                status = self._solve_model(scaled, None, False)
            if status == "kOptimal":
                return self._read_solution(shift)
            if status == "kTimeLimit":
                return self._read_incumbent(shift)
            if status == "kInfeasible" and attempt > 0:
                raise InfeasibleError
            basis = None
        # Presolve may prove only that the program is infeasible or unbounded.
        if self._solve_model(np.zeros_like(costs), None, False) == "kInfeasible":
            raise InfeasibleError
        if status in ("kUnbounded", "kUnboundedOrInfeasible"):
            raise UnboundedError
        raise SolveError(f"HiGHS could not solve the program: its model status is {status}")

    def _solve_model(self, costs: Floats, basis: Any, is_feasible: bool) -> str:
        highs = self._highs
        highs.clearSolver()
        highs.changeColsCost(len(costs), self._columns, costs)
        self.run_count += 1
        if (use_primal := basis is not None and is_feasible) != self._uses_primal:
            self._uses_primal = use_primal
            options = _PRIMAL_SIMPLEX_OPTIONS if use_primal else _DUAL_SIMPLEX_OPTIONS
            for name, value in options.items():
                highs.setOptionValue(name, value)
        if self._time_limit < math.inf:
            # For an LP, HiGHS compares the limit with the total time of all runs.
            elapsed = 0 if self._is_mip else highs.getRunTime()
            highs.setOptionValue("time_limit", elapsed + self._time_limit)
        if basis is not None:
            highs.setBasis(basis)
        if self.is_small_lp:
            _run_inline(highs)
        else:
            _run_interruptibly(highs)
        return str(highs.getModelStatus().name)

    def _read_incumbent(self, shift: int) -> HighsSolution:
        """Return the best solution of a run that reached its time limit."""
        from highspy import kSolutionStatusFeasible

        if self._highs.getInfoValue("primal_solution_status")[1] != kSolutionStatusFeasible:
            raise SolveError(f"HiGHS found no solution within time_limit={self._time_limit:g} s")
        solution = self._read_solution(shift)
        return solution if self._is_mip else HighsSolution(solution.x, math.inf)

    def _read_solution(self, shift: int) -> HighsSolution:
        highs = self._highs
        x = np.frombuffer(self._column_struct.pack(*highs.getSolution().col_value))
        bound = _DUAL_TOLERANCE * (np.abs(x).sum() + len(x))
        if self._is_mip:
            gap = highs.getInfoValue("mip_dual_bound")[1] - highs.getObjectiveValue()
            bound += _ABSOLUTE_GAP + max(gap, 0)
        else:
            bound += highs.getInfoValue("max_dual_infeasibility")[1] * self._total_range
        return HighsSolution(x, math.ldexp(bound, -shift))


def _run_inline(highs: Any) -> None:
    """Run a solve of milliseconds, and leave this thread's HiGHS scheduler unchanged.

    HiGHS rejects a `threads` option that differs from the scheduler's, in the caller's models too.
    """
    thread_count = highs.getThreadSchedulerNumThreads()
    highs.setOptionValue("threads", max(thread_count, 1))
    try:
        highs.run()
    finally:
        if thread_count < 1:
            highs.resetThreadScheduler(False)


def _run_interruptibly(highs: Any) -> None:
    """Run on a new thread, so that the caller can handle signals. An exception stops HiGHS.

    After an exception `highs` may still be running, and must not be reused.
    """
    finished = threading.Event()
    errors: list[Exception] = []

    def run_solver() -> None:
        try:
            _run_inline(highs)
        except Exception as error:
            errors.append(error)
        finally:
            finished.set()

    try:
        threading.Thread(target=run_solver, name="fysolve-highs").start()
        while not finished.wait(_POLL_SECONDS):
            check_interrupt()
    except BaseException:
        # HiGHS polls its time limit even in presolve, where it calls no interrupt callback.
        # A callback would also acquire the GIL in every simplex iteration.
        highs.setOptionValue("time_limit", 0.0)
        raise
    if errors:
        raise errors[0]
