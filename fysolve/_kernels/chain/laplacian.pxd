# Linear systems in the Laplacian of a chain's flow network.
#
# Each tag of each position is an arc from an inlet node to an outlet node, and each transition is
# an arc from an outlet to an inlet of the next position. The inlets of the first position are one
# source node, and the outlets of the last position are grounded.
#
# Rows are padded to `width`, with weights of 0.

from fysolve._kernels.common.elimination cimport add_scaled, invert_pivot
from fysolve._kernels.common.padded_rows cimport LANES, clear, dot, multiply, row_sum
from fysolve._kernels.common.runtime cimport check_interrupt


cdef struct Laplacian:
    Py_ssize_t n, m, width
    const double* tag_weights  # (n, width)
    const double* transition_weights  # (n - 1, m, width)
    # (n, m, 2 · width): each inlet's weights to the later inlets of its position and of the next.
    double* factor
    double* inlet_inverses  # (n, width): reciprocals of the pivots
    double* outlet_inverses  # (n, width)
    double* workspace  # (3 · width)


cdef inline void add_fill_in(
    const Laplacian* system,
    const double* rows,
    const double* inverses,
    Py_ssize_t row_count,
    Py_ssize_t pitch,
    Py_ssize_t column,
    Py_ssize_t stop,
    double* out,
) noexcept nogil:
    """Add the weights that eliminating the nodes of `rows` gives the node `column`."""
    cdef Py_ssize_t first = column // LANES * LANES, j
    cdef double* factors = system.workspace
    cdef double* product = factors + system.width
    for j in range(row_count):
        factors[j] = rows[j * pitch + column] * inverses[j]
    multiply(factors, 1, rows + first, row_count, pitch, stop - first, product)
    add_scaled(out + first, 1, product, stop - first)


cdef inline int factorize(const Laplacian* system) except -1 nogil:
    cdef Py_ssize_t n = system.n, m = system.m, width = system.width, pitch = 2 * width, i, j
    cdef const double* tags
    cdef const double* transitions
    cdef double* block
    cdef double* row
    cdef double* inverses
    for i in range(n):
        tags = system.tag_weights + i * width
        transitions = system.transition_weights + i * m * width
        block, inverses = system.factor + i * m * pitch, system.outlet_inverses + i * width
        clear(block, m * pitch)
        for j in range(m):
            row = block + (j * pitch if i else 0)
            if i == n - 1:
                row[width] += tags[j]
            else:
                inverses[j] = invert_pivot(tags[j] + row_sum(transitions + j * width, width))
                add_scaled(row + width, tags[j] * inverses[j], transitions + j * width, width)
        for j in range(m):
            row = block + j * pitch
            if i:
                add_fill_in(
                    system, transitions - m * width, inverses - width, m, width, j, width, row
                )
                add_fill_in(
                    system, block - m * pitch + width, system.inlet_inverses + (i - 1) * width,
                    m, pitch, j, width, row,
                )
                add_fill_in(
                    system, block, system.inlet_inverses + i * width, j, pitch, j, pitch, row
                )
            clear(row, j + 1)
            system.inlet_inverses[i * width + j] = invert_pivot(row_sum(row, pitch))
        if (i + 1) % (1 + 20_000_000 // (m * m * m + 200)) == 0:
            check_interrupt()
    return 0


cdef inline void solve(const Laplacian* system, double* inlets, double* outlets) noexcept nogil:
    """Replace the right-hand sides `(n + 1, width)` and `(n, width)` by the potentials."""
    cdef Py_ssize_t n = system.n, m = system.m, width = system.width, pitch = 2 * width, i, j, at
    cdef const double* tags
    cdef const double* transitions
    cdef double* x
    cdef double* scaled = system.workspace
    cdef double value
    for j in range(1, m):
        inlets[0] += inlets[j]
        inlets[j] = 0
    for i in range(n):
        at, x = i * width, inlets + i * width
        if i < n - 1:
            for j in range(m):
                scaled[j] = outlets[at + j] * system.outlet_inverses[at + j]
                x[j if i else 0] += system.tag_weights[at + j] * scaled[j]
            multiply(scaled, 1, system.transition_weights + m * at, m, width, width, scaled + width)
            add_scaled(x + width, 1, scaled + width, width)
        for j in range(m):
            value = x[j] * system.inlet_inverses[at + j]
            add_scaled(x, value, system.factor + (i * m + j) * pitch, pitch)
    clear(inlets + n * width, width)
    clear(outlets + (n - 1) * width, width)
    for i in range(n - 1, -1, -1):
        at, x = i * width, inlets + i * width
        tags, transitions = system.tag_weights + at, system.transition_weights + m * at
        for j in range(m - 1, -1, -1):
            x[j] += dot(system.factor + (i * m + j) * pitch, x, pitch)
            x[j] *= system.inlet_inverses[at + j]
        for j in range(1, m if i == 0 else 0):
            x[j] = x[0]
        for j in range(m if i < n - 1 else 0):
            value = outlets[at + j] + tags[j] * x[j]
            value += dot(transitions + j * width, x + width, width)
            outlets[at + j] = value * system.outlet_inverses[at + j]
