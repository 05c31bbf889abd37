"""`LinearProgram`: optimality, argument forms, targets and errors."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, LinearConstraint
from scipy.sparse import csr_array

import fysolve as fy

SETS = np.array(list(itertools.product([0, 1], repeat=8)), float)
SUMS = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
ASSIGNMENTS = fy.LinearProgram((SUMS, 1, 1))
PERMUTATIONS = fy.Hull(np.eye(4)[list(itertools.permutations(range(4)))].reshape(24, 16))


def make_knapsack(weights):
    capacity = weights.sum() // 2
    program = fy.LinearProgram((weights, -np.inf, capacity), (0, 1), 1)
    return program, SETS[SETS @ weights <= capacity]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_nearly_tied_knapsack_is_optimal(scale):
    rng = np.random.default_rng(0)
    for _ in range(8):
        weights = rng.integers(1, 9, 8).astype(float)
        program, feasible = make_knapsack(weights)
        theta = scale * (weights + 1e-9 * rng.standard_normal(8))
        assert_array_equal(program(theta), feasible[np.argmax(feasible @ theta)])


@pytest.mark.parametrize("omega", [fy.Zero(), fy.SquaredL2(), fy.Tsallis(1.5), fy.Shannon()])
def test_gap_bounds_suboptimality(omega):
    rng = np.random.default_rng(1)
    weights = rng.integers(1, 9, 8).astype(float)
    program, feasible = make_knapsack(weights)
    theta = np.stack([rng.standard_normal(8), weights + 1e-8 * rng.standard_normal(8)])
    solution = fy.frank_wolfe(theta, program, omega)
    exact = fy.frank_wolfe(theta, fy.Hull(feasible), omega, tol=1e-12)
    assert solution.converged.all()
    assert (solution.gap <= 1e-9).all()
    assert (exact.value - solution.value <= solution.gap + 1e-14).all()


def test_vjp_at_tie_is_centering():
    g = np.random.default_rng(0).standard_normal((4, 4))
    centered = g - g.mean(axis=0) - g.mean(axis=1, keepdims=True) + g.mean()
    assert_allclose(fy.frank_wolfe(np.zeros(16), ASSIGNMENTS).vjp(g.ravel()), centered.ravel())


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(float).min])
def test_mask_does_not_increase_gap(mask):
    theta = np.random.default_rng(0).standard_normal((3, 16))
    theta[:, [0, 6, 7]] = -np.inf
    solution = fy.frank_wolfe(np.maximum(theta, mask), ASSIGNMENTS)
    assert_allclose(solution.mu, fy.predict(theta, PERMUTATIONS), atol=1e-9)
    assert (solution.gap <= 1e-9).all()
    assert not solution.mu[:, [0, 6, 7]].any()


def test_vertex_is_optimal_across_magnitudes():
    rng = np.random.default_rng(0)
    theta = rng.standard_normal((30, 16)) * rng.choice([1, 1, 1, 1e20, 1e100], (30, 16))
    theta[:, [1, 6, 11, 12]] = rng.standard_normal((30, 4))
    theta = np.minimum(theta, 5)
    assert_array_equal(ASSIGNMENTS(theta), PERMUTATIONS(theta))


def test_prediction_is_invariant_to_large_offset():
    theta = np.random.default_rng(0).integers(-64, 64, (2, 16)) / 64
    assert_allclose(
        fy.predict(theta + 1e12, ASSIGNMENTS), fy.predict(theta, PERMUTATIONS), atol=1e-9
    )


def test_small_coefficients_are_not_ignored():
    program = fy.LinearProgram(([[1e-12, 1e-12]], -np.inf, 1e-12), (0, 1))
    assert_array_equal(program([1, 2]), [0, 1])


def test_mixed_and_semi_continuous_variables():
    mixed = fy.LinearProgram(([[1, 1]], -np.inf, 2.5), integrality=[1, 0])
    assert_array_equal(mixed([2, 1]), [2, 0.5])
    semi = fy.LinearProgram(None, bounds=(2, 3), integrality=2)
    assert_array_equal(semi([1, -1, -np.inf]), [3, 0, 0])


def test_argument_forms_are_equivalent():
    a, b = [[1, 1, 0]], [[0, 1, 1]]
    forms = [
        LinearConstraint(a + b, ub=1),
        (a + b, -np.inf, 1),
        (csr_array(np.array(a + b)), -np.inf, [1, 1]),
        [LinearConstraint(a, ub=1), (b, -np.inf, 1)],
    ]
    programs = [fy.LinearProgram(form, Bounds(0, 1), True) for form in forms]
    programs.append(pickle.loads(pickle.dumps(programs[0])))
    assert len(set(programs)) == 1
    assert programs[0] != fy.LinearProgram(forms[0], (0, 2), 1)
    assert_array_equal(programs[-1]([2, 3, 2]), [1, 0, 1])
    three_blocks = fy.LinearProgram([(a, 0, 1), (b, 0, 1), ([[1, 0, 1]], 0, 1)])
    assert_array_equal(three_blocks([1, 1, 1]), [0.5, 0.5, 0.5])


@pytest.mark.parametrize("integrality", [0, 1])
@pytest.mark.parametrize(
    "constraints, bounds, theta, cause",
    [
        (([[1, 1]], 3, 4), (0, 1), [1, 1], "is infeasible"),
        (None, (1, 0), [1, 1], "is infeasible"),
        (([[1, -1]], 0, 1), None, [[-1, -1], [1, 1]], "instance 1: the program is unbounded"),
        (([[1, 1]], 2, 2), (0, 1), [1, -np.inf], "infeasible .* -inf"),
        (None, (1, 2), [1, -np.inf], "cannot be 0"),
        (None, (-1, 2), [1, -np.inf], "can be negative"),
        (([[1, 1]], 0, 1), None, [1, 2, 3], "3 scores"),
    ],
)
def test_infeasible_or_unbounded_program_raises(constraints, bounds, theta, cause, integrality):
    with pytest.raises(ValueError, match=cause):
        fy.predict(theta, fy.LinearProgram(constraints, bounds, integrality))


@pytest.mark.parametrize(
    "arguments",
    [
        (7,),
        (([[np.nan]], 0, 1),),
        (([[1, 1]], 0, 1), (0, [1, 1, 1])),
        (None, (0, np.nan)),
        (None, None, 4),
    ],
)
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match=r"constraints|bounds|integrality"):
        fy.LinearProgram(*arguments)


def test_variable_signs_are_inferred_from_constraints():
    simplex = fy.LinearProgram([(np.eye(3), 0, 1), (np.ones(3), 1, 1)], (-np.inf, np.inf))
    assert_allclose(fy.predict([0, 0, -np.inf], simplex, fy.Shannon()), [0.5, 0.5, 0], atol=1e-6)
    with pytest.raises(ValueError, match="negative"):
        fy.predict([9, 9], fy.LinearProgram(None, (-1, 1)), fy.Shannon())


def test_target_validation():
    theta = np.random.default_rng(0).standard_normal((2, 16)).astype(np.float32)
    assert_allclose(fy.fy_loss(theta, fy.predict(theta, ASSIGNMENTS), ASSIGNMENTS), 0, atol=1e-5)
    assert fy.fy_loss(np.zeros(16), np.eye(4).ravel(), ASSIGNMENTS, fy.Zero(), "hamming") == 8
    with pytest.raises(ValueError, match="violates a constraint"):
        fy.fy_loss(theta[0], np.zeros(16), ASSIGNMENTS)
    with pytest.raises(ValueError, match="0 and 1"):
        fy.fy_loss([0, 0], [1, 1], fy.LinearProgram(None, (0, 3), 1), cost="hamming")


@pytest.mark.parametrize("scale", [1, 1e5])
def test_mask_does_not_affect_cost_scaling(scale):
    theta = scale * np.random.default_rng(0).standard_normal((10, 16))
    theta[:, [0, 6, 7]] = -1e9
    assert (fy.frank_wolfe(theta, ASSIGNMENTS, fy.Zero()).gap <= 1e-11 * scale).all()
