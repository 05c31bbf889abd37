# Removal of a solver's rounding errors from a vertex, where they would leave the domain of an
# entropy or select a forbidden coordinate.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t


cdef inline bint is_in_unit_box(
    const double* vertex, const double* scores, Py_ssize_t n
) noexcept nogil:
    """Return whether all entries are in [0, 1], and 0 where the score is -inf."""
    cdef int64_t violations = 0
    cdef Py_ssize_t j
    cdef double upper
    for j in range(n):
        upper = scores[j] != -INFINITY
        violations |= not ((vertex[j] >= 0) & (vertex[j] <= upper))
    return violations == 0


cdef inline void remove_rounding_errors(
    double* vertex, const double* scores, Py_ssize_t n
) noexcept nogil:
    """Round entries just below 0, just above 1, or near 0 at a score of -inf, in place.

    A vertex with a significant entry below 0 or above 1 keeps all entries on that side. The
    tolerance at 0 is relative for a vertex in small units.
    """
    cdef Py_ssize_t j
    cdef double low = 0, high = 0, tolerance = 1e-9
    for j in range(n):
        low, high = min(low, vertex[j]), max(high, vertex[j])
    cdef double zero_tolerance = tolerance * min(max(high, -low), 1.0)
    cdef bint is_nonnegative = low >= -zero_tolerance, is_at_most_one = high <= 1 + tolerance
    for j in range(n):
        if is_at_most_one and vertex[j] > 1:
            vertex[j] = 1
        elif is_nonnegative and vertex[j] < 0:
            vertex[j] = 0
        elif scores[j] == -INFINITY and fabs(vertex[j]) <= zero_tolerance:
            vertex[j] = 0
