"""`LinearProgram` on ill-conditioned programs, and in any units."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from tests.oracles.exact_programs import GENERATORS, check_vertex, draw_mixed


@pytest.mark.parametrize("draw_case", GENERATORS)
def test_random_programs_against_exact_arithmetic(draw_case):
    for seed in range(40):
        case = draw_case(np.random.default_rng(seed))
        check_vertex(case, case.build_oracle()(case.scores))


@pytest.mark.parametrize("seed", [438, 810])
def test_variables_fixed_at_zero_by_constraints(seed):
    case = draw_mixed(np.random.default_rng(seed))
    check_vertex(case, case.build_oracle()(case.scores))


def test_vertex_is_optimal_with_large_coefficients():
    matrix = [[2912292, 7900068, 4880958, 6414239], [135516, 7853121, 967851, 1203091]]
    oracle = fy.LinearProgram((matrix, -np.inf, [14207488, 2306458]), (0, 1), 1)
    assert_array_equal(oracle([0.914, 1.683, 2.685, 1.177]), [0, 0, 1, 1])


def test_vertex_is_optimal_with_small_coefficient():
    oracle = fy.LinearProgram(([[1, 1e-10]], -np.inf, 1), (0, [1, 1e12]))
    assert_allclose(oracle([1.0, 1.0]), [0, 1e10], rtol=1e-15)


@pytest.mark.parametrize("integrality", [2, 3])
@pytest.mark.parametrize("upper", [1e6, 1e12, np.inf])
def test_semicontinuous_variable_with_large_bound(upper, integrality):
    oracle = fy.LinearProgram(([[1, -2e5]], 0, 0), ([10, 0], [upper, 1]), [integrality, 1])
    assert_array_equal(
        oracle([[1.0, 1.0], [-1.0, 1.0], [-np.inf, 1.0]]), [[2e5, 1], [0, 0], [0, 0]]
    )


def test_semicontinuous_variables_without_implied_bounds():
    oracle = fy.LinearProgram(([[1, 1]], 3, np.inf), ([10, 4], np.inf), 2)
    assert_array_equal(oracle([[-1.0, -2.0], [-1.0, -3.0]]), [[0, 4], [10, 0]])
    negative = fy.LinearProgram(([[1, 1]], -6, np.inf), ([-9, -5], [-7, -2]), 2)
    assert_array_equal(negative([-2.0, -1.0]), [0, -5])


def test_decimal_weights_that_fill_the_capacity():
    subsets = np.array(list(itertools.product([0, 1], repeat=7)))
    rng = np.random.default_rng(0)
    for digit_count in [1, 2, 7, 11] * 5:
        weights, scores = rng.integers(1, 10**digit_count, 7), rng.uniform(1, 2, 7)
        capacity = weights[:4].sum() - rng.integers(2)
        scores[:4] += 9
        constraints = weights / 10**digit_count, -np.inf, capacity / 10**digit_count
        feasible = subsets[subsets @ weights <= capacity]
        expected = feasible[np.argmax(feasible @ scores)]
        assert_array_equal(fy.LinearProgram(constraints, (0, 1), 1)(scores), expected)


@pytest.mark.parametrize("capacity", [10**6 + 3, 10**9 + 7, 10**12 + 39])
def test_integers_with_wide_ranges(capacity):
    oracle = fy.LinearProgram(([[7, 11]], -np.inf, capacity), integrality=1)
    candidates = np.array([((capacity - 11 * y) // 7, y) for y in range(7)])
    expected = candidates[np.argmax(candidates @ [71, 110])]
    assert_array_equal(oracle([71.0, 110.0]), expected)


def test_infeasibility_by_one_unit_is_detected():
    weights = np.array([314159265358, 271828182845, 141421356237])
    total = weights[:2].sum() + 1
    with pytest.raises(ValueError, match="infeasible"):
        fy.LinearProgram((weights, total, total), (0, 1), 1)(np.ones(3))


def build_scaled_program(name, scale):
    rng = np.random.default_rng(0)
    if name == "transport":
        matrix = np.vstack([np.kron(np.eye(2), np.ones(3)), np.tile(np.eye(3), 2)])
        totals = scale * np.r_[rng.dirichlet(np.ones(2)), rng.dirichlet(np.ones(3))]
        return fy.LinearProgram((matrix, totals, totals))
    if name == "free":
        constraints = rng.normal(size=(30, 6)), -np.inf, scale * rng.uniform(1, 2, 30)
        return fy.LinearProgram(constraints, (-np.inf, np.inf))
    constraints = rng.uniform(1, 2, (2, 6)), -np.inf, 4 * scale
    return fy.LinearProgram(constraints, (0.4 * scale, scale), 2 * (name == "semicontinuous"))


@pytest.mark.parametrize("name", ["transport", "free", "box", "semicontinuous"])
@pytest.mark.parametrize("scale, score_scale", [(1e-8, 1), (1e8, 1), (1, 1e-8), (1e-8, 1e8)])
def test_relative_accuracy_does_not_depend_on_units(name, scale, score_scale):
    theta = np.random.default_rng(1).normal(size=(3, 6))
    expected = build_scaled_program(name, 1.0)(theta)
    oracle = build_scaled_program(name, scale)
    solution = fy.frank_wolfe(score_scale * theta, oracle, fy.Zero())
    assert_allclose(solution.mu / scale, expected, atol=1e-13)
    assert (solution.gap <= 1e-10 * scale * score_scale).all()


def test_rounded_totals_are_feasible():
    matrix = np.vstack([np.kron(np.eye(2), np.ones(2)), np.tile(np.eye(2), 2)])
    totals = np.array([0.333333333, 0.666666666, 0.5, 0.5])
    vertex = fy.LinearProgram((matrix, totals, totals))([1.0, 0, 0, 1])
    assert_allclose(vertex, [1 / 3, 0, 1 / 6, 1 / 2], atol=1e-8)


@pytest.mark.parametrize("seed", [1, 3, 19])
def test_nearly_equal_weights_with_an_equality(seed):
    """HiGHS cuts off these optima under a `mip_feasibility_tolerance` of 1e-9 or 1e-7."""
    rng = np.random.default_rng(seed)
    matrix = 10.0 ** rng.integers(7, 12) * rng.integers(1, 4, (2, 14)) + rng.integers(
        -9, 9, (2, 14)
    )
    high, scores = matrix @ rng.integers(0, 2, 14), rng.uniform(-0.5, 3, 14)
    subsets = np.array(list(itertools.product([0.0, 1.0], repeat=14)))
    feasible = subsets[(subsets @ matrix[0] == high[0]) & (subsets @ matrix[1] <= high[1])]
    oracle = fy.LinearProgram((matrix, [high[0], -np.inf], high), (0, 1), 1)
    assert_array_equal(oracle(scores), feasible[np.argmax(feasible @ scores)])
