"""Isotonic regression on `OrderSimplex`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fysolve._kernels.separable import levels
from fysolve.arrays import Floats, Parts
from fysolve.problem.problem import Problem, Vertices
from fysolve.regularizers.base import Omega
from fysolve.solvers.base import Prediction, Solver
from fysolve.solvers.separable import box
from fysolve.threads import run_parallel


class IsotonicSolver(Solver):
    """Any separable Ω: the unit box's prediction at the isotonic fit of the scores, in O(d)."""

    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        return Prediction((box.predict(omega, _fit_isotonic(problem), box.UNIT_BOUNDS),))

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        pooled = np.array(g[0], np.float64, order="C")
        mu = box.predict(omega, _fit_isotonic(problem, g=pooled), box.UNIT_BOUNDS)
        return (box.vjp(omega, mu, pooled, box.UNIT_BOUNDS),)

    def compute_loss_and_prediction(
        self, problem: Problem, omega: Omega, target: Vertices
    ) -> tuple[Floats, Prediction]:
        y, losses = problem.to_dense(target)[0], np.zeros(len(problem))
        fit = _fit_isotonic(problem, y=y, losses=losses)
        mu = box.predict(omega, fit, box.UNIT_BOUNDS)
        return box.compute_losses(omega, fit, mu, y, box.UNIT_BOUNDS, losses), Prediction((mu,))


def _fit_isotonic(
    problem: Problem, g: Floats | None = None, y: Floats | None = None, losses: Floats | None = None
) -> Floats:
    fit = np.empty(problem.scores.shape)
    run_kernel(levels.fit_isotonic, problem, fit, g, y, losses)
    return fit


def run_kernel(
    kernel: Callable[..., None], problem: Problem, *arguments: Floats | float | None
) -> None:
    batch_size, d = problem.scores.shape
    run_parallel(partial(kernel, problem.scores, *arguments), batch_size, 5 * d)
