"""SparseMAP on one chain as a quadratic flow problem, by a primal-dual interior-point method.

It maximizes ⟨unary, μ⟩ + ⟨transitions, P⟩ − ½‖μ‖² over edge marginals P ≥ 0 whose row and column
sums are μ. Each step is Mehrotra's predictor and corrector, on one factorization of the Laplacian.
"""

cimport cython
cimport numpy as cnp

cimport fysolve._kernels.chain.laplacian as laplacian
cimport fysolve._kernels.common.mehrotra as mehrotra
from fysolve._kernels.chain.laplacian cimport Laplacian
from fysolve._kernels.common.buffers cimport double_data
from fysolve._kernels.common.mehrotra cimport MIN_TOLERANCE, Arcs, Iterate, Reduction
from fysolve._kernels.common.padded_rows cimport LANES, ZEROS, Lanes, pad_size, sum_lanes

import numpy as np

cnp.import_array()


cdef cnp.ndarray pad_rows(values, Py_ssize_t row_count, Py_ssize_t width):
    """A float64 copy of `values`, with zeros up to `row_count` rows and `width` columns."""
    padded = np.zeros((row_count, *values.shape[1:values.ndim - 1], width))
    padded[:len(values), ..., :values.shape[values.ndim - 1]] = values
    return padded


@cython.final
cdef class FlowNetwork:
    """The Laplacian for `tag_weights` `(n, m)` and `transition_weights` `(n - 1, m, m)`."""

    cdef Laplacian system
    cdef cnp.ndarray tag_weights, transition_weights, factor, vectors

    def __init__(self, tag_weights, transition_weights):
        cdef Py_ssize_t n = len(tag_weights), m = tag_weights.shape[1], width = pad_size(m)
        if n < 2 or transition_weights.shape != (n - 1, m, m):
            raise ValueError(f"transition_weights must have shape {(n - 1, m, m)}, for n >= 2")
        self.tag_weights = pad_rows(tag_weights, n, width)
        self.transition_weights = pad_rows(transition_weights, n - 1, width)
        self.factor, self.vectors = np.empty((n, m, 2 * width)), np.zeros((2 * n + 3, width))
        cdef double* vectors = double_data(self.vectors)
        self.system = Laplacian(
            n, m, width, double_data(self.tag_weights), double_data(self.transition_weights),
            double_data(self.factor), vectors, vectors + n * width, vectors + 2 * n * width,
        )

    def factorize(self):
        with nogil:
            laplacian.factorize(&self.system)

    def solve(self, inlet_supplies, outlet_supplies):
        """The potentials `(n, m)` of the inlets and of the outlets, for the supplies at them."""
        cdef Py_ssize_t n = self.system.n, m = self.system.m
        cdef cnp.ndarray inlets = pad_rows(inlet_supplies, n + 1, self.system.width)
        cdef cnp.ndarray outlets = pad_rows(outlet_supplies, n, self.system.width)
        with nogil:
            laplacian.solve(&self.system, double_data(inlets), double_data(outlets))
        return inlets[:n, :m], outlets[:, :m]


cdef struct State:
    const Laplacian* system
    Py_ssize_t size  # of each array over the transitions, in vectors
    double* mu
    double* inlets  # the step in the potentials
    double* outlets
    Arcs arcs  # the transitions


cdef int factorize(void* state) except -1 nogil:
    return laplacian.factorize((<State*> state).system)


cdef Reduction update_state(void* state, double length) noexcept nogil:
    cdef State x = (<State*> state)[0]
    cdef Reduction result = Reduction(ZEROS, ZEROS)
    cdef Py_ssize_t k
    for k in range(x.system.n * x.system.width):
        x.mu[k] += length * x.system.tag_weights[k] * (x.outlets[k] - x.inlets[k])
    for k in range(x.size):
        mehrotra.update_arcs(&x.arcs, k, ZEROS, length, &result)
    return result


cdef Reduction compute_step(void* state, double target, bint is_corrector) noexcept nogil:
    cdef State x = (<State*> state)[0]
    cdef Py_ssize_t n = x.system.n, m = x.system.m, width = x.system.width, i, j, v, k = 0
    cdef Reduction result = Reduction(ZEROS, ZEROS)
    cdef Lanes flow, total
    cdef Lanes* inlets
    for k in range(n * width):
        x.inlets[k] = x.mu[k]
    x.inlets[0] -= 1
    k = 0
    for i in range(n - 1):
        inlets = <Lanes*> (x.inlets + (i + 1) * width)
        for j in range(m):
            total = ZEROS
            for v in range(width // LANES):
                flow = mehrotra.start_step(&x.arcs, k, target, is_corrector)
                total += flow
                inlets[v] = inlets[v] - flow
                k += 1
            x.outlets[i * width + j] = sum_lanes(total) - x.mu[i * width + j]
    laplacian.solve(x.system, x.inlets, x.outlets)
    k = 0
    for i in range(n - 1):
        inlets = <Lanes*> (x.inlets + (i + 1) * width)
        for j in range(m):
            for v in range(width // LANES):
                mehrotra.finish_step(
                    &x.arcs, k, ZEROS, x.outlets[i * width + j] - inlets[v], &result
                )
                k += 1
    return result


def solve_edge_marginals(unary, transitions, is_allowed):
    """The optimal P `(n - 1, m, m)`, with exact zeros. The caller must certify it.

    `unary` is `(n, m)`, and `transitions` broadcasts to `is_allowed`, which marks the transitions
    that some sequence uses. Scores are finite.
    """
    cdef Py_ssize_t n = len(unary), m = unary.shape[1], width = pad_size(m)
    is_used = np.concatenate([is_allowed[:1].any(axis=2), is_allowed.any(axis=1)])
    cdef FlowNetwork network = FlowNetwork(is_used, is_allowed)
    # A constant for each position, in either part, only changes the potentials.
    tag_counts = is_used.sum(axis=1, keepdims=True)
    offsets = ((unary * is_used).sum(axis=1, keepdims=True) - 1) / tag_counts
    cdef cnp.ndarray mu = pad_rows((unary - offsets) * is_used, n, width)
    cdef cnp.ndarray potentials = np.zeros((2, n + 1, width))
    cdef cnp.ndarray arrays = np.zeros((5, n - 1, m, width))
    flows, slacks = arrays[0], arrays[1]
    arc_counts = np.count_nonzero(is_allowed, axis=(1, 2), keepdims=True)
    np.divide(network.transition_weights, arc_counts, out=flows)
    slacks += np.ptp(transitions) + np.abs(mu).max()
    slacks[:, :, :m] += transitions.max() - transitions

    cdef Py_ssize_t size = flows.size // LANES
    cdef Lanes* data = <Lanes*> double_data(arrays)
    cdef Arcs arcs = Arcs(
        data, data + size, data + 2 * size, <Lanes*> double_data(network.transition_weights),
        data + 3 * size, data + 4 * size,
    )
    cdef State state = State(
        &network.system, size, double_data(mu), double_data(potentials),
        double_data(potentials) + (n + 1) * width, arcs,
    )
    cdef Iterate iterate = Iterate(
        &state, arc_counts.sum(), 1, factorize, compute_step, update_state
    )
    with nogil:
        mehrotra.run_iterations(&iterate, MIN_TOLERANCE)
    return np.where(flows > slacks, flows, 0)[:, :, :m]
