"""Jacobian products from two warm-started solves, for a face that exceeds the memory budget.

They need no basis of the face. Under `SquaredL2`, μ is piecewise affine, so the only error is that
of the solves, unless a kink lies within the step.
"""

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import CONVERGED
from fysolve.arrays import Floats, Ints, as_rows
from fysolve.engine.batch import solve_batch
from fysolve.engine.batch_result import BatchResult
from fysolve.problem.flattening import flatten_parts, replace_scores
from fysolve.problem.problem import Problem

_RELATIVE_STEP = 1e-5


def multiply_by_differences(
    result: BatchResult, problem: Problem, instances: Ints, cotangents: Floats
) -> Floats:
    """Return the symmetric Jacobian times each row of `cotangents`, which has concatenated parts.

    `problem` holds only `instances`.
    """
    scores = flatten_parts(problem.get_parts())
    directions = np.where(scores > -np.inf, cotangents, 0)
    norms = np.abs(directions).max(axis=1, keepdims=True)
    directions /= np.where(norms > 0, norms, 1)
    gradient_sizes = np.abs(as_rows(result.dual[instances])).max(axis=1, keepdims=True)
    steps = _RELATIVE_STEP * np.where(gradient_sizes > 0, gradient_sizes, result.omega.gamma)

    def predict(offsets: Floats) -> Floats:
        shifted = replace_scores(problem, scores + offsets)
        shifted.check_scores()
        solved = solve_batch(shifted, result.omega, 0.0, resume=(result.combinations, instances))
        problem.raise_if_any(
            solved.status != CONVERGED,
            "the derivative on a face beyond the memory budget needs a gap at rounding level, got "
            f"{solved.gap.max():.3g}. Use predict_and_vjp on a polytope that has a closed form",
        )
        return flatten_parts(solved.mu)

    return (predict(steps * directions) - predict(-steps * directions)) * (norms / (2 * steps))
