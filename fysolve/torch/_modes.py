"""Predicates on tensors and on PyTorch's active modes: tracing, transforms and differentiation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import has_torch_function

from fysolve.torch._private_api import (
    count_dispatch_modes,
    is_forward_mode_active,
    is_transform_active,
)

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_plain(tensors: Sequence[Tensor], any_device: bool = False) -> bool:
    """Return whether these tensors hold their values in memory, outside any trace or transform.

    Unless `any_device`, they must be on the CPU, and `view_as_numpy` can then read them.
    """
    if is_dynamo_compiling() or is_transform_active():
        return False
    if has_torch_function(tensors) or count_dispatch_modes():
        return False
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES or not (tensor.is_cpu or any_device):
                return False
            if not tensor.data_ptr() or tensor.is_neg():
                return False
    except RuntimeError:  # no storage: under the legacy vmap, or left over from a transform
        return False
    return True


def needs_operator(tensors: Sequence[Tensor]) -> bool:
    """Return whether PyTorch must dispatch an operator: for a subclass, meta or tracing."""
    if any(type(tensor) not in _PLAIN_TYPES or tensor.is_meta for tensor in tensors):
        return True
    return get_proxy_mode() is not None


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    """Return whether a result that is computed from `tensors` may be differentiated."""
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
    return is_transform_active() or is_forward_mode_active()


def is_readable(tensor: Tensor) -> bool:
    """Return whether NumPy can read `tensor` now, without bypassing a graph or a derivative."""
    # Fake, functional and wrapper tensors intercept dispatch. Other subclasses hold their values.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not tensor.is_cpu:
        return False
    if is_differentiated([tensor]) or get_proxy_mode() is not None:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # no storage
        return False
    return True
