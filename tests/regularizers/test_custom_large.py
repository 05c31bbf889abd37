"""User-defined regularizers on polytopes too large to enumerate."""

import numpy as np
import pytest
from scipy.special import softmax, xlogy

import fysolve as fy

POLYTOPES = {
    "simplex": (fy.Simplex(), (60,)),
    "birkhoff": (fy.Birkhoff(), (7, 7)),
    "budget": (fy.Budget(3, 6), (30,)),
    "tree": (fy.Tree(), (7, 7)),
}


def make_regularizers(rng, shape):
    """Return the value and the gradient function of each regularizer."""
    prior, factor = softmax(3 * rng.normal(size=shape)), rng.normal(size=(5, *shape))

    def project(mu):
        return np.tensordot(factor, mu, mu.ndim)

    return {
        "scaled entropy": (lambda mu: 100 * xlogy(mu, mu).sum(), lambda mu: 100 * np.log(mu) + 100),
        "renyi": (
            lambda mu: -2 * np.log(np.sqrt(mu).sum()),
            lambda mu: -1 / np.sqrt(mu) / np.sqrt(mu).sum(),
        ),
        "hellinger": (
            lambda mu: ((mu**0.5 - prior**0.5) ** 2).sum(),
            lambda mu: 1 - (prior / mu) ** 0.5,
        ),
        "reverse kl": (
            lambda mu: -(prior * np.log(mu + 1e-9)).sum(),
            lambda mu: -prior / (mu + 1e-9),
        ),
        "low rank": (
            lambda mu: (project(mu) ** 2).sum() / 2,
            lambda mu: np.tensordot(project(mu), factor, 1),
        ),
    }


@pytest.mark.parametrize("scale, mask", [(0.1, None), (1, -np.inf), (5, -1e9), (30, None)])
@pytest.mark.parametrize("polytope", POLYTOPES)
@pytest.mark.parametrize("name", ["scaled entropy", "renyi", "hellinger", "reverse kl", "low rank"])
def test_value_attains_tangent_bound(name, polytope, scale, mask):
    rng, (oracle, shape) = np.random.default_rng(0), POLYTOPES[polytope]
    value, grad = make_regularizers(rng, shape)[name]
    theta = scale * rng.normal(size=shape) * (100 if name == "scaled entropy" else 1)
    if mask:
        theta.flat[3::5] = mask
    solution = fy.frank_wolfe(theta, oracle, fy.Regularizer(value, grad))
    assert solution.gap < 1e-9

    def compute_bound(epsilon):
        z = solution.mu + epsilon
        scores = theta - grad(z)
        vertex = oracle(scores)
        return scores[vertex > 0].sum() + np.vdot(grad(z), z) - value(z)

    assert min(compute_bound(10.0**-k) for k in range(6, 40)) - solution.value < 1e-6


def test_scaled_value_is_equivalent_to_gamma():
    theta = 100 * np.random.default_rng(1).normal(size=100)
    omega = fy.Regularizer(lambda mu: 10 * xlogy(mu, mu).sum(), lambda mu: 10 * np.log(mu) + 10)
    np.testing.assert_allclose(fy.predict(theta, fy.Simplex(), omega), softmax(theta / 10), 0, 1e-8)


def test_log_barrier_raises():
    barrier = fy.Regularizer(lambda mu: -np.log(mu).sum(), lambda mu: -1 / mu)
    with np.errstate(divide="ignore"), pytest.raises(fy.RegularizerError, match="at vertices too"):
        fy.predict([1.0, 0.0], fy.Simplex(), barrier)
