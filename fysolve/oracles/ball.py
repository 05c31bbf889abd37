"""What the balls of all norms share: the radius, and the validation of scores and targets."""

import math
from abc import abstractmethod

import numpy as np

from fysolve.arrays import Floats, Parts, PointLike
from fysolve.oracles.base import BuiltinPolytope
from fysolve.problem.problem import Problem
from fysolve.problem.targets import TARGET_TOLERANCE, check_range, tighten_if_integral


class Ball(BuiltinPolytope):
    """The points whose norm is at most `radius`."""

    radius: float
    gibbs_unsupported_reason = "is not defined on a ball"

    def __init__(self, radius: float = 1.0) -> None:
        if not 0 < (radius := as_number(radius, "radius")) < math.inf:
            raise ValueError(f"radius must be positive and finite, got {radius}")
        self._set(radius=radius)

    @abstractmethod
    def compute_norms(self, points: Floats) -> Floats:
        """Return the norm of each instance of a float64 batch."""

    def bind(self, theta: PointLike) -> Problem:
        problem = super().bind(theta)
        if 0 in problem.shapes[0]:
            raise ValueError(f"an instance of theta must be nonempty, got {problem.shapes[0]}")
        problem.raise_if_any(
            problem.scores == -np.inf,
            "theta must be finite on a ball, got -inf on a coordinate that can be negative",
        )
        return problem

    def get_extent(self, problem: Problem) -> tuple[float, float]:
        return -self.radius, self.radius

    def _validate_point(self, problem: Problem, point: Parts, span: tuple[float, float]) -> Parts:
        y = point[0].astype(np.float64, copy=False)
        norms = self.compute_norms(y).reshape(len(y), *[1] * (y.ndim - 1))
        if np.count_nonzero(norms > self.radius):
            tolerance = tighten_if_integral(problem, y, TARGET_TOLERANCE) * self.radius
            check_range(problem, norms, 0, self.radius, tolerance, "the target has the norm")
            point = (y / np.maximum(norms / self.radius, 1),)
        self.check_point(problem, point, problem.target_rounding)  # a subclass may add constraints
        return point


def as_number(value: float, name: str) -> float:
    """Convert a scalar argument to a float."""
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(array)


def normalize_magnitudes(points: Floats) -> tuple[Floats, Floats]:
    """Divide each instance by its largest magnitude, or 1 if it is 0, and return the divisors."""
    magnitudes = np.abs(points).max(axis=tuple(range(1, points.ndim)), keepdims=True)
    magnitudes[magnitudes == 0] = 1
    return points / magnitudes, magnitudes.ravel()
