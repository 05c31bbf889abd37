"""What a user's function may return, and its conversion to arrays."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fysolve._kernels.user_oracle.callbacks import OracleCallBatch
from fysolve.arrays import Floats, PointLike, as_array, as_rows
from fysolve.errors import OracleError
from fysolve.problem.oracle_call import as_vertex
from fysolve.problem.problem import SparseRows, Vertices

type Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class OracleResult:
    """A feasible vertex with an upper bound on the maximum, for an oracle that may stop early.

    The bound enters the duality gap, which then still bounds the error of the prediction. The
    solve ends when the oracle's vertices no longer improve the prediction.

    Parameters
    ----------
    vertex : array_like, sparse array, or tuple of them
        What the function would return without a bound.
    upper_bound : float or array_like of shape (B,)
        An upper bound on ⟨scores, v⟩ over all vertices v, for the scores that the function
        received, or ``inf`` if none is known. A vectorized function gives one for each instance.

    Examples
    --------
    >>> import numpy as np
    >>> from fysolve import frank_wolfe
    >>> def maximize(scores):
    ...     return OracleResult(np.eye(3)[scores.argmax()], scores.max() + 0.01)
    >>> solution = frank_wolfe([0.2, 0.0, -2.0], maximize)
    >>> solution.mu, round(float(solution.gap), 6)
    (array([0.6, 0.4, 0. ]), 0.01)
    """

    vertex: PointLike
    upper_bound: float | Floats


# Set outside the class body, where `inspect` would look for its source in the wrong file.
OracleResult.__module__ = "fysolve"


def parse_output(
    output: Any, shapes: list[Shape], is_tuple: bool, is_stacked: bool
) -> tuple[tuple[Floats | SparseRows, ...], Floats | None]:
    """Return the parts of a function's `output`, and its upper bounds, or raise `OracleError`."""
    upper_bounds = None
    if isinstance(output, OracleResult):
        upper_bounds = _parse_upper_bounds(output.upper_bound, shapes[0][:is_stacked])
        output = output.vertex
    if not is_tuple:
        output = (output,)
    elif not isinstance(output, tuple | list) or len(output) != len(shapes):
        raise OracleError(
            f"the oracle must return a tuple of {len(shapes)} arrays, got {reprlib.repr(output)}"
        )
    parts = [
        _parse_sparse(part, shape, is_stacked) if hasattr(part, "tocoo") else as_vertex(part, shape)
        for part, shape in zip(output, shapes)
    ]
    return tuple(parts), upper_bounds


def collect_vertices(calls: OracleCallBatch) -> Vertices:
    """Return the outputs of `calls`, with a part sparse if it is sparse in every output."""
    parts: list[Any] = []
    for p, dense in enumerate(calls.vertices):
        outputs = [(b, entries) for part, b, entries in calls.sparse_outputs or () if part == p]
        if sum(len(entries.offsets) - 1 for _, entries in outputs) < len(dense):
            for b, entries in outputs:
                dense[b] = 0
                as_rows(dense)[b, entries.indices] = entries.values
            parts.append(dense)
        elif len(outputs) == 1:
            parts.append(outputs[0][1])
        else:
            _, indices, values = zip(*[entries for _, entries in outputs])
            offsets = np.cumsum([0, *map(len, indices)])
            parts.append(SparseRows(offsets, np.concatenate(indices), np.concatenate(values)))
    return tuple(parts)


def _parse_upper_bounds(value: Any, shape: Shape) -> Floats:
    bounds = as_array(value, "upper_bound")
    if bounds.dtype.kind not in "fiu" or bounds.shape not in (shape, ()) or np.isnan(bounds).any():
        raise OracleError(
            f"upper_bound must be real, not NaN, and of shape {shape}, got {reprlib.repr(value)}"
        )
    return np.full(math.prod(shape), bounds, np.float64)


def _parse_sparse(value: Any, shape: Shape, is_stacked: bool) -> SparseRows:
    """Return a copy of a SciPy sparse array's entries, sorted and without duplicates."""
    # A sparse matrix has two axes, so it may hold one vector as a row or a column.
    if value.shape != shape and not (len(shape) == 1 and value.shape in ((1, *shape), (*shape, 1))):
        raise OracleError(f"the oracle must return shape {shape}, got shape {value.shape}")
    if value.dtype.kind not in "fiub":
        raise OracleError(f"the oracle must return a vertex of real numbers, got {value.dtype}")
    entries = value.tocoo(copy=False)
    indices, values = np.ravel_multi_index(entries.coords, entries.shape), entries.data
    if (indices[1:] <= indices[:-1]).any():
        indices, inverse = np.unique(indices, return_inverse=True)
        values = np.bincount(inverse, values).astype(value.dtype)
    size = max(math.prod(shape[is_stacked:]), 1)
    offsets = indices.searchsorted(size * np.arange(math.prod(shape[:is_stacked]) + 1))
    return SparseRows(offsets, indices % size, values.astype(np.float64))
