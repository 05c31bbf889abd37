"""Random ill-conditioned programs, and their optima in exact rational arithmetic."""

import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import fysolve as fy


class Case(NamedTuple):
    matrix: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    integrality: np.ndarray
    scores: np.ndarray

    def build_oracle(self):
        constraints = self.matrix, self.low, self.high
        return fy.LinearProgram(constraints, (self.lower, self.upper), self.integrality)


def to_fractions(array):
    return np.frompyfunc(lambda x: Fraction(x) if np.isfinite(x) else x, 1, 1)(array.astype(float))


def solve_linear_system(matrix, rhs):
    """Solve by Gauss-Jordan elimination. Return None if `matrix` is singular."""
    rows = np.column_stack([matrix, rhs])
    for k in range(len(rows)):
        pivots = k + np.flatnonzero(rows[k:, k])
        if not pivots.size:
            return None
        rows[[k, pivots[0]]] = rows[[pivots[0], k]]
        pivot_row = rows[k] / rows[k, k]
        rows = rows - np.outer(rows[:, k], pivot_row)
        rows[k] = pivot_row
    return rows[:, -1]


def enumerate_points(case):
    """Yield every basic feasible solution, for every value of the integer variables."""
    matrix, low, high, lower, upper = map(to_fractions, case[:5])
    choices = []
    for code, start, stop in zip(case.integrality.tolist(), lower, upper):
        values = range(int(start), int(stop) + 1) if code % 2 else [start, stop, None]
        choices.append([x for x in (*values, *[0] * (code >= 2)) if x not in (-np.inf, np.inf)])
    sides = [(i, b) for i in range(len(low)) for b in {low[i], high[i]} - {-np.inf, np.inf}]
    for choice in itertools.product(*choices):
        basic = [j for j, value in enumerate(choice) if value is None]
        for active in itertools.combinations(sides, len(basic)):
            x = np.array([Fraction(value or 0) for value in choice])
            if basic:
                rows, rhs = map(list, zip(*active))
                values = solve_linear_system(matrix[rows][:, basic], rhs - matrix[rows] @ x)
                if values is None or (values < lower[basic]).any() or (values > upper[basic]).any():
                    continue
                x[basic] = values
            activity = matrix @ x
            if (low <= activity).all() and (activity <= high).all():
                yield x


def compute_optimum(case):
    scores = to_fractions(case.scores)
    return max(enumerate_points(case), key=lambda x: scores @ x).astype(float)


def draw_coefficients(rng, shape):
    """Draw signed integers of 5 to 12 digits: uniform, nearly equal, or of mixed lengths."""
    digits, kind = rng.integers(5, 13), rng.integers(4)
    matrix = rng.integers(1, 10**digits, shape).astype(float)
    if kind == 0:
        matrix = 10.0 ** (digits - 1) * rng.integers(1, 4, shape) + rng.integers(-9, 9, shape)
    if kind == 1:
        matrix = np.ceil(matrix / 10.0 ** rng.integers(0, digits, shape))
    return matrix * (rng.choice([-1, 1], shape) if rng.random() < 0.3 else 1)


def draw_case(rng, lower, upper, integrality, row_count=2):
    """Draw a feasible program whose capacities are at or just below the weight of a point."""
    matrix = draw_coefficients(rng, (row_count, len(lower)))
    point = rng.integers(lower, upper + 1)
    high = matrix @ point - rng.choice([0, 0, 1, 2, 30], row_count)
    low = np.full(row_count, -np.inf)
    feasible_point = np.where(integrality >= 2, 0, lower)
    if rng.random() < 0.25:
        feasible_point, low[0], high[0] = point, matrix[0] @ point, matrix[0] @ point
    high = np.maximum(high, matrix @ feasible_point)
    scores = rng.uniform(-0.5, 3, len(lower)) + 2 * (point > lower) * rng.integers(2)
    if rng.random() < 0.3:
        matrix, low, high = -matrix, -high, -low
    scale = 2.0 ** rng.choice([0, 0, -20, -70, 30], row_count)
    constraints = matrix * scale[:, None], low * scale, high * scale
    return Case(*constraints, lower * 1.0, upper * 1.0, integrality, scores)


def scale_continuous_columns(rng, case):
    scales = np.where(case.integrality % 2, 1, 2.0 ** rng.integers(-30, 31, len(case.lower)))
    return case._replace(
        matrix=case.matrix / scales,
        lower=case.lower * scales,
        upper=case.upper * scales,
        scores=case.scores / scales,
    )


def draw_binary(rng):
    ones = np.ones(rng.integers(4, 9), int)
    return draw_case(rng, 0 * ones, ones, ones, rng.integers(1, 4))


def draw_integer(rng):
    return draw_case(rng, rng.integers(-2, 1, 4), rng.integers(1, 4, 4), np.ones(4, int))


def draw_continuous(rng):
    case = draw_case(rng, rng.integers(-1, 1, 4), rng.integers(1, 4, 4), np.zeros(4, int))
    return scale_continuous_columns(rng, case)


def draw_mixed(rng):
    case = draw_case(rng, np.zeros(5, int), rng.integers(1, 3, 5), np.array([1, 1, 1, 0, 0]))
    return scale_continuous_columns(rng, case)


def draw_semicontinuous(rng):
    integrality = np.array([2, 3, *rng.integers(4, size=2)])
    case = draw_case(rng, rng.integers(1, 3, 4), rng.integers(2, 4, 4), integrality)
    return scale_continuous_columns(rng, case)


def draw_big_m(rng):
    """Draw two flows with fixed charges, a shared capacity, and loose or infinite bounds."""
    big_m, capacity = 10.0 ** rng.integers(3, 13), rng.uniform(1, 9) * 10.0 ** rng.integers(-3, 7)
    matrix = np.array([[1, 0, -big_m, 0], [0, 1, 0, -big_m], [*rng.uniform(1, 2, 2), 0, 0]])
    upper = np.array([*rng.choice([np.inf, 1e15, 1e9, capacity / 3], 2), 1, 1])
    lower = np.array([*(upper[:2].clip(0, capacity) * rng.uniform(0, 1, 2)), 0, 0])
    integrality = np.array([*rng.choice([0, 2], 2), 1, 1])
    scores = np.r_[rng.uniform(1, 2, 2), -capacity * rng.uniform(0, 1, 2)]
    constraints = matrix, np.full(3, -np.inf), np.array([0, 0, capacity])
    return Case(*constraints, lower * (integrality == 2), upper, integrality, scores)


def draw_loose_bounds(rng):
    """Draw a simplex of any size, inside bounds that are up to 1e15 times larger."""
    size = 10.0 ** rng.integers(-8, 9)
    matrix = rng.normal(size=(4, 3))
    matrix[3] = -rng.uniform(1, 2, 3) @ matrix[:3]
    high = size * rng.uniform(0, 1, 4) * (rng.random(4) < 0.8)
    upper = size * rng.choice([1, 1e3, 1e9, 1e15, np.inf], rng.choice([1, 3])) * np.ones(3)
    upper[upper >= 1e20] = np.inf
    constraints = matrix, np.full(4, -np.inf), high
    return Case(*constraints, -upper, upper, np.zeros(3, int), rng.normal(size=3))


GENERATORS = [
    draw_binary,
    draw_integer,
    draw_continuous,
    draw_mixed,
    draw_semicontinuous,
    draw_big_m,
    draw_loose_bounds,
]


def check_vertex(case, vertex):
    """Assert that `vertex` is feasible, and scores no less than the exact optimum."""
    is_integer = case.integrality % 2 == 1
    assert (vertex % 1 == 0)[is_integer].all()
    is_inside = (case.lower <= vertex) & (vertex <= case.upper)
    assert (is_inside | ((case.integrality >= 2) & (vertex == 0))).all()
    activity = to_fractions(case.matrix) @ to_fractions(vertex)
    tolerance = 0 if is_integer.all() else 2e-13 * (np.abs(case.matrix) @ np.abs(vertex))
    assert (activity <= case.high + tolerance).all()
    assert (activity >= case.low - tolerance).all()
    expected = compute_optimum(case)
    magnitude = np.abs(case.scores) @ (np.abs(expected) + np.abs(vertex))
    assert case.scores @ (expected - vertex) <= 1e-9 * magnitude, (vertex, expected)
