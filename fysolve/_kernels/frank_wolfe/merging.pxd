# Replacing groups of vertices by their weighted means, which leaves μ unchanged.

from libc.stdint cimport int32_t, int64_t

from fysolve._kernels.frank_wolfe.active_set cimport ActiveSet
from fysolve._kernels.frank_wolfe.vertex cimport Vertex, clear, fill, get_entry


cdef struct MergeWorkspace:
    # Each array has one entry for each coordinate of the concatenated parts.
    Py_ssize_t size
    double* sums  # all 0 between calls
    double* value
    int32_t* index


cdef inline int merge_group(
    ActiveSet* s, const int64_t* members, Py_ssize_t member_count, double low, double high,
    MergeWorkspace* work
) except -1 nogil:
    """Replace the first member by the group's mean, and free the others.

    `low` and `high` bound the first part's coordinates, which rounding must not exceed.
    """
    cdef Py_ssize_t j, t, size = 0
    cdef double total = 0, linear = 0, linear_error = 0, fraction
    cdef Vertex merged
    cdef Vertex* v
    for j in range(member_count):
        total += s.weights[members[j]]
    for j in range(member_count):
        v = &s.vertices[members[j]]
        fraction = s.weights[members[j]] / total if total > 0 else 1.0 / member_count
        linear += fraction * v.linear
        linear_error += fraction * v.linear_error
        for t in range(v.size):
            work.sums[v.index[t]] += fraction * get_entry(v, t)
    for t in range(work.size):
        if work.sums[t] != 0:
            work.index[size] = t
            work.value[size] = min(max(work.sums[t], low), high) if t < s.d else work.sums[t]
            work.sums[t] = 0
            size += 1
    fill(&merged, work.index, work.value, size, s.d)
    merged.linear, merged.linear_error, merged.origin_product = linear, linear_error, 0
    for j in range(member_count):
        clear(&s.vertices[members[j]])
    s.vertices[members[0]], s.weights[members[0]] = merged, total
    return 0


cdef inline void remove_freed_vertices(ActiveSet* s) noexcept nogil:
    cdef Py_ssize_t j, retained_count = 0
    for j in range(s.count):
        if s.vertices[j].index != NULL:
            s.vertices[retained_count], s.weights[retained_count] = s.vertices[j], s.weights[j]
            retained_count += 1
    s.count = retained_count
