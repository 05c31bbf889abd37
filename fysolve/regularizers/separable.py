"""Regularizers that are a sum over coordinates."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from fysolve.arrays import Floats, sum_instances
from fysolve.regularizers.base import Quadratic, Region, Smooth


class Separable(Smooth):
    """Ω(μ) = Σ φ(μᵢ). The abstract methods are elementwise, and include `gamma`.

    At the boundary of the domain they return the limit, which may be infinite, without a warning.
    """

    @abstractmethod
    def compute_terms(self, x: Floats) -> Floats:
        """Return φ(x)."""

    @abstractmethod
    def compute_derivative(self, x: Floats) -> Floats:
        """Return φ′(x)."""

    @abstractmethod
    def compute_curvature(self, x: Floats) -> Floats:
        """Return φ″(x)."""

    @abstractmethod
    def invert_derivative(self, u: Floats) -> Floats:
        """Return the x in the domain that maximizes u·x − φ(x)."""

    def compute_values(self, points: Floats) -> Floats:
        return sum_instances(self.compute_terms(points))

    def compute_gradients(self, points: Floats, region: Region) -> Floats:
        exact = self.compute_derivative(points)
        if np.count_nonzero(is_finite := np.isfinite(exact)) == exact.size:
            return exact
        clipped = self._clip_to_interior(points, region)
        return self.compute_derivative(np.where(is_finite, points, clipped))

    def _clip_to_interior(self, points: Floats, region: Region) -> Floats:
        """Clip `points` to the domain, shrunk by the boundary epsilon."""
        points = np.maximum(points, self.domain[0] + region.boundary_epsilon)
        if self.domain[1] == np.inf:
            return points
        return np.minimum(points, self.domain[1] - region.get_upper_epsilon())

    def build_model(
        self, points: Floats, region: Region, get_vertices: Callable[[int], Floats]
    ) -> Quadratic:
        z = self._clip_to_interior(points, region)
        diagonal = np.maximum(self.compute_curvature(z), self.compute_min_curvature(region))
        return Quadratic(z, self.compute_derivative(z), diagonal)

    def find_feasible_duals(
        self, points: Floats, duals: Floats, region: Region
    ) -> tuple[Floats, Floats]:
        # A dual point far from ∇Ω(μ) may overflow. The residual is then infinite.
        with np.errstate(over="ignore", invalid="ignore"):
            z = self.invert_derivative(duals)
            residuals = sum_instances(
                self.compute_terms(points) - self.compute_terms(z) - duals * (points - z)
            )
        return duals, np.where(np.isfinite(residuals), np.maximum(residuals, 0), np.inf)
