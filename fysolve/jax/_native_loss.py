"""The entmax loss in XLA's own operations. Nothing here is differentiated.

Notation: b = α − 1, and ℓ(v) = (v^b − 1) / b is the deformed logarithm.
"""

import jax
import jax.numpy as jnp

from fysolve._operations.entmax import EntmaxLoss
from fysolve.jax._native_entmax import Alpha, compute_entmax, compute_power, sum_rows
from fysolve.problem.targets import FLOAT64_ROUNDING, TARGET_TOLERANCE


def compute_loss(
    operation: EntmaxLoss, x: jax.Array, target: jax.Array, *rest: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the results of `operation`, with NaN for each row in which it would raise."""
    alpha = rest[0].astype(x.dtype) if operation.alpha is None else operation.alpha
    weight = rest[-1].astype(x.dtype) if len(rest) > (operation.alpha is None) else None
    class_count, has_labels = x.shape[-1], target.ndim < x.ndim
    scales = normalizers = jnp.ones_like(x[..., :1])
    if has_labels:
        is_float = jnp.issubdtype(target.dtype, jnp.floating)
        labels = target[..., None].astype(float if is_float else int)
        is_ignored = labels == operation.ignore_index
        is_label = labels == jnp.arange(class_count)
        is_valid, y = is_label.any(-1, keepdims=True) | is_ignored, is_label.astype(x.dtype)
        if weight is not None:
            scales = normalizers = sum_rows(y * weight)
    else:
        is_ignored, (y, is_valid) = jnp.array(False), _normalize_proportions(target.astype(x.dtype))
    is_valid &= alpha >= 1
    if weight is not None:
        is_valid &= ((weight >= 0) & (weight < jnp.inf)).all()

    p = compute_entmax(x, alpha)
    if has_labels and not operation.label_smoothing:
        losses, residuals = _compute_label_losses(x, p, is_label, compute_power(alpha))
    else:
        y = (1 - operation.label_smoothing) * y + operation.label_smoothing / class_count
        if weight is not None:
            scales = sum_rows(y * weight)
            y = jnp.where(scales > 0, y * weight / scales, y)
        losses, residuals = _compute_proportion_losses(x, p, y, compute_power(alpha)), p - y
    losses, residuals, scales, normalizers = (
        jnp.where(is_valid, jnp.where(is_ignored, 0, result), jnp.nan)
        for result in (losses * scales, residuals, scales, normalizers)
    )
    return losses[..., 0], residuals, scales[..., 0], normalizers[..., 0]


def _normalize_proportions(y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `y` renormalized as `Simplex` does it, and whether each row is within tolerance."""
    is_valid = (y >= -TARGET_TOLERANCE).all(-1, keepdims=True)
    is_valid &= abs(sum_rows(y) - 1) <= TARGET_TOLERANCE
    y = jnp.maximum(y, 0)
    sums = sum_rows(y)
    y = jnp.where(abs(sums - 1) > 4 * jnp.finfo(y.dtype).eps, y / sums, y)
    is_vertex = sum_rows(abs(y - jnp.rint(y))) <= 2 * FLOAT64_ROUNDING
    return jnp.where(is_vertex, jnp.rint(y), y), is_valid


def _compute_label_losses(
    x: jax.Array, p: jax.Array, is_label: jax.Array, b: Alpha
) -> tuple[jax.Array, jax.Array]:
    """Return the losses and p − y. The sum of the other classes is more accurate than 1 − p."""
    others = jnp.where(is_label, 0, p)
    tail_mass, p_label = sum_rows(others), sum_rows(jnp.where(is_label, p, 0))
    gap = x.max(-1, keepdims=True) - sum_rows(jnp.where(is_label, x, 0))
    label_term = _compute_terms(
        p_label, jnp.ones_like(p_label), tail_mass, gap, p.max(-1, keepdims=True), 1.0, b
    )
    losses = jnp.maximum(label_term, 0) + sum_rows(others ** (1 + b)) / (1 + b)
    return losses, jnp.where(is_label, jnp.where(p > 0.75, -tail_mass, p - 1), p)


def _compute_proportion_losses(x: jax.Array, p: jax.Array, y: jax.Array, b: Alpha) -> jax.Array:
    p_max, gaps = p.max(-1, keepdims=True), x.max(-1, keepdims=True) - x
    scale = jnp.maximum(p_max, y.max(-1, keepdims=True))
    return jnp.maximum(sum_rows(_compute_terms(p, y, y - p, gaps, p_max, scale, b)), 0)


def _compute_terms(
    p: jax.Array,
    y: jax.Array,
    difference: jax.Array,
    gaps: jax.Array,
    p_max: jax.Array,
    scale: float | jax.Array,
    b: Alpha,
) -> jax.Array:
    """Return each class's non-negative term of the loss, for `gaps` of max x − x.

    Where `difference` = y − p is small, the term is a Bregman divergence, expanded in a series.
    Elsewhere p may be 0, so ℓ(p) is taken from the score, with powers relative to `scale`.
    """

    def compute_deformed_log(value: jax.Array) -> jax.Array:
        return jnp.expm1(b * jnp.minimum(jnp.log(value / scale), 0)) / b

    logs = (compute_deformed_log(y) - 1) / (1 + b) - compute_deformed_log(p_max)
    far_terms = jnp.where(y > 0, y * (scale**b * logs + gaps), 0) + p ** (1 + b) / (1 + b)

    # Each term of the series is at most a quarter of the previous one.
    ratio, series = difference / p, jnp.ones_like(p)
    for k in reversed(range(jnp.finfo(p.dtype).nmant // 2)):
        series = 1 + (b - 1 - k) / (k + 3) * ratio * series
    near_terms = p ** (1 + b) * ratio * ratio * series / 2
    return jnp.where(abs(difference) * (4 + b) < p, near_terms, far_terms)
