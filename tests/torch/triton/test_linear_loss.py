"""`linear_entmax_loss` on the kernels."""

import pytest
import torch

import fysolve.torch as fyt
from fysolve.torch._backends import registry
from fysolve.torch._backends.triton import linear_loss
from tests.torch.linear_cases import assert_matches_unfused, configure_small_chunks


@pytest.mark.parametrize(("alpha", "smoothing"), [(1.5, 0), (2, 0.1)])
def test_sparse_and_dense_rows(alpha, smoothing, device, monkeypatch):
    backends = registry.LINEAR_LOSS_BACKENDS
    monkeypatch.setitem(backends, device, backends["cuda"])
    configure_small_chunks(monkeypatch, linear_loss)
    is_dense = assert_matches_unfused((7, 6, 20), alpha, smoothing, torch.float32, device)
    assert is_dense.sum() > 2 and (smoothing or not is_dense[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("alpha", [1.25, 1.5, 2])
def test_full_vocabulary(alpha, dtype, gpu):
    is_dense = assert_matches_unfused((300, 1100, 50_257), alpha, 0, dtype, gpu)
    assert not is_dense.all() and (alpha == 2 or is_dense.any())


def test_float64_runs_on_host(gpu):
    assert_matches_unfused((7, 6, 20), 1.5, 0, torch.float64, gpu)


def test_inductor_compiles_under_autocast(gpu):
    inputs = [torch.randn(size, 64, device=gpu, requires_grad=True) for size in (40, 1000)]
    results = []
    for function in (fyt.linear_entmax_loss, torch.compile(fyt.linear_entmax_loss, fullgraph=True)):
        with torch.autocast(gpu, torch.bfloat16):
            loss = function(*inputs, torch.arange(40, device=gpu))
        results.append((loss, *torch.autograd.grad(loss, inputs)))
    torch.testing.assert_close(*results, rtol=0.01, atol=1e-3)
