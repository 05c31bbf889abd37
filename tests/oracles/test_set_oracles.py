"""Cube, Budget, Knapsack, Permutahedron and OrderSimplex against enumeration and SciPy."""

import itertools
import pickle

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp
from scipy.stats import rankdata

import fysolve as fy

INF = np.inf
D = 6
SETS = np.array(list(itertools.product([0.0, 1.0], repeat=D)))
SIZES = SETS.sum(axis=1)
WEIGHTS = np.array([3, 0, 5, 2, 40, 4])
RANK_WEIGHTS = [0.0, 2.5, 1.0, 0.0, 1.0, 0.0]
POLYTOPES = [
    (fy.Cube(), SETS),
    (fy.Cube(0, np.arange(D)), SETS * np.arange(D)),
    (fy.Budget(2, 2), SETS[SIZES == 2]),
    (fy.Budget(1, 3), SETS[(SIZES >= 1) & (SIZES <= 3)]),
    (fy.Budget(0, 0), SETS[:1]),
    (fy.Budget(3, 99), SETS[SIZES >= 3]),
    (fy.Knapsack(WEIGHTS, 8), SETS[SETS @ WEIGHTS <= 8]),
    (fy.Knapsack(WEIGHTS, 0), SETS[SETS @ WEIGHTS <= 0]),
    (fy.Knapsack(WEIGHTS, 14), SETS[SETS @ WEIGHTS <= 14]),
    (fy.Knapsack(WEIGHTS * 10**15, 9 * 10**15 + 7), SETS[SETS @ WEIGHTS <= 9]),
    (fy.Permutahedron(RANK_WEIGHTS), np.array(list(itertools.permutations(RANK_WEIGHTS)))),
    (fy.OrderSimplex(), np.tri(D + 1, D, -1)),
]
parametrize_polytope = pytest.mark.parametrize(
    ("oracle", "vertices"), POLYTOPES, ids=lambda x: str(x)[:9]
)


@parametrize_polytope
@pytest.mark.parametrize("kind", ["plain", "tied", "masked"])
def test_maximizer_matches_enumeration(oracle, vertices, kind):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(200, D)) + rng.normal(size=(200, 1))
    if kind == "tied":
        theta = np.rint(theta)
    forbidden_mask = rng.permuted(np.tile(np.arange(D) < 2 * (kind == "masked"), (200, 1)), axis=1)
    actual = oracle(np.where(forbidden_mask, -INF, theta))
    values = np.where(forbidden_mask @ vertices.T > 0, -INF, theta @ vertices.T)
    assert (actual[:, None] == vertices).all(axis=2).any(axis=1).all()
    assert not actual[forbidden_mask].any()
    np.testing.assert_allclose((theta * actual).sum(axis=1), values.max(axis=1), atol=1e-12)


@parametrize_polytope
def test_batches_dtypes_and_pickles(oracle, vertices):
    theta = np.random.default_rng(1).normal(size=(2, 3, D)).astype(np.float32)
    actual = pickle.loads(pickle.dumps(oracle))(theta)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual[1, 2], oracle(theta[1, 2].tolist()))
    assert oracle(np.empty((0, D))).shape == (0, D)


@parametrize_polytope
def test_frank_wolfe_gap_over_all_vertices(oracle, vertices):
    theta = np.random.default_rng(2).normal(size=(20, D))
    mu = fy.frank_wolfe(theta, oracle).mu
    gaps = ((theta - mu) @ vertices.T).max(axis=1) - ((theta - mu) * mu).sum(axis=1)
    assert gaps.max() <= 1e-9


@parametrize_polytope
def test_vertices_are_valid_targets(oracle, vertices):
    assert not fy.fy_loss(np.zeros(vertices.shape, np.float32), vertices, oracle, fy.Zero()).any()


@pytest.mark.parametrize(
    ("oracle", "vertices"), [case for case in POLYTOPES if not isinstance(case[0], fy.Cube)]
)
def test_binary_targets_outside_polytope_raise(oracle, vertices):
    outside = SETS[~(SETS[:, None] == vertices).all(axis=2).any(axis=1)]
    assert len(outside)
    for y in outside:
        with pytest.raises(ValueError, match="the target"):
            fy.fy_loss(np.zeros(D), y, oracle, fy.Zero())


@pytest.mark.parametrize("d", [1, 15, 16, 17, 100, 5001])
def test_top_k_breaks_ties_by_lowest_index(d):
    rng = np.random.default_rng(d)
    theta = np.stack([rng.normal(size=d), rng.integers(-2, 3, d), np.arange(d), np.zeros(d)])
    ranks = rankdata(-theta, "ordinal", axis=1)
    for k in {1, (d + 4) // 5, (d + 1) // 2, max(d - 1, 1), d}:
        np.testing.assert_array_equal(fy.Budget(k, k)(theta), ranks <= k)


@pytest.mark.parametrize("d", [1, 2, 9, 64, 65, 3000])
def test_ranks_distinguish_scores_one_ulp_apart(d):
    rng = np.random.default_rng(d)
    theta = np.stack(
        [
            rng.normal(size=d),
            1 + rng.permutation(d) * 2.0**-52,
            -1e12 + rng.normal(size=d),
            rng.choice([0.0, -0.0, 5e-324, np.finfo(float).min], d),
        ]
    )
    np.testing.assert_array_equal(
        fy.Permutahedron()(theta), d + 1 - rankdata(-theta, "ordinal", axis=1)
    )


@pytest.mark.parametrize("seed", range(4))
def test_knapsack_matches_milp(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 200, 30)
    theta = weights * seed + rng.integers(-20, 60, 30)  # correlated scores weaken the bound
    reference = milp(
        -theta,
        integrality=1,
        bounds=(0, 1),
        constraints=LinearConstraint(weights, ub=777),
        options={"mip_rel_gap": 0},
    )
    actual = fy.Knapsack(weights, 777)(theta)
    assert actual @ weights <= 777
    assert actual @ theta == round(-reference.fun)


def test_large_score_does_not_absorb_small_scores():
    max_float = np.finfo(float).max
    assert fy.Knapsack([1, 3, 2, 2], 5)([max_float, 5, 3, 3]).tolist() == [1, 0, 1, 1]
    assert fy.Knapsack([3, 2, 2], 4)([max_float, 0.6 * max_float, 0.6 * max_float]).tolist() == [
        0,
        1,
        1,
    ]
    assert fy.OrderSimplex()([max_float, max_float, -1, 2, -1]).tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("oracle", [fy.Budget(2, 2), fy.Permutahedron()])
def test_frank_wolfe_is_shift_invariant(oracle):
    theta = np.array([0.5, 0.25, 0.0, 0.75])
    np.testing.assert_allclose(
        fy.frank_wolfe(theta + 1e12, oracle).mu, fy.frank_wolfe(theta, oracle).mu, atol=1e-9
    )


def test_levels_are_targets_and_structures():
    theta, oracle = np.array([[1.5, 0.4, -1.0]] * 4), fy.OrderSimplex()
    np.testing.assert_array_equal(
        fy.fy_loss(theta, np.arange(4), oracle), fy.fy_loss(theta, np.tri(4, 3, -1), oracle)
    )
    assert fy.frank_wolfe(theta[0], oracle).structures.tolist() == [1, 2]


def test_long_target_with_one_invalid_rank_raises():
    y = np.arange(1, 20_001, dtype=np.float32)
    y[7] += 1
    with pytest.raises(ValueError, match="neither a permutation"):
        fy.fy_loss(np.zeros_like(y), y, fy.Permutahedron())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fy.Cube(1, 0), "empty"),
        (lambda: fy.Cube(np.nan, 1), "empty"),
        (lambda: fy.Cube([0, 0], [1, 1, 1]), "one entry for each"),
        (lambda: fy.Cube(0, [1, 1])([1, 2, 3]), "number of bounds, 2, got 3"),
        (lambda: fy.Cube(-1, 1)([[0, 0], [0, -INF]]), "instance 1: theta must be finite.*-inf"),
        (lambda: fy.Cube(1, 2)([-INF]), "cannot be 0"),
        (lambda: fy.Cube(-INF, INF)([1.0]), "unbounded"),
        (lambda: fy.frank_wolfe([1.0], fy.Cube(0, INF)), "unbounded"),
        (lambda: fy.fy_loss([0, 0], [2, 2], fy.Cube(0, [1, 2])), r"coordinate 2, outside \[0, 1\]"),
        (lambda: fy.Budget(3, 2), "infeasible"),
        (lambda: fy.Budget(-1, 2), "non-negative integer"),
        (lambda: fy.Budget(1, 2.5), "whole"),
        (lambda: fy.Budget(3, 3)([1, 2]), "infeasible"),
        (lambda: fy.Budget(2, 2)([[0, 0], [0, -INF]]), "instance 1: the budget is infeasible"),
        (lambda: fy.Knapsack([1, 2], -1), "infeasible"),
        (lambda: fy.Knapsack([1, -2], 1), "negative"),
        (lambda: fy.Knapsack([1, 2.5], 1), "whole"),
        (lambda: fy.Knapsack([1, 2], 2)([1, 2, 3]), "3 scores, but 2 weights"),
        (lambda: fy.Knapsack(10**11 + np.arange(50), 10**12), "the limit is"),
        (lambda: fy.Knapsack(np.arange(10**5), 10**6), "the limit is"),
        (lambda: fy.Permutahedron([1, np.nan]), "NaN"),
        (lambda: fy.Permutahedron([1, 2])([1, 2, 3]), r"len\(weights\)=2, got 3"),
        (lambda: fy.Permutahedron()([0, -INF]), "cannot be 0"),
        (lambda: fy.Permutahedron([-1, 0, 1])([0, 0, -INF]), "can be negative"),
        (lambda: fy.Permutahedron([0, 1, 2])([0, -INF, -INF]), "no ranking is feasible"),
        (lambda: fy.fy_loss([0, 0, 0, 0], [1, 1, 4, 4], fy.Permutahedron()), "neither"),
        (lambda: fy.predict([0, 0], fy.Permutahedron([-1, 1]), fy.Shannon()), "negative"),
        (lambda: fy.fy_loss([0, 0], 3, fy.OrderSimplex()), "from 0 to 2, got 3"),
        (
            lambda: fy.fy_loss([[0, 0]], 1, fy.OrderSimplex()),
            r"levels must have shape \(1,\), got \(\)",
        ),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("distinct_count", [1, 2, 127, 128, 129, 1000])
def test_ranks_of_long_rows_with_few_distinct_scores(distinct_count):
    rng = np.random.default_rng(distinct_count)
    levels = rng.normal(size=distinct_count)
    for values in (levels, np.rint(levels * 50), 1 + np.arange(distinct_count) * 2.0**-52):
        x = rng.choice(values, (3, 5000))
        indices = np.argsort(np.argsort(-x, axis=1, kind="stable"), axis=1)
        assert np.array_equal(fy.Permutahedron()(x), 5000 - indices)
