"""Elementwise functions that Triton's interpreter lacks, and their constants."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def fill_nan(like):
    # A global NaN would fail Triton's check that a global still equals its compiled value.
    return tl.full(like.shape, float("nan"), tl.float32)


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    return tl.log(rounded) + (x - (rounded - 1.0)) / rounded


@triton.jit
def expm1(x):
    series = 1.0 + x * (1.0 / 8)
    for k in tl.static_range(7, 1, -1):
        series = 1.0 + x * (1.0 / k) * series
    return tl.where(tl.abs(x) < 0.5, x * series, tl.exp(x) - 1.0)


@triton.jit
def reduce_any(flags):
    return tl.max(flags.to(tl.int32)) > 0
