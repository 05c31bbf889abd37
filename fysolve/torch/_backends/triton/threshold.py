"""The threshold of entmax for a tile of rows, with no sort.

With b = α − 1, entmax is p = w^(1/b), where w = max(b (x − τ), 0) and τ makes p sum to 1.

For α ≤ 2, w = base + b (x − max x) − high − low. Two floats hold the threshold, so that many
scores just above it keep their sum. `base` is 1 for small b, where p depends on w − 1, and else 0.

For α > 2, p has an infinite slope at τ, which no float can hold. There w = q^b + b (x − anchor),
where `anchor` is the least score in the support and q is its probability.
"""

import triton
import triton.language as tl

from fysolve.torch._backends.triton.elementary import INF, expm1, log1p, reduce_any
from fysolve.torch._backends.triton.rows import (
    CONCAVE,
    CONVEX,
    ENTMAX15,
    MAX_POWER,
    PER_ROW,
    SOFTMAX,
    SPARSEMAX,
    accumulate,
    get_loop_end,
    load_block,
    locate_block,
    max_rows,
    min_rows,
    sum_rows,
)

_TOLERANCE = tl.constexpr(5e-7)  # on |Σp − 1|, before a last step that reduces it further
_MAX_NEWTON_STEPS = tl.constexpr(64)
_MAX_BACKWARD_STEPS = tl.constexpr(2)


@triton.jit
def load_scores(rows, mask_rows, start, COLUMNS: tl.constexpr):
    """A block of scores, with -inf where it is masked or padded."""
    x = load_block(rows, start, -INF, COLUMNS)
    if mask_rows is not None:
        pointers, in_bounds = locate_block(mask_rows, start, COLUMNS)
        x = tl.where(tl.load(pointers, in_bounds, 0) != 0, x, -INF)
    return x


@triton.jit
def get_scores(rows, mask_rows, first_block, start, STREAMED: tl.constexpr):
    if STREAMED:
        return load_scores(rows, mask_rows, start, first_block.shape[1])
    else:
        return first_block


@triton.jit
def get_base(b, KIND: tl.constexpr):
    return tl.where(b < 0.125, 1.0, 0.0) if KIND != CONCAVE else tl.zeros_like(b)


@triton.jit
def _evaluate_convex(x, b, top, high, low, KIND: tl.constexpr):
    base, z = get_base(b, KIND), x - top
    u = tl.fma(b, z, -high) - low
    w = tl.maximum(base + u if KIND >= CONVEX else u, 0.0)
    # Near 1, w − 1 has digits that w lacks.
    w_minus_one = tl.fma(b, z, -(high + (1.0 - base))) - low
    log_p = (tl.log(w) + tl.where(w > 0.5, (w_minus_one - (w - 1.0)) / w, 0.0)) * (1.0 / b)
    if KIND == SPARSEMAX:
        p, derivative = w, tl.where(u > 0, 1.0, 0.0)
    elif KIND == ENTMAX15:
        p, derivative = w * w, w
    else:
        p = tl.exp(log_p)
        derivative = tl.where(p > 0, p / w, 0.0)
    return p, derivative, w, u * (1.0 / b), log_p


@triton.jit
def _evaluate_concave(x, b, anchor, log_q):
    gap = x - anchor
    product = b * gap
    log_root = (tl.log(product) + tl.fma(b, gap, -product) / product) * (1.0 / b)
    log_root = tl.where(product > 1e-37, log_root, -INF)
    log_p = tl.maximum(log_q, log_root) + log1p(tl.exp(-b * tl.abs(log_q - log_root))) * (1.0 / b)
    log_p = tl.where(gap >= 0, tl.minimum(log_p, 0.0), -INF)
    derivative = tl.where(gap >= 0, tl.exp((1.0 - b) * log_p), 0.0)
    return tl.exp(log_p), derivative, tl.exp(b * log_p), gap + tl.exp(b * log_q) / b, log_p


@triton.jit
def evaluate_entmax(x, solution, KIND: tl.constexpr):
    """p, its derivative p / w in x at fixed τ, w, the margin x − τ − base / b, and log p.

    The compiler removes the results that a caller does not use.
    """
    b, top, high, low, anchor, log_q = solution
    if KIND == SOFTMAX:
        log_p = x - top - high
        p = tl.exp(x - top) * low
        return p, p, tl.full(x.shape, 1.0, tl.float32), log_p, log_p
    elif KIND == CONCAVE:
        return _evaluate_concave(x, b, anchor, log_q)
    elif KIND == PER_ROW:
        convex = _evaluate_convex(x, b, top, high, low, KIND)
        concave = _evaluate_concave(x, b, anchor, log_q)
        return (
            tl.where(b > 1, concave[0], convex[0]),
            tl.where(b > 1, concave[1], convex[1]),
            tl.where(b > 1, concave[2], convex[2]),
            tl.where(b > 1, concave[3], convex[3]),
            tl.where(b > 1, concave[4], convex[4]),
        )
    else:
        return _evaluate_convex(x, b, top, high, low, KIND)


@triton.jit
def _solve_convex(
    rows, mask_rows, block, b, top, high, low, is_active, KIND: tl.constexpr, STREAMED: tl.constexpr
):
    """Newton's method on (Σp)^b, which is convex in τ, from a lower bound on the threshold."""
    step_count, backward_step_count = 0, tl.zeros(b.shape, tl.int32)
    while reduce_any(is_active) & (step_count < _MAX_NEWTON_STEPS):
        masses, slopes = tl.zeros_like(block), tl.zeros_like(block)
        for start in range(0, get_loop_end(rows, STREAMED), block.shape[1]):
            x = get_scores(rows, mask_rows, block, start, STREAMED)
            terms = _evaluate_convex(x, b, top, high, low, KIND)
            masses = accumulate(masses, terms[0], STREAMED)
            slopes = accumulate(slopes, terms[1], STREAMED)
        mass, slope = sum_rows(masses), sum_rows(slopes)
        if KIND == SPARSEMAX:
            step = (mass - 1.0) / slope
        elif KIND == ENTMAX15:
            step = (mass - tl.sqrt(mass)) / slope
        else:
            step = -mass * expm1(-b * tl.log(mass)) / slope
        # The greatest score must stay in the support.
        step = tl.minimum(step, (get_base(b, KIND) - high - low) * 0.999999)
        # Rounding can overshoot. A backward step may add many ties, so it is never the last.
        backward_step_count += (mass < 1.0).to(tl.int32)
        continues = (tl.abs(mass - 1.0) > _TOLERANCE) & (backward_step_count <= _MAX_BACKWARD_STEPS)
        moves = is_active & (continues | (mass > 1.0))
        total = high + (low + step)
        low = tl.where(moves, (low + step) - (total - high), low)
        high = tl.where(moves, total, high)
        is_active &= continues
        step_count += 1
    return high, low


@triton.jit
def _find_anchor(rows, mask_rows, block, b, top, is_active, STREAMED: tl.constexpr):
    """The least score in the support, by bisection of the undecided scores [lower, upper]."""
    anchor, upper = top, top
    lower = tl.where(b < MAX_POWER, tl.maximum(top - 1.001 / b, -3.4028234e38), top)
    while reduce_any(is_active):
        middle = lower + 0.5 * (upper - lower)
        mass = tl.zeros_like(top)
        above, at_least, below = mass + INF, mass + INF, mass - INF
        for start in range(0, get_loop_end(rows, STREAMED), block.shape[1]):
            x = get_scores(rows, mask_rows, block, start, STREAMED)
            roots = tl.exp(tl.log(b * (x - middle)) * (1.0 / b))
            mass += sum_rows(tl.where(x > middle, roots, 0.0))
            above = tl.minimum(above, min_rows(tl.where(x > middle, x, INF)))
            at_least = tl.minimum(at_least, min_rows(tl.where(x >= middle, x, INF)))
            below = tl.maximum(below, max_rows(tl.where(x < middle, x, -INF)))
        in_support = mass < 1.0
        anchor = tl.where(is_active & in_support, at_least, anchor)
        upper = tl.where(in_support, below, upper)
        lower = tl.where(in_support, lower, above)
        is_active &= lower <= upper
    return anchor


@triton.jit
def _solve_concave(rows, mask_rows, block, b, anchor, is_active, STREAMED: tl.constexpr):
    """log q, by Newton's method from q = 1 on Σp, which is convex and increasing in q."""
    step_count, q = 0, tl.full(b.shape, 1.0, tl.float32)
    while reduce_any(is_active) & (step_count < _MAX_NEWTON_STEPS):
        log_q, masses, slopes = tl.log(q), tl.zeros_like(block), tl.zeros_like(block)
        for start in range(0, get_loop_end(rows, STREAMED), block.shape[1]):
            x = get_scores(rows, mask_rows, block, start, STREAMED)
            terms = _evaluate_concave(x, b, anchor, log_q)
            derivatives = tl.exp((b - 1.0) * tl.minimum(log_q - terms[4], 0.0))
            masses = accumulate(masses, terms[0], STREAMED)
            slopes = accumulate(slopes, tl.where(x >= anchor, derivatives, 0.0), STREAMED)
        excess = sum_rows(masses) - 1.0
        step = excess / sum_rows(slopes)
        # A step that cancels most of q leaves a rounding error, which the next step corrects.
        continues = (excess > _TOLERANCE) | (excess < -8 * _TOLERANCE)
        q = tl.where(is_active, tl.maximum(q - step, q * 1e-3), q)
        is_active &= continues
        step_count += 1
    return tl.log(q)


@triton.jit
def solve_threshold(
    rows, mask_rows, block, b, is_valid, KIND: tl.constexpr, STREAMED: tl.constexpr
):
    """The `solution` for `evaluate_entmax`, and whether each row is valid.

    `block` holds the first scores of each row. A row with NaN, +inf or only -inf is invalid.
    """
    COLUMNS: tl.constexpr = block.shape[1]
    first = tl.where(block == block, block, INF)
    if STREAMED:
        # Keep the three greatest scores of each column of the block.
        second = tl.full(block.shape, -INF, tl.float32)
        third = second
        for start in range(COLUMNS, rows[3], COLUMNS):
            x = load_scores(rows, mask_rows, start, COLUMNS)
            x = tl.where(x == x, x, INF)
            third = tl.maximum(third, tl.minimum(second, x))
            second = tl.maximum(second, tl.minimum(first, x))
            first = tl.maximum(first, x)
    top = max_rows(first)
    is_valid &= tl.abs(top) < INF
    high, low = get_base(b, KIND) - 1.0, tl.zeros_like(top)
    anchor, log_q = top, low

    if KIND == SOFTMAX:
        masses = tl.zeros_like(block)
        for start in range(0, get_loop_end(rows, STREAMED), COLUMNS):
            x = get_scores(rows, mask_rows, block, start, STREAMED)
            masses = accumulate(masses, tl.exp(x - top), STREAMED)
        mass = sum_rows(masses)
        high, low = tl.log(mass), tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)
    elif KIND != CONCAVE:
        is_active = is_valid & (b <= 1)
        if STREAMED:
            # The threshold of a subset is a lower bound, and is exact if no other score is above.
            subset = tl.reshape(tl.join(first, second), (block.shape[0], 2 * COLUMNS))
            excluded = max_rows(third)
            high, low = _solve_convex(rows, None, subset, b, top, high, low, is_active, KIND, False)
            is_active &= _evaluate_convex(excluded, b, top, high, low, KIND)[0] > 0
        high, low = _solve_convex(
            rows, mask_rows, block, b, top, high, low, is_active, KIND, STREAMED
        )
    if KIND >= CONCAVE:
        anchor = _find_anchor(rows, mask_rows, block, b, top, is_valid & (b > 1), STREAMED)
        log_q = _solve_concave(rows, mask_rows, block, b, anchor, is_valid & (b > 1), STREAMED)
    return (b, top, high, low, anchor, log_q), is_valid
