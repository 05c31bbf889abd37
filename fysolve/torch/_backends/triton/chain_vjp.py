"""The product of the Jacobian of a chain's Gibbs marginals with a vector, which is symmetric.

It is the tangent of the backward sweep of `chain`. With the vector v as a second set of scores,
let a(i) be the expected v-score of a prefix that ends in tag i. The tangent of P(i | next tag j) is
P(i | j) (a(i) + v(i, j) − c(j)) / gamma, where c(j) is the mean of the first two terms over i.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fysolve.torch._backends.triton.chain import (
    ChainParts,
    allocate_parts,
    clamp_gamma,
    compute_conditionals,
    describe_operand,
    find_stop,
    get_chain_index,
    launch_chains,
    load_boundary,
    load_forward_values,
    load_is_kept,
    load_matrix,
    load_transitions,
    load_unary,
    sweep_forward,
)
from fysolve.torch._backends.triton.elementary import INF, fill_nan


def compute_gibbs_vjp(
    vectors: Sequence[Tensor],
    unary: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    gamma: float = 1.0,
) -> ChainParts:
    """J v for each chain. `vectors` are shaped like the first two or all four `ChainParts`.

    They may hold any value where a marginal is 0.
    """
    batch_size, n, m = unary.shape
    products = allocate_parts(unary, transitions)
    pairs = vectors[1][:, None] if transitions.ndim == 2 else vectors[1]
    boundaries = vectors[2:] or (None, None)
    launch_chains(
        chain_vjp_kernel,
        *(unary, transitions, start, end, mask, lengths),
        clamp_gamma(gamma),
        *map(describe_operand, (vectors[0], pairs, *boundaries), (3, 4, 2, 2)),
        unary.new_empty(batch_size, n, 3, m, dtype=torch.float32),
        unary.new_empty(batch_size, n, m, dtype=torch.float32),
        tuple(products),
    )
    return products


@triton.jit
def _compute_tangent_terms(forward_values, matrix, prefix, pair_vectors, gamma):
    """P(i | j), a(i) + v(i, j) where that is not 0, and c(j)."""
    values, peaks, remainders = forward_values
    gaps = (values[:, None] + matrix) - peaks[None, :]
    conditionals = compute_conditionals(gaps, remainders, gamma)
    terms = tl.where(conditionals > 0, prefix[:, None] + pair_vectors, 0.0)
    return conditionals, terms, tl.sum(conditionals * terms, 0)


@triton.jit(do_not_specialize=["n"])
def chain_vjp_kernel(
    unary,
    transitions,
    start,
    end,
    mask,
    lengths,
    n,
    m: tl.constexpr,
    gamma,
    unary_vectors,
    transition_vectors,
    start_vectors,
    end_vectors,
    workspace,
    prefixes,
    outputs,
    TAGS: tl.constexpr,
    PER_POSITION: tl.constexpr,
):
    chain, tags = get_chain_index(), tl.arange(0, TAGS)
    workspace += chain * n * 3 * m
    stop, is_length_valid = find_stop(mask, lengths, n)
    is_valid, _ = sweep_forward(
        unary, transitions, start, end, mask, stop, m, gamma, workspace, TAGS, PER_POSITION
    )

    means, needs_matrix = load_boundary(start_vectors, m, TAGS), stop > 0
    matrix, pair_vectors = tl.zeros((TAGS, TAGS), tl.float32), tl.zeros((TAGS, TAGS), tl.float32)
    for t in range(stop):
        if load_is_kept(mask, t, stop):
            if needs_matrix | (t == stop - 1):
                matrix = load_transitions(transitions, end, t, stop, m, TAGS)[0]
                pair_vectors = load_matrix(transition_vectors, end_vectors, t, stop, m, TAGS)
                needs_matrix &= PER_POSITION
            forward_values = load_forward_values(workspace, t, m, TAGS)
            prefix = means + load_unary(unary_vectors, t, stop, m, TAGS).to(tl.float32)
            # J ignores a constant. Remove that of the likeliest tag, so that `prefix` stays small.
            is_peak = (forward_values[0] == tl.max(forward_values[0])) & (tl.abs(prefix) < INF)
            origin = tl.max(tl.where(is_peak, prefix, -INF))
            prefix -= tl.where(origin > -INF, origin, 0.0)
            tl.store(prefixes + (chain * n + t) * m + tags, prefix, tags < m)
            means = _compute_tangent_terms(forward_values, matrix, prefix, pair_vectors, gamma)[2]
    tl.debug_barrier()  # other threads read `prefixes` next

    marginals = tl.where(tags == 0, 1.0, 0.0)
    tangents = tl.where(is_valid & is_length_valid, tl.zeros_like(marginals), fill_nan(tags))
    end_tangents, counts = tangents, tl.zeros((TAGS, TAGS), tl.float32) + tangents[:, None]
    is_pair = (tags[:, None] < m) & (tags[None, :] < m)
    pair_offsets = tags[:, None] * m + tags[None, :]
    needs_matrix = stop > 0
    for step in range(stop):
        t = stop - 1 - step
        if load_is_kept(mask, t, stop):
            if needs_matrix & (step > 0):  # at first, both matrices still hold the end's values
                matrix = load_transitions(transitions, end, t, stop, m, TAGS)[0]
                pair_vectors = load_matrix(transition_vectors, end_vectors, t, stop, m, TAGS)
                needs_matrix &= PER_POSITION
            prefix = tl.load(prefixes + (chain * n + t) * m + tags, tags < m, 0.0)
            conditionals, terms, centers = _compute_tangent_terms(
                load_forward_values(workspace, t, m, TAGS), matrix, prefix, pair_vectors, gamma
            )
            edges = conditionals * marginals[None, :]
            edge_tangents = tl.where(edges > 0, edges * (terms - centers[None, :]) / gamma, 0.0)
            edge_tangents += conditionals * tangents[None, :]
            marginals, tangents = tl.sum(edges, 1), tl.sum(edge_tangents, 1)
            end_tangents = tl.where(step == 0, tangents, end_tangents)
            tl.store(outputs[0] + (chain * n + t) * m + tags, tangents, tags < m)
            if PER_POSITION:
                matrix_pointer = outputs[1] + (chain * (n - 1) + t) * m * m
                tl.store(matrix_pointer + pair_offsets, edge_tangents, is_pair & (step > 0))
            elif step > 0:
                counts += edge_tangents

    if not PER_POSITION:
        tl.store(outputs[1] + chain * m * m + pair_offsets, counts, is_pair)
    tl.store(outputs[2] + chain * m + tags, tangents, tags < m)
    tl.store(outputs[3] + chain * m + tags, end_tangents, tags < m)
