"""The operations of entmax, its derivatives and its loss."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from fysolve import maps
from fysolve._kernels.entmax import entmax as kernel
from fysolve._operations.base import Array, Layout, Operation
from fysolve.arrays import cast_result
from fysolve.oracles.simplex import Simplex
from fysolve.problem.problem import Labels
from fysolve.problem.signature import Batching, Shape

_SIMPLEX = Simplex()


class Entmax(Operation):
    """`(x,) -> (p,)`, or `(x, alpha) -> (p,)` if `alpha` is None. `axis` is negative."""

    alpha: float | None
    axis: int

    def __init__(self, alpha: float | None, axis: int) -> None:
        self._set(alpha=alpha, axis=axis)

    def compute(self, *operands: Array) -> Sequence[Array]:
        x, alpha = operands[0], self.alpha
        if alpha is not None and alpha >= 1 and x.size and x.flags.aligned:  # already valid
            return kernel.predict(x, alpha, x.ndim + self.axis, 1.0)[:1]
        return (maps.entmax(x, operands[-1] if alpha is None else alpha, self.axis),)

    def try_compute_in_place(self, outputs: Sequence[Array], *operands: Array) -> bool:
        x, alpha = operands[0], self.alpha
        if alpha is None or not alpha >= 1 or not x.size or operands[-1].shape != x.shape:
            return False
        self._run_kernel(alpha, outputs[0], *operands)
        return True

    def _run_kernel(self, alpha: float, out: Array, *operands: Array) -> None:
        kernel.predict(operands[0], alpha, out.ndim + self.axis, 1.0, out)

    @cached_property
    def vjp(self) -> "EntmaxVjp":
        return EntmaxVjp(self.alpha, self.axis)

    @cached_property
    def alpha_vjp(self) -> "EntmaxAlphaVjp":
        return EntmaxAlphaVjp(self.alpha, self.axis)

    def compute_with_nan(self, *operands: Array) -> Sequence[Array]:
        if self.alpha is not None or (is_valid := operands[-1] >= 1).all():
            return self.compute(*operands)
        (p,) = self.compute(*operands[:-1], np.where(is_valid, operands[-1], 2))
        return (np.where(is_valid, p, np.nan),)

    def infer_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return shapes[:1]

    def infer_layout(self, *ndims: int) -> Layout:
        if self.alpha is None:
            return 0, [*[Batching.BATCHED] * (len(ndims) - 1), ndims[0]]
        return 0, [Batching.BATCHED] * len(ndims)


class EntmaxVjp(Entmax):
    """`(g, p[, alpha]) -> (J g,)`, where the Jacobian J is symmetric."""

    def compute(self, *operands: Array) -> Sequence[Array]:
        g, p, alpha = operands[0], operands[1], self.alpha
        if alpha is not None and g.dtype is p.dtype and g.shape == p.shape and g.flags.aligned:
            return (kernel.apply_jacobian(p, g, alpha, p.ndim + self.axis),)
        return (maps.entmax_vjp(p, g, operands[-1] if alpha is None else alpha, self.axis),)

    def _run_kernel(self, alpha: float, out: Array, *operands: Array) -> None:
        g, p = (array.astype(out.dtype, copy=False) for array in operands)
        kernel.apply_jacobian(p, g, alpha, out.ndim + self.axis, out)


class EntmaxAlphaVjp(Entmax):
    """`(g, p[, alpha]) -> (∂⟨g, p⟩/∂α,)`, with size 1 on `axis`, and 0 where a row is NaN."""

    float32_results = (0,)

    def compute(self, *operands: Array) -> Sequence[Array]:
        g, p, alpha = *operands[:2], operands[-1] if self.alpha is None else self.alpha
        result = maps.entmax_alpha_vjp(p, g, alpha, self.axis)
        result[np.isnan(p.take([0], self.axis))] = 0
        return (result,)

    def try_compute_in_place(self, outputs: Sequence[Array], *operands: Array) -> bool:
        return False

    def infer_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        shape = list(shapes[0])
        shape[self.axis] = 1
        return (tuple(shape),)


class EntmaxLoss(Operation):
    """`(x, target[, alpha][, weight]) -> (weighted losses, residuals p − y, scales, normalizers)`.

    A row with the label `ignore_index` gives zeros. Proportions y under class weights w are
    treated as the proportions w·y / ⟨w, y⟩ with the scale ⟨w, y⟩, which has `cross_entropy`'s
    gradient. The mean divides by the sum of `normalizers`: each label's weight, or 1 for
    proportions.
    """

    alpha: float | None
    ignore_index: int
    label_smoothing: float
    float32_results = (0, 2, 3)

    def __init__(self, alpha: float | None, ignore_index: int, label_smoothing: float) -> None:
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
        self._set(alpha=alpha, ignore_index=ignore_index, label_smoothing=label_smoothing)

    def compute(self, *operands: Array) -> Sequence[Array]:
        x, target, *rest = operands
        alpha = rest.pop(0) if self.alpha is None else self.alpha
        if np.ndim(alpha):
            raise ValueError(f"the loss takes one alpha, got an array of shape {np.shape(alpha)}")
        weight = rest.pop() if rest else None
        problem = _SIMPLEX.prepare(x)  # unlike `bind`, it accepts a row with NaN
        if weight is not None:
            _check_weight(weight, x.shape[-1])

        is_ignored = None
        if target.ndim < x.ndim and (matches := target == self.ignore_index).any():
            target, is_ignored = np.where(matches, 0, target), np.ravel(matches)
        (y,) = _SIMPLEX.checked_target(problem, target)
        normalizers = np.ones(len(problem), x.dtype)
        if isinstance(y, Labels) and weight is not None:
            normalizers[:] = weight[y.labels[:, 0]]
        scales = normalizers.copy()
        if self.label_smoothing:
            y = (1 - self.label_smoothing) * problem.to_dense((y,))[0]
            y += self.label_smoothing / x.shape[-1]
        if isinstance(y, Labels):
            y = y.labels[:, 0]
        elif weight is not None:
            weighted = y * weight.astype(x.dtype)
            scales[:] = weighted.sum(axis=1, dtype=np.float64)
            y = np.divide(weighted, scales[:, None], out=y.copy(), where=scales[:, None] > 0)

        losses, residuals = maps.entmax_loss_and_grad(problem.scores, y, float(alpha))
        if weight is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                losses *= scales
        results = losses, residuals, scales, normalizers
        if is_ignored is not None:
            for result in results:
                result[is_ignored] = 0
        shapes = self.infer_shapes(x.shape)
        return [result.reshape(shape) for result, shape in zip(results, shapes)]

    def try_compute_in_place(self, outputs: Sequence[Array], *operands: Array) -> bool:
        (x, labels, *rest), (losses, residuals, scales, normalizers) = operands, outputs
        if rest or labels.shape != x.shape[:-1] or labels.dtype.kind != "i" or not x.size:
            return False
        shape, is_ignored = (-1, x.shape[-1]), labels == self.ignore_index
        labels = np.where(is_ignored, 0, labels).astype(np.int64).ravel()
        results = self._compute_unweighted(x.reshape(shape), labels, residuals.reshape(shape))
        if results is None:
            return False
        losses[...] = cast_result(results[0], x.dtype).reshape(losses.shape)
        scales[...] = normalizers[...] = ~is_ignored
        if is_ignored.any():
            losses[is_ignored] = residuals[is_ignored] = 0
        return True

    def compute_reduced(self, reduction: str, *operands: Array) -> Sequence[Any]:
        """Return `reduce_entmax_losses` of the results. Equal scales may be given as one float."""
        if len(operands) == 2 and (results := self._compute_unweighted(*operands)):
            losses, residuals = results
            scale = 1 / len(losses) if reduction == "mean" else 1.0
            return _compute_scaled_sum(losses, scale, residuals.dtype), residuals, scale
        with np.errstate(all="ignore"):
            return reduce_entmax_losses(reduction, *self.compute(*operands))

    def _compute_unweighted(
        self, x: Array, labels: Array, out: Array | None = None
    ) -> Sequence[Array] | None:
        """Return float64 losses and residuals for a matrix with valid labels, or else None.

        On a small batch, the general validation takes longer than the kernel.
        """
        alpha, shape = self.alpha, x.shape
        if alpha is None or not alpha >= 1 or self.label_smoothing or len(shape) != 2:
            return None
        if labels.shape != shape[:1] or labels.dtype != np.int64 or not x.size:
            return None
        if self.ignore_index >= 0 and np.count_nonzero(labels == self.ignore_index):
            return None
        try:
            return maps.compute_scaled_loss(x, labels, alpha, 1.0, True, out)[:2]
        except ValueError:  # the kernel first checks the range of the labels
            return None

    def infer_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return shapes[0][:-1], shapes[0], shapes[0][:-1], shapes[0][:-1]

    def infer_layout(self, *ndims: int) -> Layout:
        if not ndims[0]:
            raise ValueError("x must have an axis of classes, got a scalar")
        return ndims[0] - 1, [Batching.BATCHED] * 2 + [Batching.SHARED] * (len(ndims) - 2)


@lru_cache(maxsize=256)
def get_operation(operation_class: Any, *parameters: float | None) -> Any:
    """Return a cached operation. Its construction would add a tenth to a small call."""
    return operation_class(*parameters)


def reduce_entmax_losses(reduction: str, *results: Any) -> tuple[Any, Any, Any]:
    """Return the sum or mean of `EntmaxLoss`'s losses, the residuals, and their scales in it."""
    losses, residuals, scales, normalizers = results
    if reduction == "sum":
        return losses.sum(), residuals, scales
    divisor = normalizers.sum()
    # If every row is ignored, the loss is NaN and the gradient 0, as in `cross_entropy`.
    return losses.sum() / divisor, residuals, scales / (divisor + (divisor == 0))


@np.errstate(over="ignore")
def _compute_scaled_sum(losses: Array, scale: float, dtype: Any) -> Array:
    return np.array(np.add.reduce(losses) * scale, dtype)


def _check_weight(weight: Array, class_count: int) -> None:
    if weight.shape != (class_count,):
        raise ValueError(f"weight must have shape {(class_count,)}, got {weight.shape}")
    if not (is_valid := (weight >= 0) & (weight < np.inf)).all():
        raise ValueError(f"weight must be finite and at least 0, got {weight[~is_valid][0]}")
