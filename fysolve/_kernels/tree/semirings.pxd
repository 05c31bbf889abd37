# The semirings in which a sum of products gives a best structure or a partition function.

from libc.math cimport INFINITY, NAN, exp, expm1, fabs, log, log1p

from fysolve._kernels.common.costs cimport TripleDouble, add, assign, minimum, negate, subtract


cdef extern from *:
    const double MAX_WEIGHT "1e150"


cdef struct Real:
    double value


cdef struct Dual:
    double value
    double tangent  # the directional derivative of `value` with respect to the scores


cdef struct Log:
    # exp(log_count − cost / temperature), which represents the weight of any finite score. The two
    # terms are stored separately so that a large cost cannot absorb the number of ties.
    TripleDouble cost
    double log_count
    double temperature  # constant within a problem, but 0 in the semiring's zero and one
    double log_tangent


ctypedef fused weight:
    Real
    Dual
    Log


# `double` and `TripleDouble` are costs in the min-plus semiring.
ctypedef fused element:
    double
    TripleDouble
    Real
    Dual
    Log


cdef inline void set_zero(element* x) noexcept nogil:
    if element is Real:
        x.value = 0
    elif element is Dual:
        x[0] = Dual(0, 0)
    elif element is Log:
        assign(&x.cost, INFINITY)
        x.log_count = x.temperature = x.log_tangent = 0
    else:
        assign(x, INFINITY)


cdef inline void set_one(element* x) noexcept nogil:
    if element is Real:
        x.value = 1
    elif element is Dual:
        x[0] = Dual(1, 0)
    elif element is Log:
        assign(&x.cost, 0)
        x.log_count = x.temperature = x.log_tangent = 0
    else:
        assign(x, 0)


cdef inline bint is_zero(weight x) noexcept nogil:
    if weight is Log:
        return x.cost.high == INFINITY
    else:
        return x.value == 0


cdef inline bint is_moderate(weight x) noexcept nogil:
    """Return whether the product of x and any term that underflowed is negligible."""
    if weight is Real:
        return x.value < MAX_WEIGHT
    elif weight is Dual:
        return (x.value < MAX_WEIGHT) & (fabs(x.tangent) < 1e200)
    else:
        return True


cdef inline double compute_log_ratio(Log a, Log b) noexcept nogil:
    cdef double cost_difference = subtract(b.cost, a.cost).high
    if cost_difference != 0:
        cost_difference /= max(a.temperature, b.temperature)
    return cost_difference + (a.log_count - b.log_count)


cdef inline Log _add_log_weights(Log a, Log b) noexcept nogil:
    if is_zero(a) or is_zero(b):
        return b if is_zero(a) else a
    cdef double ratio, gap = compute_log_ratio(b, a)
    if gap > 0:
        a, b, gap = b, a, -gap
    if gap > -40:
        ratio = exp(gap)
        a.log_count += log(1 + ratio)
        a.log_tangent = (a.log_tangent + ratio * b.log_tangent) / (1 + ratio)
    return a


cdef inline element plus(element a, element b) noexcept nogil:
    if element is Real:
        return Real(a.value + b.value)
    elif element is Dual:
        return Dual(a.value + b.value, a.tangent + b.tangent)
    elif element is Log:
        return _add_log_weights(a, b)
    else:
        return minimum(a, b)


cdef inline element times(element a, element b) noexcept nogil:
    if element is Real:
        return Real(a.value * b.value)
    elif element is Dual:
        return Dual(a.value * b.value, a.tangent * b.value + a.value * b.tangent)
    elif element is Log:
        a.cost, a.temperature = add(a.cost, b.cost), max(a.temperature, b.temperature)
        a.log_count += b.log_count
        a.log_tangent += b.log_tangent
        return a
    else:
        return add(a, b)


cdef inline void accumulate(element* total, element a, element b) noexcept nogil:
    """total += a · b."""
    cdef double excess, error_bound, threshold
    if element is Log:
        # Most terms are negligible, which the high parts of the costs suffice to detect.
        excess = (a.cost.high + b.cost.high) - total.cost.high
        error_bound = 1e-15 * (fabs(a.cost.high) + fabs(b.cost.high) + fabs(total.cost.high))
        threshold = max(total.temperature, a.temperature, b.temperature) * (
            40 + a.log_count + b.log_count - total.log_count
        )
        if excess - error_bound > threshold or is_zero(a) or is_zero(b):
            return
    total[0] = plus(total[0], times(a, b))


cdef inline weight invert(weight x) noexcept nogil:
    if weight is Real:
        return Real(1 / x.value)
    elif weight is Dual:
        return Dual(1 / x.value, -x.tangent / x.value / x.value)
    else:
        x.cost = negate(x.cost)
        x.log_count, x.log_tangent = -x.log_count, -x.log_tangent
        return x


cdef inline weight minus(weight a, weight b) noexcept nogil:
    """Return a − b for a positive a, or zero if rounding has made b greater than a."""
    cdef double gap
    if weight is Real:
        return Real(0 if a.value < b.value else a.value - b.value)
    elif weight is Dual:
        return Dual(0, 0) if a.value < b.value else Dual(a.value - b.value, a.tangent - b.tangent)
    else:
        gap = compute_log_ratio(b, a)
        if gap < 0:
            a.log_count += log(-expm1(gap))
            a.log_tangent = (exp(gap) * b.log_tangent - a.log_tangent) / expm1(gap)
        else:
            set_zero(&a)
        return a


cdef inline double to_probability(weight probability, bint is_derivative) noexcept nogil:
    """Convert a probability, or its derivative, to a double."""
    cdef Log one
    if weight is Real:
        return min(probability.value, 1)
    elif weight is Dual:
        return probability.tangent
    else:
        set_one(&one)
        return exp(min(compute_log_ratio(probability, one), 0)) * (
            probability.log_tangent if is_derivative else 1
        )


cdef inline double compute_log_loss(
    weight target_weight, weight other_weight, double gamma
) noexcept nogil:
    """Return −gamma log(target_weight / total), accurate near 0, or NaN if it may be inexact."""
    cdef double gap
    if weight is Log:
        gap = -INFINITY if is_zero(other_weight) else compute_log_ratio(other_weight, target_weight)
        if gap < 40:
            return gamma * log1p(exp(gap))
        # Here `gap` may have overflowed where the loss does not.
        return (
            subtract(target_weight.cost, other_weight.cost).high
            * (gamma / target_weight.temperature)
            + gamma * (other_weight.log_count - target_weight.log_count)
        )
    else:
        return (
            gamma * log1p(other_weight.value / target_weight.value)
            if is_moderate(invert(target_weight))
            else NAN
        )
