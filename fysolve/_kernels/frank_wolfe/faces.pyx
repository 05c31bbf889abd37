# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The affine hulls of a batch's active sets: face completion and Jacobian products."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memset

cimport fysolve._kernels.frank_wolfe.active_set as active_set
cimport fysolve._kernels.frank_wolfe.vertex as vertex
from fysolve._kernels.frank_wolfe.active_set cimport ActiveSet, dot
from fysolve._kernels.common.buffers cimport (
    double_data, int64_data, get_doubles, make_matrix, make_workspace, make_zeros
)
from fysolve._kernels.frank_wolfe.active_set_batch cimport ActiveSetBatch
from fysolve._kernels.common.runtime cimport allocate_zeros
from fysolve._kernels.frank_wolfe.vertex cimport Vertex

cnp.import_array()


cdef struct FaceSearch:
    double face_tolerance  # a vertex whose suboptimality is below this is on the face
    double min_step
    double step_size
    int failure_count
    bint has_normal


cdef inline double hash_to_uniform(uint32_t counter) noexcept nogil:
    """Return a pseudo-random number in [-1, 1), by a multiplicative hash."""
    counter = (counter ^ (counter >> 16)) * 0x7feb352dU
    counter = (counter ^ (counter >> 15)) * 0x846ca68bU
    return <int32_t> (counter ^ (counter >> 16)) / 2147483648.0


cdef void preserve_signs(
    const ActiveSet* s, const FaceSearch* search, bint is_nonnegative, double* scores
) noexcept nogil:
    """Clip the perturbed `scores` to the sign of θ − u, where it exceeds the rounding error."""
    cdef Py_ssize_t t
    cdef double score, threshold = 10 * search.min_step
    for t in range(s.d):
        score = s.theta[t] - s.gradient[t]
        # A coordinate at its lower bound of 0 is 0 on the whole smallest face that contains μ.
        if score < -threshold or (score <= 0 and is_nonnegative and s.mu[t] == 0):
            scores[t] = min(scores[t], score / 16)
        elif score > threshold:
            scores[t] = max(scores[t], score / 16)


@cython.final
cdef class FaceBatch(ActiveSetBatch):
    cdef FaceSearch* searches
    cdef cnp.ndarray normals
    cdef bint is_external

    def initialize_search(self, gaps, roundings, units, bint is_external):
        """The arrays give each instance's accuracy, and the unit of its objective."""
        cdef const double* unit = get_doubles(units, self.batch_size)
        cdef const double* gap = get_doubles(gaps, self.batch_size)
        cdef const double* rounding = get_doubles(roundings, self.batch_size)
        cdef double face_tolerance, size, step_size
        cdef Py_ssize_t b
        self.normals, self.is_external = make_matrix(self.batch_size, self.d), is_external
        self.searches = <FaceSearch*> allocate_zeros(self.batch_size * sizeof(FaceSearch))
        for b in range(self.batch_size):
            size = max(double_data(self.high)[b], -double_data(self.low)[b]) or 1
            face_tolerance = max(100 * (min(gap[b], 1e-9 * unit[b]) + rounding[b]), 1e-12 * unit[b])
            step_size = max(1e-6 * unit[b] / min(size, 1.0), 100 * face_tolerance / size)
            self.searches[b] = FaceSearch(
                face_tolerance, face_tolerance / size, step_size, 0, False
            )

    def __dealloc__(self):
        free(self.searches)

    def factorize(self):
        cdef Py_ssize_t b
        cdef cnp.ndarray workspace = make_workspace(2 * self.d)
        with nogil:
            for b in range(self.batch_size):
                if self.sets[b].count > 1:
                    active_set.factorize(&self.sets[b], double_data(workspace))

    def perturb_scores(self, rows):
        """Return θ − u plus a random perturbation orthogonal to the span of the vertices."""
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), d = self.d, i, t
        cdef cnp.ndarray result = make_matrix(n, d), workspace = make_workspace(2 * d)
        cdef double* projection = double_data(workspace)
        cdef double* normal
        cdef FaceSearch* search
        cdef ActiveSet* s
        cdef uint32_t seed
        with nogil:
            for i in range(n):
                s, search = &self.sets[row[i]], &self.searches[row[i]]
                normal = double_data(self.normals) + row[i] * d
                if not search.has_normal:
                    seed = <uint32_t> s.count * 0x9e3779b9U
                    for t in range(d):
                        normal[t] = hash_to_uniform(seed + <uint32_t> t)
                    memset(projection, 0, d * sizeof(double))
                    self.multiply_jacobian(s, normal, False, 2, projection, projection + d)
                    for t in range(d):
                        normal[t] -= s.gamma * projection[t]
                    search.has_normal = True
                for t in range(d):
                    double_data(result)[i * d + t] = (
                        (s.theta[t] - s.gradient[t]) + search.step_size * normal[t]
                    )
                if self.is_external:
                    preserve_signs(
                        s, search, double_data(self.low)[row[i]] >= 0, double_data(result) + i * d
                    )
        return result

    def extend_spans(self, rows):
        """Add the candidates on the face that enlarge the span. Return the incomplete rows."""
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), d = self.d, i, t, remaining_count = 0
        cdef cnp.ndarray result = make_zeros(n, cnp.NPY_INT64), workspace = make_workspace(2 * d)
        cdef double* edge = double_data(workspace)
        cdef double gain, rounding, span_tolerance, offset
        cdef bint can_shrink
        cdef FaceSearch* search
        cdef ActiveSet* s
        with nogil:
            for i in range(n):
                s, search = &self.sets[row[i]], &self.searches[row[i]]
                gain = active_set.compute_gain(s, s.gradient, edge, &rounding)
                for t in range(d):
                    edge[t] -= s.mu[t]
                span_tolerance = 1e-8 * sqrt(dot(edge, edge, d)) + 1e-12 * sqrt(dot(s.mu, s.mu, d))
                offset = fabs(dot(edge, double_data(self.normals) + row[i] * d, d))
                can_shrink = fabs(search.step_size) > search.min_step
                if offset > span_tolerance and gain < -search.face_tolerance and can_shrink:
                    search.step_size *= 0.03
                elif (
                    offset <= span_tolerance
                    or gain < -search.face_tolerance - 2 * fabs(search.step_size) * offset
                ):
                    # In the span, or more suboptimal than the perturbation explains.
                    search.step_size, search.failure_count = (
                        -search.step_size, search.failure_count + 1
                    )
                elif not active_set.is_full(s):
                    active_set.add_candidate(s, INFINITY, double_data(workspace))
                    # The normal is no longer orthogonal to the span.
                    search.failure_count, search.has_normal = 0, False
                else:
                    raise MemoryError("the optimal face exceeds the memory budget")
                int64_data(result)[remaining_count] = row[i]
                remaining_count += search.failure_count < 2
        return result[:remaining_count]

    cdef void multiply_jacobian(
        self, ActiveSet* s, const double* g, bint all_parts, int passes, double* out, double* work
    ) noexcept nogil:
        """Write D (DᵀHD)⁻¹ Dᵀ g to the zeroed `out`, with iterative refinement."""
        cdef Py_ssize_t j, t, p
        cdef const Vertex* v
        for _ in range(passes if s.count > 1 else 0):
            active_set.apply_metric(s, out, work)
            for t in range(s.d):
                work[t] = g[t] - work[t]
            for j in range(s.count):
                v = &s.vertices[j]
                s.residual[j] = vertex.gather(v, work)
                for t in range(v.first_size, v.size if all_parts else 0):
                    s.residual[j] += vertex.get_entry(v, t) * g[v.index[t]]
            active_set.transform_residual(s)
            active_set.compute_newton_step(s)
            active_set.add_combination(s, s.step, out)
            for p in range(self.n_parts if all_parts else 0):
                self.combine_linear_part(s, s.step, p, out + self.parts[p].offset)

    def apply_jacobian(self, cotangents, out):
        """Write the products to the zeroed `out`. Both arrays have concatenated parts."""
        cdef Py_ssize_t width = self.d, b
        for b in range(self.n_parts):
            width += self.parts[b].size
        cdef const double* g = get_doubles(cotangents, self.batch_size * width)
        cdef double* product = get_doubles(out, self.batch_size * width)
        cdef cnp.ndarray workspace = make_workspace(self.d)
        cdef int passes = 2 if self.diagonal is None else 4
        with nogil:
            for b in range(self.batch_size):
                self.multiply_jacobian(
                    &self.sets[b], g + b * width, True, passes, product + b * width,
                    double_data(workspace)
                )
