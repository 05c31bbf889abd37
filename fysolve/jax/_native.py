"""The operations that run in XLA on an accelerator, with no callback."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fysolve._operations import formulas
from fysolve._operations.entmax import Entmax, EntmaxLoss, EntmaxVjp
from fysolve.jax._native_entmax import Alpha, compute_entmax
from fysolve.jax._native_loss import compute_loss


def _get_alpha(operation: Entmax, operands: tuple[jax.Array, ...]) -> Alpha:
    """Return α as a float, or as an array with as many axes as the first operand."""
    if operation.alpha is not None:
        return operation.alpha
    return jnp.array(operands[-1], operands[0].dtype, ndmin=operands[0].ndim)


def _compute_prediction(operation: Entmax, *operands: jax.Array) -> tuple[jax.Array, ...]:
    alpha, axis = _get_alpha(operation, operands), operation.axis
    if not isinstance(alpha, float):
        alpha = jnp.moveaxis(alpha, axis, -1)
    return (jnp.moveaxis(compute_entmax(jnp.moveaxis(operands[0], axis, -1), alpha), -1, axis),)


def _apply_jacobian(operation: EntmaxVjp, *operands: jax.Array) -> tuple[jax.Array, ...]:
    (g, p, *_), alpha = operands, _get_alpha(operation, operands)
    return (formulas.compute_entmax_jvp(jnp, p, alpha, g, operation.axis),)


# Each takes the operation and its operands, and returns what `compute_with_nan` does.
NATIVE_FUNCTIONS: dict[type, Callable[..., Any]] = {
    Entmax: _compute_prediction,
    EntmaxVjp: _apply_jacobian,
    EntmaxLoss: compute_loss,
}
