"""Gibbs on trees, paths and alignments, against sums over every structure."""

import itertools
import math
from fractions import Fraction
from functools import cache

import mpmath
import numpy as np
import pytest

import fysolve as fy
from fysolve.prediction import predict_and_vjp

EDGES = [(0, 1), (0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (2, 4), (3, 4), (1, 4), (4, 5), (-1, 2)]
TREES = {
    f"{'projective' if projective else 'tree'}, {'one root' if single_root else 'many roots'}": (
        fy.Tree(None, projective, single_root)
    )
    for projective, single_root in itertools.product([False, True], repeat=2)
}
ORACLES = {**TREES, "path": fy.Path(EDGES, 0, 4), "alignment": fy.Alignment()}
for_each_oracle = pytest.mark.parametrize("name", ORACLES)
for_each_tree = pytest.mark.parametrize("name", TREES)


@cache
def enumerate_vertices(name):
    """Return every vertex of a small instance: the oracle's outputs for all 0/1 candidates."""
    if name in TREES:
        candidates = np.eye(4)[list(itertools.product(range(4), repeat=4))]
    else:
        shape = (len(EDGES),) if name == "path" else (3, 4)
        bits = list(itertools.product([0.0, 1.0], repeat=math.prod(shape)))
        candidates = np.reshape(bits, (-1, *shape))
    return np.unique(ORACLES[name](2 * candidates - 1), axis=0)


def compute_exact_distribution(scores, vertices, gamma):
    """Return each vertex's probability and loss from exact scores, or None if infeasible."""
    is_feasible = np.array([-np.inf not in scores[vertex == 1] for vertex in vertices])
    if not is_feasible.any():
        return None
    totals = [sum(map(Fraction, scores[vertex == 1])) for vertex in vertices[is_feasible]]
    best = max(totals)
    gaps = [mpmath.mpf((best - t).numerator) / (best - t).denominator for t in totals]
    weights = [mpmath.exp(-r / gamma) if r < 1e3 * gamma else 0 for r in gaps]
    log_z = mpmath.log1p(mpmath.fsum(sorted(weights)[:-1]))
    probabilities, losses = np.zeros(len(vertices)), np.full(len(vertices), np.inf)
    probabilities[is_feasible] = [float(w / mpmath.exp(log_z)) for w in weights]
    losses[is_feasible] = [float(r + gamma * log_z) for r in gaps]
    return probabilities, losses


def assert_matches_enumeration(name, scores, gamma, rng):
    oracle, vertices, omega = ORACLES[name], enumerate_vertices(name), fy.Gibbs(gamma)
    if (reference := compute_exact_distribution(scores, vertices, gamma)) is None:
        with pytest.raises(ValueError, match="-inf forbids"):
            fy.predict(scores, oracle, omega)
        return
    probabilities, losses = reference
    expected = np.tensordot(probabilities, vertices, 1)
    mu, vjp = predict_and_vjp(scores, oracle, omega)
    np.testing.assert_allclose(mu, expected, 0, 1e-11)
    assert mu.min() >= 0

    g = rng.normal(size=scores.shape)
    deviations = np.tensordot(vertices - expected, g, g.ndim)
    covariance = np.tensordot(probabilities * deviations, vertices, 1)
    np.testing.assert_allclose(gamma * vjp(g), covariance, 0, 1e-10)
    assert not mu[scores == -np.inf].any() and not vjp(g)[scores == -np.inf].any()

    batch = np.broadcast_to(scores, vertices.shape)
    actual_losses, gradients = fy.fy_loss_and_grad(batch, vertices, oracle, omega)
    np.testing.assert_allclose(actual_losses, losses, 1e-10, 1e-140 * gamma)
    np.testing.assert_allclose(gradients, expected - vertices, 0, 1e-11)


def test_enumeration_has_expected_vertex_counts():
    assert [len(enumerate_vertices(name)) for name in ORACLES] == [125, 64, 55, 30, 10, 25]


@for_each_oracle
@pytest.mark.parametrize("scale", [0, 1, 10, 100, 1e3, 1e8])
@pytest.mark.parametrize("forbidden_fraction", [0, 0.4])
def test_scores_of_any_scale_match_enumeration(name, scale, forbidden_fraction):
    rng, shape = np.random.default_rng(0), enumerate_vertices(name).shape[1:]
    for gamma in 1, 0.3, 2, 1:
        scores = np.where(
            rng.random(shape) < forbidden_fraction, -np.inf, scale * rng.normal(size=shape)
        )
        assert_matches_enumeration(name, scores, gamma, rng)


@for_each_oracle
@pytest.mark.parametrize("large_score", [-1e9, 1e12, -1e30, np.finfo(np.float64).min, 1e300])
def test_large_scores_match_enumeration(name, large_score):
    rng, shape = np.random.default_rng(1), enumerate_vertices(name).shape[1:]
    for fraction in 0.2, 0.5, 0.6, 0.7, 0.8, 0.9:
        scores = np.where(rng.random(shape) < fraction, large_score, rng.normal(size=shape))
        assert_matches_enumeration(name, scores, 0.5, rng)


@for_each_oracle
@pytest.mark.parametrize("gamma", [1e-3, 1e-12, 1e-290, 1e12])
def test_ties_match_enumeration_at_any_gamma(name, gamma):
    rng, shape = np.random.default_rng(2), enumerate_vertices(name).shape[1:]
    for _ in range(4):
        assert_matches_enumeration(name, rng.integers(3, size=shape).astype(float), gamma, rng)


@for_each_oracle
@pytest.mark.parametrize("offset", [1e12, -1e12, np.finfo(np.float64).min])
def test_common_offset_matches_enumeration(name, offset):
    rng = np.random.default_rng(3)
    assert_matches_enumeration(
        name, rng.normal(size=enumerate_vertices(name).shape[1:]) + offset, 1, rng
    )


@for_each_oracle
@pytest.mark.parametrize("margin", [20, 40, 200])
def test_loss_near_zero_has_small_relative_error(name, margin):
    rng = np.random.default_rng(4)
    for vertex in rng.permutation(enumerate_vertices(name))[:3]:
        scores = margin * (vertex - 0.5) + rng.normal(size=vertex.shape)
        assert_matches_enumeration(name, scores, 1, rng)


@for_each_oracle
def test_vjp_ignores_cotangent_of_forbidden_coordinate(name):
    scores = np.zeros(enumerate_vertices(name).shape[1:])
    scores.flat[1] = -np.inf
    vjp = predict_and_vjp(scores, ORACLES[name], fy.Gibbs())[1]
    assert np.array_equal(vjp(scores), np.zeros_like(scores))


@for_each_oracle
def test_fractional_target_raises(name):
    mixture = enumerate_vertices(name)[:2].mean(axis=0)
    with pytest.raises(ValueError, match="not proportions, got the entry 0.5"):
        fy.fy_loss(np.zeros_like(mixture), mixture, ORACLES[name], fy.Gibbs())


@for_each_oracle
def test_float32_and_empty_batches_are_supported(name):
    vertices = enumerate_vertices(name)[:3]
    scores = np.random.default_rng(5).normal(size=vertices.shape).astype(np.float32)
    single = fy.fy_loss_and_grad(scores, vertices, ORACLES[name], fy.Gibbs())
    double = fy.fy_loss_and_grad(scores.astype(float), vertices, ORACLES[name], fy.Gibbs())
    for a, b in zip(single, double):
        assert a.dtype == np.float32 and np.allclose(a, b, 1e-6, 1e-6)
    assert fy.fy_loss(scores[:0], vertices[:0], ORACLES[name], fy.Gibbs()).shape == (0,)


@for_each_tree
def test_ragged_tree_batch_matches_single_instances(name):
    unbatched, lengths = TREES[name], [37, 0, 1, 2, 8, 15]
    oracle = fy.Tree(lengths, unbatched.projective, unbatched.single_root)
    scores, heads = np.full((6, 37, 37), np.nan), np.full((6, 37), -100)
    for b, n in enumerate(lengths):
        scores[b, :n, :n] = np.random.default_rng(n).normal(size=(n, n))
        heads[b, :n] = 0
    losses, gradients = fy.fy_loss_and_grad(scores, heads, oracle, fy.Gibbs())
    assert losses[1] == losses[2] == 0 and not gradients[np.isnan(scores)].any()
    for b, n in enumerate(lengths):
        if n:
            loss, gradient = fy.fy_loss_and_grad(
                scores[b, :n, :n], heads[b, :n], unbatched, fy.Gibbs()
            )
            assert losses[b] == loss and np.array_equal(gradients[b, :n, :n], gradient)


@pytest.mark.parametrize("scale", [1, 30, 300])
@pytest.mark.parametrize("single_root", [False, True])
def test_matrix_tree_matches_high_precision_laplacian(scale, single_root):
    n, rng = 18, np.random.default_rng(6)
    scores = scale * rng.normal(size=(n, n))
    scores += scores.T  # so that 2-cycles have high weight
    with mpmath.workdps(30 + 10 * scale):
        weights = np.vectorize(mpmath.exp)(scores)
        if single_root:
            weights[np.diag_indices(n)] *= mpmath.mpf(10) ** (-15 - 5 * scale)
        arcs = np.where(np.eye(n), 0, weights)
        inverse_laplacian = np.array(
            (mpmath.matrix(np.diag(weights.sum(axis=1)) - arcs) ** -1).tolist()
        )
        expected = weights * inverse_laplacian.diagonal()[:, None] - arcs * inverse_laplacian.T
    mu = fy.predict(scores, fy.Tree(single_root=single_root), fy.Gibbs())
    np.testing.assert_allclose(mu, expected.astype(float), 0, 1e-12)


@pytest.mark.parametrize(
    ("name", "n", "count"),
    [
        ("tree, many roots", 300, 301**299),
        ("tree, one root", 300, 300**299),
        ("projective, many roots", 400, math.comb(1200, 400) // 801),
        ("projective, one root", 400, math.comb(1198, 399) // 400),
        ("alignment", 500, sum(math.comb(499, k) ** 2 * 2**k for k in range(500))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_partition_function_may_exceed_float64_range(name, n, count):
    scores, oracle = np.zeros((n, n)), ORACLES[name]
    loss = fy.fy_loss(scores, oracle(scores), oracle, fy.Gibbs())
    assert loss == pytest.approx(math.log(count), rel=1e-13)


@pytest.mark.parametrize("name", [*TREES, "alignment"])
@pytest.mark.parametrize("scale", [1, 20, 500])
def test_derivatives_of_long_instances_match_finite_differences(name, scale):
    rng, oracle, step = np.random.default_rng(7), ORACLES[name], 1e-4
    scores, g = scale * rng.normal(size=(70, 70)), rng.normal(size=(70, 70))
    target, perturbed = oracle(g), np.array([scores + step * g, scores - step * g])
    losses, gradients = fy.fy_loss_and_grad(perturbed, [target, target], oracle, fy.Gibbs())
    mu, vjp = predict_and_vjp(scores, oracle, fy.Gibbs())
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(np.sum((mu - target) * g), 1e-6)
    assert np.allclose((gradients[0] - gradients[1]) / (2 * step), vjp(g), 0, 1e-6)


def test_sentence_above_word_limit_raises():
    with pytest.raises(ValueError, match="limited to 2048 words, but theta has 2049"):
        fy.predict(np.zeros((2049, 2049), np.float32), fy.Tree(), fy.Gibbs())


@pytest.mark.parametrize("single_root", [False, True])
def test_sentences_in_simd_lanes_are_independent(single_root):
    rng, lengths = np.random.default_rng(8), np.arange(70) % 35
    scores = rng.choice([1, 10, 500], (70, 1, 1)) * rng.normal(size=(70, 34, 34))
    scores[::3, 1, 2:] = scores[::3, 1, 0] = -np.inf  # so that word 1 can only be a root
    batched = fy.predict(scores, fy.Tree(lengths, single_root=single_root), fy.Gibbs())
    oracle = fy.Tree(single_root=single_root)
    for mu, matrix, n in zip(batched, scores, lengths):
        assert not mu[n:].any() and not mu[:, n:].any()
        if n:
            matrix, tree = matrix[:n, :n], oracle(matrix[:n, :n])
            assert np.array_equal(mu[:n, :n], fy.predict(matrix, oracle, fy.Gibbs()))
            gradient = fy.fy_loss_and_grad(matrix, tree, oracle, fy.Gibbs())[1]
            np.testing.assert_allclose(mu[:n, :n], gradient + tree, 0, 1e-12)
