# The max-plus recursion on a chain, for scores whose dynamic range exceeds float64 precision.
#
# A sum is stored in three doubles, so that a large term neither overflows nor absorbs small ones.
# The order of operations recovers the rounding errors: sums must not be reassociated.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

cimport fysolve._kernels.chain.trellis as trellis
from fysolve._kernels.chain.trellis cimport ChainBatch
from fysolve._kernels.common.padded_rows cimport (
    LANES, ZEROS, ZERO_INDICES, Indices, Lanes, select_indices, select_lanes
)
from fysolve._kernels.common.runtime cimport allocate


cdef struct CompensatedSums:
    # One per lane. Unlike `TripleDouble` in costs.pxd it is never normalized: it is branch-free.
    Lanes high  # -inf for a sum with a forbidden term
    Lanes middle  # the rounding errors of `high`
    Lanes low  # those of `middle`


cdef struct CompensatedRecursion:
    # Rows of `width` values, with the row count first in each comment. Free only `values`.
    CompensatedSums* values  # n: the score of the prefixes that end in each tag
    CompensatedSums* best  # 1: the maximum over those prefixes, after the transition to each tag
    int64_t* backpointers  # 1: the first tag that attains that maximum
    double* matrix  # m: the transitions at `loaded_offset` in the table
    double* unary  # 1
    Py_ssize_t loaded_offset


cdef inline double get_scale() noexcept nogil:
    """Return 2⁴⁰, the divisor of all terms, so that as many of any magnitude cannot overflow."""
    return 1099511627776.0


cdef inline Lanes _compute_rounding_error(Lanes a, Lanes b, Lanes total) noexcept nogil:
    """Return a + b − total exactly, where `total` is their rounded sum (Knuth's two-sum)."""
    cdef Lanes rounded_b = total - a
    return (a - (total - rounded_b)) + (b - rounded_b)


cdef inline CompensatedSums _add_score(CompensatedSums a, Lanes score) noexcept nogil:
    cdef Lanes term = score * (1 / get_scale()), high = a.high + term
    cdef Lanes error = _compute_rounding_error(a.high, term, high), middle = a.middle + error
    return CompensatedSums(high, middle, a.low + _compute_rounding_error(a.middle, error, middle))


cdef inline Lanes _compute_difference(CompensatedSums a, CompensatedSums b) noexcept nogil:
    """Return (a − b) / `get_scale()` with small relative error, or NaN if either is forbidden."""
    cdef Lanes middle = a.middle - b.middle
    return ((a.high - b.high) + middle) + (
        _compute_rounding_error(a.middle, -b.middle, middle) + (a.low - b.low)
    )


cdef inline CompensatedSums _broadcast_entry(
    const CompensatedSums* row, Py_ssize_t i
) noexcept nogil:
    """Return entry `i` of `row` in every lane."""
    cdef const double* x = <const double*> (row + i // LANES) + i % LANES
    return CompensatedSums(x[0] - ZEROS, x[LANES] - ZEROS, x[2 * LANES] - ZEROS)


cdef inline int begin_instance(
    const ChainBatch* chain, CompensatedRecursion* state
) except -1 nogil:
    """Initialize the first position. `state.values` must be NULL before the first instance."""
    cdef Py_ssize_t vector_count = chain.width // LANES
    if state.values == NULL:
        state.values = <CompensatedSums*> allocate(
            (3 * chain.n + chain.m + 5) * chain.width * sizeof(double)
        )
        state.best = state.values + chain.n * vector_count
        state.backpointers = <int64_t*> (state.best + vector_count)
        state.unary = <double*> (state.backpointers + chain.width)
        state.matrix, state.loaded_offset = state.unary + chain.width, -1
    memset(state.best, 0, vector_count * sizeof(CompensatedSums))
    return 0


cdef inline void add_unary_scores(
    const ChainBatch* chain, CompensatedRecursion* state, Py_ssize_t k, const double* increments
) noexcept nogil:
    """Set the values at `k` to `best` plus the unary scores, plus `increments` unless NULL."""
    cdef Py_ssize_t v, vector_count = chain.width // LANES
    cdef CompensatedSums* values = state.values + k * vector_count
    trellis.load_row(chain, chain.unary, trellis.get_node_offset(chain, k), 0, state.unary)
    for v in range(vector_count):
        values[v] = _add_score(state.best[v], (<Lanes*> state.unary)[v])
        if increments != NULL:
            values[v] = _add_score(values[v], (<const Lanes*> increments)[v])


cdef inline int maximize_transitions(
    ChainBatch* chain, CompensatedRecursion* state, Py_ssize_t k
) except -1 nogil:
    """Set `best` and `backpointers`, and return whether any next tag is reachable from `k`.

    All transitions from the last position have a score of 0.
    """
    cdef Py_ssize_t i, v, vector_count = chain.width // LANES
    cdef CompensatedSums value, candidate, best
    cdef Lanes difference, minus_inf = ZEROS - INFINITY
    cdef Indices* backpointers = <Indices*> state.backpointers
    if k == chain.length - 1:
        memset(state.matrix, 0, chain.m * chain.width * sizeof(double))
        state.loaded_offset = -1
    elif state.loaded_offset != trellis.get_edge_offset(chain, k):
        state.loaded_offset = trellis.get_edge_offset(chain, k)
        trellis.load_matrix(chain, chain.table, state.loaded_offset, -INFINITY, state.matrix)
    for v in range(vector_count):
        state.best[v], backpointers[v] = CompensatedSums(minus_inf, ZEROS, ZEROS), ZERO_INDICES
    for i in range(chain.m):
        value = _broadcast_entry(state.values + k * vector_count, i)
        for v in range(vector_count):
            candidate = _add_score(value, (<Lanes*> state.matrix)[i * vector_count + v])
            best = state.best[v]
            difference = select_lanes(
                best.high,
                minus_inf,
                _compute_difference(candidate, best),
                candidate.high - best.high,
            )
            state.best[v].high = select_lanes(difference, ZEROS, candidate.high, best.high)
            state.best[v].middle = select_lanes(difference, ZEROS, candidate.middle, best.middle)
            state.best[v].low = select_lanes(difference, ZEROS, candidate.low, best.low)
            backpointers[v] = select_indices(difference, ZEROS, ZERO_INDICES + i, backpointers[v])
    trellis.record_work(chain, 20)
    for i in range(chain.m):
        if (<double*> (state.best + i // LANES))[i % LANES] > -INFINITY:
            return True
    return False


cdef inline void compute_score_gaps(
    const ChainBatch* chain, const CompensatedRecursion* state, Py_ssize_t k, double* out
) noexcept nogil:
    """Set `out[i, j]` to the suboptimality of tag i as predecessor of j, over `get_scale()`.

    It is +inf for a forbidden pair. Call this after `maximize_transitions`.
    """
    cdef Py_ssize_t i, v, vector_count = chain.width // LANES
    cdef CompensatedSums value
    cdef Lanes difference
    for i in range(chain.m):
        value = _broadcast_entry(state.values + k * vector_count, i)
        for v in range(vector_count):
            difference = _compute_difference(
                state.best[v], _add_score(value, (<Lanes*> state.matrix)[i * vector_count + v])
            )
            difference = select_lanes(ZEROS, difference, ZEROS, difference)
            (<Lanes*> out)[i * vector_count + v] = select_lanes(
                ZEROS + INFINITY, difference, difference, ZEROS + INFINITY
            )
