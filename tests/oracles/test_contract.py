"""The contract of every oracle, tested against enumeration of small cases."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import fysolve as fy
from tests.polytope_cases import POLYTOPES, generate_cases, select_polytopes


@pytest.fixture(params=POLYTOPES)
def cases(request):
    return generate_cases(request.param)


def parametrize_cases(predicate):
    """Run a test once for each polytope that has cases that satisfy `predicate`, on those cases."""
    return pytest.mark.parametrize(
        "draw_cases",
        [
            pytest.param(partial(generate_cases, name, predicate=predicate), id=name)
            for name in select_polytopes(predicate)
        ],
    )


def can_forbid_every_vertex(case):
    return case.first.min() >= 0 and case.first.reshape(len(case.first), -1).any(axis=1).all()


def removes_shared_offsets(case):
    sums = case.first.reshape(len(case.first), -1).sum(axis=1)
    return not np.ptp(sums) and not isinstance(
        case.oracle, fy.Oracle | fy.Hull | fy.LinearProgram | fy.Path
    )


def get_first(point):
    return point[0] if isinstance(point, tuple) else point


def replace_first(case, theta, part):
    return case.pack([part, *case.unpack(theta)[1:]])


def stack_batch(case, thetas, shape):
    """Return a batch of first parts, which shares the other parts of the first instance."""
    part = np.reshape([get_first(theta) for theta in thetas], shape + case.first.shape[1:])
    linear_parts = [
        x if x.ndim == 2 else x[(None,) * len(shape)] for x in case.unpack(thetas[0])[1:]
    ]
    return case.pack([part, *linear_parts])


def assert_optimal(case, theta, vertex):
    assert case.has_vertex(vertex)
    scores = case.compute_vertex_scores(theta)
    actual = scores[np.abs(case.flat - case.flatten(vertex)).sum(axis=1).argmin()]
    assert actual >= scores.max() - 1e-11 * (1 + abs(scores.max()))


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("mask", [None, -np.inf, -1e9, np.finfo(float).min])
def test_vertex_is_optimal_and_deterministic(cases, ties, mask):
    for case, rng in cases:
        theta = case.draw_scores(rng, ties=ties, mask=mask)
        vertex = case.oracle(theta)
        assert_optimal(case, theta, vertex)
        np.testing.assert_array_equal(case.flatten(case.oracle(theta)), case.flatten(vertex))


def test_batch_matches_single_instances(cases):
    for case, rng in cases[:3]:
        thetas = [case.draw_scores(rng, ties=i % 2) for i in range(6)]
        batch = stack_batch(case, thetas, (2, 3))
        vertices, solutions = case.oracle(batch), fy.frank_wolfe(batch, case.oracle)
        for theta, index in zip(thetas, np.ndindex(2, 3)):
            theta = replace_first(case, thetas[0], get_first(theta))
            selected = case.pack([part[index] for part in case.unpack(vertices)])
            np.testing.assert_array_equal(case.flatten(selected), case.flatten(case.oracle(theta)))
            single = fy.frank_wolfe(theta, case.oracle)
            np.testing.assert_array_equal(get_first(solutions[index].mu), get_first(single.mu))


def test_empty_batch_gives_empty_results(cases):
    case, rng = cases[0]
    batch = stack_batch(case, [case.draw_scores(rng)], (1,))
    batch = replace_first(case, batch, get_first(batch)[:0])
    for omega in (fy.SquaredL2(), fy.Norm(2), fy.Zero()):
        solution = fy.frank_wolfe(batch, case.oracle, omega)
        mu, vjp = fy.predict_and_vjp(batch, case.oracle, omega)
        for result in (case.oracle(batch), solution.mu, solution.vjp(mu), mu, vjp(mu)):
            assert get_first(result).shape == get_first(batch).shape
        assert fy.fy_loss(batch, mu, case.oracle, omega).shape == solution.gap.shape == (0,)


def test_pickle_round_trip_uses_public_name(cases):
    for case, rng in cases[:3]:
        serialized, theta = pickle.dumps(case.oracle), case.draw_scores(rng)
        assert b"fysolve.oracles" not in serialized
        for restored in (pickle.loads(serialized), copy.deepcopy(case.oracle)):
            np.testing.assert_array_equal(get_first(restored(theta)), get_first(case.oracle(theta)))
            if not isinstance(restored, fy.Oracle):
                assert restored == case.oracle and hash(restored) == hash(case.oracle)
        with pytest.raises(AttributeError, match="immutable"):
            case.oracle.ndim = 3


@pytest.mark.parametrize(
    "convert, dtype",
    [
        (lambda x: np.asfortranarray(x), np.float64),
        (lambda x: np.repeat(x, 2, axis=-1)[..., ::2], np.float64),
        (lambda x: x.astype(">f8"), np.float64),
        (lambda x: x.astype(np.int16), np.float64),
        (lambda x: x.astype(np.float32), np.float32),
        (lambda x: x.astype(np.float16), np.float32),
    ],
)
def test_any_layout_is_accepted_and_not_modified(cases, convert, dtype):
    for case, rng in cases[:2]:
        theta = case.draw_scores(rng, ties=True)
        parts = [convert(part) for part in case.unpack(theta)]
        for part in parts:
            part.flags.writeable = False
        mu = get_first(fy.predict(case.pack(parts), case.oracle))
        assert mu.dtype == dtype
        assert get_first(fy.frank_wolfe(case.pack(parts), case.oracle).mu).dtype == np.float64
        np.testing.assert_allclose(mu, get_first(fy.predict(theta, case.oracle)), atol=2e-6)
        np.testing.assert_array_equal(case.flatten(case.pack(parts)), case.flatten(theta))


@pytest.mark.parametrize("value, cause", [(np.nan, "NaN"), (np.inf, r"\+inf")])
@parametrize_cases(lambda case: case.first.any())
def test_non_finite_score_error_names_instance_and_cause(draw_cases, value, cause):
    for case, rng in draw_cases():
        batch = stack_batch(case, [case.draw_scores(rng) for _ in range(3)], (3,))
        get_first(batch)[1].flat[case.first.any(axis=0).argmax()] = value
        for call in (lambda theta, oracle: oracle(theta), fy.frank_wolfe, fy.predict):
            with pytest.raises(ValueError, match=f"instance 1.*{cause}"):
                call(batch, case.oracle)


def test_complex_scores_raise(cases):
    case, rng = cases[0]
    theta = case.draw_scores(rng)
    with pytest.raises(TypeError, match="real"):
        case.oracle(replace_first(case, theta, get_first(theta) + 0j))


@parametrize_cases(can_forbid_every_vertex)
def test_forbidding_every_vertex_raises(draw_cases):
    for case, rng in draw_cases():
        theta = replace_first(case, case.draw_scores(rng), np.full(case.first.shape[1:], -np.inf))
        for call in (lambda theta, oracle: oracle(theta), fy.frank_wolfe, fy.predict):
            with pytest.raises(ValueError, match="instance"):
                call(theta, case.oracle)


@parametrize_cases(lambda case: case.padding is not None and case.padding.any())
def test_padding_is_never_read(draw_cases):
    for case, rng in draw_cases():
        theta = case.draw_scores(rng)
        with_nan = replace_first(case, theta, np.where(case.padding, np.nan, get_first(theta)))
        mu, vjp = fy.predict_and_vjp(with_nan, case.oracle)
        np.testing.assert_array_equal(get_first(mu), get_first(fy.predict(theta, case.oracle)))
        assert not get_first(mu)[case.padding].any()
        assert not get_first(vjp(replace_first(case, mu, get_first(with_nan))))[case.padding].any()


@parametrize_cases(removes_shared_offsets)
def test_prediction_is_invariant_to_shared_offset(draw_cases):
    for case, rng in draw_cases():
        theta = case.unflatten(np.round(case.flatten(case.draw_scores(rng)) * 64) / 64)
        shifted = replace_first(case, theta, get_first(theta) + 2.0**40)
        expected = get_first(fy.predict(theta, case.oracle))
        np.testing.assert_allclose(get_first(fy.predict(shifted, case.oracle)), expected, atol=1e-8)
        np.testing.assert_allclose(
            get_first(fy.frank_wolfe(shifted, case.oracle).mu), expected, atol=1e-8
        )


@parametrize_cases(lambda case: case.is_binary and not isinstance(case.oracle, fy.Permutahedron))
def test_decode_minimizes_expected_hamming_distance(draw_cases):
    for case, rng in draw_cases():
        theta = case.draw_scores(rng, 0.3, mask=-np.inf)
        solution = fy.frank_wolfe(theta, case.oracle)
        active_vertices = get_first(solution.vertices)
        distances = np.array(
            [
                np.abs(active_vertices - v).reshape(len(active_vertices), -1).sum(1)
                for v in case.first
            ]
        )
        expected = distances @ solution.weights
        for mask_scores, allowed in (
            (None, slice(None)),
            (theta, case.compute_vertex_scores(theta) > -np.inf),
        ):
            vertex = fy.decode(solution.mu, case.oracle, mask_scores)
            is_selected = (case.flat[allowed] == case.flatten(vertex)).all(axis=1)
            assert expected[allowed][is_selected][0] <= expected[allowed].min() + 1e-12
