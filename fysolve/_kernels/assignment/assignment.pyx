"""The Hungarian method on a batch of matrices, in the layout that matrices.pxd describes."""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t

cimport fysolve._kernels.assignment.matching as matching
cimport fysolve._kernels.assignment.cost_scaling as cost_scaling
from fysolve._kernels.assignment.matching cimport FREE, Matching
from fysolve._kernels.assignment.matrices cimport (
    Batch, init_batch, free_batch, load_instance, solve_by_cost_scaling
)

cnp.import_array()

cpdef enum:
    UNSOLVED = -2  # the label of every row where the scores are infeasible, NaN or +inf


cdef bint is_well_scaled(const Matching* a) noexcept nogil:
    """Return whether the rounding error of the prices is negligible beside the matched scores."""
    cdef double max_magnitude = 0, min_magnitude = INFINITY, total = 0, magnitude
    cdef Py_ssize_t i, j
    for j in range(a.m):
        max_magnitude = max(max_magnitude, fabs(a.price[j]))
    for i in range(a.n):
        j = a.column_of[i]
        magnitude = 0 if j == FREE else fabs(a.scores[i * a.stride + j])
        total += magnitude
        # A score of 0 defines no scale, so it counts as 1.
        max_magnitude, min_magnitude = (
            max(max_magnitude, magnitude), min(min_magnitude, magnitude if magnitude else 1)
        )
    return max_magnitude <= min(8 * total, 16_777_216 * min_magnitude, 1e290)


cdef int match_instances(
    Batch* batch, int64_t* labels, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    """Return whether every instance was solved."""
    cdef Matching* a = &batch.matching
    cdef const int64_t* partners
    cdef Py_ssize_t b, i, rows
    cdef bint is_solved, all_solved = True
    for b in range(start, stop):
        load_instance(batch, b)
        is_solved = matching.solve_assignment(a) and is_well_scaled(a)
        if not is_solved:
            is_solved = matching.has_valid_scores(a) and solve_by_cost_scaling(batch, 0)
        partners, rows = (a.row_of, a.m) if batch.is_transposed else (a.column_of, a.n)
        for i in range(batch.n):
            labels[b * batch.n + i] = (
                UNSOLVED if not is_solved else partners[i] if i < rows else FREE
            )
        all_solved &= is_solved
    return all_solved


def solve_batch(
    cnp.ndarray scores,
    cnp.ndarray lengths,
    bint partial,
    cnp.ndarray labels,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write each row's column, or -1, to `labels`, for instances `start` to `stop`."""
    cdef Batch batch
    cdef int64_t* out = <int64_t*> cnp.PyArray_DATA(labels)
    init_batch(&batch, scores, lengths, partial)
    try:
        with nogil:
            match_instances(&batch, out, start, stop)
    finally:
        free_batch(&batch)


def solve_matrix(scores):
    """Return the labels of one float64 matrix, or None for other input or if it is unsolved."""
    if not (
        cnp.PyArray_CheckExact(scores)
        and cnp.PyArray_NDIM(scores) == 2
        and cnp.PyArray_TYPE(scores) == cnp.NPY_FLOAT64
        and cnp.PyArray_ISCARRAY_RO(scores)
        and cnp.PyArray_DIM(scores, 1)
    ):
        return None
    cdef Batch batch
    cdef bint is_solved
    cdef cnp.ndarray labels = cnp.PyArray_EMPTY(1, cnp.PyArray_DIMS(scores), cnp.NPY_INT64, 0)
    cdef int64_t* out = <int64_t*> cnp.PyArray_DATA(labels)
    init_batch(&batch, scores, None, False)
    try:
        # Releasing the GIL would add 10% to the time for a small matrix.
        if batch.n * batch.m < 1000:
            is_solved = match_instances(&batch, out, 0, 1)
        else:
            with nogil:
                is_solved = match_instances(&batch, out, 0, 1)
    finally:
        free_batch(&batch)
    return labels if is_solved else None


def subtract_prices(
    cnp.ndarray scores,
    cnp.ndarray lengths,
    double resolution,
    double[:, :, ::1] out,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write the reduced scores of square instances: 0 on an optimal assignment, and at most 0.

    That holds to within `resolution`, and each result is accurate to its own rounding. The padding,
    and an infeasible instance, are not written.
    """
    cdef Batch batch
    cdef Py_ssize_t b, i, j, n
    init_batch(&batch, scores, lengths, False)
    try:
        with nogil:
            for b in range(start, stop):
                load_instance(&batch, b)
                if solve_by_cost_scaling(&batch, resolution):
                    n = batch.matching.n
                    cost_scaling.merge_layers(&batch.layers, n * n)
                    for i in range(n):
                        for j in range(n):
                            out[b, i, j] = batch.layers.excess[i * n + j]
    finally:
        free_batch(&batch)
