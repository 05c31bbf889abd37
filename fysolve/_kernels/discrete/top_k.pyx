"""Top-k selection, where k lies in a range."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdlib cimport free

from fysolve._kernels.common.float_rows cimport Rows, get_output_row, get_rows, read_row, write_row
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.common.selection cimport count_above, select_kth_largest

cnp.import_array()


cdef void mark_top_k(
    const double* x, Py_ssize_t d, Py_ssize_t k, double threshold, double* selected
) noexcept nogil:
    """Select the entries above `threshold`, and the first of those equal to it, k in total."""
    cdef Py_ssize_t i, excess_count = -k
    for i in range(d):
        selected[i] = 1.0 if x[i] >= threshold else 0.0
        excess_count += x[i] >= threshold
    while excess_count:
        d -= 1
        selected[d] = x[d] > threshold
        excess_count -= x[d] == threshold


def select_top_sets(
    cnp.ndarray scores,
    Py_ssize_t lower,
    Py_ssize_t upper,
    cnp.ndarray sets,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    cdef Py_ssize_t b, k, positive_count, d = scores.shape[1]
    cdef Rows rows = get_rows(scores, stop, d), out = get_rows(sets, stop, d)
    cdef const double* x
    cdef double* selected
    cdef double threshold
    cdef double* workspace = <double*> allocate(2 * d * sizeof(double))
    with nogil:
        for b in range(start, stop):
            x, selected = read_row(rows, b, workspace + d), get_output_row(out, b, workspace)
            positive_count = count_above(x, d, 0) if lower < upper else -1
            k = min(max(positive_count, lower), upper)
            threshold = (
                0 if k == positive_count
                else select_kth_largest(x, d, k, selected) if k else INFINITY
            )
            mark_top_k(x, d, k, threshold, selected)
            write_row(out, b, selected)
    free(workspace)
