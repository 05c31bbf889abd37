"""Run an operation on tensors: directly, under `torch.func`, or as an operator in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fysolve._operations.base import Operation, Vectorized
from fysolve.torch._backends.host.operations import run_on_host
from fysolve.torch._backends.registry import infer_dtypes, run_on_device
from fysolve.torch._modes import is_plain, needs_operator
from fysolve.torch._private_api import (
    is_legacy_batched,
    is_transform_active,
    unwrap_legacy_batched,
    wrap_legacy_batched,
)
from fysolve.torch._serialization import deserialize, register_temporarily, serialize

type Tensors = tuple[Tensor, ...]


def run_operation(operation: Operation, tensors: Sequence[Tensor]) -> Tensors:
    """Return the results on the device of the first tensor, without derivatives."""
    if is_plain(tensors):
        return run_on_host(operation.compute, tensors)
    if is_transform_active():
        return _Vectorizable.apply(operation, *[tensor.detach() for tensor in tensors])
    if needs_operator(tensors):
        return _call_operator(operation, tensors)
    if any(map(is_legacy_batched, tensors)):
        stacked = run_on_device(Vectorized(operation, 1), [*map(unwrap_legacy_batched, tensors)])
        return tuple(map(wrap_legacy_batched, stacked))
    return run_on_device(operation, tensors)


class _Vectorizable(torch.autograd.Function):
    """Passes the whole of each mapped tensor to an operation."""

    @staticmethod
    def forward(operation: Operation, *tensors: Tensor) -> Tensors:
        return run_operation(operation, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        pass

    @staticmethod
    def vmap(_: Any, in_dims: Any, operation: Operation, *tensors: Tensor) -> tuple[Tensors, int]:
        return run_operation(*_add_vmap_level(operation, tensors, in_dims[1:])), 0


def _add_vmap_level(
    operation: Operation, tensors: Sequence[Tensor], dims: Any
) -> tuple[Operation, list[Tensor]]:
    stacked = [t[None] if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims)]
    if isinstance(operation, Vectorized):
        return Vectorized(operation.operation, operation.depth + 1), stacked
    return Vectorized(operation, 1), stacked


def _call_operator(operation: Operation, tensors: Sequence[Tensor]) -> Tensors:
    if get_proxy_mode() is not None:
        return tuple(torch.ops.fysolve.run(serialize(operation), tensors))
    with register_temporarily(operation) as handle:
        return tuple(torch.ops.fysolve.run(handle, tensors))


def _run_operator(text: str, tensors: list[Tensor]) -> list[Tensor]:
    return list(run_on_device(deserialize(text), tensors))


def _allocate_fake_results(text: str, tensors: list[Tensor]) -> list[Tensor]:
    operation = deserialize(text)
    shapes = operation.infer_shapes(*(tuple(tensor.shape) for tensor in tensors))
    dtypes = infer_dtypes(operation, tensors[0].dtype, len(shapes))
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]


def _vectorize_operator(_: Any, in_dims: Any, text: str, tensors: list[Tensor]) -> Any:
    results = _call_operator(*_add_vmap_level(deserialize(text), tensors, in_dims[1]))
    return list(results), [0] * len(results)


LIBRARY = torch.library.Library("fysolve", "DEF")
LIBRARY.define(
    "run(str operation, Tensor[] operands) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
LIBRARY.impl("run", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("fysolve::run", _allocate_fake_results, lib=LIBRARY)
torch.library.register_vmap("fysolve::run", _vectorize_operator, lib=LIBRARY)
