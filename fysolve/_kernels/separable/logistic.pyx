"""The sigmoid, its derivative and the one-vs-all logistic loss, in the scores' own precision.

Every array has the dtype of the scores.
"""

cimport numpy as cnp
from cython cimport floating
from libc.float cimport DBL_MAX

from fysolve._kernels.common.buffers cimport get_buffer, get_doubles
from fysolve._kernels.common.float_rows cimport TILE, Tile, add_rows, advance_tile
from fysolve._kernels.common.vmath cimport select, vabs, vexp_nonpositive, vlog1p, vlog_normal

cnp.import_array()


cdef char* get_row_pointer(cnp.ndarray array, cnp.ndarray scores, Py_ssize_t start) except NULL:
    """Return a pointer to row `start` of an array with the dtype and size of `scores`."""
    cdef char* data = get_buffer(array, cnp.PyArray_TYPE(scores), cnp.PyArray_SIZE(scores))
    return data + start * scores.shape[1] * cnp.PyArray_ITEMSIZE(scores)


cdef inline double compute_reciprocal(double gamma) noexcept nogil:
    return min(1 / gamma, DBL_MAX)  # finite, since a score may be 0


cdef void apply_sigmoid(
    const floating* x, floating scale, floating* mu, Py_ssize_t n
) noexcept nogil:
    # Two loops run faster than one, whose long chain of dependencies stalls the processor.
    cdef floating[TILE] odds
    cdef floating one = 1
    cdef Py_ssize_t i, count
    while n:
        count = min(n, <Py_ssize_t> TILE)
        for i in range(count):
            odds[i] = vexp_nonpositive(-vabs(x[i]) * scale)
        for i in range(count):
            mu[i] = select(x[i] > 0, one, odds[i]) / (one + odds[i])
        x, mu, n = x + count, mu + count, n - count


cdef void apply_sigmoid_vjp(
    const floating* x, floating scale, const floating* g, floating* out, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    cdef floating odds, one = 1, zero = 0
    for i in range(n):
        odds = vexp_nonpositive(-vabs(x[i]) * scale)
        out[i] = select(odds > 0, g[i], zero) * (odds * scale / ((one + odds) * (one + odds)))


cdef bint compute_cross_entropy_terms(
    const floating* x,
    double gamma,
    const floating* y,
    floating* gradient,
    double* terms,
    Py_ssize_t n,
) noexcept nogil:
    """Compute the gradient and the loss terms. Return whether any target is fractional."""
    cdef Py_ssize_t i
    cdef floating odds, minority_target, minority_probability, one = 1, zero = 0, strength = gamma
    cdef floating scale = compute_reciprocal(gamma)
    cdef int fractional_count = 0
    for i in range(n):
        # Use the probability of the less likely label: subtracting from 1 would lose accuracy.
        odds = vexp_nonpositive(-vabs(x[i]) * scale)
        minority_probability = odds / (one + odds)
        minority_target = select(x[i] > 0, one - y[i], y[i])
        gradient[i] = select(
            x[i] > 0, minority_target - minority_probability, minority_probability - minority_target
        )
        terms[i] = (
            strength * vlog1p(odds)
            + select(minority_target > 0, vabs(x[i]), zero) * minority_target
        )
        fractional_count += (y[i] > 0) & (y[i] < 1)
    return fractional_count > 0


cdef void compute_entropy_terms(const floating* y, double* terms, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    cdef floating p, one = 1, zero = 0
    for i in range(n):
        p = max(min(y[i], one - y[i]), zero)
        terms[i] = -(p * vlog_normal(p) + (one - p) * vlog1p(-p))


cdef void accumulate_losses(
    const floating* x,
    double gamma,
    const floating* y,
    floating* gradient,
    double* losses,
    double* entropy,
    Py_ssize_t size,
    Py_ssize_t d,
) noexcept nogil:
    cdef double terms[TILE]
    cdef Tile tile = Tile(0, 0, 0, 0)
    cdef Py_ssize_t offset, n
    cdef bint has_fractions
    while advance_tile(&tile, size, d):
        offset, n = tile.offset, tile.rows * tile.width
        has_fractions = compute_cross_entropy_terms(
            x + offset, gamma, y + offset, gradient + offset, terms, n
        )
        add_rows(tile, terms, losses)
        if has_fractions:
            compute_entropy_terms(y + offset, terms, n)
            add_rows(tile, terms, entropy)


def compute_sigmoid(
    cnp.ndarray scores, double gamma, cnp.ndarray mu, Py_ssize_t start, Py_ssize_t stop
):
    cdef char* x = get_row_pointer(scores, scores, start)
    cdef char* out = get_row_pointer(mu, scores, start)
    cdef Py_ssize_t n = (stop - start) * scores.shape[1]
    with nogil:
        if cnp.PyArray_ITEMSIZE(scores) == 4:
            apply_sigmoid[float](<float*> x, compute_reciprocal(gamma), <float*> out, n)
        else:
            apply_sigmoid[double](<double*> x, compute_reciprocal(gamma), <double*> out, n)


def vjp(
    cnp.ndarray scores,
    double gamma,
    cnp.ndarray cotangent,
    cnp.ndarray product,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    cdef char* x = get_row_pointer(scores, scores, start)
    cdef char* g = get_row_pointer(cotangent, scores, start)
    cdef char* out = get_row_pointer(product, scores, start)
    cdef Py_ssize_t n = (stop - start) * scores.shape[1]
    with nogil:
        if cnp.PyArray_ITEMSIZE(scores) == 4:
            apply_sigmoid_vjp[float](
                <float*> x, compute_reciprocal(gamma), <float*> g, <float*> out, n
            )
        else:
            apply_sigmoid_vjp[double](
                <double*> x, compute_reciprocal(gamma), <double*> g, <double*> out, n
            )


def compute_cross_entropy(
    cnp.ndarray scores,
    double gamma,
    cnp.ndarray target,
    cnp.ndarray gradient,
    cnp.ndarray sums,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Add gamma · cross-entropy to `sums[0]`, and the target's own entropy to `sums[1]`."""
    cdef char* x = get_row_pointer(scores, scores, start)
    cdef char* y = get_row_pointer(target, scores, start)
    cdef char* out = get_row_pointer(gradient, scores, start)
    cdef Py_ssize_t size = stop - start, d = scores.shape[1]
    cdef double* losses = get_doubles(sums, 2 * scores.shape[0]) + start
    cdef double* entropy = losses + scores.shape[0]
    with nogil:
        if cnp.PyArray_ITEMSIZE(scores) == 4:
            accumulate_losses[float](
                <float*> x, gamma, <float*> y, <float*> out, losses, entropy, size, d
            )
        else:
            accumulate_losses[double](
                <double*> x, gamma, <double*> y, <double*> out, losses, entropy, size, d
            )
