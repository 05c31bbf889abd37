"""A separable regularizer on {0 ≤ μ ≤ 1, lower ≤ Σ μ ≤ upper}: one threshold for each instance."""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdlib cimport free

from fysolve._kernels.common.float_rows cimport Rows, get_rows, read_row, sum_in_lanes, write_row
from fysolve._kernels.common.runtime cimport allocate
from fysolve._kernels.common.selection cimport select_kth_largest
from fysolve._kernels.common.vmath cimport select
from fysolve._kernels.separable.threshold_search cimport (
    LANES, Link, LinkSum, ThresholdSearch, apply_fixed_sum_jacobian, compute_inverse_curvature,
    compute_link_sum, compute_residual, estimate_target_error, find_threshold, load_scores,
    make_search, write_prediction,
)

cnp.import_array()

cdef enum:
    UNCONSTRAINED = -1


cdef Py_ssize_t find_active_bound(
    ThresholdSearch* search, const double* x, Py_ssize_t d, Py_ssize_t lower, Py_ssize_t upper
) noexcept nogil:
    """Return the bound that Σ μ would violate at threshold 0, or UNCONSTRAINED."""
    if lower == upper:
        return lower
    load_scores(search, x, d, search.link.anchor * search.link.gamma, search.link.gamma)
    cdef LinkSum link_sum = compute_link_sum(search, -search.origin)
    if compute_residual(link_sum, upper) > 0:
        return upper
    return lower if compute_residual(link_sum, lower) < 0 else UNCONSTRAINED


cdef double compute_target_slack(
    Rows targets, const double* y, Py_ssize_t k, double* workspace
) noexcept nogil:
    """Return k − Σ y, or 0 if it is rounding error, which a large threshold would amplify."""
    cdef Py_ssize_t i
    cdef double slack = k - sum_in_lanes(y, targets.width)
    for i in range(targets.width):
        workspace[i] = estimate_target_error(targets, y[i])
    return slack if fabs(slack) > sum_in_lanes(workspace, targets.width) else 0


def solve(
    cnp.ndarray scores,
    Link link,
    Py_ssize_t lower,
    Py_ssize_t upper,
    cnp.ndarray prediction,
    cnp.ndarray target,
    double[:, ::1] shifted_scores,
    double[::1] losses,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Compute the prediction and, given a target, θ − τ and τ Σ (μ − y) for the threshold τ."""
    cdef Py_ssize_t b, i, k, d = scores.shape[1]
    cdef Rows rows = get_rows(scores, stop, d), out = get_rows(prediction, stop, d)
    cdef Rows targets = get_rows(target, stop, d)
    cdef double* mu = <double*> allocate(6 * (d + LANES) * sizeof(double))
    cdef double* workspace = mu + d
    cdef ThresholdSearch search = make_search(link, workspace + d, d)
    cdef const double* x
    cdef double reference, offset, slack  # τ = reference − offset, unevaluated for accuracy
    with nogil:
        for b in range(start, stop):
            x = read_row(rows, b, workspace)
            k = find_active_bound(&search, x, d, lower, upper)
            reference = offset = 0
            if k == UNCONSTRAINED:
                write_prediction(&search, -search.origin, d, mu)
            elif k == 0:
                offset = -INFINITY
                for i in range(d):
                    mu[i] = 0
            else:
                reference = select_kth_largest(x, d, k, mu)
                load_scores(&search, x, d, reference, link.gamma)
                offset = link.gamma * (link.anchor - find_threshold(&search, k, d, mu))
            write_row(out, b, mu)
            if targets.data:
                for i in range(d):
                    shifted_scores[b, i] = (x[i] - reference) + offset
                slack = 0
                if lower < upper and k > 0:
                    slack = compute_target_slack(targets, read_row(targets, b, workspace), k, mu)
                losses[b] = max(slack * (reference - offset), 0.0) if slack else 0
    free(mu)


def vjp(
    cnp.ndarray scores,
    Link link,
    Py_ssize_t lower,
    Py_ssize_t upper,
    cnp.ndarray prediction,
    cnp.ndarray cotangent,
    cnp.ndarray product,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    cdef Py_ssize_t b, i, d = scores.shape[1]
    cdef Rows rows = get_rows(scores, stop, d), mu = get_rows(prediction, stop, d)
    cdef Rows cotangents = get_rows(cotangent, stop, d), out = get_rows(product, stop, d)
    cdef double* workspace = <double*> allocate(5 * (d + LANES) * sizeof(double))
    cdef ThresholdSearch search = make_search(link, workspace + d, d)
    cdef double* s = search.values
    cdef double* result = search.derivatives
    cdef const double* g
    cdef Py_ssize_t bound
    with nogil:
        for b in range(start, stop):
            bound = find_active_bound(&search, read_row(rows, b, workspace), d, lower, upper)
            compute_inverse_curvature(link, read_row(mu, b, workspace), d, 1, s)
            g = read_row(cotangents, b, workspace)
            if bound == UNCONSTRAINED:
                for i in range(d):
                    result[i] = select(s[i] > 0, s[i] * g[i] / link.gamma, 0.0)
            else:
                apply_fixed_sum_jacobian(s, g, d, link.gamma, result)
            write_row(out, b, result)
    free(workspace)
