"""The engine: against a generic Frank-Wolfe, its derivatives, two threads, and its memory."""

import contextlib
import io
import subprocess
import sys
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

import fysolve as fy
from bench.harness import Bench

MEMORY_SCRIPT = """
import numpy as np, fysolve as fy
rng = np.random.default_rng(0)
theta = {scale} * rng.normal(size=(10_000, 25, 17)), {scale} * rng.normal(size=(17, 17))
solution = fy.frank_wolfe(theta, fy.Chain(), callback={callback})
assert solution.converged.all() and solution[0].weights.size
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def solve_with_copt(copt: ModuleType, theta: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
    """copt's pairwise Frank-Wolfe for Tsallis(1.5), with a vectorized away step."""
    n, rows, flat = len(theta), np.arange(len(theta)), theta.ravel()

    def compute_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        root = np.sqrt(np.maximum(x, 0))
        return np.sum(x * root - x) / 0.75 - flat @ x, 2 * root - 4 / 3 - flat

    def find_direction(u: np.ndarray, x: np.ndarray, active: dict) -> tuple[Any, ...]:
        scores = u.reshape(n, n)
        best = linear_sum_assignment(scores, maximize=True)[1]
        keys = [key for key, weight in active.items() if weight > 0]
        stack = np.frombuffer(b"".join(keys), best.dtype).reshape(-1, n)
        worst = scores[rows, stack].sum(axis=1).argmin()
        gaps.append(scores[rows, best].sum() - u @ x)
        direction = np.zeros((n, n))
        direction[rows, best] += 1
        direction[rows, stack[worst]] -= 1
        return direction.ravel(), best.tobytes(), keys[worst], active[keys[worst]]

    gaps: list[float] = []
    first = linear_sum_assignment(theta, maximize=True)[1]
    with contextlib.redirect_stdout(io.StringIO()):
        result = copt.minimize_frank_wolfe(
            compute_objective,
            np.eye(n)[first].ravel(),
            find_direction,
            x0_rep=first.tobytes(),
            variant="pairwise",
            jac=True,
            max_iter=30_000,
            tol=0,
            callback=lambda _: bool(gaps[-1] > tol),
        )
    return result.x.reshape(n, n), gaps[-1]


def compare_with_copt(bench: Bench, rng: np.random.Generator) -> None:
    copt = bench.import_peer("copt")
    title = "Tsallis(1.5) on a 20×20 Birkhoff through the oracle, to 1e-6"
    with bench.open_table(title, 100) as table:
        for scale in (3, 1, 0.1):
            case, theta = f"scale {scale}", scale * rng.normal(size=(20, 20))
            solve = partial(fy.frank_wolfe, theta, fy.Birkhoff(), fy.Tsallis(1.5), tol=1e-6)
            if copt:
                start = bench.clock()
                mu, gap = solve_with_copt(copt, theta, 1e-6)
                seconds = bench.clock() - start
                assert np.abs(solve().mu - mu).max() < 2 * np.sqrt(2 * max(gap, 1e-6))
                table.record(case, *bench.measure_times(solve), "copt", seconds, f"gap {gap:.1g}")
            else:
                table.compare(case, solve, {}, None)


def compare_derivatives(bench: Bench, rng: np.random.Generator) -> None:
    cases = [
        ("Chain", fy.Chain(), [(25, 17), (17, 17)]),
        ("Birkhoff", fy.Birkhoff(), [(15, 15)]),
        ("Simplex", fy.Simplex(), [(200,)]),
    ]
    omegas = (fy.SquaredL2(), fy.Tsallis(1.5))
    with bench.open_table("Solution.vjp against the solve", 1) as table:
        for (name, oracle, shapes), omega, batch_size, scale in product(
            cases, omegas, (1, 48), (3, 0.3)
        ):
            parts = [scale * rng.normal(size=(batch_size, *shapes[0]))]
            parts += [scale * rng.normal(size=shape) for shape in shapes[1:]]
            solve = partial(fy.frank_wolfe, tuple(parts) if parts[1:] else parts[0], oracle, omega)
            solution = solve()
            case = f"{batch_size} × {name}, {type(omega).__name__}, scale {scale}"
            table.compare(case, partial(solution.vjp, solution.mu), {"the solve": solve}, None)
            if not bench.has_peers:
                table.compare(f"{case}, the solve", solve, {}, None)


def compare_thread_counts(bench: Bench, rng: np.random.Generator) -> None:
    def solve_on_threads(thread_count: int, *arguments: Any) -> Any:
        fy.set_num_threads(thread_count)
        solution = fy.frank_wolfe(*arguments)
        fy.set_num_threads(1)
        return solution.mu[0] if isinstance(solution.mu, tuple) else solution.mu

    chains = rng.normal(size=(2000, 25, 17)), rng.normal(size=(17, 17))
    cases = {
        "2,000 chains of 25×17": (chains, fy.Chain()),
        "1,000 assignments of 21×21": (rng.normal(size=(1000, 21, 21)), fy.Birkhoff()),
        "200 trees of 30, Tsallis(1.5)": (
            rng.normal(size=(200, 30, 30)),
            fy.Tree(),
            fy.Tsallis(1.5),
        ),
    }
    with bench.open_table("frank_wolfe on two threads", 1.7) as table:
        for case, arguments in cases.items():
            peers = {"one thread": partial(solve_on_threads, 1, *arguments)}
            table.compare(case, partial(solve_on_threads, 2, *arguments), peers, np.array_equal)


def report_memory() -> None:
    print("\nPeak memory of a process that solves 10,000 chains of 25×17 (target: under 1 GB)")
    for scale, callback in [(3, None), (1, None), (0.1, None), (1, "lambda *_: None")]:
        script = MEMORY_SCRIPT.format(scale=scale, callback=callback)
        peak = int(subprocess.check_output([sys.executable, "-c", script])) * 1024 / 1e6
        print(f"  scale {scale}{', with a callback' * bool(callback)}: {peak:.0f} MB")


def run(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    compare_with_copt(bench, rng)
    compare_derivatives(bench, rng)
    compare_thread_counts(bench, rng)
    if bench.has_peers:
        report_memory()
