"""Test a regularizer's convexity, and its derivatives against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fysolve.arrays import EPS, Floats, as_floats
from fysolve.regularizers.base import Omega, Region, Smooth
from fysolve.regularizers.custom import Regularizer
from fysolve.regularizers.squared_l2 import as_regularizer
from fysolve.testing.failures import RegularizerCheckError, attach_input, format_array, is_shape

# A derivative passes if the finite difference at any of these relative steps agrees with it.
_STEPS = (1e-4, 1e-5, 1e-6, 1e-7)
_RELATIVE_TOLERANCE = 1e-6


def check_regularizer(
    omega: Omega, example: ArrayLike = 5, trials: int = 50, seed: int = 0
) -> None:
    """Search for a point where a regularizer is not finite or convex, or has a wrong derivative.

    Parameters
    ----------
    omega : regularizer
        The regularizer to test. `Zero` and `Gibbs` have no derivatives, and always pass.
    example : int, tuple of int, or array_like, default 5
        The shape of one instance, or a point. For a shape, the test samples the interior of the
        simplex of that shape, and evaluates one vertex. For a point, it samples the box between
        the point's minimum and maximum coordinate.
    trials : int, default 50
        The number of random points.
    seed : int, default 0
        The seed of the random points.

    Raises
    ------
    RegularizerError
        If the regularizer fails. The exception is also an `AssertionError`, and its attribute
        `input` holds the point.
    ValueError
        If `trials` is below 1.

    Examples
    --------
    >>> from fysolve import Regularizer
    >>> from fysolve.testing import check_regularizer
    >>> check_regularizer(Regularizer(lambda mu: sum(mu**4), lambda mu: 4 * mu**3))
    >>> try:
    ...     check_regularizer(Regularizer(lambda mu: sum(mu**4), lambda mu: mu**3))
    ... except AssertionError as error:
    ...     print(error)
    grad is not the gradient of value: ...
    """
    if trials < 1:
        raise ValueError(f"trials must be at least 1, got {trials}")
    omega, rng = as_regularizer(omega), np.random.default_rng(seed)
    if not isinstance(omega, Smooth) or omega.is_zero:
        return
    corner, points = _sample_points(example, trials + 1, rng)
    for point, other in zip(points, points[1:]):
        with attach_input(point, RegularizerCheckError):
            _check_derivatives(omega, point, point * rng.uniform(-1, 1, point.shape))
            for step in (1, 0.01):
                _check_tangent(omega, point, point + step * (other - point))
    with (
        attach_input(corner, RegularizerCheckError),
        np.errstate(divide="ignore", invalid="ignore"),
    ):
        _check_tangent(omega, points[0], corner)


def _sample_points(example: Any, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return a point on the boundary, and `count` interior points."""
    if is_shape(example):
        corner = np.zeros(example)
        corner.flat[0] = 1
        weights = rng.exponential(size=(count, corner.size + 1)) + 0.01
        interior = weights[:, 1:] / weights.sum(axis=1, keepdims=True)
        return corner, interior.reshape(count, *corner.shape)
    corner = as_floats(example, "example", np.float64)
    low, high = corner.min(), corner.max()
    if low == high:
        low, high = sorted((0, high or 1))
    return corner, low + (high - low) * rng.uniform(0.01, 0.99, (count, *corner.shape))


def _compute_gradient(omega: Smooth, point: Floats) -> Floats:
    if isinstance(omega, Regularizer):
        return omega._evaluate("grad", point, point.shape)
    region = Region(point.min(), point.max(), np.array(1e-300), np.ones(1), np.ones(1))
    return omega.compute_gradients(point[None], region)[0]


def _check_derivatives(omega: Smooth, point: Floats, direction: Floats) -> None:
    gradient = _compute_gradient(omega, point)
    if omega(point) != omega(point) or (gradient != _compute_gradient(omega, point)).any():
        raise RegularizerCheckError(
            "the regularizer is not repeatable: a second call returned a different result", point
        )
    cause = "grad is not the gradient of value"
    _check_directional_derivative(omega, point, direction, (gradient * direction).ravel(), cause)
    if isinstance(omega, Regularizer) and omega.hess is not None:
        hessian = omega._evaluate("hess", point, point.shape, (point.size, point.size))
        cause = "hess is not the derivative of grad"
        if hessian.shape == point.shape:
            terms = (hessian * direction).reshape(-1, 1)
            cause += ", or Ω is not a sum over coordinates, which a diagonal hess implies"
        else:
            terms = hessian * direction.ravel()
        _check_directional_derivative(
            lambda x: _compute_gradient(omega, x).ravel(), point, direction, terms, cause
        )


def _check_directional_derivative(
    function: Callable[[Floats], Any], point: Floats, direction: Floats, terms: Floats, cause: str
) -> None:
    """Raise unless the derivative along `direction` is the sum over the last axis of `terms`."""
    derivative, tolerance = terms.sum(axis=-1), _RELATIVE_TOLERANCE * np.abs(terms).sum(-1).max()
    differences = []
    for step in _STEPS:
        upper, lower = function(point + step * direction), function(point - step * direction)
        differences.append((upper - lower) / (2 * step))
        # A tolerance for the rounding error of a smaller step would accept a wrong derivative.
        rounding_error = 1e3 * EPS * np.max(np.abs(upper)) / _STEPS[0]
        if np.all(np.abs(differences[-1] - derivative) <= tolerance + rounding_error):
            return
    raise RegularizerCheckError(
        f"{cause}: along {format_array(direction)} it gives {format_array(derivative)}, "
        f"but finite differences give {format_array(differences[0])}",
        point,
    )


def _check_tangent(omega: Smooth, point: Floats, other: Floats) -> None:
    value, other_value = omega(point), omega(other)
    terms = _compute_gradient(omega, point) * (other - point)
    tolerance = 1e-10 * (abs(value) + abs(other_value) + np.abs(terms).sum())
    if value + terms.sum() - other_value > tolerance:
        raise RegularizerCheckError(
            f"the regularizer is not convex: at {format_array(other)} its value {other_value} "
            f"is below the tangent's {value + terms.sum()}. An entropy must be negated",
            point,
        )
