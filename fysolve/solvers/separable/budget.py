"""A threshold search on `Budget`, and on `Simplex` as a budget of exactly 1."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fysolve._kernels.separable import threshold
from fysolve.arrays import Floats, Parts
from fysolve.oracles.budget import Budget
from fysolve.oracles.simplex import ALL_FORBIDDEN_MESSAGE
from fysolve.problem.problem import Problem, Vertices
from fysolve.regularizers.base import Omega
from fysolve.solvers.base import Prediction, Solver
from fysolve.solvers.separable import box
from fysolve.threads import run_parallel


class ThresholdSolver(Solver):
    """The unit box's prediction at θ − τ, for the threshold τ that satisfies the sum bounds.

    A safeguarded Newton method finds τ to machine precision, in a few O(d) passes.
    """

    def is_applicable(self, problem: Problem, omega: Omega) -> bool:
        return isinstance(omega, box.LINK_REGULARIZERS)

    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        mu = np.empty_like(problem.scores)
        _run_kernel(threshold.solve, problem, omega, mu, None, None, None)
        return Prediction((mu,))

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        mu, cotangent = np.ascontiguousarray(prediction.mu[0]), np.ascontiguousarray(g[0])
        product = np.empty_like(cotangent)
        _run_kernel(threshold.vjp, problem, omega, mu, cotangent, product)
        return (product,)

    def compute_loss_and_prediction(
        self, problem: Problem, omega: Omega, target: Vertices
    ) -> tuple[Floats, Prediction]:
        y = problem.to_dense(target)[0]
        mu, shifted, losses = np.empty(y.shape), np.empty(y.shape), np.empty(len(y))
        _run_kernel(threshold.solve, problem, omega, mu, y, shifted, losses)
        return box.compute_losses(omega, shifted, mu, y, box.UNIT_BOUNDS, losses), Prediction((mu,))


def _run_kernel(
    kernel: Callable[..., None], problem: Problem, omega: Omega, *arrays: Floats | None
) -> None:
    batch_size, d = problem.scores.shape
    bounds = _get_sum_bounds(problem)
    run_parallel(
        partial(kernel, problem.scores, box.make_link(omega), *bounds, *arrays),
        batch_size,
        100 + 8 * d,
    )


def _get_sum_bounds(problem: Problem) -> tuple[int, int]:
    if isinstance(budget := problem.oracle, Budget):
        return budget.lower, min(budget.upper, problem.scores.shape[1])
    problem.raise_if_any(problem.scores.max(axis=1) == -np.inf, ALL_FORBIDDEN_MESSAGE)
    return 1, 1
