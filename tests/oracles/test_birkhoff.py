"""`Birkhoff` and `hungarian`, against SciPy and exact enumeration."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment

import fysolve as fy

INF, FLOAT64_MIN = np.inf, np.finfo(float).min


def compute_exact_total(scores, labels):
    return sum(Fraction(scores[i, j]) for i, j in enumerate(labels) if j >= 0)


def compute_exact_maximum(scores, partial):
    """Return the maximum total in rational arithmetic, or None if no assignment is feasible."""
    if len(scores) > scores.shape[1]:
        scores = scores.T
    n, m = scores.shape
    totals = [
        compute_exact_total(scores, labels)
        for labels in set(itertools.permutations([*range(m)] + [-1] * n * partial, n))
        if all(j < 0 or scores[i, j] > -INF for i, j in enumerate(labels))
    ]
    return max(totals, default=None)


def extract_labels(vertex):
    assert np.isin(vertex, (0, 1)).all()
    assert vertex.sum(-1).max() <= 1 and vertex.sum(-2).max() <= 1
    return np.where(vertex.any(-1), vertex.argmax(-1), -1)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("large_score", [-INF, FLOAT64_MIN, -FLOAT64_MIN, -1e30, 1e30, 1e15, 0.0])
def test_assignment_is_exact_beside_large_scores(large_score, partial):
    rng = np.random.default_rng(0)
    for _ in range(120):
        scores = rng.normal(size=rng.integers(1, 5, 2))
        scores[rng.random(scores.shape) < rng.random()] = large_score
        scores[rng.random(scores.shape) < 0.15] = -INF
        best, oracle = compute_exact_maximum(scores, partial), fy.Birkhoff(partial=partial)
        if best is None:
            with pytest.raises(ValueError, match="no assignment is feasible"):
                oracle(scores)
        else:
            labels = extract_labels(oracle(scores))
            assert partial or (labels >= 0).sum() == min(scores.shape)
            assert compute_exact_total(scores, labels) == best


def test_assignment_is_optimal_across_magnitudes():
    rng = np.random.default_rng(1)
    for _ in range(200):
        shape = rng.integers(2, 6, 2)
        scores = rng.normal(size=shape) * 10.0 ** rng.choice([-320, -200, 0, 100, 307], shape)
        labels = fy.hungarian(scores)
        suboptimality = compute_exact_maximum(scores, False) - compute_exact_total(scores, labels)
        assert suboptimality <= 1e-9 * min(
            abs(scores[i, j]) for i, j in enumerate(labels) if j >= 0
        )


@pytest.mark.parametrize("shape", [(60, 60), (40, 55), (55, 40)])
def test_assignment_is_exact_with_masks_in_support(shape):
    rng = np.random.default_rng(7)
    scores, allowed = rng.normal(size=shape), rng.random(shape) < 0.03
    selected = linear_sum_assignment(np.where(allowed, scores, -1e4), maximize=True)
    assert not allowed[selected].all()
    masked = np.where(allowed, scores, FLOAT64_MIN)
    assert compute_exact_total(masked, fy.hungarian(masked)) == sum(map(Fraction, masked[selected]))


SCORE_GENERATORS = {
    "normal": lambda rng, n, m: rng.normal(size=(n, m)),
    "distances": lambda rng, n, m: -np.hypot(*(rng.random((2, n, 1)) - rng.random((2, 1, m)))),
    "integers": lambda rng, n, m: rng.integers(0, 10, (n, m)).astype(float),
    "constant": lambda rng, n, m: np.ones((n, m)),
    "rank one": lambda rng, n, m: np.outer(rng.normal(size=n), rng.normal(size=m)),
    "nearly tied": lambda rng, n, m: (
        rng.normal(size=(n, 1)) + rng.normal(size=m) + 1e-13 * rng.normal(size=(n, m))
    ),
    "masked": lambda rng, n, m: np.where(
        (rng.random((n, m)) < 0.7) & ~np.eye(n, m, dtype=bool),
        rng.choice([-INF, -1e9]),
        np.outer(rng.random(n), rng.random(m)),
    ),
}


@pytest.mark.parametrize("kind", SCORE_GENERATORS)
@pytest.mark.parametrize("shape", [(9, 9), (33, 33), (17, 40), (70, 31), (130, 130), (257, 257)])
def test_assignment_matches_scipy(kind, shape):
    scores = SCORE_GENERATORS[kind](np.random.default_rng(2), *shape)
    best = compute_exact_total(scores, fy.hungarian(scores))
    selected = scores[linear_sum_assignment(scores, maximize=True)]
    assert best >= sum(map(Fraction, selected)) - 4e-16 * np.abs(selected).sum()
    assert_array_equal(extract_labels(fy.Birkhoff()(scores)), fy.hungarian(scores))

    positive_scores = np.maximum(scores, 0)
    best = compute_exact_total(scores, extract_labels(fy.Birkhoff(partial=True)(scores)))
    assert_allclose(
        float(best),
        positive_scores[linear_sum_assignment(positive_scores, maximize=True)].sum(),
        1e-14,
    )


@pytest.mark.parametrize("partial", [False, True])
def test_ragged_batch_matches_single_instances(partial):
    rng = np.random.default_rng(3)
    scores, lengths = rng.integers(-3, 4, (60, 6, 5)) * 1.0, rng.integers(0, 6, (60, 2))
    expected = np.zeros_like(scores)
    for theta, vertex, (n, m) in zip(scores, expected, lengths):
        theta[n:], theta[:, m:] = np.nan, np.nan
        if m:
            vertex[:n, :m] = fy.Birkhoff(partial=partial)(theta[:n, :m])
    assert_array_equal(fy.Birkhoff(lengths, partial)(scores), expected)


def test_hungarian_accepts_any_dtype_and_layout():
    scores = np.random.default_rng(4).integers(0, 99, (2, 3, 4, 6))
    expected = np.array([[fy.hungarian(matrix * 1.0) for matrix in row] for row in scores])
    for form in (scores, scores.tolist(), scores.astype("f2"), np.asfortranarray(scores * 1.0)):
        assert_array_equal(fy.hungarian(form), expected)
    assert_array_equal(fy.hungarian(scores[0, 0].astype(">f8")), expected[0, 0])
    assert fy.hungarian(np.zeros((0, 3, 3))).shape == (0, 3)
    assert fy.hungarian(np.zeros((0, 3))).shape == (0,)


def test_hungarian_on_large_integer_scores():
    scores = -1e6 * np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
    assert_array_equal(fy.hungarian(scores), [1, 0, 2])


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([[1, -INF], [2, -INF]], "no assignment is feasible"),
        ([[[1, 2]], [[-INF, -INF]]], "instance 1: no assignment"),
        (np.full((2, 2), np.nan), "NaN"),
        ([[1, 2, np.nan], [3, 4, 5]], "NaN"),
        ([[1, 2], [INF, 0]], r"\+inf"),
        (np.zeros((2, 0)), r"shape\[-1\] must be at least 1"),
        ([1, 2], "at least 2 axes"),
    ],
)
def test_invalid_scores_raise(scores, message):
    for solve in (fy.hungarian, fy.Birkhoff()):
        with pytest.raises(ValueError, match=message):
            solve(np.array(scores, float))


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [
        ((3, 3), [0, 0, 1], "same column"),
        ((3, 3), [0, -1, 1], "outside 0 to 2"),
        ((3, 2), [0, -1, -1], "column unmatched"),
        ((2, 2), [[1, 0], [1, 0]], "column of the target sums to more"),
        ((2, 3), [[0.5, 0, 0], [0, 1, 0]], "row of the target does not sum"),
        ((3, 2), [[0.5, 0], [0, 1], [0, 0]], "column of the target does not sum"),
    ],
)
def test_invalid_target_raises(shape, target, message):
    with pytest.raises(ValueError, match=message):
        fy.fy_loss(np.zeros(shape), target, fy.Birkhoff())


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (5, 3)])
def test_optimal_assignment_has_zero_loss(shape):
    scores = np.random.default_rng(5).normal(size=(7, *shape))
    assert_array_equal(fy.fy_loss(scores, fy.hungarian(scores), fy.Birkhoff(), fy.Zero()), 0)


@pytest.mark.parametrize("shape", [(5, 5), (3, 5), (5, 3)])
def test_frank_wolfe_is_invariant_to_row_and_column_offsets(shape):
    rng = np.random.default_rng(6)
    (n, m), scores = shape, rng.integers(-8, 8, shape) / 8
    rows, columns = rng.integers(1, 10**12, (n, 1)), rng.integers(1, 10**12, m)
    shifted = scores + rows * (n <= m) + columns * (m <= n)
    expected = fy.frank_wolfe(scores, fy.Birkhoff()).mu
    assert_allclose(fy.frank_wolfe(shifted, fy.Birkhoff()).mu, expected, atol=1e-9)


def test_gibbs_raises():
    with pytest.raises(ValueError, match="#P-complete.*Shannon"):
        fy.predict(np.eye(3), fy.Birkhoff(), fy.Gibbs())
