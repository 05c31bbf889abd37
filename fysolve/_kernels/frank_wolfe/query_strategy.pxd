# Two alternatives to the standard oracle query θ − u, which find better vertices.
#
# Penalized: under an entropy a dense solution has curvatures of all magnitudes, and the best vertex
# often allows only a very small step. Penalizing each coordinate by its curvature saves over half
# of the oracle calls.
#
# Smoothed: where the linear parts are small relative to Ω, the solve is column generation for a
# linear program, whose dual iterates oscillate. Querying near the best dual point so far (Wentges
# smoothing) saves up to 90% of the oracle calls.

from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy

from fysolve._kernels.frank_wolfe.active_set cimport ActiveSet
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.frank_wolfe.vertex cimport get_entry


cdef enum QueryType:
    STANDARD
    PENALIZED
    SMOOTHED


cdef struct QueryStrategy:
    QueryType query  # of the current iteration
    int penalized_calls  # remaining before the next standard query
    double penalty
    double last_gain
    double* center  # the stability center: the dual point with the best bound on the model
    double center_bound  # that bound, on the scale of the set's `progress`
    double smoothing  # the center's weight in the queried dual point
    int misprice_count  # grows while smoothed queries find no improving vertex


cdef inline bint is_oscillating(const ActiveSet* s) noexcept nogil:
    return s.drop_count > 50 + s.count


cdef inline double get_center_weight(const QueryStrategy* strategy) noexcept nogil:
    return 1 - (strategy.misprice_count + 1) * (1 - strategy.smoothing)


cdef inline void end_smoothing(QueryStrategy* strategy) noexcept nogil:
    """Make the next query a standard one, since only that can terminate the solve."""
    if strategy.query == SMOOTHED:
        strategy.misprice_count = 1000


cdef inline QueryType choose_query(
    const QueryStrategy* strategy, const ActiveSet* s
) noexcept nogil:
    if is_oscillating(s):
        return SMOOTHED if strategy.center != NULL and get_center_weight(strategy) > 0 else STANDARD
    return PENALIZED if strategy.penalized_calls else STANDARD


cdef inline void write_dual(
    const QueryStrategy* strategy, const ActiveSet* s, double* out
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double weight = get_center_weight(strategy)
    memcpy(out, s.gradient, s.d * sizeof(double))
    for i in range(s.d if strategy.query == PENALIZED else 0):
        out[i] += strategy.penalty * sqrt(s.diagonal[i])
    for i in range(s.d if strategy.query == SMOOTHED else 0):
        out[i] += weight * (strategy.center[i] - out[i])


cdef inline double compute_residual(const ActiveSet* s, const double* dual) noexcept nogil:
    """Approximate Q(μ) + Q*(dual) − ⟨dual, μ⟩ with the diagonal of the Hessian."""
    cdef Py_ssize_t i
    cdef double total = 0
    for i in range(s.d):
        total += (dual[i] - s.gradient[i]) ** 2 / (s.gamma if s.diagonal == NULL else s.diagonal[i])
    return total / 2


cdef inline int update_smoothing(
    QueryStrategy* strategy, const ActiveSet* s, const double* dual, double query_gain, double gain
) except -1 nogil:
    """Update the smoothing from a vertex that gains `query_gain` at `dual` and `gain` at u."""
    if not is_oscillating(s):
        strategy.center_bound, strategy.smoothing, strategy.misprice_count = INFINITY, 0.7, 0
        return 0
    cdef double distance = compute_residual(s, dual), bound = s.progress + query_gain + distance
    if strategy.query == SMOOTHED and not strategy.misprice_count:
        # Reduce the center's weight if the bound still decreases towards u.
        if query_gain - gain + 2 * distance > 0:
            strategy.smoothing = max(strategy.smoothing - 0.03, 0.05)
        else:
            strategy.smoothing = min(strategy.smoothing + 0.06 * (1 - strategy.smoothing), 0.99)
    if strategy.center == NULL:
        strategy.center = <double*> allocate(s.d * sizeof(double))
    if bound < strategy.center_bound or strategy.center_bound < s.progress:
        strategy.center_bound = bound
        memcpy(strategy.center, dual, s.d * sizeof(double))
    return 0


cdef inline bint accept_candidate(
    QueryStrategy* strategy, const ActiveSet* s, double gain, double min_gain, bint is_dense
) noexcept nogil:
    """Return whether to add the candidate, and update the state for the next query."""
    cdef bint is_improving = (
        gain > min_gain and (strategy.query != PENALIZED or gain > 0.1 * strategy.last_gain)
    )
    cdef Py_ssize_t i
    cdef double length = 0
    strategy.misprice_count = (
        2 * strategy.misprice_count + 1 if strategy.query == SMOOTHED and not is_improving else 0
    )
    for i in range(s.candidate.first_size if is_improving and is_dense else 0):
        length += get_entry(&s.candidate, i) * sqrt(s.diagonal[s.candidate.index[i]])
    if length > 0:
        strategy.penalized_calls = (
            strategy.penalized_calls - 1 if strategy.query == PENALIZED else 9
        )
        strategy.last_gain, strategy.penalty = gain, 0.7 * gain / length
    else:
        strategy.penalized_calls = 0
    return is_improving
