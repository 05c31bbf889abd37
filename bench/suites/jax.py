"""The JAX adapter under `jit`, beside Optax and beside the same work through NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fysolve as fy
from bench.harness import Bench, make_check

SHAPES = [(100_000, 10), (8192, 128), (1001, 999), (32, 32_000), (1, 1_000_000)]


def run(bench: Bench) -> None:
    if bench.import_optional("jax"):
        compare_with_optax(bench, bench.import_peer("optax"))
        compare_with_numpy(bench)


def make_step(function: Callable[..., Any], x: Any, g: Any) -> Callable[[], Any]:
    """Return a function that runs a compiled forward and backward pass."""
    import jax

    @jax.jit
    def run_step(x: Any, g: Any) -> Any:
        p, vjp = jax.vjp(function, x)
        return p, vjp(g)[0]

    x, g = jax.device_put((x, g))
    jax.block_until_ready(run_step(x, g))
    return lambda: jax.block_until_ready(run_step(x, g))


def compare_with_numpy(bench: Bench) -> None:
    import fysolve.jax as fyj

    def run_numpy_layer(x: Any, g: Any, *pair: Any) -> Any:
        mu, vjp = fy.predict_and_vjp(x, *pair)
        return mu, vjp(g)

    rng = np.random.default_rng(0)
    pairs = [
        *((fy.Simplex(), fy.Tsallis(a), s) for a in (1.3, 1.5) for s in SHAPES[:4]),
        (fy.Birkhoff(), fy.Shannon(), (64, 20, 20)),
        (fy.Birkhoff(), fy.Shannon(), (1024, 20, 20)),
        (fy.Tree(), fy.Gibbs(), (64, 30, 30)),
        (fy.Tree(), fy.Gibbs(), (512, 30, 30)),
        (fy.Tree(), fy.SquaredL2(), (64, 30, 30)),
        (fy.Permutahedron(), fy.SquaredL2(1e-3), (64, 1000)),
        (fy.Permutahedron(), fy.SquaredL2(1e-3), (512, 1000)),
    ]
    with bench.open_table("jax: layers and losses, against the same through NumPy", 0.9) as table:
        for oracle, omega, shape in pairs:
            x, g = rng.standard_normal((2, *shape), np.float32)
            case = f"{type(oracle).__name__}, {omega}, {'×'.join(map(str, shape))}"
            y = oracle(g)
            predict = partial(fyj.predict, oracle=oracle, omega=omega)
            loss = partial(fyj.fy_loss, y=y, oracle=oracle, omega=omega, reduction="none")
            if isinstance(oracle, fy.Simplex):
                predict, y = partial(fyj.entmax, alpha=omega.alpha), y.argmax(axis=1)
                loss = partial(fyj.entmax_loss, target=y, alpha=omega.alpha, reduction="none")
            peer = partial(run_numpy_layer, x, g, oracle, omega)
            table.compare(
                case, make_step(predict, x, g), {"predict_and_vjp": peer}, make_check(1e-3)
            )
            ours = make_step(loss, x, np.ones(len(x), np.float32))
            peer = partial(fy.fy_loss_and_grad, x, y, oracle, omega)
            table.compare(case, ours, {"fy_loss_and_grad": peer}, make_check(1e-3))


def compare_with_optax(bench: Bench, optax: Any) -> None:
    import jax

    import fysolve.jax as fyj

    def is_nearly_equal(ours: Any, peer: Any) -> bool:
        """Return whether results are equal, except in rows whose support rounding changes."""
        values, gradients = (np.abs(np.subtract(a, b)) for a, b in zip(ours, peer))
        return values.max() < 1e-5 and (gradients > 1e-3).mean() < 1e-3

    rng, peer = np.random.default_rng(0), optax and jax.vmap(optax.projections.projection_simplex)
    with bench.open_table("jax: sparsemax under jit, forward and backward", 10) as table:
        for shape in SHAPES:
            for scale in (3, 0.1):
                x, g = rng.standard_normal((2, *shape), np.float32)
                peers = {"projection_simplex": make_step(peer, scale * x, g)} if peer else {}
                case = f"{shape[0]}×{shape[1]}, scale {scale}"
                table.compare(case, make_step(fyj.sparsemax, scale * x, g), peers, is_nearly_equal)
