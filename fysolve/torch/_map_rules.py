"""The derivatives of entmax and of its loss, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fysolve._operations import formulas
from fysolve._operations.entmax import Entmax, EntmaxLoss, EntmaxVjp, reduce_entmax_losses
from fysolve.torch._backends.host.operations import run_on_host
from fysolve.torch._backends.registry import has_kernel
from fysolve.torch._dispatch import Tensors, run_operation
from fysolve.torch._modes import is_differentiated, is_plain
from fysolve.torch._private_api import is_graph_retained, is_legacy_batched
from fysolve.torch._rule import Rule, check_not_differentiated, materialize_vectors, save_context


class EntmaxRule(Rule):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        save_context(ctx, inputs[0], output + inputs[2:])

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> Any:
        saved, operation = ctx.saved_tensors, ctx.operation
        if g is None:
            return (None,) * (1 + len(saved))
        grad_x = _compute_vjp(operation.vjp, (g, *saved)) if ctx.needs_input_grad[1] else None
        if operation.alpha is not None:
            return None, grad_x
        if not ctx.needs_input_grad[2]:
            return None, grad_x, None
        grad_alpha = _compute_vjp(operation.alpha_vjp, (g, *saved))
        return None, grad_x, grad_alpha.sum_to_size(saved[1].shape).to(saved[1])

    @staticmethod
    def compute_tangents(ctx: Any, saved: list[Tensor], tangents: Sequence[Tensor | None]) -> Any:
        axis = ctx.operation.axis
        p, alpha = _prepare_formula_arguments(saved[0], ctx.operation.alpha, saved[1:])
        (dx,) = materialize_vectors(tangents, [p])
        dp = formulas.compute_entmax_jvp(torch, p, alpha, dx, axis)
        if len(saved) > 1 and tangents[1] is not None:
            dp = dp + tangents[1].to(p) * formulas.compute_alpha_derivative(torch, p, alpha, axis)
        return (dp.to(saved[0].dtype),)


class MaskedEntmaxRule(EntmaxRule):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        EntmaxRule.setup_context(ctx, inputs[:-1], output)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> Any:
        return *EntmaxRule.backward(ctx, g), None


class PlainEntmaxRule(torch.autograd.Function):
    """`EntmaxRule` with less overhead, for an `is_plain` tensor and a float α in reverse mode."""

    @staticmethod
    def forward(ctx: Any, operation: Entmax, x: Tensor) -> Tensor:
        (p,) = run_on_host(operation.compute, (x,))
        ctx.operation = operation
        ctx.save_for_backward(p)
        return p

    backward = staticmethod(EntmaxRule.backward)


def _compute_vjp(operation: Entmax, operands: Tensors) -> Tensor:
    """Return `EntmaxVjp` or `EntmaxAlphaVjp`, the latter possibly not yet summed over the axis."""
    g = operands[0]
    if not is_differentiated(operands):
        if is_plain(operands):
            return run_on_host(operation.compute, operands)[0]
        # What a device kernel does not support takes the formulas, which need no transfer.
        is_supported = g.dtype is not torch.float64 and has_kernel(type(operation), g)
        if is_supported and not (is_dynamo_compiling() or is_legacy_batched(g)):
            return run_operation(operation, operands)[0]
    # The formulas can be traced and differentiated, and they run on any device.
    p, alpha = _prepare_formula_arguments(operands[1], operation.alpha, operands[2:])
    if type(operation) is EntmaxVjp:
        return formulas.compute_entmax_jvp(torch, p, alpha, g, operation.axis)
    derivative = formulas.compute_alpha_derivative(torch, p, alpha, operation.axis)
    return torch.where(p > 0, g, 0) * derivative


class EntmaxLossRule(Rule):
    """The residuals p − y are a result like the loss, so that their own derivative is J.

    With a reduction, the results are those of `reduce_entmax_losses`.
    """

    @staticmethod
    def forward(operation: EntmaxLoss, reduction: str, *tensors: Tensor) -> Tensors:  # type: ignore[override]
        if reduction not in ("mean", "sum"):
            formulas.check_reduction(reduction)
            return run_operation(operation, tensors)
        if is_plain(tensors):  # NumPy reduces small arrays faster
            return run_on_host(operation.compute_reduced, tensors, reduction)
        return reduce_entmax_losses(reduction, *run_operation(operation, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        operation, ctx.reduction, x, target = inputs[:4]
        if type(scales := output[2]) is float:
            ctx.scale = scales
            save_context(ctx, operation, (output[1], target))
            return
        ctx.mark_non_differentiable(*output[2:])
        learned = inputs[4:5] if operation.alpha is None else ()
        # A second derivative needs p. Labels recover it from the residuals, so x is not saved.
        source = target if target.ndim < x.ndim and not operation.label_smoothing else x
        save_context(ctx, operation, (output[1], source, scales, *learned))

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, grad_residuals: Tensor | None, *_: Any) -> Any:
        check_not_differentiated(constants := ctx.needs_input_grad[3:])
        residuals, _source, *scales = saved = ctx.saved_tensors
        gradient = None
        if g is not None:
            pair = g, residuals
            is_first_order = is_plain(pair, any_device=True) and not is_differentiated(pair)
            if scales:
                factors = (g * scales[0]).masked_fill(scales[0].logical_not(), 0).unsqueeze(-1)
            else:
                factors = (g.item() if is_first_order else g) * ctx.scale
            if is_first_order and grad_residuals is None and not is_graph_retained():
                gradient = residuals.detach().mul_(factors)  # this is their last use
            else:
                gradient = residuals * factors
        if grad_residuals is not None:
            product = _compute_residual_jvp(ctx, saved, grad_residuals)
            gradient = product if gradient is None else gradient + product
        return None, None, gradient, *[None] * len(constants)

    @staticmethod
    def compute_tangents(ctx: Any, saved: list[Tensor], tangents: Sequence[Tensor | None]) -> Any:
        check_not_differentiated(tangents[2:])
        residuals = saved[0]
        (dx,) = materialize_vectors(tangents[1:], [residuals])
        d_losses = formulas.compute_entmax_loss_jvp(torch, residuals, _get_scales(ctx, saved), dx)
        d_residuals = _compute_residual_jvp(ctx, saved, dx).to(residuals.dtype)
        if ctx.reduction == "none":
            return d_losses, d_residuals, None, None
        return d_losses.sum(), d_residuals, None


def _get_scales(ctx: Any, saved: Sequence[Tensor]) -> Tensor:
    return saved[2] if len(saved) > 2 else saved[0].new_full((), ctx.scale)


def _compute_residual_jvp(ctx: Any, saved: Sequence[Tensor], v: Tensor) -> Tensor:
    """Return J v, from the residuals, the scales, the labels or else the scores, and any α."""
    (residuals, source), learned, alpha = saved[:2], saved[3:], ctx.operation.alpha
    is_counted = (_get_scales(ctx, saved) != 0)[..., None]
    if source.ndim < residuals.ndim:
        classes = torch.arange(residuals.shape[-1], device=residuals.device)
        p = residuals + ((source.to(classes.device)[..., None] == classes) & is_counted)
    else:
        (p,) = EntmaxRule.apply(Entmax(alpha, -1), source, *learned)
        p = torch.where(is_counted, p, 0)  # an ignored row may hold NaN
    return formulas.compute_entmax_jvp(torch, *_prepare_formula_arguments(p, alpha, learned), v, -1)


def _prepare_formula_arguments(
    p: Tensor, alpha: float | None, learned: Sequence[Tensor]
) -> tuple[Tensor, Any]:
    """Return `p` in at least float32, and α as a float or as a tensor of that dtype."""
    p = p if p.dtype.itemsize >= 4 else p.float()
    return p, learned[0].to(p) if learned else alpha
