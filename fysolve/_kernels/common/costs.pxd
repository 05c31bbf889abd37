# Costs in double or triple-double precision.
#
# An algorithm is written once for the fused type `cost`. It runs in double precision, and again in
# `TripleDouble` if it encountered scores large enough to absorb the others in a sum.

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, fabs


cdef struct TripleDouble:
    # Sums of terms like finfo.min use two components, so scores of ordinary magnitude need a third.
    double high
    double middle  # the rounding error of `high`
    double low


ctypedef fused cost:
    double
    TripleDouble


cdef inline bint is_large(double x) noexcept nogil:
    """Return whether sums of this magnitude may have a rounding error of 1e-12 or more."""
    return fabs(x) > 1e4


cdef inline double compute_overflow_scale(Py_ssize_t terms) noexcept nogil:
    """Return a power of two that scales scores so that a sum of `terms` differences is finite."""
    cdef double scale = 0.25
    while terms:
        scale, terms = scale / 2, terms // 2
    return scale


cdef inline double scale_gamma(double gamma, double scale) noexcept nogil:
    """Return `gamma` in the units of scaled costs, clamped so that its reciprocal is finite."""
    return max(gamma * scale, DBL_MIN)


cdef inline void two_sum(double* large, double* small) noexcept nogil:
    """Replace two finite numbers by their rounded sum and its error, exactly (Knuth's two-sum)."""
    cdef double total = large[0] + small[0]
    cdef double from_small = total - large[0]
    small[0] = (large[0] - (total - from_small)) + (small[0] - from_small)
    large[0] = total


cdef inline void assign(cost* x, double value) noexcept nogil:
    if cost is double:
        x[0] = value
    else:
        x.high, x.middle, x.low = value, 0, 0


cdef inline double to_double(cost x) noexcept nogil:
    if cost is double:
        return x
    else:
        return x.high


cdef inline cost add(cost a, cost b) noexcept nogil:
    if cost is double:
        return a + b
    else:
        if not fabs(a.high + b.high) < INFINITY:
            assign(&a, a.high + b.high)
            return a
        two_sum(&a.high, &b.high)
        two_sum(&a.middle, &b.middle)
        two_sum(&a.middle, &b.high)
        a.low += b.low + (b.middle + b.high)
        two_sum(&a.high, &a.middle)
        two_sum(&a.middle, &a.low)
        two_sum(&a.high, &a.middle)  # in case the high parts cancelled
        return a


cdef inline TripleDouble negate(TripleDouble x) noexcept nogil:
    return TripleDouble(-x.high, -x.middle, -x.low)


cdef inline cost subtract(cost a, cost b) noexcept nogil:
    if cost is double:
        return a - b
    else:
        return add(a, negate(b))


cdef inline bint less(cost a, cost b) noexcept nogil:
    if cost is double:
        return a < b
    else:
        if fabs(a.high - b.high) < 1e-15 * fabs(a.high):
            return subtract(a, b).high < 0
        return a.high < b.high


cdef inline cost minimum(cost a, cost b) noexcept nogil:
    return a if less(a, b) else b


cdef inline void assign_difference(cost* x, double a, double b, double scale) noexcept nogil:
    cdef cost second
    assign(x, scale * a)
    assign(&second, scale * b)
    x[0] = subtract(x[0], second)
