# The coordinates that are nonzero in any vertex that an instance has received. All others are 0 in
# μ, so a pass over a small support replaces a pass over all d coordinates.

from libc.stdint cimport int32_t, uint8_t
from libc.stdlib cimport free

from fysolve._kernels.common.runtime cimport allocate, allocate_zeros
from fysolve._kernels.frank_wolfe.vertex cimport Vertex


cdef enum:
    # Indexed access takes about this many times as long as a vectorized pass, for each coordinate.
    INDEXING_COST = 8
    MIN_DIMENSION = 2048


cdef struct Support:
    int32_t* index  # NULL if the support is not tracked
    uint8_t* is_member
    Py_ssize_t size
    Py_ssize_t capacity


cdef inline int start_tracking(Support* support, Py_ssize_t d) except -1 nogil:
    if d >= MIN_DIMENSION:
        support.capacity = d // INDEXING_COST
        support.is_member = <uint8_t*> allocate_zeros(d)
        support.index = <int32_t*> allocate(support.capacity * sizeof(int32_t))
    return 0


cdef inline void stop_tracking(Support* support) noexcept nogil:
    free(support.index)
    free(support.is_member)
    support.index, support.is_member, support.size = NULL, NULL, 0


cdef inline void extend_support(Support* support, const Vertex* v) noexcept nogil:
    """Add the coordinates of `v`, or stop tracking if they exceed the capacity."""
    cdef Py_ssize_t t
    for t in range(v.first_size if support.index != NULL else 0):
        if not support.is_member[v.index[t]]:
            if support.size == support.capacity:
                stop_tracking(support)
                return
            support.is_member[v.index[t]] = True
            support.index[support.size] = v.index[t]
            support.size += 1
