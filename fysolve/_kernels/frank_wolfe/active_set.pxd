# One instance's active set: Wolfe's minimum-norm-point corrections, in a metric H.
#
# It maximizes ⟨θ, μ⟩ − Q(μ) over the hull of its vertices, where Q is a quadratic with Hessian H
# and gradient u at μ. L factors the Gram matrix (V − origin) H (V − origin)ᵀ + ridge · 11ᵀ, which
# is positive definite while the vertices are affinely independent. An origin near μ keeps it well
# conditioned when the vertices share a large common component.
#
# Vertices with disjoint supports, as on a simplex, are orthogonal under a diagonal H. L is then the
# diagonal factor of V H Vᵀ, and `origin` is instead 1 at the coordinates that they use.

from libc.math cimport fabs
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove, memset

cimport fysolve._kernels.frank_wolfe.cholesky as cholesky
from fysolve._kernels.common.runtime cimport allocate, check_interrupt, reallocate
from fysolve._kernels.frank_wolfe.support cimport Support, stop_tracking
from fysolve._kernels.frank_wolfe.vertex cimport (
    Vertex, assign, bound_rounding_error, clear, compute_squared_norm, count_overlap, gather,
    is_disjoint, is_equal, scatter
)


cdef enum:
    MIN_DIAGONAL_COUNT = 32  # for fewer vertices, a dense factor is as fast as a diagonal one
    MIN_FULL_COUNT = 16  # fewer vertices are never over the memory budget


cdef struct ActiveSet:
    # Rows of arrays that belong to the batch, each of length d.
    Py_ssize_t d
    const double* theta
    double* mu
    double* gradient
    double* origin
    const double* diagonal  # NULL where H = gamma · I, and so u = gamma · μ
    double gamma
    # H adds Aᵀ diag(signs) A. The `rank` signs are stored after the rows of A.
    double* low_rank
    Py_ssize_t rank
    # Tracked only where H = gamma · I. Workspaces are then valid only at these coordinates.
    Support support
    Py_ssize_t max_vertices  # the memory budget of a dense factor
    Py_ssize_t max_entries  # the memory budget of all vertices

    Py_ssize_t count
    Py_ssize_t capacity
    Vertex* vertices
    double* weights  # shares one allocation with the next five arrays
    double* ones  # L⁻¹1
    double* residual  # L⁻¹ V (θ − u), up to a multiple of `ones`
    double* step
    double* weight_change  # accumulated over the current correction
    double* workspace
    cholesky.Factor factor
    double ridge
    double origin_squared
    bint is_aligned  # H = gamma · I, and all vertices in the factor have one pattern

    Vertex candidate  # the oracle's last vertex
    int stall_count  # consecutive corrections that changed nothing
    Py_ssize_t operation_count  # operations since the last interrupt check
    Py_ssize_t factorization_count
    Py_ssize_t drop_count  # since Q was set
    double progress  # the total increase of the objective over all corrections


cdef inline double dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    cdef double result = 0
    cdef Py_ssize_t i
    for i in range(n):
        result += a[i] * b[i]
    return result


cdef inline int count_operations(ActiveSet* s) except -1 nogil:
    """Count the operations for one vertex, and check for an interrupt every few milliseconds."""
    s.operation_count += s.count * (s.count + s.vertices.first_size) + s.d * (s.rank + 1)
    if s.operation_count > 20000000:
        s.operation_count = 0
        check_interrupt()
    return 0


cdef inline bint contains_candidate(const ActiveSet* s) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(s.count):
        if is_equal(&s.vertices[j], &s.candidate):
            return True
    return False


cdef inline bint is_full(const ActiveSet* s) noexcept nogil:
    """Return whether adding the candidate would exceed the memory budget."""
    cdef Py_ssize_t j, entry_count = s.candidate.size
    if s.count < MIN_FULL_COUNT:
        return False
    if s.factor.is_diagonal:
        if is_disjoint(&s.candidate, s.origin) or contains_candidate(s):
            return s.count * s.candidate.size > s.d + s.max_entries
    for j in range(s.count):
        entry_count += s.vertices[j].size
    return s.count >= s.max_vertices or entry_count > s.max_entries


cdef inline void release_metric(ActiveSet* s) noexcept nogil:
    cholesky.release(&s.factor)
    free(s.low_rank)
    s.low_rank, s.rank = NULL, 0


cdef inline void clear_vertices(ActiveSet* s) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(s.count):
        clear(&s.vertices[j])
    s.count = 0
    cholesky.reset(&s.factor, False)


cdef inline void release(ActiveSet* s) noexcept nogil:
    clear_vertices(s)
    clear(&s.candidate)
    release_metric(s)
    stop_tracking(&s.support)
    free(s.vertices)
    free(s.weights)


cdef inline int append_candidate(ActiveSet* s, double weight) except -1 nogil:
    """Move the candidate into the set, without updating the factor."""
    cdef Py_ssize_t capacity = s.capacity + s.capacity // 2 + 8
    cdef double* buffer
    if s.count == s.capacity:
        s.vertices = <Vertex*> reallocate(s.vertices, capacity * sizeof(Vertex))
        buffer = <double*> allocate(6 * capacity * sizeof(double))
        memset(buffer, 0, 6 * capacity * sizeof(double))
        if s.count:
            memcpy(buffer, s.weights, s.count * sizeof(double))
            memcpy(buffer + capacity, s.ones, s.count * sizeof(double))
        free(s.weights)
        s.weights, s.ones, s.residual = buffer, buffer + capacity, buffer + 2 * capacity
        s.step, s.weight_change, s.workspace = (
            buffer + 3 * capacity, buffer + 4 * capacity, buffer + 5 * capacity
        )
        s.capacity = capacity
    s.vertices[s.count] = s.candidate
    s.weights[s.count] = weight
    s.candidate.index = NULL
    s.count += 1
    return 0


cdef inline void add_combination(
    const ActiveSet* s, const double* weights, double* out
) noexcept nogil:
    """out += Vᵀ weights."""
    cdef Py_ssize_t j
    for j in range(s.count):
        scatter(&s.vertices[j], weights[j], out)


cdef inline void clear_vector(const ActiveSet* s, double* x) noexcept nogil:
    cdef Py_ssize_t t
    if s.support.index == NULL:
        memset(x, 0, s.d * sizeof(double))
    for t in range(s.support.size):
        x[s.support.index[t]] = 0


cdef inline void subtract_from_scores(
    const ActiveSet* s, const double* u, double* out
) noexcept nogil:
    """out = θ − u, on the support."""
    cdef Py_ssize_t i, t
    for i in range(s.d if s.support.index == NULL else 0):
        out[i] = s.theta[i] - u[i]
    for t in range(s.support.size):
        i = s.support.index[t]
        out[i] = s.theta[i] - u[i]


cdef inline void update_point(ActiveSet* s) noexcept nogil:
    """Rebuild μ from the weights, so that its small coordinates keep their relative accuracy."""
    cdef Py_ssize_t i, t
    cdef double total = 0, gamma = s.gamma
    for i in range(s.count):
        total += s.weights[i]
    for i in range(s.count):
        s.weights[i] /= total
    clear_vector(s, s.mu)
    add_combination(s, s.weights, s.mu)
    for i in range(s.d if s.diagonal == NULL and s.support.index == NULL else 0):
        s.gradient[i] = gamma * s.mu[i]
    for t in range(s.support.size):
        i = s.support.index[t]
        s.gradient[i] = gamma * s.mu[i]


cdef inline (double, double) compute_gain_term(
    double theta, double u, double v, double mu
) noexcept nogil:
    """Return (θ − u) (v − μ) for one coordinate, and its rounding error."""
    cdef double size = fabs(v) + fabs(mu), term = (theta - u) * (v - mu)
    # The cap keeps the sum finite for scores such as finfo.min.
    cdef double error = min(bound_rounding_error(fabs(theta) + fabs(u)), 1e300) * size
    return term if size != 0 else 0, error if size != 0 else 0


cdef inline double compute_gain(
    const ActiveSet* s, const double* u, double* work, double* rounding
) noexcept nogil:
    """⟨θ − u, v − μ⟩ for the candidate v, and its rounding error. Leaves v in `work`."""
    cdef const Vertex* v = &s.candidate
    cdef const double* theta = s.theta
    cdef const double* mu = s.mu
    cdef double gain = 0, total_error = 0, term, error
    cdef Py_ssize_t i, t
    clear_vector(s, work)
    scatter(v, 1, work)
    for i in range(s.d if s.support.index == NULL else 0):
        term, error = compute_gain_term(theta[i], u[i], work[i], mu[i])
        gain += term
        total_error += error
    for t in range(s.support.size):
        i = s.support.index[t]
        term, error = compute_gain_term(theta[i], u[i], work[i], mu[i])
        gain += term
        total_error += error
    total_error += v.linear_error
    for i in range(s.count):
        gain += s.weights[i] * (v.linear - s.vertices[i].linear)
        total_error += s.weights[i] * s.vertices[i].linear_error
    rounding[0] = total_error
    return gain


cdef inline void apply_metric(const ActiveSet* s, const double* x, double* out) noexcept nogil:
    cdef Py_ssize_t d = s.d, i, r
    cdef const double* row
    cdef double factor = s.gamma
    if s.diagonal == NULL:
        for i in range(d):
            out[i] = factor * x[i]
        return
    for i in range(d):
        out[i] = s.diagonal[i] * x[i]
    for r in range(s.rank):
        row = s.low_rank + r * d
        factor = s.low_rank[s.rank * d + r] * dot(row, x, d)
        for i in range(d):
            out[i] += factor * row[i]


cdef inline double compute_curvature(
    const ActiveSet* s, const Vertex* v, double* work
) noexcept nogil:
    """(v − origin)ᵀ H (v − origin). Leaves H (v − origin) at `work + d`."""
    cdef Py_ssize_t i
    for i in range(s.d):
        work[i] = -s.origin[i]
    scatter(v, 1, work)
    apply_metric(s, work, work + s.d)
    return max(dot(work, work + s.d, s.d), 0.0)


cdef inline (double, double) center_vertex(
    const ActiveSet* s, const Vertex* v, double* work
) noexcept nogil:
    """Leave x = H (v − origin) at `work + d`. Return ⟨x, v − origin⟩ and ⟨x, origin⟩."""
    cdef Py_ssize_t i, t
    cdef double squared_norm = 0, origin_product = 0
    cdef double* image = work + s.d
    if s.support.index == NULL:
        squared_norm = compute_curvature(s, v, work)
        return squared_norm, dot(s.origin, image, s.d)
    clear_vector(s, image)
    scatter(v, 1, image)
    for t in range(s.support.size):
        i = s.support.index[t]
        image[i] -= s.origin[i]
        squared_norm += s.gamma * image[i] * image[i]
        image[i] *= s.gamma
        origin_product += s.origin[i] * image[i]
    return squared_norm, origin_product


cdef inline double extend_factor(ActiveSet* s, double* work) except -1 nogil:
    """Append the next unfactored vertex to the factor. Return the pivot's reciprocal."""
    cdef Py_ssize_t k = s.factor.size, j
    cdef Vertex* v = &s.vertices[k]
    cdef const Vertex* other
    cdef double squared_norm, offset, inverse
    cholesky.reserve(&s.factor, s.capacity)
    if s.factor.is_diagonal:
        assign(v, 1, s.origin)
        s.ones[k] = cholesky.append_diagonal(
            &s.factor, compute_squared_norm(v, s.diagonal, s.gamma)
        )
        return s.ones[k]
    if k == 0:
        s.is_aligned = s.diagonal == NULL and v.pattern != 0
        s.origin_squared = dot(s.origin, s.origin, s.d)
    s.is_aligned &= v.pattern == s.vertices[0].pattern
    if s.is_aligned:
        # Comparing labels row by row vectorizes, and gathering does not.
        v.origin_product = gather(v, s.origin)
        offset = s.origin_squared - v.origin_product
        squared_norm = s.gamma * max(v.first_size - v.origin_product + offset, 0.0)
        for j in range(k):
            other = &s.vertices[j]
            s.workspace[j] = (
                s.gamma * (count_overlap(v, other) - other.origin_product + offset) + s.ridge
            )
    else:
        squared_norm, offset = center_vertex(s, v, work)
        offset = s.ridge - offset
        for j in range(k):
            s.workspace[j] = gather(&s.vertices[j], work + s.d) + offset
    inverse = cholesky.append_row(&s.factor, s.workspace, squared_norm + s.ridge)
    s.ones[k] = (1 - dot(s.workspace, s.ones, k)) * inverse
    return inverse


cdef inline void reset_factor(ActiveSet* s, double weighted, double mean_square) noexcept nogil:
    """Set the ridge to the scale of the Gram matrix, from the means of its diagonal.

    `weighted` is the mean under H, weighted because under an entropy a vertex of small weight has a
    very large curvature. `mean_square` is the mean under the identity.
    """
    cdef double min_curvature = s.gamma if s.diagonal == NULL or s.d == 0 else s.diagonal[0]
    cdef Py_ssize_t i
    for i in range(0 if s.diagonal == NULL else s.d):
        min_curvature = min(min_curvature, s.diagonal[i])
    s.ridge = max(weighted, min_curvature * mean_square)
    if not s.ridge > 0:
        s.ridge = s.gamma
    cholesky.reset(&s.factor, False)


cdef inline bint has_diagonal_gram(const ActiveSet* s, double* work) noexcept nogil:
    """Return whether there are many vertices, with disjoint supports, and H is diagonal."""
    cdef Py_ssize_t j
    if s.count < MIN_DIAGONAL_COUNT or s.rank:
        return False
    clear_vector(s, work)
    for j in range(s.count):
        if not (
            is_disjoint(&s.vertices[j], work)
            and compute_squared_norm(&s.vertices[j], s.diagonal, s.gamma) > 1e-300
        ):
            return False
        assign(&s.vertices[j], 1, work)
    return True


cdef inline int factorize(ActiveSet* s, double* work) except -1 nogil:
    """Recompute the factor, as a diagonal one if possible."""
    if not has_diagonal_gram(s, work):
        return factorize_dense(s, work)
    memset(s.origin, 0, s.d * sizeof(double))
    cholesky.reset(&s.factor, True)
    while s.factor.size < s.count:
        extend_factor(s, work)
    return 0


cdef inline int factorize_dense(ActiveSet* s, double* work) except -1 nogil:
    """Recompute the factor, with the current μ as the origin."""
    cdef Py_ssize_t j
    cdef double weighted = 0, mean_square = 0
    memcpy(s.origin, s.mu, s.d * sizeof(double))
    for j in range(s.count):
        weighted += s.weights[j] * compute_curvature(s, &s.vertices[j], work)
        mean_square += dot(work, work, s.d) / s.count
        count_operations(s)
    reset_factor(s, weighted, mean_square)
    while s.factor.size < s.count:
        extend_factor(s, work)
        count_operations(s)
    return 0


cdef inline void transform_residual(ActiveSet* s) noexcept nogil:
    """Center the vertex scores in `residual`, for accuracy, and multiply them by L⁻¹."""
    cdef double mean = dot(s.weights, s.residual, s.count)
    cdef Py_ssize_t j
    for j in range(s.count):
        s.residual[j] -= mean
    cholesky.solve_lower(&s.factor, s.residual)


cdef inline void recompute_residual(ActiveSet* s, double* work) noexcept nogil:
    """Recompute `residual` from the scores, which discards accumulated rounding error."""
    cdef Py_ssize_t i
    subtract_from_scores(s, s.gradient, work)
    for i in range(s.count):
        s.residual[i] = gather(&s.vertices[i], work) + s.vertices[i].linear
    transform_residual(s)


cdef inline void compute_newton_step(ActiveSet* s) noexcept nogil:
    """Compute the change of weights, summing to 0, that equalizes the vertex scores."""
    cdef Py_ssize_t k = s.count, j
    cdef double multiplier = dot(s.ones, s.residual, k) / dot(s.ones, s.ones, k)
    for j in range(k):
        s.residual[j] -= multiplier * s.ones[j]
    memcpy(s.step, s.residual, k * sizeof(double))
    cholesky.solve_upper(&s.factor, s.step)


cdef inline void drop_vertex(ActiveSet* s, Py_ssize_t j) noexcept nogil:
    cdef Py_ssize_t tail_count = s.count - j - 1
    cholesky.remove_row(&s.factor, j, s.ones, s.residual, s.workspace)
    if s.factor.is_diagonal:
        assign(&s.vertices[j], 0, s.origin)
    clear(&s.vertices[j])
    memmove(s.vertices + j, s.vertices + j + 1, tail_count * sizeof(Vertex))
    memmove(s.weights + j, s.weights + j + 1, tail_count * sizeof(double))
    memmove(s.weight_change + j, s.weight_change + j + 1, tail_count * sizeof(double))
    s.count -= 1


cdef inline int correct_weights(ActiveSet* s, double* work) except -1 nogil:
    """Maximize over the convex hull, and drop each vertex whose weight reaches 0."""
    cdef bint has_hessian = s.diagonal != NULL
    # Under the squared norm such a weight is rounding error, and would destroy an exact zero.
    cdef double negligible = 0 if has_hessian else 1e-15, step_size, max_step, change
    cdef Py_ssize_t j, blocking, blocking_count
    memset(s.weight_change, 0, s.count * sizeof(double))
    if has_hessian:
        memset(work, 0, s.d * sizeof(double))
    while s.count > 1:
        compute_newton_step(s)
        step_size, blocking, blocking_count = 1, -1, 0
        for j in range(s.count):
            blocking_count += s.weights[j] + s.step[j] <= negligible
        for j in range(s.count if blocking_count else 0):
            if s.weights[j] + s.step[j] <= negligible:
                max_step = min(s.weights[j] / -s.step[j], 1.0) if s.step[j] < 0 else 1
                if max_step <= step_size:
                    step_size, blocking = max_step, j
        s.progress += step_size * (1 - step_size / 2) * dot(s.residual, s.residual, s.count)
        for j in range(s.count):
            change = max(step_size * s.step[j], -s.weights[j])
            s.weights[j] += change
            s.weight_change[j] += change
            s.residual[j] *= 1 - step_size
        if blocking < 0:
            break
        if has_hessian:
            scatter(&s.vertices[blocking], s.weight_change[blocking] - s.weights[blocking], work)
        drop_vertex(s, blocking)
        s.drop_count += 1
        count_operations(s)
    if has_hessian:
        # Update u incrementally: computed from μ, a large H would amplify μ's rounding error.
        add_combination(s, s.weight_change, work)
        apply_metric(s, work, work + s.d)
        for j in range(s.d):
            s.gradient[j] += work[s.d + j]
    update_point(s)
    return 0


cdef inline int restart_at_candidate(ActiveSet* s, double* work) except -1 nogil:
    """Move all weight to the candidate."""
    cdef Py_ssize_t i
    for i in range(s.d):
        work[i] = -s.mu[i]
    scatter(&s.candidate, 1, work)
    apply_metric(s, work, work + s.d)
    for i in range(s.d):
        s.gradient[i] += work[s.d + i]
    clear_vertices(s)
    append_candidate(s, 1)
    update_point(s)
    return 0


cdef inline double add_candidate(ActiveSet* s, double gain, double* work) except -1 nogil:
    """Add the candidate with weight 0, to the factor too. Returns the pivot's reciprocal."""
    cdef double weighted
    cdef const Vertex* v
    cdef bint is_changed  # whether the factor needs the other layout
    if s.count == 1:
        memcpy(s.origin, s.mu, s.d * sizeof(double))
        weighted = min(compute_curvature(s, &s.candidate, work), gain)
        reset_factor(s, weighted, dot(work, work, s.d))
        extend_factor(s, work)
    append_candidate(s, 0)
    v = &s.vertices[s.count - 1]
    if s.factor.is_diagonal:
        is_changed = not (
            is_disjoint(v, s.origin) and compute_squared_norm(v, s.diagonal, s.gamma) > 1e-300
        )
    else:
        is_changed = s.count == MIN_DIAGONAL_COUNT and has_diagonal_gram(s, work)
    if not is_changed:
        return extend_factor(s, work)
    factorize(s, work)
    return cholesky.get_last_inverse(&s.factor)


cdef inline int add_and_correct(
    ActiveSet* s, double gain, double rounding, double* work
) except -1 nogil:
    """Add the candidate, whose score under θ − u exceeds μ's by `gain`, and correct the weights."""
    cdef bint needs_recompute = s.diagonal != NULL or gain < 1e6 * rounding
    cdef const void* candidate_id = s.candidate.index
    cdef double inverse = 0
    if gain > 1e12 * s.gamma and gain > 1e12 * compute_curvature(s, &s.candidate, work):
        return restart_at_candidate(s, work)
    cdef bint is_duplicate = (needs_recompute or s.stall_count > 0) and contains_candidate(s)
    if s.stall_count >= 2:
        factorize(s, work)
        s.factorization_count += 1
    if not is_duplicate:
        inverse = add_candidate(s, gain, work)
    if s.count > 1:
        if needs_recompute or s.stall_count or s.count % 32 == 0:
            recompute_residual(s, work)
        else:
            # The last correction equalized the scores of all other vertices.
            memset(s.residual, 0, s.count * sizeof(double))
            s.residual[s.count - 1] = gain * inverse
        correct_weights(s, work)
    s.stall_count = 0 if s.vertices[s.count - 1].index == candidate_id else s.stall_count % 2 + 1
    return 0
