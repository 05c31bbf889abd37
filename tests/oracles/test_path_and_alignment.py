import itertools
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

import fysolve as fy

FLOAT64_MIN = np.finfo(np.float64).min
DIAMOND = [(0, 1), (0, 2), (1, 3), (2, 3), (1, 2)]


def make_random_edges(rng, node_count, count):
    """Return a graph with a path from 0 to node_count - 1, parallel edges, and nodes on no path."""
    pairs = np.sort(rng.integers(-1, node_count + 1, (count, 2)))
    return rng.permutation([(0, 1), (1, node_count - 1), *pairs[pairs[:, 0] < pairs[:, 1]]])


def enumerate_paths(edges, source, target):
    if source == target:
        return [np.zeros(len(edges))]
    return [
        suffix + np.eye(len(edges))[k]
        for k, (tail, head) in enumerate(edges)
        if tail == source
        for suffix in enumerate_paths(edges, head, target)
    ]


def enumerate_alignments(n, m, i=0, j=0):
    if i == n or j == m:
        return []
    cell = np.outer(np.eye(n)[i], np.eye(m)[j])
    if (i, j) == (n - 1, m - 1):
        return [cell]
    steps = (i + 1, j), (i, j + 1), (i + 1, j + 1)
    return [cell + suffix for step in steps for suffix in enumerate_alignments(n, m, *step)]


def generate_small_problems(rng):
    for _ in range(25):
        edges = make_random_edges(rng, 6, 14)
        yield fy.Path(edges, 0, 5), np.array(enumerate_paths(edges, 0, 5))
    for n, m in itertools.product(range(1, 5), repeat=2):
        yield fy.Alignment(), np.array(enumerate_alignments(n, m))


def compute_exact_score(scores, vertex):
    selected = scores[vertex == 1]
    return -np.inf if -np.inf in selected else sum(map(Fraction, selected))


@pytest.mark.parametrize(
    "special_score", [0, -np.inf, -1e9, 1e18, -1e30, FLOAT64_MIN, -FLOAT64_MIN]
)
def test_best_path_matches_enumeration(special_score):
    rng = np.random.default_rng(0)
    for oracle, vertices in generate_small_problems(rng):
        shape = vertices.shape[1:]
        scores = np.where(rng.random(shape) < 0.4, special_score, rng.normal(size=shape))
        best = max(compute_exact_score(scores, vertex) for vertex in vertices)
        if best == -np.inf:
            with pytest.raises(ValueError, match="-inf forbids"):
                oracle(scores)
        else:
            assert any(np.array_equal(oracle(scores), vertex) for vertex in vertices)
            assert compute_exact_score(scores, oracle(scores)) == best


def test_sparse_prediction_is_optimal_against_every_path():
    rng = np.random.default_rng(1)
    for oracle, vertices in generate_small_problems(rng):
        scores = rng.normal(size=vertices.shape[1:])
        mu = fy.predict(scores, oracle)
        assert np.tensordot(vertices - mu, scores - mu, scores.ndim).max() < 1e-8
        for dtype in np.float32, np.float64:
            assert fy.fy_loss(scores, mu.astype(dtype), oracle) < 1e-5


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(2, 12))
def test_alignment_and_path_match_dijkstra(seed, n, m):
    costs = np.random.default_rng(seed).random((n, m)) + 0.01
    steps = [(i, j, i + a, j + b) for i, j in np.ndindex(n, m) for a, b in [(0, 1), (1, 0), (1, 1)]]
    edges = np.array([(i * m + j, k * m + c) for i, j, k, c in steps if k < n and c < m])
    weights, matrix = costs.ravel()[edges[:, 1]], np.zeros((n * m, n * m))
    matrix[tuple(edges.T)] = weights
    shortest = dijkstra(matrix, indices=0)[-1]
    assert weights @ fy.Path(edges, 0, n * m - 1)(-weights) == pytest.approx(shortest)
    assert np.sum(costs * fy.Alignment()(-costs)) == pytest.approx(shortest + costs[0, 0])


def test_best_alignment_is_exact_with_large_offset():
    scores = np.random.default_rng(5).integers(-3, 4, (10, 60, 70)) / 64
    for sign in 1, -1:
        expected = np.sum(scores * fy.Alignment()(scores + sign * 64))
        assert np.sum(scores * fy.Alignment()(scores + sign * 2.0**45)) == expected


def test_node_ids_are_any_integers():
    ids = np.array([2**62, -7, 10**12, -(2**63)])
    scores = np.random.default_rng(2).normal(size=(8, 5))
    oracle = fy.Path(ids[np.array(DIAMOND)], ids[0], ids[3])
    assert np.array_equal(oracle(scores), fy.Path(DIAMOND, 0, 3)(scores))
    assert pickle.loads(pickle.dumps(oracle)) == oracle != fy.Path(ids[np.array(DIAMOND)], -7, -7)


@pytest.mark.parametrize("node", [1, 99])
@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Gibbs(), fy.Zero()])
def test_path_is_empty_if_source_equals_target(node, omega):
    oracle, scores = fy.Path(DIAMOND, node, node), [1, 2, -np.inf, 4, 1e12]
    assert not fy.predict(scores, oracle, omega).any()
    assert fy.fy_loss(scores, np.zeros(5), oracle, omega) == 0


@pytest.mark.parametrize(
    ("edges", "target", "cause"),
    [
        ([(0, 1), (1, 0)], 1, "cycle"),
        ([(0, 1), (1, 1)], 1, "cycle"),
        ([(0, 1), (5, 6), (6, 5)], 1, "cycle"),
        ([(1, 0)], 1, "no path from 0 to 1"),
        ([(0, 1)], 7, "no path from 0 to 7"),
        ([], 0, "pairs"),
        ([(0, 1, 2)], 1, "pairs"),
        ([(0, 1.5)], 1, "whole numbers"),
    ],
)
def test_invalid_graph_error_names_constraint(edges, target, cause):
    with pytest.raises(ValueError, match=cause):
        fy.Path(edges, 0, target)


def test_invalid_score_shape_raises():
    with pytest.raises(ValueError, match="5 edges"):
        fy.Path(DIAMOND, 0, 3)(np.zeros(4))
    with pytest.raises(ValueError, match=r"theta.shape\[-2\] must be at least 1"):
        fy.Alignment()(np.zeros((0, 3)))


@pytest.mark.parametrize(
    ("oracle", "vertices"),
    [
        (fy.Path(DIAMOND, 0, 3), enumerate_paths(DIAMOND, 0, 3)),
        (fy.Alignment(), enumerate_alignments(3, 3)),
        (fy.Alignment(), enumerate_alignments(2, 5)),
    ],
)
def test_integral_target_is_accepted_only_if_path(oracle, vertices):
    scores = np.zeros_like(vertices[0])
    for bits in itertools.product([0, 1], repeat=scores.size):
        target = np.reshape(bits, scores.shape)
        if any(np.array_equal(target, vertex) for vertex in vertices):
            assert fy.fy_loss(scores, target, oracle, fy.Zero()) == 0
        else:
            with pytest.raises(ValueError, match="target y must be a (monotone )?path"):
                fy.fy_loss(scores, target, oracle, fy.Zero())


def test_path_is_invariant_to_node_potentials():
    rng = np.random.default_rng(3)
    edges = make_random_edges(rng, 8, 40)
    oracle, scores = fy.Path(edges, 0, 7), rng.integers(-64, 64, len(edges)) / 64
    potentials = 1e12 * rng.integers(-3, 4, 10)
    shifted = scores + potentials[edges[:, 1]] - potentials[edges[:, 0]]
    assert np.allclose(fy.predict(shifted, oracle), fy.predict(scores, oracle), 0, 1e-9)
    target = oracle(-scores)
    assert fy.fy_loss(shifted, target, oracle) == pytest.approx(fy.fy_loss(scores, target, oracle))


def test_alignment_is_invariant_to_corner_scores():
    scores = np.random.default_rng(4).normal(size=(4, 5))
    expected = fy.predict(scores, fy.Alignment())
    scores[0, 0], scores[-1, -1] = 1e300, -1e18
    assert np.allclose(fy.predict(scores, fy.Alignment()), expected, 0, 1e-9)


@pytest.mark.parametrize("omega", [fy.SquaredL2(), fy.Gibbs(), fy.Zero()])
def test_ragged_alignment_batch_matches_single_instances(omega):
    lengths = [(4, 6), (0, 3), (1, 1), (3, 1), (2, 5), (2, 0)]
    scores = np.full((6, 4, 6), np.nan)
    for padded, (n, m) in zip(scores, lengths):
        padded[:n, :m] = np.random.default_rng(n).normal(size=(n, m))
    oracle = fy.Alignment(lengths)
    targets = np.where(np.isnan(scores), np.nan, oracle(-scores))
    losses, gradients = fy.fy_loss_and_grad(scores, targets, oracle, omega)
    assert not gradients[np.isnan(scores)].any()
    for b, (n, m) in enumerate(lengths):
        loss, gradient = 0, 0
        if n * m:
            unbatched = scores[b, :n, :m], targets[b, :n, :m]
            loss, gradient = fy.fy_loss_and_grad(*unbatched, fy.Alignment(), omega)
        assert losses[b] == pytest.approx(loss)
        assert np.allclose(gradients[b, :n, :m], gradient)
