"""Move an operation's operands to the host, and its results to a device, in one copy each way.

Both copies are on the current stream. The first waits for it, so the second blocks no other work.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fysolve.torch._numpy import as_viewable

# A result of at least this size and at most this density travels as indices and values.
_MIN_SPARSE_SIZE = 2**18
_MAX_SPARSE_DENSITY = 1 / 16


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return CPU tensors that `view_as_numpy` can read."""
    return [as_viewable(tensor) for tensor in _copy_packed(tensors, torch.device("cpu"))]


def copy_to_device(results: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return contiguous CPU `results` on `device`, each with its own storage.

    Vertices and sparse combinations of them are rebuilt on `device` from their nonzeros.
    """
    if device.type == "cpu":
        return list(results)
    encodings = [_encode_result(result) for result in results]
    parts = _copy_packed([part for encoding in encodings for part in encoding], device)
    if len(parts) > 1:  # `clone` of a lazy tensor's `view(dtype)` would be on the CPU
        parts = [torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x) for x in parts]
    copies, remaining = [], iter(parts)
    for result, encoding in zip(results, encodings):
        copy = values = next(remaining)
        if len(encoding) == 2:
            copy = values.new_zeros(result.shape)
            copy.view(-1).scatter_(0, next(remaining), values)
        copies.append(copy)
    return copies


def _encode_result(result: Tensor) -> tuple[Tensor, ...]:
    """Return `(result,)`, or its nonzero values and their flat indices."""
    if result.numel() >= _MIN_SPARSE_SIZE:
        is_nonzero = result.numpy() != 0
        if np.count_nonzero(is_nonzero) <= _MAX_SPARSE_DENSITY * is_nonzero.size:
            indices = torch.from_numpy(np.flatnonzero(is_nonzero))
            return result.take(indices), indices
    return (result,)


def _copy_packed(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors` on `device`. Those of one other device become views of a single copy."""
    copies = [tensor.detach() for tensor in tensors]
    for source in {tensor.device for tensor in copies} - {device}:
        indices = [i for i, tensor in enumerate(copies) if tensor.device == source]
        if len(indices) == 1:
            copies[indices[0]] = copies[indices[0]].to(device)
            continue
        indices.sort(key=lambda i: -copies[i].itemsize)  # every offset is then aligned
        segments = [_as_bytes(copies[i]) for i in indices]
        packed = torch.cat(segments).to(device)
        for i, segment in zip(indices, packed.split([len(segment) for segment in segments])):
            copies[i] = segment.view(copies[i].dtype).view(copies[i].shape)
    return copies


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_neg().contiguous().view(-1)
    # A contiguous tensor of at most one element may have any stride, which `view` rejects.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
