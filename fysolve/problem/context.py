"""The settings of one call, which every subset and copy of its problem keeps."""

from typing import NamedTuple

from fysolve.arrays import Floats
from fysolve.problem.vertex_store import VertexStore

DEFAULT_TOL = 1e-9


class SolveContext(NamedTuple):
    """The stopping rule of Frank-Wolfe, its cached vertices, and the output array of its gaps."""

    tol: float = DEFAULT_TOL
    max_iter: int | None = None
    rtol: float = 0.0  # applies to a problem that has a target
    store: VertexStore | None = None
    gaps: Floats | None = None  # one entry for each instance of the caller's batch


DEFAULT_CONTEXT = SolveContext()
