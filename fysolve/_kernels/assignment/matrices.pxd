# A batch of score matrices `(B, n, m)`, loaded one at a time with the shorter side as the rows.
#
# The scores are C-contiguous float64. `lengths` is None, or C-contiguous int64 `(B, 2)`: the top
# left submatrix of each instance that is not padding.

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free

cimport fysolve._kernels.assignment.matching as matching
cimport fysolve._kernels.assignment.cost_scaling as cost_scaling
from fysolve._kernels.assignment.matching cimport Matching
from fysolve._kernels.assignment.cost_scaling cimport Layers
from fysolve._kernels.common.runtime cimport allocate


cdef struct Batch:
    const double* scores
    const int64_t* lengths
    Py_ssize_t n, m
    Matching matching
    bint is_transposed  # whether the current instance has more rows than columns
    # Allocated on first use.
    double* transpose
    double* layer_block
    Layers layers


cdef inline int init_batch(
    Batch* batch, cnp.ndarray scores, cnp.ndarray lengths, bint partial
) except -1:
    cdef int ndim = cnp.PyArray_NDIM(scores)
    batch.scores = <const double*> cnp.PyArray_DATA(scores)
    batch.lengths = NULL if lengths is None else <int64_t*> cnp.PyArray_DATA(lengths)
    batch.n, batch.m = cnp.PyArray_DIM(scores, ndim - 2), cnp.PyArray_DIM(scores, ndim - 1)
    batch.transpose = batch.layer_block = batch.layers.excess = NULL
    batch.matching.partial = partial
    return matching.allocate_buffers(&batch.matching, min(batch.n, batch.m), max(batch.n, batch.m))


cdef inline void free_batch(Batch* batch) noexcept nogil:
    matching.free_buffers(&batch.matching)
    free(batch.transpose)
    free(batch.layer_block)


cdef inline void transpose_matrix(
    const double* matrix, Py_ssize_t n, Py_ssize_t m, Py_ssize_t stride, double* out
) noexcept nogil:
    cdef Py_ssize_t i, j, block
    for block in range(0, n, 32):
        for j in range(m):
            for i in range(block, min(block + 32, n)):
                out[j * n + i] = matrix[i * stride + j]


cdef inline void set_instance_size(Batch* batch, Py_ssize_t b) noexcept nogil:
    """Set the matching's size to that of instance `b`."""
    cdef Py_ssize_t n = batch.lengths[2 * b] if batch.lengths else batch.n
    cdef Py_ssize_t m = batch.lengths[2 * b + 1] if batch.lengths else batch.m
    batch.matching.n, batch.matching.m, batch.is_transposed = min(n, m), max(n, m), n > m


cdef inline int load_instance(Batch* batch, Py_ssize_t b) except -1 nogil:
    """Point the matching at instance `b`."""
    cdef Matching* a = &batch.matching
    cdef Py_ssize_t i
    set_instance_size(batch, b)
    a.scores, a.stride = batch.scores + b * batch.n * batch.m, batch.m
    for i in range(a.n):
        a.unmatched_score[i] = 0
    if batch.is_transposed:
        if not batch.transpose:
            batch.transpose = <double*> allocate(batch.n * batch.m * sizeof(double))
        transpose_matrix(a.scores, a.m, a.n, batch.m, batch.transpose)
        a.scores, a.stride = batch.transpose, a.m
    return 0


cdef inline int solve_by_cost_scaling(Batch* batch, double resolution) except -1 nogil:
    """Solve the loaded instance. `layers.excess` may already point to storage for three layers."""
    cdef Layers* layers = &batch.layers
    cdef Py_ssize_t size = cost_scaling.get_layer_size(batch.n, batch.m)
    if not layers.excess:
        layers.excess = batch.layer_block = <double*> allocate(3 * size * sizeof(double))
    layers.integer, layers.remainder = layers.excess + size, layers.excess + 2 * size
    return cost_scaling.solve_in_stages(&batch.matching, layers, resolution)
