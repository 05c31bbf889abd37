"""The solutions of a linear or mixed-integer program."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fysolve.arrays import (
    Bools,
    Floats,
    Ints,
    Parts,
    PointLike,
    broadcast_to_batch,
    copy_readonly,
    unwrap_containers,
)
from fysolve.immutable import is_nested
from fysolve.oracles.base import BuiltinPolytope
from fysolve.oracles.deferred import Arguments
from fysolve.oracles.milp.arguments import parse_bounds, stack_constraints
from fysolve.oracles.milp.feasible_set import FeasibleSet
from fysolve.oracles.milp.highs import Limits
from fysolve.oracles.milp.program import Program, SolveError
from fysolve.problem.offsets import remove_group_offsets
from fysolve.problem.problem import Problem, VertexBatch, has_large_scores
from fysolve.problem.rescaling import maximize_with_rescaling
from fysolve.problem.signature import Signature
from fysolve.problem.targets import check_range, tighten_if_integral
from fysolve.threads import run_parallel

if TYPE_CHECKING:
    from scipy.optimize import Bounds, LinearConstraint
    from scipy.sparse import sparray, spmatrix

type ConstraintLike = LinearConstraint | tuple[ArrayLike | sparray | spmatrix, ArrayLike, ArrayLike]
type BoundsLike = Bounds | tuple[ArrayLike, ArrayLike]

_NANOSECONDS_PER_SOLVE = 2e6
# As in HiGHS, a bound of this magnitude is infinite.
_INFINITE_BOUND = 1e20
# At least the instances of one Frank-Wolfe block. Each feasible set keeps a HiGHS model.
_MAX_CACHED_SETS = 1024


class LinearProgram(BuiltinPolytope, public=True):
    """The convex hull of the solutions of an LP or MILP, in the terms of `scipy.optimize.milp`.

    One instance has shape `(d,)`. Each oracle call runs HiGHS, on a model that is kept between
    calls, one for each thread.

    Parameters
    ----------
    constraints : LinearConstraint, tuple (A, lb, ub), sequence of either, or None
        The constraints `lb <= A @ y <= ub`. `A` has shape `(m, d)`, and is dense or sparse.
        In a tuple, `lb` and `ub` may have shape `(*batch, m)`, to differ by instance.
    bounds : Bounds or tuple (lb, ub), optional
        The bounds on the variables, broadcast to `(*batch, d)`. The default is 0 to infinity.
    integrality : array_like of int, optional
        Broadcast to `(d,)`: 0 for a continuous variable (the default), 1 for an integer,
        2 for a semi-continuous variable, and 3 for a semi-integer.
    time_limit : float, optional
        The seconds after which a run of HiGHS returns its best solution so far. An oracle call
        usually makes one run. Results then depend on the machine's speed.
    mip_rel_gap : float, default 0
        The relative gap at which HiGHS ends a MILP. As with `time_limit`, the solver's bound enters
        `gap`, and a solve ends when the vertices no longer improve the prediction.
    constraint_bounds : Bounds or tuple (lb, ub), optional
        Replaces `lb` and `ub` of all m constraints, broadcast to `(*batch, m)`. Those of
        `constraints` are stored here if they have batch axes.

    Raises
    ------
    ValueError
        If an argument is malformed. A call raises it if the program is infeasible or unbounded,
        or if HiGHS finds no solution within `time_limit`.

    Notes
    -----
    Every vertex is checked against the original constraints. A row of integer variables holds to
    rounding error, and any other row to 1e-13 of the sum of its absolute terms. An LP that is
    infeasible by less than 1e-7 of that sum counts as feasible. A vertex is optimal to about 1e-13
    of the largest score that decides it, and `gap` includes that suboptimality.

    Examples
    --------
    >>> import numpy as np
    >>> knapsack = LinearProgram(([[3, 2, 2]], -np.inf, 4), bounds=(0, 1), integrality=1)
    >>> knapsack([3.0, 2.0, 2.0])
    array([0., 1., 1.])
    >>> capacities = [[2], [5]]
    >>> LinearProgram(([[3, 2, 2]], -np.inf, capacities), (0, 1), 1)([[3, 2, 1], [3, 2, 1]])
    array([[0., 1., 0.],
           [1., 1., 0.]])
    """

    signature = Signature((("variable",),), is_graph_constant=True)
    # `maximize` distributes the batch over threads itself.
    is_compiled = False
    gibbs_unsupported_reason = "is #P-hard for the solutions of a program"
    constraints: tuple[Any, Floats, Floats] | None
    bounds: tuple[Floats, Floats] | None
    integrality: Ints | None
    time_limit: float | None
    mip_rel_gap: float
    constraint_bounds: tuple[Floats, Floats] | None
    _sets: dict[Hashable, FeasibleSet]

    def __init__(
        self,
        constraints: ConstraintLike | Sequence[ConstraintLike] | None,
        bounds: BoundsLike | None = None,
        integrality: ArrayLike | None = None,
        time_limit: float | None = None,
        mip_rel_gap: float = 0.0,
        constraint_bounds: BoundsLike | None = None,
    ) -> None:
        if not (time_limit is None or time_limit > 0):
            raise ValueError(f"time_limit must be positive or None, got {time_limit}")
        if not mip_rel_gap >= 0:
            raise ValueError(f"mip_rel_gap must be at least 0, got {mip_rel_gap}")
        if integrality is not None:
            integrality = unwrap_containers(integrality, "integrality")
            if not np.isin(integrality, (0, 1, 2, 3)).all():
                raise ValueError(
                    "integrality must hold 0, 1, 2 or 3, as in scipy.optimize.milp, "
                    f"got {np.unique(integrality).tolist()}"
                )
            integrality = copy_readonly(np.atleast_1d(integrality).astype(np.int64))
        stacked, sides = (
            stack_constraints(constraints),
            parse_bounds(constraint_bounds, "constraint_bounds"),
        )
        if stacked is not None and (sides is not None or stacked[1].ndim > 1):
            sides, infinities = sides or stacked[1:], np.full(stacked[0].shape[0], np.inf)
            stacked = stacked[0], copy_readonly(-infinities), copy_readonly(infinities)
        self._set(
            constraints=stacked,
            bounds=parse_bounds(bounds, "bounds"),
            integrality=integrality,
            time_limit=None if time_limit is None else float(time_limit),
            mip_rel_gap=float(mip_rel_gap),
            constraint_bounds=sides,
            is_external=time_limit is not None or mip_rel_gap > 0,
            _sets={},
        )
        self._set(signature=self.infer_signature(vars(self)))
        if stacked is not None and not self.signature.instance_arguments:
            self._get_shared_set(stacked[0].shape[1])

    @classmethod
    def _normalize_arguments(cls, arguments: Arguments) -> Arguments:
        named = dict(arguments)
        triple: Any = named.get("constraints")
        is_triple = is_nested(triple) and len(triple) == 3
        if is_triple and named.get("constraint_bounds") is None and _is_batched_triple(*triple):
            named["constraints"] = triple[0], -math.inf, math.inf
            named["constraint_bounds"] = triple[1], triple[2]
        return tuple(named.items())

    @classmethod
    def infer_signature(cls, arguments: Mapping[str, Any]) -> Signature:
        instance_arguments = {}
        if _has_batch_axes(arguments.get("bounds")):
            instance_arguments["bounds"] = 1
        if arguments.get("constraint_bounds") is not None:
            instance_arguments["constraint_bounds"] = 1
        if not instance_arguments:
            return cls.signature
        names = tuple(instance_arguments)
        return replace(cls.signature, instance_arguments=instance_arguments, tuple_arguments=names)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (
            other is self or self._compute_key() == other._compute_key()
        )

    def __hash__(self) -> int:
        return hash(self._compute_key())

    def _compute_key(self) -> tuple[Hashable, ...]:
        arrays = [
            *(self.bounds or (0, np.inf)),
            0 if self.integrality is None else self.integrality,
            *(self.constraint_bounds or ()),
            *(self.constraints or ())[1:],
        ]
        keys = [(np.shape(array)[:-1], np.add(array, 0.0).tobytes()) for array in arrays]
        return *keys, self._matrix_key, self.time_limit, self.mip_rel_gap

    @cached_property
    def _matrix(self) -> Any:
        from scipy.sparse import csr_array

        return None if self.constraints is None else csr_array(self.constraints[0])

    @cached_property
    def _matrix_key(self) -> tuple[bytes, ...]:
        if (matrix := self._matrix) is None:
            return ()
        arrays = matrix.shape, matrix.indptr, matrix.indices, matrix.data
        return tuple([np.add(array, 0.0).tobytes() for array in arrays])

    def has_same_vertices(self, problem: Problem, earlier: Problem) -> bool:
        other = earlier.oracle
        return (
            isinstance(other, LinearProgram)
            and self._matrix_key == other._matrix_key
            and all(
                (a == b).all()
                for a, b in zip(self._get_arrays(problem), other._get_arrays(earlier))
            )
        )

    def __repr__(self) -> str:
        shape = "none" if self.constraints is None else f"shape {self.constraints[0].shape}"
        kind = (
            "integer" if self.integrality is not None and self.integrality.any() else "continuous"
        )
        return f"LinearProgram(<constraints: {shape}>, <{kind}>)"

    def _get_arrays(self, problem: Problem) -> tuple[Any, ...]:
        """Return `low`, `high`, `lower`, `upper` and `integrality`, each with or without B."""
        d = problem.scores.shape[1]
        arrays = problem.args or self._broadcast_bounds((), d)
        return *arrays, np.broadcast_to(0 if self.integrality is None else self.integrality, d)

    def _broadcast_bounds(self, batch_shape: tuple[int, ...], d: int) -> tuple[Floats, ...]:
        """Return the bounds of the constraints as `(B, m)`, and of the variables as `(B, d)`."""
        matrix, *sides = self.constraints or (np.empty((0, d)), np.empty(0), np.empty(0))
        if matrix.shape[1] != d:
            raise ValueError(
                f"theta must have one score for each of {matrix.shape[1]} variables, got {d} scores"
            )
        bounds = self.bounds or (np.zeros(1), np.full(1, np.inf))
        shapes = [
            np.shape(x) for x in (*bounds, 0 if self.integrality is None else self.integrality)
        ]
        if any(shape[-1:] not in ((), (1,), (d,)) for shape in shapes) or len(shapes[2]) > 1:
            raise ValueError(
                f"bounds and integrality must broadcast to {d} variables, got shapes {shapes}"
            )
        return (
            *[
                broadcast_to_batch(x, batch_shape, matrix.shape[:1], "the constraints' lb or ub")
                for x in self.constraint_bounds or sides
            ],
            *[broadcast_to_batch(x, batch_shape, (d,), "bounds") for x in bounds],
        )

    def _build_set(self, low: Floats, high: Floats, lower: Floats, upper: Floats) -> FeasibleSet:
        from scipy.sparse import csr_array

        d = len(lower)
        integrality = np.broadcast_to(0 if self.integrality is None else self.integrality, d)
        lower, upper = (
            np.where(abs(x) < _INFINITE_BOUND, x, np.copysign(np.inf, x)) for x in (lower, upper)
        )
        is_integer = integrality % 2 == 1
        lower = np.where(is_integer, np.ceil(lower - 1e-9), lower)
        upper = np.where(is_integer, np.floor(upper + 1e-9), upper)
        matrix = csr_array((0, d)) if self._matrix is None else self._matrix
        program = Program(matrix, low.copy(), high.copy(), lower, upper, integrality)
        return FeasibleSet(program, Limits(self.time_limit or math.inf, self.mip_rel_gap))

    def _get_shared_set(self, d: int) -> FeasibleSet:
        if d not in self._sets:
            self._sets[d] = self._build_set(*[x[0] for x in self._broadcast_bounds((), d)])
        return self._sets[d]

    def _get_set(self, problem: Problem, row: int) -> FeasibleSet:
        if not problem.args:
            return self._get_shared_set(problem.scores.shape[1])
        arrays = [data[row] for data in problem.args]
        key = tuple([array.tobytes() for array in arrays])
        if (feasible_set := self._sets.get(key)) is None:
            if len(self._sets) >= _MAX_CACHED_SETS:
                self._sets.clear()
            feasible_set = self._sets[key] = self._build_set(*arrays)
        return feasible_set

    def _group_instances(self, problem: Problem) -> Iterator[tuple[slice, FeasibleSet]]:
        """Yield ranges of instances that cover the batch, each with its feasible set."""
        for row in range(len(problem) if problem.args else 1):
            yield slice(row, row + 1) if problem.args else slice(None), self._get_set(problem, row)

    def prepare(self, theta: PointLike) -> Problem:
        problem = super().prepare(theta)
        if self.signature.instance_arguments:
            problem.args = self._broadcast_bounds(problem.batch_shape, problem.scores.shape[1])
        for rows, feasible_set in self._group_instances(problem):
            if (problem.scores[rows] == -np.inf).any():
                _check_forbidden(problem.take(rows), feasible_set)
        return problem

    def maximize_own_scores(self, problem: Problem) -> VertexBatch:
        return maximize_with_rescaling(problem)

    def maximize(self, problem: Problem, scores: Floats) -> VertexBatch:
        vertices, suboptimality_bounds = np.empty_like(scores), np.empty(len(scores))

        def solve_chunk(start: int, stop: int) -> None:
            for b in range(start, stop):
                solver = self._get_set(problem, b).solver
                try:
                    optimum = solver.maximize(scores[b], np.asarray(problem.scores[b], np.float64))
                except SolveError as error:
                    has_mask = (scores[b] == -np.inf).any()
                    note = " (with 0 wherever a score is -inf)" if has_mask else ""
                    raise ValueError(f"{problem.describe_instance(b)}: {error}{note}") from None
                vertices[b], suboptimality_bounds[b] = optimum

        run_parallel(solve_chunk, len(scores), _NANOSECONDS_PER_SOLVE)
        return VertexBatch((vertices,), suboptimality_bounds)

    def get_extent(self, problem: Problem) -> tuple[float, float] | None:
        extents = [feasible_set.extent for _, feasible_set in self._group_instances(problem)]
        if not extents or None in extents:
            return None
        lows, highs = zip(*filter(None, extents))
        return min(lows), max(highs)

    def is_binary(self, problem: Problem) -> bool:
        return all(feasible_set.is_binary for _, feasible_set in self._group_instances(problem))

    def center(self, problem: Problem, large: float) -> Problem:
        if not has_large_scores(problem.scores, large):
            return problem
        scores, matrix = problem.scores.astype(np.float64), self._matrix
        for rows, feasible_set in self._group_instances(problem):
            equalities = np.flatnonzero(feasible_set.program.low == feasible_set.program.high)
            spans = (slice(*matrix.indptr[i : i + 2]) for i in equalities)
            groups = [matrix.indices[span] for span in spans if len(set(matrix.data[span])) == 1]
            if not problem.args:
                return remove_group_offsets(problem, groups, large)
            scores[rows] = remove_group_offsets(problem.take(rows), groups, large).scores
        return (
            problem if np.array_equal(scores, problem.scores) else replace(problem, scores=scores)
        )

    def check_point(self, problem: Problem, point: Parts, rounding: float) -> None:
        y = point[0].astype(np.float64)
        relative, magnitudes = tighten_if_integral(problem, y, rounding), np.abs(y)
        max_magnitudes = magnitudes.max(axis=1, keepdims=True)  # the unit for a bound of 0
        box = np.empty((2, *y.shape))
        for rows, feasible_set in self._group_instances(problem):
            box[0, rows], box[1, rows] = feasible_set.program.box
        subject = "the target has the coordinate"
        check_range(problem, y, box[0], box[1], relative * max_magnitudes, subject)
        matrix, low, high = self.constraints or (np.zeros((0, y.shape[1])), 0, 0)
        low, high = problem.args[:2] or (low, high)
        errors = (
            np.maximum(relative, 1e-13) * magnitudes + np.minimum(relative, 1e-12) * max_magnitudes
        )
        tolerance = errors @ abs(matrix.T)
        subject = "the target violates a constraint, whose value is"
        check_range(problem, y @ matrix.T, low, high, tolerance, subject)

    def is_check_sufficient(self, problem: Problem, point: Parts, is_integral: Bools) -> Bools:
        is_sufficient = np.ones(len(problem), bool)
        # A solver with limits cannot test membership, so its relaxation is the only check.
        if self.integrality is None or not self.integrality.any() or self.is_external:
            return is_sufficient
        # A solution of the program is in the hull. Another point of its relaxation may not be.
        for rows, feasible_set in self._group_instances(problem):
            program, y = feasible_set.program, point[0][rows]
            is_fractional = program.is_integer & (y != np.rint(y))
            is_outside = (y < program.lower) | (y > program.upper)
            is_in_gap = program.is_semicontinuous & (y != 0) & is_outside
            is_sufficient[rows] = ~(is_fractional | is_in_gap).any(axis=1)
        return is_sufficient


def _check_forbidden(problem: Problem, feasible_set: FeasibleSet) -> None:
    """Raise `ValueError` unless fixing each forbidden variable at 0 selects a face."""
    forbidden_mask, lower = problem.scores == -np.inf, feasible_set.program.box[0]
    problem.raise_if_any(
        forbidden_mask & (lower > 0),
        "theta must be finite on a variable that cannot be 0, got -inf",
    )
    for j in np.flatnonzero(forbidden_mask.any(axis=0) & (lower < 0)).tolist():
        if feasible_set.can_be_negative(j):
            problem.raise_if_any(
                forbidden_mask[:, j],
                f"theta must be finite on variable {j}, which can be negative, got -inf",
            )


def _is_batched_triple(matrix: Any, low: Any, high: Any) -> bool:
    """Return whether three values are `(A, lb, ub)` with batch axes, and not three constraints."""
    is_side = [not is_nested(x) or hasattr(matrix, "shape") for x in (low, high)]
    return all(is_side) and _has_batch_axes((low, high))


def _has_batch_axes(bounds: Any) -> bool:
    """Return whether a pair has an entry of several axes, without reading traced values."""
    return is_nested(bounds) and any(
        is_nested(x[0]) or np.ndim(x[0]) > 0 if is_nested(x) and x else np.ndim(x) > 1
        for x in bounds
    )
