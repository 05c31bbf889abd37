"""What the differentiation rules of all operations share, in reverse and forward mode."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fysolve._operations import formulas
from fysolve._operations.base import Operation
from fysolve.torch._dispatch import Tensors, run_operation
from fysolve.torch._private_api import remove_tangent, set_forward_mode_enabled


class Rule(torch.autograd.Function):
    """An operation with derivatives. A missing cotangent or tangent is None, not zeros."""

    generate_vmap_rule = True
    # A faster `apply` for when no `torch.func` transform is active.
    apply_without_transform: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        compute_results, setup_context = cls.forward, cls.setup_context

        def forward(ctx: Any, *arguments: Any) -> Tensors:
            results = compute_results(*arguments)
            setup_context(ctx, arguments, results)
            return results

        # Only `torch.func` needs a separate `setup_context`. With one, `apply` inspects `forward`
        # in every call, which takes longer than a small operation.
        methods = {"forward": forward, "backward": cls.backward, "jvp": cls.jvp}
        namespace = {name: staticmethod(method) for name, method in methods.items()}
        function: Any = type(cls.__name__, (torch.autograd.Function,), namespace)
        cls.apply_without_transform = function.apply

    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> Tensors:
        return run_operation(operation, tensors)

    @classmethod
    def jvp(cls, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with set_forward_mode_enabled(True):
            saved = [remove_tangent(tensor) for tensor in ctx.saved_tensors]
            return cls.compute_tangents(ctx, saved, tangents)

    @staticmethod
    def compute_tangents(ctx: Any, saved: list[Tensor], tangents: Sequence[Tensor | None]) -> Any:
        """Return the tangents of the results, from those of the arguments after the operation."""
        raise NotImplementedError


def save_context(ctx: Any, operation: Operation, tensors: Tensors) -> None:
    ctx.operation = operation
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def check_not_differentiated(requests: Sequence[Tensor | bool | None]) -> None:
    """Raise if a non-differentiable input has a tangent or True in `needs_input_grad`."""
    for request in requests:
        if request is not None and request is not False:
            raise NotImplementedError(formulas.NON_DIFFERENTIABLE_INPUT_ERROR)


def materialize_vectors(vectors: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    """Return `vectors` in the shapes of `like`, with zeros in place of None."""
    return [
        torch.zeros_like(part) if vector is None else vector.expand(part.shape)
        for vector, part in zip(vectors, like)
    ]
