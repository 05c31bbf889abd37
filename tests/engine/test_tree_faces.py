"""The derivative from a tree face's constraints, against finite differences and face completion."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fysolve as fy
from fysolve.engine import jacobian, tree_faces


def make_scores(name, n):
    rng = np.random.default_rng(0)
    theta = 0.2 * rng.normal(size=(3, n, n))
    if name == "symmetric":
        theta = 2 * (theta + theta.swapaxes(1, 2))
    elif name == "clusters":
        for size, score in ((n // 2, 3), (n // 4, 2)):
            theta += score * (np.arange(n)[:, None] // size == np.arange(n) // size)
        theta -= 5 * np.eye(n)
    elif name == "ties":
        theta = np.zeros_like(theta) - 0.1 * np.eye(n)
    elif name == "forbidden":
        theta[(rng.random(theta.shape) < 0.3) & ~np.eye(n, dtype=bool)] = -np.inf
    return theta


@pytest.mark.parametrize("single_root", [True, False])
@pytest.mark.parametrize("name", ["normal", "symmetric", "clusters", "ties", "forbidden"])
def test_product_matches_face_completion(name, single_root, monkeypatch):
    theta, tree = 0.01 * make_scores(name, 12), fy.Tree([12, 9, 12], single_root=single_root)
    g = np.random.default_rng(1).normal(size=theta.shape)
    expected = fy.frank_wolfe(theta, tree, fy.SquaredL2(0.01), tol=0)
    monkeypatch.setattr(tree_faces, "_MIN_DIMENSION", np.inf)
    expected_product = expected.vjp(g)
    monkeypatch.setattr(tree_faces, "_MIN_DIMENSION", 0)
    monkeypatch.delattr(jacobian, "complete_faces")
    # The loose tolerance gives a wrong initial face.
    actual = fy.frank_wolfe(theta, tree, fy.SquaredL2(0.01), tol=1e-4)
    assert_allclose(actual.vjp(g), expected_product, atol=1e-7)


def test_batch_of_large_and_small_faces_matches_finite_differences():
    theta, g = np.random.default_rng(0).normal(size=(2, 3, 20, 20))
    theta *= np.array([0.01, 3, 0.1])[:, None, None]
    upper, lower = (fy.frank_wolfe(theta + h * g, fy.Tree(), tol=0).mu for h in (1e-7, -1e-7))
    assert_allclose(fy.predict_and_vjp(theta, fy.Tree())[1](g), (upper - lower) / 2e-7, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_tight_sets_span_those_found_by_enumeration(seed):
    n, rng = 7, np.random.default_rng(seed)
    point = fy.Tree(single_root=False)(rng.normal(size=(3, n, n))).mean(axis=0)

    def make_constraints(sets):
        is_entering = sets[:, :, None] & (~sets[:, None] | np.eye(n, dtype=bool))
        return is_entering[:, point > 0].astype(float)

    subsets = [subset for size in range(1, n + 1) for subset in combinations(range(n), size)]
    constraints = make_constraints(np.array([np.isin(range(n), subset) for subset in subsets]))
    expected = constraints[np.isclose(constraints @ point[point > 0], 1)]
    sets, is_feasible = tree_faces._find_tight_sets(point)
    actual = make_constraints(np.concatenate([sets, np.eye(n, dtype=bool)]))
    assert is_feasible
    assert_allclose(actual @ point[point > 0], 1)
    assert np.linalg.matrix_rank(actual) == np.linalg.matrix_rank(expected)
