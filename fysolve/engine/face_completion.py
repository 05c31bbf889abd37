"""Finding vertices that span the optimal face."""

import numpy as np

from fysolve._kernels.frank_wolfe.faces import FaceBatch
from fysolve.arrays import Floats, Ints, as_rows, sum_instances
from fysolve.errors import OracleError
from fysolve.problem.oracle_call import call_oracle, get_passed_checks
from fysolve.problem.problem import Problem
from fysolve.threads import check_interrupt


def check_polyhedral(problem: Problem, scores: Floats) -> None:
    """Raise if the maximizer moves continuously under small perturbations, as it does on a ball."""
    if "curvature" in (passed_checks := get_passed_checks(problem)):
        return
    perturbation = 1e-5 * np.sin(np.arange(1, scores[0].size + 1) ** 2).reshape(scores.shape[1:])

    def find_maximizer(steps: int) -> Floats:
        perturbed = np.maximum(scores, -1e300) * (1 + steps * perturbation)
        vertices = call_oracle(problem, np.where(scores > -np.inf, perturbed, scores)).vertices
        return as_rows(problem.to_dense(vertices)[0])

    first, last = find_maximizer(1), find_maximizer(3)
    distance = sum_instances(np.abs(last - first))
    if (has_moved := distance > 1e-12 * sum_instances(np.abs(first))).any():
        problem.raise_if_any(
            has_moved
            & (sum_instances(np.abs(first + last - 2 * find_maximizer(2))) < 0.1 * distance),
            "oracle must maximize over a polytope for the derivative, got a curved set such as "
            "a ball",
            OracleError,
        )
    # The perturbation changes the direction only of scores with several nonzero coordinates.
    if (np.count_nonzero(as_rows((scores != 0) & (scores > -np.inf)), axis=1) > 1).any():
        passed_checks.add("curvature")


def complete_faces(problem: Problem, faces: FaceBatch, rows: Ints) -> None:
    """Add vertices to `rows` until they span the optimal face, as at ties they may not.

    The scores are perturbed along a direction orthogonal to the span. A vertex outside the face
    means that the perturbation was too large, and one on the face but outside the span is added.
    The span is complete when neither sign of the perturbation finds such a vertex.
    """
    subproblem = problem
    while rows.size:
        if len(rows) < len(subproblem):
            subproblem = problem.take(rows)
        scores = faces.perturb_scores(rows).reshape(subproblem.scores.shape)
        faces.set_candidates(rows, call_oracle(subproblem, scores).vertices)
        rows = faces.extend_spans(rows)
        check_interrupt()
