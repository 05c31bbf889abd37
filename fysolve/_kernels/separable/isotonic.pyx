"""A separable regularizer on a permutahedron, by isotonic regression on the dual.

The sorted items are partitioned into blocks. Each block has one threshold, at which μ sums to the
block's weights, and the thresholds decrease from block to block.
"""

cimport cython
cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, ceil, expm1, log, log1p, pow
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from fysolve._kernels.common.float_rows cimport (
    Rows, get_output_row, get_rows, read_row, slice_flat, sum_in_lanes, write_row
)
from fysolve._kernels.common.runtime cimport allocate, check_interrupt
from fysolve._kernels.common.vmath cimport select, vexp_nonpositive
from fysolve._kernels.separable.pooling cimport (
    Blocks, append_sequence, expand_means, get_rows_per_chunk, pool_violators, sum_blocks
)
from fysolve._kernels.separable.threshold_search cimport (
    LANES, SATURATED, Link, ThresholdSearch, apply_fixed_sum_jacobian, compute_inverse_curvature,
    estimate_target_error, find_threshold, load_scores, make_search,
)

cnp.import_array()


cdef struct Threshold:  # reference − offset, unevaluated for accuracy
    double reference
    double offset


cdef double compute_derivative(Link link, double mu) noexcept nogil:
    """Return φ′(μ), clamped to a finite value."""
    cdef double u, b = link.power
    if b == 1:
        return link.gamma * (mu + (link.anchor - 1))
    if b:
        return link.gamma * (link.anchor + expm1(b * log(mu)) / b)
    u = log(mu) - log1p(-mu) if link.is_binary else log(mu) + link.anchor
    return link.gamma * min(max(u, <double> -SATURATED), <double> SATURATED)


cdef inline Py_ssize_t count_allowed(const double* s, Py_ssize_t n) noexcept nogil:
    while n and s[n - 1] == -INFINITY:
        n -= 1
    return n


@cython.final
@cython.internal
cdef class IsotonicRegression:
    """Solves the instances in chunks, of one row unless Ω is quadratic. Rows are sorted."""

    cdef Link link
    cdef bint is_quadratic, is_shannon
    cdef Rows scores
    cdef const int64_t* orders
    cdef const double* w
    cdef Py_ssize_t size, d, rows_per_chunk
    cdef Py_ssize_t first_row, entry_count  # of the current chunk
    cdef Py_ssize_t n  # the number of items that are not forbidden, in a chunk of one row
    cdef double* s
    cdef double* mu
    cdef double* workspace
    cdef Blocks blocks
    cdef ThresholdSearch search
    cdef double* decay  # for Shannon, exp(first score of the next block − that of this block)
    cdef Threshold* thresholds  # set only by `divide_and_conquer`
    cdef Py_ssize_t work_count

    def __cinit__(
        self,
        cnp.ndarray scores,
        const int64_t[:, ::1] order,
        const double[::1] weights,
        Link link,
    ):
        self.size, self.d = order.shape[0], weights.shape[0]
        self.link, self.scores = link, get_rows(scores, self.size, self.d)
        self.orders, self.w = &order[0, 0], &weights[0]
        self.is_quadratic = link.power == 1
        self.is_shannon = link.power == 0 and not link.is_binary and weights[0] > 0
        self.rows_per_chunk = get_rows_per_chunk(self.d) if self.is_quadratic else 1
        cdef Py_ssize_t chunk_size = self.rows_per_chunk * self.d, capacity = chunk_size + LANES
        self.s = <double*> allocate(11 * capacity * sizeof(double))
        self.mu, self.workspace = self.s + capacity, self.s + 2 * capacity
        self.blocks = Blocks(0, self.s + 3 * capacity, self.s + 5 * capacity)
        self.search = make_search(link, self.s + 7 * capacity, chunk_size)
        self.decay = self.search.z
        if not (self.is_quadratic or self.is_shannon):
            self.thresholds = <Threshold*> allocate(self.d * sizeof(Threshold))

    def __dealloc__(self):
        free(self.s)
        free(self.thresholds)

    cdef void gather(self, Rows rows, double* out) noexcept nogil:
        cdef Py_ssize_t j, i, d = self.d, offset = self.first_row * d
        cdef const double* x = read_row(
            slice_flat(rows, offset, self.entry_count), 0, self.workspace
        )
        cdef const int64_t* order = self.orders + offset
        for j in range(self.entry_count // d):
            for i in range(j * d, (j + 1) * d):
                out[i] = x[j * d + order[i]]

    cdef void scatter(self, const double* x, Rows rows) noexcept nogil:
        cdef Py_ssize_t j, i, d = self.d, offset = self.first_row * d
        cdef double* out = get_output_row(
            slice_flat(rows, offset, self.entry_count), 0, self.workspace
        )
        cdef const int64_t* order = self.orders + offset
        for j in range(self.entry_count // d):
            for i in range(j * d, (j + 1) * d):
                out[j * d + order[i]] = x[i]
        write_row(slice_flat(rows, offset, self.entry_count), 0, out)

    cdef int solve_next(self) except -1 nogil:
        """Compute the blocks and μ of the next chunk. Return False if no rows remain."""
        cdef Py_ssize_t i
        self.first_row += self.entry_count // self.d
        self.entry_count = min(self.rows_per_chunk, self.size - self.first_row) * self.d
        if not self.entry_count:
            return False
        self.gather(self.scores, self.s)
        self.blocks.count = 0
        if self.is_quadratic:
            self.pool_differences()
            return True
        self.n = count_allowed(self.s, self.d)
        if self.is_shannon:
            self.pool_ratios()
            self.apply_block_softmax()
        else:
            self.divide_and_conquer()
        for i in range(self.n, self.d):
            self.mu[i], self.blocks.size[self.blocks.count] = 0, 1
            self.blocks.count += 1
        return True

    cdef void pool_differences(self) noexcept nogil:
        """μ = s / γ − the decreasing fit to s / γ − w."""
        cdef const double* w = self.w
        cdef Py_ssize_t i, j, d = self.d
        cdef double high = w[0], low = w[d - 1]
        cdef double* z = self.workspace
        cdef double* mu = self.mu
        for j in range(self.entry_count // d):
            self.append_differences(self.s + j * d, z + j * d)
        pool_violators(&self.blocks, d)
        expand_means(&self.blocks, mu)
        for j in range(self.entry_count // d):
            for i in range(d):
                mu[j * d + i] = min(max(w[i] + (z[j * d + i] - mu[j * d + i]), low), high)

    cdef inline void append_differences(self, const double* s, double* z) noexcept nogil:
        cdef const double* w = self.w
        cdef Py_ssize_t i, end, first = 0, d = self.d, n = count_allowed(s, d)
        cdef double reference_score, low = w[d - 1], span = (w[0] - low) * self.link.gamma
        cdef double scale = min(1 / self.link.gamma, DBL_MAX)
        while first < n:
            # No block crosses a gap wider than the range of the weights. Re-centering after such
            # gaps prevents a large score or a mask from absorbing the other scores.
            reference_score, end = s[first], n
            if reference_score - s[n - 1] > 16 * span:
                end = first + 1
                while end < n and (
                    reference_score - s[end] <= 16 * span or s[end - 1] - s[end] <= span
                ):
                    end += 1
            for i in range(first, end):
                z[i] = (s[i] - reference_score) * scale - (w[i] - low)
            append_sequence(&self.blocks, z + first, end - first)
            first = end
        if n < d:
            for i in range(n, d):
                z[i] = 0
            append_sequence(&self.blocks, z + n, d - n)

    cdef void pool_ratios(self) noexcept nogil:
        """Pool adjacent violators of Σ exp(s / γ) / Σ w, with s relative to each block's first."""
        cdef Py_ssize_t i, count = 0
        cdef double scale = min(1 / self.link.gamma, DBL_MAX), mass, weight, size, decay
        cdef double* ratios = self.mu
        cdef double* masses = self.blocks.total
        cdef double* weights = self.workspace
        for i in range(self.n - 1):
            ratios[i] = vexp_nonpositive((self.s[i + 1] - self.s[i]) * scale)
        for i in range(self.n):
            mass, weight, size, decay = 1, self.w[i], 1, ratios[i] if i + 1 < self.n else 0
            while count and (
                masses[count - 1] * weight < mass * self.decay[count - 1] * weights[count - 1]
                or weight == 0
            ):
                count -= 1
                mass, decay = masses[count] + mass * self.decay[count], decay * self.decay[count]
                weight, size = weight + weights[count], size + self.blocks.size[count]
            masses[count], weights[count] = mass, weight
            self.blocks.size[count], self.decay[count] = size, decay
            count += 1
        self.blocks.count = count

    cdef void apply_block_softmax(self) noexcept nogil:
        """Recompute the softmax of each block, to discard the rounding error of the merges."""
        cdef Py_ssize_t p, i, size, first = 0
        cdef double scale = min(1 / self.link.gamma, DBL_MAX), high = self.w[0]
        cdef double* mu = self.mu
        cdef double* z = self.workspace
        for p in range(self.blocks.count):
            for i in range(first, self.get_block_end(p, first)):
                z[i] = (self.s[i] - self.s[first]) * scale
            first = self.get_block_end(p, first)
        for i in range(self.n):
            mu[i] = vexp_nonpositive(z[i])
        first = 0
        for p in range(self.blocks.count):
            size, scale = <Py_ssize_t> self.blocks.size[p], self.w[first]
            if size > 1:
                scale = sum_in_lanes(self.w + first, size) / sum_in_lanes(mu + first, size)
            for i in range(first, first + size):
                mu[i] = min(mu[i] * scale, high)
            first += size

    cdef inline Py_ssize_t get_block_end(self, Py_ssize_t block, Py_ssize_t first) noexcept nogil:
        return first + <Py_ssize_t> self.blocks.size[block]

    cdef int divide_and_conquer(self) except -1 nogil:
        """Solve a range as one block, and split it at the most violated prefix constraint."""
        cdef Py_ssize_t i, end, split, first = 0, depth = 0
        cdef double* stack = self.blocks.total  # end indices of the pending ranges
        cdef Threshold threshold
        stack[0] = self.n
        while first < self.n:
            end = <Py_ssize_t> stack[depth]
            if self.w[first] == self.w[end - 1]:
                for i in range(first, end):
                    self.mu[i] = self.w[i]
                    self.append_block(
                        1, Threshold(self.s[i], compute_derivative(self.link, self.w[i]))
                    )
            else:
                self.work_count += end - first
                if self.work_count > 200_000:
                    self.work_count = 0
                    check_interrupt()
                threshold = self.solve_block(first, end)
                split = self.find_most_violated_prefix(first, end)
                if split:
                    depth += 1
                    stack[depth] = split
                    continue
                self.append_block(end - first, threshold)
            first, depth = end, depth - 1
        return 0

    cdef inline void append_block(self, Py_ssize_t size, Threshold threshold) noexcept nogil:
        self.blocks.size[self.blocks.count], self.thresholds[self.blocks.count] = size, threshold
        self.blocks.count += 1

    cdef Threshold solve_block(self, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
        cdef Py_ssize_t i, size = end - first
        cdef const double* s = self.s + first
        cdef double* mu = self.mu + first
        cdef double reference, total = sum_in_lanes(self.w + first, size), gamma = self.link.gamma
        if self.link.is_binary:
            reference = s[<Py_ssize_t> ceil(total) - 1]
            load_scores(&self.search, s, size, reference, gamma)
            return Threshold(reference, -gamma * find_threshold(&self.search, total, size, mu))
        # A power is homogeneous, so this is a problem on the simplex.
        load_scores(&self.search, s, size, s[0], gamma * pow(total, self.link.power))
        find_threshold(&self.search, 1, size, mu)
        for i in range(size):
            mu[i] *= total
        return Threshold(s[0], compute_derivative(self.link, mu[0]))

    cdef Py_ssize_t find_most_violated_prefix(
        self, Py_ssize_t first, Py_ssize_t end
    ) noexcept nogil:
        cdef Py_ssize_t i, split = 0
        cdef double violation = 0, max_violation = 0
        cdef double domain_upper = 1 if self.link.is_binary else INFINITY
        for i in range(first + 1, end):
            violation += self.mu[i - 1] - self.w[i - 1]
            # If the domain of Ω enforces the constraint, a violation is only rounding error.
            if violation > max_violation and self.w[i] > 0 and self.w[i - 1] < domain_upper:
                max_violation, split = violation, i
        return split

    cdef void apply_jacobian(self, const double* g, double* out) noexcept nogil:
        cdef Py_ssize_t p, i, size, first = 0
        cdef double* s = self.search.z
        cdef double gamma = self.link.gamma
        if self.is_quadratic:
            sum_blocks(&self.blocks, g)
            expand_means(&self.blocks, out)
            for i in range(self.entry_count):
                out[i] = select(self.s[i] > -INFINITY, (g[i] - out[i]) / gamma, 0.0)
        else:
            compute_inverse_curvature(self.link, self.mu, self.n, INFINITY, s)
            for p in range(self.blocks.count):
                size, out[first] = <Py_ssize_t> self.blocks.size[p], 0
                if size > 1:
                    apply_fixed_sum_jacobian(s + first, g + first, size, gamma, out + first)
                first += size

    cdef void add_complementarity(
        self, Rows targets, const double* y, double* shifted_scores, double* losses
    ) noexcept nogil:
        """Compute θ − τ for the thresholds τ, and add ⟨τ, μ − y⟩ to `losses`.

        Summation by parts makes every term non-negative.
        """
        cdef Py_ssize_t p, i, end, first = 0, row_start = 0
        cdef double multiplier, slack = 0, tolerance = 0
        cdef Threshold current, previous = Threshold(0, 0)
        for p in range(self.blocks.count):
            end = self.get_block_end(p, first)
            if end == first:
                continue
            if first == row_start + self.d:
                row_start, losses, slack, tolerance = first, losses + 1, 0, 0
            if self.s[first] == -INFINITY:
                current, slack = Threshold(0, 0), 0
            elif self.thresholds:
                current = self.thresholds[p]
            else:
                current = Threshold(self.s[first], compute_derivative(self.link, self.mu[first]))
            if slack > tolerance:
                multiplier = (
                    (previous.reference - current.reference) - (previous.offset - current.offset)
                )
                losses[0] += slack * max(multiplier, 0.0)
            for i in range(first, end):
                shifted_scores[i] = (self.s[i] - current.reference) + current.offset
                slack += self.w[i - row_start] - y[i]
                tolerance += estimate_target_error(targets, y[i])
            first, previous = end, current


def solve(
    cnp.ndarray scores,
    order,
    weights,
    link,
    cnp.ndarray prediction,
    cnp.ndarray target=None,
    cnp.ndarray shifted_scores=None,
    double[::1] losses=None,
):
    """Compute the prediction and, given a target, θ − τ and ⟨τ, μ − y⟩ for the thresholds τ."""
    cdef IsotonicRegression regression = IsotonicRegression(scores, order, weights, link)
    cdef Py_ssize_t size = regression.size, d = regression.d
    cdef Rows out = get_rows(prediction, size, d), targets = get_rows(target, size, d)
    cdef Rows shifted = get_rows(shifted_scores, size, d)
    cdef double* y = regression.search.values
    cdef double* result = regression.search.derivatives
    with nogil:
        while regression.solve_next():
            regression.scatter(regression.mu, out)
            if targets.data:
                regression.gather(targets, y)
                regression.add_complementarity(targets, y, result, &losses[regression.first_row])
                regression.scatter(result, shifted)


def vjp(cnp.ndarray scores, order, weights, link, cnp.ndarray cotangent, cnp.ndarray product):
    cdef IsotonicRegression regression = IsotonicRegression(scores, order, weights, link)
    cdef Rows cotangents = get_rows(cotangent, regression.size, regression.d)
    cdef Rows out = get_rows(product, regression.size, regression.d)
    cdef double* g = regression.search.values
    cdef double* result = regression.search.derivatives
    with nogil:
        while regression.solve_next():
            regression.gather(cotangents, g)
            regression.apply_jacobian(g, result)
            regression.scatter(result, out)
