"""The units of length and of the objective, which make the stopping rule scale invariant."""

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import FrankWolfeState
from fysolve.arrays import EPS, Floats, Ints, sum_instances
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Smooth

# The length that is assumed while the only known vertex is 0, and the polytope declares no bounds.
_UNKNOWN_LENGTH = 1e-8


class Units:
    """Estimates from the known vertices and Ω's degree. They set `state.unit` and `target_gap`."""

    def __init__(self, problem: Problem, omega: Smooth, state: FrankWolfeState, tol: float) -> None:
        self.omega, self.state, self.tol = omega, state, tol
        extent = problem.oracle.get_extent(problem)
        self.default_length = min(max(map(abs, extent or (0,))), 1) or _UNKNOWN_LENGTH
        # The values of Ω have a rounding error of a few eps for each coordinate.
        self.value_rounding = min(4e-15 * problem.scores[0].size, 1e-11)
        # The magnitude of the vertices' coordinates, and the variation of Ω over that length.
        self.length, self.scale = np.ones((2, len(problem)))

    def update_estimates(self, rows: Ints, lengths: Floats) -> None:
        """Recompute the units of `rows`, whose largest absolute coordinates are `lengths`."""
        lengths = self.length[rows] = np.where(lengths > 0, lengths, self.default_length)
        scales, value_sizes = self.estimate_scales(rows, lengths)
        scales = self.scale[rows] = np.minimum(np.maximum(scales, 1e-290), 1e290)
        min_gaps = self.value_rounding * np.minimum(value_sizes, self.omega.gamma)
        # Under a flat Ω, only a gap at rounding level determines the small coordinates of μ.
        units = 1e9 * min_gaps if self.omega.is_flat else np.maximum(scales, 1e9 * min_gaps)
        units = self.state.unit[rows] = np.minimum(units, self.omega.gamma)
        self.state.target_gap[rows] = np.maximum(self.tol * units, min_gaps)

    def estimate_scales(self, rows: Ints, lengths: Floats) -> tuple[Floats, Floats]:
        """Return Ω's deviation from a linear function, and the magnitude of its terms."""
        gamma = self.omega.gamma
        with np.errstate(over="ignore", under="ignore"):
            return gamma * lengths**self.omega.degree, gamma * lengths


class SampledUnits(Units):
    """Estimates for a user's Ω, whose scale is unknown, from its values and its current model."""

    def __init__(
        self,
        problem: Problem,
        omega: Smooth,
        state: FrankWolfeState,
        tol: float,
        model_gradient: Floats,
    ) -> None:
        super().__init__(problem, omega, state, tol)
        self.shape, self.model_gradient = problem.scores.shape[1:], model_gradient
        # The largest observed variation of Ω towards a vertex, and that direction's absolute value.
        self.variation, self.direction = np.zeros(len(problem)), np.zeros(state.mu.shape)

    def sample_variation(self, b: int) -> None:
        """Take finite differences of Ω strictly between μ and the candidate of instance `b`."""
        mu, step = self.state.mu[b], 1 / 16
        direction = self.state.get_candidate(b) - mu
        points = mu + step * np.arange(1, 4)[:, None] * direction
        first, second, third = self.omega.compute_values(points.reshape(3, *self.shape)).tolist()
        variation = abs(first - 2 * second + third) / step**2 + abs(third - first) / (200 * step)
        if variation > max(self.variation[b], 16 * EPS * abs(second) / step**2):
            self.variation[b], self.direction[b] = variation, np.abs(direction)

    def estimate_scales(self, rows: Ints, lengths: Floats) -> tuple[Floats, Floats]:
        """The model overestimates the scale at a kink, and the differences where Ω grows fast."""
        variation, direction = self.variation[rows], self.direction[rows]
        diagonal = self.state.diagonal[rows]
        modeled = sum_instances(
            direction * (diagonal * direction + np.abs(self.model_gradient[rows]) / 100)
        )
        nominal = self.omega.gamma * np.minimum(lengths, 1) ** 2
        scales = np.minimum(np.maximum(modeled, np.minimum(1e-8 * variation, nominal)), variation)
        self.state.omega_error[rows] = 32 * EPS * scales
        if np.count_nonzero(variation) < len(rows):
            unsampled = np.maximum(diagonal.min(axis=1) * lengths**2, 1e-24 * nominal)
            scales = np.where(variation > 0, scales, unsampled)
        return scales, scales
