"""The registry of device kernels, and the choice between a kernel and the host.

A kernel is a function `(operation, *tensors)` that returns what `operation.compute` would, as
contiguous tensors on the device of the first, in the dtypes of `infer_dtypes`. It returns None for
parameters, shapes or dtypes that it does not support, and the operation then runs on the host. It
needs no autograd: the same rules differentiate every back end.
"""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from fysolve._operations.base import Operation
from fysolve._operations.entmax import Entmax, EntmaxAlphaVjp, EntmaxLoss, EntmaxVjp
from fysolve._operations.structures import JacobianProduct, LossAndGradient, Predict, PredictLabels
from fysolve.torch._backends.host.operations import run_on_host
from fysolve.torch._backends.host.transfer import copy_to_device, copy_to_host
from fysolve.torch._backends.linear_loss import LinearLossBackend
from fysolve.torch._lazy_dynamo import disable_dynamo
from fysolve.torch._masked_entmax import MaskedEntmax
from fysolve.torch._tagging import DecodeTags, ValidateTags

_ENTMAX = "fysolve.torch._backends.triton.operations"
_CHAIN = "fysolve.torch._backends.triton.chain_operations"

# (device type, class of the operation) -> "module:function", which is imported on first use.
KERNELS: dict[tuple[str, type[Operation]], str] = {
    ("cuda", Entmax): f"{_ENTMAX}:run_entmax",
    ("cuda", MaskedEntmax): f"{_ENTMAX}:run_entmax",
    ("cuda", EntmaxVjp): f"{_ENTMAX}:run_entmax",
    ("cuda", EntmaxAlphaVjp): f"{_ENTMAX}:run_entmax",
    ("cuda", EntmaxLoss): f"{_ENTMAX}:run_entmax_loss",
    ("cuda", Predict): f"{_CHAIN}:run_predict",
    ("cuda", JacobianProduct): f"{_CHAIN}:run_jacobian_product",
    ("cuda", LossAndGradient): f"{_CHAIN}:run_loss",
    ("cuda", PredictLabels): f"{_CHAIN}:run_viterbi",
    ("cuda", DecodeTags): f"{_CHAIN}:run_viterbi",
    ("cuda", ValidateTags): f"{_CHAIN}:run_tag_validation",
}
# device type -> "module:object", the back end of `linear_entmax_loss`.
LINEAR_LOSS_BACKENDS = {
    "cpu": "fysolve.torch._backends.host.linear_loss:LINEAR_LOSS_BACKEND",
    "cuda": "fysolve.torch._backends.triton.linear_loss:LINEAR_LOSS_BACKEND",
}
# PyTorch's CUDA builds install Triton on Linux only. Elsewhere every operation runs on the host.
if find_spec("triton") is None:
    KERNELS.clear()
    del LINEAR_LOSS_BACKENDS["cuda"]

_import_kernel = cache(pkgutil.resolve_name)


def has_kernel(operation_class: type[Operation], tensor: Tensor) -> bool:
    """Return whether a kernel is registered for `operation_class` on the device of `tensor`."""
    return (tensor.device.type, operation_class) in KERNELS


def get_linear_loss_device(hidden: Tensor) -> torch.device:
    """Return the device of `hidden` if it has a back end for that dtype, and else the CPU."""
    has_backend = hidden.device.type in LINEAR_LOSS_BACKENDS and hidden.dtype is not torch.float64
    return hidden.device if has_backend or hidden.is_meta else torch.device("cpu")


def find_linear_loss_backend(hidden: Tensor) -> LinearLossBackend:
    return _import_kernel(LINEAR_LOSS_BACKENDS["cpu" if hidden.is_meta else hidden.device.type])


def infer_dtypes(operation: Operation, dtype: torch.dtype, count: int) -> list[torch.dtype]:
    """Return the dtypes of the `count` results, for a first operand of `dtype`."""
    if operation.returns_labels:
        return [torch.int64] * count
    wide_dtype = torch.promote_types(dtype, torch.float32)
    return [wide_dtype if i in operation.float32_results else dtype for i in range(count)]


@disable_dynamo
def run_on_device(operation: Operation, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the results on the device of the first tensor, from a kernel or else the host."""
    device, dtype = tensors[0].device, tensors[0].dtype
    name = KERNELS.get((device.type, type(operation)))
    if name is not None and (results := _import_kernel(name)(operation, *tensors)) is not None:
        return tuple(results)
    if dtype.itemsize < 4:  # the adapters keep half precision where a kernel is registered
        tensors = [tensor.float() if tensor.dtype is dtype else tensor for tensor in tensors]
    results = run_on_host(operation.compute, copy_to_host(tensors))
    dtypes = infer_dtypes(operation, dtype, len(results))
    return tuple(map(Tensor.to, copy_to_device(results, device), dtypes))
