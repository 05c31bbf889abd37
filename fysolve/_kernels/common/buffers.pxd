# Pointers to the data of NumPy arrays, with a memoryview's checks at a tenth of its cost.

cimport numpy as cnp
from libc.stdint cimport int64_t


cdef inline char* get_buffer(cnp.ndarray array, int dtype, Py_ssize_t size) except NULL:
    if not (
        array is not None
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), dtype)
        and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_SIZE(array) == size
    ):
        raise ValueError(
            f"array must be C-contiguous with size {size} and dtype "
            f"{cnp.PyArray_DescrFromType(dtype)}, got {array!r}"
        )
    return <char*> cnp.PyArray_DATA(array)


cdef inline double* get_doubles(array, Py_ssize_t size) except? NULL:
    """Return the data of a float64 array, or NULL if `array` is None."""
    return NULL if array is None else <double*> get_buffer(array, cnp.NPY_FLOAT64, size)


cdef inline int64_t* get_int64s(array, Py_ssize_t size) except NULL:
    return <int64_t*> get_buffer(array, cnp.NPY_INT64, size)


cdef inline cnp.ndarray make_zeros(Py_ssize_t size, int dtype):
    cdef cnp.npy_intp length = size
    return cnp.PyArray_ZEROS(1, &length, dtype, 0)


cdef inline cnp.ndarray make_matrix(Py_ssize_t rows, Py_ssize_t columns):
    """Return a float64 matrix of zeros."""
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)


cdef inline cnp.ndarray make_workspace(Py_ssize_t size):
    """Return an uninitialized float64 buffer. Reference counting frees it, even on an exception."""
    cdef cnp.npy_intp length = size
    return cnp.PyArray_EMPTY(1, &length, cnp.NPY_FLOAT64, 0)


cdef inline double* double_data(cnp.ndarray array) noexcept nogil:
    """Return the data pointer without validation, for an array that the kernel allocated."""
    return <double*> cnp.PyArray_DATA(array)


cdef inline int64_t* int64_data(cnp.ndarray array) noexcept nogil:
    """Return the data pointer without validation, for an array that the kernel allocated."""
    return <int64_t*> cnp.PyArray_DATA(array)
