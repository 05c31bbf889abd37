"""Trees, paths and alignments: the best structure, the marginals, and how both scale."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from types import ModuleType

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import spsolve_triangular

import fysolve as fy
from bench.harness import Bench, format_duration, make_check

SCALES = (3, 1, 0.1)

SCALING_SCRIPT = """
import time, numpy as np, fysolve as fy
def read_status(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))
n, rng = {n}, np.random.default_rng(0)
edges = np.add.outer(np.arange(n // 4), [[0, 1], [0, 2], [0, 3], [0, 4]]).reshape(-1, 2)
oracle, scores = fy.{oracle}, rng.normal(size={shape})
open("/proc/self/clear_refs", "w").write("5")
before, times = read_status("VmRSS"), []
while sum(times) < 0.1 or len(times) < 3:
    start = time.process_time()
    fy.predict(scores, oracle, fy.{omega}())
    times.append(time.process_time() - start)
print(min(times), read_status("VmHWM") - before)
"""


def run(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    compare_best_trees(bench, bench.import_peer("ufal.chu_liu_edmonds"), rng)
    with warnings.catch_warnings(action="ignore"):
        compare_tree_marginals(bench, bench.import_peer("torch_struct"), rng)
    compare_paths(bench, rng)
    compare_alignments(bench, bench.import_peer("numba"), rng)
    if bench.has_peers and sys.platform == "linux":
        report_scaling()


def compare_best_trees(bench: Bench, ufal: ModuleType | None, rng: np.random.Generator) -> None:
    def solve_with_peer(matrices: np.ndarray) -> list[list[int]]:
        return [ufal.chu_liu_edmonds(matrix)[0] for matrix in matrices]

    def has_same_score(
        scores: np.ndarray, vertices: np.ndarray, peer_heads: list[list[int]]
    ) -> bool:
        heads = np.array(peer_heads)[:, 1:, None] - 1
        heads = np.where(heads < 0, np.arange(heads.shape[1])[:, None], heads)
        return np.allclose(np.take_along_axis(scores, heads, 2).sum(), np.sum(scores * vertices))

    with bench.open_table("Best tree, batches of 128", 3) as table:
        for n, kind in product((10, 23, 47, 100), ("random", "mutual", "tied", "one root")):
            scores = rng.normal(size=(128, n, n))
            if kind == "mutual":
                scores += scores.swapaxes(1, 2)
            if kind == "tied":
                scores = np.rint(scores) + 0.5
            # The peer has a column for the root, and needs a penalty to select a single root.
            matrices = np.full((128, n + 1, n + 1), np.nan)
            matrices[:, 1:, 1:] = np.where(np.eye(n), np.nan, scores)
            matrices[:, 1:, 0] = scores.diagonal(0, 1, 2) - 1e3 * (kind == "one root")
            table.compare(
                f"{n} words, {kind}",
                partial(fy.Tree(single_root=kind == "one root"), scores),
                {"ufal.chu_liu_edmonds": partial(solve_with_peer, matrices)} if ufal else {},
                partial(has_same_score, scores),
            )


def compare_tree_marginals(
    bench: Bench, torch_struct: ModuleType | None, rng: np.random.Generator
) -> None:
    def solve_with_peer(projective: bool, head_first: np.ndarray) -> np.ndarray:
        import torch

        scores = torch.from_numpy(head_first)
        if projective:
            # It writes to its input, which therefore cannot be a leaf.
            trees = torch_struct.DependencyCRF(scores.requires_grad_().clone(), multiroot=False)
        else:
            trees = torch_struct.NonProjectiveDependencyCRF(scores, multiroot=False)
        return trees.marginals.detach().numpy().swapaxes(1, 2)

    for projective in (False, True):
        kind, batch_size = ("projective", 8) if projective else ("non-projective", 64)
        oracle = fy.Tree(projective=projective)
        # Both get the same dtype, and fysolve works in float64 on either. The peer's matrix-tree
        # adds 1e-5 to every weight, and fails on large scores.
        sizes = (10, 23, 33, 47, 100)
        cases = [*product(sizes, SCALES, [np.float64]), *product(sizes, [1], [np.float32])]
        cases += [(47, scale, np.float64) for scale in (30, 100) if projective]
        with bench.open_table(f"Marginals of {kind} trees, batches of {batch_size}", 5) as table:
            for n, scale, dtype in cases:
                scores = (scale * rng.normal(size=(batch_size, n, n))).astype(dtype)
                peer = partial(solve_with_peer, projective, scores.swapaxes(1, 2).copy())
                table.compare(
                    f"{n} words, scale {scale}, {dtype.__name__}",
                    partial(fy.predict, scores, oracle, fy.Gibbs()),
                    {"torch-struct": peer} if torch_struct else {},
                    make_check(1e-4 if projective else 5e-3),
                )


def compare_paths(bench: Bench, rng: np.random.Generator) -> None:
    def compute_distances(graphs: list[sparse.csr_array]) -> list[float]:
        return [dijkstra(graph, indices=0, return_predecessors=True)[0][-1] for graph in graphs]

    def has_same_cost(costs: np.ndarray, vertices: np.ndarray, totals: list[float]) -> bool:
        return np.allclose(np.sum(costs * vertices, axis=1), totals)

    def compute_marginals(graphs: list[sparse.csr_array]) -> list[np.ndarray]:
        """Sum over paths with the two triangular systems in I − W."""
        marginals = []
        for graph in graphs:
            first, last = np.zeros((2, graph.shape[0]))
            first[0] = last[-1] = 1
            matrix = graph.copy()
            matrix.data = -np.exp(-graph.data)
            forward = spsolve_triangular(matrix.T, first, lower=True, unit_diagonal=True)
            backward = spsolve_triangular(matrix, last, lower=False, unit_diagonal=True)
            tails = np.repeat(np.arange(len(first)), np.diff(graph.indptr))
            marginals.append(-matrix.data * forward[tails] * backward[graph.indices] / backward[0])
        return marginals

    cases = []
    for (node_count, bandwidth), batch_size in product(((30, 3), (301, 5), (200, 200)), (1, 32)):
        edges = np.argwhere(np.triu(np.tri(node_count, k=bandwidth), 1))
        costs = 0.1 + rng.random((batch_size, len(edges)))
        graphs = [
            sparse.csr_array((row, edges.T.astype(np.int32)), (node_count,) * 2) for row in costs
        ]
        case = f"{batch_size} × {len(edges)} edges, {node_count} nodes"
        cases.append((case, fy.Path(edges, 0, node_count - 1), costs, graphs))
    with bench.open_table("Best path") as table:
        for case, oracle, costs, graphs in cases:
            peers = {"scipy dijkstra": partial(compute_distances, graphs)}
            table.compare(case, partial(oracle, -costs), peers, partial(has_same_cost, costs))
    with bench.open_table("Marginals of paths") as table:
        for case, oracle, costs, graphs in cases:
            peers = {"scipy spsolve_triangular": partial(compute_marginals, graphs)}
            table.compare(
                case, partial(fy.predict, -costs, oracle, fy.Gibbs()), peers, make_check(1e-9)
            )


def compute_dtw(scores: np.ndarray) -> np.ndarray:
    """Textbook dynamic time warping, for Numba to compile."""
    size, n, m = scores.shape
    cells, best = np.zeros(scores.shape), np.full((n + 1, m + 1), -np.inf)
    best[0, 0] = 0
    for b in range(size):
        for i in range(n):
            for j in range(m):
                best[i + 1, j + 1] = scores[b, i, j] + max(
                    best[i, j], best[i, j + 1], best[i + 1, j]
                )
        i, j = n, m
        while i:
            cells[b, i - 1, j - 1] = 1
            diagonal, up, left = best[i - 1, j - 1], best[i - 1, j], best[i, j - 1]
            i, j = i - (max(diagonal, up) >= left), j - (max(diagonal, left) >= up)
    return cells


def compute_soft_dtw(scores: np.ndarray) -> np.ndarray:
    """Textbook soft dynamic time warping and its gradient, for Numba to compile."""
    size, n, m = scores.shape
    cells, value = np.zeros((size, n + 1, m + 1)), np.full((n + 1, m + 1), -np.inf)
    probabilities = np.empty((n, m, 3))
    value[0, 0] = 0
    for b in range(size):
        for i in range(n):
            for j in range(m):
                diagonal, up, left = value[i, j], value[i, j + 1], value[i + 1, j]
                maximum = max(diagonal, up, left)
                diagonal = np.exp(diagonal - maximum)
                up, left = np.exp(up - maximum), np.exp(left - maximum)
                total = diagonal + up + left
                probabilities[i, j] = diagonal / total, up / total, left / total
                value[i + 1, j + 1] = scores[b, i, j] + maximum + np.log(total)
        cells[b, n, m] = 1
        for i in range(n - 1, -1, -1):
            for j in range(m - 1, -1, -1):
                marginal = cells[b, i + 1, j + 1]
                cells[b, i, j] += marginal * probabilities[i, j, 0]
                cells[b, i, j + 1] += marginal * probabilities[i, j, 1]
                cells[b, i + 1, j] += marginal * probabilities[i, j, 2]
    return cells[:, 1:, 1:]


def compare_alignments(bench: Bench, numba: ModuleType | None, rng: np.random.Generator) -> None:
    workloads: list[tuple[str, Callable[..., np.ndarray], Callable[..., np.ndarray]]] = [
        ("Best alignment", fy.Alignment(), compute_dtw),
        (
            "Marginals of alignments",
            partial(fy.predict, oracle=fy.Alignment(), omega=fy.Gibbs()),
            compute_soft_dtw,
        ),
    ]
    for title, solve, loops in workloads:
        peer = numba and numba.njit(loops)
        with bench.open_table(title) as table:
            for shape, scale in product(((256, 13, 17), (32, 64, 50), (1, 500, 701)), (3, 0.1)):
                scores = -scale * rng.random(shape)
                case = f"{' × '.join(map(str, shape))}, scale {scale}"
                peers = {"loops in Numba": partial(peer, scores)} if peer else {}
                table.compare(case, partial(solve, scores), peers, make_check(1e-9))


def report_scaling() -> None:
    print("\nOne instance at a typical size and at ten times that: time, and extra memory")
    for oracle, shape, base_size in (
        ("Tree()", "(n, n)", 100),
        ("Tree(projective=True)", "(n, n)", 100),
        ("Alignment()", "(n, n)", 200),
        ("Path(edges, 0, n // 4)", "n", 100_000),
    ):
        for omega in ("Zero", "Gibbs"):
            figures = []
            for n in (base_size, 10 * base_size):
                script = SCALING_SCRIPT.format(n=n, oracle=oracle, shape=shape, omega=omega)
                seconds, kilobytes = subprocess.check_output([sys.executable, "-c", script]).split()
                figures.append(
                    f"n = {n}: {format_duration(float(seconds))}, {int(kilobytes) / 977:.1f} MB"
                )
            print(f"  {oracle + ', ' + omega:<32} {figures[0]:<32} {figures[1]}", flush=True)
