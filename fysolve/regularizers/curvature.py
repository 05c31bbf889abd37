"""A diagonal plus low-rank Hessian, from Hessian-vector products or from finite differences."""

from collections.abc import Callable

import numpy as np

from fysolve.arrays import EPS, Bools, Floats
from fysolve.errors import RegularizerError

_MAX_GROUPS = 256
_RELATIVE_STEP = 1e-5
_BOUNDARY_OFFSET = 1e-6


class FiniteDifferences:
    """Central differences of a gradient around a point, strictly between `low` and `high`."""

    def __init__(
        self,
        grad: Callable[[Floats], Floats],
        point: Floats,
        gradient: Floats,
        low: float,
        high: float,
        length: float,
    ) -> None:
        self.grad, self.shape = grad, point.shape
        self.rounding_error = 64 * EPS * np.abs(gradient).max()
        # Near the boundary, a feasible step is dominated by rounding error unless Ω is steep there.
        # If it is not, take the differences further inside.
        inner = np.clip(point, low + _BOUNDARY_OFFSET * length, high - _BOUNDARY_OFFSET * length)
        change = grad(inner) - gradient
        second_difference = 2 * (grad((point + inner) / 2) - gradient) - change
        scale = np.maximum(np.abs(gradient), compute_typical_gradient(gradient, point))
        is_smooth = np.abs(change) <= 100 * _BOUNDARY_OFFSET * scale
        is_smooth |= np.abs(second_difference) < 1e-3 * np.abs(change)
        self.point = np.where(is_smooth, inner, point).ravel()
        sizes = np.abs(self.point)
        self.boundary_distance = np.minimum(self.point - low, high - self.point)
        self.max_steps = np.minimum(self.boundary_distance, sizes + 1e-3 * (sizes.max() or length))
        min_steps = np.maximum(
            1e3 * EPS * sizes, 0.01 * _BOUNDARY_OFFSET * length * is_smooth.ravel()
        )
        self.steps = np.minimum(
            np.maximum(_RELATIVE_STEP * self.max_steps, min_steps), self.max_steps / 2
        )

    def _compute_difference(self, step: Floats) -> tuple[Floats, Floats]:
        """Return the rounded step between `point` ± `step`, and the change in the gradient."""
        forward, backward = self.point + step, self.point - step
        change = self.grad(forward.reshape(self.shape)) - self.grad(backward.reshape(self.shape))
        displacement = forward - backward
        tolerance = self.rounding_error + 1e-3 * np.abs(change.ravel())
        if change.ravel() @ displacement < -np.abs(displacement) @ tolerance:
            raise RegularizerError(
                "the regularizer is not convex: grad must be monotone, but decreases along a line"
            )
        return displacement, change.ravel()

    def is_coupled(self) -> bool:
        """Return whether the Hessian has off-diagonal entries, by one probe per index bit."""
        index = np.arange(self.point.size)
        for bit in range((self.point.size - 1).bit_length()):
            is_perturbed = index >> bit & 1 == 1
            change = self._compute_difference(self.steps * is_perturbed)[1]
            if np.count_nonzero(change[~is_perturbed]):
                return True
        return False

    def compute_diagonal(self, is_coupled: bool) -> Floats:
        """Return the diagonal. For a large coupled instance it is estimated from grouped steps."""
        size = self.point.size
        n_groups = min(size, _MAX_GROUPS) if is_coupled else 1
        groups, diagonal = np.arange(size) % n_groups, np.empty(size)
        for group in range(n_groups):
            is_perturbed = groups == group
            displacement, change = self._compute_difference(self.steps * is_perturbed)
            diagonal[is_perturbed] = np.abs(change[is_perturbed] / displacement[is_perturbed])
        return diagonal

    def find_kinks(self) -> Bools:
        """Return the coordinates in which a step of `multiply_hessian` would cross a kink."""
        step = np.minimum(10 * self.steps, self.boundary_distance / 32).reshape(self.shape)
        return find_kinks(self.grad, self.point.reshape(self.shape), step).ravel()

    def multiply_hessian(self, rows: Floats) -> Floats:
        lengths = 1 / (np.abs(rows) / (10 * self.steps).clip(max=self.max_steps / 2)).max(axis=1)
        return np.array(
            [self._compute_difference(t * row)[1] / (2 * t) for t, row in zip(lengths, rows)]
        )


def find_kinks(grad: Callable[[Floats], Floats], point: Floats, step: Floats) -> Bools:
    """Return where the gradient changes about as much over `step` as over 16 times `step`."""
    forward, backward = grad(point + step), grad(point - step)
    near, far = forward - backward, grad(point + 16 * step) - grad(point - 16 * step)
    return (step > 0) & (near > np.abs(far) / 2) & (near > 1e-7 * np.abs(forward).max())


def compute_typical_gradient(gradient: Floats, point: Floats) -> float:
    """Average |gradient| with weights |point|, since it may be far greater where the point is 0."""
    sizes = np.abs(point)
    return float(np.vdot(np.abs(gradient), sizes) / (sizes.sum() or 1))


def compute_low_rank_update(
    product: Callable[[Floats], Floats], diagonal: Floats, edges: Floats
) -> tuple[Floats, Floats]:
    """Return the block BFGS update that makes `diagonal` the Hessian on the span of `edges`."""
    from scipy.linalg import orth  # slow to import, and rarely needed

    sqrt_diagonal = np.sqrt(diagonal)
    edges = edges[edges.any(axis=1)]
    if not edges.size:
        return np.empty((0, sqrt_diagonal.size)), np.empty(0)
    # In the coordinates that make `diagonal` the identity, the update is well conditioned.
    basis = np.linalg.qr(orth(edges.T / np.abs(edges).max(axis=1)) * sqrt_diagonal[:, None])[0].T
    images = product(basis / sqrt_diagonal) / sqrt_diagonal
    projected = images @ basis.T
    eigenvalues, rotation = np.linalg.eigh((projected + projected.T) / 2)
    error = max(float(np.linalg.norm(projected - projected.T)), 1e-9 * max(eigenvalues[-1], 1))
    if eigenvalues[0] < -max(100 * error, 1e-4 * eigenvalues[-1]):
        raise RegularizerError(
            "the regularizer is not convex: its Hessian must be positive semidefinite, got a "
            f"scaled eigenvalue of {eigenvalues[0]:.3g}"
        )
    is_significant = eigenvalues > error
    factors = (rotation[:, is_significant] / np.sqrt(eigenvalues[is_significant])).T @ images
    signs = np.concatenate([np.full(len(basis), 1e-9 - 1), np.ones(len(factors))])
    return np.ascontiguousarray(np.concatenate([basis, factors]) * sqrt_diagonal), signs


def decouple_coordinates(
    product: Callable[[Floats], Floats], diagonal: Floats, is_decoupled: Bools
) -> Callable[[Floats], Floats]:
    """Return `product` for a Hessian that is just `diagonal` in the coordinates `is_decoupled`."""

    def multiply(rows: Floats) -> Floats:
        coupled_rows, images = np.where(is_decoupled, 0, rows), np.zeros_like(rows)
        if (is_nonzero := coupled_rows.any(axis=1)).any():
            images[is_nonzero] = product(coupled_rows[is_nonzero])
        return np.where(is_decoupled, rows * diagonal, images)

    return multiply if is_decoupled.any() else product
