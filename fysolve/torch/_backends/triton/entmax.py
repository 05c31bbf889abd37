"""α-entmax along any dimension."""

import triton
import triton.language as tl
from torch import Tensor

from fysolve.torch._backends.triton.elementary import fill_nan, reduce_any
from fysolve.torch._backends.triton.rows import (
    get_loop_end,
    launch_rows,
    load_block,
    load_power,
    locate_rows,
    locate_tile,
    max_rows,
    store_block,
)
from fysolve.torch._backends.triton.threshold import (
    evaluate_entmax,
    get_scores,
    load_scores,
    solve_threshold,
)


def compute_entmax(
    x: Tensor, alpha: float | Tensor, dim: int = -1, mask: Tensor | None = None
) -> Tensor:
    """α-entmax of `x` along `dim`, in the dtype of `x`.

    A tensor `alpha` broadcasts to `x` and has size 1 on `dim`. The `mask` broadcasts to
    `x`, and is nonzero at the scores to keep. A row whose mask is all zeros gives zeros. Any other
    row gives NaN if its kept scores hold NaN, +inf or only -inf, or if its α is not at least 1.
    """
    p = x.new_empty(x.shape)
    launch_rows(entmax_kernel, (x, mask, p), alpha, dim)
    return p


@triton.jit(do_not_specialize=["row_count"])
def entmax_kernel(
    scores,
    mask,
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
    rows, output_rows = locate_rows(scores, tile), locate_rows(output, tile)
    mask_rows = locate_rows(mask, tile) if mask is not None else None
    block = load_scores(rows, mask_rows, 0, COLUMNS)
    b, is_valid = load_power(alpha, tile, KIND)
    solution, is_valid = solve_threshold(rows, mask_rows, block, b, is_valid, KIND, STREAMED)

    end = get_loop_end(rows, STREAMED)
    fill_value = fill_nan(b)
    if mask is not None:  # noqa: SIM102 (the first condition is resolved at compile time)
        if reduce_any(~is_valid):
            fill_value = tl.zeros_like(b)
            for start in range(0, end, COLUMNS):
                is_kept = max_rows(tl.abs(load_block(mask_rows, start, 0, COLUMNS))) > 0
                fill_value = tl.where(is_kept, fill_nan(b), fill_value)

    # In reverse order, because the last blocks are the most likely to be in the cache.
    for offset in range(0, end, COLUMNS):
        start = (end - 1) // COLUMNS * COLUMNS - offset
        x = get_scores(rows, mask_rows, block, start, STREAMED)
        p = evaluate_entmax(x, solution, KIND)[0]
        store_block(output_rows, start, tl.where(is_valid, p, fill_value))
