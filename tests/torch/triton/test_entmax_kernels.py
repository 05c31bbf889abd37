import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from fysolve import maps
from fysolve.torch._backends.triton import rows
from fysolve.torch._backends.triton.entmax import compute_entmax
from fysolve.torch._backends.triton.entmax_loss import compute_entmax_loss
from fysolve.torch._backends.triton.entmax_vjp import compute_entmax_alpha_vjp, compute_entmax_vjp

INF, NAN = math.inf, math.nan
ALPHAS = [1, 1 + 1e-9, 1.05, 1.3, 1.5, 1.9, 2, 2.1, 3, 10, 50, INF]
ONE_ALPHA_PER_KIND = [1, 1.3, 1.5, 2, 3]
FLOAT32 = np.finfo(np.float32)


@pytest.fixture(params=["resident", "streamed"])
def tiling(request, monkeypatch, device):
    """In the interpreter, one program for all rows. Streamed rows take several blocks."""
    if request.param == "streamed" or device == "cpu":
        column_count = 16 if request.param == "streamed" else 64
        monkeypatch.setattr(rows, "select_tile", lambda *_: rows.Tile(32, column_count, 4))


def generate_scores(row_count, length, seed=0):
    """float32 rows from peaked to flat."""
    scales = np.resize([3, 1, 0.1, 1e-3], row_count)[:, None]
    return (np.random.default_rng(seed).normal(size=(row_count, length)) * scales).astype("f4")


def generate_hard_scores(length):
    ramp, rng = np.arange(length), np.random.default_rng(1)
    return np.vstack(
        [
            generate_scores(4, length),
            np.round(generate_scores(2, length)),
            np.zeros(length),
            -1 + 0.9**ramp,
            np.where(ramp == 0, 0, -0.9),
            np.where(ramp % 16 == 0, rng.random(length) / 100, -INF),
            np.where(ramp % 3 == 0, rng.random(length), FLOAT32.min),
            np.where(ramp % 3 == 0, FLOAT32.max, FLOAT32.min),
            np.full(length, FLOAT32.min),
            rng.random(length) + 1e6,
        ]
    ).astype("f4")


def call(function, device, *arguments, **options):
    """`function` on NumPy arrays, with float64 results."""

    def convert(x):
        return torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x

    results = function(*map(convert, arguments), **{k: convert(v) for k, v in options.items()})
    if isinstance(results, tuple):
        return [result.cpu().double().numpy() for result in results]
    return results.cpu().double().numpy()


def compute_loss_and_residuals(x, *arguments, **options):
    residuals = torch.full_like(x, 7.0)
    return *compute_entmax_loss(x, *arguments, residuals=residuals, **options), residuals


def check_map_and_derivatives(x, alpha, device):
    expected = maps.entmax(x.astype("f8"), alpha)
    p = call(compute_entmax, device, x, alpha)
    assert_allclose(p, expected, rtol=0, atol=2e-6)
    assert_allclose(p.sum(axis=1), 1, rtol=0, atol=5e-6)
    assert not p[np.isinf(x)].any()

    p = expected.astype("f4")
    g = np.where(p > 0, generate_scores(*x.shape, seed=2), NAN)
    derivatives = [
        (compute_entmax_vjp, maps.entmax_vjp),
        (compute_entmax_alpha_vjp, maps.entmax_alpha_vjp),
    ]
    for ours, reference in derivatives:
        expected = reference(p.astype("f8"), g.astype("f8"), alpha)
        scale = np.maximum(np.abs(expected).max(axis=1, keepdims=True), 1)
        in_range = scale[:, 0] < 1e30
        actual = call(ours, device, p, g, alpha)
        assert not np.isnan(actual).any()
        assert_allclose((actual / scale)[in_range], (expected / scale)[in_range], 0, 1e-4)


def check_loss(x, target, alpha, device):
    losses, *scales, residuals = call(compute_loss_and_residuals, device, x, target, alpha)
    if target.ndim == 2:
        target = target / target.sum(axis=1, keepdims=True, dtype="f8")
    expected, expected_residuals = maps.entmax_loss_and_grad(x.astype("f8"), target, alpha)
    in_range = ~((expected > 1e30) & (expected < INF))
    assert_allclose(losses[in_range], expected[in_range], rtol=3e-5, atol=1e-12)
    assert_allclose(residuals, expected_residuals, rtol=0, atol=3e-6)
    assert_array_equal(scales, 1)


@pytest.mark.parametrize("alpha", ONE_ALPHA_PER_KIND)
def test_scalar_alpha_matches_the_cpu(alpha, tiling, device):
    x = generate_hard_scores(50)
    check_map_and_derivatives(x, alpha, device)
    check_loss(x, np.where(np.arange(len(x)) % 2, x.argmax(axis=1), 3), alpha, device)


def test_alpha_per_row_matches_the_cpu(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(rows, "select_tile", lambda *_: rows.Tile(256, 32, 4))
    x = generate_hard_scores(50)
    x, alpha = np.tile(x, (len(ALPHAS), 1)), np.repeat(ALPHAS, len(x))[:, None]
    check_map_and_derivatives(x, alpha, device)
    check_loss(x, x.argmax(axis=1), alpha, device)
    proportions = np.random.default_rng(0).random(x.shape) * (np.arange(50) % 3 == 0)
    proportions *= 1.009 / proportions.sum(axis=1, keepdims=True)
    check_loss(x, proportions.astype("f4"), alpha, device)


@pytest.mark.parametrize("alpha", [1.5, 2])
def test_many_ties_above_the_threshold_keep_the_sum(alpha, device):
    edge = (np.logspace(-7, -1, 4) - 1) / (alpha - 1)
    x = np.where(np.arange(4000) == 0, 0, edge[:, None]).astype("f4")
    assert_allclose(call(compute_entmax, device, x, alpha).sum(axis=1), 1, rtol=0, atol=3e-6)


@pytest.mark.parametrize("length", [1, 2, 7, 128, 1000, 4096, 16_384, 50_257, 140_000])
@pytest.mark.parametrize("alpha", [1, 1.05, 1.5, 2, 3])
def test_every_row_length_matches_the_cpu(alpha, length, gpu):
    x = generate_hard_scores(length)
    check_map_and_derivatives(x, alpha, gpu)
    check_loss(x, np.where(np.arange(len(x)) % 2, x.argmax(axis=1), 0), alpha, gpu)


@pytest.mark.parametrize(
    ("x", "dtype", "alpha", "expected"),
    [
        ([5.0], torch.float32, 1.3, [1]),
        ([1e8, 0, -1e8], torch.float32, 1.5, [1, 0, 0]),
        ([-1000, -1000.5, -1005], torch.float16, 1.5, [0.6739926363384, 0.3260073636616, 0]),
        ([1, 0.5, -INF], torch.bfloat16, 2, [0.75, 0.25, 0]),
        ([0, -0.1], torch.float32, 1.000001, [0.5249792051671, 0.4750207948329]),
        ([0, -0.1], torch.float32, 10, [0.9883615331157, 0.01163846688425]),
        ([2, 1, 2], torch.float32, INF, [0.5, 0, 0.5]),
    ],
)
def test_known_values(x, dtype, alpha, expected, device):
    p = compute_entmax(torch.tensor(x, dtype=dtype, device=device), alpha)
    assert p.dtype == dtype
    assert_allclose(p.cpu().double(), expected, rtol=0, atol=2 * torch.finfo(dtype).eps)


def test_any_dimension_strides_and_broadcast_mask(device):
    base = torch.tensor(generate_scores(24, 10), device=device).reshape(2, 3, 4, 10)
    rng = np.random.default_rng(0)
    for x, dim in (
        (base, 1),
        (base.permute(3, 1, 0, 2)[::2], 0),
        (base[:, :1].expand_as(base), -1),
    ):
        mask = rng.random(x.shape[1:2] + (1,) + x.shape[3:]) < 0.7
        shape = [1 if axis in (2, dim % 4) else size for axis, size in enumerate(x.shape)]
        alpha = rng.uniform(1, 2, shape)
        expected = np.nan_to_num(maps.entmax(np.where(mask, x.cpu(), -INF), alpha, dim))
        assert_allclose(call(compute_entmax, device, x, alpha, dim, mask), expected, 0, 1e-6)
        p, g = torch.tensor(expected, device=device), x.flip(0)
        expected = maps.entmax_vjp(expected, g.cpu().numpy(), 1.5, dim)
        actual = call(compute_entmax_vjp, device, p, g, 1.5, dim)
        assert_allclose(actual, np.nan_to_num(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("alpha", [1, 2, np.array([1.3, 3, 1, INF, 0.5, NAN, 3, 1.3])[:, None]])
def test_an_invalid_row_is_nan_alone(alpha, tiling, device):
    x = generate_scores(8, 20)
    x[0, 0], x[1, -1], x[2, 17], x[3] = NAN, NAN, INF, -INF
    is_invalid = np.arange(8) < (6 if np.ndim(alpha) else 4)
    p = call(compute_entmax, device, x, alpha).astype("f4")
    losses, *_, residuals = call(compute_loss_and_residuals, device, x, np.full(8, 2), alpha)
    for result in (p, call(compute_entmax_vjp, device, p, x, alpha), losses, residuals):
        assert np.isnan(result[is_invalid]).all() and np.isfinite(result[~is_invalid]).all()
    assert not call(compute_entmax_alpha_vjp, device, p, x, alpha)[is_invalid].any()


def test_a_fully_masked_row_gives_zeros(tiling, device):
    x, mask = np.full((3, 20), NAN, "f4"), np.zeros((3, 20), bool)
    x[1:, 18], mask[1:, 18] = [-INF, 0], True
    p = call(compute_entmax, device, x, 1.5, -1, mask)
    assert_array_equal(p, [np.zeros(20), np.full(20, NAN), mask[2]])
    for alpha in (1.5, 3):
        assert not call(compute_entmax_vjp, device, p[:1].astype("f4"), x[:1], alpha).any()


@pytest.mark.parametrize("alpha", [1, 1.01, 1.25, 1.5, 2, 3])
def test_small_losses_are_accurate_relative_to_their_size(alpha, device):
    leads = np.array([0.99, 0.9999, 1 - 2.0**-22 if alpha <= 2 else 0.9]) / (alpha - 1 + 1e-99)
    x = np.array([[min(40, lead), 0, -INF] for lead in leads], "f4")
    labels = np.zeros(3, np.int64)
    expected, expected_residuals = maps.entmax_loss_and_grad(x.astype("f8"), labels, alpha)
    for target in (np.eye(3, dtype="f4")[labels], labels):
        losses, *_, residuals = call(compute_loss_and_residuals, device, x, target, alpha)
        assert_allclose(losses, expected, rtol=1e-4)
    if alpha < 1.5:
        assert_allclose(residuals, expected_residuals, rtol=1e-4)


@pytest.mark.parametrize(("has_labels", "smoothing"), [(True, 0), (True, 0.1), (False, 0.1)])
def test_weights_smoothing_and_invalid_targets(has_labels, smoothing, tiling, device):
    rng, x = np.random.default_rng(0), generate_scores(8, 20)
    weight, labels = rng.uniform(0.5, 2, 20).astype("f4"), rng.integers(0, 20, 8)
    y = np.eye(20)[labels] if has_labels else rng.dirichlet(np.ones(20), 8)
    weighted = weight * ((1 - smoothing) * y + smoothing / 20)
    expected_scales = weighted.sum(axis=1)
    expected, expected_residuals = maps.entmax_loss_and_grad(
        x.astype("f8"), weighted / expected_scales[:, None], 1.5
    )
    expected[:2] = expected_residuals[:2] = NAN
    if has_labels:
        labels[:3], x[2] = [20, -1, -100], NAN
        expected[2] = expected_residuals[2] = expected_scales[2] = 0
    else:
        y[0] *= 1.02
        y[1, :2] += [-1, 1]
    target = labels if has_labels else y.astype("f4")
    options = {"weight": weight, "label_smoothing": smoothing}
    results = call(compute_loss_and_residuals, device, x, target, 1.5, **options)
    losses, scales, normalizers, residuals = results
    assert_array_equal(normalizers[2:], [0, *weight[labels[3:]]] if has_labels else 1)
    assert_allclose(losses, expected * expected_scales, rtol=1e-5)
    assert_allclose(scales[2:], expected_scales[2:], rtol=1e-6)
    assert_allclose(residuals, expected_residuals, rtol=0, atol=1e-6)


def test_an_empty_batch(device):
    x = torch.empty(0, 5, device=device)
    assert compute_entmax(x, 1.5).shape == (0, 5)
    assert compute_entmax_loss(x, x[:, 0].long(), 1.5)[0].shape == (0,)
