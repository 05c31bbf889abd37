"""Large-magnitude scores in the solution's support, against scores summed in exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fysolve as fy
from tests.polytope_cases import POLYTOPES

FLOAT32_MIN, FLOAT64_MIN = float(np.finfo(np.float32).min), np.finfo(float).min


def draw_mask(rng, x, fraction):
    return 1.0 * (rng.random(x.shape) < fraction)


def apply_mask(rng, x, fraction, mask):
    return np.where(draw_mask(rng, x, fraction), mask, x)


SCORE_GENERATORS = {
    "offset": lambda rng, x: x + rng.choice([1e9, -1e9, 1e12, -1e14, 1e18]),
    "mask": lambda rng, x: apply_mask(
        rng, x, 0.6, rng.choice([-1e9, -1e15, FLOAT32_MIN, FLOAT64_MIN])
    ),
    "two masks added": lambda rng, x: x - 1e13 * (draw_mask(rng, x, 0.5) + draw_mask(rng, x, 0.5)),
    "two magnitudes": lambda rng, x: apply_mask(
        rng, x - 1e9 * draw_mask(rng, x, 0.5), 0.4, FLOAT32_MIN
    ),
    "bonus": lambda rng, x: x + rng.choice([1e9, 1e13, 1e30]) * draw_mask(rng, x, 0.3),
    "unrelated": lambda rng, x: apply_mask(rng, x, 0.3, 1e20 * rng.normal(size=x.shape)),
}


def compute_exact_deficits(case, flat):
    """Return each vertex's score minus the maximum."""
    sums = [sum(Fraction(a) * Fraction(b) for a, b in zip(flat, v)) for v in case.flat]
    return np.array([float(max(total - max(sums), -(10**300))) for total in sums])


def solve_on_deficits(case, deficits, omega):
    """Solve the same problem, with one small linear score for each vertex near the optimum."""
    is_competitive = deficits > -1e4
    vertices, indicators = (
        case.first.reshape(len(deficits), -1)[is_competitive],
        np.eye(is_competitive.sum()),
    )

    def maximize(scores):
        best = (vertices @ scores[0] + scores[1]).argmax()
        return vertices[best], indicators[best]

    return fy.frank_wolfe((0 * vertices[0], deficits[is_competitive]), maximize, omega, tol=1e-12)


@pytest.mark.parametrize("kind", SCORE_GENERATORS)
@pytest.mark.parametrize("polytope", POLYTOPES)
def test_small_scores_are_preserved_beside_large_scores(polytope, kind):
    for seed in range(6):
        rng = np.random.default_rng([seed, len(kind)])
        case = POLYTOPES[polytope](rng)
        flat = SCORE_GENERATORS[kind](rng, rng.normal(size=case.flat.shape[1]))
        theta, deficits = case.unflatten(flat), compute_exact_deficits(case, flat)
        target = rng.choice(np.argsort(-deficits)[:4])
        smooth = fy.Shannon() if seed % 2 and case.first.min() >= 0 else fy.SquaredL2()
        for omega in (smooth, fy.Zero()):
            expected = solve_on_deficits(case, deficits, omega)
            solution = fy.frank_wolfe(theta, case.oracle, omega)
            for mu in (solution.mu, fy.predict(theta, case.oracle, omega)):
                if omega is smooth:
                    assert_allclose(case.unpack(mu)[0].ravel(), expected.mu[0], atol=5e-5)
                else:
                    assert (
                        deficits[np.abs(case.flat - case.flatten(mu)).sum(axis=1).argmin()] > -1e-9
                    )
            loss = fy.fy_loss(theta, case.unflatten(case.flat[target]), case.oracle, omega)
            expected_loss = expected.value + omega(case.first[target]) - deficits[target]
            assert_allclose(min(loss, 1e300), expected_loss, rtol=1e-9, atol=1e-6)


LARGE_INSTANCES = {
    "alignment": (fy.Alignment(), [(30, 21)]),
    "birkhoff": (fy.Birkhoff(), [(9, 14)]),
    "birkhoff-partial": (fy.Birkhoff(partial=True), [(12, 11)]),
    "chain": (fy.Chain(), [(40, 4), (4, 4)]),
    "knapsack": (fy.Knapsack(np.arange(40) % 7 + 1, 50), [(40,)]),
    "tree": (fy.Tree(), [(12, 12)]),
    "tree-projective": (fy.Tree(projective=True), [(12, 12)]),
}


@pytest.mark.parametrize("large_score", [-1e9, FLOAT32_MIN, FLOAT64_MIN, 1e30])
@pytest.mark.parametrize("name", LARGE_INSTANCES)
def test_extreme_scores_match_moderate_scores(name, large_score):
    oracle, shapes = LARGE_INSTANCES[name]
    rng = np.random.default_rng(0)
    base_scores = [
        rng.normal(size=(8, *shapes[0])),
        *[rng.normal(size=shape) for shape in shapes[1:]],
    ]
    masks = [draw_mask(rng, part, 0.8 if large_score < 0 else 0.05) for part in base_scores]
    masks[0][3] = 0

    def make_scores(size):
        parts = tuple(
            np.where(is_masked, size, part) for is_masked, part in zip(masks, base_scores)
        )
        return parts if len(parts) > 1 else parts[0]

    def get_first(point):
        return point[0] if len(shapes) > 1 else point

    theta, moderate = make_scores(large_score), make_scores(np.sign(large_score) * 900)
    solution, expected = fy.frank_wolfe(theta, oracle), fy.frank_wolfe(moderate, oracle)
    assert_allclose(get_first(solution.mu), get_first(expected.mu), atol=1e-7)
    assert solution.gap.max() < 1e-7
    assert_allclose(fy.fy_loss(moderate, oracle(theta), oracle, fy.Zero()), 0, atol=1e-9)
    g = rng.normal(size=base_scores[0].shape)
    g = (g, None) if len(shapes) > 1 else g
    assert_allclose(get_first(solution.vjp(g)), get_first(expected.vjp(g)), atol=1e-7)


def test_integer_score_ties_are_exact_under_small_gamma():
    theta = np.random.default_rng(0).integers(1, 4, (20, 6, 7))
    solution = fy.frank_wolfe(theta, fy.Alignment(), fy.SquaredL2(1e-18))
    assert_allclose(solution.mu, fy.predict(theta, fy.Alignment(), fy.SquaredL2(0.01)), atol=1e-9)


def test_original_scores_are_used_if_rescaling_changes_solution():
    omega_with_large_gradient = fy.Regularizer(
        lambda x: 1e10 * x @ x / 2, lambda x: 1e10 * x, lambda x: 1e10 + 0 * x
    )
    solution = fy.frank_wolfe(
        [[4e9, 0], [0.0, 0]], fy.Budget(0, 1), omega_with_large_gradient, tol=1e-3
    )
    assert_allclose(solution.mu, [[0.4, 0], [0, 0]], atol=1e-6)


def test_rescaling_preserves_negative_signs():
    def find_shortest_path(scores):
        assert (scores < 0).all()
        return np.eye(3)[scores.argmax()]

    solution = fy.frank_wolfe(-1e15 - np.array([0, 0.5, 8]), find_shortest_path)
    assert_allclose(solution.mu, [0.75, 0.25, 0], rtol=1e-14)


def test_rounding_of_large_scores_does_not_stop_newton_steps():
    """Fractional vertices keep the rescaled scores near 1e9, which round the gap at 2e-6."""
    theta = np.array([-999999998.98, -0.13, -0.5, FLOAT32_MIN, -1000000000.15])
    solution = fy.frank_wolfe(theta, fy.Permutahedron([0.5, 1, 1, 1.5, 0.5]), fy.Shannon())
    # The two moderate scores share the two largest weights, by a softmax.
    shared = 2.5 * np.exp(theta[1:3]) / np.exp(theta[1:3]).sum()
    assert_allclose(solution.mu, [1, *shared, 0.5, 0.5], atol=1e-6)
