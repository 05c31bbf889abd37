# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The state of a batch, and every step of a Frank-Wolfe iteration except the oracle call."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

cimport fysolve._kernels.frank_wolfe.active_set as active_set
cimport fysolve._kernels.frank_wolfe.merging as merging
cimport fysolve._kernels.frank_wolfe.query_strategy as query_strategy
from fysolve._kernels.frank_wolfe.active_set cimport ActiveSet
from fysolve._kernels.common.buffers cimport (
    double_data, int64_data, get_doubles, get_int64s, make_matrix, make_workspace, make_zeros
)
from fysolve._kernels.frank_wolfe.query_strategy cimport QueryStrategy
from fysolve._kernels.frank_wolfe.active_set_batch cimport ActiveSetBatch
from fysolve._kernels.common.runtime cimport allocate_zeros
from fysolve._kernels.frank_wolfe.support cimport start_tracking
from fysolve._kernels.frank_wolfe.vertex cimport Vertex, bound_rounding_error, gather

import numpy as np

cnp.import_array()

# An ill-conditioned active set amplifies the gap's rounding error by up to this factor.
cpdef enum:
    MAX_ROUNDING_GROWTH = 1024

# The default relative gap of MILP solvers, which is the loosest tolerance in common use.
cdef double RELATIVE_TOLERANCE = 1e-4
SOLVER_TOLERANCE = RELATIVE_TOLERANCE

# Every status above CONVERGED is a failure.
cpdef enum:
    NO_IMPROVEMENT = -1  # an inexact oracle has no better vertex, and its bound exceeds `tol`
    RUNNING = 0
    CONVERGED = 1
    MAX_ITER_REACHED = 2
    STALLED = 3
    SUBOPTIMAL_VERTEX = 5


cdef struct StallDetector:
    # The smallest gap so far, and the state at the last iteration that made progress.
    double best_gap
    double progress
    int64_t n_iter
    Py_ssize_t factorization_count
    # The reference gap and vertex count, and the consecutive iterations that improved neither.
    double reference_gap
    Py_ssize_t max_count
    int64_t stagnant_rounds


cdef double estimate_rounding_growth(
    StallDetector* detector, const ActiveSet* s, double gap
) noexcept nogil:
    """Estimate from stagnation how far the gap's rounding error exceeds that of its sum."""
    if gap < detector.reference_gap / 2 or s.count > detector.max_count:
        detector.reference_gap, detector.max_count = (
            min(gap, detector.reference_gap), max(s.count, detector.max_count)
        )
        detector.stagnant_rounds = 0
    elif gap < INFINITY:
        detector.stagnant_rounds += 1
    return min(max(detector.stagnant_rounds / 3.0, 1.0) ** 3, <double> MAX_ROUNDING_GROWTH)


cdef bint has_stalled(
    StallDetector* detector, const ActiveSet* s, int64_t n_iter, double gap
) noexcept nogil:
    """Return whether neither the gap nor the objective has improved for too many iterations."""
    if gap < 0.99 * detector.best_gap:
        detector.best_gap, detector.progress, detector.n_iter = gap, s.progress, n_iter
        detector.factorization_count = s.factorization_count
    elif s.progress - detector.progress > 1e-4 * detector.best_gap:
        detector.progress, detector.n_iter = s.progress, n_iter
    # Prefer to stop in an iteration that has a finite gap to report.
    cdef int multiplier = 1 if gap < INFINITY else 2
    return (
        n_iter - detector.n_iter > multiplier * (2000 + 30 * s.count)
        or s.factorization_count - detector.factorization_count > multiplier * 200
    )


cdef bint needs_merge(StallDetector* detector, ActiveSet* s) noexcept nogil:
    """Return whether the set is full. If merging has slowed convergence, raise its budget instead.

    With too few points the rate is sublinear, and the solve would not end.
    """
    if not active_set.is_full(s):
        return False
    if detector.stagnant_rounds <= 4 * s.count:
        return True
    detector.stagnant_rounds = 0
    s.max_vertices += s.max_vertices // 8 + 1
    s.max_entries += s.max_entries // 8 + 1
    return active_set.is_full(s)


cdef inline double bound_cancellation_error(
    const ActiveSet* s, double low, double high, const double* v
) noexcept nogil:
    """Bound the gain's error from u = gamma · μ, where μ sums vertices of both signs."""
    cdef Py_ssize_t i
    cdef double size = 0
    if s.diagonal != NULL or not low < 0 < high:
        return 0
    for i in range(s.d if s.support.index == NULL else 0):
        size += fabs(v[i] - s.mu[i])
    for i in range(s.support.size):
        size += fabs(v[s.support.index[i]] - s.mu[s.support.index[i]])
    return bound_rounding_error(s.gamma * min(-low, high)) * size


cdef double compute_active_gain(ActiveSet* s, const double* dual, double* work) noexcept nogil:
    """Return the largest ⟨θ − dual, v − μ⟩ over the active vertices v. Overwrites `work`."""
    cdef Vertex candidate = s.candidate
    cdef double score, best_score = -INFINITY, rounding, gain
    cdef Py_ssize_t j
    for j in range(s.d):
        work[j] = s.theta[j] - dual[j]
    for j in range(s.count):
        score = gather(&s.vertices[j], work) + s.vertices[j].linear
        if score > best_score:
            best_score, s.candidate = score, s.vertices[j]
    gain = active_set.compute_gain(s, dual, work, &rounding)
    s.candidate = candidate
    return gain


@cython.final
cdef class FrankWolfeState(ActiveSetBatch):
    cdef readonly cnp.ndarray gap, rounding, status, is_added
    # Per instance: the objective's unit, the gap to reach, and the rounding error that Ω adds. They
    # are computed here for the squared norm, and set by the model for any other Ω.
    cdef readonly cnp.ndarray unit, target_gap, omega_error
    cdef readonly double cost  # of correcting one instance, roughly, in nanoseconds
    cdef public list full_rows  # the rows whose candidate exceeds the memory budget, or None
    cdef cnp.ndarray oracle_scores
    cdef QueryStrategy* strategies
    cdef StallDetector* stall_detectors
    cdef double tol
    cdef bint is_external
    cdef int64_t max_iter

    def __init__(
        self, theta, tuple linear, double gamma, bint has_hessian, double tol, max_iter,
        bint is_external
    ):
        ActiveSetBatch.__init__(self, theta, linear, gamma, has_hessian)
        cdef Py_ssize_t batch_size = self.batch_size, b
        self.tol, self.is_external, self.cost = tol, is_external, 500 + 3 * self.d
        self.unit = make_zeros(batch_size, cnp.NPY_FLOAT64)
        self.target_gap = make_zeros(batch_size, cnp.NPY_FLOAT64)
        self.omega_error = make_zeros(batch_size, cnp.NPY_FLOAT64)
        self.max_iter = -1 if max_iter is None else min(max_iter, 2**62)
        self.gap = make_zeros(batch_size, cnp.NPY_FLOAT64)
        self.rounding = make_zeros(batch_size, cnp.NPY_FLOAT64)
        self.status = make_zeros(batch_size, cnp.NPY_INT64)
        self.is_added = make_zeros(batch_size, cnp.NPY_BOOL)
        self.strategies = <QueryStrategy*> allocate_zeros(batch_size * sizeof(QueryStrategy))
        self.stall_detectors = <StallDetector*> allocate_zeros(batch_size * sizeof(StallDetector))
        for b in range(batch_size):
            self.stall_detectors[b].best_gap = self.stall_detectors[b].reference_gap = INFINITY
            if not has_hessian:
                start_tracking(&self.sets[b].support, self.d)

    def __dealloc__(self):
        cdef Py_ssize_t b
        for b in range(self.batch_size if self.strategies != NULL else 0):
            free(self.strategies[b].center)
        free(self.strategies)
        free(self.stall_detectors)

    def choose_duals(self, rows):
        """Return the dual points for the next oracle call, and their Fenchel-Young residuals.

        A residual is 0 for u itself, and infinite if only a model of Ω is known. Both arrays are
        None if every row uses u under the squared norm.
        """
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), i, b
        cdef bint is_standard = self.diagonal is None
        cdef QueryStrategy* strategy
        cdef ActiveSet* s
        cdef double* dual
        for i in range(n):
            b, strategy = row[i], &self.strategies[row[i]]
            strategy.query = query_strategy.choose_query(strategy, &self.sets[b])
            if int64_data(self.n_iter)[b] + 1 == self.max_iter:
                strategy.query = query_strategy.STANDARD
            is_standard &= strategy.query == query_strategy.STANDARD
        if is_standard:
            return None, None
        cdef cnp.ndarray duals = make_matrix(n, self.d), residuals = make_zeros(n, cnp.NPY_FLOAT64)
        with nogil:
            for i in range(n):
                b, strategy = row[i], &self.strategies[row[i]]
                s, dual = &self.sets[b], double_data(duals) + i * self.d
                query_strategy.write_dual(strategy, s, dual)
                if strategy.query != query_strategy.STANDARD:
                    double_data(residuals)[i] = (
                        INFINITY if s.diagonal else query_strategy.compute_residual(s, dual)
                    )
        return duals, residuals

    def compute_oracle_scores(self, rows, duals=None):
        """Return θ − u, or θ − `duals`. The next call may overwrite the result.

        For one instance with a small support, only that part of the last result is updated. A
        user's oracle may keep its argument, so it always gets a new array.
        """
        cdef ActiveSet* s = self.sets
        if (
            s.support.index == NULL or duals is not None or self.is_external
            or not self.batch_size == len(rows) == 1
        ):
            return ActiveSetBatch.compute_oracle_scores(self, rows, duals)
        if self.oracle_scores is None:
            self.oracle_scores = ActiveSetBatch.compute_oracle_scores(self, rows)
        active_set.subtract_from_scores(s, s.gradient, double_data(self.oracle_scores))
        return self.oracle_scores

    def update_gaps(self, rows, duals=None, residuals=None, suboptimality_bound=None):
        """Set `gain` and `gap` from the candidates, and return the unconverged rows.

        `gain` is ⟨θ − u, v − μ⟩. `gap` is the same for the `duals` of the oracle call, plus their
        `residuals` and the oracle's `suboptimality_bound`. A built-in oracle's bound is rounding
        error. An external oracle's may be large or infinite, and iterations cannot reduce it.
        """
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), d = self.d, i, b, remaining_count = 0
        cdef const double* supplied = get_doubles(duals, n * d)
        cdef const double* residual = get_doubles(residuals, n)
        cdef const double* bounds = get_doubles(suboptimality_bound, n)
        cdef cnp.ndarray workspace = make_workspace(d)
        cdef double* work = double_data(workspace)
        cdef cnp.ndarray result = make_zeros(n, cnp.NPY_INT64)
        cdef double gain, rounding, suboptimality, cost, length
        cdef double inexactness, known_gain, residual_term
        cdef const double* query_dual
        cdef ActiveSet* s
        with nogil:
            for i in range(n):
                b = row[i]
                s = &self.sets[b]
                suboptimality, inexactness = 0 if bounds == NULL else bounds[i], 0
                if self.is_external:
                    suboptimality, inexactness = 0, suboptimality
                gain = active_set.compute_gain(s, s.gradient, work, &rounding)
                double_data(self.gain)[b] = gain
                if supplied != NULL:
                    gain = active_set.compute_gain(s, supplied + i * d, work, &rounding)
                known_gain = gain
                gain += inexactness
                if (
                    self.is_external
                    and -RELATIVE_TOLERANCE * rounding / bound_rounding_error(1) <= gain < 0
                ):
                    # μ is feasible, so the oracle is suboptimal by at least -gain.
                    suboptimality, gain = max(suboptimality, -gain), 0
                rounding += bound_cancellation_error(
                    s, double_data(self.low)[b], double_data(self.high)[b], work
                )
                rounding += double_data(self.omega_error)[b]
                if s.diagonal == NULL:
                    length = min(max(double_data(self.high)[b], -double_data(self.low)[b]), 1.0)
                    double_data(self.unit)[b] = s.gamma * (length * length if length else 1)
                    double_data(self.target_gap)[b] = self.tol * double_data(self.unit)[b]
                query_dual = s.gradient
                if supplied != NULL:
                    query_dual = supplied + i * d
                if inexactness > 0:
                    known_gain = max(known_gain, compute_active_gain(s, query_dual, work), 0.0)
                else:
                    known_gain = gain
                query_strategy.update_smoothing(
                    &self.strategies[b], s, query_dual, known_gain, double_data(self.gain)[b]
                )
                double_data(self.rounding)[b] = rounding + 2 * suboptimality
                residual_term = residual[i] if residual else 0
                double_data(self.gap)[b] = max(gain + suboptimality, 0.0) + residual_term
                int64_data(self.status)[b] = self.compute_status(
                    b, gain, rounding, inexactness, known_gain + residual_term
                )
                if int64_data(self.status)[b] == RUNNING:
                    int64_data(result)[remaining_count] = b
                    remaining_count += 1
                    cost = 500 + 3 * d + s.count * (s.count // 4 + s.candidate.first_size)
                    self.cost = max(self.cost, cost)
                    if needs_merge(&self.stall_detectors[b], s):
                        with gil:
                            self.full_rows = [*(self.full_rows or ()), b]
                else:
                    active_set.release_metric(s)
                    if supplied != NULL:
                        memcpy(s.gradient, supplied + i * d, d * sizeof(double))
        return rows if remaining_count == n else result[:remaining_count]

    cdef int compute_status(
        self, Py_ssize_t b, double gain, double sum_rounding, double inexactness, double known_gap
    ) noexcept nogil:
        """`known_gap` is the gap over the candidate and the active vertices alone."""
        cdef ActiveSet* s = &self.sets[b]
        cdef double gap = double_data(self.gap)[b], rounding = double_data(self.rounding)[b]
        # μ is a convex combination of earlier vertices, so an optimal vertex scores at least as
        # much. The oracle's own sums may also round at the magnitude of scores outside the support.
        if gain < -max(16 * rounding, 1e-9 * double_data(self.unit)[b]):
            return SUBOPTIMAL_VERTEX
        cdef double target_gap = double_data(self.target_gap)[b], certified_gap = gap
        cdef bint is_inexact = inexactness > target_gap / 2
        if is_inexact:
            gap = known_gap
        rounding += sum_rounding * (estimate_rounding_growth(&self.stall_detectors[b], s, gap) - 1)
        # The scores' rounding does not limit Ω's residual: continue while Newton steps reduce it.
        if (
            s.diagonal != NULL
            and gap - max(gain, 0.0) > target_gap
            and gap < self.stall_detectors[b].best_gap / 16
            and int64_data(self.n_iter)[b] != self.max_iter
        ):
            rounding = 0
        # Only a standard query terminates a solve, so that the Frank-Wolfe gap is reported.
        if gap <= max(target_gap, rounding) and self.strategies[b].query == query_strategy.STANDARD:
            return CONVERGED if certified_gap <= max(target_gap, rounding) else NO_IMPROVEMENT
        if int64_data(self.n_iter)[b] == self.max_iter:
            return MAX_ITER_REACHED
        if has_stalled(&self.stall_detectors[b], s, int64_data(self.n_iter)[b], gap):
            return NO_IMPROVEMENT if is_inexact else STALLED
        return RUNNING

    def add_and_correct(self, rows, min_gain=None):
        """Add the candidates, and maximize over each convex hull.

        Skips a candidate whose gain is at most `min_gain` or the rounding error. `is_added` records
        the decision.
        """
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), i, b
        cdef const double* supplied = get_doubles(min_gain, n)
        cdef cnp.npy_bool* is_added = <cnp.npy_bool*> cnp.PyArray_DATA(self.is_added)
        cdef double gain, rounding, threshold
        cdef bint is_dense
        cdef ActiveSet* s
        cdef cnp.ndarray workspace = make_workspace(2 * self.d)
        with nogil:
            for i in range(n):
                b, s = row[i], &self.sets[row[i]]
                gain, rounding = double_data(self.gain)[b], double_data(self.rounding)[b]
                threshold = rounding / 2 if supplied == NULL else max(supplied[i], rounding / 2)
                is_dense = s.diagonal != NULL and int64_data(self.n_iter)[b] > 60
                is_dense &= double_data(self.low)[b] >= 0
                is_added[b] = query_strategy.accept_candidate(
                    &self.strategies[b], s, gain, threshold, is_dense
                )
                if gain <= double_data(self.target_gap)[b]:
                    query_strategy.end_smoothing(&self.strategies[b])
                if is_added[b]:
                    active_set.add_and_correct(s, gain, rounding, double_data(workspace))

    def merge_vertices(self, Py_ssize_t b, groups):
        """Replace each group of vertices of instance `b` by its weighted mean.

        `groups` holds disjoint, nonempty int64 arrays of indices into its vertices.
        """
        cdef ActiveSet* s = &self.sets[self.check_rows(np.array([b], np.int64))[0]]
        cdef Py_ssize_t size = self.d, p
        for p in range(self.n_parts):
            size += self.parts[p].size
        cdef cnp.ndarray buffer = make_zeros(3 * size, cnp.NPY_FLOAT64)
        cdef double* work = double_data(buffer)
        cdef merging.MergeWorkspace workspace = merging.MergeWorkspace(
            size, work, work + size, <int32_t*> (work + 2 * size)
        )
        self.is_merged[b] = True
        for group in groups:
            merging.merge_group(
                s, get_int64s(group, len(group)), len(group), double_data(self.low)[b],
                double_data(self.high)[b], &workspace
            )
        with nogil:
            merging.remove_freed_vertices(s)
            active_set.factorize(s, work)

    def reoptimize(self, rows, points=None, gradients=None):
        """Factorize and correct, for the quadratic that has `gradients` at `points`."""
        cdef const int64_t* row = self.check_rows(rows)
        cdef Py_ssize_t n = len(rows), d = self.d, i, t
        cdef const double* point = get_doubles(points, n * d)
        cdef const double* gradient = get_doubles(gradients, n * d)
        cdef cnp.ndarray workspace = make_workspace(2 * d)
        cdef double* work = double_data(workspace)
        cdef ActiveSet* s
        with nogil:
            for i in range(n):
                s = &self.sets[row[i]]
                if point != NULL:
                    for t in range(d):
                        work[t] = s.mu[t] - point[i * d + t]
                    active_set.apply_metric(s, work, s.gradient)
                    for t in range(d):
                        s.gradient[t] += gradient[i * d + t]
                s.factorization_count += 1
                s.stall_count = s.drop_count = self.strategies[row[i]].penalized_calls = 0
                if s.count > 1:
                    active_set.factorize(s, work)
                    active_set.recompute_residual(s, work)
                    active_set.correct_weights(s, work)
