# The marginals of matrix_tree.pxd for short sentences, with one sentence in each lane of a vector.
#
# A single short sentence is bound by the latency of each pivot. Lanes are independent, and a
# shorter sentence is padded with words that add exact zeros, so no result depends on other lanes.
#
# Entry [i, j] of a matrix belongs to the arc i ← j, with the root at position 0. Row 0 is unused.

from libc.float cimport DBL_MAX
from libc.math cimport INFINITY
from libc.stdlib cimport free

from fysolve._kernels.common.costs cimport scale_gamma
from fysolve._kernels.common.padded_rows cimport (
    LANES, ZEROS, Lanes, greater, select_lanes, specialized
)
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.tree.semirings cimport MAX_WEIGHT, Real
from fysolve._kernels.tree.sentence cimport ALIGNMENT, align_pointer
from fysolve._kernels.tree.tree_weights cimport MarginalTask, exponentiate


cdef enum:
    MAX_BATCHED_WORDS = 36  # a longer sentence vectorizes well on its own


cdef struct LaneBatch:
    Py_ssize_t n  # the length of the longest sentence
    bint single_root
    Lanes* arcs
    # Each word's arcs at its elimination, the incoming ones divided by the pivot. Later, adjoints.
    Lanes* table
    Lanes* inverse_pivots
    Lanes* row
    Lanes* column


cdef inline Lanes mask_out_of_range(Lanes x, Lanes flags) noexcept nogil:
    return select_lanes(ZEROS + MAX_WEIGHT, x, flags, ZEROS)


cdef inline specialized multiply_strided(
    Lanes* out,
    const Lanes* factors,
    Py_ssize_t factor_stride,
    const Lanes* matrix,
    Py_ssize_t term_stride,
    Py_ssize_t entry_stride,
    Py_ssize_t term_count,
    Py_ssize_t count,
) noexcept nogil:
    """Set out[j] = Σₜ factors[t · factor_stride] · matrix[t · term_stride + j · entry_stride]."""
    cdef Lanes[4] sums
    cdef Py_ssize_t[4] entries
    cdef Py_ssize_t first, t, q
    for first in range(0, count, 4):
        for q in range(4):
            sums[q], entries[q] = ZEROS, min(first + q, count - 1)
        for t in range(term_count):
            for q in range(4):
                sums[q] = (
                    factors[t * factor_stride] * matrix[t * term_stride + entries[q] * entry_stride]
                    + sums[q]
                )
        for q in range(4):
            out[entries[q]] = sums[q]


cdef inline void load_arcs(LaneBatch batch, const MarginalTask* tasks, int count) noexcept nogil:
    cdef Py_ssize_t i, j, lane, word_count, size = batch.n + 1
    cdef double inverse_gamma = 1 / scale_gamma(tasks.gamma, 0.5)
    cdef const double* scores
    cdef Lanes* row
    cdef Lanes best
    for i in range(1, size):
        row = batch.arcs + i * size
        # The head of a padding word is position 1.
        for j in range(2, size):
            row[j] = ZEROS - INFINITY
        row[1] = ZEROS
        for lane in range(count):
            word_count = tasks[lane].sentence.n
            if i <= word_count:
                scores = tasks[lane].sentence.scores + (i - 1) * tasks.sentence.stride
                for j in range(word_count):
                    (<double*>(row + j + 1))[lane] = scores[j]
        best = ZEROS - DBL_MAX
        for j in range(1, size):
            best = greater(row[j], best)
        row[0] = row[i]
        for j in range(size):
            row[j] = (row[j] * 0.5 - best * 0.5) * inverse_gamma
    exponentiate(<Real*>(batch.arcs + size), batch.n * size * LANES)


cdef inline Lanes eliminate_words(LaneBatch batch) noexcept nogil:
    """Return 1 in the lanes whose pivots are large enough, and 0 in the others."""
    cdef Py_ssize_t j, k, size = batch.n + 1
    cdef Lanes pivot, solved = ZEROS + 1
    cdef Lanes* heads
    for k in range(batch.n, 0, -1):
        heads = batch.table + k * size
        multiply_strided(batch.row, heads + k + 1, 1, heads + size, size, 1, batch.n - k, k)
        multiply_strided(
            batch.column + 1,
            heads + size + k,
            size,
            batch.table + size + k + 1,
            1,
            size,
            batch.n - k,
            k - 1,
        )
        heads[0] = batch.row[0] + batch.arcs[k * size]
        pivot = ZEROS if batch.single_root and k > 1 else heads[0]
        for j in range(1, k):
            heads[j] = batch.row[j] + batch.arcs[k * size + j]
            pivot = pivot + heads[j]
            batch.table[j * size + k] = batch.column[j] + batch.arcs[j * size + k]
        batch.inverse_pivots[k] = pivot = (ZEROS + 1) / pivot
        for j in range(k):
            heads[j] = heads[j] * pivot
        solved = mask_out_of_range(pivot, mask_out_of_range(heads[0], solved))
    return solved


cdef inline void compute_adjoints(LaneBatch batch) noexcept nogil:
    cdef Py_ssize_t j, k, size = batch.n + 1
    cdef Lanes child_count
    cdef Lanes* heads
    batch.table[size], batch.table[size + 1] = batch.inverse_pivots[1], ZEROS
    for k in range(2, size):
        heads, child_count = batch.table + k * size, ZEROS
        multiply_strided(
            batch.row, batch.table + size + k, size, batch.table + size, size, 1, k - 1, k
        )
        multiply_strided(batch.column + 1, heads, 1, batch.table + size, 1, size, k, k - 1)
        for j in range(k):
            child_count = heads[j] * batch.row[j] + child_count
        for j in range(k):
            heads[j] = greater(ZEROS, (batch.row[j] + 1) - child_count) * batch.inverse_pivots[k]
        if batch.single_root:
            heads[0] = batch.row[0] * batch.inverse_pivots[k]
        heads[k] = ZEROS
        for j in range(1, k):
            batch.table[j * size + k] = batch.column[j]


cdef inline Lanes store_marginals(
    LaneBatch batch, const MarginalTask* tasks, int count, Lanes solved
) noexcept nogil:
    """Write the marginals. Return `solved`, with 0 where an adjoint is too large."""
    cdef Py_ssize_t i, j, lane, word_count, size = batch.n + 1
    cdef Lanes probability
    cdef Lanes* adjoints
    cdef double* marginals
    for i in range(1, size):
        adjoints = batch.table + i * size
        adjoints[i] = adjoints[0]
        for j in range(1, size):
            solved = mask_out_of_range(adjoints[j], solved)
            probability = batch.arcs[i * size + j] * adjoints[j]
            batch.row[j] = select_lanes(probability, ZEROS + 1, ZEROS + 1, probability)
        for lane in range(count):
            word_count = tasks[lane].sentence.n
            if i <= word_count:
                marginals = tasks[lane].marginals + (i - 1) * tasks.sentence.stride
                for j in range(word_count):
                    marginals[j] = (<double*>(batch.row + j + 1))[lane]
    return solved


cdef inline int run_batched_matrix_tree(
    const MarginalTask* tasks, int count, bint* solved
) except -1 nogil:
    """Write the marginals of up to LANES sentences, and mark those in range in `solved`."""
    cdef Py_ssize_t lane, n = 0
    for lane in range(count):
        n = max(n, tasks[lane].sentence.n)
    cdef Py_ssize_t size = n + 1
    cdef void* block = allocate(ALIGNMENT + (2 * size + 3) * size * sizeof(Lanes))
    cdef Lanes* arcs = <Lanes*>align_pointer(block)
    cdef Lanes* rows = arcs + 2 * size * size
    cdef bint single_root = tasks.sentence.single_root
    cdef LaneBatch batch = LaneBatch(
        n, single_root, arcs, arcs + size * size, rows, rows + size, rows + 2 * size
    )
    load_arcs(batch, tasks, count)
    cdef Lanes flags = eliminate_words(batch)
    compute_adjoints(batch)
    flags = store_marginals(batch, tasks, count, flags)
    for lane in range(count):
        solved[lane] = (<double*>&flags)[lane] != 0
    free(block)
    return 0
