"""Conversion of arguments to arrays that NumPy can read."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fysolve.arrays import unwrap_containers


def as_array(x: Any, name: str = "the array", fill_value: float | None = None) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    x = unwrap_containers(x, name, fill_value)
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    return jnp.asarray(x)


def as_floats(x: Any, name: str = "scores") -> jax.Array:
    """Return `x` as floats. Integers become JAX's default float, and masked scores -inf."""
    x = as_array(x, name, -math.inf if name == "scores" else None)
    if jnp.iscomplexobj(x):
        raise TypeError(f"{name} must hold real numbers, got dtype {x.dtype}")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def widen_floats(x: jax.Array) -> jax.Array:
    """Return `x` in at least float32."""
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def as_operand(x: Any) -> jax.Array:
    """Return a target or an oracle's argument as an array, in its own dtype if NumPy has it."""
    x = as_array(x)
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x
