"""The result of `frank_wolfe`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.frank_wolfe.iteration import CONVERGED
from fysolve.arrays import Floats, Ints, Parts, Point, PointLike, broadcast_to_batch
from fysolve.engine.batch_result import BatchResult
from fysolve.engine.convex_combinations import Block, ConvexCombinations
from fysolve.engine.jacobian import apply_jacobian
from fysolve.oracles.base import get_polytope
from fysolve.oracles.function import get_function
from fysolve.problem.problem import Problem


class Solution:
    """A certified prediction, for one instance or a batch.

    `frank_wolfe` creates it. ``solution[i]`` selects instances with NumPy indexing, and ``len`` and
    iteration act on the first batch axis.

    Parameters
    ----------
    batch_result : BatchResult
        The engine's final state. This parameter is internal.
    rows : ndarray, optional
        The int64 indices of the selected instances. This parameter is internal.

    Attributes
    ----------
    mu : ndarray or tuple of ndarray
        The prediction, in float64, of shape ``(*batch, *instance)``. A tuple if the scores are.
    value : float or ndarray
        The objective ⟨θ, μ⟩ − Ω(μ), in float64, of shape ``batch``.
    gap : float or ndarray
        An upper bound on Ω*(θ) − `value`, in float64, of shape ``batch``. It is ``inf`` for a
        heuristic oracle.
    converged : bool or ndarray
        Whether the gap is within the tolerance or at rounding level, of shape ``batch``.
    n_iter : int or ndarray
        The number of oracle calls, in int64, of shape ``batch``.
    is_merged : bool or ndarray
        Whether vertices were merged to stay within the memory budget, of shape ``batch``.

    Examples
    --------
    >>> from fysolve import Simplex, frank_wolfe
    >>> solution = frank_wolfe([[0.2, 0.0, -2.0], [0.0, 0.0, 5.0]], Simplex())
    >>> solution[0].weights, solution[0].structures
    (array([0.6, 0.4]), array([0, 1]))
    """

    def __init__(self, batch_result: BatchResult, rows: Ints | None = None) -> None:
        self._outcome, self._is_whole = batch_result, rows is None
        problem = batch_result.problem
        selection: Any = slice(None) if rows is None else rows.ravel()
        self._rows = np.arange(len(problem)).reshape(problem.batch_shape) if rows is None else rows
        shape = self._rows.shape
        self.mu: Any = problem.restore_batch_shape(
            tuple([part[selection] for part in batch_result.mu]), shape
        )
        index = self._rows if shape else int(self._rows)
        self.value: Any = batch_result.value[index]
        self.gap: Any = batch_result.gap[index]
        self.converged: Any = batch_result.status[index] == CONVERGED
        self.n_iter: Any = batch_result.n_iter[index]
        self.is_merged: Any = batch_result.is_merged[index]

    @property
    def dual(self) -> Floats:
        """The dual point u that certifies the gap, in float64, shaped like the first part of `mu`.

        By weak duality, Ω*(θ) ≤ maxᵥ ⟨θ − u, v⟩ + supₓ (⟨u, x⟩ − Ω(x)) = `value` + `gap`.

        Examples
        --------
        >>> from fysolve import Simplex, frank_wolfe
        >>> frank_wolfe([0.2, 0.0, -2.0], Simplex()).dual
        array([0.6, 0.4, 0. ])
        """
        return np.array(self._outcome.dual[self._rows])

    def __getitem__(self, index: ArrayLike | slice | tuple[ArrayLike | slice, ...]) -> Solution:
        if not self._rows.ndim:
            raise IndexError("solution must have a batch axis, got a single instance")
        return Solution(self._outcome, np.asarray(self._rows[cast(Any, index)]))

    def __len__(self) -> int:
        if not self._rows.ndim:
            raise TypeError("solution must have a batch axis, got a single instance")
        return len(self._rows)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Solution]:
        return map(self.__getitem__, range(len(self)))

    def _find_instance(self) -> tuple[Block, int]:
        if self._rows.ndim:
            raise AttributeError(
                f"solution must be a single instance, got a batch of shape {self._rows.shape}: "
                "select one with solution[i]"
            )
        return self._outcome.combinations.find_instance(int(self._rows))

    @property
    def weights(self) -> Floats:
        """One instance's weights on `vertices`, of shape ``(k,)``.

        They are float64, positive, in decreasing order, and sum to 1.

        Examples
        --------
        >>> from fysolve import Simplex, frank_wolfe
        >>> frank_wolfe([0.2, 0.0, -2.0], Simplex()).weights
        array([0.6, 0.4])
        """
        block, index = self._find_instance()
        return np.sort(block.get_weights(index))[::-1].copy()

    def _get_vertex_stacks(self, n_parts: int | None) -> Parts:
        block, index = self._find_instance()
        order = np.argsort(-block.get_weights(index), kind="stable")
        return block.get_vertices(index, self._outcome.problem.shapes[:n_parts], order)

    @property
    def vertices(self) -> Point:
        """One instance's active vertices, in float64, of shape ``(k, *instance)``.

        If the scores are a tuple, it is a tuple with one such array for each part. If `is_merged`,
        some are convex combinations of vertices, and their weighted sum is still `mu`.

        Examples
        --------
        >>> from fysolve import Simplex, frank_wolfe
        >>> frank_wolfe([0.2, 0.0, -2.0], Simplex()).vertices
        array([[1., 0., 0.],
               [0., 1., 0.]])
        """
        stacks = self._get_vertex_stacks(None)
        return stacks if self._outcome.problem.is_tuple else stacks[0]

    @property
    def structures(self) -> Ints:
        """One instance's `vertices` as int64 labels, stacked on the first axis.

        The labels are classes, tags, columns or heads, and -1 where there is none. If `is_merged`,
        it raises `AttributeError`, since a merged point has no labels.

        Examples
        --------
        >>> from fysolve import Simplex, frank_wolfe
        >>> frank_wolfe([0.2, 0.0, -2.0], Simplex()).structures
        array([0, 1])
        """
        problem = self._outcome.problem
        if not self._rows.ndim and self.is_merged:
            raise AttributeError(
                "structures needs is_merged=False, got a solution whose vertices were merged to "
                "stay within the memory budget: use `vertices`, or `decode`"
            )
        return get_polytope(problem).structures(problem, self._get_vertex_stacks(1)[0])

    def vjp(self, g: PointLike | tuple[ArrayLike | None, ...]) -> Point:
        """Compute the derivative of ⟨g, μ⟩ with respect to the scores.

        It is exact wherever a derivative exists, ties included. At a kink it is the derivative on
        one of the adjacent faces. The Jacobian is symmetric, so this is also the Jacobian-vector
        product. Without ties it calls a built-in oracle twice, and a user's four times. A solve
        with a loose `tol` is refined first. One that `max_iter` stopped is differentiated over the
        hull of its own vertices, with no oracle call. On a face that exceeds the memory budget, it
        is a central difference of two warm-started solves, accurate to about five digits.

        Parameters
        ----------
        g : array_like or tuple of array_like
            The cotangent, shaped like `mu`. In a tuple, None means zeros.

        Returns
        -------
        ndarray or tuple of ndarray
            The derivative, in float64, shaped like `mu`.

        Raises
        ------
        ValueError
            If `g` has the wrong shape, or Ω is too flat for float64 to determine the derivative.
        OracleError
            If the oracle's set is curved, and so not a polytope.

        Examples
        --------
        >>> from fysolve import Simplex, frank_wolfe
        >>> frank_wolfe([0.2, 0.0, -2.0], Simplex()).vjp([1, 0, 0])
        array([ 0.5, -0.5,  0. ])
        """
        batch_result, rows = self._outcome, self._rows.ravel()
        problem = batch_result.problem if self._is_whole else batch_result.problem.take(rows)
        cotangent = problem.flatten_batch(g, "g", self._rows.shape)
        return problem.restore_batch_shape(
            apply_jacobian(batch_result, problem, rows, cotangent), self._rows.shape
        )

    def __repr__(self) -> str:
        counts = self._outcome.combinations.counts[self._rows]
        if not self._rows.ndim:
            return (
                f"Solution(value={self.value:.6g}, gap={self.gap:.2g}, converged={self.converged}, "
                f"n_iter={self.n_iter}, vertices={counts})"
            )
        return (
            f"Solution(batch={self._rows.shape}, gap<={self.gap.max(initial=0):.2g}, "
            f"converged={self.converged.sum()}/{self._rows.size}, "
            f"n_iter<={self.n_iter.max(initial=0)}, vertices<={counts.max(initial=0)})"
        )


# Set outside the class body, where `inspect` would look for its source in the wrong file.
Solution.__module__ = "fysolve"


def get_warm_start(solution: Solution, problem: Problem) -> tuple[ConvexCombinations, Ints] | None:
    """Return the vertices of `solution`, and its instance for each instance of `problem`.

    Returns None if their feasibility is unknown, since different functions cannot be compared.
    """
    if not isinstance(solution, Solution):
        raise TypeError(f"warm_start must be a Solution, got {type(solution).__name__}")
    previous = solution._outcome.problem
    if previous.shapes != problem.shapes:
        raise ValueError(
            f"warm_start must have instances of shape {problem.shapes}, got {previous.shapes}"
        )
    rows = broadcast_to_batch(solution._rows, problem.batch_shape, (), "the batch of warm_start")
    function, previous_function = get_function(problem.oracle), get_function(previous.oracle)
    is_comparable = (function is None) == (previous_function is None)
    if is_comparable and not problem.oracle.has_same_vertices(problem, previous.take(rows)):
        raise ValueError(
            f"warm_start must come from {problem.oracle!r} with the same arguments, got a "
            f"solution on another polytope, {previous.oracle!r}"
        )
    if function != previous_function:
        return None
    return solution._outcome.combinations, rows
