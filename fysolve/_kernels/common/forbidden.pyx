"""Counts of forbidden coordinates, which are those with a score of -inf."""

cimport numpy as cnp
from cython cimport floating
from libc.math cimport INFINITY

from fysolve._kernels.common.float_rows cimport Rows, get_rows

cnp.import_array()


cdef Py_ssize_t count_forbidden(const floating* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i, result = 0
    for i in range(n):
        result += x[i] == <floating> -INFINITY
    return result


cdef bint has_forbidden(const floating* x, Py_ssize_t n) noexcept nogil:
    """Return whether any entry is -inf.

    This is faster than `count_forbidden`: it needs no 64-bit sum, and it tests two entries per
    iteration to halve the dependency chain of `|=`.
    """
    cdef Py_ssize_t i, half = n // 2
    cdef int result = 0
    for i in range(n - half):
        result |= min(x[i], x[half + i]) == <floating> -INFINITY
    return result


cdef Py_ssize_t find_first_row(
    const floating* x, Py_ssize_t size, Py_ssize_t d, Py_ssize_t max_forbidden
) noexcept nogil:
    cdef Py_ssize_t b
    if has_forbidden(x, size * d) and count_forbidden(x, size * d) > max_forbidden:
        for b in range(size):
            if count_forbidden(x + b * d, d) > max_forbidden:
                return b
    return -1


def find_row_exceeding(cnp.ndarray scores, Py_ssize_t max_forbidden):
    """Return the index of the first row with over `max_forbidden` entries of -inf, or None."""
    cdef Py_ssize_t row, size = scores.shape[0], d = scores.shape[1]
    cdef Rows rows = get_rows(scores, size, d)
    with nogil:
        if rows.is_single:
            row = find_first_row(<const float*> rows.data, size, d, max_forbidden)
        else:
            row = find_first_row(<const double*> rows.data, size, d, max_forbidden)
    return None if row < 0 else row
