# Non-increasing isotonic regression by the pool adjacent violators algorithm (PAVA), in O(n).
#
# A block of size 0 is never merged. It separates sequences, so that short ones can share a loop.

from fysolve._kernels.common.float_rows cimport sum_in_lanes

cdef enum:
    OUTPUT_PADDING = 8  # `expand_means` may write this many entries past the end
    MAX_SHORT_LENGTH = 64


cdef struct Blocks:
    Py_ssize_t count
    double* total
    double* size


cdef inline Py_ssize_t get_rows_per_chunk(Py_ssize_t d) noexcept nogil:
    return 512 // d if d <= MAX_SHORT_LENGTH else 1


cdef inline void append_sequence(Blocks* blocks, const double* z, Py_ssize_t n) noexcept nogil:
    """Append `n` finite numbers as `n` singleton blocks and one separator."""
    cdef double* total = blocks.total + blocks.count
    cdef double* size = blocks.size + blocks.count
    cdef Py_ssize_t i
    for i in range(n):
        total[i], size[i] = z[i], 1
    total[n] = size[n] = 0
    blocks.count += n + 1


cdef inline void pool_violators(Blocks* blocks, Py_ssize_t d) noexcept nogil:
    """Run PAVA on one chunk of rows. Blocks with equal means stay separate: the smaller face."""
    cdef Py_ssize_t previous_count, pass_count = 0
    while True:
        previous_count, pass_count = blocks.count, pass_count + 1
        blocks.count = merge_increasing_runs(blocks.total, blocks.size, previous_count)
        if blocks.count == previous_count:
            return
        # Short rows use a fixed pass count, so that rounding is independent of the other rows.
        if pass_count == 4 if d <= MAX_SHORT_LENGTH else 8 * blocks.count > 7 * previous_count:
            blocks.count = merge_all_violators(blocks.total, blocks.size, blocks.count)
            return


cdef inline Py_ssize_t merge_increasing_runs(
    double* total, double* size, Py_ssize_t n
) noexcept nogil:
    """Run one merging pass, without branches: on noisy scores half would be mispredicted."""
    cdef Py_ssize_t i, is_increasing, last = 0
    cdef double left = total[0], left_size = size[0], run_total = left, run_size = left_size
    cdef double multipliers[2]
    multipliers[0], multipliers[1] = 0, 1
    for i in range(1, n):
        is_increasing = left * size[i] < total[i] * left_size
        left, left_size = total[i], size[i]
        run_total = left + multipliers[is_increasing] * run_total
        run_size = left_size + multipliers[is_increasing] * run_size
        last += 1 - is_increasing
        total[last], size[last] = run_total, run_size
    return last + 1


cdef inline Py_ssize_t merge_all_violators(
    double* total, double* size, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i = 0, count = 0
    cdef double run_total, run_size
    while i < n:
        run_total, run_size = total[i], size[i]
        i += 1
        while True:
            if i < n and run_total * size[i] < total[i] * run_size:
                run_total, run_size = run_total + total[i], run_size + size[i]
                i += 1
            elif count and total[count - 1] * run_size < run_total * size[count - 1]:
                count -= 1
                run_total, run_size = run_total + total[count], run_size + size[count]
            else:
                break
        total[count], size[count] = run_total, run_size
        count += 1
    return count


cdef inline void sum_blocks(Blocks* blocks, const double* x) noexcept nogil:
    """Set the total of each block to the sum of `x` over that block."""
    cdef Py_ssize_t p, size
    for p in range(blocks.count):
        size = <Py_ssize_t> blocks.size[p]
        blocks.total[p] = x[0] if size == 1 else sum_in_lanes(x, size)
        x += size


cdef inline void expand_means(const Blocks* blocks, double* means) noexcept nogil:
    """Write the mean of each block to its entries. `means` needs `OUTPUT_PADDING` extra entries."""
    cdef Py_ssize_t p, j, size, count = blocks.count
    cdef double mean
    for p in range(count):
        size, mean = <Py_ssize_t> blocks.size[p], blocks.total[p] / blocks.size[p]
        for j in range(OUTPUT_PADDING):
            means[j] = mean
        for j in range(OUTPUT_PADDING, size):
            means[j] = mean
        means += size
