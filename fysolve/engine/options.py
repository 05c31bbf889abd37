"""The keywords that control the accuracy of a call and its reuse of vertices."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fysolve.arrays import Floats
from fysolve.engine.vertex_cache import VertexCache, bind_cache
from fysolve.immutable import Immutable
from fysolve.problem.context import DEFAULT_TOL, SolveContext
from fysolve.problem.problem import Problem

type GapCallback = Callable[[Floats], object]


class SolverOptions(Immutable):
    """Validated options, which hold no state of a call, so that a traced program can keep them."""

    tol: float
    max_iter: int | None
    cache: VertexCache | None
    gap_callback: GapCallback | None
    rtol: float

    def __init__(
        self,
        tol: float = DEFAULT_TOL,
        max_iter: int | None = None,
        cache: VertexCache | None = None,
        gap_callback: GapCallback | None = None,
        rtol: float = 0.0,
    ) -> None:
        for name, value in ("tol", tol), ("rtol", rtol):
            if not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a real number, got {value!r}")
        if not (max_iter is None or hasattr(max_iter, "__index__")):
            raise TypeError(f"max_iter must be an integer or None, got {max_iter!r}")
        if not tol >= 0:
            raise ValueError(f"tol must be at least 0, got {tol}")
        if not 0 <= rtol < math.inf:
            raise ValueError(f"rtol must be finite and at least 0, got {rtol}")
        if not (cache is None or isinstance(cache, VertexCache)):
            raise TypeError(f"cache must be a VertexCache or None, got {type(cache).__name__}")
        if max_iter is not None and operator.index(max_iter) < (1 if cache is None else 0):
            raise ValueError(
                f"max_iter must be at least 1 or None, or 0 with a cache, got {max_iter}"
            )
        if not (gap_callback is None or callable(gap_callback)):
            raise TypeError(f"gap_callback must be callable, got {type(gap_callback).__name__}")
        self._set(tol=tol, max_iter=max_iter, cache=cache, gap_callback=gap_callback, rtol=rtol)

    def replace_gap_callback(self, gap_callback: GapCallback) -> "SolverOptions":
        return SolverOptions(self.tol, self.max_iter, self.cache, gap_callback, self.rtol)

    def attach_context(self, problem: Problem) -> Problem:
        """Return the caller's whole batch `problem`, to be solved under these options."""
        store = None if self.cache is None else bind_cache(self.cache, problem)
        gaps = None if self.gap_callback is None else np.zeros(len(problem))
        context = SolveContext(self.tol, self.max_iter, self.rtol, store, gaps)
        return replace(problem, context=context)

    def report_gaps(self, problem: Problem) -> None:
        """Pass the gaps of the solved `problem` to `gap_callback`."""
        gaps = problem.context.gaps
        # Tracing validates shapes on an empty batch.
        if self.gap_callback is not None and gaps is not None and gaps.size:
            self.gap_callback(gaps.reshape(problem.batch_shape)[()])


def make_options(
    tol: float,
    max_iter: int | None,
    cache: VertexCache | None,
    gap_callback: GapCallback | None = None,
    rtol: float = 0.0,
) -> SolverOptions | None:
    """Return the options, or None for the defaults, which then add no time to a small call."""
    if max_iter is None and cache is None and gap_callback is None and tol == DEFAULT_TOL:
        return SolverOptions(rtol=rtol) if rtol != 0 else None
    return SolverOptions(tol, max_iter, cache, gap_callback, rtol)
