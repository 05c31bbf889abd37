"""The CPU back end of the fused linear and entmax loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fysolve._operations.entmax import EntmaxLoss
from fysolve.torch._backends.linear_loss import LinearLossBackend
from fysolve.torch._numpy import as_viewable, view_as_numpy
from fysolve.torch._tensors import widen_floats

_BLOCK_SIZE = 2**20  # logits for each call of the kernel, whose residuals then stay in the cache


def _compute_blocks(
    outputs: Tensor,
    logits: Tensor,
    target: Tensor,
    alpha: float,
    class_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of rows and their residuals. `outputs` gets losses, scales and normalizers."""
    operation = EntmaxLoss(float(alpha), ignore_index, label_smoothing)
    weights = () if class_weight is None else (_convert_to_numpy(class_weight),)
    step = max(1, _BLOCK_SIZE // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        operands = map(_convert_to_numpy, (logits[rows], target[rows]))
        losses, residuals, *rest = operation.compute(*operands, *weights)
        outputs.numpy()[:, rows] = losses, *rest
        yield rows, residuals


def _convert_to_numpy(x: Tensor) -> np.ndarray:
    return view_as_numpy(as_viewable(widen_floats(x) if x.is_floating_point() else x))


def _allocate_outputs(logits: Tensor) -> Tensor:
    return logits.new_empty(3, len(logits), dtype=torch.promote_types(logits.dtype, torch.float32))


def _compute_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *target_and_options, residuals = arguments
    outputs = _allocate_outputs(logits)
    for rows, block in _compute_blocks(outputs, logits, *target_and_options):
        residuals[rows] = torch.from_numpy(block)
    return outputs.unbind()


def _compute_sparse_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *target_and_options, values, indices, counts = arguments
    outputs, slots = _allocate_outputs(logits), np.arange(values.shape[1])
    for rows, block in _compute_blocks(outputs, logits, *target_and_options):
        is_nonzero = block != 0
        block_counts = np.bitwise_count(np.packbits(is_nonzero, axis=1)).sum(axis=1)
        counts.numpy()[rows] = block_counts
        is_dense = block_counts > len(slots)
        is_nonzero[is_dense] = block_counts[is_dense] = 0
        positions, is_filled = np.flatnonzero(is_nonzero), slots < block_counts[:, None]
        indices.numpy()[rows][is_filled] = positions % block.shape[1]
        nonzeros = torch.from_numpy(block.ravel()[positions]).to(values.dtype)
        values[rows].masked_scatter_(torch.from_numpy(is_filled), nonzeros)
    return outputs.unbind()


def _multiply_sparse(offsets: Tensor, indices: Tensor, values: Tensor, matrix: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(
        indices,
        matrix.detach(),
        offsets.to(indices.dtype),
        mode="sum",
        per_sample_weights=values.to(matrix.dtype),
        include_last_offset=True,
    )


LINEAR_LOSS_BACKEND = LinearLossBackend(
    _compute_loss,
    _compute_sparse_loss,
    _multiply_sparse,
    classes_per_slot=16,
    forward_chunk_size=2**24,
    backward_chunk_size=2**23,
)
