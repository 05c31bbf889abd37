cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from fysolve._kernels.frank_wolfe.active_set cimport ActiveSet
from fysolve._kernels.frank_wolfe.vertex cimport Vertex


cdef struct Part:
    Py_ssize_t offset
    Py_ssize_t size
    const double* table  # the scores; instance b's are at row `index[b]`
    const int64_t* index


cdef class ActiveSetBatch:
    cdef readonly cnp.ndarray mu, gradient, diagonal, gain, low, high, n_iter, is_merged
    cdef tuple referenced_arrays
    cdef ActiveSet* sets
    cdef Part* parts
    cdef Py_ssize_t batch_size, d, n_parts

    cdef const int64_t* check_rows(self, rows) except NULL
    cdef void score_linear(self, Py_ssize_t b, Vertex* v) noexcept nogil
    cdef int set_candidate(
        self, Py_ssize_t b, const int32_t* index, const double* value, Py_ssize_t size
    ) except -1 nogil
    cdef void combine_linear_part(
        self, const ActiveSet* s, const double* weights, Py_ssize_t p, double* out
    ) noexcept nogil
