"""The Euclidean projection of rows onto the unit ball of a p-norm, and its Jacobian."""

import math

import numpy as np

from fysolve.arrays import EPS, Floats
from fysolve.maps import entmax_vjp, sparsemax
from fysolve.oracles.norm_ball import compute_p_norms

_MAX_NEWTON_STEPS = 200


def project(x: Floats, p: float) -> Floats:
    """Return the projection of each row."""
    if p == math.inf:
        return x.clip(-1, 1)
    norms = compute_p_norms(x, p)
    if p == 2:
        return x / np.maximum(norms, 1)[:, None]
    result, is_outside = x.copy(), norms > 1
    if (outside := x[is_outside]).size:
        if p == 1:
            magnitudes = sparsemax(np.abs(outside))
        else:
            magnitudes = np.exp(_solve_multipliers(np.abs(outside), norms[is_outside], p)[0])
            magnitudes /= compute_p_norms(magnitudes, p)[:, None]
        result[is_outside] = np.sign(outside) * magnitudes + 0.0
    return result


def multiply_jacobian(x: Floats, g: Floats, p: float) -> Floats:
    """Return the Jacobian of `project` at each row of `x`, times that row of `g`."""
    if p == math.inf:
        return np.where(np.abs(x) < 1, g, 0)
    norms = compute_p_norms(x, p)
    result, is_outside = g.copy(), norms > 1
    x, g, norms = x[is_outside], g[is_outside], norms[is_outside]
    if not x.size:
        return result
    signs = np.sign(x)
    if p == 1:
        result[is_outside] = signs * entmax_vjp(sparsemax(np.abs(x)), signs * g, 2.0)
        return result
    # With D the inverse Hessian of the Lagrangian and n the normal, J = D − D n nᵀ D / (nᵀ D n).
    if p == 2:
        diagonal, normal = 1 / norms[:, None], x / norms[:, None]
    else:
        log_mu, log_multiplier = _solve_multipliers(np.abs(x), norms, p)
        diagonal = np.exp(-np.logaddexp(0, log_multiplier + math.log(p - 1) + (p - 2) * log_mu))
        normal = signs * np.exp((p - 1) * (log_mu - log_mu.max(axis=1, keepdims=True)))
    weighted = diagonal * normal
    component = np.vecdot(weighted, g) / np.vecdot(weighted, normal)
    result[is_outside] = diagonal * g - weighted * component[:, None]
    return result


def _solve_multipliers(a: Floats, norms: Floats, p: float) -> tuple[Floats, Floats]:
    """Return log μ and log λ, where μ + λ μ^(p−1) = `a` and ‖μ‖ₚ = 1. `norms` holds ‖a‖ₚ > 1.

    Newton's method on log λ is safeguarded by bisection. The bracket follows from λ = ‖a − μ‖_q.
    """
    is_zero = a == 0
    log_a = np.log(np.where(is_zero, 1, a))
    low = np.log((norms[:, None] - 1) / (2 * a.shape[1]))
    log_multiplier = high = np.log(compute_p_norms(a, p / (p - 1)))[:, None]
    for _ in range(_MAX_NEWTON_STEPS):
        log_mu, sensitivity = _solve_coordinates(log_a, log_multiplier, p)
        log_mu[is_zero] = -np.inf
        largest = log_mu.max(axis=1, keepdims=True)
        powers = np.exp(p * (log_mu - largest))
        total = powers.sum(axis=1, keepdims=True)
        log_norm = largest + np.log(total) / p
        low = np.where(log_norm > 0, log_multiplier, low)
        high = np.where(log_norm > 0, high, log_multiplier)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            step = log_norm * total / np.vecdot(powers, sensitivity)[:, None]
        resolution = 4 * EPS * (1 + np.abs(log_multiplier))
        is_running = (np.abs(log_norm) > EPS) & (np.minimum(np.abs(step), high - low) > resolution)
        if not is_running.any():
            break
        trial = log_multiplier + step
        trial = np.where((low < trial) & (trial < high), trial, (low + high) / 2)
        log_multiplier = np.where(is_running, trial, log_multiplier)
    return log_mu, log_multiplier


def _solve_coordinates(log_a: Floats, log_multiplier: Floats, p: float) -> tuple[Floats, Floats]:
    """Return log μ for μ + λ μ^(p−1) = a, and its negated derivative in log λ.

    The equation's logarithm is convex in log μ, so Newton's method decreases monotonically.
    """
    log_mu, offset = np.minimum(log_a, (log_a - log_multiplier) / (p - 1)), log_multiplier - log_a
    for _ in range(_MAX_NEWTON_STEPS):
        linear, power = np.exp(log_mu - log_a), np.exp(offset + (p - 1) * log_mu)
        total, derivative = linear + power, linear + (p - 1) * power
        residual = np.log(total)
        log_mu -= residual * total / derivative
        if residual.max() < 1e-9 / max(p, 1 / (p - 1)) + 1e-12:  # the convergence is quadratic
            break
    return log_mu, power / derivative
