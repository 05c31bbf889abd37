"""Reformulations that make a program safe for HiGHS's absolute tolerances."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from fysolve.arrays import EPS, Floats, Ints
from fysolve.oracles.milp.program import Program

# Scaling leaves magnitudes between these powers of two unchanged.
_COLUMN_EXPONENTS, _ROW_EXPONENTS = (0, 8), (1, 10)
# The largest ratio between a variable's bound, or a row's right-hand side, and its scale.
_MAX_RATIO = 2.0**20
_MAX_ESTIMATION_ROUNDS = 8
# Relative to a row's largest coefficient. The margin is far above HiGHS's feasibility tolerance,
# and is not a round number, so that no integer point is likely to lie on the relaxed boundary.
_INTEGER_ROW_MARGIN, _MIN_COEFFICIENT = 1.37e-5, 2.0**-16
# HiGHS's tolerances cannot hide a violation of 1 in a row of integers below this.
_MAX_SAFE_COEFFICIENT = 2**16
_DIGIT_BITS = 10


def build_relaxation(program: Program) -> tuple[Program, Floats]:
    """Return a well-scaled relaxation without semi-continuous variables, and `column_scales`.

    Its leading variables are `x / column_scales`. All scales are powers of two, and so are exact.
    """
    variable_count = len(program.lower)
    if program.integrality.any():
        program = _tighten_big_coefficients(_add_indicators(program))
    program = _tighten_loose_bounds(program)
    is_fixed = program.lower == program.upper
    offsets = program.matrix @ np.where(is_fixed, program.lower, 0)
    fixed_magnitudes = program.absolute_matrix @ np.where(is_fixed, np.abs(program.lower), 0)
    matrix = program.matrix.copy()
    matrix.data[is_fixed[matrix.indices]] = 0
    matrix.eliminate_zeros()
    is_integer_row = program.is_integer_row
    program = replace(
        program, matrix=matrix, low=program.low - offsets, high=program.high - offsets
    )

    column_scales = _compute_scales(_estimate_magnitudes(program), _COLUMN_EXPONENTS)
    column_scales[program.is_integer] = 1
    data = matrix.data * column_scales[matrix.indices]
    row_magnitudes = _compute_row_maxima(program, np.abs(data))
    sides = np.minimum(np.abs(program.low), np.abs(program.high))
    sides[np.isinf(sides)] = 0
    row_magnitudes = np.maximum(row_magnitudes, np.maximum(sides, fixed_magnitudes) / _MAX_RATIO)

    # Small coefficients of integer variables move into a margin, as HiGHS would mishandle them.
    is_safe = program.is_integral_row & (row_magnitudes < _MAX_SAFE_COEFFICIENT)
    is_relaxed = is_integer_row & ~is_safe
    rows, ranges = program.entry_rows, np.abs(program.box).max(axis=0)[matrix.indices]
    is_dropped = is_relaxed[rows] & (np.abs(data) < _MIN_COEFFICIENT * row_magnitudes[rows])
    is_dropped &= np.isfinite(ranges)
    margins = program.sum_by_row(np.abs(data) * np.where(is_dropped, ranges, 0))
    margins += is_relaxed * _INTEGER_ROW_MARGIN * row_magnitudes
    data[is_dropped] = 0
    low, high = program.low - margins, program.high + margins
    is_rounded, rounding = is_integer_row & is_safe, 8 * EPS * np.maximum(sides, fixed_magnitudes)
    low = np.where(is_rounded, np.ceil(low - rounding), low)
    high = np.where(is_rounded, np.floor(high + rounding), high)

    row_scales = _compute_scales(row_magnitudes, _ROW_EXPONENTS)
    scaled_matrix = matrix.copy()
    scaled_matrix.data = data / row_scales[rows]
    scaled_matrix.eliminate_zeros()
    lower, upper = program.lower / column_scales, program.upper / column_scales
    relaxation = Program(
        scaled_matrix, low / row_scales, high / row_scales, lower, upper, program.integrality
    )
    return relaxation, column_scales[:variable_count]


def _tighten_loose_bounds(program: Program) -> Program:
    """Fix the variables that the rows fix, and shrink finite bounds that scaling would inflate."""
    lower, upper = program.implied_box
    magnitudes = np.maximum(np.abs(lower), np.abs(upper))
    # The factor 2 keeps a new bound inactive, so that its rounding cannot move a vertex.
    bounds = np.array(program.box)
    is_loose = np.isfinite(bounds) & (np.abs(bounds) > _MAX_RATIO * magnitudes)
    bounds = np.where(is_loose, bounds.clip(-2 * magnitudes, 2 * magnitudes), bounds)
    lower, upper = np.where(lower == upper, lower, bounds)
    return replace(program, lower=lower, upper=upper)


def _compute_scales(magnitudes: Floats, exponent_range: tuple[int, int]) -> Floats:
    exponents = np.frexp(np.where(magnitudes > 0, magnitudes, 1))[1]
    return np.ldexp(1.0, exponents - exponents.clip(*exponent_range))


def _compute_row_maxima(program: Program, entries: Floats) -> Floats:
    maxima = np.zeros(len(program.low))
    np.maximum.at(maxima, program.entry_rows, entries)
    return maxima


def _compute_medians(groups: Ints, values: Floats, group_count: int) -> Floats:
    """Return the lower median of each group's positive values, or 0 if it has none."""
    groups, values = groups[values > 0], values[values > 0]
    counts, medians = np.bincount(groups, minlength=group_count), np.zeros(group_count)
    indices = (counts.cumsum() - counts + (counts - 1) // 2)[counts > 0]
    medians[counts > 0] = values[np.lexsort((values, groups))[indices]]
    return medians


def _estimate_magnitudes(program: Program) -> Floats:
    """Estimate the typical absolute value of each variable at a vertex."""

    def get_finite_maximum(pair: tuple[Floats, Floats]) -> Floats:
        return np.abs(pair).max(axis=0, where=np.isfinite(pair), initial=0)

    def estimate_from_rows(row_magnitudes: Floats) -> Floats:
        return _compute_medians(columns, row_magnitudes[program.entry_rows] / data, len(ranges))

    columns, data = program.matrix.indices, program.absolute_matrix.data
    lower, upper = program.implied_box
    ranges = np.maximum(np.abs(lower), np.abs(upper))
    magnitudes = estimate_from_rows(get_finite_maximum((program.low, program.high)))
    magnitudes = np.where(magnitudes > 0, magnitudes, get_finite_maximum((lower, upper)))
    # A bound may be far looser than the rows, which propagation does not always detect.
    magnitudes = np.maximum(magnitudes, np.maximum(lower, -upper))
    magnitudes = np.where(ranges < np.inf, magnitudes.clip(ranges / _MAX_RATIO, ranges), magnitudes)
    for _ in range(_MAX_ESTIMATION_ROUNDS):
        if magnitudes.all():
            return magnitudes
        estimates = estimate_from_rows(_compute_row_maxima(program, data * magnitudes[columns]))
        if not estimates[magnitudes == 0].any():
            break
        magnitudes = np.where(magnitudes > 0, magnitudes, estimates)
    default = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 1.0
    return np.where(magnitudes > 0, magnitudes, default)


def _extend_program(
    program: Program, rows: Any, high: Floats, lower: Floats, upper: Floats
) -> Program:
    """Append integer variables between `lower` and `upper`, and the constraints `rows ≤ high`."""
    from scipy.sparse import csr_array, hstack, vstack

    padding = csr_array((len(program.low), len(lower)))
    matrix = csr_array(vstack([hstack([program.matrix, padding]), rows]))
    matrix.eliminate_zeros()
    return Program(
        matrix,
        np.r_[program.low, np.full(len(high), -np.inf)],
        np.r_[program.high, high],
        np.r_[program.lower, lower],
        np.r_[program.upper, upper],
        np.r_[program.integrality, np.ones(len(lower), np.int64)],
    )


def _add_indicators(program: Program) -> Program:
    """Write a semi-continuous x as `lower · z ≤ x ≤ upper · z`, with a binary z.

    HiGHS's own semi-continuous variables cap `upper` at 1e5. An infinite side is left out.
    """
    from scipy.sparse import csr_array, diags_array, eye_array, hstack, vstack

    implied_lower, implied_upper = program.implied_box
    lower = np.where(program.is_integer, implied_lower, program.box[0])
    upper = np.where(program.is_integer, implied_upper, program.box[1])
    relaxed = replace(program, lower=lower, upper=upper, integrality=program.integrality % 2)
    columns = np.flatnonzero(program.is_semicontinuous)
    if not columns.size:
        return relaxed
    # Implied bounds are loosened, so that their rounding cannot move a vertex.
    active_lower = np.maximum(program.lower, implied_lower - np.abs(implied_lower))[columns]
    active_upper = np.minimum(program.upper, implied_upper + np.abs(implied_upper))[columns]
    selection = eye_array(len(lower), format="csr")[columns]
    lower_rows = hstack([-selection, diags_array(active_lower)])
    upper_rows = hstack([selection, diags_array(-active_upper)])
    is_finite = np.isfinite(np.r_[active_lower, active_upper])
    rows = csr_array(vstack([lower_rows, upper_rows]))[np.flatnonzero(is_finite)]
    zeros = np.zeros(len(columns))
    return _extend_program(relaxed, rows, np.zeros(rows.shape[0]), zeros, zeros + 1)


def _tighten_big_coefficients(program: Program) -> Program:
    """Reduce big-M coefficients of integer variables. The feasible set does not change.

    If a one-sided row can be violated by at most `excess`, then one step of an integer variable
    with a larger coefficient satisfies it, whatever that coefficient is.
    """
    matrix, rows, columns = program.matrix.copy(), program.entry_rows, program.matrix.indices
    lower, upper = program.implied_box
    signs = np.where(program.high < np.inf, 1.0, -1.0)
    data, limits = signs[rows] * matrix.data, np.where(signs > 0, program.high, -program.low)
    extremes = np.where(data > 0, upper[columns], lower[columns])
    is_candidate = np.isinf(program.low) != np.isinf(program.high)
    is_candidate &= program.sum_by_row(np.isinf(extremes)) == 0
    extremes[np.isinf(extremes)] = 0
    rounding = 16 * EPS * program.sum_by_row(np.abs(data * extremes))
    excess = program.sum_by_row(data * extremes) + rounding - limits
    is_candidate &= excess > 0
    reduced = np.ldexp(2.0, np.frexp(np.where(is_candidate, excess, 1))[1])[rows]
    is_big = is_candidate[rows] & program.is_integer[columns] & (np.abs(data) > 16 * reduced)
    # The argument needs HiGHS to enforce the bound, so it must not be merely implied.
    is_big &= extremes == np.where(data > 0, program.upper[columns], program.lower[columns])
    if not is_big.any():
        return program
    new_data = np.where(is_big, np.copysign(reduced, data), data)
    limits = limits - program.sum_by_row(is_big * data * extremes)
    limits += program.sum_by_row(is_big * new_data * extremes)
    # The subtraction may cancel, and the row must stay a relaxation.
    limits += 4 * EPS * program.sum_by_row(is_big * np.abs(data * extremes))
    matrix.data = signs[rows] * new_data
    low, high = np.where(signs > 0, program.low, -limits), np.where(signs > 0, limits, program.high)
    return replace(program, matrix=matrix, low=low, high=high)


def add_exact_row(relaxation: Program, program: Program, row: int, sign: int) -> Program:
    """Enforce the upper (`sign=1`) or lower (`sign=-1`) side of an integer row exactly.

    As in multi-precision arithmetic, each digit k of the coefficients a and the right-hand side b
    gets a row `a[k] @ x + carry[k - 1] - base * carry[k] ≤ b[k]`, with integer carries. All its
    coefficients are small integers, so no violation is within HiGHS's tolerances.
    """
    from scipy.sparse import lil_array

    span = slice(*program.matrix.indptr[row : row + 2])
    columns, data = program.matrix.indices[span], sign * program.matrix.data[span]
    lower, upper = relaxation.lower[columns], relaxation.upper[columns]
    limit = program.high[row] if sign > 0 else -program.low[row]
    if not program.is_integral_row[row]:
        # Allow for the representation error of decimal data.
        data = data - 2 * EPS * np.abs(data) * ((lower >= 0) * 1.0 - (upper <= 0))
    if not program.is_integral_row[row] or limit % 1:
        limit += 2 * EPS * abs(limit)
    fractions = [Fraction(value) for value in data.tolist()]
    denominator = max((value.denominator for value in fractions), default=1)
    integers = [math.floor(value * denominator) for value in (*fractions, Fraction(limit))]
    base = 2**_DIGIT_BITS
    carry_count = max(abs(value) for value in (1, *integers[:-1])).bit_length() // _DIGIT_BITS
    first_carry = len(relaxation.lower)
    rows: Any = lil_array((carry_count + 1, first_carry + carry_count))
    high = np.empty(carry_count + 1)
    for k in range(carry_count):
        digits = [(value + base // 2) % base - base // 2 for value in integers]
        integers = [(value - digit) // base for value, digit in zip(integers, digits)]
        rows[k, columns], high[k] = digits[:-1], digits[-1]
        rows[k, first_carry + k], rows[k + 1, first_carry + k] = -base, 1
    rows[carry_count, columns], high[carry_count] = integers[:-1], integers[-1]
    carry_bounds = np.full(carry_count, np.maximum(np.abs(lower), np.abs(upper)).sum() + 2)
    return _extend_program(relaxation, rows, high, -carry_bounds, carry_bounds)
