"""SparseMAP on a chain's large faces, by an interior-point method in time linear in the length."""

from functools import lru_cache

import numpy as np

from fysolve._kernels.chain.interior_point import FlowNetwork, solve_edge_marginals
from fysolve.arrays import Bools, Floats, Ints, Parts, as_rows
from fysolve.maps import compute_scaled_entmax
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega
from fysolve.solvers.budgeted import MAX_IMBALANCE, MAX_SCORE, RIGID_WEIGHT, BudgetedSolver
from fysolve.threads import run_parallel

# The interior-point method keeps about ten arrays of this many entries, 2.7 GB in all.
_MAX_EDGE_COUNT = 2**25


class ChainSparseMAPSolver(BudgetedSolver):
    def is_applicable(self, problem: Problem, omega: Omega) -> bool:
        _, n, m = problem.scores.shape
        return n * (m - 1) > _compute_break_even(n, m) and n > 1 and n * m * m <= _MAX_EDGE_COUNT

    def group_by_budget(self, problem: Problem, omega: Omega) -> list[tuple[Ints, int, bool]]:
        _, n, m = problem.scores.shape
        break_even = _compute_break_even(n, m)
        # Without transitions the prediction is sparsemax, whose face is rarely larger.
        is_positive = compute_scaled_entmax(problem.scores, 2.0, omega.gamma, 2)[0] > 0
        sparse_budget = 4 * break_even
        if np.count_nonzero(is_positive) <= break_even:
            return [(np.arange(len(problem)), sparse_budget, False)]
        lengths = n if problem.padding is None else n - as_rows(problem.padding).sum(axis=1)
        is_dense = as_rows(is_positive).sum(axis=1) - lengths > break_even
        groups = [
            (np.flatnonzero(~is_dense), sparse_budget, False),
            (np.flatnonzero(is_dense), max(break_even // 16, m + 2), True),
        ]
        return [group for group in groups if group[0].size]

    def solve_directly(
        self, problem: Problem, gamma: float, g: Parts | None, start: Parts
    ) -> tuple[Parts, Bools, Parts]:
        size, n, m = problem.scores.shape
        mu, product = (
            tuple([np.zeros((size, *shape)) for shape in problem.shapes]) for _ in range(2)
        )
        is_feasible, (table, table_indices) = np.zeros(size, bool), problem.linear[0]

        def solve_range(start: int, stop: int) -> None:
            for b in range(start, stop):
                kept = (
                    np.arange(n) if problem.padding is None else np.flatnonzero(~problem.padding[b])
                )
                edges = kept[:-1] if table.ndim == 4 else ...
                with np.errstate(over="ignore"):
                    scores = problem.scores[b, kept] / gamma, table[table_indices[b]][edges] / gamma
                if (flows := _solve_instance(*scores)) is None:
                    continue
                outflows, inflows = flows.sum(axis=2), flows.sum(axis=1)
                tags = mu[0][b, kept] = np.concatenate([outflows, inflows[-1:]])
                mu[1][b, edges] = flows if table.ndim == 4 else flows.sum(axis=0)
                errors = np.abs(inflows - tags[1:]).max(), np.abs(tags.sum(axis=1) - 1).max()
                is_feasible[b] = max(errors) < MAX_IMBALANCE
                if g is not None:
                    in_tags, in_flows = _apply_jacobian(
                        tags > 0, flows > 0, g[0][b, kept], g[1][b, edges]
                    )
                    product[0][b, kept] = in_tags / gamma
                    product[1][b, edges] = (
                        in_flows if table.ndim == 4 else in_flows.sum(axis=0)
                    ) / gamma

        run_parallel(solve_range, size, _estimate_nanoseconds(n, m))
        return mu, is_feasible, product


@lru_cache
def _compute_break_even(n: int, m: int) -> int:
    """Return the number of oracle calls that take as long as the interior-point method."""
    calls = np.arange(8192.0)
    frank_wolfe_cost = calls * n * (100 + m * m / 4) + calls**3 / 10
    return int(np.searchsorted(frank_wolfe_cost, _estimate_nanoseconds(n, m)))


def _estimate_nanoseconds(n: int, m: int) -> float:
    return 300_000 + n * (10_000 + 450 * m * m + 2 * m**3)


def _solve_instance(unary: Floats, transitions: Floats) -> Floats | None:
    """Return the edge marginals for gamma = 1, or None if the method does not apply."""
    n, m = unary.shape
    if n < 2 or max(unary.max(), transitions.max()) > MAX_SCORE:
        return None
    has_tag, has_transition = unary > -MAX_SCORE, transitions > -MAX_SCORE
    is_allowed = has_transition & has_tag[:-1, :, None] & has_tag[1:, None, :]
    if not is_allowed.all():
        # An interior point needs every allowed transition to be on some sequence.
        for i in range(1, n - 1):
            is_allowed[i] &= is_allowed[i - 1].any(axis=0)[:, None]
        for i in reversed(range(n - 2)):
            is_allowed[i] &= is_allowed[i + 1].any(axis=1)
        if not is_allowed[0].any():
            return None
        unary, transitions = np.where(has_tag, unary, 0), np.where(has_transition, transitions, 0)
    return solve_edge_marginals(unary, transitions, is_allowed)


def _apply_jacobian(
    has_tag: Bools, has_flow: Bools, g_tags: Floats, g_flows: Floats
) -> tuple[Floats, Floats]:
    """Return the Jacobian's product on the face with the given support, for gamma = 1.

    Where the support of one position's transitions has a cycle, their marginals are not unique.
    The product then ignores the part of `g_flows` that circulates, and has the least norm.
    """
    transitions = FlowNetwork(np.zeros_like(has_tag), has_flow)
    face = FlowNetwork(has_tag, has_flow * RIGID_WEIGHT)
    transitions.factorize()
    face.factorize()

    def find_potentials(outflows: Floats, inflows: Floats) -> tuple[Floats, Floats]:
        zeros = np.zeros_like(outflows[:1])
        return transitions.solve(
            np.concatenate([zeros, -inflows]), np.concatenate([outflows, zeros])
        )

    # On the face, the scores of the transitions act as scores of the tags at their ends.
    g_flows = np.where(has_flow, g_flows, 0)
    inlets, outlets = find_potentials(g_flows.sum(axis=2), g_flows.sum(axis=1))
    g_tags = np.where(has_tag, g_tags + outlets - inlets, 0)
    inlets, outlets = face.solve(g_tags, -g_tags)
    in_tags = has_tag * (g_tags + outlets - inlets)
    inlets, outlets = find_potentials(in_tags[:-1], in_tags[1:])
    return in_tags, has_flow * (outlets[:-1, :, None] - inlets[1:, None, :])
