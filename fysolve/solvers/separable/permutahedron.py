"""Soft ranks by isotonic regression."""

import math
from collections.abc import Callable

import numpy as np

from fysolve._kernels.discrete import ranking
from fysolve._kernels.separable import isotonic
from fysolve.arrays import Floats, Parts
from fysolve.oracles.permutahedron import Permutahedron
from fysolve.problem.problem import Problem, Vertices
from fysolve.regularizers.base import Omega
from fysolve.regularizers.tsallis import Tsallis
from fysolve.solvers.base import Prediction, Solver
from fysolve.solvers.separable import box
from fysolve.threads import run_parallel


class IsotonicSolver(Solver):
    """Sort the scores, and partition them into blocks with one threshold each.

    `SquaredL2` and `Shannon` pool adjacent violators, in O(d log d) including the sort. The other
    entropies use divide and conquer, in O(d log d) on typical scores and O(d²) in the worst case.
    """

    def is_applicable(self, problem: Problem, omega: Omega) -> bool:
        if isinstance(omega, Tsallis):  # d^(α − 1) must not overflow
            return (omega.alpha - 1) * math.log(problem.scores.shape[1]) < 600
        return isinstance(omega, box.LINK_REGULARIZERS)

    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        mu = np.empty_like(problem.scores)
        _run_kernel(isotonic.solve, problem, omega, mu)
        return Prediction((mu,))

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        cotangent = np.ascontiguousarray(g[0])
        product = np.empty_like(cotangent)
        _run_kernel(isotonic.vjp, problem, omega, cotangent, product)
        return (product,)

    def compute_loss_and_prediction(
        self, problem: Problem, omega: Omega, target: Vertices
    ) -> tuple[Floats, Prediction]:
        y, extent = problem.to_dense(target)[0], problem.oracle.get_extent(problem)
        assert extent is not None
        mu, shifted, losses = np.empty(y.shape), np.empty(y.shape), np.zeros(len(y))
        _run_kernel(isotonic.solve, problem, omega, mu, y, shifted, losses)
        return box.compute_losses(omega, shifted, mu, y, extent, losses), Prediction((mu,))


def _run_kernel(
    kernel: Callable[..., None], problem: Problem, omega: Omega, *arrays: Floats
) -> None:
    assert isinstance(problem.oracle, Permutahedron)
    batch_size, d = problem.scores.shape
    weights, link = problem.oracle.get_descending_weights(d), box.make_link(omega)

    def solve_rows(start: int, stop: int) -> None:
        scores, slices = problem.scores[start:stop], [array[start:stop] for array in arrays]
        kernel(scores, ranking.argsort_descending(scores), weights, link, *slices)

    run_parallel(solve_rows, batch_size, 12 * d, max_chunk_size=ranking.count_rows_in_cache(d))
