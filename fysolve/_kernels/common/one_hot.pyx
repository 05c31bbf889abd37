"""Conversion of labels to dense vertices."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from fysolve._kernels.common.buffers cimport get_buffer, get_int64s

cnp.import_array()


def add_ones(cnp.ndarray out not None, labels, Py_ssize_t stride, int sign=1):
    """Add `sign` to instance `b` of `out` at `j * stride + labels[b, j]`, skipping labels of -1."""
    cdef Py_ssize_t batch_size = len(out), width = labels.shape[1], b, j, index
    cdef Py_ssize_t size = cnp.PyArray_SIZE(out) // max(batch_size, 1)
    cdef bint is_single = cnp.PyArray_TYPE(out) == cnp.NPY_FLOAT32
    cdef char* data = get_buffer(
        out, cnp.NPY_FLOAT32 if is_single else cnp.NPY_FLOAT64, batch_size * size
    )
    cdef const int64_t* label = get_int64s(labels, batch_size * width)
    with nogil:
        for b in range(batch_size):
            for j in range(width):
                if label[b * width + j] < 0:
                    continue
                index = j * stride + label[b * width + j]
                if index >= size:
                    raise IndexError(
                        f"labels[{b}, {j}] must be less than {size - j * stride}, "
                        f"got {label[b * width + j]}"
                    )
                if is_single:
                    (<float*> data)[b * size + index] += sign
                else:
                    (<double*> data)[b * size + index] += sign
