"""Derivatives where the optimal face is hard to identify."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fysolve as fy


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_tree_vjp_is_correct_with_bounded_oracle_calls(seed, has_ties):
    rng, tree, calls = np.random.default_rng(seed), fy.Tree(), []
    theta, g = rng.normal(size=(2, 100, 100))
    if has_ties:
        theta[:, 50:56] = theta[:, [50]]  # interchangeable heads
    solution = fy.frank_wolfe(theta, lambda scores: calls.append(1) or tree(scores))
    derivative = solution.vjp(g)
    assert len(calls) < 2 * solution.n_iter
    forward, backward = (fy.frank_wolfe(theta + step * g, tree, tol=0).mu for step in (1e-6, -1e-6))
    assert_allclose(derivative, (forward - backward) / 2e-6, atol=1e-3)


POLYTOPES = {
    "simplex": (fy.Simplex(), 30),
    "cube": (fy.Cube(), 12),
    "budget": (fy.Budget(3, 3), 15),
    "permutahedron": (fy.Permutahedron([1, 0.5, 0.2, 0.1, 0, 0]), 6),
}


@pytest.mark.parametrize("alpha", [4, 6, 10, 50])
@pytest.mark.parametrize("scale", [0.01, 1e-4, 1e-7])
@pytest.mark.parametrize("polytope", POLYTOPES)
def test_flat_tsallis_matches_the_closed_form(polytope, scale, alpha):
    (oracle, size), omega = POLYTOPES[polytope], fy.Tsallis(alpha)
    theta, g = np.random.default_rng(0).normal(size=(2, 4, size))
    mu, vjp = fy.predict_and_vjp(scale * theta, oracle, omega)
    solution, expected = fy.frank_wolfe(scale * theta, oracle, omega), vjp(g)
    assert_allclose(solution.mu, mu, atol=1e-4)
    assert_allclose(solution.vjp(g), expected, atol=1e-3 * (1 + np.abs(expected).max()))


def test_ill_conditioned_vjp_raises():
    solution = fy.frank_wolfe(np.zeros(10), fy.Simplex(), fy.Tsallis(20))
    with pytest.raises(ValueError, match="too flat"):
        solution.vjp(np.arange(10))
