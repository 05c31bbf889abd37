"""A stable argsort of rows at the speed of NumPy's vectorized sort, which moves no indices.

Each index is packed into the low bits of its score. The few scores that differ only in those bits
are sorted in a second pass.
"""

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from fysolve._kernels.common.buffers cimport get_doubles, get_int64s
from fysolve._kernels.common.float_rows cimport Rows, get_rows, read_row
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.common.vmath cimport to_bits

import numpy as np

cnp.import_array()

cdef enum:
    MIN_COUNTING_LENGTH = 4096  # from this length, counting sort is faster on few distinct scores
    MAX_DISTINCT = 128
    SLOT_BITS = 11
    SLOT_COUNT = 1 << SLOT_BITS
    EMPTY = 1  # no score, since a score's low bits are 0


cdef bint pack_keys(const double* x, Py_ssize_t d, int64_t low_bits, int64_t* keys) noexcept nogil:
    """Write the sort keys, and return whether the indices overwrote any nonzero bits."""
    cdef Py_ssize_t i
    cdef int64_t bits, all_bits = 0
    for i in range(d):
        bits = <int64_t> to_bits(0.0 - x[i])  # this also maps -0.0 and 0.0 to one key
        keys[i] = (bits ^ (bits >> 63 & INT64_MAX)) & ~low_bits | i
        all_bits |= bits
    return all_bits & low_bits != 0


cdef bint sort_if_monotone(int64_t* keys, Py_ssize_t d) noexcept nogil:
    cdef Py_ssize_t i
    cdef bint is_decreasing = keys[0] > keys[d - 1]
    for i in range(1, d):
        if (keys[i - 1] > keys[i]) != is_decreasing:
            return False
    for i in range(d // 2 if is_decreasing else 0):
        keys[i], keys[d - 1 - i] = keys[d - 1 - i], keys[i]
    return True


cdef inline int find_slot(const int64_t* table, int64_t score) noexcept nogil:
    cdef int slot = <uint64_t> (score ^ score >> 32) * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS)
    while table[slot] != score and table[slot] != EMPTY:
        slot = (slot + 1) % SLOT_COUNT
    return slot


cdef bint sort_by_counting(
    int64_t* keys, Py_ssize_t d, int64_t low_bits, int64_t* workspace
) noexcept nogil:
    """Run a counting sort. Return false if there are over `MAX_DISTINCT` distinct scores."""
    cdef int64_t[SLOT_COUNT] table
    cdef Py_ssize_t[SLOT_COUNT] offsets  # initially the counts
    cdef int[MAX_DISTINCT] used_slots  # the slots, in the order of their scores
    cdef Py_ssize_t i, offset = 0
    cdef int slot, j, distinct_count = 0
    for slot in range(SLOT_COUNT):
        table[slot] = EMPTY
    for i in range(d):
        slot = find_slot(table, keys[i] & ~low_bits)
        if table[slot] == EMPTY:
            if distinct_count == MAX_DISTINCT:
                return False
            table[slot], offsets[slot], j = keys[i] & ~low_bits, 0, distinct_count
            while j and table[used_slots[j - 1]] > table[slot]:
                used_slots[j] = used_slots[j - 1]
                j -= 1
            used_slots[j], distinct_count = slot, distinct_count + 1
        offsets[slot] += 1
    for slot in used_slots[:distinct_count]:
        offsets[slot], offset = offset, offset + offsets[slot]
    memcpy(workspace, keys, d * sizeof(int64_t))
    for i in range(d):
        slot = find_slot(table, workspace[i] & ~low_bits)
        keys[offsets[slot]] = workspace[i]
        offsets[slot] += 1
    return True


cdef bint unpack_keys(int64_t* keys, Py_ssize_t d, int64_t low_bits) noexcept nogil:
    """Reduce the keys to indices, and return whether any two differed only in their index."""
    cdef Py_ssize_t i, collision_count = 0
    for i in range(1, d):
        collision_count += (keys[i] ^ keys[i - 1]) & ~low_bits == 0
    for i in range(d):
        keys[i] &= low_bits
    return collision_count > 0


cdef bint sort_by_insertion(const double* x, Py_ssize_t d, int64_t* order) noexcept nogil:
    """Run an insertion sort. Return false once it has cost as much as a full sort."""
    cdef Py_ssize_t i, j, move_count = 0
    cdef int64_t item
    for i in range(1, d):
        item, j = order[i], i
        while j and x[order[j - 1]] < x[item]:
            order[j] = order[j - 1]
            j -= 1
        order[j] = item
        move_count += i - j
        if move_count > 32 * d:
            return False
    return True


def count_rows_in_cache(Py_ssize_t d):
    """Return how many rows to sort at once, so that their order is still in cache when used."""
    return 1 + 2**15 // d


cpdef cnp.ndarray argsort_descending(cnp.ndarray scores):
    """Return the indices of each row by descending score. The sort is stable."""
    cdef Py_ssize_t b, size = scores.shape[0], d = scores.shape[1]
    cdef Rows rows = get_rows(scores, size, d)
    cdef cnp.ndarray order = cnp.PyArray_EMPTY(2, scores.shape, cnp.NPY_INT64, 0)
    cdef int64_t* keys = <int64_t*> cnp.PyArray_DATA(order)
    cdef bint is_rounded = False, is_sorted = True
    cdef int64_t low_bits = 0
    while low_bits < d - 1:
        low_bits = 2 * low_bits + 1
    cdef double* workspace = <double*> allocate(d * sizeof(double))
    try:
        with nogil:
            for b in range(size):
                is_rounded |= pack_keys(read_row(rows, b, workspace), d, low_bits, keys + b * d)
                is_sorted = is_sorted and (
                    sort_if_monotone(keys + b * d, d)
                    or d >= MIN_COUNTING_LENGTH
                    and sort_by_counting(keys + b * d, d, low_bits, <int64_t*> workspace)
                )
        if not is_sorted:
            cnp.PyArray_Sort(order, 1, cnp.NPY_QUICKSORT)
        with nogil:
            for b in range(size):
                if unpack_keys(keys + b * d, d, low_bits) and is_rounded:
                    if not sort_by_insertion(read_row(rows, b, workspace), d, keys + b * d):
                        with gil:
                            order[b] = np.argsort(-scores[b], kind="stable")
    finally:
        free(workspace)
    return order


def assign_weights(
    cnp.ndarray scores, cnp.ndarray weights, cnp.ndarray vertices, Py_ssize_t start, Py_ssize_t stop
):
    """Assign `weights[j]` to the item of rank j in each row."""
    cdef Py_ssize_t b, j, d = scores.shape[1]
    cdef const double* w = get_doubles(weights, d)
    cdef double* out = get_doubles(vertices, scores.shape[0] * d) + start * d
    cdef cnp.ndarray indices = argsort_descending(scores[start:stop])
    cdef const int64_t* order = get_int64s(indices, (stop - start) * d)
    with nogil:
        for b in range(stop - start):
            for j in range(d):
                out[b * d + order[b * d + j]] = w[j]
