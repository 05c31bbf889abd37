# Arithmetic on rows of doubles that are padded to whole vectors.
#
# Compilers keep neither a running maximum of doubles nor a block of sums in registers unless they
# are given a vector type.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset


cdef extern from *:
    """
    #if defined(__AVX512F__)
    #define FY_LANES 8
    #elif defined(__AVX__)
    #define FY_LANES 4
    #else
    #define FY_LANES 2
    #endif
    typedef double fy_lanes __attribute__((vector_size(8 * FY_LANES), aligned(8), may_alias));
    typedef int64_t fy_indices __attribute__((vector_size(8 * FY_LANES), aligned(8), may_alias));
    __attribute__((unused))
    static inline fy_lanes fy_greater(fy_lanes a, fy_lanes b) {
        fy_lanes result;
        for (int k = 0; k < FY_LANES; k++) result[k] = a[k] > b[k] ? a[k] : b[k];
        return result;
    }
    static inline fy_indices fy_select_indices(
        fy_lanes a, fy_lanes b, fy_indices yes, fy_indices no
    ) {
        fy_indices mask = (fy_indices) (a > b);
        return (mask & yes) | (~mask & no);
    }
    __attribute__((unused))
    static inline fy_lanes fy_select_lanes(fy_lanes a, fy_lanes b, fy_lanes yes, fy_lanes no) {
        return (fy_lanes) fy_select_indices(a, b, (fy_indices) yes, (fy_indices) no);
    }
    #define FY_SPECIALIZED __attribute__((always_inline)) void
    """
    enum: LANES "FY_LANES"
    ctypedef double Lanes "fy_lanes"
    ctypedef long Indices "fy_indices"
    const Lanes ZEROS "((fy_lanes){0})"
    const Indices ZERO_INDICES "((fy_indices){0})"
    Lanes greater "fy_greater"(Lanes a, Lanes b) noexcept nogil
    # In each lane, `if_true if a > b else if_false`.
    Lanes select_lanes "fy_select_lanes"(
        Lanes a, Lanes b, Lanes if_true, Lanes if_false
    ) noexcept nogil
    Indices select_indices "fy_select_indices"(
        Lanes a, Lanes b, Indices if_true, Indices if_false
    ) noexcept nogil
    # A void return type that forces inlining, so that constant arguments are propagated.
    ctypedef void specialized "FY_SPECIALIZED"


cdef inline Py_ssize_t pad_size(Py_ssize_t size) noexcept nogil:
    return (size + LANES - 1) // LANES * LANES


cdef inline double _combine(double a, double b, bint is_max) noexcept nogil:
    return max(a, b) if is_max else a + b


cdef inline double _reduce_lanes(Lanes lanes, bint is_max) noexcept nogil:
    """Return the sum or maximum of the lanes. Constant loop bounds keep them in registers."""
    cdef double* x = <double*> &lanes
    cdef int k
    if LANES == 8:
        for k in range(4):
            x[k] = _combine(x[k], x[k + 4], is_max)
    if LANES >= 4:
        for k in range(2):
            x[k] = _combine(x[k], x[k + 2], is_max)
    return _combine(x[0], x[1], is_max)


cdef inline double sum_lanes(Lanes lanes) noexcept nogil:
    """Return the sum of the lanes."""
    return _reduce_lanes(lanes, False)


cdef inline double row_sum(const double* row, Py_ssize_t width) noexcept nogil:
    cdef Lanes sums = (<const Lanes*> row)[0]
    cdef Py_ssize_t k
    for k in range(1, width // LANES):
        sums += (<const Lanes*> row)[k]
    return sum_lanes(sums)


cdef inline double row_max(const double* row, Py_ssize_t width) noexcept nogil:
    cdef Lanes best = (<const Lanes*> row)[0]
    cdef Py_ssize_t k
    for k in range(1, width // LANES):
        best = greater((<const Lanes*> row)[k], best)
    return _reduce_lanes(best, True)


cdef inline double dot(const double* x, const double* y, Py_ssize_t width) noexcept nogil:
    cdef Lanes sums = (<const Lanes*> x)[0] * (<const Lanes*> y)[0]
    cdef Py_ssize_t k
    for k in range(1, width // LANES):
        sums += (<const Lanes*> x)[k] * (<const Lanes*> y)[k]
    return sum_lanes(sums)


cdef inline void clear(double* x, Py_ssize_t size) noexcept nogil:
    memset(x, 0, size * sizeof(double))


cdef inline void multiply_entries(
    const double* a, const double* b, double factor, Py_ssize_t width, double* out
) noexcept nogil:
    """out[j] = a[j] · (b[j] · factor)."""
    cdef Py_ssize_t k
    for k in range(width // LANES):
        (<Lanes*> out)[k] = (<const Lanes*> a)[k] * ((<const Lanes*> b)[k] * factor)


cdef inline void shift(double* row, double offset, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(width // LANES):
        (<Lanes*> row)[k] = (<Lanes*> row)[k] + offset


cdef struct Product:
    const double* vector
    Py_ssize_t stride  # between the vector's entries
    const double* matrix
    Py_ssize_t rows
    Py_ssize_t pitch  # between the matrix's rows
    Py_ssize_t width
    double* out
    const double* bias  # `bias` and `argmax` are used only by the max-plus product
    int64_t* argmax


cdef inline specialized _sum_block(Product p, Py_ssize_t first, int count) noexcept nogil:
    cdef Lanes[4] sums
    cdef const Lanes* row
    cdef Py_ssize_t i, k
    for k in range(count):
        sums[k] = ZEROS
    for i in range(p.rows):
        row = <const Lanes*> (p.matrix + i * p.pitch + first)
        for k in range(count):
            sums[k] = row[k] * p.vector[i * p.stride] + sums[k]
    for k in range(count):
        (<Lanes*> (p.out + first))[k] = sums[k]


cdef inline specialized _max_block(Product p, Py_ssize_t first, int count) noexcept nogil:
    cdef Lanes[4] best
    cdef Indices[4] argmax
    cdef Indices index = ZERO_INDICES
    cdef Lanes updated
    cdef const Lanes* row
    cdef Py_ssize_t i, k
    for k in range(count):
        best[k], argmax[k] = ZEROS - INFINITY, ZERO_INDICES
    for i in range(p.rows):
        row = <const Lanes*> (p.matrix + i * p.pitch + first)
        for k in range(count):
            # Comparing after the maximum keeps the maximum a single instruction, and takes the
            # comparison off the critical path.
            updated = greater(row[k] + p.vector[i * p.stride], best[k])
            argmax[k] = select_indices(updated, best[k], index, argmax[k])
            best[k] = updated
        index = index + 1
    for k in range(count):
        (<Lanes*> (p.out + first))[k] = best[k] + (<const Lanes*> (p.bias + first))[k]
        (<Indices*> (p.argmax + first))[k] = argmax[k]


cdef inline specialized _compute_block(
    Product p, Py_ssize_t first, int count, bint is_max_plus
) noexcept nogil:
    if is_max_plus:
        _max_block(p, first, count)
    else:
        _sum_block(p, first, count)


cdef inline specialized _compute_product(Product p, bint is_max_plus) noexcept nogil:
    cdef Py_ssize_t first = 0
    while p.width - first > 4 * LANES:
        # Three vectors, not four, so that the last block is never a single, latency-bound vector.
        _compute_block(p, first, 3, is_max_plus)
        first += 3 * LANES
    if p.width - first == LANES:
        _compute_block(p, first, 1, is_max_plus)
    elif p.width - first == 2 * LANES:
        _compute_block(p, first, 2, is_max_plus)
    elif p.width - first == 3 * LANES:
        _compute_block(p, first, 3, is_max_plus)
    else:
        _compute_block(p, first, 4, is_max_plus)


cdef inline specialized max_plus(
    const double* vector,
    const double* matrix,
    Py_ssize_t size,
    Py_ssize_t pitch,
    const double* bias,
    double* out,
    int64_t* argmax,
) noexcept nogil:
    """out[j] = maxᵢ (vector[i] + matrix[i, j]) + bias[j], and argmax[j] is the first maximizer.

    The matrix is square, and NaN is never the maximum. Every row is accessed up to its padded
    length, but the values in the padding do not affect the result.
    """
    _compute_product(
        Product(vector, 1, matrix, size, pitch, pad_size(size), out, bias, argmax), True
    )


cdef inline specialized multiply(
    const double* vector,
    Py_ssize_t stride,
    const double* matrix,
    Py_ssize_t rows,
    Py_ssize_t pitch,
    Py_ssize_t width,
    double* out,
) noexcept nogil:
    """out[j] = Σᵢ vector[i · stride] · matrix[i · pitch + j]."""
    _compute_product(Product(vector, stride, matrix, rows, pitch, width, out, NULL, NULL), False)
