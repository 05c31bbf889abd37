# Interleaved rows in descending order, so that a pass can stop at the end of the support.

from cython cimport floating
from libc.math cimport INFINITY

from fysolve._kernels.entmax.tiles cimport LANES, MAX_SHORT_LENGTH, Tile, fill, make_tile

cdef enum:
    CANDIDATE_CAPACITY = (MAX_SHORT_LENGTH + 1) * LANES  # the output size of `gather_above`


cdef inline void _compare_exchange(floating* first, floating* second) noexcept nogil:
    cdef floating[LANES] greater, less
    cdef int lane
    for lane in range(LANES):
        greater[lane], less[lane] = max(first[lane], second[lane]), min(second[lane], first[lane])
    for lane in range(LANES):
        first[lane] = greater[lane]
    for lane in range(LANES):
        second[lane] = less[lane]


cdef inline void sort_lanes(floating* x, int length) noexcept nogil:
    """Batcher's merge exchange, whose comparisons are the same for every row."""
    cdef int i, bit, merge_size, distance, expected_bit, half = 1
    while 2 * half < length:
        half *= 2
    bit = half
    while bit:
        merge_size, distance, expected_bit = half, bit, 0
        while distance:
            i = expected_bit
            while i + distance < length:
                _compare_exchange(x + i * LANES, x + (i + distance) * LANES)
                i += 1
                i += (i & bit) ^ expected_bit  # the next index at which `bit` equals `expected_bit`
            merge_size, distance, expected_bit = merge_size >> 1, merge_size - bit, bit
        bit >>= 1


cdef inline Tile truncate_tile(
    const Tile* tile, const floating* x, const floating* cutoffs, const bint* is_active,
    int extra_count,
) noexcept nogil:
    """Return the prefix of a sorted tile down to the active rows' `cutoffs`, plus `extra_count`."""
    cdef Py_ssize_t middle, low = 1, high = tile.length
    cdef int lane, is_above
    while low < high:
        middle, is_above = (low + high) >> 1, 0
        for lane in range(LANES):
            is_above |= is_active[lane] & (x[middle * LANES + lane] >= cutoffs[lane])
        low, high = middle + 1 if is_above else low, high if is_above else middle
    return make_tile(tile.rows, min(low + extra_count, tile.length))


cdef inline int gather_above(
    const Tile* tile, const floating* x, const floating* cutoffs, floating* candidates, bint* fits
) noexcept nogil:
    """Interleave the scores ≥ `cutoffs` of long rows into `candidates`. Return the maximum count.

    `fits` is cleared for a row with more than MAX_SHORT_LENGTH such scores.
    """
    cdef const floating* scores
    cdef floating cutoff
    cdef Py_ssize_t block
    cdef int row, lane, block_count, count, max_count = 0
    for row in range(MAX_SHORT_LENGTH):
        fill(candidates + row * LANES, -INFINITY)
    for row in range(tile.rows):
        count, cutoff = 0, cutoffs[row]
        for block in range(tile.depth):
            scores, block_count = x + (row * tile.depth + block) * LANES, 0
            for lane in range(LANES):
                block_count += scores[lane] >= cutoff
            if count + block_count > MAX_SHORT_LENGTH:
                fits[row] = False
                break
            if block_count:
                for lane in range(LANES):
                    candidates[count * LANES + row] = scores[lane]
                    count += scores[lane] >= cutoff
        candidates[count * LANES + row] = -INFINITY
        max_count = max(max_count, count if fits[row] else 0)
    return max_count
