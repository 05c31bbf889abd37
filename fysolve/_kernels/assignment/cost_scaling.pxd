# Cost scaling: an exact assignment for scores of any dynamic range, from their leading bits down.
#
# Each stage moves the next bits of the scores into an integer matrix, solves it without rounding,
# and subtracts its prices. The assignments that can still be optimal then score 0, which frees the
# mantissa for more bits. An entry too negative to be optimal is clamped, and its excess is stored.

from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, frexp, ldexp, trunc
from libc.stdint cimport INT64_MAX, int64_t

cimport fysolve._kernels.assignment.matching as matching
from fysolve._kernels.assignment.matching cimport FREE, Matching
from fysolve._kernels.common.vmath cimport double_from_bits, to_bits


cdef struct Layers:
    # n × m scores, then n for leaving a row unmatched and m for a column. Entry k equals
    # excess[k] + integer[k] * unit + remainder[k]. The caller owns the three arrays.
    double* excess
    double* integer
    double* remainder
    double unit


cdef inline Py_ssize_t get_layer_size(Py_ssize_t n, Py_ssize_t m) noexcept nogil:
    return n * m + n + m


cdef inline double compute_max_abs(const double* x, Py_ssize_t size) noexcept nogil:
    """Return the largest magnitude, or NaN if there is one."""
    cdef int64_t bits = 0
    cdef Py_ssize_t k
    for k in range(size):
        bits = max(bits, <int64_t> to_bits(x[k]) & INT64_MAX)
    return double_from_bits(bits)


cdef inline void refine_unit(
    Layers* layers, Py_ssize_t size, double unit, double limit
) noexcept nogil:
    """Change to a smaller unit. Clamp the integer layer at `-limit` units."""
    cdef double ratio = min(layers.unit / unit, 2 * limit), old_unit = layers.unit
    cdef double integer, remainder, leading
    cdef bint is_clamped
    cdef Py_ssize_t k
    for k in range(size):
        integer, remainder = layers.integer[k], layers.remainder[k]
        is_clamped = (integer * ratio < -limit) & (integer > -INFINITY)
        leading = trunc(remainder / unit)
        layers.excess[k] += (integer * old_unit + limit * unit) + remainder if is_clamped else 0
        layers.integer[k] = -limit if is_clamped else integer * ratio + leading
        layers.remainder[k] = 0 if is_clamped else remainder - leading * unit
    layers.unit = unit


cdef inline int solve_stage(Matching* a, double* integer) except -1 nogil:
    """Solve the integer layer, and shift it so that matched entries are 0 and none is positive."""
    cdef Py_ssize_t i, j, n = a.n, m = a.m
    cdef double* row_unmatched = integer + n * m
    cdef double* column_unmatched = row_unmatched + n
    cdef double row_price
    cdef bint has_free_columns = matching.allows_unmatched_columns(a)
    for i in range(n):
        a.unmatched_score[i] = row_unmatched[i]
        if has_free_columns:
            for j in range(m):
                integer[i * m + j] -= column_unmatched[j]
    if not matching.solve_assignment(a):
        return 0
    for i in range(n):
        j = a.column_of[i]
        row_price = row_unmatched[i] if j == FREE else integer[i * m + j] - a.price[j]
        row_unmatched[i] -= row_price
        matching.count_work(&a.work, m)
        for j in range(m):
            integer[i * m + j] -= a.price[j] + row_price
    if has_free_columns:
        for j in range(m):
            column_unmatched[j] = -a.price[j]
    return 1


cdef inline int solve_in_stages(Matching* a, Layers* layers, double resolution) except -1 nogil:
    """Run stages until every remainder is within `resolution`. Return 0 if infeasible.

    The scores hold no NaN or +inf. At the end `a.scores` points into the layers.
    """
    cdef Py_ssize_t i, j, n = a.n, m = a.m, size = get_layer_size(n, m)
    cdef double score, remainder
    cdef int row_bits, exponent, bits
    frexp(<double> n, &row_bits)
    bits = 49 - row_bits
    for i in range(n * m, size):
        layers.excess[i] = layers.remainder[i] = 0
    for i in range(n):
        for j in range(m):
            score = a.scores[i * a.stride + j]
            layers.integer[i * m + j] = 0 if score > -INFINITY else score
            layers.remainder[i * m + j] = score if score > -INFINITY else 0
            layers.excess[i * m + j] = 0
        matching.count_work(&a.work, 8 * m)
        layers.integer[n * m + i] = 0 if a.partial else -INFINITY
    for j in range(m):
        layers.integer[n * m + n + j] = 0 if matching.allows_unmatched_columns(a) else -INFINITY
    a.scores, a.stride, layers.unit = layers.integer, m, DBL_MAX

    remainder = compute_max_abs(layers.remainder, size)
    while True:
        # 2^bits units must exceed any difference that the remainders make between two assignments.
        frexp(remainder, &exponent)
        refine_unit(
            layers, size, ldexp(1, max(exponent + row_bits + 2 - bits, -1074)), ldexp(1, bits)
        )
        if not solve_stage(a, layers.integer):
            return 0
        remainder = compute_max_abs(layers.remainder, size)
        if remainder <= resolution:
            return 1


cdef inline void merge_layers(const Layers* layers, Py_ssize_t size) noexcept nogil:
    """Sum the layers into `excess`. A finite score stays finite."""
    cdef Py_ssize_t k
    cdef double score
    for k in range(size):
        score = layers.excess[k] + (layers.integer[k] * layers.unit + layers.remainder[k])
        layers.excess[k] = max(score, -DBL_MAX) if layers.integer[k] > -INFINITY else -INFINITY
