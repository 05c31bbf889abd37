# Mehrotra's predictor-corrector method for a flow problem with convex quadratic arc costs.
#
# This file has the formulas for one vector of arcs, and the main loop. A network supplies the
# factorization of its Laplacian, and the passes over its arcs, as the callbacks in `Iterate`.

from libc.math cimport fabs

from fysolve._kernels.common.padded_rows cimport (
    LANES,
    ZEROS,
    Lanes,
    greater,
    select_lanes,
    row_max,
    sum_lanes,
)
from fysolve._kernels.common.runtime cimport check_interrupt


cdef extern from *:
    # A proximal term on the flows. It bounds the arcs' weights, and so the rounding in the flows.
    const double PROXIMAL_WEIGHT "1e-9"
    # The error at which rounding ends the progress.
    const double MIN_TOLERANCE "1e-13"

cdef enum:
    MAX_ITERATIONS = 80


cdef struct Arcs:
    Lanes* flows  # exactly 0 where an arc is forbidden, or is padding
    Lanes* slacks
    Lanes* residuals  # the reduced cost less the slack
    Lanes* weights  # in the Laplacian
    Lanes* flow_steps
    Lanes* slack_steps


cdef struct Reduction:
    # A sum and a maximum over the arcs, which each pass below documents.
    Lanes total
    Lanes maximum


cdef struct Iterate:
    void* network
    double arc_count
    double infeasibility  # the fraction of the initial imbalance that remains
    int (*factorize)(void* network) except -1 nogil
    # Set the Newton step, by `start_step`, a Laplacian solve, and `finish_step`.
    Reduction (*compute_step)(void* network, double target, bint is_corrector) noexcept nogil
    # Take a step of the given length, by `update_arcs`.
    Reduction (*update)(void* network, double length) noexcept nogil


cdef inline void update_arcs(
    Arcs* x, Py_ssize_t k, Lanes curvature, double length, Reduction* result
) noexcept nogil:
    """Take a step, and set the weights. Sums the complementarity, and maximizes the error."""
    cdef Lanes flow = x.flows[k] + length * x.flow_steps[k]
    cdef Lanes slack = x.slacks[k] + length * x.slack_steps[k]
    cdef Lanes residual = (
        (1 - length) * x.residuals[k] - (length * PROXIMAL_WEIGHT) * x.flow_steps[k]
    )
    x.flows[k], x.slacks[k], x.residuals[k] = flow, slack, residual
    x.weights[k] = flow / (slack + (curvature + PROXIMAL_WEIGHT) * flow)
    result.total += flow * slack
    result.maximum = greater(select_lanes(flow, slack, slack, flow), result.maximum)
    result.maximum = greater(greater(residual, -residual), result.maximum)


cdef inline Lanes start_step(
    Arcs* x, Py_ssize_t k, double target, bint is_corrector
) noexcept nogil:
    """Return the flows after a step to a complementarity of `target` at constant potentials."""
    # The required change in flow · slack, divided by the flow.
    cdef Lanes flow = x.flows[k], change = -x.slacks[k]
    if is_corrector:
        change += (target - x.flow_steps[k] * x.slack_steps[k]) / (flow + 1e-300)
        change = select_lanes(flow, ZEROS, change, ZEROS)
    change = x.weights[k] * (change - x.residuals[k])
    x.flow_steps[k] = change
    return flow + change


cdef inline void finish_step(
    Arcs* x, Py_ssize_t k, Lanes curvature, Lanes difference, Reduction* result
) noexcept nogil:
    """Add the effect of `difference`, the step in the tails' potentials less that in the heads'.

    Sums the products of the two steps, and maximizes the relative decrease of flows and slacks.
    """
    cdef Lanes flow = x.flows[k], step = x.flow_steps[k] - x.weights[k] * difference
    cdef Lanes slack_step = difference + (x.residuals[k] + (curvature + PROXIMAL_WEIGHT) * step)
    slack_step = select_lanes(flow, ZEROS, slack_step, ZEROS)
    x.flow_steps[k], x.slack_steps[k] = step, slack_step
    result.total += step * slack_step
    cdef Lanes decrease = greater(-step * x.slacks[k], -slack_step * flow)
    result.maximum = greater(decrease / (flow * x.slacks[k] + 1e-300), result.maximum)


cdef inline double compute_max_length(Reduction* step) noexcept nogil:
    return 1 / max(row_max(<double*> &step.maximum, LANES), 1e-3)


cdef inline int run_iterations(Iterate* x, double tolerance) except -1 nogil:
    """Iterate until each flow or its slack is below `tolerance`, and each residual too."""
    cdef double length, ratio, complementarity
    cdef Reduction step, state = x.update(x.network, 0)
    for _ in range(MAX_ITERATIONS):
        if not max(row_max(<double*> &state.maximum, LANES), x.infeasibility) > tolerance:
            break
        check_interrupt()
        x.factorize(x.network)
        complementarity = sum_lanes(state.total)
        step = x.compute_step(x.network, 0, False)
        length = min(compute_max_length(&step), 1.0)
        ratio = fabs(1 - length + length * length * sum_lanes(step.total) / complementarity)
        step = x.compute_step(x.network, min(ratio, 1.0) ** 3 * complementarity / x.arc_count, True)
        length = min(compute_max_length(&step) * (1 - min(max(ratio, 1e-6), 0.02)), 1.0)
        x.infeasibility *= 1 - length
        state = x.update(x.network, length)
    return 0
