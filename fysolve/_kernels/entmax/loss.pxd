# The Tsallis loss of the rows in a tile, in forms that keep the relative accuracy of a small loss.
#
# Notation: ℓ(p) = (p^b − 1) / b is the deformed logarithm, which is log p at b = 0, and Δ = max x −
# x.

from cython cimport floating
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t

from fysolve._kernels.common.vmath cimport select, vabs, vexpm1, vlog_sum
from fysolve._kernels.entmax.shared cimport ARGMAX, SOFTMAX, Group, positive_part
from fysolve._kernels.entmax.tiles cimport (
    ADD, LANES, MAX, PARTIAL_SIZE, Strip, Tile, accumulate_strip, broadcast_rows, compute_row_max,
    fill, get_index, get_tile_size, make_initial_strip, next_strip, reduce_rows,
)


cdef inline double _compute_deformed_log(double log_p, double b) noexcept nogil:
    """Return ℓ(p), given log p."""
    return select(b > 0, vexpm1(b * log_p) / b, log_p)


cdef inline void compute_label_loss(
    const Group* group, const floating* x, floating* p, const floating* row_maxima,
    const int64_t* labels, bint subtract, double* losses, bint* is_inaccurate,
) noexcept nogil:
    """Compute Δ of the label plus the loss of the argmax, −(gamma ℓ(max p) + b ⟨p, Δ⟩) / α.

    With `subtract`, `p` becomes p − y. `is_inaccurate` marks the losses that lost over two digits
    to cancellation, or are 0 only because rounding excluded a score that is within the margin.
    """
    cdef const Tile* tile = &group.tile
    cdef floating[LANES] row_max, p_max, tail_mass, gap, excluded_max, row_p_max, row_tail_mass
    cdef floating[LANES] row_gap, row_excluded_max
    cdef floating[PARTIAL_SIZE] partial_p_max, partial_tail_mass, partial_gap, partial_excluded_max
    cdef double[LANES] magnitudes
    cdef floating value, score, zero = 0, dominance_threshold = 0.75, lowest = -INFINITY
    cdef double b, log_p_max, gamma = group.gamma
    cdef bint is_dominant
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, row_maxima, row_max)
        fill(p_max, 0)
        fill(tail_mass, 0)
        fill(gap, 0)
        fill(excluded_max, lowest)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                value, score = p[i * LANES + lane], x[i * LANES + lane]
                p_max[lane] = max(p_max[lane], value)
                tail_mass[lane] += select(value > dominance_threshold, zero, value)
                gap[lane] += select(value > zero, value * (row_max[lane] - score), zero)
                excluded_max[lane] = max(excluded_max[lane], select(value > zero, lowest, score))
        accumulate_strip(&strip, MAX, p_max, partial_p_max)
        accumulate_strip(&strip, ADD, tail_mass, partial_tail_mass)
        accumulate_strip(&strip, ADD, gap, partial_gap)
        accumulate_strip(&strip, MAX, excluded_max, partial_excluded_max)
    reduce_rows(tile, MAX, partial_p_max, row_p_max)
    reduce_rows(tile, ADD, partial_tail_mass, row_tail_mass)
    reduce_rows(tile, ADD, partial_gap, row_gap)
    reduce_rows(tile, MAX, partial_excluded_max, row_excluded_max)
    for lane in range(LANES):
        # If max p is near 1, the sum of the other entries determines it more accurately.
        b, is_dominant = min(group.b[lane], 1e300), row_p_max[lane] > dominance_threshold
        log_p_max = vlog_sum(
            select(is_dominant, 1.0, 0.0),
            <double>select(is_dominant, -row_tail_mass[lane], row_p_max[lane]),
        )
        magnitudes[lane] = -gamma * _compute_deformed_log(log_p_max, b) / (1 + b)
        losses[lane] = positive_part(magnitudes[lane] - b / (1 + b) * row_gap[lane])
    for lane in range(tile.rows):
        i = get_index(tile, lane, labels[lane])
        losses[lane] += <double>row_maxima[lane] - x[i]
        is_inaccurate[lane] = losses[lane] < 0.01 * magnitudes[lane] or (
            losses[lane] == 0
            and 0 < group.b[lane] * (<double>row_maxima[lane] - row_excluded_max[lane]) < gamma
        )
        if subtract:
            p[i] = zero - row_tail_mass[lane] if p[i] > dominance_threshold else p[i] - 1


cdef inline bint _is_near(double target, double mu, double b) noexcept nogil:
    return vabs(target - mu) * (4 + b) < mu


cdef inline void compute_proportion_loss(
    const Group* group, const floating* x, floating* p, const floating* row_maxima,
    const floating* y, bint subtract, double* losses, bint* is_inaccurate,
) noexcept nogil:
    """Compute the Bregman divergence from p to y, plus the cost of y's mass outside the support.

    A term is computed from y / p where that is near 1. Otherwise it is computed from the score,
    because p may have underflowed, with powers relative to the row's maximum of p and y.
    """
    cdef const Tile* tile = &group.tile
    cdef floating[LANES] row_p_max, row_y_max
    cdef double[LANES] powers, row_x_max, row_scale, row_scale_power, row_peak_log
    cdef double[LANES] b, row_max, scale, scale_power, peak_log, total, inverse, weight, log_ratio
    cdef double[PARTIAL_SIZE] partial_total
    cdef double gamma = group.gamma, inverse_gamma = 1 / gamma
    cdef double mu, target, gap, w, ratio, near_term, far_term
    cdef bint is_near
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    compute_row_max(tile, p, row_p_max)
    compute_row_max(tile, y, row_y_max)
    for lane in range(LANES):
        powers[lane], row_x_max[lane] = min(group.b[lane], 1e300), row_maxima[lane]
        row_scale[lane], row_scale_power[lane], row_peak_log[lane] = 1, 0, 0
    for lane in range(0 if group.kind == ARGMAX else tile.rows):
        row_scale[lane] = max(row_p_max[lane], row_y_max[lane])
        row_scale_power[lane] = exp(powers[lane] * log(row_scale[lane]))
        row_peak_log[lane] = _compute_deformed_log(
            log(row_p_max[lane] / row_scale[lane]), powers[lane]
        )
        row_peak_log[lane] *= row_scale_power[lane]
    while next_strip(tile, &strip):
        broadcast_rows(tile, &strip, powers, b)
        broadcast_rows(tile, &strip, row_x_max, row_max)
        broadcast_rows(tile, &strip, row_scale, scale)
        broadcast_rows(tile, &strip, row_scale_power, scale_power)
        broadcast_rows(tile, &strip, row_peak_log, peak_log)
        for lane in range(LANES):
            total[lane], inverse[lane], weight[lane] = 0, 1 / b[lane], gamma / (1 + b[lane])
        for i in range(strip.start, strip.stop):
            # Three short loops pipeline better than one long one.
            for lane in range(LANES):
                mu, target = p[i * LANES + lane], y[i * LANES + lane]
                is_near = _is_near(target, mu, b[lane])
                ratio = select(is_near, target - mu, target) / select(is_near, mu, scale[lane])
                log_ratio[lane] = vlog_sum(select(is_near, 1.0, 0.0), ratio)
            for lane in range(0 if group.kind == SOFTMAX else LANES):
                log_ratio[lane] = vexpm1(b[lane] * log_ratio[lane]) * inverse[lane]
            for lane in range(LANES):
                mu, target = p[i * LANES + lane], y[i * LANES + lane]
                is_near, gap = _is_near(target, mu, b[lane]), row_max[lane] - x[i * LANES + lane]
                w = positive_part(
                    scale_power[lane] + b[lane] * (peak_log[lane] - gap * inverse_gamma)
                )
                near_term = w * (target * log_ratio[lane] - (target - mu))
                far_term = target * (log_ratio[lane] - 1) * scale_power[lane] + mu * w
                total[lane] += weight[lane] * select(is_near, near_term, far_term) + select(
                    is_near | (target == 0), 0.0, target * (gap - gamma * peak_log[lane])
                )
        accumulate_strip(&strip, ADD, total, partial_total)
    reduce_rows(tile, ADD, partial_total, losses)
    for lane in range(tile.rows):
        is_inaccurate[lane] = losses[lane] != 0 and losses[lane] < 1e-3 * gamma
        losses[lane] = 0 if losses[lane] < 0 else losses[lane]
    for i in range(get_tile_size(tile) if subtract else 0):
        p[i] -= y[i]
