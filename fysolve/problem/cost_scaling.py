"""Cost scaling in exact arithmetic, for one instance whose sums of large scores nearly tie.

Let F be the affine hull of the nearly optimal vertices. Each stage splits the large scores into a
small component along F and a component normal to F, and scales the normal component down. Score
differences within F stay exact. The stage is valid if F maximizes the normal component, and if no
vertex outside F is nearly optimal after scaling. A float64 oracle can test both conditions: if a
vertex outside F is competitive, one sign of a random perturbation orthogonal to F exposes it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fysolve.arrays import Bools, Floats, Ints
from fysolve.threads import check_interrupt

type Integers = NDArray[Any]  # of unbounded Python integers

# Scaling stops at this multiple of the gradient bound.
_FINAL_MAGNITUDE = 2.0**14
# A stage scales the scores above this fraction of the largest active score.
_STAGE_RANGE = 2.0**-14
# Relative to the largest active score, and far above an oracle's rounding error.
_PERTURBATION = 2.0**-22
_PERTURBATION_COUNT = 6
# Fixed-point scores resolve 2**-_PRECISION_BITS of the gradient bound, with extra guard bits.
_PRECISION_BITS, _GUARD_BITS = 50, 30
_MAX_STAGES = 200
MAX_FACE_DIMENSION = 256


def _to_fixed_point(values: Floats, bits: int) -> Integers:
    """Return `values * 2**bits`, rounded down."""
    ratios = map(float.as_integer_ratio, values.ravel().tolist())
    integers = [(numerator << bits) // denominator for numerator, denominator in ratios]
    return np.array(integers, object).reshape(values.shape)


def _count_fraction_bits(values: Floats) -> int:
    """Return the least `bits` for which `_to_fixed_point` is exact."""
    return (
        max((x.as_integer_ratio()[1] for x in np.unique(values).tolist()), default=1).bit_length()
        - 1
    )


def compute_exact_difference(scores: Floats, first: Floats, second: Floats) -> float:
    """Return ⟨scores, first − second⟩, rounded only once."""
    rows = np.array([scores, first, second])[:, (first != second) & (scores != 0)]
    bits = _count_fraction_bits(rows)
    scores, first, second = _to_fixed_point(rows, bits)
    return float(scores @ (first - second) / (1 << 2 * bits))


class _AffineHull:
    """The affine hull of some vertices, restricted to the coordinates in `columns`."""

    def __init__(self, origin: Floats, columns: Ints) -> None:
        self.columns, self.origin = columns, origin[columns]
        self.vertices: list[Floats] = []
        self.basis = np.empty((0, len(columns)))  # orthonormal rows

    def orthogonalize(self, directions: Floats) -> Floats:
        for _ in range(2):
            directions = directions - directions @ self.basis.T @ self.basis
        return directions

    def find_outside(self, vertices: Floats) -> Bools:
        differences = vertices[:, self.columns] - self.origin
        distances = np.linalg.norm(self.orthogonalize(differences), axis=1)
        return distances > 1e-9 * np.linalg.norm(differences, axis=1)

    def add_vertices(self, vertices: Floats) -> None:
        for vertex in vertices:
            if self.find_outside(vertex[None])[0]:
                direction = self.orthogonalize(vertex[self.columns] - self.origin)
                self.basis = np.vstack([self.basis, direction / np.linalg.norm(direction)])
                self.vertices.append(vertex[self.columns])

    def compute_normal(self, scores: Integers) -> Integers:
        """Project fixed-point `scores` onto the hull's normal space, by iterative refinement."""
        if not self.vertices:
            return scores
        points = np.array([self.origin, *self.vertices])
        is_varying = (points != self.origin).any(axis=0)
        points, normal = points[:, is_varying], scores.copy()
        bits = _count_fraction_bits(points)
        values, indices = np.unique(points, return_inverse=True)
        exact_points = _to_fixed_point(values, bits)[indices]
        directions = exact_points[1:] - exact_points[0]
        length = np.abs(directions).max()
        inverse, previous_norm = np.linalg.pinv((directions / length).astype(float)), math.inf
        while True:
            check_interrupt()
            residuals = directions @ normal[is_varying] // length
            norm = np.abs(residuals).max()
            if norm < 2**_GUARD_BITS or 2 * norm > previous_norm:
                return normal
            step = _to_fixed_point(inverse @ (residuals / norm).astype(float), 60)
            normal[is_varying] -= step * norm >> 60
            previous_norm = norm


class CostScaling:
    """The stages for one instance.

    `maximize` maps rows of flat scores to rows of optimal vertices. `gradient_bound` bounds the
    variation of the regularizer's gradient in one coordinate. With `preserves_sign`, the oracle
    receives no positive score. `removed` lists what each stage subtracted from the scores, with
    the largest active score before that stage.
    """

    def __init__(
        self,
        maximize: Callable[[Floats], Floats],
        scores: Floats,
        gradient_bound: float,
        preserves_sign: bool,
    ) -> None:
        self.maximize, self.gradient_bound, self.preserves_sign = (
            maximize,
            gradient_bound,
            preserves_sign,
        )
        self.scores, self.is_finite = scores.copy(), scores > -np.inf
        self.bits = max(_PRECISION_BITS + _GUARD_BITS - math.frexp(gradient_bound)[1], 0)
        self.exact_scores = _to_fixed_point(np.where(self.is_finite, scores, 0), self.bits)
        self.removed: list[tuple[Floats, float]] = []
        self.rng = np.random.default_rng(0)

    def reduce_scores(self) -> float:
        """Run the stages, and return the magnitude of the largest active score that remains."""
        while True:
            best = self.maximize(self.scores[None])[0]
            is_active = self.is_finite & ((best != 0) | (self.scores > 0))
            magnitude = float(np.abs(self.scores).max(initial=0, where=is_active))
            if (
                magnitude <= _FINAL_MAGNITUDE * self.gradient_bound
                or len(self.removed) == _MAX_STAGES
                or not self._run_stage(best, magnitude)
            ):
                return magnitude

    def _run_stage(self, best: Floats, magnitude: float) -> bool:
        """Scale the largest scores down by a factor of at least 4, if that is possible."""
        is_scaled = self.is_finite & (np.abs(self.scores) > _STAGE_RANGE * magnitude)
        hull = _AffineHull(best, np.flatnonzero(is_scaled))
        unscaled = np.abs(self.scores).max(initial=0, where=self.is_finite & ~is_scaled)
        # Relative to `magnitude`, so that no perturbation overflows.
        with np.errstate(over="ignore"):
            relative = (self.scores[is_scaled] / magnitude).clip(-1e30)
        probe = np.where(self.is_finite, 1e-30 * np.sign(self.scores), -np.inf)
        while len(hull.basis) <= MAX_FACE_DIMENSION:
            probe[is_scaled] = hull.orthogonalize(relative)
            if np.abs(relative - probe[is_scaled]).max() > 1 / 8:
                return False
            outside = self._find_competitors(hull, probe, _PERTURBATION)
            if not len(outside):
                if (competitors := self._scale_normal(hull, magnitude, unscaled)) is None:
                    return True
                if not len(outside := competitors):
                    return False
            hull.add_vertices(outside)
        return False

    def _scale_normal(self, hull: _AffineHull, magnitude: float, unscaled: float) -> Floats | None:
        """Apply the smallest valid factor and return None, or return the competing vertices."""
        scores, unit = self.exact_scores[hull.columns], 1 << self.bits
        normal, outside = hull.compute_normal(scores), np.empty(0)
        residual_magnitude = np.abs(scores - normal).max() / unit + unscaled + self.gradient_bound
        min_exponent = math.frexp(residual_magnitude)[1] - math.frexp(magnitude)[1] + 9
        for exponent in [*range(min_exponent, -2, 4)[:8], -2]:
            removed, candidate = normal - (normal >> -exponent), self.scores.copy()
            candidate[hull.columns] = (scores - removed) / unit
            if self.preserves_sign and candidate.max() > 0:
                continue
            size = max(self.gradient_bound, math.ldexp(_PERTURBATION * magnitude, exponent))
            if not len(outside := self._find_competitors(hull, candidate, size)):
                self.exact_scores[hull.columns], self.scores = scores - removed, candidate
                self.removed.append((np.zeros(len(candidate)), magnitude))
                self.removed[-1][0][hull.columns] = removed / unit
                return None
        return outside

    def _find_competitors(self, hull: _AffineHull, scores: Floats, size: float) -> Floats:
        """Return the vertices outside `hull` that are optimal for `scores` perturbed by `size`."""
        check_interrupt()
        noise = self.rng.standard_normal((_PERTURBATION_COUNT, len(hull.columns)))
        noise = size * hull.orthogonalize(noise)
        probes = np.tile(scores, (2 * _PERTURBATION_COUNT, 1))
        probes[:, hull.columns] += np.concatenate([noise, -noise])
        vertices = self.maximize(np.minimum(probes, 0) if self.preserves_sign else probes)
        return vertices[hull.find_outside(vertices)]
