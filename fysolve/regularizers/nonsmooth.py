"""Quadratic models of an Ω whose gradient is discontinuous or has an unbounded derivative."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fysolve.arrays import EPS, Bools, Floats, Ints
from fysolve.regularizers.curvature import compute_typical_gradient, find_kinks

# Relative to the scale of Ω. More curvature in the interior makes the factorization inaccurate.
MAX_CURVATURE = 1e8
_SIGN_BIT = np.int64(-(2**63))


class DiagonalModel(NamedTuple):
    """A linear model of the gradient of Ω in each coordinate of one instance."""

    point: Floats
    gradient: Floats
    diagonal: Floats


class Bracket(NamedTuple):
    """Adjacent floats in each coordinate, between which the gradient crosses a target."""

    near: Floats
    far: Floats
    weight: Floats  # of `far`, in the combination of the two gradients closest to the target
    gradient: Floats  # that combination

    def get_corners(self) -> tuple[Floats, Floats]:
        """Return corners of the bracket, with weights whose marginal on `far` is `weight`."""
        levels = np.union1d(self.weight, [0, 1])
        points = [np.where(self.weight > level, self.far, self.near) for level in levels[:-1]]
        return np.array(points), np.diff(levels)


class SearchBox(NamedTuple):
    """A gradient function on a box. A coordinate with equal bounds is fixed."""

    grad: Callable[[Floats], Floats]
    lower: Floats
    upper: Floats
    curvature_unit: float

    def clip_curvature(self, model: DiagonalModel, detect_kinks: bool) -> DiagonalModel:
        """Return the model with bounded curvature. A kink gets the maximum curvature."""
        point, gradient, diagonal = model
        if detect_kinks:
            distance = np.minimum(point - self.lower, self.upper - point)
            diagonal = np.where(find_kinks(self.grad, point, 1e-7 * distance), np.inf, diagonal)
        diagonal = np.minimum(diagonal, self._compute_max_curvature(model))
        return DiagonalModel(point, gradient, diagonal)

    def fit_secants(
        self, model: DiagonalModel, product: Callable[[Floats], Floats] | None, target: Floats
    ) -> DiagonalModel:
        """Use secants to where the gradient is `target`, wherever the Hessian is inaccurate.

        At infinite curvature, as at 0 for |x|^1.5, Newton steps oscillate or stall. Secant steps do
        not.
        """
        point, gradient, diagonal = model
        _, preimage_point, _, preimage_gradient = self.find_preimage(point, target)
        step, change = preimage_point - point, target - gradient
        typical = compute_typical_gradient(target, point)
        is_inaccurate = (step != 0) & (np.abs(change) > 1e-10 * typical)
        if is_inaccurate.any():
            actual = self.grad(preimage_point) - gradient
            expected = diagonal * step if product is None else product(step.reshape(1, -1))
            is_inaccurate &= np.abs(actual - expected.reshape(step.shape)) > 0.1 * np.abs(actual)
        with np.errstate(over="ignore"):
            secant = np.abs(np.divide(change, step, out=diagonal.copy(), where=is_inaccurate))
        # With its curvature clipped, the model must interpolate at the preimage, or it drifts.
        is_clipped = secant > (max_curvature := self._compute_max_curvature(model))
        point = np.where(is_clipped, preimage_point, point)
        gradient = np.where(is_clipped, preimage_gradient, gradient)
        return DiagonalModel(point, gradient, np.minimum(secant, max_curvature))

    def _compute_max_curvature(self, model: DiagonalModel) -> Floats:
        is_inside, width = self.lower < self.upper, (self.upper - self.lower).max() or 1.0
        scale = np.abs(model.gradient).max(where=is_inside, initial=0) / width
        return np.where(is_inside, MAX_CURVATURE * max(self.curvature_unit, scale), np.inf)

    def find_preimage(self, start: Floats, target: Floats) -> Bracket:
        """Bracket the point whose gradient is nearest `target`, coordinate by coordinate.

        All coordinates are searched simultaneously, outwards from `start`, so the result is exact
        for a separable Ω.
        """
        grad, low, high, _ = self
        error = grad(start) - target
        direction = -np.sign(error)
        near, far, near_error, far_error = start, start, error, error
        distance, width = EPS * (high - low).max() / 16, (high - low).max()

        def update_bracket(trial: Floats, is_active: Bools) -> None:
            nonlocal near, far, near_error, far_error
            error = grad(trial) - target
            is_before = is_active & (error * direction < 0)
            is_after = is_active & (error * direction >= 0)
            near = np.where(is_before, trial, near)
            near_error = np.where(is_before, error, near_error)
            far, far_error = np.where(is_after, trial, far), np.where(is_after, error, far_error)

        while (is_active := far_error * direction < 0).any() and distance < 16 * width:
            trial = np.clip(start + direction * distance, low, high)
            update_bracket(np.where(is_active, trial, near), is_active)
            distance *= 16
        far, far_error = np.where(is_active, near, far), np.where(is_active, near_error, far_error)
        # Bisection on the bit patterns converges at any magnitude in 64 steps.
        for _step in range(64):
            a, b = _to_ordered_bits(near.view(np.int64)), _to_ordered_bits(far.view(np.int64))
            middle = _to_ordered_bits((a >> 1) + (b >> 1) + (a & b & 1)).view(np.float64)
            if not (is_active := (middle != near) & (middle != far)).any():
                break
            update_bracket(middle, is_active)
        jump = near_error - far_error
        weight = np.divide(near_error, jump, out=np.zeros_like(jump), where=jump != 0)
        # A fractional weight adds a corner, so use one only for a jump above rounding error.
        weight = np.where(np.abs(jump) > 64 * EPS * np.abs(target).max(), weight, weight.round())
        return Bracket(near, far, weight, target + near_error - weight * jump)


def _to_ordered_bits(bits: Ints) -> Ints:
    """Map a float's bits to an integer with the same order. The map is its own inverse."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)
