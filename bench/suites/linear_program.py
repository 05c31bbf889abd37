"""`LinearProgram`, against the same program as a Python oracle on `scipy.optimize.milp`."""

from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import milp
from scipy.sparse import eye_array, kron, vstack

import fysolve as fy
from bench.harness import Bench, Floats, make_check


def solve_with_scipy(scores: Floats, **program: Any) -> Floats:
    return milp(-scores, options={"mip_rel_gap": 0}, **program).x


def compare_program(bench: Bench, title: str, theta: Floats, **program: Any) -> None:
    """Time one oracle call for each row of `theta`, and `frank_wolfe` on the first row."""
    oracle = fy.LinearProgram(**program)
    peer = fy.Oracle(partial(solve_with_scipy, **program), ndim=1)
    with bench.open_table(f"LinearProgram, {title}") as table:
        # Consecutive calls differ, so that a cache of the last result cannot serve them.
        call, peers = lambda: [*map(oracle, theta)], {"scipy milp": partial(peer, theta)}
        table.compare(f"{len(theta)} vertices", call, peers, make_check(1e-6))
        for scale in (10, 3):
            table.compare(
                f"frank_wolfe, scale {scale}",
                partial(fy.frank_wolfe, scale * theta[0], oracle),
                {"scipy milp": partial(fy.frank_wolfe, scale * theta[0], peer)},
                lambda actual, expected: make_check(1e-3)(actual.mu, expected.mu),
            )


def run(bench: Bench) -> None:
    rng, n = np.random.default_rng(0), 20
    sums = vstack([kron(eye_array(n), np.ones((1, n))), kron(np.ones((1, n)), eye_array(n))])
    theta = rng.normal(size=(8, n * n))
    compare_program(bench, "20×20 assignment", theta, constraints=(sums.tocsr(), 1, 1))

    weights = rng.integers(1, 50, (2, 32))
    compare_program(
        bench,
        "knapsack of 32 items with two constraints",
        rng.random((8, 32)),
        constraints=(weights, -np.inf, weights.sum(axis=1) // 4),
        bounds=(0, 1),
        integrality=1,
    )
