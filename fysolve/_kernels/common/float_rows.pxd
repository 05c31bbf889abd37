# Access to float32 or float64 matrices, for kernels that process one row at a time in float64.

cimport numpy as cnp
from libc.string cimport memcpy

from fysolve._kernels.common.buffers cimport get_buffer

cdef enum:
    TILE = 512


cdef struct Rows:
    void* data  # NULL if the array is None
    Py_ssize_t width
    bint is_single


# Up to TILE adjacent entries for elementwise operations: several short rows, or part of a long one.
cdef struct Tile:
    Py_ssize_t offset
    Py_ssize_t row
    Py_ssize_t rows
    Py_ssize_t width


cdef inline Rows get_rows(cnp.ndarray array, Py_ssize_t size, Py_ssize_t width) except *:
    """Return a view of `array`, which is None or has at least `size` rows."""
    if array is None:
        return Rows(NULL, width, False)
    cdef bint is_single = cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
    cdef int dtype = cnp.NPY_FLOAT32 if is_single else cnp.NPY_FLOAT64
    return Rows(
        get_buffer(array, dtype, max(size * width, cnp.PyArray_SIZE(array))), width, is_single
    )


cdef inline Rows slice_flat(Rows rows, Py_ssize_t offset, Py_ssize_t n) noexcept nogil:
    """Return the `n` entries from flat index `offset` as one row."""
    return Rows(<char*> rows.data + offset * (4 if rows.is_single else 8), n, rows.is_single)


cdef inline bint advance_tile(Tile* tile, Py_ssize_t stop, Py_ssize_t d) noexcept nogil:
    """Advance `tile`, and return whether it is before row `stop`.

    The initial value is `Tile(start * d, 0, 0, 0)`.
    """
    tile.offset += tile.rows * tile.width
    tile.row = tile.offset // d
    tile.rows = min(max(TILE // d, 1), stop - tile.row)
    tile.width = min(d - tile.offset % d, <Py_ssize_t> TILE)
    return tile.row < stop


cdef inline void add_rows(Tile tile, const double* terms, double* sums) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(tile.rows):
        sums[tile.row + j] += sum_in_lanes(terms + j * tile.width, tile.width)


cdef inline const double* read_row(Rows rows, Py_ssize_t b, double* workspace) noexcept nogil:
    """Return row `b` in float64. A float32 row is converted into `workspace`."""
    cdef Py_ssize_t i
    if not rows.is_single:
        return <const double*> rows.data + b * rows.width
    cdef const float* row = <const float*> rows.data + b * rows.width
    for i in range(rows.width):
        workspace[i] = row[i]
    return workspace


cdef inline double* get_output_row(Rows rows, Py_ssize_t b, double* workspace) noexcept nogil:
    """Return the output buffer for `write_row`: row `b` itself, or `workspace` in float32."""
    return workspace if rows.is_single else <double*> rows.data + b * rows.width


cdef inline void write_row(Rows rows, Py_ssize_t b, const double* values) noexcept nogil:
    cdef Py_ssize_t i, offset = b * rows.width
    if rows.is_single:
        for i in range(rows.width):
            (<float*> rows.data)[offset + i] = <float> values[i]
    elif values != <double*> rows.data + offset:
        memcpy(<double*> rows.data + offset, values, rows.width * sizeof(double))


cdef inline double sum_in_lanes(const double* x, Py_ssize_t n) noexcept nogil:
    """Return Σ x, summed in a fixed order that vectorizes without reassociation."""
    cdef double lanes[8]
    cdef double remainder = 0
    cdef Py_ssize_t i, j, vector_end = n - n % 8
    for j in range(8):
        lanes[j] = 0
    for i in range(0, vector_end, 8):
        for j in range(8):
            lanes[j] += x[i + j]
    for i in range(vector_end, n):
        remainder += x[i]
    for j in range(4):
        lanes[j] += lanes[j + 4]
    return remainder + ((lanes[0] + lanes[2]) + (lanes[1] + lanes[3]))
