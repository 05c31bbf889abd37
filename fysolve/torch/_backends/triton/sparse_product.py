"""The product of a sparse matrix in compressed sparse row format with a dense matrix."""

import triton
import triton.language as tl
from torch import Tensor

_ENTRY_BLOCK_SIZE = 4
_MAX_COLUMN_BLOCK_SIZE = 1024


def multiply_sparse(offsets: Tensor, indices: Tensor, values: Tensor, matrix: Tensor) -> Tensor:
    """Row i is Σ `values[j] * matrix[indices[j]]` over `offsets[i] <= j < offsets[i + 1]`.

    The three vectors are contiguous. The sum is deterministic, and has the dtype of `matrix`.
    """
    row_count, width = len(offsets) - 1, matrix.shape[1]
    result = matrix.new_empty(row_count, width)
    if result.numel():
        column_count = min(triton.next_power_of_2(width), _MAX_COLUMN_BLOCK_SIZE)
        sparse_product_kernel[row_count, triton.cdiv(width, column_count)](
            offsets,
            indices,
            values,
            matrix,
            matrix.stride(),
            result,
            width,
            ENTRIES=_ENTRY_BLOCK_SIZE,
            COLUMNS=column_count,
            enable_fp_fusion=True,
            num_warps=4,
        )
    return result


@triton.jit
def sparse_product_kernel(
    offsets,
    indices,
    values,
    matrix,
    strides,
    output,
    width,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column_pointers = matrix + columns.to(tl.int64)[None, :] * strides[1]
    stop = tl.load(offsets + row + 1)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    for start in range(tl.load(offsets + row), stop, ENTRIES):
        entries = start + tl.arange(0, ENTRIES)[:, None]
        index = tl.load(indices + entries, entries < stop, 0).to(tl.int64)
        value = tl.load(values + entries, entries < stop, 0.0).to(tl.float32)
        in_bounds = (entries < stop) & (columns < width)[None, :]
        total += value * tl.load(column_pointers + index * strides[0], in_bounds, 0.0)
    tl.store(output + row * width + columns, tl.sum(total, 0), columns < width)
