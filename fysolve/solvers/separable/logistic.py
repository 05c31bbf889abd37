"""The sigmoid and the logistic loss on the unit cube, for `BinaryEntropy` and `Gibbs`."""

from functools import partial

import numpy as np

from fysolve._kernels.separable import logistic as kernel
from fysolve.arrays import Floats
from fysolve.regularizers.binary_entropy import BinaryEntropy
from fysolve.solvers.separable import box
from fysolve.threads import run_parallel


def promote_scores(scores: Floats, gamma: float) -> Floats:
    """Convert `scores` to float64 if `gamma` could cause overflow or underflow in float32."""
    return scores if 1e-15 < gamma < 1e15 else scores.astype(np.float64, copy=False)


def compute_sigmoid(scores: Floats, gamma: float) -> Floats:
    mu = np.empty_like(scores)
    run_parallel(
        partial(kernel.compute_sigmoid, scores, gamma, mu), len(scores), scores.shape[1] / 2
    )
    return mu


def compute_vjp(scores: Floats, gamma: float, g: Floats) -> Floats:
    g, product = np.ascontiguousarray(g, scores.dtype), np.empty_like(scores)
    run_parallel(partial(kernel.vjp, scores, gamma, g, product), len(scores), scores.shape[1] / 2)
    return product


def compute_loss_and_gradient(scores: Floats, gamma: float, y: Floats) -> tuple[Floats, Floats]:
    y, gradient = np.ascontiguousarray(y, scores.dtype), np.empty_like(scores)
    sums = np.zeros((2, len(scores)))
    task = partial(kernel.compute_cross_entropy, scores, gamma, y, gradient, sums)
    run_parallel(task, len(y), y.shape[1])
    entropy = gamma * sums[1]
    losses = sums[0] - entropy
    # If μ is close to a fractional target, the subtraction cancels: recompute term by term.
    is_inaccurate = losses < entropy * (0.03 if scores.itemsize == 4 else 1e-4)
    if is_inaccurate.any():
        scores, y = scores[is_inaccurate].astype(np.float64), y[is_inaccurate]
        mu = compute_sigmoid(scores, gamma)
        losses[is_inaccurate] = box.compute_losses(
            BinaryEntropy(gamma), scores, mu, y, box.UNIT_BOUNDS
        )
    return losses, gradient
