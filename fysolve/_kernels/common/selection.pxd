# Quickselect: the k-th largest of n numbers in expected O(n) time, with few unpredictable branches.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

cdef enum:
    SAMPLE_SIZE = 16


cdef inline double select_in_sample(const double* x, Py_ssize_t n, Py_ssize_t k) noexcept nogil:
    cdef double padded[SAMPLE_SIZE]
    cdef int64_t ranks[SAMPLE_SIZE]
    cdef double best = -INFINITY
    cdef Py_ssize_t i, j
    for j in range(SAMPLE_SIZE):
        padded[j], ranks[j] = x[j] if j < n else -INFINITY, 0
    for i in range(n):
        for j in range(SAMPLE_SIZE):
            ranks[j] += x[i] >= padded[j]
    for j in range(SAMPLE_SIZE):
        padded[j] = padded[j] if ranks[j] >= k else -INFINITY
    for j in range(n):
        best = max(best, padded[j])
    return best


cdef inline Py_ssize_t count_above(const double* x, Py_ssize_t n, double threshold) noexcept nogil:
    cdef Py_ssize_t i, count = 0
    for i in range(n):
        count += x[i] > threshold
    return count


cdef inline double select_kth_largest(
    const double* x, Py_ssize_t n, Py_ssize_t k, double* workspace
) noexcept nogil:
    """Return the k-th largest entry, for `k` from 1 to `n`. `workspace` has size `n`."""
    cdef double sample[SAMPLE_SIZE]
    cdef double pivot, value
    cdef uint64_t state = 0
    cdef Py_ssize_t i, rank, above, below, kept
    while n > SAMPLE_SIZE:
        for i in range(SAMPLE_SIZE):
            state = state * 6364136223846793005ULL + 1442695040888963407ULL
            sample[i] = x[<Py_ssize_t> (<int64_t> (state >> 11) * 1.1102230246251565e-16 * n)]
        # Bias the pivot towards the median, so that the smaller partition contains the result.
        rank = <Py_ssize_t> ((k - 0.5) / n * SAMPLE_SIZE)
        pivot = select_in_sample(sample, SAMPLE_SIZE, rank + (2 if 2 * rank < SAMPLE_SIZE else 0))
        above = below = 0
        for i in range(n):
            above += x[i] > pivot
            below += x[i] < pivot
        if above < k <= n - below:
            return pivot
        kept = 0
        if k <= above:
            for i in range(n):
                workspace[kept] = value = x[i]
                kept += value > pivot
        else:
            k -= n - below
            for i in range(n):
                workspace[kept] = value = x[i]
                kept += value < pivot
        x, n = workspace, kept
    return select_in_sample(x, n, k)
