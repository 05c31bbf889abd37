"""The ball of the nuclear norm."""

import numpy as np

from fysolve.arrays import Floats
from fysolve.oracles.ball import Ball, normalize_magnitudes
from fysolve.problem.problem import Problem, Vertices
from fysolve.problem.signature import Signature

# For fewer rows or columns, a full SVD is faster than the Lanczos method.
_MIN_LANCZOS_SIZE = 80


class NuclearBall(Ball, public=True):
    """The matrices whose singular values sum to at most `radius`.

    One instance has shape ``(n, m)``, and its scores must be finite. A vertex is `radius` times
    the outer product of a top pair of singular vectors, which the Lanczos method finds from a fixed
    starting vector. A target whose norm exceeds `radius` by at most 1% is scaled onto the sphere.

    The boundary is curved, so `frank_wolfe` may converge only sublinearly, and `predict` is much
    faster. The prediction has a derivative only under `SquaredL2`, through `predict_and_vjp`,
    PyTorch and JAX. `Solution.vjp` and higher derivatives raise.

    Parameters
    ----------
    radius : float, default 1.0
        The radius, positive and finite.

    Raises
    ------
    ValueError
        If `radius` is not positive and finite.
    TypeError
        If `radius` is not a real number.

    References
    ----------
    .. [1] M. Jaggi and M. Sulovský, "A Simple Algorithm for Nuclear Norm Regularized Problems",
       ICML, 2010.

    Examples
    --------
    >>> NuclearBall(2)([[1.0, 1.0], [1.0, 1.0]])
    array([[1., 1.],
           [1., 1.]])
    """

    signature = Signature((("row", "column"),), is_curved=True)
    is_curved = True

    def compute_norms(self, points: Floats) -> Floats:
        return np.linalg.svdvals(points).sum(axis=1)

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        matrices = normalize_magnitudes(scores)[0]
        matrices[~matrices.any(axis=(1, 2)), 0, 0] = 1  # all points tie for zero scores
        if min(scores.shape[1:]) < _MIN_LANCZOS_SIZE:
            left, _, right = np.linalg.svd(matrices, full_matrices=False)
            return (self.radius * (left[:, :, :1] * right[:, :1]).clip(-1, 1),)

        from scipy.sparse.linalg import svds  # slow to import

        for matrix in matrices:
            left, _, right = svds(matrix, k=1, rng=0)
            np.multiply(self.radius * left.clip(-1, 1), right.clip(-1, 1), out=matrix)
        return (matrices,)
