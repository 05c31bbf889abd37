"""The Frank-Wolfe engine as a solver, which applies to every polytope."""

import numpy as np

from fysolve.arrays import Floats, Parts
from fysolve.engine.batch import solve_batch
from fysolve.engine.batch_result import BatchResult
from fysolve.engine.jacobian import apply_jacobian
from fysolve.engine.lazy import is_oracle_slow
from fysolve.engine.validation import check_result
from fysolve.problem.problem import Problem, Vertices
from fysolve.regularizers.base import Omega
from fysolve.solvers.base import Prediction, Solver


class FrankWolfeSolver(Solver):
    """Predictions from oracle calls alone, and derivatives from the optimal face."""

    def predict(self, problem: Problem, omega: Omega) -> Prediction:
        result = _solve_problem(problem, omega)
        problem.record_gaps(result.gap)
        return Prediction(result.mu, result.gap, result)

    def vjp(self, problem: Problem, omega: Omega, prediction: Prediction, g: Parts) -> Parts:
        result = prediction.batch_result or _solve_problem(problem, omega)
        return apply_jacobian(result, result.problem, np.arange(len(problem)), g)

    def compute_loss_and_prediction(
        self, problem: Problem, omega: Omega, target: Vertices
    ) -> tuple[Floats, Prediction]:
        context = problem.context
        if context.rtol or context.store or problem.oracle.is_external or is_oracle_slow(problem):
            problem = problem.to_float64()  # a new object
            problem.target = problem.to_dense(target)
        return super().compute_loss_and_prediction(problem, omega, target)


def _solve_problem(problem: Problem, omega: Omega) -> BatchResult:
    tol, max_iter = problem.context.tol, problem.context.max_iter
    return check_result(solve_batch(problem, omega, tol, max_iter), must_converge=max_iter is None)
