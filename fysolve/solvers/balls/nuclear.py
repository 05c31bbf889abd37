"""The Euclidean projection of matrices onto the unit nuclear-norm ball, and its Jacobian."""

import numpy as np

from fysolve.arrays import Floats
from fysolve.solvers.balls import p_norm

# For fewer rows or columns, a partial decomposition saves too little.
MIN_PARTIAL_SIZE = 64
_OVERSAMPLING = 5


def project(x: Floats) -> Floats:
    """Return the projection of each matrix, which projects its singular values in the 1-norm."""
    if x.shape[1] > x.shape[2]:
        return np.ascontiguousarray(project(x.mT).mT)
    if x.shape[1] < MIN_PARTIAL_SIZE or not len(x):
        return _project_by_svd(x)
    return np.stack([_project_large(matrix) for matrix in x])


def _project_by_svd(x: Floats) -> Floats:
    left, values, right = np.linalg.svd(x, full_matrices=False)
    projected = (left * p_norm.project(values, 1)[:, None]) @ right
    return np.where(values.sum(axis=1)[:, None, None] > 1, projected, x)


def _project_large(matrix: Floats) -> Floats:
    """Project a wide matrix through its Gram matrix, whose eigenvectors cost less than an SVD.

    That squares the condition number, so small singular values in the result need the SVD.
    """
    from scipy.linalg import eigh  # slow to import

    normalized, size = matrix / (np.abs(matrix).max() or 1), len(matrix)
    gram = normalized @ normalized.T
    for count in max(size // 24, 8), size:
        subset = (size - count, size - 1) if count < size else None
        basis = eigh(gram, subset_by_index=subset, driver="evr" if subset else "evd")[1][:, ::-1]
        rows = basis.T @ matrix
        values = p_norm.compute_p_norms(rows, 2)
        shrunk = p_norm.project(values[None], 1)[0]
        is_active = shrunk > 0
        if is_active[-1] and count < size:
            continue
        threshold = values[0] - shrunk[0]
        if threshold > 1e-6 * values[0] and values[is_active].min() > 1e-3 * values[0]:
            factors = shrunk[is_active] / values[is_active]
            return (basis[:, is_active] * factors) @ rows[is_active]
        break
    return _project_by_svd(matrix[None])[0]


def multiply_jacobian(x: Floats, g: Floats) -> Floats:
    """Return the Jacobian of `project` at each matrix of `x`, times that matrix of `g`.

    In the singular bases, it scales the symmetric part of g by (fᵢ − fⱼ) / (σᵢ − σⱼ), and the skew
    part by (fᵢ + fⱼ) / (σᵢ + σⱼ), where f = (σ − τ)₊. The first is exactly 1 or 0 if both singular
    values are on one side of τ, so repeated ones need no limit.
    """
    if x.shape[1] > x.shape[2]:
        return np.ascontiguousarray(multiply_jacobian(x.mT, g.mT).mT)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    shrunk = p_norm.project(values, 1)
    f, sigma, is_active = shrunk[:, :, None], values[:, :, None], shrunk[:, :, None] > 0
    symmetric = (is_active & is_active.mT).astype(np.float64)
    np.divide(f - f.mT, sigma - sigma.mT, out=symmetric, where=is_active != is_active.mT)
    skew = np.zeros_like(symmetric)
    np.divide(f + f.mT, sigma + sigma.mT, out=skew, where=is_active | is_active.mT)

    rows = left.mT @ g
    core = rows @ right.mT
    scaled = (symmetric * (core + core.mT) + skew * (core - core.mT)) / 2
    index = np.arange(x.shape[1])
    scaled[:, index, index] = p_norm.multiply_jacobian(values, core[:, index, index], 1)
    # The part of g outside the span of the right singular vectors is scaled by fᵢ / σᵢ.
    product = left @ (scaled @ right + skew[:, index, index, None] * (rows - core @ right))
    return np.where(values.sum(axis=1)[:, None, None] > 1, product, g)


class SubspaceProjector:
    """Approximate projections of a slowly changing matrix, by one subspace iteration for each.

    A result is always in the unit ball, and is exact once the subspace has converged. Its rank
    grows by at most `_OVERSAMPLING` in a call.
    """

    def __init__(self, column_count: int) -> None:
        self.rng = np.random.default_rng(0)
        self.right = np.empty((0, column_count))  # orthonormal rows: the last right subspace
        self.rank = 0

    def project(self, matrix: Floats) -> Floats:
        """Return the projection of `matrix` restricted to the updated left subspace."""
        size = min(self.rank + _OVERSAMPLING, *matrix.shape)
        random_rows = self.rng.normal(size=(max(size - len(self.right), 0), matrix.shape[1]))
        basis = np.linalg.qr(matrix @ np.concatenate([self.right[:size], random_rows]).T)[0]
        left, values, self.right = np.linalg.svd(basis.T @ matrix, full_matrices=False)
        shrunk = p_norm.project(values[None], 1)[0]
        rank = self.rank = int(np.count_nonzero(shrunk))
        return (basis @ (left[:, :rank] * shrunk[:rank])) @ self.right[:rank]

    def bound_spectral_norm(self, matrix: Floats) -> float:
        """Return a lower bound on the largest singular value of `matrix`."""
        return float(np.linalg.norm(matrix @ self.right.T, 2))
