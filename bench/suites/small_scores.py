"""SparseMAP at small scores, as at the start of training, where the optimal faces are largest.

These cases have no peer. Use `--baseline` to compare with another build. That omits the cases on
which Frank-Wolfe alone takes minutes or more.
"""

from functools import partial

import numpy as np

import fysolve as fy
from bench.harness import Bench


def run(bench: Bench) -> None:
    has_slow_cases = bench.has_peers
    with bench.open_table("Small scores: loss and gradient on a chain") as table:
        for n, m, scale in [(512, 9, 0.3), (100, 50, 0.01)] + has_slow_cases * [(2048, 9, 0.3)]:
            rng = np.random.default_rng(0)
            theta = scale * rng.normal(size=(n, m)), scale * rng.normal(size=(m, m))
            call = partial(fy.fy_loss_and_grad, theta, rng.integers(m, size=n), fy.Chain())
            table.compare(f"{n}×{m}, scale {scale}", call, {}, None)

    with bench.open_table("Small scores: vjp") as table:
        if has_slow_cases:
            theta = np.zeros((100, 50)), np.zeros((50, 50))
            g = tuple(rng.normal(size=part.shape) for part in theta)
            vjp = fy.predict_and_vjp(theta, fy.Chain())[1]
            table.compare("100×50 chain, scale 0", partial(vjp, g), {}, None)

        rng = np.random.default_rng(0)
        scores, cotangent = 0.01 * rng.normal(size=(30, 30)), rng.normal(size=(30, 30))
        for name, vjp in (
            ("predict_and_vjp", fy.predict_and_vjp(scores, fy.Tree())[1]),
            ("frank_wolfe", fy.frank_wolfe(scores, fy.Tree()).vjp),
        ):
            table.compare(f"30-word tree, scale 0.01, {name}", partial(vjp, cotangent), {}, None)

    with bench.open_table("Small scores: predict on an alignment") as table:
        for n, scale in [(30, 10), (100, 10), (500, 30), (500, 1)] + has_slow_cases * [(500, 0)]:
            scores = scale * np.random.default_rng(0).normal(size=(n, n))
            call = partial(fy.predict, scores, fy.Alignment())
            table.compare(f"{n}×{n}, scale {scale}", call, {}, None)
