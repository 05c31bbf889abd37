"""The one function that calls an oracle."""

import numpy as np

from fysolve.arrays import Floats, Parts, as_array
from fysolve.errors import OracleError
from fysolve.problem.problem import Labels, Problem, VertexBatch, Vertices


def call_oracle(problem: Problem, scores: Floats | None = None) -> VertexBatch:
    """Return validated optimal vertices for `scores`, by default those of `problem`."""
    oracle = problem.oracle
    if (store := problem.context.store) is not None:
        store.record_counts(call_count=len(problem))
    if scores is None:
        result = oracle.maximize_own_scores(problem)
    else:
        result = oracle.maximize(problem, scores)
    # `tuple.__new__` takes a third of the time of a named tuple's constructor.
    batch = result if type(result) is VertexBatch else tuple.__new__(VertexBatch, (result, None))
    if oracle.validates_vertices:
        return batch
    vertices = _convert_vertices(problem, batch.vertices)
    check_vertex_values(problem, scores, problem.to_dense(vertices))
    return batch._replace(vertices=vertices)


def find_dense_vertices(problem: Problem, scores: Floats | None = None) -> Parts:
    """Return the vertices of `call_oracle` as dense arrays."""
    return problem.to_dense(call_oracle(problem, scores).vertices)


def get_passed_checks(problem: Problem) -> set[str]:
    """Return the names of the tests that the oracle has passed, with this cache or polytope.

    They cost oracle calls, so a conclusive one is not repeated.
    """
    if (store := problem.context.store) is not None:
        return store.passed_checks
    return vars(problem.oracle).setdefault("_passed_checks", set())


def as_vertex(value: object, shape: tuple[int, ...]) -> Floats:
    """Return what an oracle returned as an array of `shape`, or raise `OracleError`."""
    try:
        vertex = as_array(value, "the vertex")
    except ValueError as error:
        raise OracleError(f"the oracle returned no array of shape {shape}: {error}") from None
    if vertex.dtype.kind not in "fiub":
        actual = "None" if value is None else f"an array of {vertex.dtype}"
        raise OracleError(f"the oracle must return a vertex of real numbers, got {actual}")
    if vertex.shape != shape:
        raise OracleError(f"the oracle must return shape {shape}, got shape {vertex.shape}")
    return vertex


def check_vertex_values(problem: Problem, scores: Floats | None, vertices: Parts) -> None:
    """Raise for a vertex that is not finite, or is nonzero where a score is -inf."""
    for part, part_scores in zip(vertices, problem.get_parts(scores)):
        problem.raise_if_any(
            ~np.isfinite(part),
            "the oracle returned NaN or infinity, expected a finite vertex",
            OracleError,
        )
        problem.raise_if_any(
            (part_scores == -np.inf) & (part != 0),
            "the oracle's vertex uses a coordinate that -inf forbids, so no structure is "
            "feasible, or that coordinate cannot be forbidden",
        )


def _convert_vertices(problem: Problem, vertices: Vertices) -> Vertices:
    """Return each part in the dtype and memory layout that the kernels read."""
    shapes = problem.shapes
    if not isinstance(vertices, tuple) or len(vertices) != len(shapes):
        actual = (
            f"{len(vertices)} parts" if isinstance(vertices, tuple) else type(vertices).__name__
        )
        raise OracleError(f"maximize must return a tuple of {len(shapes)} parts, got {actual}")
    return tuple(
        Labels(np.ascontiguousarray(part.labels, np.int64), part.stride)
        if isinstance(part, Labels)
        else np.ascontiguousarray(as_vertex(part, (len(problem), *shape)), np.float64)
        for part, shape in zip(vertices, shapes)
    )
