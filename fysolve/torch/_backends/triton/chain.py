"""Viterbi and forward-backward on a batch of chains, with one program for each chain.

`unary` is `(B, n, m)` with m ≤ `MAX_TAG_COUNT`. `transitions` is `(m, m)`, or has four dimensions
and broadcasts to `(B, n − 1, m, m)`. `start` and `end` broadcast to `(B, m)`, and score the first
and the last kept position. The boolean `mask` broadcasts to `(B, n)`, and `lengths` to `(B,)`.
The neighbours of a position that is left out are joined by the earlier one's transitions.

A chain is invalid if a score that it uses is NaN or +inf, if -inf forbids every sequence, or if
its length or one of its tags is out of range.

The end scores act as the last position's transitions, to a final state with tag 0. Each step
subtracts the greatest value, so precision does not depend on n or on offsets in the scores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fysolve.torch._backends.triton.elementary import INF, fill_nan, log1p, reduce_any

MAX_TAG_COUNT = 128  # the transitions must fit in registers

_LOG2_E = tl.constexpr(1.4426950408889634)
_MASK_BLOCK_SIZE = tl.constexpr(256)
_WARP_COUNTS = {32: 4, 64: 16, 128: 16}


class ChainParts(NamedTuple):
    """Each chain's marginals or gradient: zeros at a left-out position, and NaN if invalid."""

    unary: Tensor  # (B, n, m), in the dtype of the scores; the others are float32
    transitions: Tensor  # (B, m, m) for shared transitions, or else (B, n − 1, m, m)
    start: Tensor  # (B, m)
    end: Tensor  # (B, m)


def compute_best_tags(
    unary: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """The best tags `(B, n)`.

    Tags are -1 at a position that is left out, and throughout an invalid chain. Of tied sequences,
    the one with the lowest last tag wins, and so on backwards.
    """
    tags = unary.new_full(unary.shape[:2], -1, dtype=torch.int64)
    backpointers = unary.new_empty(unary.shape, dtype=torch.int8)
    scores = unary, transitions, start, end, mask, lengths
    launch_chains(viterbi_kernel, *scores, backpointers, tags)
    return tags


def compute_gibbs_marginals(
    unary: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    gamma: float | None = 1.0,
) -> ChainParts:
    """The marginals of the distribution P(y) ∝ exp(score(y) / gamma).

    If `gamma` is None, they are those of the sequence that `compute_best_tags` returns.
    """
    marginals = allocate_parts(unary, transitions)
    scores = unary, transitions, start, end, mask, lengths
    _launch_forward_backward(scores, gamma, None, None, marginals)
    return marginals


def compute_gibbs_loss(
    unary: Tensor,
    transitions: Tensor,
    tags: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    gamma: float | None = 1.0,
) -> tuple[Tensor, ChainParts]:
    """−gamma log P(`tags`) `(B,)` in float32, and its gradient for each chain.

    `tags` is `(B, n)`, and may hold any value at a position that is left out. A forbidden sequence
    has the loss +inf, and an invalid chain NaN. If `gamma` is None, the loss is the perceptron's.
    """
    losses = unary.new_empty(len(unary), dtype=torch.float32)
    gradient = allocate_parts(unary, transitions)
    scores = unary, transitions, start, end, mask, lengths
    _launch_forward_backward(scores, gamma, tags, losses, gradient)
    return losses, gradient


def allocate_parts(unary: Tensor, transitions: Tensor) -> ChainParts:
    batch_size, n, m = unary.shape
    if transitions.ndim == 2:
        pairs = unary.new_empty(batch_size, m, m, dtype=torch.float32)
    else:
        pairs = unary.new_zeros(batch_size, max(n - 1, 0), m, m, dtype=torch.float32)
    ends = [unary.new_empty(batch_size, m, dtype=torch.float32) for _ in range(2)]
    return ChainParts(unary.new_zeros(unary.shape), pairs, *ends)


def _launch_forward_backward(
    scores: tuple[Any, ...],
    gamma: float | None,
    tags: Tensor | None,
    losses: Tensor | None,
    parts: ChainParts,
) -> None:
    batch_size, n, m = scores[0].shape
    workspace = scores[0].new_empty(batch_size, n, 3, m, dtype=torch.float32)
    gamma, outputs = None if gamma is None else clamp_gamma(gamma), tuple(parts)
    tags_operand = describe_operand(tags, 2)
    launch_chains(forward_backward_kernel, *scores, gamma, tags_operand, workspace, losses, outputs)


def clamp_gamma(gamma: float) -> float:
    """Return the nearest value whose inverse is also a normal float32."""
    return min(max(float(gamma), 1e-37), 1e37)


def describe_operand(x: Tensor | None, ndim: int) -> tuple[Tensor, tuple[int, ...]] | None:
    """The tensor with its strides when broadcast to `ndim` dimensions."""
    if x is None:
        return None
    return x, (0,) * (ndim - x.ndim) + tuple([s * (n > 1) for n, s in zip(x.shape, x.stride())])


def launch_chains(kernel: Any, *arguments: Any) -> None:
    unary, transitions = arguments[:2]
    batch_size, n, m = unary.shape
    if batch_size:
        padded_tag_count = max(triton.next_power_of_2(m), 2)
        warp_count = _WARP_COUNTS.get(padded_tag_count, 1)
        kernel[(batch_size,)](
            *map(describe_operand, arguments, (3, 4, 2, 2, 2, 1)),
            n,
            m,
            *arguments[6:],
            TAGS=padded_tag_count,
            PER_POSITION=transitions.ndim == 4,
            enable_fp_fusion=True,
            maxnreg=min(255, 2048 // warp_count),  # ptxas otherwise spills with registers to spare
            num_warps=warp_count,
        )


@triton.jit
def get_chain_index():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _load_at_position(operand, t, is_loaded):
    pointer, strides = operand
    offset = get_chain_index() * strides[0] + tl.cast(t, tl.int64) * strides[1]
    return tl.load(pointer + offset, is_loaded, 0)


@triton.jit
def load_is_kept(mask, t, stop):
    is_kept = (t >= 0) & (t < stop)
    if mask is not None:
        is_kept &= _load_at_position(mask, t, is_kept) != 0
    return is_kept


@triton.jit
def find_stop(mask, lengths, n):
    """One more than the last kept position, and whether the length is in range."""
    stop, is_valid = n, n >= 0
    if lengths is not None:
        length = tl.load(lengths[0] + get_chain_index() * lengths[1][0]).to(tl.int64)
        is_valid = (length >= 0) & (length <= n)
        stop = tl.where(is_valid, length, n).to(tl.int32)
    if mask is not None:
        stops = tl.zeros((_MASK_BLOCK_SIZE,), tl.int32)
        for start in range(0, stop, _MASK_BLOCK_SIZE):
            t = start + tl.arange(0, _MASK_BLOCK_SIZE)
            stops = tl.where(load_is_kept(mask, t, stop), t + 1, stops)
        stop = tl.max(stops)
    return stop, is_valid


@triton.jit
def load_unary(unary, t, stop, m, TAGS: tl.constexpr):
    pointer, strides = unary
    tags = tl.arange(0, TAGS)
    pointer += get_chain_index() * strides[0] + tl.cast(t, tl.int64) * strides[1]
    return tl.load(pointer + tags.to(tl.int64) * strides[2], tags < tl.where(t < stop, m, 0), -INF)


@triton.jit
def load_boundary(scores, m, TAGS: tl.constexpr):
    """The start or end scores, which are 0 by default."""
    tags = tl.arange(0, TAGS)
    if scores is not None:
        pointer, strides = scores
        pointer += get_chain_index() * strides[0] + tags.to(tl.int64) * strides[1]
        return tl.load(pointer, tags < m, -INF).to(tl.float32)
    else:
        return tl.where(tags < m, 0.0, -INF)


@triton.jit
def load_matrix(transitions, end, t, stop, m, TAGS: tl.constexpr):
    """The matrix `[from, to]` after position t, padded with -inf."""
    source, destination = tl.arange(0, TAGS)[:, None], tl.arange(0, TAGS)[None, :]
    if t < stop - 1:
        pointer, strides = transitions
        pointer += get_chain_index() * strides[0] + tl.cast(t, tl.int64) * strides[1]
        pointer += source.to(tl.int64) * strides[2] + destination.to(tl.int64) * strides[3]
        matrix = tl.load(pointer, (source < m) & (destination < m), -INF).to(tl.float32)
    else:
        matrix = tl.where(destination == 0, load_boundary(end, m, TAGS)[:, None], -INF)
    return matrix


@triton.jit
def load_transitions(transitions, end, t, stop, m, TAGS: tl.constexpr):
    """`load_matrix` minus its maximum, and whether it is valid."""
    matrix = load_matrix(transitions, end, t, stop, m, TAGS)
    peak = tl.max(tl.where(matrix == matrix, matrix, INF))
    return matrix - tl.where(peak > -INF, peak, 0.0), peak < INF


@triton.jit
def _add_normalized(first, second):
    """first + second − max(first + second), and whether that maximum is finite.

    The maximum is subtracted from the larger term, where it cancels an offset exactly.
    """
    total = first + second
    peak = tl.max(tl.where(total == total, total, INF))
    is_larger = tl.abs(first) > tl.abs(second)
    normalized = tl.where(is_larger, (first - peak) + second, (second - peak) + first)
    return normalized, tl.abs(peak) < INF


@triton.jit
def sweep_forward(
    unary,
    transitions,
    start,
    end,
    mask,
    stop,
    m,
    gamma,
    workspace,
    TAGS: tl.constexpr,
    PER_POSITION: tl.constexpr,
):
    """Whether the scores are valid, and the last matrix, which holds the end scores.

    The message to each tag is peaks + gamma log(1 + remainders). At each kept position,
    `workspace` gets the forward values, peaks and remainders, or backpointers if it is int8.
    """
    tags = tl.arange(0, TAGS)
    matrix, needs_matrix, is_valid = tl.zeros((TAGS, TAGS), tl.float32), stop > 0, stop >= 0
    peaks, log_sums = load_boundary(start, m, TAGS), tl.zeros((TAGS,), tl.float32)
    # Each iteration loads the next one's inputs, which hides the memory latency.
    next_row, is_next_kept = load_unary(unary, 0, stop, m, TAGS), load_is_kept(mask, 0, stop)
    for t in range(stop):
        row, is_kept = next_row.to(tl.float32), is_next_kept
        next_row = load_unary(unary, t + 1, stop, m, TAGS)
        is_next_kept = load_is_kept(mask, t + 1, stop)
        if is_kept:
            if needs_matrix | (t == stop - 1):
                matrix, is_matrix_valid = load_transitions(transitions, end, t, stop, m, TAGS)
                is_valid &= is_matrix_valid
                needs_matrix &= PER_POSITION
            values, is_finite = _add_normalized(row, peaks)
            is_valid &= is_finite
            values += log_sums
            paths = values[:, None] + matrix
            peaks = tl.max(paths, 0)
            if workspace.dtype.element_ty == tl.int8:
                best = tl.min(tl.where(paths == peaks[None, :], tags[:, None], m - 1), 0)
                tl.store(workspace + tl.cast(t, tl.int64) * m + tags, best, tags < m)
            else:
                finite_peaks = tl.where(peaks > -INF, peaks, 0.0)
                remainders = tl.zeros((TAGS,), tl.float32)
                if gamma is not None:
                    gaps = paths - finite_peaks[None, :]
                    terms = tl.where(gaps < 0, tl.exp2(gaps * (_LOG2_E / gamma)), 0.0)
                    tie_counts = tl.sum(tl.where(gaps == 0, 1.0, 0.0), 0)
                    remainders = tl.sum(terms, 0) + tl.maximum(tie_counts - 1.0, 0.0)
                    log_sums = gamma * log1p(remainders)
                pointers = workspace + tl.cast(t, tl.int64) * 3 * m + tags
                tl.store(pointers, values, tags < m)
                tl.store(pointers + m, finite_peaks, tags < m)
                tl.store(pointers + 2 * m, remainders, tags < m)
    tl.debug_barrier()  # other threads read the workspace next
    return is_valid & ((tl.max(peaks) > -INF) | (stop == 0)), matrix


@triton.jit(do_not_specialize=["n"])
def viterbi_kernel(
    unary,
    transitions,
    start,
    end,
    mask,
    lengths,
    n,
    m: tl.constexpr,
    backpointers,
    best_tags,
    TAGS: tl.constexpr,
    PER_POSITION: tl.constexpr,
):
    chain = get_chain_index()
    backpointers += chain * n * m
    stop, is_length_valid = find_stop(mask, lengths, n)
    is_valid, _ = sweep_forward(
        unary, transitions, start, end, mask, stop, m, None, backpointers, TAGS, PER_POSITION
    )
    is_valid &= is_length_valid

    tag = 0
    for step in range(tl.where(is_valid, stop, 0)):
        t = stop - 1 - step
        if load_is_kept(mask, t, stop):
            tag = tl.load(backpointers + tl.cast(t, tl.int64) * m + tag).to(tl.int32)
            tl.store(best_tags + chain * n + t, tag)


@triton.jit
def load_forward_values(workspace, t, m, TAGS: tl.constexpr):
    tags = tl.arange(0, TAGS)
    pointers = workspace + tl.cast(t, tl.int64) * 3 * m + tags
    in_bounds = tags < tl.where(t >= 0, m, 0)
    values = tl.load(pointers, in_bounds, -INF)
    return values, tl.load(pointers + m, in_bounds, 0.0), tl.load(pointers + 2 * m, in_bounds, 0.0)


@triton.jit
def compute_conditionals(gaps, remainders, gamma):
    """P(tag | next tag). If `gamma` is None, the lowest of the best tags has probability 1."""
    if gamma is None:
        tags = tl.arange(0, gaps.shape[0])[:, None]
        best = tl.min(tl.where(gaps == 0, tags, gaps.shape[0]), 0)
        return tl.where(tags == best[None, :], 1.0, 0.0)
    else:
        return tl.exp2(gaps * (_LOG2_E / gamma)) * (1.0 / (1.0 + remainders))[None, :]


@triton.jit(do_not_specialize=["n"])
def forward_backward_kernel(
    unary,
    transitions,
    start,
    end,
    mask,
    lengths,
    n,
    m: tl.constexpr,
    gamma,
    targets,
    workspace,
    losses,
    outputs,
    TAGS: tl.constexpr,
    PER_POSITION: tl.constexpr,
):
    """The forward sweep stores what defines P(tag | next tag), and the backward sweep applies it.

    The loss is the sum of −gamma log P(tag | next tag) over the target, so no term is negative.
    """
    chain, tags = get_chain_index(), tl.arange(0, TAGS)
    workspace += chain * n * 3 * m
    stop, is_length_valid = find_stop(mask, lengths, n)
    is_valid, matrix = sweep_forward(
        unary, transitions, start, end, mask, stop, m, gamma, workspace, TAGS, PER_POSITION
    )
    is_valid &= is_length_valid
    if targets is not None:
        for first in range(0, stop, _MASK_BLOCK_SIZE):
            positions = first + tl.arange(0, _MASK_BLOCK_SIZE)
            given = _load_at_position(targets, positions, load_is_kept(mask, positions, stop))
            is_valid &= ~reduce_any((given < 0) | (given.to(tl.int64) >= m))

    marginals = tl.where(is_valid, tl.where(tags < tl.minimum(stop, 1), 1.0, 0.0), fill_nan(tags))
    residuals, end_residuals = marginals * 0.0, marginals * 0.0
    counts = tl.zeros((TAGS, TAGS), tl.float32) + residuals[:, None]
    gap_losses, sum_losses = tl.zeros((TAGS, TAGS), tl.float32), tl.zeros((TAGS,), tl.float32)
    is_pair = (tags[:, None] < m) & (tags[None, :] < m)
    pair_offsets = tags[:, None] * m + tags[None, :]
    target, next_target, previous_target = -1, 0, -1
    previous = load_forward_values(workspace, stop - 1, m, TAGS)
    is_previous_kept, needs_matrix = stop > 0, stop > 0
    if targets is not None:
        previous_target = _load_at_position(targets, stop - 1, stop > 0).to(tl.int32)
    for step in range(stop):
        t = stop - 1 - step
        values, peaks, remainders = previous
        is_kept, target = is_previous_kept, previous_target
        previous = load_forward_values(workspace, t - 1, m, TAGS)
        is_previous_kept = load_is_kept(mask, t - 1, stop)
        if targets is not None:
            previous_target = _load_at_position(targets, t - 1, t > 0).to(tl.int32)
        if is_kept:
            if needs_matrix & (step > 0):  # at first, `matrix` still holds the end scores
                matrix = load_transitions(transitions, end, t, stop, m, TAGS)[0]
                needs_matrix &= PER_POSITION
            gaps = (values[:, None] + matrix) - peaks[None, :]
            is_target = (tags[:, None] == target) & (tags[None, :] == next_target)
            if targets is not None:
                gap_losses -= tl.where(is_target, gaps, 0.0)
                sum_losses += tl.where(tags == next_target, log1p(remainders), 0.0)
                next_target = target
            edges = compute_conditionals(gaps, remainders, gamma) * marginals[None, :]
            marginals = tl.sum(edges, 1)
            residuals = marginals - tl.where(tags == target, 1.0, 0.0)
            end_residuals = tl.where(step == 0, residuals, end_residuals)
            tl.store(outputs[0] + (chain * n + t) * m + tags, residuals, tags < m)
            edges -= tl.where(is_target, 1.0, 0.0)
            if PER_POSITION:
                matrix_pointer = outputs[1] + (chain * (n - 1) + t) * m * m
                if step > 0:
                    tl.store(matrix_pointer + pair_offsets, edges, is_pair)
            elif step > 0:
                counts += edges

    if targets is not None:
        loss = tl.sum(gap_losses)
        if gamma is not None:
            loss += gamma * tl.sum(sum_losses)
        tl.store(losses + chain, tl.where(is_valid, loss, float("nan")))
    if not PER_POSITION:
        tl.store(outputs[1] + chain * m * m + pair_offsets, counts, is_pair)
    tl.store(outputs[2] + chain * m + tags, residuals, tags < m)
    tl.store(outputs[3] + chain * m + tags, end_residuals, tags < m)
