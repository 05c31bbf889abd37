# A batch of chains, processed one instance at a time without its padded positions.
#
# `k` indexes the unpadded positions, and edge `k` connects position `k` to `k + 1`.

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uintptr_t

from fysolve._kernels.common.buffers cimport get_buffer, get_int64s
from fysolve._kernels.common.padded_rows cimport LANES, pad_size
from fysolve._kernels.common.runtime cimport allocate, check_interrupt


cdef struct FloatBuffer:
    char* data
    Py_ssize_t size
    bint is_float32  # otherwise float64


cdef struct ChainBatch:
    Py_ssize_t batch_size, n, m
    Py_ssize_t width  # m, rounded up to a multiple of LANES
    Py_ssize_t edge_stride  # between the transitions of adjacent positions: 0 if they are shared
    Py_ssize_t table_size  # the number of transition scores of one instance
    FloatBuffer unary, table
    const int64_t* table_indices
    const uint8_t* padding_mask  # NULL if no position is padded
    Py_ssize_t work_count  # since the last interrupt check

    # The selected instance.
    Py_ssize_t b, length
    Py_ssize_t* positions  # the unpadded ones


cdef inline FloatBuffer as_float_buffer(cnp.ndarray array, Py_ssize_t size) except *:
    cdef bint is_float32 = cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
    cdef char* data = get_buffer(array, cnp.NPY_FLOAT32 if is_float32 else cnp.NPY_FLOAT64, size)
    return FloatBuffer(data, size, is_float32)


cdef inline int init_batch(
    ChainBatch* chain,
    cnp.ndarray unary,
    transitions,
    padding_mask,
    Py_ssize_t start,
    Py_ssize_t stop,
) except -1:
    """Initialize `chain` from `(B, n, m)` scores, `(table, table_indices)`, and a mask or None."""
    cdef cnp.ndarray table, table_indices
    table, table_indices = transitions
    if unary.ndim != 3 or table.ndim < 3 or not 0 <= start <= stop <= unary.shape[0]:
        raise ValueError(
            "expected unary.ndim == 3, table.ndim >= 3 and 0 <= start <= stop <= len(unary)"
        )
    chain.batch_size, chain.n, chain.m = unary.shape[0], unary.shape[1], unary.shape[2]
    chain.width, chain.work_count = pad_size(chain.m), 0
    chain.edge_stride = chain.m * chain.m if table.ndim == 4 else 0
    chain.table_size = (
        chain.edge_stride * max(chain.n - 1, 0) if chain.edge_stride else chain.m * chain.m
    )
    chain.unary = as_float_buffer(unary, chain.batch_size * chain.n * chain.m)
    chain.table = as_float_buffer(table, table.shape[0] * chain.table_size)
    chain.table_indices = get_int64s(table_indices, chain.batch_size)
    chain.padding_mask = NULL
    if padding_mask is not None:
        chain.padding_mask = <uint8_t*> get_buffer(
            padding_mask, cnp.NPY_BOOL, chain.batch_size * chain.n
        )
    return 0


cdef inline double* allocate_workspace(
    ChainBatch* chain, Py_ssize_t double_count
) except NULL nogil:
    """Allocate `chain.positions` and a cache-aligned workspace. Free only `chain.positions`."""
    chain.positions = <Py_ssize_t*> allocate(
        chain.n * sizeof(Py_ssize_t) + (double_count + 8) * sizeof(double)
    )
    cdef char* end = <char*> (chain.positions + chain.n)
    return <double*> (end + (-<uintptr_t> end & 63))


cdef inline void select_instance(ChainBatch* chain, Py_ssize_t b) noexcept nogil:
    cdef Py_ssize_t t, n = chain.n, length = 0
    if chain.padding_mask == NULL:
        length = n
        for t in range(n):
            chain.positions[t] = t
    else:
        for t in range(n):
            chain.positions[length] = t
            length += not chain.padding_mask[b * n + t]
    chain.b, chain.length = b, length


cdef inline int record_work(ChainBatch* chain, Py_ssize_t cost) except -1 nogil:
    """Count one position's work, at `cost` per transition, and check for interrupts when due."""
    chain.work_count += cost * (chain.m * chain.width + 100)
    if chain.work_count > 200_000_000:
        chain.work_count = 0
        check_interrupt()
    return 0


cdef inline Py_ssize_t get_node_offset(const ChainBatch* chain, Py_ssize_t k) noexcept nogil:
    """Return the offset of position `k` in an array with the shape of the unary scores."""
    return (chain.b * chain.n + chain.positions[k]) * chain.m


cdef inline Py_ssize_t get_edge_offset(const ChainBatch* chain, Py_ssize_t k) noexcept nogil:
    """Return the offset of edge `k` in the transition table."""
    return chain.table_indices[chain.b] * chain.table_size + chain.positions[k] * chain.edge_stride


cdef inline double load_scalar(FloatBuffer x, Py_ssize_t offset) noexcept nogil:
    return (<float*> x.data)[offset] if x.is_float32 else (<double*> x.data)[offset]


cdef inline void convert_to_doubles(
    FloatBuffer x, Py_ssize_t offset, Py_ssize_t size, double* out
) noexcept nogil:
    cdef Py_ssize_t j
    if x.is_float32:
        for j in range(size):
            out[j] = (<float*> x.data)[offset + j]
    else:
        for j in range(size):
            out[j] = (<double*> x.data)[offset + j]


cdef inline void load_row(
    const ChainBatch* chain, FloatBuffer x, Py_ssize_t offset, double fill_value, double* row
) noexcept nogil:
    """Copy m values into a row, and fill its padding with `fill_value`."""
    cdef Py_ssize_t j
    for j in range(LANES):
        row[chain.width - LANES + j] = fill_value
    convert_to_doubles(x, offset, chain.m, row)


cdef inline void load_matrix(
    const ChainBatch* chain, FloatBuffer x, Py_ssize_t offset, double fill_value, double* matrix
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(chain.m):
        load_row(chain, x, offset + i * chain.m, fill_value, matrix + i * chain.width)


cdef inline void store_row(
    const ChainBatch* chain, const double* row, FloatBuffer x, Py_ssize_t offset
) noexcept nogil:
    cdef Py_ssize_t j
    if x.is_float32:
        for j in range(chain.m):
            (<float*> x.data)[offset + j] = <float> row[j]
    else:
        for j in range(chain.m):
            (<double*> x.data)[offset + j] = row[j]
