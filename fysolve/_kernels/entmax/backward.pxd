# Derivatives of entmax, computed from its output.
#
# With s = p^(1 − b) on the support, the Jacobian maps g to s · (g − m), where m is the mean of g
# weighted by s. The values of g outside the support are ignored.

from cython cimport floating
from libc.math cimport INFINITY, NAN

from fysolve._kernels.common.vmath cimport (
    exp_remainder, select, vexp, vexp_nonpositive, vlog, vsqrt
)
from fysolve._kernels.entmax.shared cimport ARGMAX, CONCAVE, SOFTMAX, SPARSEMAX, SQUARE, Group
from fysolve._kernels.entmax.tiles cimport (
    ADD, LANES, MAX, MIN, PARTIAL_SIZE, Strip, Tile, accumulate_strip, broadcast_rows, fill,
    get_tile_size, make_initial_strip, next_strip, reduce_rows,
)


cdef inline floating _multiply_or_zero(floating a, floating b) noexcept nogil:
    """a · b, or 0 if a is 0, whatever b is."""
    return select(a != <floating>0, a * b, <floating>0)


cdef inline void _vjp_convex(const Group* group, floating* p, floating* g) noexcept nogil:
    cdef const Tile* tile = &group.tile
    cdef floating[LANES] exponents, exponent, weight, total, means, mean
    cdef floating[PARTIAL_SIZE] weights, totals
    cdef floating zero = 0
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    for lane in range(LANES):
        exponents[lane] = <floating>(1 - group.b[lane])
    while next_strip(tile, &strip):
        if group.kind == SPARSEMAX:
            for i in range(strip.start * LANES, strip.stop * LANES):
                p[i] = select(p[i] > zero, <floating>1, p[i])
        elif group.kind == SQUARE:
            for i in range(strip.start * LANES, strip.stop * LANES):
                p[i] = vsqrt(p[i])
        elif group.kind != SOFTMAX:
            broadcast_rows(tile, &strip, exponents, exponent)
            for i in range(strip.start, strip.stop):
                for lane in range(LANES):
                    p[i * LANES + lane] = vlog(p[i * LANES + lane]) * exponent[lane]
            for i in range(strip.start * LANES, strip.stop * LANES):
                p[i] = vexp_nonpositive(p[i])
        fill(weight, 0)
        fill(total, 0)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                weight[lane] += p[i * LANES + lane]
                total[lane] += _multiply_or_zero(p[i * LANES + lane], g[i * LANES + lane])
        accumulate_strip(&strip, ADD, weight, weights)
        accumulate_strip(&strip, ADD, total, totals)
    reduce_rows(tile, ADD, weights, means)
    reduce_rows(tile, ADD, totals, exponents)
    for lane in range(LANES):
        means[lane] = exponents[lane] / means[lane]
    strip = make_initial_strip(tile)
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, means, mean)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                g[i * LANES + lane] = _multiply_or_zero(
                    p[i * LANES + lane], g[i * LANES + lane] - mean[lane]
                )


cdef inline void _find_min_positive(
    const Tile* tile, const floating* p, const floating* g, const floating* excluded_g,
    floating* row_values,
) noexcept nogil:
    """Find each row's minimum positive p, or 1, among the entries with g ≠ `excluded_g`."""
    cdef floating[LANES] minimum, key
    cdef floating[PARTIAL_SIZE] partial
    cdef floating value, one = 1
    cdef bint is_included
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, excluded_g, key)
        fill(minimum, 1)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                value = p[i * LANES + lane]
                is_included = (value > <floating>0) & (g[i * LANES + lane] != key[lane])
                minimum[lane] = min(minimum[lane], select(is_included, value, one))
        accumulate_strip(&strip, MIN, minimum, partial)
    reduce_rows(tile, MIN, partial, row_values)


cdef inline void _find_max_where(
    const Tile* tile, const floating* p, const floating* selected_p, const floating* g,
    floating* row_values,
) noexcept nogil:
    cdef floating[LANES] key, best
    cdef floating[PARTIAL_SIZE] partial
    cdef floating value, lowest = -INFINITY
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, selected_p, key)
        fill(best, lowest)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                value = select(p[i * LANES + lane] == key[lane], g[i * LANES + lane], lowest)
                best[lane] = max(best[lane], value)
        accumulate_strip(&strip, MAX, best, partial)
    reduce_rows(tile, MAX, partial, row_values)


cdef inline floating _compute_log_ratio(
    floating log, floating log_reference, floating exponent
) noexcept nogil:
    """Return log(s / s_reference), clamped to 0: a large exponent amplifies rounding errors."""
    return min((log - log_reference) * exponent, <floating>0)


cdef inline void _vjp_concave(const Group* group, floating* p, floating* g) noexcept nogil:
    """Compute the VJP for b > 1, where the s of the minimum p dominates and m is near its g.

    That g is the origin. Any s may overflow, so only ratios are summed: to the largest s for the
    total weight, and to the largest s whose g differs from the origin for the first moment.
    """
    cdef const Tile* tile = &group.tile
    cdef floating[LANES] exponents, origins, log_minima, log_second_minima, ratios, row_weight
    cdef floating[LANES] row_moment
    cdef floating[LANES] exponent, origin, log_min, log_second_min, ratio, weight, moment
    cdef floating[PARTIAL_SIZE] weights, moments
    cdef floating log, s, h, zero = 0, log_zero = -INFINITY
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    fill(origins, NAN)
    _find_min_positive(tile, p, g, origins, log_minima)
    _find_max_where(tile, p, log_minima, g, origins)
    _find_min_positive(tile, p, g, origins, log_second_minima)
    for lane in range(LANES):
        exponents[lane] = <floating>(1 - group.b[lane])
        log_minima[lane], log_second_minima[lane] = (
            vlog(log_minima[lane]), vlog(log_second_minima[lane])
        )
        ratios[lane] = vexp_nonpositive(
            _compute_log_ratio(log_second_minima[lane], log_minima[lane], exponents[lane])
        )
    for i in range(get_tile_size(tile)):
        p[i] = vlog(p[i])
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, exponents, exponent)
        broadcast_rows(tile, &strip, origins, origin)
        broadcast_rows(tile, &strip, log_minima, log_min)
        broadcast_rows(tile, &strip, log_second_minima, log_second_min)
        broadcast_rows(tile, &strip, ratios, ratio)
        fill(weight, 0)
        fill(moment, 0)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                log = p[i * LANES + lane]
                h = select(log == log_zero, zero, g[i * LANES + lane] - origin[lane])
                s = _compute_log_ratio(
                    log, select(h == zero, log_min[lane], log_second_min[lane]), exponent[lane]
                )
                s = select(log == log_zero, zero, vexp_nonpositive(s))
                weight[lane] += select(h == zero, s, s * ratio[lane])
                moment[lane] += s * h
                g[i * LANES + lane] = h
        accumulate_strip(&strip, ADD, weight, weights)
        accumulate_strip(&strip, ADD, moment, moments)
    reduce_rows(tile, ADD, weights, row_weight)
    reduce_rows(tile, ADD, moments, row_moment)
    for lane in range(LANES):
        row_moment[lane] /= row_weight[lane]
    strip = make_initial_strip(tile)
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, exponents, exponent)
        broadcast_rows(tile, &strip, log_minima, log_min)
        broadcast_rows(tile, &strip, log_second_minima, log_second_min)
        broadcast_rows(tile, &strip, ratios, ratio)
        broadcast_rows(tile, &strip, row_moment, moment)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                # At the origin, s · m would be inf · 0, so move the ratio from m into s.
                log, h = p[i * LANES + lane], g[i * LANES + lane]
                s = vexp(
                    select(h == zero, log - log_min[lane] + log_second_min[lane], log)
                    * exponent[lane]
                )
                h = select(h == zero, -moment[lane], h - moment[lane] * ratio[lane])
                g[i * LANES + lane] = select(log == log_zero, zero, _multiply_or_zero(h, s))


cdef inline void vjp(const Group* group, floating* p, floating* g) noexcept nogil:
    """Replace `g` by the gradient of ⟨g, p⟩ with respect to the scores. Overwrites `p`."""
    cdef Py_ssize_t i
    if group.kind == ARGMAX:
        for i in range(get_tile_size(&group.tile)):
            g[i] = p[i] - p[i]  # NaN in an invalid row
    elif group.kind == CONCAVE:
        _vjp_concave(group, p, g)
    else:
        _vjp_convex(group, p, g)


cdef inline void alpha_vjp(
    const Group* group, const floating* p, const floating* g, floating* logs, floating* row_values
) noexcept nogil:
    """Compute d⟨g, p⟩/dα = −Σ s (g − m) k, where k = ∂/∂b (p^b − 1) / b at fixed p.

    With y = b log p, k = (1 + (y − 1) exp(y)) / b². The constant 1 does not affect the sum. It is
    included only for small b, where it cancels the other term.
    """
    cdef const Tile* tile = &group.tile
    cdef floating[LANES] powers, shifts, row_weight, row_total, row_sk_sum
    cdef floating[LANES] b, shift, inverse, weight, total, sk_sum, product
    cdef floating[PARTIAL_SIZE] weights, totals, sk_sums, products
    cdef floating value, cotangent, log, y, s, sk, zero = 0, one = 1
    cdef bint is_small
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    fill(shifts, 1)
    if group.kind == CONCAVE or group.kind == ARGMAX:
        fill(powers, NAN)
        _find_min_positive(tile, p, g, powers, shifts)  # scales s, which would overflow
    for lane in range(LANES):
        powers[lane], shifts[lane] = <floating>min(group.b[lane], 1e18), vlog(shifts[lane])
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, powers, b)
        broadcast_rows(tile, &strip, shifts, shift)
        for lane in range(LANES):
            inverse[lane] = one / (b[lane] * b[lane])
            weight[lane] = total[lane] = sk_sum[lane] = product[lane] = 0
        for i in range(strip.start * LANES, strip.stop * LANES):
            logs[i] = vlog(p[i])
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                value, log = p[i * LANES + lane], logs[i * LANES + lane]
                y, is_small = b[lane] * log, b[lane] < <floating>0.25
                s = vexp_nonpositive(_compute_log_ratio(log, shift[lane], one - b[lane]))
                sk = select(
                    is_small & (y > <floating>-0.34),
                    s * log * log * (one + (y - one) * exp_remainder(y)),
                    (select(is_small, s, zero) + value * (y - one)) * inverse[lane],
                )
                s, sk = select(value != zero, s, zero), select(value != zero, sk, zero)
                cotangent = select(value != zero, g[i * LANES + lane], zero)
                weight[lane] += s
                total[lane] += s * cotangent
                sk_sum[lane] += sk
                product[lane] += sk * cotangent
        accumulate_strip(&strip, ADD, weight, weights)
        accumulate_strip(&strip, ADD, total, totals)
        accumulate_strip(&strip, ADD, sk_sum, sk_sums)
        accumulate_strip(&strip, ADD, product, products)
    reduce_rows(tile, ADD, weights, row_weight)
    reduce_rows(tile, ADD, totals, row_total)
    reduce_rows(tile, ADD, sk_sums, row_sk_sum)
    reduce_rows(tile, ADD, products, row_values)
    for lane in range(LANES):
        value = row_total[lane] / row_weight[lane] * row_sk_sum[lane] - row_values[lane]
        row_values[lane] = value - value if group.kind == ARGMAX else value
