# Linear systems on a weighted bipartite graph, with n rows and m ≥ n columns as its nodes.
#
# With weights W, and a diagonal D that is at least the sums of W's columns and rows, they are
#     D_columns b + Wᵀ a = h,   W b + D_rows a = f.
# Eliminating b leaves an n × n system. Conjugate gradients solve it if they converge fast, and a
# factorization does otherwise. A node whose D is infinite is fixed at 0.
#
# A vector over the nodes holds the columns first, then the rows, each padded to full SIMD vectors.

from fysolve._kernels.assignment.matching cimport count_work
from fysolve._kernels.common.padded_rows cimport (
    LANES, ZEROS, Lanes, sum_lanes, clear, dot, pad_size, specialized
)

cdef enum:
    NODE_VECTORS = 8
    BAND = 8  # rows
    MIN_CG_ROWS = 24


cdef struct Graph:
    Py_ssize_t n, m
    Py_ssize_t width, height, size  # m and n with their padding, and the sum of the two
    double* weights  # n × width, 0 in the padding
    double* diagonal
    double* inverse  # of each node's pivot
    double* scratch  # five vectors
    Py_ssize_t* sources
    # For each node in the order of elimination, its weights to the rows that remain.
    double* factor
    bint uses_cg  # whether conjugate gradients have converged on every system so far
    Py_ssize_t work


cdef inline Py_ssize_t count_cells(Py_ssize_t n, Py_ssize_t m) noexcept nogil:
    return NODE_VECTORS * (pad_size(n) + pad_size(m)) + n * pad_size(m) + (n + m) * pad_size(n)


cdef inline void partition_buffer(
    Graph* g, double* cells, Py_ssize_t n, Py_ssize_t m
) noexcept nogil:
    """Partition `cells` into the arrays for graphs of up to n rows and m columns."""
    cdef Py_ssize_t size = pad_size(n) + pad_size(m)
    g.diagonal, g.inverse, g.scratch = cells, cells + size, cells + 2 * size
    g.sources = <Py_ssize_t*> (cells + 7 * size)
    g.weights = cells + NODE_VECTORS * size
    g.factor, g.work = g.weights + n * pad_size(m), 0


cdef inline void resize_graph(Graph* g, Py_ssize_t n, Py_ssize_t m) noexcept nogil:
    g.n, g.m, g.width, g.height = n, m, pad_size(m), pad_size(n)
    g.size, g.uses_cg = g.width + g.height, n >= MIN_CG_ROWS
    clear(g.scratch, 5 * g.size)


cdef inline void accumulate_sums(
    const Graph* g, Py_ssize_t i, const double* row, double* sums
) noexcept nogil:
    """Add row `i` of a matrix like W to the sums of its columns, and set the row's own sum."""
    cdef const Lanes* x = <const Lanes*> row
    cdef Lanes row_total = x[0]
    cdef Py_ssize_t k
    (<Lanes*> sums)[0] += row_total
    for k in range(1, g.width // LANES):
        row_total += x[k]
        (<Lanes*> sums)[k] += x[k]
    sums[g.width + i] = sum_lanes(row_total)


cdef inline specialized multiply_four_rows(
    const Graph* g, const double* columns, double* out, Py_ssize_t i, double* sums, bint is_fused
) noexcept nogil:
    """out ← W columns for four rows from `i`.

    With `is_fused`, the rows BAND earlier are also added to the columns' `sums`, times their
    entries in `columns`. They are in the L1 cache, which hides the latency of loading new rows.
    """
    cdef Py_ssize_t k, t, count = g.width // LANES
    cdef const Lanes* w = <const Lanes*> g.weights + i * count
    cdef Lanes[4] totals
    cdef double[4] factors
    cdef Lanes total
    for t in range(4):
        totals[t], factors[t] = ZEROS, columns[g.width + i + t - BAND] if is_fused else 0
    for k in range(count):
        for t in range(4):
            totals[t] += w[t * count + k] * (<const Lanes*> columns)[k]
        if is_fused:
            total = (<Lanes*> sums)[k]
            for t in range(4):
                total += w[(t - BAND) * count + k] * factors[t]
            (<Lanes*> sums)[k] = total
    for t in range(4):
        out[i + t] = sum_lanes(totals[t])


cdef inline void multiply_weights(
    const Graph* g, const double* columns, double* out, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """out ← W columns for rows `start` to `stop`."""
    cdef Py_ssize_t i
    for i in range(start, stop - 3, 4):
        multiply_four_rows(g, columns, out, i, NULL, False)
    for i in range(stop - (stop - start) % 4, stop):
        out[i] = dot(g.weights + i * g.width, columns, g.width)


cdef inline void add_rows(
    const double* matrix,
    Py_ssize_t stride,
    const Py_ssize_t* rows,
    const double* coefficients,
    Py_ssize_t count,
    double* out,
    Py_ssize_t size,
) noexcept nogil:
    """out += Σ amounts[t] · matrix[rows[t]], over `size` entries. NULL lists the rows in order."""
    cdef Lanes* sums = <Lanes*> out
    cdef const Lanes* source_rows[4]
    cdef double[4] factors
    cdef Py_ssize_t t, k, last
    for t in range(0, count, 4):
        for k in range(4):
            last = min(t + k, count - 1)
            source_rows[k] = <const Lanes*> (matrix + (rows[last] if rows else last) * stride)
            factors[k] = coefficients[last] if t + k < count else 0
        for k in range(size // LANES):
            sums[k] += (
                source_rows[0][k] * factors[0] + source_rows[1][k] * factors[1]
                + source_rows[2][k] * factors[2] + source_rows[3][k] * factors[3]
            )


cdef inline void multiply_transposed(
    const Graph* g, const double* rows, double* out
) noexcept nogil:
    """out ← Wᵀ rows."""
    clear(out, g.width)
    add_rows(g.weights, g.width, NULL, rows, g.n, out, g.width)


cdef inline Py_ssize_t multiply_band(
    const Graph* g, const double* nodes, double* out, Py_ssize_t start, double* sums
) noexcept nogil:
    """Process one band of a fused multiplication by W and Wᵀ, and return the band's end.

    Before the next band, the caller converts the band's `out` to row values in `nodes`. After
    the last, `finish_pass` completes the columns' `sums`, which start at 0.
    """
    cdef Py_ssize_t i, stop = min(start + BAND, g.n)
    if start and stop == start + BAND:
        for i in range(start, stop, 4):
            multiply_four_rows(g, nodes, out, i, sums, True)
    else:
        multiply_weights(g, nodes, out, start, stop)
    return stop


cdef inline void finish_pass(const Graph* g, const double* nodes, double* sums) noexcept nogil:
    cdef Py_ssize_t i = max(g.n // BAND - 1, 0) * BAND
    add_rows(g.weights + i * g.width, g.width, NULL, nodes + g.width + i, g.n - i, sums, g.width)


cdef inline int factorize_system(Graph* g) except -1 nogil:
    """Eliminate the rows one by one. Each gathers from its eliminated neighbours."""
    cdef Py_ssize_t n = g.n, m = g.m, height = g.height, i, j, k, first, count
    cdef double* coefficients = g.scratch
    cdef double* factor_row
    cdef double diagonal, coefficient
    for j in range(m):
        factor_row = g.factor + j * height
        clear(factor_row + height - LANES, LANES)
        for i in range(n):
            factor_row[i] = g.weights[i * g.width + j]
        count_work(&g.work, 8 * n)

    for i in range(n):
        # A weight below the rounding of the pivot would only make a sparse factor dense.
        diagonal, count = g.diagonal[g.width + i], 0
        for k in range(m + i):
            coefficient = g.weights[i * g.width + k] if k < m else g.factor[k * height + i]
            g.sources[count] = k
            coefficients[count] = coefficient * g.inverse[k if k < m else k - m + g.width]
            count += coefficient > 1e-18 * diagonal
        first, factor_row = i - i % LANES, g.factor + (m + i) * height
        clear(factor_row + first, height - first)
        add_rows(
            g.factor + first, height, g.sources, coefficients, count,
            factor_row + first, height - first,
        )
        g.inverse[g.width + i] = 1 / max(diagonal - factor_row[i], 1e-14 * diagonal)
        for k in range(first, i + 1):
            factor_row[k] = 0
        count_work(&g.work, m + count * (height - first))
    return 0


cdef inline void solve_factorized(const Graph* g, double* x) noexcept nogil:
    """Solve the rows' system in place, with the factor."""
    cdef const double* inverse = g.inverse + g.width
    cdef const double* factor_row
    cdef Py_ssize_t i, k, first
    cdef double coefficient
    for i in range(g.n):
        factor_row, coefficient = g.factor + (g.m + i) * g.height, x[i] * inverse[i]
        for k in range(i // LANES, g.height // LANES):
            (<Lanes*> x)[k] += (<const Lanes*> factor_row)[k] * coefficient
    for i in range(g.n - 1, -1, -1):
        first, factor_row = i - i % LANES, g.factor + (g.m + i) * g.height
        x[i] = (x[i] + dot(factor_row + first, x + first, g.height - first)) * inverse[i]


cdef inline int run_conjugate_gradients(Graph* g, double* x, double tolerance) except -1 nogil:
    """Solve the rows' system in place, if conjugate gradients do so faster than a factorization."""
    cdef Py_ssize_t n = g.n, height = g.height, i, j, start, stop, _
    cdef const double* diagonal = g.diagonal + g.width
    cdef double* inverse = g.inverse + g.width
    cdef double* columns = g.scratch
    cdef double* solution = g.scratch + g.size
    cdef double* residual = solution + height
    cdef double* direction = solution + 2 * height
    cdef double* product = solution + 3 * height
    cdef double* scaled = solution + 4 * height
    # Wᵀ times `scaled`, `direction` and the scaled `product`. Updating them saves a pass over W.
    cdef double* wt_scaled = solution + 5 * height
    cdef double* wt_direction = wt_scaled + g.width
    cdef double* wt_product = wt_direction + g.width
    cdef double rho, previous_rho = 1, step
    clear(solution, 5 * height + 3 * g.width)
    for i in range(n):
        for j in range(g.width):
            columns[j] = g.weights[i * g.width + j] * g.inverse[j]
        rho = diagonal[i] - dot(g.weights + i * g.width, columns, g.width)
        inverse[i] = 1 / max(rho, 1e-14 * diagonal[i])
        residual[i] = x[i] if inverse[i] else 0
        scaled[i] = residual[i] * inverse[i]
    multiply_transposed(g, scaled, wt_scaled)

    for _ in range(8 + n // 4):
        if dot(residual, residual, height) <= tolerance * tolerance:
            for i in range(n):
                x[i] = solution[i]
            return 1
        rho = dot(residual, scaled, height)
        for i in range(n):
            direction[i] = scaled[i] + rho / previous_rho * direction[i]
        for j in range(g.width):
            wt_direction[j] = wt_scaled[j] + rho / previous_rho * wt_direction[j]
            columns[j], wt_product[j] = wt_direction[j] * g.inverse[j], 0
        stop = 0
        while stop < n:
            start, stop = stop, multiply_band(g, columns, product, stop, wt_product)
            for i in range(start, stop):
                product[i] = diagonal[i] * direction[i] - product[i] if inverse[i] else 0
                columns[g.width + i] = product[i] * inverse[i]
        finish_pass(g, columns, wt_product)
        step, previous_rho = rho / dot(direction, product, height), rho
        for i in range(n):
            solution[i] += step * direction[i]
            residual[i] -= step * product[i]
            scaled[i] = residual[i] * inverse[i]
        for j in range(g.width):
            wt_scaled[j] -= step * wt_product[j]
        count_work(&g.work, n * g.width)
    return 0


cdef inline int solve_system(
    Graph* g, const double* rhs, double* x, double tolerance
) except -1 nogil:
    """Solve for the nodes' values `x`, until the residual has a norm of `tolerance` at most."""
    cdef Py_ssize_t k, width = g.width
    for k in range(width):
        g.inverse[k] = 1 / g.diagonal[k]
        x[k] = rhs[k] * g.inverse[k]
    clear(x + width, g.height)
    multiply_weights(g, x, x + width, 0, g.n)
    for k in range(width, width + g.n):
        x[k] = rhs[k] - x[k]

    g.uses_cg = g.uses_cg and run_conjugate_gradients(g, x + width, tolerance)
    if not g.uses_cg:
        factorize_system(g)
        solve_factorized(g, x + width)

    multiply_transposed(g, x + width, x)
    for k in range(width):
        x[k] = (rhs[k] - x[k]) * g.inverse[k]
    return 0
