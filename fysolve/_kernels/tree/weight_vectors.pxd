# Loops over rows of weights that are padded to whole vectors. They also process the padding.

cimport fysolve._kernels.common.padded_rows as padded_rows
from fysolve._kernels.common.padded_rows cimport LANES, ZEROS, Lanes, pad_size, specialized
from fysolve._kernels.tree.semirings cimport Dual, Real, accumulate, is_moderate, set_zero, weight


cdef enum:
    PANEL = 4  # the number of rows that `multiply_panel` computes at once


cdef inline bint are_all_moderate(const weight* weights, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, violation_count = 0
    for i in range(count):
        violation_count += not is_moderate(weights[i])
    return violation_count == 0


cdef inline weight dot(const weight* a, const weight* b, Py_ssize_t count) noexcept nogil:
    cdef weight total
    cdef Py_ssize_t i
    set_zero(&total)
    if weight is Real:
        total.value = padded_rows.dot(&a.value, &b.value, pad_size(count))
    else:
        for i in range(count):
            accumulate(&total, a[i], b[i])
    return total


cdef inline void add_products(
    weight* sums, const weight* a, const weight* b, Py_ssize_t count
) noexcept nogil:
    """sums += a · b."""
    cdef Py_ssize_t i
    if weight is Real:
        for i in range(pad_size(count) // LANES):
            (<Lanes*>sums)[i] = (<const Lanes*>a)[i] * (<const Lanes*>b)[i] + (<Lanes*>sums)[i]
    else:
        for i in range(count):
            accumulate(sums + i, a[i], b[i])


cdef inline void add_multiple(
    weight* sums, weight factor, const weight* row, Py_ssize_t count
) noexcept nogil:
    """sums += factor · row."""
    cdef Py_ssize_t i
    if weight is Real:
        for i in range(pad_size(count) // LANES):
            (<Lanes*>sums)[i] = (<const Lanes*>row)[i] * factor.value + (<Lanes*>sums)[i]
    else:
        for i in range(count):
            accumulate(sums + i, factor, row[i])


cdef struct Panel:
    double* out
    const double* factors
    Py_ssize_t term_stride, row_stride
    const double* rows
    Py_ssize_t stride, term_count


cdef inline specialized _multiply_block(
    Panel panel, Py_ssize_t first, int vector_count, bint accumulates
) noexcept nogil:
    cdef Lanes[PANEL][3] sums
    cdef const Lanes* row
    cdef Py_ssize_t k, q, v
    for q in range(PANEL):
        for v in range(vector_count):
            sums[q][v] = (
                (<Lanes*>(panel.out + q * panel.stride))[first + v] if accumulates else ZEROS
            )
    for k in range(panel.term_count):
        row = <const Lanes*>(panel.rows + k * panel.stride) + first
        for q in range(PANEL):
            for v in range(vector_count):
                sums[q][v] = (
                    row[v] * panel.factors[k * panel.term_stride + q * panel.row_stride]
                    + sums[q][v]
                )
    for q in range(PANEL):
        for v in range(vector_count):
            (<Lanes*>(panel.out + q * panel.stride))[first + v] = sums[q][v]


cdef inline specialized _multiply_blocks(
    Panel panel, Py_ssize_t vector_count, bint accumulates
) noexcept nogil:
    cdef Py_ssize_t first = 0
    while vector_count - first > 4 or vector_count - first == 3:
        _multiply_block(panel, first, 3, accumulates)
        first += 3
    while vector_count - first > 1:
        _multiply_block(panel, first, 2, accumulates)
        first += 2
    if first < vector_count:
        _multiply_block(panel, first, 1, accumulates)


cdef inline void multiply_panel(
    weight* out,
    const weight* factors,
    Py_ssize_t term_stride,
    Py_ssize_t row_stride,
    const weight* rows,
    Py_ssize_t stride,
    Py_ssize_t term_count,
    Py_ssize_t count,
) noexcept nogil:
    """Set row q of `out` to Σₖ factors[k · term_stride + q · row_stride] · row k, for q < PANEL.

    Each row is loaded once for the whole panel, so that the loop is not bound by memory bandwidth.
    """
    cdef Py_ssize_t j, k, q, vector_count = pad_size(count) // LANES
    cdef Panel panel
    if weight is Real:
        panel = Panel(
            &out.value, &factors.value, term_stride, row_stride, &rows.value, stride, term_count
        )
        _multiply_blocks(panel, vector_count, False)
    elif weight is Dual:
        # The product rule, on rows read as doubles: the factors' tangents, then their values.
        panel = Panel(
            &out.value,
            &factors.tangent,
            2 * term_stride,
            2 * row_stride,
            &rows.value,
            2 * stride,
            term_count,
        )
        _multiply_blocks(panel, 2 * vector_count, False)
        for q in range(PANEL):
            for j in range(q * stride, q * stride + vector_count * LANES):
                out[j] = Dual(0, out[j].value)
        panel.factors = &factors.value
        _multiply_blocks(panel, 2 * vector_count, True)
    else:
        for q in range(PANEL):
            for j in range(vector_count * LANES):
                set_zero(out + j)
            for k in range(term_count):
                add_multiple(
                    out, factors[k * term_stride + q * row_stride], rows + k * stride, count
                )
            out += stride
