# Entmax for α > 2, where dp/dτ is unbounded at the threshold, so that a float τ is too inaccurate.
#
# Bisection over the scores finds the anchor, the smallest score in the support. Newton's method
# then finds its probability q, in which Σ (q^b + b(x − anchor) / gamma)^(1/b) is convex. Powers are
# expensive, so both use a sorted list of candidate scores, if that list is short.

from cython cimport floating
from libc.math cimport INFINITY

from fysolve._kernels.common.vmath cimport (
    select, vabs, vexp_nonpositive, vlog, vlog_normal, vlog_positive, vsqrt
)
from fysolve._kernels.entmax.shared cimport Group, get_epsilon, has_active_row, positive_part, relu
from fysolve._kernels.entmax.sorted_tiles cimport gather_above, sort_lanes, truncate_tile
from fysolve._kernels.entmax.tiles cimport (
    ADD, LANES, MAX, MIN, PARTIAL_SIZE, Strip, Tile, accumulate_strip, broadcast_rows, fill,
    make_initial_strip, make_tile, next_active_strip, reduce_rows,
)

cdef enum:
    ESTIMATE_STEPS = 6
    NEIGHBOUR_STEPS = 3
    EXTRAPOLATION_STEPS = 6

# Offsets into the state, which has LANES values per field.
cdef enum:
    ANCHOR = 0
    ANCHOR_PROBABILITY = LANES  # q
    SCALE = 2 * LANES  # b / gamma
    INVERSE = 3 * LANES  # 1 / b
    CUTOFF = 4 * LANES  # no score below this is in the support
    CONCAVE_STATE_SIZE = 5 * LANES


cdef inline void init_concave(
    const Group* group, const floating* row_max, floating* state
) noexcept nogil:
    """Initialize the state with probability 1 on the maximum score."""
    cdef int lane
    for lane in range(LANES):
        state[ANCHOR + lane], state[ANCHOR_PROBABILITY + lane] = row_max[lane], 1
        state[SCALE + lane] = <floating>(group.b[lane] / group.gamma)
        state[INVERSE + lane] = <floating>(1 / group.b[lane])
        state[CUTOFF + lane] = row_max[lane] - <floating>1.001 / state[SCALE + lane]


cdef inline floating _compute_power(floating x, floating exponent) noexcept nogil:
    return vexp_nonpositive(vlog(x) * exponent)


cdef inline void _compute_log_probabilities(
    const Strip* strip, const floating* x, const floating* reference, const floating* scale,
    const floating* q_power, const floating* inverse, floating* logs,
) noexcept nogil:
    """Compute log p above `reference`, and -inf elsewhere. A separate exp loop pipelines better."""
    cdef floating gap, log
    cdef Py_ssize_t i, lane
    for i in range(strip.start, strip.stop):
        for lane in range(LANES):
            gap = (x[i * LANES + lane] - reference[lane]) * scale[lane]
            log = vlog_positive(q_power[lane] + gap) * inverse[lane]
            logs[i * LANES + lane] = select(gap > <floating>0, log, <floating>-INFINITY)


cdef inline void _evaluate_pivots(
    const Tile* tile, const floating* x, floating* p, const floating* state, const floating* pivots,
    const bint* is_active, floating* results,
) noexcept nogil:
    """Write four vectors to `results`: Σp at τ = pivot, and the nearest scores ≥, > and < it."""
    cdef floating[LANES] pivot, scale, q_power, inverse, mass, at_or_above, above, below
    cdef floating[PARTIAL_SIZE] partial_mass, partial_at_or_above, partial_above, partial_below
    cdef floating score, inf = INFINITY
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    while next_active_strip(tile, &strip, is_active):
        broadcast_rows(tile, &strip, pivots, pivot)
        broadcast_rows(tile, &strip, state + SCALE, scale)
        broadcast_rows(tile, &strip, state + INVERSE, inverse)
        fill(mass, 0)
        fill(at_or_above, inf)
        fill(above, inf)
        fill(below, -inf)
        fill(q_power, 0)
        _compute_log_probabilities(&strip, x, pivot, scale, q_power, inverse, p)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                score = x[i * LANES + lane]
                mass[lane] += vexp_nonpositive(p[i * LANES + lane])
                at_or_above[lane] = min(at_or_above[lane], select(score >= pivot[lane], score, inf))
                above[lane] = min(above[lane], select(score > pivot[lane], score, inf))
                below[lane] = max(below[lane], select(score < pivot[lane], score, -inf))
        accumulate_strip(&strip, ADD, mass, partial_mass)
        accumulate_strip(&strip, MIN, at_or_above, partial_at_or_above)
        accumulate_strip(&strip, MIN, above, partial_above)
        accumulate_strip(&strip, MAX, below, partial_below)
    reduce_rows(tile, ADD, partial_mass, results)
    reduce_rows(tile, MIN, partial_at_or_above, results + LANES)
    reduce_rows(tile, MIN, partial_above, results + 2 * LANES)
    reduce_rows(tile, MAX, partial_below, results + 3 * LANES)


cdef inline floating _compute_midpoint(
    floating lower, floating upper, bint is_geometric
) noexcept nogil:
    cdef floating zero = 0, magnitude = vsqrt(vabs(lower)) * vsqrt(vabs(upper))
    magnitude = select(lower > zero, magnitude, select(upper < zero, -magnitude, zero))
    return select(is_geometric, magnitude, upper - (upper - lower) * <floating>0.5)


cdef inline floating _estimate_max_gap_sum(
    const floating* state, int lane, floating log_k
) noexcept nogil:
    """Estimate Σw for k gaps w with a total mass of 1. The mass is just under k (Σw / k)^(1/b)."""
    cdef floating inverse = state[INVERSE + lane]
    cdef floating correction = <floating>1.3 - <floating>0.3 * inverse
    return vexp_nonpositive(log_k * (<floating>1 - <floating>1 / inverse)) * correction


cdef inline void _estimate_sorted(
    const Tile* tile, const floating* x, const floating* state, floating* pivots
) noexcept nogil:
    """Select the last score whose gaps to the larger scores have an estimated mass below 1."""
    cdef floating[LANES] gap_sum, pivot
    cdef floating log_k, score
    cdef bint in_support
    cdef int k, lane, any_in_support
    for lane in range(LANES):
        pivot[lane], gap_sum[lane] = x[lane], 0
    for k in range(1, tile.length):
        log_k, any_in_support = vlog_normal(<floating>k), 0
        for lane in range(LANES):
            score = x[k * LANES + lane]
            gap_sum[lane] += (x[(k - 1) * LANES + lane] - score) * state[SCALE + lane] * <floating>k
            in_support = gap_sum[lane] < _estimate_max_gap_sum(state, lane, log_k)
            pivot[lane] = select(in_support, score, pivot[lane])
            any_in_support |= in_support & (lane < tile.rows)
        if not any_in_support:
            break
    for lane in range(LANES):
        pivots[lane] = pivot[lane]


cdef inline void _estimate_long(
    const Tile* tile, const floating* x, const floating* state, const bint* row_mask,
    floating* pivots,
) noexcept nogil:
    """Take Newton steps from CUTOFF towards an estimated mass of 1. They need few powers."""
    cdef floating[LANES] pivot, count, total
    cdef floating[PARTIAL_SIZE] counts, totals
    cdef floating gap, zero = 0, one = 1
    cdef Py_ssize_t i, lane
    cdef Strip strip
    for lane in range(LANES):
        pivots[lane] = state[CUTOFF + lane]
    for _ in range(ESTIMATE_STEPS):
        strip = make_initial_strip(tile)
        while next_active_strip(tile, &strip, row_mask):
            broadcast_rows(tile, &strip, pivots, pivot)
            fill(count, 0)
            fill(total, 0)
            for i in range(strip.start, strip.stop):
                for lane in range(LANES):
                    gap = x[i * LANES + lane] - pivot[lane]
                    count[lane] += select(gap >= zero, one, zero)
                    total[lane] += relu(gap)
            accumulate_strip(&strip, ADD, count, counts)
            accumulate_strip(&strip, ADD, total, totals)
        reduce_rows(tile, ADD, counts, count)
        reduce_rows(tile, ADD, totals, total)
        for lane in range(LANES):
            gap = _estimate_max_gap_sum(state, lane, vlog_normal(count[lane])) / state[SCALE + lane]
            gap = (total[lane] - gap) / count[lane] * state[INVERSE + lane]
            pivots[lane] += select(count[lane] > zero, gap, zero)


cdef inline floating _compute_probability(
    const floating* state, int lane, floating gap
) noexcept nogil:
    """Return the probability of a score that exceeds the threshold by `gap`."""
    gap = min(positive_part(gap) * state[SCALE + lane], <floating>1)
    return _compute_power(gap, state[INVERSE + lane])


cdef inline int _find_anchor(
    const Tile* tile, const floating* x, floating* p, const floating* row_max, const bint* row_mask,
    floating* state,
) except -1 nogil:
    """Set the anchor and an initial q for the rows in `row_mask`. Short rows must be sorted."""
    cdef floating[LANES] lower, upper, pivot, anchor  # the bisection bracket is [lower, upper]
    cdef floating[LANES] inner, outer, deficit, excess  # the pivots nearest τ, and |Σp − 1|
    cdef floating[4 * LANES] results
    cdef bint[LANES] is_active
    cdef floating estimate, low, high, one = 1
    cdef bint in_support, is_updated
    cdef Tile prefix = tile[0]
    cdef int lane, iteration = 0
    if tile.is_interleaved:
        _estimate_sorted(tile, x, state, pivot)
    else:
        _estimate_long(tile, x, state, row_mask, pivot)
    for lane in range(LANES):
        lower[lane] = outer[lane] = state[CUTOFF + lane]
        upper[lane] = anchor[lane] = inner[lane] = row_max[lane]
        pivot[lane], is_active[lane] = (
            max(lower[lane], min(pivot[lane], row_max[lane])), row_mask[lane]
        )
        deficit[lane] = excess[lane] = 1
    while has_active_row(tile, is_active):
        if tile.is_interleaved:
            prefix = truncate_tile(tile, x, pivot, is_active, 1)
        _evaluate_pivots(&prefix, x, p, state, pivot, is_active, results)
        iteration += 1
        for lane in range(LANES):
            in_support = results[lane] < one - <floating>2 * get_epsilon(one)
            is_updated = is_active[lane] & in_support
            anchor[lane] = select(is_updated, results[LANES + lane], anchor[lane])
            inner[lane] = select(is_updated, pivot[lane], inner[lane])
            deficit[lane] = select(is_updated, one - results[lane], deficit[lane])
            is_updated = is_active[lane] & (not in_support)
            outer[lane] = select(is_updated, pivot[lane], outer[lane])
            excess[lane] = select(is_updated, positive_part(results[lane] - one), excess[lane])
            lower[lane] = select(in_support, lower[lane], results[2 * LANES + lane])
            upper[lane] = select(in_support, results[3 * LANES + lane], upper[lane])
            # The estimated anchor is rarely off by more than one index, so test its neighbours
            # first. Then extrapolate: the mass is roughly quadratic in the pivot's distance from
            # the maximum. Then bisect, alternating with geometric means for scores that cluster
            # near 0.
            estimate = row_max[lane] - (
                (row_max[lane] - pivot[lane]) / vsqrt(results[lane] + <floating>1e-3)
            )
            estimate = select(iteration < NEIGHBOUR_STEPS, pivot[lane], estimate)
            estimate = select(
                iteration < EXTRAPOLATION_STEPS, estimate,
                _compute_midpoint(lower[lane], upper[lane], iteration & 1),
            )
            pivot[lane] = max(lower[lane], min(estimate, upper[lane]))
            is_active[lane] &= (lower[lane] <= upper[lane]) & (lower[lane] < anchor[lane])
    for lane in range(LANES):
        low = _compute_probability(state, lane, anchor[lane] - inner[lane])
        high = _compute_probability(state, lane, anchor[lane] - outer[lane])
        estimate = low + min((high - low) / (deficit[lane] + excess[lane]), one) * deficit[lane]
        is_updated = (
            row_mask[lane] & ((anchor[lane] != state[ANCHOR + lane]) | (not tile.is_interleaved))
        )
        state[ANCHOR_PROBABILITY + lane] = select(
            is_updated, estimate, state[ANCHOR_PROBABILITY + lane]
        )
        state[ANCHOR + lane] = select(is_updated, anchor[lane], state[ANCHOR + lane])
    return 0


cdef inline void _compute_sums(
    const Tile* tile, const floating* x, floating* p, const floating* state, const bint* is_active,
    floating* row_mass, floating* row_derivative,
) noexcept nogil:
    """Compute `p`, Σp and the derivative of Σp with respect to q."""
    cdef floating[LANES] anchor, q, scale, inverse, q_power, ratio, mass, derivative, q_powers
    cdef floating[LANES] ratios
    cdef floating[PARTIAL_SIZE] partial_mass, partial_derivative
    cdef floating gap, term, power, zero = 0, one = 1
    cdef Py_ssize_t i, lane
    cdef Strip strip = make_initial_strip(tile)
    for lane in range(LANES):
        q_powers[lane] = _compute_power(
            state[ANCHOR_PROBABILITY + lane], one / state[INVERSE + lane]
        )
        ratios[lane] = select(
            q_powers[lane] > zero, q_powers[lane] / state[ANCHOR_PROBABILITY + lane], zero
        )
    while next_active_strip(tile, &strip, is_active):
        broadcast_rows(tile, &strip, state + ANCHOR, anchor)
        broadcast_rows(tile, &strip, state + ANCHOR_PROBABILITY, q)
        broadcast_rows(tile, &strip, state + SCALE, scale)
        broadcast_rows(tile, &strip, state + INVERSE, inverse)
        broadcast_rows(tile, &strip, q_powers, q_power)
        broadcast_rows(tile, &strip, ratios, ratio)
        fill(mass, 0)
        fill(derivative, 0)
        _compute_log_probabilities(&strip, x, anchor, scale, q_power, inverse, p)
        for i in range(strip.start, strip.stop):
            for lane in range(LANES):
                gap = (x[i * LANES + lane] - anchor[lane]) * scale[lane]
                power = select(gap == zero, q[lane], vexp_nonpositive(p[i * LANES + lane]))
                term = power * ratio[lane] / (q_power[lane] + vabs(gap))
                derivative[lane] += select(gap == zero, one, term)
                p[i * LANES + lane] = power
                mass[lane] += power
        accumulate_strip(&strip, ADD, mass, partial_mass)
        accumulate_strip(&strip, ADD, derivative, partial_derivative)
    reduce_rows(tile, ADD, partial_mass, row_mass)
    reduce_rows(tile, ADD, partial_derivative, row_derivative)


cdef inline int solve_anchor_probability(
    const Tile* tile, const floating* x, floating* p, const bint* row_mask, floating* state,
    floating* totals,
) except -1 nogil:
    """Solve for q by Newton's method. The caller divides `p` by `totals`.

    If `totals` is NULL, only q is computed, and the last step is not verified.
    """
    cdef floating[LANES] mass, derivative, total
    cdef bint[LANES] is_active
    cdef floating excess, q, next_q, tolerance, eps = get_epsilon(x[0])
    cdef bint allows_deficit, is_unconverged, skips_verification = totals == NULL
    cdef int lane, iteration = 0
    for lane in range(LANES):
        is_active[lane], total[lane] = row_mask[lane], 1
    while has_active_row(tile, is_active):
        _compute_sums(tile, x, p, state, is_active, mass, derivative)
        # After the first step, only rounding error makes Σp < 1. Limit those iterations.
        allows_deficit = iteration < 8
        tolerance = (
            vsqrt(eps) * <floating>0.3 if skips_verification
            else eps * <floating>(8 if iteration else 4)
        )
        for lane in range(LANES):
            total[lane] = select(is_active[lane], mass[lane], total[lane])
            excess, q = mass[lane] - <floating>1, state[ANCHOR_PROBABILITY + lane]
            next_q = positive_part(q - excess / derivative[lane])
            is_unconverged = (
                (next_q != q) & (select(allows_deficit, vabs(excess), excess) > tolerance)
            )
            state[ANCHOR_PROBABILITY + lane] = select(
                is_active[lane] & (is_unconverged | skips_verification), next_q, q
            )
            is_active[lane] &= is_unconverged
        iteration += 1
    if totals:
        for lane in range(LANES):
            totals[lane] = total[lane]
    return 0


cdef inline int solve_short(
    Tile tile, floating* x, floating* p, const floating* row_max, const bint* row_mask,
    floating* state,
) except -1 nogil:
    """Solve the rows in `row_mask` of an interleaved tile, which is sorted in place."""
    sort_lanes(x, tile.length)
    _find_anchor(&tile, x, p, row_max, row_mask, state)
    tile = truncate_tile(&tile, x, state + ANCHOR, row_mask, 0)
    return solve_anchor_probability(&tile, x, p, row_mask, state, <floating*>NULL)


cdef inline int solve_long(
    const Tile* tile, const floating* x, floating* p, const floating* row_max, const bint* row_mask,
    floating* state, floating* candidates,
) except -1 nogil:
    """Solve long rows, starting from the solution for a subset of their scores."""
    cdef bint[LANES] fits, overflows
    cdef floating max_gap
    cdef int lane, max_count
    for lane in range(LANES):
        # Adding scores can only increase the threshold that `state` represents.
        max_gap = min(state[ANCHOR_PROBABILITY + lane] + <floating>1e-3, <floating>1)
        max_gap = _compute_power(max_gap, <floating>1 / state[INVERSE + lane]) * <floating>1.001
        state[CUTOFF + lane] = state[ANCHOR + lane] - max_gap / state[SCALE + lane]
        fits[lane] = row_mask[lane]
    max_count = gather_above(tile, x, state + CUTOFF, candidates, fits)
    if max_count:
        solve_short(make_tile(tile.rows, max_count), candidates, p, row_max, fits, state)
    for lane in range(LANES):
        overflows[lane] = row_mask[lane] & (not fits[lane])
    if has_active_row(tile, overflows):
        _find_anchor(tile, x, p, row_max, overflows, state)
        solve_anchor_probability(tile, x, p, overflows, state, <floating*>NULL)
    return 0
