"""A user's oracle: in plain Python against PyEPO, and compiled against the same code built in."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import LowLevelCallable

import fysolve as fy
from bench.harness import Bench, Call, Floats, make_check
from fysolve.oracles.base import Polytope

PEER_ITERATIONS = 10_000  # PyEPO's default


def find_monotone_path(scores: Floats) -> Floats:
    """Return the cells of the best path that goes right and down."""
    n, m = scores.shape
    best = scores.tolist()
    for i, row in enumerate(best):
        for j in range(i == 0, m):
            row[j] += max(best[i - 1][j] if i else -math.inf, row[j - 1] if j else -math.inf)
    path, i, j = np.zeros((n, m)), n - 1, m - 1
    while i >= 0 and j >= 0:
        path[i, j] = 1
        i, j = (i - 1, j) if i and (not j or best[i - 1][j] >= best[i][j - 1]) else (i, j - 1)
    return path


def find_dijkstra_path(scores: Floats) -> Floats:
    """Return the cells of the best path in four directions, for negative scores."""
    n, m = scores.shape
    score_rows, previous, queue = scores.tolist(), {}, [(0.0, (0, 0), (-1, -1))]
    while (n - 1, m - 1) not in previous:
        distance, cell, predecessor = heapq.heappop(queue)
        if cell not in previous:
            previous[cell], (i, j) = predecessor, cell
            for a, b in ((i + 1, j), (i, j + 1), (i - 1, j), (i, j - 1)):
                if 0 <= a < n and 0 <= b < m and (a, b) not in previous:
                    heapq.heappush(queue, (distance - score_rows[a][b], (a, b), cell))
    path = np.zeros((n, m))
    while cell in previous:
        path[cell], cell = 1, previous[cell]
    return path


def make_pyepo_solver(find_path: Callable[[Floats], Floats], theta: Floats, tol: float) -> Call:
    import torch
    from pyepo.func import regularizedFrankWolfeOpt
    from pyepo.model.opt import optModel

    class Grid(optModel):
        def _getModel(self) -> tuple[None, range]:
            return None, range(theta[0].size)

        def setObj(self, costs: Floats) -> None:
            self.scores = -costs.reshape(theta.shape[1:])

        def solve(self) -> tuple[Floats, float]:
            return find_path(self.scores).ravel(), 0.0

    layer = regularizedFrankWolfeOpt(Grid(), max_iter=PEER_ITERATIONS, tol=tol)
    return lambda: layer(torch.from_numpy(-theta).flatten(1)).numpy().reshape(theta.shape)


def compare_with_pyepo(bench: Bench) -> None:
    has_pyepo = bench.import_peer("pyepo.func") and bench.import_peer("torch")
    algorithms = {"monotone": find_monotone_path, "Dijkstra": find_dijkstra_path}
    cases = [("monotone", (1, 12, 12), scale) for scale in (3, 1, 0.1)]
    cases += [("monotone", (8, 11, 13), 1), ("Dijkstra", (1, 12, 12), 1)]
    cases += [("Dijkstra", (1, 13, 11), 0.1)]
    for tol, target in ((1e-9, 100), (1e-6, None)):
        title = f"Shortest paths in plain Python, to a gap of {tol:g}"
        with bench.open_table(title, target) as table:
            for name, shape, scale in cases:
                case = f"{name} {'×'.join(map(str, shape))}, scale {scale}"
                theta = -scale * np.random.default_rng(0).lognormal(0, 0.5, shape)
                oracle = fy.Oracle(algorithms[name], ndim=2)
                solve = partial(fy.frank_wolfe, theta, oracle, tol=tol)
                if not has_pyepo:
                    table.compare(case, solve, {}, None)
                    continue
                solve_with_peer = make_pyepo_solver(algorithms[name], theta, tol)
                start = bench.clock()
                mu = solve_with_peer()
                seconds = bench.clock() - start
                gaps = ((theta - mu) * (oracle(theta - mu) - mu)).sum(axis=(1, 2))
                if not make_check(2 * math.sqrt(2 * max(gaps.max(), tol)))(solve().mu, mu):
                    raise AssertionError(f"{title}, {case}: fysolve and PyEPO disagree")
                note = f"{solve().n_iter.max()} calls; PyEPO reached {gaps.max():.0e}"
                table.record(case, *bench.measure_times(solve), "PyEPO", seconds, note)


def find_best_class(scores: Floats, vertex: Floats) -> None:
    best, maximum = 0, scores[0, 0]
    for j in range(1, scores.shape[1]):
        if scores[0, j] > maximum:
            best, maximum = j, scores[0, j]
    vertex[0, best] = 1


def find_best_alignment(scores: Floats, vertex: Floats) -> None:
    n, m = scores.shape
    best = np.full((n + 1, m + 1), -np.inf)
    best[0, 0] = 0
    for i in range(n):
        for j in range(m):
            best[i + 1, j + 1] = scores[i, j] + max(max(best[i, j], best[i, j + 1]), best[i + 1, j])
    while n and m:
        vertex[n - 1, m - 1] = 1
        diagonal, up, left = best[n - 1, m - 1], best[n - 1, m], best[n, m - 1]
        n, m = (
            (n - 1, m - 1)
            if diagonal >= max(up, left)
            else (n - 1, m)
            if up >= left
            else (n, m - 1)
        )


def make_oracle_pair(
    numba: Any, algorithm: Callable[[Floats, Floats], None]
) -> tuple[Polytope, Polytope]:
    """Wrap one compiled function as a user's oracle, and as the kernel of a polytope."""
    solve = numba.njit(algorithm)

    @numba.cfunc("intc(CPointer(f8), CPointer(f8), CPointer(intp), CPointer(voidptr), voidptr)")
    def solve_instance(scores: Any, vertex: Any, shape: Any, args: Any, user_data: Any) -> int:
        axes = shape[0], shape[1]
        solve(numba.carray(scores, axes), numba.carray(vertex, axes))
        return 0

    @numba.njit(nogil=True)
    def solve_batch(scores: Floats, vertices: Floats) -> None:
        for b in range(len(scores)):
            solve(scores[b], vertices[b])

    class BuiltIn(Polytope):
        ndim = 2
        is_external, validates_vertices, is_compiled = False, True, True

        def maximize(self, problem: Any, scores: Floats) -> tuple[Floats]:
            vertices = np.zeros(scores.shape)
            solve_batch(scores, vertices)
            return (vertices,)

    return fy.Oracle(LowLevelCallable(solve_instance.ctypes), ndim=2), BuiltIn()


def compare_with_built_in(bench: Bench) -> None:
    if not (numba := bench.import_optional("numba")):
        return
    rng, cases = np.random.default_rng(0), []
    for algorithm, shapes in (
        (find_best_alignment, [(256, 12, 12), (2001, 5, 7), (16, 41, 37), (1, 20, 20)]),
        (find_best_class, [(10_000, 1, 10), (256, 1, 1000)]),
    ):
        pair = make_oracle_pair(numba, algorithm)
        for shape in shapes:
            for scale in (3, 1, 0.1):
                name = algorithm.__name__.removeprefix("find_")
                case = f"{name} {'×'.join(map(str, shape))}, scale {scale}"
                cases.append((case, scale * rng.standard_normal(shape), *pair))

    with bench.open_table("A user's compiled oracle, called", target=1 / 1.2) as table:
        for case, theta, user_oracle, built_in in cases[1::3]:
            table.compare(
                case,
                partial(user_oracle, theta),
                {"built in": partial(built_in, theta)},
                make_check(0),
            )
    with bench.open_table("A user's compiled oracle, in frank_wolfe", target=1 / 1.2) as table:
        for case, theta, user_oracle, built_in in cases:
            call, peer = (
                partial(fy.frank_wolfe, theta, oracle) for oracle in (user_oracle, built_in)
            )
            table.compare(case, call, {"built in": peer}, lambda a, b: make_check(1e-9)(a.mu, b.mu))


def run(bench: Bench) -> None:
    compare_with_built_in(bench)
    compare_with_pyepo(bench)
