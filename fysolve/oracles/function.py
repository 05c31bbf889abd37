"""A user's function as an oracle."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.frank_wolfe.iteration import SOLVER_TOLERANCE
from fysolve._kernels.user_oracle.callbacks import CompiledFunction, OracleCallBatch
from fysolve.arrays import Floats, PointLike, as_array, broadcast_to_batch, copy_readonly
from fysolve.errors import OracleError
from fysolve.immutable import is_low_level
from fysolve.oracles.base import Polytope
from fysolve.oracles.deferred import PolytopeSpec
from fysolve.oracles.executor import map_calls
from fysolve.oracles.low_level import as_compiled_function
from fysolve.oracles.result import OracleResult, collect_vertices, parse_output
from fysolve.problem.oracle_call import check_vertex_values
from fysolve.problem.problem import Problem, VertexBatch, Vertices
from fysolve.problem.signature import Signature
from fysolve.threads import run_parallel

if TYPE_CHECKING:
    from scipy import LowLevelCallable

type OracleLike = Polytope | Callable[..., PointLike | OracleResult] | LowLevelCallable


class Oracle(Polytope, public=True):
    """A polytope defined by a function that returns a vertex maximizing ⟨scores, vertex⟩.

    It adds batch axes, tuples of scores and per-instance data to such a function.

    Parameters
    ----------
    fn : callable or scipy.LowLevelCallable
        ``fn(scores, *args) -> vertex``, where ``scores`` is float64 and the vertex is a real array
        of the same shape, dense or from `scipy.sparse`, or an `OracleResult`. It may keep or
        overwrite its arguments, and may return the same buffer each time. See Notes for a compiled
        function.
    ndim : int or sequence of int
        The number of axes of one instance, with one number for each part if the scores are a tuple.
        Any axes before them are batch axes.
    vectorized : bool, default False
        Whether `fn` takes the unconverged instances at once, stacked on one leading axis.
    args : sequence of array_like, default ()
        Per-instance data, each of shape ``(*batch, ...)`` and any dtype. It is sliced with the
        scores, and passed after them.
    exact : bool, default True
        False declares a heuristic, whose vertices are feasible but may be suboptimal. A solve then
        ends when they no longer improve the prediction, and its gap is ``inf`` unless `fn` returns
        an `OracleResult`.
    executor : concurrent.futures.Executor, optional
        Runs the calls of a Python `fn`, all unconverged instances at once. Results do not depend on
        it. A copy of the oracle shares it, and a pickle omits it. The caller shuts it down.

    Raises
    ------
    TypeError
        If `fn` is not callable or has another C signature, `args` is not a tuple or a list, or
        `executor` is not an `Executor`.
    ValueError
        If `ndim` is empty or negative, or a compiled `fn` is vectorized or has an `executor`.

    Notes
    -----
    A Python function's vertex may have a solver's rounding errors: entries within 1e-9 below 0,
    above 1, or of 0 at a score of ``-inf`` are rounded, unless others are further outside.

    A `scipy.LowLevelCallable` from Cython, C or Numba must have one of the signatures::

        int (double *scores, double *vertex, intptr_t size, void *user_data)
        int (double *scores, double *vertex, intptr_t *shape, void **args, void *user_data)

    It is called for each instance without the GIL, from several threads at once. ``vertex`` is
    initialized to zeros, and the parts of a tuple are concatenated. ``shape`` lists the axes of one
    instance of each part and then of each of `args`, and ``args[i]`` points to that instance's
    read-only data. It returns 0, or an error code that `OracleError` reports. Such an oracle cannot
    be pickled.

    Examples
    --------
    >>> import numpy as np
    >>> def top_k(scores, k):
    ...     return scores >= np.sort(scores)[-k]
    >>> Oracle(top_k, ndim=1, args=([1, 2],))([[3, 1, 2], [3, 1, 2]])
    array([[1., 0., 0.],
           [1., 0., 1.]])
    """

    validates_vertices = True
    fn: Any
    vectorized: bool
    args: tuple[Any, ...]
    exact: bool
    executor: Executor | None
    _low_level: CompiledFunction | None

    def __init__(
        self,
        fn: "Callable[..., PointLike | OracleResult] | LowLevelCallable",
        ndim: int | Sequence[int],
        vectorized: bool = False,
        args: Sequence[ArrayLike] = (),
        exact: bool = True,
        executor: Executor | None = None,
    ) -> None:
        compiled = is_low_level(fn)
        if not (compiled or callable(fn)):
            raise TypeError(f"an oracle must be a function of the scores, got {type(fn).__name__}")
        counts = tuple(map(operator.index, ndim if isinstance(ndim, Sequence) else (ndim,)))
        if not counts or min(counts) < 0:
            raise ValueError(f"ndim must be the number of axes of one instance, got {ndim}")
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"args must be a tuple of arrays, got {type(args).__name__}: write args=(array,)"
            )
        if not (executor is None or isinstance(executor, Executor)):
            raise TypeError(
                "executor must be a concurrent.futures.Executor, such as a Dask client's "
                f"get_executor(), got {type(executor).__name__}"
            )
        self._set(
            fn=fn,
            ndim=counts if isinstance(ndim, Sequence) else counts[0],
            vectorized=bool(vectorized),
            args=tuple(copy_readonly(as_array(data, "args")) for data in args),
            exact=bool(exact),
            executor=executor,
            is_concurrent=executor is not None,
            is_compiled=compiled,
            _low_level=as_compiled_function(fn, bool(args)) if compiled else None,
        )
        if compiled and vectorized:
            raise ValueError("vectorized must be False for a compiled fn, got True")
        if compiled and executor is not None:
            raise ValueError(
                f"executor must be None for a compiled fn, which runs on threads, got {executor!r}"
            )
        if compiled and any(data.dtype.hasobject or not data.dtype.isnative for data in self.args):
            dtypes = [str(data.dtype) for data in self.args]
            raise TypeError(f"args of a compiled fn must hold native numbers, got {dtypes}")

    @cached_property
    def signature(self) -> Signature:
        return self.infer_signature({"ndim": self.ndim})

    @classmethod
    def infer_signature(cls, arguments: Mapping[str, Any]) -> Signature:
        return Signature.from_ndim(
            arguments["ndim"], instance_arguments={"args": 0}, tuple_arguments=("args",)
        )

    def has_same_vertices(self, problem: Problem, earlier: Problem) -> bool:
        # `get_warm_start` compares the functions.
        return len(problem.args) == len(earlier.args) and all(
            map(np.array_equal, problem.args, earlier.args)
        )

    def prepare(self, theta: PointLike) -> Problem:
        problem = super().prepare(theta)
        batch_shape = problem.batch_shape
        for i, data in enumerate(self.args):
            problem.args += (
                broadcast_to_batch(data, batch_shape, data.shape[len(batch_shape) :], f"args[{i}]"),
            )
        return problem

    def maximize_own_scores(self, problem: Problem) -> Vertices | VertexBatch:
        return self._call_function(problem, problem.scores, normalize=False)

    def maximize(self, problem: Problem, scores: Floats) -> Vertices | VertexBatch:
        return self._call_function(problem, scores, normalize=True)

    def _call_function(
        self, problem: Problem, scores: Floats, normalize: bool
    ) -> Vertices | VertexBatch:
        calls = OracleCallBatch(scores, problem.linear, problem.args)
        if function := self._low_level:
            run_parallel(
                partial(calls.call_compiled, function, problem.describe_instance),
                len(scores),
                function.cost,
            )
        else:
            mapper = None if self.executor is None else partial(map_calls, self.executor)
            calls.call_python(
                self.fn, problem.is_tuple, self.vectorized, normalize, parse_output, mapper
            )
        vertices = collect_vertices(calls) if calls.sparse_outputs else calls.vertices
        if not calls.is_valid:
            check_vertex_values(problem, scores, problem.to_dense(vertices))
        if self.exact and calls.bounds is None:
            return vertices
        return VertexBatch(vertices, self._get_suboptimality_bounds(problem, calls))

    def _get_suboptimality_bounds(self, problem: Problem, calls: OracleCallBatch) -> Floats:
        default = 0.0 if self.exact else np.inf
        if calls.bounds is None:
            return np.full(len(problem), default)
        bounds, magnitudes = calls.bounds.T
        # A solver's tolerances are absolute, so a vertex that scores about 0 needs a margin too.
        if (is_invalid := bounds < -SOLVER_TOLERANCE * magnitudes - 1e-6).any():
            problem.raise_if_any(
                is_invalid,
                "upper_bound must be at least the score of the vertex, got one that is lower by "
                f"{-bounds[is_invalid][0]:.3g}. If the solver minimizes, negate its bound",
                OracleError,
            )
        return np.where(np.isnan(bounds), default, np.maximum(bounds, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        # An executor's workers belong to this process.
        return type(self), self._get_arguments()[:-1]

    def __copy__(self) -> "Oracle":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Oracle":
        # scikit-learn's `clone` would copy a pointer to a C function or an executor, which fails.
        if self._low_level:
            return self
        *arguments, executor = self._get_arguments()
        return type(self)(*copy.deepcopy(arguments, memo), executor=executor)  # type: ignore[misc]


def get_function(polytope: object) -> object:
    """Return the user's function of an `Oracle`, or None for any other polytope."""
    return polytope.fn if isinstance(polytope, Oracle) else None


def as_polytope(oracle: Any, theta: Any) -> Polytope:
    """Convert `oracle` to a polytope. A plain function takes all of `theta` as one instance."""
    if Polytope in type(oracle).__mro__:  # faster than the instance check of an abstract class
        return oracle
    if isinstance(oracle, PolytopeSpec):
        return oracle.build_polytope()
    if isinstance(oracle, type) and issubclass(oracle, Polytope):
        raise TypeError(f"oracle must be an instance, {oracle.__name__}(...), not the class")
    is_tuple = isinstance(theta, tuple) and any(np.ndim(part) for part in theta)
    return Oracle(oracle, tuple(map(np.ndim, theta)) if is_tuple else np.ndim(theta))
