# The best assignment of n rows to m ≥ n columns, by shortest augmenting paths.
#
# Each column has a dual price, and each matched row has a column that is optimal at those prices.
# The order of additions matters here: do not compile it with reassociation.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport free

from fysolve._kernels.common.padded_rows cimport LANES, pad_size
from fysolve._kernels.common.runtime cimport allocate, check_interrupt
from fysolve._kernels.common.vmath cimport to_bits, vmax

cdef enum:
    FREE = -1  # an unmatched row or column
    SHORT_ROW_LENGTH = 32  # columns, below which a scan is bound by the latency of the previous one
    INTERRUPT_CHECK_INTERVAL = 20_000_000


cdef struct Step:
    # A row that a search has reached, through its matched column.
    Py_ssize_t row
    double distance
    double offset  # the distance to a column is offset + price − score


cdef struct Matching:
    const double* scores
    Py_ssize_t n, m, stride
    bint partial  # whether a row may stay unmatched, for a score of `unmatched_score`
    double* unmatched_score
    double* price
    double* row_bound  # for each row, a bound on its scores minus the prices
    int64_t* column_of
    int64_t* row_of
    # The state of one search. A finished column has an infinite `search_price` and `distance`.
    double* search_price
    double* distance
    int64_t* tag  # the column's index, and above it a bit that is set if it is matched
    int64_t matched_bit
    Step* steps
    Py_ssize_t work
    double[400] inline_buffer  # the storage of these arrays in a small problem


cdef inline int allocate_buffers(Matching* a, Py_ssize_t n, Py_ssize_t m) except -1 nogil:
    m = pad_size(m)
    cdef size_t size = (5 * m + 3 * n) * 8 + (n + 1) * sizeof(Step)
    a.price = &a.inline_buffer[0] if size <= sizeof(a.inline_buffer) else <double*> allocate(size)
    a.search_price, a.distance, a.unmatched_score = a.price + m, a.price + 2 * m, a.price + 3 * m
    a.row_bound, a.column_of = a.unmatched_score + n, <int64_t*> (a.unmatched_score + 2 * n)
    a.row_of, a.tag = a.column_of + n, a.column_of + n + m
    a.steps = <Step*> (a.tag + m)
    a.work = 0
    return 0


cdef inline void free_buffers(Matching* a) noexcept nogil:
    if a.price != &a.inline_buffer[0]:
        free(a.price)


cdef inline int count_work(Py_ssize_t* work, Py_ssize_t cells) except -1 nogil:
    """Count processed cells, and check for an interrupt periodically."""
    work[0] += cells
    if work[0] > INTERRUPT_CHECK_INTERVAL:
        work[0] = 0
        check_interrupt()
    return 0


cdef inline bint allows_unmatched_columns(const Matching* a) noexcept nogil:
    """Return whether a column may stay unmatched. Its price is then 0, and none may be lower."""
    return a.partial or a.n < a.m


cdef inline double compute_distance(
    double offset, double price, double score, double min_distance
) noexcept nogil:
    """Return the distance to a column. Rounding must not put it below that of its row."""
    cdef double distance = offset + (price - score)
    return distance if distance > min_distance else min_distance


cdef struct Scan:
    const double* scores
    const double* search_price
    const int64_t* tag
    double* distance
    double offset, min_distance
    int64_t distance_mask


cdef inline void relax_edge(
    Scan s, Py_ssize_t j, bint is_first, int64_t* min_bits, int64_t* key
) noexcept nogil:
    """Update a column's distance, the minimum distance, and the minimum with a tag in its low bits.

    Distances are never negative, so their bits sort as they do, and integer minima vectorize.
    """
    cdef double d = compute_distance(s.offset, s.search_price[j], s.scores[j], s.min_distance)
    if not is_first:
        d = d if d < s.distance[j] else s.distance[j]
    s.distance[j] = d
    min_bits[0] = min(min_bits[0], <int64_t> to_bits(d))
    key[0] = min(key[0], <int64_t> to_bits(d) & s.distance_mask | s.tag[j])


cdef inline Py_ssize_t scan_row(Matching* a, const Step* step, bint is_first) noexcept nogil:
    """Relax the edges of one row. Return the nearest column, preferring a free one in a tie."""
    cdef const double* row = a.scores + step.row * a.stride
    cdef Scan s = Scan(
        row, a.search_price, a.tag, a.distance, step.offset, step.distance, -2 * a.matched_bit
    )
    # Full SIMD vectors read into the next row, if there is one. No distance there is finite.
    cdef Py_ssize_t m = pad_size(a.m) if (a.n - step.row) * a.m >= pad_size(a.m) else a.m
    cdef Py_ssize_t j, half = m // 32 * 16 if LANES < 8 and m >= 128 else 0
    cdef int64_t min_bits = INT64_MAX, key = INT64_MAX, other_min_bits = INT64_MAX
    cdef int64_t other_key = INT64_MAX
    # Before AVX-512 an int64 minimum has a high latency, so the row's two halves are interleaved.
    for j in range(half):
        relax_edge(s, j, is_first, &min_bits, &key)
        relax_edge(s, half + j, is_first, &other_min_bits, &other_key)
    for j in range(2 * half, m):
        relax_edge(s, j, is_first, &min_bits, &key)
    j, min_bits = min(key, other_key) & (a.matched_bit - 1), min(min_bits, other_min_bits)
    if <int64_t> to_bits(s.distance[j]) == min_bits:
        return j
    # The tag overwrote the bits in which the distances differ.
    key = INT64_MAX
    for j in range(m):
        key = min(key, s.tag[j] | (<int64_t> (<int64_t> to_bits(s.distance[j]) != min_bits) << 62))
    return key & (a.matched_bit - 1)


cdef inline void assign_column(Matching* a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    a.column_of[i] = j
    if j != FREE:
        a.row_of[j] = i
        a.tag[j] = j | a.matched_bit


cdef inline Py_ssize_t find_predecessor(
    const Matching* a, Py_ssize_t t, Py_ssize_t j, double distance
) noexcept nogil:
    """Return the latest step up to `t` that reaches column `j` at `distance`.

    Recomputing it on the augmenting path costs less than storing it in every scan.
    """
    cdef const Step* step = a.steps + t
    while step > a.steps and distance != compute_distance(
        step.offset, a.price[j], a.scores[step.row * a.stride + j], step.distance
    ):
        step -= 1
    return step - a.steps


cdef inline int augment_path(Matching* a, Py_ssize_t i, bint direct_only) except -1 nogil:
    """Match row `i` along a shortest path. Return 0 if there is none, or the sums overflow.

    With `direct_only`, leave the row unmatched if its best column is already matched.
    """
    cdef Step* steps = a.steps
    cdef Py_ssize_t j, t = 0, last, exit_step = 0
    cdef double distance = 0, exit_distance = INFINITY, offset = a.row_bound[i], unmatched_distance
    while True:
        if not -INFINITY < offset < INFINITY:
            return 0
        steps[t].row, steps[t].distance, steps[t].offset = i, distance, offset
        if a.partial:
            unmatched_distance = compute_distance(offset, 0, a.unmatched_score[i], distance)
            if unmatched_distance < exit_distance:
                exit_distance, exit_step = unmatched_distance, t
        j = scan_row(a, steps, True) if t == 0 else scan_row(a, steps + t, False)
        distance = a.distance[j]
        if exit_distance <= distance:
            if exit_distance == INFINITY:
                return 0
            j, distance = FREE, exit_distance
            break
        i = a.row_of[j]
        if i == FREE:
            break
        if direct_only:
            return 1
        offset = distance - (a.price[j] - a.scores[i * a.stride + j])
        a.search_price[j] = a.distance[j] = INFINITY
        t += 1

    last = t
    t = exit_step if j == FREE else find_predecessor(a, t, j, distance)
    # `search_price` gets the new prices now. `find_predecessor` still needs the old ones.
    for i in range(1, last + 1):
        a.search_price[a.column_of[steps[i].row]] = (
            a.price[a.column_of[steps[i].row]] + (distance - steps[i].distance)
        )
    while t:
        i = a.column_of[steps[t].row]
        assign_column(a, steps[t].row, j)
        j = i
        t = find_predecessor(a, t - 1, j, steps[t].distance)
    assign_column(a, steps[0].row, j)
    if last:
        for j in range(a.m):
            a.price[j] = a.search_price[j]
    count_work(&a.work, (last + 1) * a.m)
    return 1


cdef inline bint has_valid_scores(const Matching* a) noexcept nogil:
    """Return whether the scores are free of NaN and +inf."""
    cdef Py_ssize_t i, j
    cdef int64_t is_invalid = 0
    for i in range(a.n):
        for j in range(a.m):
            is_invalid |= not a.scores[i * a.stride + j] < INFINITY
    return not is_invalid


cdef inline void find_row_maxima(Matching* a) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(a.n):
        a.row_bound[i] = vmax(a.scores + i * a.stride, a.m)


cdef inline bint find_column_maxima(const Matching* a, double* maxima) noexcept nogil:
    """Compute column maxima of the scores minus `row_bound`. Return whether all are finite."""
    cdef Py_ssize_t i, j, m = a.m
    cdef const double* scores
    cdef double row_bound, score
    cdef int64_t is_invalid = 0
    for j in range(m):
        maxima[j] = -INFINITY
    for i in range(a.n):
        scores, row_bound = a.scores + i * a.stride, a.row_bound[i]
        for j in range(m):
            score = scores[j] - row_bound
            maxima[j] = score if score > maxima[j] else maxima[j]
            is_invalid |= not score < INFINITY
    for j in range(m):
        is_invalid |= maxima[j] == -INFINITY
    return not is_invalid


cdef inline bint initialize_prices(Matching* a) noexcept nogil:
    """Set the prices to the column maxima, or 0. Return false for NaN, +inf or a -inf column."""
    cdef Py_ssize_t k
    if not allows_unmatched_columns(a):
        for k in range(a.n):
            a.row_bound[k] = 0
        return find_column_maxima(a, a.price)
    if not has_valid_scores(a):
        return False
    find_row_maxima(a)
    for k in range(a.n if a.partial else 0):
        a.row_bound[k] = max(a.row_bound[k], a.unmatched_score[k])
    for k in range(a.m):
        a.price[k] = 0
    return True


cdef inline bint average_prices(Matching* a) noexcept nogil:
    """Move the prices halfway to the column maxima of the scores minus their row maxima.

    On scores near rank one, each of those two sends all rows to one end of the columns. Between
    them, the rows split over both ends, which halves the work.
    """
    cdef Py_ssize_t k
    find_row_maxima(a)
    if not find_column_maxima(a, a.distance):
        return False
    for k in range(a.n):
        a.price[k], a.row_bound[k] = 0.5 * a.price[k] + 0.5 * a.distance[k], 0.5 * a.row_bound[k]
    return True


cdef inline void clear_matching(Matching* a) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(a.m):
        a.search_price[k], a.row_of[k], a.tag[k] = a.price[k], FREE, k
    for k in range(a.m, pad_size(a.m)):
        a.search_price[k], a.distance[k], a.tag[k] = INFINITY, INFINITY, k
    for k in range(a.n):
        a.column_of[k] = FREE


cdef inline bint assign_greedily(Matching* a) noexcept nogil:
    """Match each row to its best column if that is free. Return whether half were matched.

    While no column is matched the scans are independent, so short ones overlap in the processor.
    """
    cdef Py_ssize_t i, j, conflict_count = 0
    cdef Step step
    for i in range(a.n):
        step = Step(i, 0, a.row_bound[i])
        j = scan_row(a, &step, True)
        a.column_of[i] = j if a.distance[j] < INFINITY and fabs(step.offset) < INFINITY else FREE
    for i in range(a.n):
        j = a.column_of[i]
        assign_column(a, i, j if j != FREE and a.row_of[j] == FREE else FREE)
        conflict_count += a.column_of[i] == FREE
    return 2 * conflict_count <= a.n


cdef inline int solve_assignment(Matching* a) except -1 nogil:
    """Match every row. Return 0 if the scores are invalid or infeasible, or their sums overflow.

    The result is optimal up to the rounding of the prices, and exactly so for integer scores below
    2⁵⁰ / n.
    """
    cdef Py_ssize_t i = 0, conflict_count = 0
    cdef bint may_restart = not allows_unmatched_columns(a)
    cdef Py_ssize_t trial_size = 5 + a.n // 16
    a.matched_bit = 1
    while a.matched_bit < pad_size(a.m):
        a.matched_bit *= 2
    if not initialize_prices(a):
        return 0
    clear_matching(a)

    # Greedy initialization: match each row to its best column, if that is free.
    if a.m < SHORT_ROW_LENGTH and not a.partial:
        if assign_greedily(a):
            i = a.n
        else:
            clear_matching(a)
    while i < a.n:
        if not augment_path(a, i, True):
            return 0
        conflict_count += a.column_of[i] == FREE
        i += 1
        if (
            may_restart and i == trial_size and 4 * conflict_count > 3 * trial_size
            and 2 * trial_size <= a.n
        ):
            if not average_prices(a):
                return 0
            clear_matching(a)
            i, may_restart = 0, False
    for i in range(a.n):
        if a.column_of[i] == FREE and not augment_path(a, i, False):
            return 0
    return 1
