"""Every private PyTorch symbol that the package uses, with the reason for each.

`tests/torch/test_private_api.py` checks the behaviour of each, so that it shows what a new PyTorch
release has changed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_functorch: Any = torch._C._functorch

# The package of `torch.compile`. It imports Triton, so no module imports it at its top level.
DYNAMO_MODULE = "torch._dynamo"

# Under a `torch.func` transform an operation must run through its vmap rule, and a tensor's
# `requires_grad` does not show whether it is differentiated.
is_transform_active = torch._C._are_functorch_transforms_active

# Zero means that no graph is recorded. `get_proxy_mode` would add a tenth to a small call.
count_dispatch_modes = torch._C._len_torch_dispatch_stack

# A backward pass may overwrite its saved tensors only if `retain_graph` is False.
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph

# `custom_op` gives zero tangents under `torch.func.jvp`, so the operator has its own autograd
# kernel, which must redispatch.
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd

# PyTorch disables forward mode inside `Function.jvp`, which would make an outer jvp zero.
set_forward_mode_enabled = forward_ad._set_fwd_grad_enabled

# `is_grads_batched` and `jacobian(vectorize=True)` use a vmap that predates `torch.func`, and has
# no public way to define a batching rule.
is_legacy_batched = _functorch.is_legacy_batchedtensor


def unwrap_legacy_batched(tensor: Tensor) -> Tensor:
    """Return `tensor` with the legacy vmap's axis first, of size 1 if it is not batched."""
    return torch._remove_batch_dim(tensor, 1, 1, 0)


def wrap_legacy_batched(tensor: Tensor) -> Tensor:
    """The inverse of `unwrap_legacy_batched`."""
    return torch._add_batch_dim(tensor, 0, 1)


def is_forward_mode_active() -> bool:
    """Return whether a `dual_level` is open, which is faster than `unpack_dual` on each tensor."""
    return forward_ad._current_level >= 0


def remove_tangent(tensor: Tensor) -> Tensor:
    """Return `tensor` without its tangent in the innermost jvp, but with those of outer ones."""
    if not _functorch.is_batchedtensor(tensor):
        return forward_ad.unpack_dual(tensor, level=0).primal  # a compiled graph sets no default
    # `unpack_dual` has no vmap rule, so apply it to the underlying tensor.
    level = _functorch.maybe_get_level(tensor)
    inner, dim = _functorch._unwrap_batched(tensor, level)
    return _functorch._add_batch_dim(remove_tangent(inner), dim, level)


def skip_frames(function: Callable[..., Any]) -> None:
    """Make Dynamo start no graph in `function`. The public `disable` returns a new function."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def register_opaque_tuple(cls: type) -> None:
    """Make Dynamo treat a subclass of `tuple` as an opaque object.

    It guards a tuple by indexing it, in the frame of our caller, where no public decorator applies.
    """
    from torch._dynamo.variables.builder import VariableBuilder

    VariableBuilder._type_dispatch()[cls] = VariableBuilder.wrap_user_defined
