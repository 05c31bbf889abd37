"""The comparison of `linear_entmax_loss` with NumPy, which the tests of each back end share."""

import numpy as np
import torch

import fysolve.torch as fyt
from fysolve import maps
from fysolve.torch._backends import linear_loss, registry


def configure_small_chunks(monkeypatch, module):
    sizes = {"classes_per_slot": 2, "forward_chunk_size": 5 * 32, "backward_chunk_size": 2 * 32}
    backend = module.LINEAR_LOSS_BACKEND._replace(**sizes)
    name, import_kernel = f"{module.__name__}:LINEAR_LOSS_BACKEND", registry._import_kernel
    monkeypatch.setattr(
        registry, "_import_kernel", lambda key: backend if key == name else import_kernel(key)
    )


def assert_matches_unfused(shape, alpha, smoothing, dtype, device):
    """Return which rows exceed the sparse capacity. Logits range from peaked to flat."""
    (n, h, d), rng = shape, np.random.default_rng(0)
    # Integers times a power of two, whose sums do not depend on their order.
    hidden = rng.integers(-2, 3, (n, h)) * 0.5 ** (np.arange(n)[:, None] % 3 * 4)
    weight, bias = rng.integers(-2, 3, (d, h)) / 4, rng.integers(-2, 3, d) / 256
    labels, class_weight = rng.integers(d, size=n), rng.random(d, "f4")
    cotangents = torch.tensor(rng.standard_normal(n)).to(dtype)

    logits = torch.tensor(hidden @ weight.T + bias).to(dtype).double().numpy()
    y = class_weight * ((1 - smoothing) * (np.arange(d) == labels[:, None]) + smoothing / d)
    scales = y.sum(axis=1)
    losses, residuals = maps.entmax_loss_and_grad(logits, y / scales[:, None], alpha)
    scales[1], labels[1] = 0, -100
    residuals *= (scales * cotangents.double().numpy())[:, None]
    expected = [losses * scales, residuals @ weight, residuals.T @ hidden, residuals.sum(0)]

    hidden[1] = np.nan
    inputs = [torch.tensor(x).to(device, dtype).requires_grad_() for x in (hidden, weight, bias)]
    module = fyt.LinearEntmaxLoss(alpha, torch.tensor(class_weight), -100, "none", smoothing)
    losses = module.to(device)(*inputs[:2], torch.tensor(labels, device=device), inputs[2])
    results = losses, *torch.autograd.grad(losses, inputs, cotangents.to(device))
    for actual, reference in zip(results, expected, strict=True):
        assert actual.dtype == dtype and actual.device.type == device
        atol = max(1e-5, 2 * torch.finfo(dtype).eps) * np.abs(reference).max()
        np.testing.assert_allclose(actual.detach().cpu().double(), reference, rtol=0, atol=atol)
    backend = registry.find_linear_loss_backend(inputs[0])
    capacity = linear_loss.allocate_results(backend, *inputs[:2])[3].shape[1]
    return np.count_nonzero(residuals, axis=1) > capacity
