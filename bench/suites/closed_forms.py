"""`frank_wolfe` against each closed form and specialized solver that solves the same problem.

`fysolve.testing.compare` does the same for an oracle of your own.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import fysolve as fy
from bench.harness import Bench, Floats

ENTROPIES = (fy.SquaredL2(), fy.Tsallis(1.5), fy.Shannon())


def generate_cases() -> Iterator[tuple[Floats, float, Any, Any]]:
    """Yield the unscaled scores, their scale, the oracle and the regularizer."""
    rng = np.random.default_rng(0)
    for d, scale in product((10, 101, 1000, 10_007, 100_000), (3, 1, 0.1)):
        for omega in ENTROPIES[: 3 if d <= 1000 else 2] + (fy.Norm(3),):
            yield rng.normal(size=d), scale, fy.Simplex(), omega
    for d in (10_007, 100_000):
        yield rng.normal(size=d), 0.001, fy.Simplex(), fy.SquaredL2()
    for oracle, shape in [
        (fy.Birkhoff(), (17, 17)),
        (fy.Cube(), (60,)),
        (fy.Budget(3, 9), (60,)),
        (fy.Permutahedron(), (30,)),
        (fy.OrderSimplex(), (60,)),
    ]:
        for omega in ENTROPIES + (fy.BinaryEntropy(),) * (oracle != fy.Permutahedron()):
            yield rng.normal(size=shape), 1, oracle, omega


def run(bench: Bench) -> None:
    with bench.open_table("frank_wolfe against the closed forms") as table:
        for scores, scale, oracle, omega in generate_cases():
            case = f"{oracle!r} {'×'.join(map(str, scores.shape))}, {omega!r}, scale {scale}"
            solve, predict = (
                partial(function, scale * scores, oracle, omega)
                for function in (fy.frank_wolfe, fy.predict)
            )
            if bench.has_peers:
                solution = solve()
                error = np.abs(solution.mu - predict()).max()
                if not error < 1e-4:
                    raise AssertionError(f"{case}: expected an error below 1e-4, got {error}")
                note = (
                    f"{solution.weights.size} vertices, {solution.n_iter} calls, error {error:.0e}"
                )
                table.compare(case, solve, {"predict": predict}, None, note)
            else:
                table.compare(case, solve, {}, None)
                table.compare(f"{case}, predict", predict, {}, None)
