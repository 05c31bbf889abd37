"""A box: a product of intervals."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.common import forbidden
from fysolve.arrays import Floats, Parts, PointLike, as_floats, copy_readonly
from fysolve.oracles.base import BuiltinPolytope, Polytope
from fysolve.problem.problem import Problem, Vertices
from fysolve.problem.signature import Signature
from fysolve.problem.targets import clip_to_bounds, round_near_integers


class Cube(BuiltinPolytope, public=True):
    """The box `lower` ≤ μ ≤ `upper`. The default is the unit cube of multilabel classification.

    One instance has shape ``(d,)``. The maximizing vertex is `upper` where the score is positive
    and `lower` elsewhere, in O(d). A score of ``-inf`` is allowed only where `lower` is 0.

    A box with an infinite bound has no maximizing vertex, so it supports only the closed forms of
    `predict` and the losses: ``Cube(-inf, inf)`` with `SquaredL2` gives the squared loss.

    Parameters
    ----------
    lower : float or array_like of shape (d,), default 0
        The lower bounds, which may be ``-inf``.
    upper : float or array_like of shape (d,), default 1
        The upper bounds, which may be ``+inf``.

    Raises
    ------
    ValueError
        If the bounds have invalid shapes or contain NaN, or the box is empty.

    References
    ----------
    .. [1] M. Blondel, A. Martins and V. Niculae, "Learning with Fenchel-Young Losses", JMLR 21(35),
       2020.

    Examples
    --------
    >>> Cube()([0.5, -2.0, 1.0])
    array([1., 0., 1.])
    """

    lower: float | Floats
    upper: float | Floats
    gibbs_unsupported_reason = "an unbounded cube does not have"
    is_unit: bool
    _extent: tuple[float, float]
    _shape: tuple[int, ...]
    _is_binary: bool

    def __init__(self, lower: ArrayLike = 0, upper: ArrayLike = 1) -> None:
        low, high = as_floats(lower, "lower", np.float64), as_floats(upper, "upper", np.float64)
        shapes = {low.shape, high.shape} - {()}
        if len(shapes) > 1 or max(low.ndim, high.ndim) > 1 or (0,) in shapes:
            raise ValueError(
                "lower and upper must be scalars or have one entry for each coordinate, "
                f"got lower.shape={low.shape} and upper.shape={high.shape}"
            )
        if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise ValueError(
                "the cube is empty: lower and upper must enclose a finite number, "
                f"got lower={low} and upper={high}"
            )
        self._set(
            lower=copy_readonly(low) if low.ndim else float(low),
            upper=copy_readonly(high) if high.ndim else float(high),
            is_unit=not shapes and (float(low), float(high)) == (0, 1),
            _extent=(float(low.min()), float(high.max())),
            _shape=shapes.pop() if shapes else (),
            _is_binary=all(np.all((bound == 0) | (bound == 1)) for bound in (low, high)),
        )

    @cached_property
    def signature(self) -> Signature:
        return Signature((("coordinate",),), gibbs_family="bernoulli" if self.is_unit else None)

    def bind(self, theta: PointLike) -> Problem:
        problem = super().bind(theta)
        scores = problem.scores
        if self._shape not in ((), scores.shape[1:]):
            raise ValueError(
                f"theta.shape[-1] must equal the number of bounds, {self._shape[0]}, "
                f"got {scores.shape[1]}"
            )
        if (self._shape or self.lower != 0) and forbidden.find_row_exceeding(scores, 0) is not None:
            problem.raise_if_any(
                (scores == -np.inf) & (self.lower != 0),
                "theta must be finite where lower != 0, got -inf on a coordinate that can be "
                "negative or cannot be 0",
            )
        return problem

    def maximize(self, problem: Problem, scores: Floats) -> Vertices:
        if self._extent[0] == -np.inf or self._extent[1] == np.inf:
            raise ValueError(
                f"lower and upper must be finite for maximization and Frank-Wolfe, got the "
                f"unbounded {self!r}. Use predict or fy_loss with a closed form such as SquaredL2"
            )
        if self.is_unit:
            return ((scores > 0).astype(np.float64),)
        return (np.where(scores > 0, self.upper, self.lower),)

    def get_extent(self, problem: Problem) -> tuple[float, float]:
        return self._extent

    def is_binary(self, problem: Problem) -> bool:
        return self._is_binary

    def _validate_point(self, problem: Problem, point: Parts, span: tuple[float, float]) -> Parts:
        # Rounding matters only where it removes mass from a forbidden coordinate.
        can_forbid = self._shape or self.lower == 0
        if can_forbid and forbidden.find_row_exceeding(problem.scores, 0) is not None:
            point = round_near_integers(problem, point)[0]
        # Clipping is the projection onto a box.
        if self._shape or span[0] < self.lower or span[1] > self.upper:
            point = (clip_to_bounds(problem, point[0], self.lower, self.upper),)
        if type(self).check_point is not Polytope.check_point:
            return super()._validate_point(problem, point, span)  # a subclass adds constraints
        return point
