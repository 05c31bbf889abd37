# Root finding for the threshold t at which Σ r(z − t) has a given value, where r is the inverse
# link function (φ′)⁻¹ of a separable regularizer.
#
# r is the sigmoid for the binary entropy. Otherwise it is (1 + bu)^(1/b), or exp(u) at b = 0,
# clipped at r(0) = 1. For b > 1, r′ is unbounded at the zero of r, so the threshold is stored
# relative to that point: a variable `t` represents the threshold t + `origin`.

from libc.float cimport DBL_EPSILON, DBL_MAX
from libc.math cimport INFINITY, expm1, fabs, log, rint, sqrt
from libc.string cimport memcpy

from fysolve._kernels.common.float_rows cimport Rows, sum_in_lanes
from fysolve._kernels.common.selection cimport count_above
from fysolve._kernels.common.vmath cimport (
    select, vexp, vexp_nonpositive, vlog, vlog1p, vlog_normal, vmax
)

cdef enum:
    LANES = 8
    SATURATED = 800  # exp(-SATURATED) is 0


cdef struct Link:
    bint is_binary
    double power  # b
    double anchor  # score / gamma at u = 0
    double gamma


cdef struct ThresholdSearch:
    Link link
    double origin
    Py_ssize_t n  # a multiple of LANES
    double* z  # padded with -inf
    double* values  # r where z ≤ t, and 1 − r where z > t, to preserve relative accuracy
    double* derivatives  # r′
    double* workspace


cdef struct LinkSum:
    double saturated_count  # Σ r = saturated_count + lower_sum − upper_deficit
    double lower_sum  # Σ r over z ≤ t
    double upper_deficit  # Σ (1 − r) over z > t
    double lower_derivative
    double upper_derivative


cdef inline ThresholdSearch make_search(Link link, double* buffer, Py_ssize_t d) noexcept nogil:
    """Initialize a search in `buffer`, which has size 4 (d + LANES)."""
    cdef ThresholdSearch search
    search.link, search.origin, search.n = link, 1 / link.power if link.power > 1 else 0, 0
    search.z = buffer
    search.values = buffer + d + LANES
    search.derivatives = buffer + 2 * (d + LANES)
    search.workspace = buffer + 3 * (d + LANES)
    return search


cdef inline void load_scores(
    ThresholdSearch* search, const double* x, Py_ssize_t n, double reference, double divisor
) noexcept nogil:
    """Set z = (x − reference) / divisor."""
    cdef Py_ssize_t i
    cdef double scale = min(max(1 / divisor, 1 / DBL_MAX), DBL_MAX)
    for i in range(n):
        search.z[i] = (x[i] - reference) * scale
    pad_scores(search, n)


cdef inline void pad_scores(ThresholdSearch* search, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    search.n = (n + LANES - 1) // LANES * LANES
    for i in range(n, search.n):
        search.z[i] = -INFINITY


cdef inline void evaluate_link(ThresholdSearch* search, double t) noexcept nogil:
    cdef Py_ssize_t i, n = search.n
    cdef const double* z = search.z
    cdef double* values = search.values
    cdef double* derivatives = search.derivatives
    cdef double r, x, b = search.link.power, inverse = 1 / b, intercept = (b <= 1) - b * t
    cdef double saturation_point = t + search.origin
    cdef bint is_interior
    if search.link.is_binary:
        for i in range(n):
            x = vexp_nonpositive(-fabs(z[i] - t))
            values[i] = r = x / (1 + x)
            derivatives[i] = r * (1 - r)
    elif b == 0:
        for i in range(n):
            values[i] = derivatives[i] = select(z[i] > t, 0.0, vexp_nonpositive(min(z[i] - t, 0.0)))
    elif b == 1:
        for i in range(n):
            x = intercept + z[i]
            is_interior = (x > 0) & (z[i] <= t)
            values[i], derivatives[i] = select(is_interior, x, 0.0), select(is_interior, 1.0, 0.0)
    elif b == 0.5:
        for i in range(n):
            x = intercept + 0.5 * z[i]
            derivatives[i] = r = select((x > 0) & (z[i] <= t), x, 0.0)
            values[i] = r * r
    elif b < 0.5:
        for i in range(n):
            x = b * (z[i] - t)
            is_interior = (x > -1) & (x <= 0)
            x = select(is_interior, x, 0.0)
            values[i] = r = select(is_interior, vexp_nonpositive(vlog1p(x) * inverse), 0.0)
            derivatives[i] = r / (1 + x)
    else:
        for i in range(n):
            x = intercept + b * z[i]
            is_interior = (x > 1e-300) & (z[i] <= saturation_point)
            x = select(is_interior, x, 1.0)
            values[i] = r = select(is_interior, vexp_nonpositive(vlog_normal(x) * inverse), 0.0)
            derivatives[i] = r / x


cdef inline LinkSum compute_link_sum(ThresholdSearch* search, double t) noexcept nogil:
    evaluate_link(search, t)
    cdef Py_ssize_t above = count_above(search.z, search.n, t + search.origin)
    if not (search.link.is_binary and above):
        return LinkSum(
            above, sum_in_lanes(search.values, search.n), 0,
            sum_in_lanes(search.derivatives, search.n), 0,
        )
    cdef double lower_sum, upper_deficit, lower_derivative, upper_derivative
    lower_sum, upper_deficit = sum_partitions(search, search.values, t)
    lower_derivative, upper_derivative = sum_partitions(search, search.derivatives, t)
    return LinkSum(above, lower_sum, upper_deficit, lower_derivative, upper_derivative)


cdef inline (double, double) sum_partitions(
    ThresholdSearch* search, const double* x, double t
) noexcept nogil:
    """Return the sums of `x` over z ≤ t and over z > t."""
    cdef Py_ssize_t i, n = search.n
    cdef const double* z = search.z
    cdef double* masked = search.workspace
    for i in range(n):
        masked[i] = select(z[i] > t, 0.0, x[i])
    cdef double below = sum_in_lanes(masked, n)
    for i in range(n):
        masked[i] = x[i] - masked[i]
    return below, sum_in_lanes(masked, n)


cdef inline void prune_scores(ThresholdSearch* search, double low) noexcept nogil:
    """Drop the entries with r = 0 for every threshold ≥ `low`, if they are the large majority."""
    cdef double value, cutoff = low + search.origin - 1.0001 / search.link.power
    cdef Py_ssize_t i, kept = 0
    cdef const double* z = search.z
    cdef double* candidates = search.workspace
    if search.n > 8 * LANES and 8 * count_above(z, search.n, cutoff) < search.n:
        for i in range(search.n):
            candidates[kept] = value = z[i]
            kept += value > cutoff
        search.z = candidates
        pad_scores(search, kept)


cdef inline double compute_residual(LinkSum link_sum, double total) noexcept nogil:
    return (link_sum.saturated_count - total) + (link_sum.lower_sum - link_sum.upper_deficit)


cdef inline void write_prediction(
    const ThresholdSearch* search, double t, Py_ssize_t n, double* mu
) noexcept nogil:
    """Write r(z − t) to `mu`. `t` must be the threshold that was evaluated last."""
    cdef Py_ssize_t i
    cdef double saturation_point = t + search.origin
    for i in range(n):
        mu[i] = select(
            search.z[i] > saturation_point, 1 - search.values[i], min(search.values[i], 1.0)
        )


cdef inline double find_threshold(
    ThresholdSearch* search, double total, Py_ssize_t n, double* mu
) noexcept nogil:
    """Return the threshold at which `mu` sums to `total`. The ⌈total⌉-th largest z must be 0."""
    cdef double b = search.link.power, t = -search.origin, low = -SATURATED, high = SATURATED
    cdef double positive, negative, step, resolution
    cdef LinkSum link_sum
    cdef int iteration = 0
    cdef ThresholdSearch reduced = search[0]  # a copy that `prune_scores` may reduce
    if not search.link.is_binary:
        low, high = t, 0 if b > 1 else min(log(n) + 1, (1 + 4 * DBL_EPSILON) / b)
    while True:
        if b:
            prune_scores(&reduced, low)
        link_sum = compute_link_sum(&reduced, t)
        positive = link_sum.lower_sum + max(link_sum.saturated_count - total, 0.0)
        negative = link_sum.upper_deficit + max(total - link_sum.saturated_count, 0.0)
        if fabs(positive - negative) <= 4 * DBL_EPSILON * positive:
            if reduced.n < search.n:
                evaluate_link(search, t)
            write_prediction(search, t, n, mu)
            return t + search.origin
        if positive > negative:
            low = t
        else:
            high = t
        resolution = DBL_EPSILON * fabs(t) + (1e-290 if b > 1 else DBL_EPSILON)
        if high - low <= 3 * resolution:
            interpolate_prediction(search, total, low, high, n, mu)
            return low + search.origin

        # Newton step on positive^b or log(positive / negative), which are nearly linear in t.
        if b == 1:
            step = 1 - negative / positive
        elif b == 0:
            step = log(positive / negative)
        else:
            step = -expm1(b * log(negative / positive)) / b
        step /= link_sum.lower_derivative / positive + (
            link_sum.upper_derivative / negative if link_sum.upper_derivative else 0
        )
        if fabs(step) < resolution:
            step = resolution if positive > negative else -resolution
        t += step
        iteration += 1
        if not low < t < high or (iteration > 16 and iteration % 2):
            t = 0.5 * (low + high)
            if b > 1 and low < 4 * high:
                t = -sqrt(-low) * sqrt(max(-high, 1e-290))


cdef inline void interpolate_prediction(
    ThresholdSearch* search, double total, double low, double high, Py_ssize_t n, double* mu
) noexcept nogil:
    """Interpolate between two adjacent thresholds, across which a steep r may jump."""
    cdef Py_ssize_t i
    cdef double low_residual = compute_residual(compute_link_sum(search, low), total)
    write_prediction(search, low, n, mu)
    cdef double high_residual = compute_residual(compute_link_sum(search, high), total)
    write_prediction(search, high, n, search.derivatives)
    cdef double fraction = (
        min(max(high_residual / (high_residual - low_residual), 0.0), 1.0)
        if low_residual > high_residual else 0
    )
    for i in range(n):
        mu[i] = min(search.derivatives[i] + fraction * (mu[i] - search.derivatives[i]), 1.0)


cdef inline void compute_inverse_curvature(
    Link link, const double* mu, Py_ssize_t n, double upper, double* out
) noexcept nogil:
    """Write gamma / φ″(μ) to `out`, or 0 where μ is 0 or `upper`."""
    cdef Py_ssize_t i
    if link.is_binary:
        for i in range(n):
            out[i] = mu[i] * (1 - mu[i])
    elif link.power == 0:
        memcpy(out, mu, n * sizeof(double))
    elif link.power == 1:
        for i in range(n):
            out[i] = 1
    else:
        for i in range(n):
            out[i] = vexp(min((1 - link.power) * vlog(mu[i]), 600.0))
    for i in range(n):
        out[i] = select((mu[i] > 0) & (mu[i] < upper), out[i], 0.0)


cdef inline void apply_fixed_sum_jacobian(
    const double* s, const double* g, Py_ssize_t n, double gamma, double* out
) noexcept nogil:
    """Compute (diag(s) − s sᵀ / Σ s) g / gamma, the Jacobian product when Σ μ is fixed."""
    cdef Py_ssize_t i, argmax = 0
    cdef double largest = vmax(s, n)
    while s[argmax] < largest:
        argmax += 1
    # Centering g at the entry with the largest s avoids cancellation when that entry dominates.
    cdef double origin = g[argmax]
    for i in range(n):
        out[i] = select(s[i] > 0, s[i] * (g[i] - origin), 0.0)
    cdef double mean = sum_in_lanes(out, n) / sum_in_lanes(s, n) if largest > 0 else 0
    for i in range(n):
        out[i] = select(s[i] > 0, (out[i] - s[i] * mean) / gamma, 0.0)


cdef inline double estimate_target_error(Rows targets, double y) noexcept nogil:
    """Return a bound on the rounding error of a target entry, which is 0 for an integer."""
    cdef double rounding = 6e-8 if targets.is_single else 1e-13
    return select(y == rint(y), 0.0, rounding * fabs(y))
