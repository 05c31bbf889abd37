"""Derivatives of entmax in the scores and in α, from its output.

With b = α − 1 and s = p^(1 − b) on the support, the Jacobian maps g to s (g − m), where m is the
mean of g weighted by s. Off the support g may hold any value.
"""

import triton
import triton.language as tl
from torch import Tensor

from fysolve.torch._backends.triton.elementary import INF, fill_nan
from fysolve.torch._backends.triton.rows import (
    CONCAVE,
    ENTMAX15,
    MAX_POWER,
    SOFTMAX,
    SPARSEMAX,
    accumulate,
    allocate_per_row,
    get_block,
    get_loop_end,
    launch_rows,
    load_block,
    load_power,
    locate_rows,
    locate_tile,
    max_rows,
    min_rows,
    store_block,
    store_per_row,
    sum_rows,
)


def compute_entmax_vjp(p: Tensor, g: Tensor, alpha: float | Tensor, dim: int = -1) -> Tensor:
    """The derivative of ⟨g, p⟩ in x, where `p = compute_entmax(x, alpha, dim)`, in p's dtype.

    `g` broadcasts to `p`. The Jacobian is symmetric, so this is also its product with `g`. The
    result is 0 off the support, and NaN in a row where `p` is NaN.
    """
    result = p.new_empty(p.shape)
    launch_rows(entmax_vjp_kernel, (p, g, result), alpha, dim)
    return result


def compute_entmax_alpha_vjp(p: Tensor, g: Tensor, alpha: float | Tensor, dim: int = -1) -> Tensor:
    """The derivative of ⟨g, p⟩ in α for each row, in float32, with size 1 on `dim`.

    It is 0 in a row where `p` is NaN, so that such a row does not affect a shared α.
    """
    result = allocate_per_row(p, dim)
    launch_rows(entmax_alpha_vjp_kernel, (p, g, result), alpha, dim, is_cheap=False)
    return result


@triton.jit
def _compute_weights(p, b, KIND: tl.constexpr):
    """s for α ≤ 2. It is NaN where p is."""
    if KIND == SOFTMAX:
        return p
    elif KIND == ENTMAX15:
        return tl.sqrt(p)
    elif KIND == SPARSEMAX:
        return tl.where(p > 0, 1.0, p)
    else:
        return tl.where(p > 0, tl.exp((1.0 - b) * tl.log(p)), p)


@triton.jit
def _compute_relative_weights(log_p, log_least, b):
    """s divided by that of the probability with the greatest s."""
    return tl.exp(tl.minimum((log_p - log_least) * (1.0 - b), 0.0))


@triton.jit
def _find_least(p_rows, g_rows, p_block, g_block, b, excluded, STREAMED: tl.constexpr):
    """The least positive p whose g is not `excluded`, or 1 if there is none or α ≤ 2."""
    least = tl.full(b.shape, 1.0, tl.float32)
    for start in range(0, get_loop_end(p_rows, STREAMED), p_block.shape[1]):
        p = get_block(p_rows, p_block, start, STREAMED)
        g = get_block(g_rows, g_block, start, STREAMED)
        least = tl.minimum(least, min_rows(tl.where((p > 0) & (g != excluded), p, 1.0)))
    return tl.where(b > 1, least, 1.0)


@triton.jit
def _store_convex_vjp(
    p_rows, g_rows, output_rows, p_block, g_block, b, KIND: tl.constexpr, STREAMED: tl.constexpr
):
    COLUMNS: tl.constexpr = p_block.shape[1]
    end = get_loop_end(p_rows, STREAMED)
    weights, products = tl.zeros_like(p_block), tl.zeros_like(p_block)
    for start in range(0, end, COLUMNS):
        s = _compute_weights(get_block(p_rows, p_block, start, STREAMED), b, KIND)
        g = get_block(g_rows, g_block, start, STREAMED)
        weights = accumulate(weights, s, STREAMED)
        products = accumulate(products, tl.where(s != 0, s * g, 0.0), STREAMED)
    mean = sum_rows(products) / sum_rows(weights)
    # In reverse order, because the last blocks are the most likely to be in the cache.
    for offset in range(0, end, COLUMNS):
        start = (end - 1) // COLUMNS * COLUMNS - offset
        s = _compute_weights(get_block(p_rows, p_block, start, STREAMED), b, KIND)
        g = get_block(g_rows, g_block, start, STREAMED)
        store_block(output_rows, start, tl.where(s != 0, s * (g - mean), 0.0))


@triton.jit
def _store_general_vjp(p_rows, g_rows, output_rows, p_block, g_block, b, STREAMED: tl.constexpr):
    """For α > 2 the least p has by far the greatest s, so that m is nearly its g, the origin.

    Any s may overflow, so only ratios are summed: to the greatest s for the total weight, and to
    the greatest s whose g is not the origin for m − origin.
    """
    COLUMNS: tl.constexpr = p_block.shape[1]
    end = get_loop_end(p_rows, STREAMED)
    least = _find_least(p_rows, g_rows, p_block, g_block, b, fill_nan(b), STREAMED)
    origin = tl.full(b.shape, -INF, tl.float32)
    for start in range(0, end, COLUMNS):
        p = get_block(p_rows, p_block, start, STREAMED)
        g = get_block(g_rows, g_block, start, STREAMED)
        origin = tl.maximum(origin, max_rows(tl.where(p == least, g, -INF)))
    origin = tl.where(b > 1, origin, 0.0)
    log_first = tl.log(least)
    log_second = tl.log(_find_least(p_rows, g_rows, p_block, g_block, b, origin, STREAMED))
    ratio = _compute_relative_weights(log_second, log_first, b)

    weights, products = tl.zeros_like(p_block), tl.zeros_like(p_block)
    for start in range(0, end, COLUMNS):
        p = get_block(p_rows, p_block, start, STREAMED)
        h = get_block(g_rows, g_block, start, STREAMED) - origin
        s = _compute_relative_weights(tl.log(p), tl.where(h == 0, log_first, log_second), b)
        weights = accumulate(weights, tl.where(p > 0, tl.where(h == 0, s, s * ratio), 0), STREAMED)
        products = accumulate(products, tl.where(p > 0, s * h, 0.0), STREAMED)
    mean = sum_rows(products) / sum_rows(weights)

    for start in range(0, end, COLUMNS):
        p = get_block(p_rows, p_block, start, STREAMED)
        h = get_block(g_rows, g_block, start, STREAMED) - origin
        # At the origin, s m is infinity times 0 unless the ratio in m moves into s.
        log_p = tl.log(p)
        s = tl.exp(tl.where(h == 0, log_p - log_first + log_second, log_p) * (1.0 - b))
        h = tl.where(h == 0, -mean, h - mean * ratio)
        is_nonzero = (p > 0) & (h != 0) & (b < MAX_POWER)
        store_block(output_rows, start, tl.where(is_nonzero, s * h, p * 0.0))


@triton.jit(do_not_specialize=["row_count"])
def entmax_vjp_kernel(
    probabilities,
    cotangents,
    output,
    alpha,
    sizes,
    row_count,
    length,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STREAMED: tl.constexpr,
):
    tile = locate_tile(sizes, row_count, length, ROWS)
    p_rows, g_rows = locate_rows(probabilities, tile), locate_rows(cotangents, tile)
    p, g = load_block(p_rows, 0, 0.0, COLUMNS), load_block(g_rows, 0, 0.0, COLUMNS)
    b = load_power(alpha, tile, KIND)[0]
    if KIND < CONCAVE:
        _store_convex_vjp(p_rows, g_rows, locate_rows(output, tile), p, g, b, KIND, STREAMED)
    else:
        _store_general_vjp(p_rows, g_rows, locate_rows(output, tile), p, g, b, STREAMED)


@triton.jit(do_not_specialize=["row_count"])
def entmax_alpha_vjp_kernel(
    probabilities,
    cotangents,
    output,
    alpha,
    sizes,
    row_count,
    length,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STREAMED: tl.constexpr,
):
    """−Σ s (g − m) k, where k is the derivative of (p^b − 1) / b in b at fixed p.

    With t = b log p, k = (1 + (t − 1) eᵗ) / b². The 1 drops out of the sum, and is kept only for
    small b, where it cancels the rest.
    """
    tile = locate_tile(sizes, row_count, length, ROWS)
    p_rows, g_rows = locate_rows(probabilities, tile), locate_rows(cotangents, tile)
    p_block, g_block = load_block(p_rows, 0, 0.0, COLUMNS), load_block(g_rows, 0, 0.0, COLUMNS)
    b = load_power(alpha, tile, KIND)[0]
    log_least = tl.zeros_like(b)
    if KIND >= CONCAVE:
        log_least = tl.log(_find_least(p_rows, g_rows, p_block, g_block, b, fill_nan(b), STREAMED))

    weight, product = tl.zeros_like(b), tl.zeros_like(b)
    rate, rate_product = tl.zeros_like(b), tl.zeros_like(b)
    for start in range(0, get_loop_end(p_rows, STREAMED), COLUMNS):
        p = get_block(p_rows, p_block, start, STREAMED)
        g = tl.where(p > 0, get_block(g_rows, g_block, start, STREAMED), 0.0)
        log_p = tl.log(p)
        s, t = tl.where(p > 0, _compute_relative_weights(log_p, log_least, b), 0.0), b * log_p
        series = tl.full(p.shape, 1.0, tl.float32)  # 2 Σ (j + 1) tʲ / (j + 2)!
        for j in tl.static_range(8, 0, -1):
            series = 1.0 + t * ((j + 1) / (j * (j + 2))) * series
        closed_form = (tl.where(b < 0.25, s, 0.0) + p * (t - 1.0)) * (1.0 / b) * (1.0 / b)
        sk = tl.where((b < 0.25) & (t > -0.5), 0.5 * s * log_p * log_p * series, closed_form)
        sk = tl.where(p > 0, sk, 0.0)
        weight += sum_rows(s)
        product += sum_rows(s * g)
        rate += sum_rows(sk)
        rate_product += sum_rows(sk * g)
    is_nonzero = (weight > 0) & (b < MAX_POWER)
    store_per_row(output, tile, tl.where(is_nonzero, product / weight * rate - rate_product, 0.0))
