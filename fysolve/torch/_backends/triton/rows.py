"""Tiles of rows along any dimension of strided tensors, for the entmax kernels.

A program processes `ROWS` rows, `COLUMNS` columns at a time. A row of at most `COLUMNS` entries
is loaded once and stays in registers. A longer row is `STREAMED`: each pass loads it again.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# The values of the kernels' parameter KIND. The first three have polynomial or closed forms.
SOFTMAX = tl.constexpr(0)  # α = 1
ENTMAX15 = tl.constexpr(1)  # α = 1.5
SPARSEMAX = tl.constexpr(2)  # α = 2
CONVEX = tl.constexpr(3)  # any other α < 2
CONCAVE = tl.constexpr(4)  # α > 2
PER_ROW = tl.constexpr(5)  # α is a tensor

# Outside this range of b = α − 1, entmax equals softmax or the argmax to float32 precision.
MIN_POWER = tl.constexpr(2.0**-50)
MAX_POWER = tl.constexpr(2.0**66)

_SPECIALIZED_KINDS = {1.0: SOFTMAX.value, 1.5: ENTMAX15.value, 2.0: SPARSEMAX.value}


class Tile(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


def select_tile(length: int, is_strided: bool, is_cheap: bool) -> Tile:
    """The tile for rows of `length` entries. `is_cheap` kernels need few registers per entry."""
    column_count = triton.next_power_of_2(length)
    entries_per_warp = 1024 if is_cheap else 256
    if is_strided:  # adjacent rows share memory sectors
        column_count = min(column_count, entries_per_warp)
        row_count = max(8, entries_per_warp // column_count)
    elif column_count > 16 * entries_per_warp:
        return Tile(1, 4096, 8)
    else:
        row_count = max(1, entries_per_warp // 2 // column_count)
    return Tile(row_count, column_count, max(1, row_count * column_count // entries_per_warp))


def launch_rows(
    kernel: Any,
    operands: Sequence[Tensor | None],
    alpha: float | Tensor,
    dim: int,
    *arguments: Any,
    is_cheap: bool = True,
) -> None:
    """Run `kernel` over the rows along `dim` of `operands[0]`, to which the others broadcast.

    The kernel receives a pair `(pointer, strides)` or None for each operand, then `alpha` as such a
    pair or as the float α − 1, the sizes of the batch dimensions, the row count, the row length
    and `arguments`.
    """
    first = operands[0]
    assert first is not None
    if not first.numel():
        return
    power: tuple[float, ...] = ()
    if isinstance(alpha, Tensor):
        kind, operands = PER_ROW.value, (*operands, alpha)
    else:
        kind = _SPECIALIZED_KINDS.get(alpha, CONVEX.value if alpha < 2 else CONCAVE.value)
        power = (min(max(alpha - 1.0, MIN_POWER.value), MAX_POWER.value),)
    layouts = tuple([None if x is None else (x.shape, x.stride()) for x in operands])
    sizes, strides = _coalesce_dimensions(layouts, dim % first.ndim)
    row_count, length = math.prod(sizes), first.shape[dim]
    is_strided = first.stride(dim) > 1 and row_count > 1
    tile = select_tile(length, is_strided, is_cheap and kind <= SPARSEMAX.value)
    kernel[(-(-row_count // tile.row_count),)](
        *[None if x is None else (x, x_strides) for x, x_strides in zip(operands, strides)],
        *power,
        sizes,
        row_count,
        length,
        *arguments,
        KIND=kind,
        ROWS=tile.row_count,
        COLUMNS=tile.column_count,
        STREAMED=length > tile.column_count,
        enable_fp_fusion=True,
        num_warps=tile.warp_count,
    )


def allocate_per_row(x: Tensor, dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialized tensor in the shape of `x`, but with size 1 on `dim`."""
    shape = list(x.shape)
    shape[dim] = 1
    return x.new_empty(shape, dtype=dtype)


@lru_cache(maxsize=1024)
def _coalesce_dimensions(
    layouts: tuple[Any, ...], dim: int
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest batch sizes, innermost first, and each operand's strides: `dim`'s, then theirs."""
    shape = layouts[0][0]
    broadcast_strides = [
        [0] * (len(shape) - len(own_shape)) + [s * (n > 1) for n, s in zip(own_shape, own_strides)]
        for own_shape, own_strides in (layout or ((), ()) for layout in layouts)
    ]
    by_axis = list(zip(*broadcast_strides))
    sizes: list[int] = []
    strides = [by_axis[dim]]
    for axis in sorted(range(len(shape)), key=by_axis.__getitem__):
        if axis == dim or shape[axis] == 1:
            continue
        if sizes and by_axis[axis] == tuple(stride * sizes[-1] for stride in strides[-1]):
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            strides.append(by_axis[axis])
    if not sizes:
        sizes, strides = [1], [by_axis[dim], (0,) * len(layouts)]
    return tuple(sizes), list(zip(*strides))


@triton.jit
def locate_tile(sizes, row_count, length, ROWS: tl.constexpr):
    """This program's row indices `(ROWS, 1)`, and what `locate_rows` needs besides."""
    index = tl.program_id(0).to(row_count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    return index, index < row_count, sizes, length


@triton.jit
def locate_rows(operand, tile):
    """Pointers to the first entries of the rows, the column stride, the row mask and the length."""
    pointers, strides = operand
    index, in_bounds, sizes, length = tile
    for axis in tl.static_range(len(sizes) - 1):
        pointers += (index % sizes[axis]).to(tl.int64) * strides[axis + 1]
        index //= sizes[axis]
    return pointers + index.to(tl.int64) * strides[len(sizes)], strides[0], in_bounds, length


@triton.jit
def locate_block(rows, start, COLUMNS: tl.constexpr):
    pointers, stride, in_bounds, length = rows
    columns = tl.arange(0, COLUMNS)[None, :]
    pointers += tl.cast(start, tl.int64) * stride
    return pointers + columns.to(tl.int64) * stride, in_bounds & (columns < length - start)


@triton.jit
def load_block(rows, start, other, COLUMNS: tl.constexpr):
    pointers, in_bounds = locate_block(rows, start, COLUMNS)
    return tl.load(pointers, in_bounds, other).to(tl.float32)


@triton.jit
def get_block(rows, first_block, start, STREAMED: tl.constexpr):
    """The block at column `start`, padded with zeros."""
    if STREAMED:
        return load_block(rows, start, 0.0, first_block.shape[1])
    else:
        return first_block


@triton.jit
def store_block(rows, start, values):
    pointers, in_bounds = locate_block(rows, start, values.shape[1])
    tl.store(pointers, values, in_bounds)


@triton.jit
def load_per_row(operand, tile):
    rows = locate_rows(operand, tile)
    return tl.load(rows[0], rows[2], 1)


@triton.jit
def store_per_row(operand, tile, values):
    rows = locate_rows(operand, tile)
    tl.store(rows[0], values, rows[2])


@triton.jit
def load_power(alpha, tile, KIND: tl.constexpr):
    """b = α − 1 for each row, clamped to [MIN_POWER, MAX_POWER], and whether α ≥ 1."""
    if KIND == PER_ROW:
        value = load_per_row(alpha, tile)
        if value.dtype != tl.float64:
            value = value.to(tl.float32)
        b = tl.minimum((value - 1).to(tl.float32), MAX_POWER)
        return tl.where(b > MIN_POWER, b, MIN_POWER), value >= 1
    elif KIND <= SPARSEMAX:
        return tl.full(tile[0].shape, KIND * 0.5, tl.float32), tile[1]
    else:
        return tl.full(tile[0].shape, 1.0, tl.float32) * alpha, tile[1]


@triton.jit
def get_loop_end(rows, STREAMED: tl.constexpr):
    """The end of a loop over blocks. A constant lets the compiler remove the loop."""
    if STREAMED:
        return rows[3]
    else:
        return 1


@triton.jit
def accumulate(total, terms, STREAMED: tl.constexpr):
    """Add a block's terms to a total that starts at zero."""
    if STREAMED:
        return total + terms
    else:
        return terms


@triton.jit
def sum_rows(block):
    return tl.sum(block, 1, keep_dims=True)


@triton.jit
def max_rows(block):
    return tl.max(block, 1, keep_dims=True)


@triton.jit
def min_rows(block):
    return tl.min(block, 1, keep_dims=True)
