"""Large instances: a sparse solution in high dimension, and matrix completion.

The simplex row has no peer: compare it with another build through `--baseline`.
"""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

import fysolve as fy
from bench.harness import Bench, Floats

SIZE, RANK, OBSERVED_FRACTION, NOISE = 500, 5, 0.2, 0.1
# The radius over the true nuclear norm, and the gap over the squared error of the zero matrix.
CASES = (0.5, 1e-2), (0.5, 1e-3), (1.0, 1e-2)


class MatrixCompletion:
    """Noisy entries of a low-rank matrix, on a ball of `fraction` times its nuclear norm."""

    def __init__(self, fraction: float) -> None:
        rng = np.random.default_rng(0)
        matrix = rng.normal(size=(SIZE, RANK)) @ rng.normal(size=(RANK, SIZE)) / RANK**0.5
        self.mask = (rng.random(matrix.shape) < OBSERVED_FRACTION).astype(float)
        self.observed = self.mask * (matrix + NOISE * rng.normal(size=matrix.shape))
        self.radius = fraction * float(np.linalg.norm(matrix, "nuc"))

    def compute_error(self, x: Floats) -> float:
        return float(np.sum((self.mask * x - self.observed) ** 2) / 2)

    def compute_gradient(self, x: Floats) -> Floats:
        return self.mask * x - self.observed

    def compute_gap(self, x: Floats) -> float:
        gradient = self.compute_gradient(x)
        return float(np.vdot(gradient, x) + self.radius * np.linalg.norm(gradient, 2))

    def solve(self, use_frank_wolfe: bool, tol: float) -> Floats:
        omega = fy.Regularizer(self.compute_error, self.compute_gradient, lambda _: self.mask)
        arguments = np.zeros((SIZE, SIZE)), fy.NuclearBall(self.radius), omega
        if use_frank_wolfe:
            return fy.frank_wolfe(*arguments, tol=tol).mu
        return fy.predict(*arguments, tol=tol)

    def solve_with_copt(self, copt: ModuleType, tol: float) -> Floats:
        def compute_objective(x: Floats) -> tuple[float, Floats]:
            residual = self.compute_gradient(x.reshape(SIZE, SIZE)).ravel()
            return float(residual @ residual / 2), residual

        oracle = copt.constraint.TraceBall(self.radius, (SIZE, SIZE)).lmo
        with contextlib.redirect_stdout(io.StringIO()):
            result = copt.minimize_frank_wolfe(
                compute_objective, np.zeros(SIZE**2), oracle, jac=True, max_iter=10**5, tol=tol
            )
        return result.x.reshape(SIZE, SIZE)

    def measure_time(self, bench: Bench, solve: Callable[[float], Floats], tol: float) -> float:
        """Time one solve, since some take a minute, and check its gap with a full SVD."""
        start = bench.clock()
        x = solve(tol)
        seconds = bench.clock() - start
        if (gap := self.compute_gap(x)) > 1.001 * tol:
            raise AssertionError(f"the gap must be at most {tol}, got {gap}")
        return seconds


def run(bench: Bench) -> None:
    theta = 1e-3 * np.random.default_rng(0).normal(size=100_000)
    with bench.open_table("frank_wolfe on Simplex") as table:
        call = partial(fy.frank_wolfe, theta, fy.Simplex())
        table.compare("d = 100,000, scale 0.001", call, {}, None)

    copt = bench.import_peer("copt")
    if copt is None:
        return
    rows: dict[str, list[tuple[str, float, str, float]]] = {"predict": [], "frank_wolfe": []}
    for fraction, relative_gap in CASES:
        problem = MatrixCompletion(fraction)
        tol = relative_gap * problem.compute_error(np.zeros((SIZE, SIZE)))
        case = f"radius {fraction:g} × true norm, gap {relative_gap:g}"
        peer_seconds = problem.measure_time(bench, partial(problem.solve_with_copt, copt), tol)
        for name, table_rows in rows.items():
            seconds = problem.measure_time(
                bench, partial(problem.solve, name == "frank_wolfe"), tol
            )
            table_rows.append((case, seconds, "copt", peer_seconds))
    for name, table_rows in rows.items():
        with bench.open_table(f"Matrix completion, {SIZE} × {SIZE}, by {name}", 5) as table:
            for row in table_rows:
                table.record(*row)
