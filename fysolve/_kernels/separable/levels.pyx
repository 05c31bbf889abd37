"""Ordinal levels: maximization, the Gibbs distribution, and isotonic regression.

The score of level l, from 0 to d, is the sum of the first l scores.
"""

cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, log, log1p
from libc.stdlib cimport free

from fysolve._kernels.common.buffers cimport get_doubles
from fysolve._kernels.common.float_rows cimport (
    Rows, get_rows, read_row, slice_flat, sum_in_lanes, write_row
)
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.common.vmath cimport select, vexp_nonpositive
from fysolve._kernels.separable.pooling cimport (
    OUTPUT_PADDING, Blocks, append_sequence, expand_means, get_rows_per_chunk, pool_violators,
    sum_blocks,
)

cnp.import_array()


cdef inline Py_ssize_t find_best_level(const double* x, Py_ssize_t d) noexcept nogil:
    """Return the lowest level with the maximum score.

    The sum restarts at each new maximum, so that a large score does not absorb later small ones.
    """
    cdef Py_ssize_t j, best = 0
    cdef double partial_sum = 0
    for j in range(d):
        partial_sum += x[j]
        best = max(best, (j + 1) * (partial_sum > 0))
        partial_sum = min(partial_sum, 0.0)
    return best


def compute_best_vertices(
    cnp.ndarray scores, cnp.ndarray vertices, Py_ssize_t start, Py_ssize_t stop
):
    cdef Py_ssize_t b, j, level, size = scores.shape[0], d = scores.shape[1]
    cdef const double* x = get_doubles(scores, size * d)
    cdef double* out = get_doubles(vertices, size * d)
    with nogil:
        for b in range(start, stop):
            level = find_best_level(x + b * d, d)
            for j in range(d):
                out[b * d + j] = 1.0 if j < level else 0.0


cdef struct Distribution:
    Py_ssize_t d
    Py_ssize_t mode
    double* logit  # for each level, relative to the mode
    double* weight  # exp(logit), but 0 at the mode
    double weight_sum  # Σ weight


cdef void compute_distribution(Distribution* p, const double* x, double gamma) noexcept nogil:
    cdef Py_ssize_t j
    p.mode = find_best_level(x, p.d)
    compute_level_scores(p.mode, x, p.d, p.logit)
    for j in range(p.d + 1):
        p.logit[j] = min(p.logit[j], 0.0) / gamma
        p.weight[j] = vexp_nonpositive(p.logit[j])
    p.weight[p.mode] = 0
    p.weight_sum = sum_in_lanes(p.weight, p.d + 1)


cdef void compute_level_scores(
    Py_ssize_t mode, const double* x, Py_ssize_t d, double* sums
) noexcept nogil:
    """Write the score of each level minus that of `mode` to `sums`."""
    cdef Py_ssize_t j
    cdef double upper_sum = 0, lower_sum = 0
    sums[mode] = 0
    for j in range(mode, d):
        upper_sum += x[j]
        sums[j + 1] = upper_sum
    for j in range(mode - 1, -1, -1):
        lower_sum -= x[j]
        sums[j] = lower_sum


cdef void compute_tail_sums(
    const Distribution* p, const double* f, double total, double* out
) noexcept nogil:
    """Set out[j] = Σ f[l] / (1 + weight_sum) over l > j. `total` is that sum over all levels.

    Each sum is accumulated towards the mode, so that small sums keep their relative accuracy.
    """
    cdef Py_ssize_t j
    cdef double above = 0, below = 0, scale = 1 / (1 + p.weight_sum)
    for j in range(p.d - 1, p.mode - 1, -1):
        above += f[j + 1]
        out[j] = above * scale
    for j in range(p.mode):
        below += f[j]
        out[j] = total - below * scale


cdef double compute_kl_divergence(const Distribution* p, const double* y) noexcept nogil:
    """Return KL(q ‖ p) for q[l] = y[l − 1] − y[l], as a sum of non-negative terms."""
    cdef Py_ssize_t level
    cdef double q, probability, total = 0, log_total = log1p(p.weight_sum)
    cdef double scale = 1 / (1 + p.weight_sum)
    for level in range(p.d + 1):
        q = (y[level - 1] if level else 1) - (y[level] if level < p.d else 0)
        if q >= 1:
            return log_total - p.logit[level]
        probability = scale * (1 if level == p.mode else p.weight[level])
        if q <= 0:
            total += probability
        elif 0.5 * q < probability < 2 * q:
            total += max(q * log1p((q - probability) / probability) - (q - probability), 0.0)
        else:
            total += q * (log(q) + log_total - p.logit[level]) - (q - probability)
    return total


def compute_gibbs(
    cnp.ndarray scores,
    double gamma,
    cnp.ndarray mu,
    cnp.ndarray target,
    double[::1] losses,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Compute P(level > j) for each j and, given a target, the loss."""
    cdef Py_ssize_t b, d = scores.shape[1]
    cdef Rows x = get_rows(scores, stop, d), out = get_rows(mu, stop, d)
    cdef Rows y = get_rows(target, stop, d)
    cdef double* workspace = <double*> allocate((3 * d + 2) * sizeof(double))
    cdef Distribution p = Distribution(d, 0, workspace + d, workspace + 2 * d + 1, 0)
    with nogil:
        for b in range(start, stop):
            compute_distribution(&p, read_row(x, b, workspace), gamma)
            compute_tail_sums(&p, p.weight, 1, workspace)
            write_row(out, b, workspace)
            if y.data:
                losses[b] = gamma * compute_kl_divergence(&p, read_row(y, b, workspace))
    free(workspace)


def compute_gibbs_vjp(
    cnp.ndarray scores,
    double gamma,
    cnp.ndarray g,
    cnp.ndarray product,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Compute Cov(y, ⟨y, g⟩) / gamma for the random vertex y."""
    cdef Py_ssize_t b, level, d = scores.shape[1]
    cdef Rows x = get_rows(scores, stop, d), cotangent = get_rows(g, stop, d)
    cdef Rows out = get_rows(product, stop, d)
    cdef double mean
    cdef double* workspace = <double*> allocate((3 * d + 2) * sizeof(double))
    cdef Distribution p = Distribution(d, 0, workspace + d, workspace + 2 * d + 1, 0)
    cdef double* f = p.logit
    with nogil:
        for b in range(start, stop):
            compute_distribution(&p, read_row(x, b, workspace), gamma)
            compute_level_scores(p.mode, read_row(cotangent, b, workspace), d, f)
            for level in range(d + 1):
                f[level] = select(p.weight[level] > 0, f[level] * p.weight[level], 0.0)
            mean = sum_in_lanes(f, d + 1) / (1 + p.weight_sum)
            for level in range(d + 1):
                f[level] = (f[level] - mean * p.weight[level]) / gamma
            compute_tail_sums(&p, f, 0, workspace)
            write_row(out, b, workspace)
    free(workspace)


# PAVA runs on scores times this factor, so that no product of a sum and a block size overflows.
cdef double SCORE_SCALE = 2.0 ** -80


cdef void append_scaled_row(
    Blocks* blocks, const double* x, Py_ssize_t d, double* z, double* upper
) noexcept nogil:
    """Append a row of scaled scores. From the first -inf on, they are 0 and `upper` is -inf."""
    cdef Py_ssize_t j, n = d
    for j in range(d):
        z[j], upper[j] = SCORE_SCALE * x[j], DBL_MAX
        n = min(n, j if x[j] == -INFINITY else d)
    append_sequence(blocks, z, n)
    if n < d:
        for j in range(n, d):
            z[j], upper[j] = 0, -INFINITY
        append_sequence(blocks, z + n, d - n)


cdef void add_complementarity(
    const Blocks* blocks,
    const double* z,
    const double* means,
    const double* y,
    Py_ssize_t d,
    double* losses,
) noexcept nogil:
    """Add ⟨fit − scores, y⟩ for each row. Summation by parts makes every term non-negative."""
    cdef Py_ssize_t p, j, first = 0, end
    cdef double multiplier, total
    for p in range(blocks.count):
        end = first + <Py_ssize_t> blocks.size[p]
        if end > first + 1:
            multiplier = total = 0
            for j in range(first, end - 1):
                multiplier += means[j] - z[j]
                total += max(multiplier, 0.0) * max(y[j] - y[j + 1], 0.0)
            losses[first // d] += total / SCORE_SCALE
        first = end


def fit_isotonic(
    cnp.ndarray scores,
    cnp.ndarray fit,
    cnp.ndarray g,
    cnp.ndarray target,
    double[::1] losses,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Compute the non-increasing least-squares fit to the scores.

    Given `g`, average it in place over each block. Given a target, add ⟨fit − scores, y⟩ to
    `losses`.
    """
    cdef Py_ssize_t j, n, d = scores.shape[1], b = start, rows_per_chunk = get_rows_per_chunk(d)
    cdef Py_ssize_t capacity = rows_per_chunk * (d + 2) + OUTPUT_PADDING
    cdef Rows rows = get_rows(scores, stop, d), y = get_rows(target, stop, d)
    cdef Rows cotangent = get_rows(g, stop, d)
    cdef double* fits = get_doubles(fit, scores.shape[0] * d)
    cdef double* z = <double*> allocate(4 * capacity * sizeof(double))
    cdef double* means = z + capacity
    cdef double* out
    cdef Blocks blocks = Blocks(0, z + 2 * capacity, z + 3 * capacity)
    with nogil:
        while b < stop:
            n, out, blocks.count = min(rows_per_chunk, stop - b) * d, fits + b * d, 0
            for j in range(n // d):
                append_scaled_row(&blocks, read_row(rows, b + j, means), d, z + j * d, out + j * d)
            pool_violators(&blocks, d)
            expand_means(&blocks, means)
            for j in range(n):
                out[j] = min(max(means[j] * (1 / SCORE_SCALE), -DBL_MAX), out[j])
            if y.data:
                add_complementarity(
                    &blocks, z, means, read_row(slice_flat(y, b * d, n), 0, blocks.total), d,
                    &losses[b],
                )
            if cotangent.data:
                sum_blocks(&blocks, read_row(slice_flat(cotangent, b * d, n), 0, z))
                expand_means(&blocks, means)
                write_row(slice_flat(cotangent, b * d, n), 0, means)
            b += rows_per_chunk
    free(z)
