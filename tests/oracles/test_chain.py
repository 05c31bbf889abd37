import itertools
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy

INF, NAN = np.inf, np.nan


def compute_exact_score(unary, transitions, positions, tags):
    table = np.broadcast_to(transitions, (max(len(unary) - 1, 0), *transitions.shape[-2:]))
    terms = [unary[t, a] for t, a in zip(positions, tags)]
    terms += [table[t, a, b] for t, a, b in zip(positions, tags, tags[1:])]
    return -INF if -INF in terms else sum(Fraction(float(term)) for term in terms)


def decode_by_enumeration(unary, transitions, mask=None):
    """Return the best tags in exact arithmetic, with ties to the lowest last tag, or None."""
    n, m = unary.shape
    positions = np.arange(n) if mask is None else np.flatnonzero(mask)
    sequences = (tags[::-1] for tags in itertools.product(range(m), repeat=len(positions)))
    best = max(sequences, key=lambda tags: compute_exact_score(unary, transitions, positions, tags))
    if compute_exact_score(unary, transitions, positions, best) == -INF:
        return None
    tags = np.full(n, -1)
    tags[positions] = best
    return tags


def decode_by_reference(unary, transitions):
    table = np.broadcast_to(transitions, (len(unary) - 1, *transitions.shape[-2:]))
    values, backpointers = unary[0].astype(float), []
    for row, matrix in zip(unary[1:], table):
        candidates = values[:, None] + matrix
        backpointers.append(candidates.argmax(axis=0))
        values = candidates.max(axis=0) + row
    tags = [values.argmax()]
    for backpointer in reversed(backpointers):
        tags.append(backpointer[tags[-1]])
    return tags[::-1]


def make_vertex(tags, m, by_position):
    unary, edges = np.zeros((len(tags), m)), np.zeros((max(len(tags) - 1, 0), m, m))
    positions = np.flatnonzero(tags >= 0)
    unary[positions, tags[positions]] = 1
    edges[positions[:-1], tags[positions[:-1]], tags[positions[1:]]] = 1
    return unary, edges if by_position else edges.sum(axis=0)


def assert_parts_close(actual, expected, atol=0.0):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        assert_allclose(a, b, rtol=0, atol=atol)


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_masks_and_forbidden_scores_match_enumeration(by_position, tied):
    rng = np.random.default_rng(0)
    for _ in range(80):
        n, m = rng.integers(0, 6), rng.integers(1, 4)
        unary = rng.normal(size=(n, m))
        transitions = rng.normal(size=(max(n - 1, 0), m, m) if by_position else (m, m))
        for part in (unary, transitions):
            part[:] = np.where(rng.random(part.shape) < 0.15, -INF, part.round() if tied else part)
        mask = rng.random(n) < 0.8
        tags = decode_by_enumeration(unary, transitions, mask)
        unary[~mask] = NAN
        if by_position:
            transitions[np.setdiff1d(np.arange(n - 1), np.flatnonzero(mask)[:-1])] = NAN
        if tags is None:
            with pytest.raises(ValueError, match="every tag sequence is forbidden"):
                fy.Chain(mask=mask)((unary, transitions))
        else:
            vertex = fy.Chain(mask=mask)((unary, transitions))
            assert_parts_close(vertex, make_vertex(tags, m, by_position))


@pytest.mark.parametrize("shape", [(4, 4), (9, 5, 4, 4)])
def test_batch_matches_single_instances(shape):
    rng = np.random.default_rng(7)
    # Chains are decoded in pairs, which here differ in length and in the precision they require.
    unary = rng.normal(size=(9, 6, 4)) + np.tile([0, 1e15, -1e15], 3)[:, None, None]
    transitions, mask = rng.normal(size=shape), rng.random((9, 6)) < rng.random((9, 1))
    tags = fy.Chain(mask=mask)((unary, transitions))[0]
    for b in range(9):
        instance_transitions = transitions if len(shape) == 2 else transitions[b]
        assert_array_equal(
            tags[b],
            make_vertex(decode_by_enumeration(unary[b], instance_transitions, mask[b]), 4, True)[0],
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_viterbi_matches_reference_at_every_vector_width(dtype):
    rng = np.random.default_rng(1)
    for m in [*range(1, 60), 64, 65, 130, 301]:
        unary = rng.normal(size=(3, 7, m)).astype(dtype)
        for shape in ((m, m), (1, 6, m, m)):
            transitions = rng.normal(size=shape).astype(dtype)
            expected = [
                decode_by_reference(instance, transitions.reshape(-1, m, m)) for instance in unary
            ]
            assert_array_equal(fy.viterbi(unary, transitions), expected)
            scaled = unary * dtype(2**40), transitions * dtype(2**40)
            assert_array_equal(fy.viterbi(*scaled), expected)


@pytest.mark.parametrize(
    "large_score", [-1e9, 1e12, -1e30, 1e300, np.finfo(np.float32).min, np.finfo(np.float64).min]
)
def test_large_scores_do_not_absorb_small_scores(large_score):
    rng = np.random.default_rng(2)
    for fraction in np.tile([0.2, 0.6, 0.9, 1], 10):
        unary, transitions = rng.normal(size=(4, 3)), rng.normal(size=(3, 3))
        for part in (unary, transitions):
            part += float(large_score) * (rng.random(part.shape) < fraction)
        unary[rng.integers(4), rng.integers(3)] = -INF
        assert_array_equal(
            fy.viterbi(unary, transitions), decode_by_enumeration(unary, transitions)
        )


def test_large_scores_of_opposite_sign_cancel_exactly():
    unary = np.array([[0, -1e300], [0, 1.0], [0, 1e300]])
    assert_array_equal(fy.viterbi(unary, [[0, -INF], [-INF, 0]]), [1, 1, 1])


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("m", [2, 3, 17])
def test_viterbi_ignores_offsets_that_differ_by_position(by_position, m):
    rng = np.random.default_rng(m)
    unary = rng.integers(-8, 8, (5, 40, m)) / 4
    transitions = rng.integers(-8, 8, (5, 39, m, m) if by_position else (m, m)) / 4
    unary[:, ::3, 1] = -np.inf
    offsets, lengths = rng.choice([0, 1e12, -1e14], (5, 40, 1)), [40, 0, 1, 2, 33]
    expected = fy.viterbi(unary, transitions, lengths)
    assert np.array_equal(fy.viterbi(unary + offsets, transitions - 1e13, lengths), expected)


def test_infeasible_instance_raises():
    with pytest.raises(ValueError, match="the instance: .* every tag sequence"):
        fy.viterbi([[0, 0], [0, 0]], [[-INF, -INF], [-INF, -INF]])
    unary = np.zeros((2, 3, 4, 2))
    unary[1, 2, 1] = -INF
    with pytest.raises(ValueError, match=r"instance \(1, 2\)"):
        fy.viterbi(unary, np.zeros((2, 2)))


def test_padding_is_never_read():
    tags = fy.viterbi([[[1, 0], [0, 2], [NAN, NAN]]], [[0, 0], [0, 0]], lengths=[2])
    assert_array_equal(tags, [[0, 1, -1]])


@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 1, 4), (1, 3, 1), (2, 3, 1), (1, 1, 1)])
def test_transitions_broadcast(shape):
    rng = np.random.default_rng(3)
    unary, transitions = rng.normal(size=(2, 3, 5, 3)), rng.normal(size=(*shape, 3, 3))
    view = np.broadcast_to(transitions, (2, 3, 4, 3, 3))
    chain = fy.Chain(lengths=[5, 1, 3])
    for layout in (transitions, view):
        assert_parts_close(chain((unary, layout)), chain((unary, view.copy())))
        assert_array_equal(fy.viterbi(unary, layout), fy.viterbi(unary, view.copy()))


@pytest.mark.parametrize("lengths", [None, [2, 3]])
@pytest.mark.parametrize("invalid, name", [(NAN, "NaN"), (INF, r"\+inf")])
def test_invalid_score_error_names_instance(invalid, name, lengths):
    unary, transitions = np.zeros((2, 3, 2)), np.zeros((1, 2, 2, 2))
    transitions[0, 1, 0, 1] = invalid
    with pytest.raises(ValueError, match=f"instance {1 if lengths else 0}: the scores hold {name}"):
        fy.viterbi(unary, transitions, lengths)
    unary[1, 2, 0] = invalid
    with pytest.raises(ValueError, match=f"instance 1: the scores hold {name}"):
        fy.viterbi(unary, np.zeros((2, 2)), lengths)
    with pytest.raises(ValueError, match=name):
        fy.viterbi([[0, 0]], [[0, invalid], [0, 0]])


def test_invalid_arguments_raise():
    theta = np.zeros((2, 3, 4)), np.zeros((4, 4))
    for shape in [(3, 3), (2, 4, 4), (2, 3, 4, 4), (3, 2, 4, 4), (4,), ()]:
        with pytest.raises(ValueError, match="transitions has shape"):
            fy.viterbi(theta[0], np.zeros(shape))
    with pytest.raises(ValueError, match="theta must be a tuple.*got ndarray"):
        fy.Chain()(theta[0])
    with pytest.raises(ValueError, match="instance 1: lengths must be at most"):
        fy.Chain([3, 4])(theta)
    with pytest.raises(ValueError, match="lengths has shape"):
        fy.Chain([1, 2, 3])(theta)
    with pytest.raises(ValueError, match="at least 0"):
        fy.Chain([-1])
    with pytest.raises(ValueError, match="whole"):
        fy.Chain([1.5])
    with pytest.raises(ValueError, match="mask has shape"):
        fy.Chain(mask=[True, False])(theta)
    with pytest.raises(ValueError, match="True and False.*got 2"):
        fy.Chain(mask=[2, 1, 0])
    with pytest.raises(TypeError, match="mask"):
        fy.Chain(mask=[0.0, 0.0, -INF])
    with pytest.raises(ValueError, match=r"shape\[-1\] must be at least 1"):
        fy.viterbi(np.zeros((3, 0)), np.zeros((0, 0)))
    with pytest.raises(TypeError):
        fy.viterbi(theta[0], theta[1] + 0j)


def test_tags_are_independent_of_dtype_and_memory_layout():
    rng = np.random.default_rng(6)
    unary, transitions = rng.integers(9, size=(7, 4)), rng.integers(9, size=(4, 4))
    expected = decode_by_reference(unary, transitions)
    for dtype in (">f8", ">f4", "f2", "f4", "f8", "i4"):
        for order in "CF":
            layout = unary.astype(dtype, order), transitions.astype(dtype, order)
            assert_array_equal(fy.viterbi(*layout), expected)
            assert fy.viterbi(layout[0][None], layout[1]).tolist() == [expected]


def test_viterbi_does_not_copy_broadcast_transitions():
    unary, transitions = np.zeros((2, 1000, 64)), np.ones((2, 1, 64, 64))
    transitions[0, 0, 3, 3] = transitions[1, 0, 5, 5] = 2
    tracemalloc.start()
    tags = fy.viterbi(unary, transitions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tags == [[3], [5]]).all()
    assert peak < unary.nbytes


def test_lengths_and_mask_combine_and_pickle():
    chain = pickle.loads(pickle.dumps(fy.Chain([3, 2], mask=[0, 1, 1])))
    assert chain == fy.Chain([3, 2], mask=[False, True, True])
    assert_array_equal(chain((np.ones((2, 3, 1)), [[0]]))[0][..., 0], [[0, 1, 1], [0, 1, 0]])


def test_mixed_precision_is_float64():
    unary, transitions = np.zeros((2, 2), np.float32), np.array([[1, 1], [1, 1 + 1e-12]])
    assert_array_equal(fy.viterbi(unary, transitions), [1, 1])
    for theta in ((unary, transitions), (transitions, unary)):
        assert [part.dtype for part in fy.predict(theta, fy.Chain())] == [np.float64] * 2
    assert [part.dtype for part in fy.predict((unary, unary), fy.Chain())] == [np.float32] * 2


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("size, n", [(0, 3), (2, 0), (2, 1), (0, 0)])
def test_empty_and_single_position_inputs_reduce_to_sparsemax(size, n, by_position):
    unary = np.random.default_rng(4).normal(size=(size, n, 3))
    theta = unary, np.ones((size, max(n - 1, 0), 3, 3) if by_position else (3, 3))
    tags = fy.viterbi(*theta)
    assert tags.shape == (size, n)
    mu = fy.predict(theta, fy.Chain())
    assert_allclose(mu[0], fy.sparsemax(unary), atol=1e-12)
    assert not mu[1].any()
    assert fy.fy_loss(theta, tags, fy.Chain()).shape == (size,)
    assert_allclose(fy.fy_loss(theta, mu, fy.Chain()), 0, atol=1e-9)


def make_ragged_batch(by_position, dtype=np.float64):
    rng = np.random.default_rng(5)
    mask = rng.random((6, 5)) < 0.7
    mask[0], mask[1], mask[2] = False, np.arange(5) == 2, True
    transitions = rng.normal(size=(6, 4, 3, 3) if by_position else (3, 3))
    theta = rng.normal(size=(6, 5, 3)).astype(dtype), transitions.astype(dtype)
    return theta, fy.Chain(mask=mask), np.where(mask, rng.integers(3, size=mask.shape), -100)


@pytest.mark.parametrize("by_position", [False, True])
def test_label_and_dense_targets_give_equal_losses(by_position):
    theta, chain, tags = make_ragged_batch(by_position)
    point = tuple(map(np.stack, zip(*(make_vertex(instance, 3, by_position) for instance in tags))))
    point[0][~chain.mask] = NAN
    if by_position:
        point[1][~point[1].any(axis=(2, 3))] = NAN
    losses, gradient = fy.fy_loss_and_grad(theta, tags, chain)
    assert losses[0] == 0
    assert_allclose(fy.fy_loss(theta, point, chain), losses)
    assert_parts_close(fy.fy_loss_and_grad(theta, point, chain)[1], gradient, 1e-12)


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_prediction_as_target_has_zero_loss(by_position, dtype):
    theta, chain, _ = make_ragged_batch(by_position, dtype)
    assert_allclose(fy.fy_loss(theta, fy.predict(theta, chain), chain), 0, atol=1e-5)


@pytest.mark.parametrize("by_position", [False, True])
def test_inconsistent_target_raises(by_position):
    theta = np.zeros((4, 2)), np.zeros((3, 2, 2) if by_position else (2, 2))
    unary, _ = make_vertex(np.array([0, 1, 0, 1]), 2, by_position)
    # These counts have the right sums, and belong to another sequence.
    _, pairs = make_vertex(np.array([0, 0, 1, 1]), 2, by_position)
    for mismatched in (pairs, 0 * pairs):
        with pytest.raises(ValueError, match="must match its tags"):
            fy.fy_loss(theta, (unary, mismatched), fy.Chain())
    for tags in ([0, 1, 2, 0], [0, -1, 0, 0]):
        with pytest.raises(ValueError, match="label"):
            fy.fy_loss(theta, tags, fy.Chain())


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("offsets", [(1e12, 0), (0, -1e12), (-1e12, 1e12)])
def test_results_are_invariant_to_common_offsets(by_position, offsets):
    theta, chain, tags = make_ragged_batch(by_position)
    shifted = tuple(part + offset for part, offset in zip(theta, offsets))
    theta = tuple(part - offset for part, offset in zip(shifted, offsets))
    assert_allclose(fy.predict(shifted, chain)[0], fy.predict(theta, chain)[0], atol=1e-7)
    for cost in (None, "hamming"):
        expected = fy.fy_loss(theta, tags, chain, cost=cost)
        assert_allclose(fy.fy_loss(shifted, tags, chain, cost=cost), expected, atol=1e-8)


@pytest.mark.parametrize("by_position", [False, True])
def test_decode_excludes_forbidden_transitions(by_position):
    theta, chain, _ = make_ragged_batch(by_position)
    mu = fy.predict(theta, chain)
    tags, pairs = fy.decode(mu, chain)
    assert pairs.shape == mu[1].shape
    assert_allclose((tags * mu[0]).sum(axis=-1), mu[0].max(axis=-1))
    theta[1][..., np.arange(3), np.arange(3)] = -INF
    assert not np.trace(fy.decode(mu, chain, theta)[1], axis1=-2, axis2=-1).any()


def test_warm_start_requires_same_mask():
    theta, chain, _ = make_ragged_batch(False)
    solution, instance = fy.frank_wolfe(theta, chain), (theta[0][3], theta[1])
    resumed = fy.frank_wolfe(instance, fy.Chain(mask=chain.mask[3]), warm_start=solution[3])
    assert_allclose(resumed.mu[0], solution.mu[0][3], atol=1e-9)
    with pytest.raises(ValueError, match="another polytope"):
        fy.frank_wolfe(theta, fy.Chain(), warm_start=solution)
