"""The Fenchel-Young loss of entmax over the last dimension, with a dense or sparse gradient.

The loss is the sum over classes of the Bregman divergence from p to y, plus what y puts below the
threshold. No term is negative, so a small loss is accurate relative to its size. As a function of
the threshold the sum has its minimum at the solution, so the solver's error is of second order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fysolve.torch._backends.triton.elementary import INF, expm1, fill_nan, reduce_any
from fysolve.torch._backends.triton.rows import (
    SOFTMAX,
    get_loop_end,
    launch_rows,
    load_block,
    load_per_row,
    load_power,
    locate_block,
    locate_rows,
    locate_tile,
    store_per_row,
    sum_rows,
)
from fysolve.torch._backends.triton.threshold import (
    evaluate_entmax,
    get_base,
    get_scores,
    load_scores,
    solve_threshold,
)

_PROPORTION_TOLERANCE = tl.constexpr(0.01)


def compute_entmax_loss(
    x: Tensor,
    target: Tensor,
    alpha: float | Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    residuals: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Each row's weighted loss, scale and normalizer, in float32 and in the shape `x.shape[:-1]`.

    `target` holds integer labels `x.shape[:-1]`, or proportions `x.shape`, which are divided by
    their sum. With `label_smoothing` ε they become y = (1 − ε) y + ε / d. Class weights `weight`
    `(d,)` then turn y into w y / ⟨w, y⟩, and give the row the scale ⟨w, y⟩. The mean loss divides
    by the sum of the normalizers: each label's class weight, or 1 for proportions. A tensor `alpha`
    broadcasts to `x` and has size 1 on the last dimension.

    If `residuals` is given, p − y is written to it; it may be `x` itself. The gradient of a row's
    loss is its scale times its residuals.

    A row with the label `ignore_index` gives zeros. A row gives NaN if entmax does, if its label is
    out of range, if its proportions are negative or not within 1% of sum 1, or if it uses a class
    weight that is negative or not finite.
    """
    return _launch(x, target, alpha, weight, ignore_index, label_smoothing, residuals, None, None)


def compute_sparse_entmax_loss(
    x: Tensor,
    target: Tensor,
    alpha: float | Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    values: Tensor,
    indices: Tensor,
    counts: Tensor,
) -> tuple[Tensor, ...]:
    """`compute_entmax_loss` of `x` `(n, d)`, with only the nonzero residuals stored.

    Row i's are written to the first `counts[i]` entries of `values[i]`, and their classes to
    `indices[i]`; both are `(n, capacity)`. If they do not fit, or the row is invalid, `counts[i]`
    exceeds the capacity and the entries are unspecified.
    """
    outputs = values, indices, counts[:, None]
    return _launch(x, target, alpha, weight, ignore_index, label_smoothing, *outputs)


def _launch(
    x: Tensor,
    target: Tensor,
    alpha: float | Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    residuals: Tensor | None,
    indices: Tensor | None,
    counts: Tensor | None,
) -> tuple[Tensor, ...]:
    labels, proportions = (target[..., None], None) if target.ndim < x.ndim else (None, target)
    results = [x.new_empty(x.shape[:-1], dtype=torch.float32) for _ in range(3)]
    losses, scales, normalizers = (result.unsqueeze(-1) for result in results)
    has_dense_target = labels is None or label_smoothing > 0
    launch_rows(
        entmax_loss_kernel,
        (x, labels, proportions, weight, losses, scales, normalizers, residuals, indices, counts),
        alpha,
        -1,
        ignore_index,
        float(label_smoothing),
        0 if indices is None else indices.shape[-1],
        has_dense_target,
        is_cheap=False,
    )
    return tuple(results)


@triton.jit
def _compute_loss_terms(x, y, solution, KIND: tl.constexpr):
    """p, its derivative, each class's term of the loss, and p − y accurate near y = 1."""
    b = solution[0]
    p, derivative, w, margin, log_p = evaluate_entmax(x, solution, KIND)
    alpha, base, log_y = 1.0 + b, get_base(b, KIND), tl.log(y)
    if KIND == SOFTMAX:
        deformed_log = log_y
    else:
        deformed_log = tl.where(base > 0, expm1(b * log_y), tl.exp(b * log_y)) * (1.0 / b)
    far = tl.where(y > 0, y * ((deformed_log - base) * (1.0 / alpha) - margin), 0.0)
    far += p * w * (1.0 / alpha)

    # With s = log(y / p), the divergence is p w Σ (1 + α + ... + α^(k − 2)) s^k / k! over k ≥ 2.
    s = log_y - log_p
    power = 0.5 * s * s
    term, series = power, power
    for k in tl.static_range(3, 10):
        power *= s * (1.0 / k)
        term = term * (alpha * s) * (1.0 / k) + power
        series += term
    is_near = tl.abs(alpha * s) < 0.5
    difference = tl.where(is_near, y * expm1(-s), p - y)
    return p, derivative, tl.where(is_near, p * w * series, far), difference


@triton.jit
def _check_weights(weights):
    return tl.where((weights >= 0) & (weights < INF), weights, fill_nan(weights))


@triton.jit
def _load_target(proportions, label, tile, start, COLUMNS: tl.constexpr):
    if proportions is not None:
        y = load_block(locate_rows(proportions, tile), start, 0.0, COLUMNS)
        return tl.where(y >= 0, y, fill_nan(y))
    else:
        return tl.where(tl.arange(0, COLUMNS)[None, :] == label - start, 1.0, 0.0)


@triton.jit
def _load_class_weights(class_weights, tile, start, COLUMNS: tl.constexpr):
    """A block of class weights, which are 1 by default, padded with zeros."""
    if class_weights is not None:
        return _check_weights(load_block(locate_rows(class_weights, tile), start, 0.0, COLUMNS))
    else:
        return tl.where(tile[1] & (tl.arange(0, COLUMNS)[None, :] < tile[3] - start), 1.0, 0.0)


@triton.jit
def _append_residuals(residuals, indices, tile, slots, values, columns, is_stored):
    value_rows, index_rows = locate_rows(residuals, tile), locate_rows(indices, tile)
    tl.store(value_rows[0] + slots * value_rows[1], values, is_stored)
    tl.store(index_rows[0] + slots * index_rows[1], columns, is_stored)


@triton.jit(do_not_specialize=["row_count", "ignore_index", "capacity"])
def entmax_loss_kernel(
    scores,
    labels,
    proportions,
    class_weights,
    losses,
    scales,
    normalizers,
    residuals,
    indices,
    counts,
    alpha,
    sizes,
    row_count,
    length,
    ignore_index,
    smoothing,
    capacity,
    DENSE_TARGET: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STREAMED: tl.constexpr,
):
    tile = locate_tile(sizes, row_count, length, ROWS)
    rows = locate_rows(scores, tile)
    end = get_loop_end(rows, STREAMED)
    b, is_valid = load_power(alpha, tile, KIND)
    one = tl.full(b.shape, 1.0, tl.float32)
    is_used, label, scale = tile[1], tl.zeros(b.shape, tl.int32), one
    if labels is not None:
        value = load_per_row(labels, tile)
        given = value.to(tl.int64)
        is_used &= given != ignore_index
        is_valid &= (given >= 0) & (given < length) & (given == value)
        label = tl.where(is_valid, given, 0).to((label + length).dtype)
        if class_weights is not None:
            pointer = class_weights[0] + label.to(tl.int64) * class_weights[1][0]
            scale = _check_weights(tl.load(pointer).to(tl.float32))
    store_per_row(normalizers, tile, tl.where(is_used, scale, 0.0))

    if DENSE_TARGET:
        total, weighted, weight_sum = tl.zeros_like(b), tl.zeros_like(b), tl.zeros_like(b)
        for start in range(0, end, COLUMNS):
            y = _load_target(proportions, label, tile, start, COLUMNS)
            total += sum_rows(y)
            if class_weights is not None:
                weights = _load_class_weights(class_weights, tile, start, COLUMNS)
                weighted += sum_rows(weights * y)
                weight_sum += sum_rows(weights)
        is_valid &= tl.abs(total - 1.0) <= _PROPORTION_TOLERANCE
        target_factor, uniform = tl.div_rn(one - smoothing, total), one * smoothing / length
        if class_weights is not None:
            scale = target_factor * weighted + uniform * weight_sum
    else:
        label_score = tl.load(rows[0] + label.to(tl.int64) * rows[1], tile[1], 0.0).to(tl.float32)
    is_valid &= is_used & (scale == scale)

    block = load_scores(rows, None, 0, COLUMNS)
    solution, is_valid = solve_threshold(rows, None, block, b, is_valid, KIND, STREAMED)
    fill_value = tl.where(is_used, fill_nan(b), 0.0)

    loss, excess, slope = tl.zeros_like(b), tl.zeros_like(b), tl.zeros_like(b)
    count = tl.zeros(b.shape, tl.int32)
    for offset in range(0, end, COLUMNS):
        start = (end - 1) // COLUMNS * COLUMNS - offset
        columns = start + tl.arange(0, COLUMNS)[None, :]
        x = get_scores(rows, None, block, start, STREAMED)
        if DENSE_TARGET:
            y = _load_target(proportions, label, tile, start, COLUMNS) * target_factor + uniform
            y *= _load_class_weights(class_weights, tile, start, COLUMNS)
            if class_weights is not None:
                y = tl.where(scale > 0, y / scale, 0.0)
            p, derivative, term, difference = _compute_loss_terms(x, y, solution, KIND)
            residual = p - y
        else:
            # The label's column is left out here, and handled once after the loop.
            values = evaluate_entmax(tl.where(columns == label, -INF, x), solution, KIND)
            residual, derivative, difference = values[0], values[1], values[0]
            term = values[0] * values[2]
        if residuals is not None and indices is None:
            pointers, in_bounds = locate_block(locate_rows(residuals, tile), start, COLUMNS)
            tl.store(pointers, tl.where(is_valid, residual, fill_value), in_bounds)

        # Most blocks of a long row are outside the support.
        if reduce_any(residual != 0) if STREAMED and not DENSE_TARGET else True:
            loss += sum_rows(term)
            excess += sum_rows(difference)
            slope += sum_rows(derivative)
            if reduce_any(is_valid & (count <= capacity)) if indices is not None else False:
                is_nonzero = (residual != 0) & is_valid
                slots = count + tl.cumsum(is_nonzero.to(tl.int32), 1) - 1
                is_stored = is_nonzero & (slots < capacity)
                _append_residuals(residuals, indices, tile, slots, residual, columns, is_stored)
                count = tl.max(slots, 1, keep_dims=True) + 1

    if not DENSE_TARGET:
        at_label = _compute_loss_terms(label_score, one, solution, KIND)
        # Near 1, the other classes' mass gives 1 − p more accurately than p does.
        label_residual = tl.where(at_label[0] > 0.75, -excess, at_label[0] - 1.0)
        loss = loss / (1.0 + b) + at_label[2]
        slope += at_label[1]
        excess += at_label[3]
        if indices is not None:
            is_appended = is_valid & (count < capacity)
            _append_residuals(residuals, indices, tile, count, label_residual, label, is_appended)
            count += 1
        elif residuals is not None:
            residual_rows = locate_rows(residuals, tile)
            tl.debug_barrier()  # another thread has stored a zero at this address
            pointer = residual_rows[0] + label.to(tl.int64) * residual_rows[1]
            tl.store(pointer, label_residual, is_valid)

    # Subtract the decrease that one more Newton step on the threshold would give.
    loss = tl.maximum(loss - 0.5 * excess * excess / slope, 0.0)
    store_per_row(losses, tile, tl.where(is_valid, loss * scale, fill_value))
    store_per_row(scales, tile, tl.where(is_used, scale, 0.0))
    if indices is not None:
        store_per_row(counts, tile, tl.where(is_valid, count, tl.where(is_used, capacity + 1, 0)))
