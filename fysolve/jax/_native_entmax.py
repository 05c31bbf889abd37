"""Entmax along the last axis in XLA's own operations. Nothing here is differentiated.

Notation: b = α − 1. A value per row has size 1 on the last axis.
"""

import jax
import jax.numpy as jnp

type Alpha = float | jax.Array

# Outside this range of b, entmax equals softmax or argmax to within rounding error.
_MIN_POWER, _MAX_POWER = 1e-24, 1e30
# Both Newton iterations are monotone, and typically converge in under 10 steps.
_MAX_ITERATIONS = 200


def sum_rows(terms: jax.Array) -> jax.Array:
    return terms.sum(-1, keepdims=True)


def compute_power(alpha: Alpha) -> Alpha:
    """Return b, clipped so that b and 1 / b are finite in float32."""
    if isinstance(alpha, float):
        return min(max(alpha - 1, _MIN_POWER), _MAX_POWER)
    return jnp.clip(alpha - 1, _MIN_POWER, _MAX_POWER)


def compute_entmax(x: jax.Array, alpha: Alpha) -> jax.Array:
    """Return entmax of each row, or NaN if the row or its `alpha` is invalid."""
    row_max = x.max(-1, keepdims=True)
    # Not every backend propagates NaN through a maximum.
    is_valid = jnp.isfinite(row_max) & ~jnp.isnan(x).any(-1, keepdims=True) & (alpha >= 1)
    z, b = jnp.where(is_valid, x - row_max, 0), compute_power(alpha)
    if isinstance(b, float):
        solve = _solve_convex if b <= 1 else _solve_concave
        weights = jnp.exp(z) if alpha == 1 else solve(z, b)
    else:
        b = jnp.where(is_valid, b, 1).astype(x.dtype)
        weights = _solve_convex(z, jnp.minimum(b, 1))
        weights = jax.lax.cond(
            (b > 1).any(),
            lambda: jnp.where(b > 1, _solve_concave(z, jnp.maximum(b, 1)), weights),
            lambda: weights,
        )
    return jnp.where(is_valid, weights / sum_rows(weights), jnp.nan)


def _solve_convex(z: jax.Array, b: Alpha) -> jax.Array:
    """Return p / max p = (1 + z / t)₊^(1/b), for b ≤ 1 and scores `z` with a maximum of 0.

    The threshold t = (max p)^b / b decreases from 1 / b by Newton's method on (Σ p)^b, which is
    convex. It is a sum `high + low` of two floats, because with k scores just above the threshold,
    its rounding error would be multiplied by k.
    """
    eps = float(jnp.finfo(z.dtype).eps)

    def compute_weights(high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the weights w, and w^(1 − b) on the support."""
        base = jnp.maximum(((high + z) + low) / high, 0)
        if isinstance(b, float) and b in (0.5, 1):
            return (base, jnp.sign(base)) if b == 1 else (base * base, base)
        weights = jnp.exp(jnp.where(base > 0.5, jnp.log1p(z / high), jnp.log(base)) / b)
        return weights, jnp.where(base > 0, weights / base, 0)

    def run_iteration(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, is_active, high, low = state
        total, derivative = map(sum_rows, compute_weights(high, low))
        residual = (high - total**-b / b) + low
        is_active &= residual > 2 * eps * high
        # The step is shortened so that its rounding error cannot take t below the root.
        low -= jnp.where(is_active, residual * (total / derivative) * (1 - 64 * eps), 0)
        rounded = high + low
        return count + 1, is_active, rounded, low - (rounded - high)

    zeros = jnp.zeros_like(z[..., :1])
    state: tuple[jax.Array, ...] = jnp.int32(0), zeros == 0, zeros + 1 / b, zeros
    return compute_weights(*jax.lax.while_loop(_should_continue, run_iteration, state)[2:])[0]


def _solve_concave(z: jax.Array, b: Alpha) -> jax.Array:
    """Return p for b ≥ 1, where a threshold cannot resolve the smallest probabilities.

    With q = min p on the support, p is the b-norm of the pair (q, p at q = 0). The sum of those is
    convex in q, so Newton's method decreases q to the root.
    """
    eps, anchor = float(jnp.finfo(z.dtype).eps), _find_minimum_support_score(z, b)
    support, lower_bounds = z >= anchor, _compute_lower_bounds(z, anchor, b)

    def compute_probabilities(q: jax.Array) -> jax.Array:
        larger, smaller = jnp.maximum(lower_bounds, q), jnp.minimum(lower_bounds, q)
        norms = larger * jnp.exp(jnp.log1p((smaller / larger) ** b) / b)
        return jnp.where(support & (larger > 0), norms, 0)

    def run_iteration(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, is_active, q = state
        p = compute_probabilities(q)
        # A division that is not correctly rounded could put q / q above 1.
        derivative = sum_rows(jnp.where(p > q, (q / p) ** (b - 1), support))
        residual = sum_rows(p) - 1
        next_q = jnp.maximum(q - residual / derivative, 0)
        is_active &= (residual > eps) & (next_q < q)
        return count + 1, is_active, jnp.where(is_active, next_q, q)

    q = jnp.maximum(1 - sum_rows(lower_bounds), 0) / sum_rows((z == anchor).astype(z.dtype))
    q = jnp.minimum(q, 1 / sum_rows(support.astype(z.dtype)))
    state: tuple[jax.Array, ...] = jnp.int32(0), q > 0, q
    return compute_probabilities(jax.lax.while_loop(_should_continue, run_iteration, state)[2])


def _should_continue(state: tuple[jax.Array, ...]) -> jax.Array:
    count, is_active = state[:2]
    return (count < _MAX_ITERATIONS) & is_active.any()


def _compute_lower_bounds(z: jax.Array, threshold: jax.Array, b: Alpha) -> jax.Array:
    """Return (b (z − threshold))₊^(1/b), without overflow in the product."""
    return jnp.where(z > threshold, jnp.exp((jnp.log(b) + jnp.log(z - threshold)) / b), 0)


def _find_minimum_support_score(z: jax.Array, b: Alpha) -> jax.Array:
    """Return the smallest score that, as a threshold, gives a sum below 1, by binary search."""
    ascending, length = jax.lax.sort(z, is_stable=False), z.shape[-1]

    def bisect_range(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        threshold = jnp.take_along_axis(ascending, middle, -1)
        is_in_support = sum_rows(_compute_lower_bounds(z, threshold, b)) < 1
        return jnp.where(is_in_support, low, middle + 1), jnp.where(is_in_support, middle, high)

    low = jnp.zeros_like(z[..., :1], jnp.int32)
    _, high = jax.lax.fori_loop(0, length.bit_length(), bisect_range, (low, low + (length - 1)))
    return jnp.take_along_axis(ascending, high, -1)
