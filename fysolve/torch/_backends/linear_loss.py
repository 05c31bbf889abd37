"""The entmax loss of a linear layer's logits, in chunks of rows, on any device.

The forward pass keeps only each row's nonzero residuals p − y, so the backward products are
sparse. A row with more of them than the back end's capacity is recomputed in the backward pass,
and goes through dense products. The full logits are never stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 32


class LinearLossBackend(NamedTuple):
    """The kernels and the tuning of one device.

    `options` stands for `alpha, class_weight, ignore_index, label_smoothing`.
    """

    # (logits, target, *options, residuals) -> (losses, scales, normalizers), in place or not
    compute_loss: Callable[..., tuple[Tensor, ...]]
    # (logits, target, *options, values, indices, counts) -> (losses, scales, normalizers)
    compute_sparse_loss: Callable[..., tuple[Tensor, ...]]
    # (offsets, indices, values, matrix) -> the product of a CSR matrix with `matrix`
    multiply_sparse: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    classes_per_slot: int  # the inverse of the density above which a row's products are dense
    forward_chunk_size: int  # the most logits at a time, but at least one row
    backward_chunk_size: int  # the same while the gradients are allocated


class SparseResiduals(NamedTuple):
    """Row i has `counts[i]` nonzero residuals, which are stored if that is at most the capacity."""

    values: Tensor  # (n, capacity)
    indices: Tensor  # (n, capacity), int32
    counts: Tensor  # (n,), int32


def allocate_results(
    backend: LinearLossBackend, hidden: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """The uninitialized results of `compute_linear_loss`."""
    row_count = hidden.shape[0]
    capacity = 2 + weight.shape[0] // backend.classes_per_slot
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return (
        *[hidden.new_empty(row_count, dtype=dtype) for _ in range(3)],
        hidden.new_empty(row_count, capacity),
        hidden.new_empty(row_count, capacity, dtype=torch.int32),
        hidden.new_empty(row_count, dtype=torch.int32),
    )


def compute_linear_loss(
    backend: LinearLossBackend,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: tuple[Any, ...],
) -> tuple[Tensor, ...]:
    """Each row's weighted loss, normalizer and scale, and then the fields of `SparseResiduals`.

    `hidden` is `(n, h)`, `weight` `(d, h)` and `bias` `(d,)`, all of one dtype, to which the logits
    are rounded. `target` holds labels `(n,)` or proportions `(n, d)`.
    """
    results = allocate_results(backend, hidden, weight)
    row_count, (losses, normalizers, scales, *residuals) = len(hidden), results
    workspace = _allocate_logits(weight, row_count, backend.forward_chunk_size)
    for start in range(0, row_count, len(workspace)):
        rows = slice(start, start + len(workspace))
        logits = _compute_logits(hidden[rows], weight, bias, workspace)
        losses[rows], scales[rows], normalizers[rows] = backend.compute_sparse_loss(
            logits, target[rows], *options, *[part[rows] for part in residuals]
        )
    return results


def compute_linear_loss_gradients(
    backend: LinearLossBackend,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: tuple[Any, ...],
    residuals: SparseResiduals,
    row_scales: Tensor,
    needs_gradient: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients in `hidden`, `weight` and `bias`, or None for each that is not needed.

    `row_scales` `(n,)` is each loss's cotangent times its row's scale. This function reads the
    counts on the host, so it cannot be captured in a CUDA graph.
    """
    is_dense = residuals.counts > residuals.values.shape[1]
    dense_rows = is_dense.nonzero()[:, 0]
    sparse_residuals = residuals._replace(counts=residuals.counts.masked_fill(is_dense, 0))
    hidden_gradient, weight_gradient, bias_gradient = _compute_sparse_gradients(
        backend, hidden, weight, sparse_residuals, row_scales, needs_gradient
    )

    workspace = _allocate_logits(weight, len(dense_rows), backend.backward_chunk_size)
    for start in range(0, len(dense_rows), len(workspace)):
        rows = dense_rows[start : start + len(workspace)]
        inputs, scales = hidden[rows], row_scales[rows, None]
        block = _compute_logits(inputs, weight, bias, workspace)
        backend.compute_loss(block, target[rows], *options, block)
        # The scales multiply the smaller factor, which also keeps float16 residuals from underflow.
        if hidden_gradient is not None:
            hidden_gradient[rows] = (block @ weight).mul_(scales)
        if weight_gradient is not None:
            weight_gradient.addmm_(block.T, inputs.mul_(scales))
        if bias_gradient is not None:
            bias_gradient += scales[:, 0].to(block.dtype) @ block
    if bias_gradient is not None:
        bias_gradient = bias_gradient.to(weight.dtype)
    return hidden_gradient, weight_gradient, bias_gradient


def _compute_sparse_gradients(
    backend: LinearLossBackend,
    hidden: Tensor,
    weight: Tensor,
    residuals: SparseResiduals,
    row_scales: Tensor,
    needs_gradient: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    device, counts = hidden.device, residuals.counts
    slots = torch.arange(residuals.values.shape[1], dtype=torch.int32, device=device)
    rows, slots = (slots < counts[:, None]).nonzero(as_tuple=True)
    classes, values = residuals.indices[rows, slots], residuals.values[rows, slots]
    rows, values = rows.int(), values * row_scales[rows]
    del slots

    hidden_gradient = weight_gradient = bias_gradient = None
    if needs_gradient[0]:
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        hidden_gradient = backend.multiply_sparse(offsets, classes, values, weight)
    if needs_gradient[1] or needs_gradient[2]:
        classes, order = classes.sort(stable=True)
        boundaries = torch.arange(len(weight) + 1, dtype=torch.int32, device=device)
        transposed = torch.searchsorted(classes, boundaries), rows[order], values[order]
        del classes, order, rows, values  # before the largest allocation
        if needs_gradient[1]:
            weight_gradient = backend.multiply_sparse(*transposed, hidden)
        if needs_gradient[2]:
            ones = row_scales.new_ones(len(hidden), 1)
            bias_gradient = backend.multiply_sparse(*transposed, ones)[:, 0]
    return hidden_gradient, weight_gradient, bias_gradient


def _allocate_logits(weight: Tensor, row_count: int, chunk_size: int) -> Tensor:
    """A workspace for a chunk's logits. An aligned row count and row stride speed up products."""
    row_stride = len(weight) + -len(weight) % _ALIGNMENT
    chunk_row_count = chunk_size // row_stride
    if chunk_row_count > _ALIGNMENT:
        chunk_row_count -= chunk_row_count % _ALIGNMENT
    return weight.new_empty(max(1, min(row_count, chunk_row_count)), row_stride)[:, : len(weight)]


def _compute_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, workspace: Tensor
) -> Tensor:
    if bias is None:
        return torch.mm(hidden, weight.T, out=workspace[: len(hidden)])
    return torch.addmm(bias, hidden, weight.T, out=workspace[: len(hidden)])
