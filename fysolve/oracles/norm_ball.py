"""The ball of a vector p-norm."""

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from fysolve.arrays import Floats
from fysolve.oracles.ball import Ball, as_number, normalize_magnitudes
from fysolve.problem.problem import Problem, Vertices
from fysolve.problem.signature import Signature


class NormBall(Ball, public=True):
    """The ball ‖μ‖ₚ ≤ `radius`.

    One instance has shape ``(d,)``, and its scores must be finite. The oracle takes O(d). A target
    whose norm exceeds `radius` by at most 1% is scaled onto the sphere.

    For 1 < p < ∞ the boundary is curved. The prediction then has a derivative only under
    `SquaredL2`, through `predict_and_vjp`, PyTorch and JAX. `Solution.vjp` and higher derivatives
    raise.

    Parameters
    ----------
    p : float, default 2.0
        The order of the norm, from 1 to ``inf``.
    radius : float, default 1.0
        The radius, positive and finite.

    Raises
    ------
    ValueError
        If a parameter is outside its range.
    TypeError
        If a parameter is not a real number.

    References
    ----------
    .. [1] M. Jaggi, "Revisiting Frank-Wolfe: Projection-Free Sparse Convex Optimization", ICML,
       2013.

    Examples
    --------
    >>> NormBall(1, radius=2)([0.5, -3.0, 1.0])
    array([ 0., -2.,  0.])
    >>> NormBall(2)([3.0, -4.0])
    array([ 0.6, -0.8])
    """

    p: float

    def __init__(self, p: float = 2.0, radius: float = 1.0) -> None:
        if not (p := as_number(p, "p")) >= 1:
            raise ValueError(f"p must be at least 1, got {p}")
        super().__init__(radius)
        self._set(p=p, is_curved=1 < p < math.inf)

    @cached_property
    def signature(self) -> Signature:
        return self.infer_signature({"p": self.p})

    @classmethod
    def infer_signature(cls, arguments: Mapping[str, Any]) -> Signature:
        p = arguments.get("p", 2.0)
        is_polytope = isinstance(p, Real) and p in (1, math.inf)  # a traced p may be any order
        return Signature((("coordinate",),), is_curved=not is_polytope)

    def compute_norms(self, points: Floats) -> Floats:
        return compute_p_norms(points, self.p)

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        if self.p == math.inf:
            return (np.where(scores > 0, self.radius, -self.radius),)
        if self.p == 1:
            rows, best = np.arange(len(scores)), np.abs(scores).argmax(axis=1)
            vertices = np.zeros(scores.shape)
            vertices[rows, best] = np.where(scores[rows, best] < 0, -self.radius, self.radius)
            return (vertices,)
        # Equality in Hölder's inequality. All points tie for zero scores.
        powers = np.abs(normalize_magnitudes(scores)[0]) ** (1 / (self.p - 1))
        powers[~powers.any(axis=1), 0] = 1
        powers /= np.linalg.vector_norm(powers, ord=self.p, axis=1, keepdims=True)
        return (np.where(scores < 0, -self.radius, self.radius) * powers,)


def compute_p_norms(rows: Floats, p: float) -> Floats:
    """Return the p-norm of each row, without intermediate overflow or underflow."""
    normalized, magnitudes = normalize_magnitudes(rows)
    return magnitudes * np.linalg.vector_norm(normalized, ord=p, axis=1)
