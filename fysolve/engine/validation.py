"""Raising an informative error for each way in which a solve can fail."""

import numpy as np

from fysolve._kernels.frank_wolfe import iteration
from fysolve.arrays import Floats, Ints, compute_inner_product
from fysolve.engine.batch_result import BatchResult
from fysolve.engine.solution import Solution
from fysolve.errors import ConvergenceError, OracleError
from fysolve.problem.oracle_call import find_dense_vertices, get_passed_checks
from fysolve.problem.problem import Problem

_INSTANCES_TO_PROBE = 2


def check_result(result: BatchResult, must_converge: bool = True) -> BatchResult:
    """Return `result`, or raise if an instance failed or the oracle is faulty."""
    problem, status = result.problem, result.status
    has_failed = status > iteration.CONVERGED
    failure_count = np.count_nonzero(has_failed)
    if failure_count:
        problem.raise_if_any(
            np.isnan(result.gap), "the gap overflowed: oracle's vertices exceed the limit of 1e150"
        )
        problem.raise_if_any(
            status == iteration.SUBOPTIMAL_VERTEX,
            "oracle must maximize, but returned a vertex worse than an earlier one (or one in "
            "warm_start or cache): it is not exact, or it minimizes. "
            "Declare a heuristic with Oracle(..., exact=False). "
            "fysolve.testing.check_oracle finds an example",
            OracleError,
        )
    if problem.oracle.is_external and "maximization" not in get_passed_checks(problem):
        rows = (result.combinations.counts == 1).nonzero()[0]
        if rows.size and (rows := rows[~has_failed[rows] & (result.gap[rows] < np.inf)]).size:
            vertex_rows = rows[:_INSTANCES_TO_PROBE]
            _check_maximization(problem.take(vertex_rows), result, vertex_rows)
    if must_converge and failure_count:
        row = int(has_failed.argmax())
        cause = (
            "the gap stopped decreasing. Try a larger tol, and check a custom oracle or "
            "regularizer with fysolve.testing"
        )
        raise ConvergenceError(
            f"{problem.describe_instance(row)} has a gap of {result.gap[row]:.3g} after "
            f"{result.n_iter[row]} oracle calls: {cause}. The error's .solution holds the "
            "last iterate",
            Solution(result, None if problem.batch_indices is None else np.arange(len(problem))),
        )
    return result


def _check_maximization(problem: Problem, result: BatchResult, rows: Ints) -> None:
    """Test the oracle on other scores. A minimizer repeats a vertex and seems to converge."""
    oracle = problem.oracle
    vertex = tuple(part[rows] for part in result.mu)
    # If θ is constant, all vertices tie, and only θ − u distinguishes them.
    scores = problem.scores - result.dual[rows]
    last_query = Problem(oracle, scores, problem.batch_shape, problem.linear)
    best_score = last_query.compute_inner_product(vertex)
    is_conclusive = False
    for probe in _generate_probes(scores):
        other = find_dense_vertices(problem, probe)
        sizes = [np.abs(a) + np.abs(b) for a, b in zip(vertex, other)]
        magnitude = sum(
            compute_inner_product(np.abs(a), size) for a, size in zip(last_query.get_parts(), sizes)
        )
        score = last_query.compute_inner_product(other)
        tolerance = iteration.SOLVER_TOLERANCE * magnitude + result.gap[rows]
        problem.raise_if_any(
            score > best_score + tolerance,
            "oracle does not maximize: for other scores it returned a vertex that is better for "
            "these. If it minimizes a cost, pass it the negated scores",
            OracleError,
        )
        is_conclusive |= bool((score < best_score - tolerance).any())
    if is_conclusive:
        get_passed_checks(problem).add("maximization")


def _generate_probes(scores: Floats) -> list[Floats]:
    """Return other scores with the same masks. Nonpositive scores, or costs, stay nonpositive."""
    is_allowed = scores > -np.inf
    clipped = np.where(is_allowed, scores, 0).clip(-1e100, 1e100)
    opposite = -clipped if (clipped > 0).any() else clipped.min(initial=0) * 1.001 - clipped
    factors = np.exp(3 * np.random.default_rng(0).standard_normal(scores.shape[1:]))
    return [
        np.where(is_allowed, probe, -np.inf)
        for probe in (opposite, clipped * factors, clipped / factors)
    ]
