"""Conversion of arguments to tensors that NumPy can read, and of results to the caller's dtype."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fysolve._operations.arguments import iterate_leaves
from fysolve.arrays import as_array
from fysolve.immutable import is_nested
from fysolve.torch._modes import is_readable
from fysolve.torch._numpy import as_viewable, view_as_numpy

# The dtypes of the host's kernels.
KERNEL_DTYPES = torch.float32, torch.float64


def convert_tensors(value: Any) -> Any:
    """Return `value` with each readable tensor in it as an array, for a constructor to copy."""
    if isinstance(value, Tensor):
        if is_dynamo_compiling() or not is_readable(value):
            return value
        return view_as_numpy(as_viewable(as_operand(value)))
    if is_nested(value) and any(isinstance(leaf, Tensor) for leaf in iterate_leaves(value)):
        return tuple([convert_tensors(entry) for entry in value])
    return value


def as_tensor(x: Any, name: str = "the array", fill_value: float | None = None) -> Tensor:
    """Return `x` as a tensor. A list of floats becomes float64, as in NumPy."""
    if isinstance(x, Tensor):
        return x
    x = convert_tensors(x)
    if is_nested(x) and any(isinstance(leaf, Tensor) for leaf in iterate_leaves(x)):
        return torch.stack([as_tensor(entry, name, fill_value) for entry in x])  # they are traced
    array = as_array(x, name, fill_value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def as_floats(x: Any, name: str = "scores") -> Tensor:
    """Return `x` as a tensor of floats. Integers become float64, and masked scores -inf."""
    x = as_tensor(x, name, -math.inf if name == "scores" else None)
    if x.is_complex():
        raise TypeError(f"{name} must hold real numbers, got dtype {x.dtype}")
    return x if x.is_floating_point() else x.double()


def widen_floats(x: Tensor) -> Tensor:
    """Return `x` in at least float32."""
    return x if x.dtype.itemsize >= 4 else x.float()


def as_operand(x: Any) -> Tensor:
    """Return a target or an oracle's argument as a dense tensor, in a dtype that NumPy has."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    x = x if x.layout is torch.strided else x.to_dense()
    return x.float() if x.dtype is torch.bfloat16 else x


def as_scores(theta: Sequence[Any]) -> tuple[Sequence[Tensor], torch.dtype]:
    """Return the parts in one of `KERNEL_DTYPES`, and the dtype that they promote to."""
    if isinstance(theta[0], Tensor) and (dtype := theta[0].dtype) in KERNEL_DTYPES:
        for part in theta[1:]:
            if not isinstance(part, Tensor) or part.dtype is not dtype:
                break
        else:
            return theta, dtype
    parts = [as_floats(part) for part in theta]
    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    return [widen_floats(cast_tensor(part, dtype)) for part in parts], dtype


def cast_loss(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `loss` in `dtype`. Under autocast it stays in float32, like PyTorch's own losses."""
    if loss.dtype is dtype:
        return loss
    return loss if is_autocast_enabled(loss.device.type) else loss.to(dtype)


def is_autocast_enabled(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def move_operand(x: Tensor, device: torch.device) -> Tensor:
    """Return `x` on `device`. A copy from pageable memory to a GPU does not wait for its stream."""
    if x.device == device:
        return x
    # An asynchronous copy would read pinned memory later, when the caller may have changed it.
    return x.to(device, non_blocking=device.type == "cuda" and x.is_cpu and not x.is_pinned())


def cast_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)
