"""Scores at the first and last unpadded position of each chain."""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport uint8_t

from fysolve._kernels.chain.trellis cimport FloatBuffer, as_float_buffer, load_scalar
from fysolve._kernels.common.buffers cimport get_buffer

cnp.import_array()


cdef inline void store_scalar(FloatBuffer x, Py_ssize_t offset, double value) noexcept nogil:
    if x.is_float32:
        (<float*> x.data)[offset] = <float> value
    else:
        (<double*> x.data)[offset] = value


cdef const uint8_t* get_mask_data(padding_mask, Py_ssize_t size) except? NULL:
    if padding_mask is None:
        return NULL
    return <uint8_t*> get_buffer(padding_mask, cnp.NPY_BOOL, size)


cdef inline Py_ssize_t find_boundary_position(
    const uint8_t* padding_mask, Py_ssize_t b, Py_ssize_t n, bint is_last
) noexcept nogil:
    """Return the flat index of the first or last unpadded position of chain `b`, or -1."""
    cdef Py_ssize_t k, t
    for k in range(n):
        t = b * n + (n - 1 - k if is_last else k)
        if padding_mask == NULL or not padding_mask[t]:
            return t
    return -1


def add_boundary_scores(cnp.ndarray unary not None, padding_mask, start, end):
    """Add `start` and `end`, `(m,)` or `(B, m)`, to `unary` `(B, n, m)` in place.

    Returns the maximum magnitude of the finite sums, before rounding to the dtype of `unary`.
    """
    cdef Py_ssize_t size = unary.shape[0], n = unary.shape[1], m = unary.shape[2], b, t, j, side
    cdef Py_ssize_t stride = m if cnp.PyArray_NDIM(<cnp.ndarray?> start) == 2 else 0
    cdef FloatBuffer out = as_float_buffer(unary, size * n * m)
    cdef FloatBuffer[2] boundaries
    cdef const uint8_t* mask_data = get_mask_data(padding_mask, size * n)
    cdef double total, max_magnitude = 0
    boundaries[0] = as_float_buffer(start, size * m if stride else m)
    boundaries[1] = as_float_buffer(end, size * m if stride else m)
    for b in range(size):
        for side in range(2):
            t = find_boundary_position(mask_data, b, n, side)
            for j in range(m if t >= 0 else 0):
                total = load_scalar(out, t * m + j) + load_scalar(boundaries[side], b * stride + j)
                store_scalar(out, t * m + j, total)
                if max_magnitude < fabs(total) < INFINITY:
                    max_magnitude = fabs(total)
    return max_magnitude


def gather_boundary_rows(cnp.ndarray unary not None, padding_mask):
    """Return the first and the last unpadded rows `(B, m)` of `unary`, or zeros if none exist."""
    cdef Py_ssize_t size = unary.shape[0], n = unary.shape[1], m = unary.shape[2], b, t, j, side
    cdef FloatBuffer source = as_float_buffer(unary, size * n * m), out
    cdef const uint8_t* mask_data = get_mask_data(padding_mask, size * n)
    boundaries = []
    for side in range(2):
        boundaries.append(cnp.PyArray_ZEROS(2, [size, m], cnp.PyArray_TYPE(unary), 0))
        out = as_float_buffer(boundaries[side], size * m)
        for b in range(size):
            t = find_boundary_position(mask_data, b, n, side)
            for j in range(m if t >= 0 else 0):
                store_scalar(out, b * m + j, load_scalar(source, t * m + j))
    return boundaries
