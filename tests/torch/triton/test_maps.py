"""The public maps and their loss on the kernels."""

import math
import re
from functools import partial

import pytest
import torch

import fysolve.torch as fyt

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sparsemax_on_strided_axis(dtype, assert_matches_host):
    assert_matches_host(lambda x: fyt.sparsemax(x.mT, 1), [torch.randn(2, 5, 3).to(dtype)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_entmax_with_learned_alpha_and_mask(dtype, assert_matches_host):
    x, mask = torch.randn(2, 3, 6).to(dtype), torch.rand(3, 6) < 0.7
    mask[0] = False
    arguments = x.masked_fill(~mask, math.nan), torch.tensor([1.25, 1.75]).view(2, 1, 1), mask
    assert_matches_host(lambda x, alpha, mask: fyt.entmax(x, alpha, mask=mask), arguments, 2)


@pytest.mark.parametrize(("reduction", "dtype"), list(zip(["mean", "sum", "none"], DTYPES)))
def test_loss_with_labels_and_every_option(reduction, dtype, assert_matches_host):
    def compute_loss(x, labels, weight, alpha):
        return fyt.entmax_loss(x, labels, alpha, weight, 2, reduction, 1, 0.1)

    labels = torch.tensor([[0, 2, 4], [3, 1, 2]])
    arguments = torch.randn(2, 5, 3).to(dtype), labels, torch.rand(5), torch.tensor(1.25)
    assert_matches_host(compute_loss, arguments)


@pytest.mark.parametrize("target", [torch.tensor(1), torch.tensor([0.25, 0, 0.75])])
def test_loss_of_one_row_has_second_derivative(target, assert_matches_host):
    def compute_gradient(x, target):
        return torch.autograd.grad(fyt.entmax_loss(x, target), x, create_graph=True)

    assert_matches_host(compute_gradient, [torch.tensor([0.5, 0, 0.25]), target])


def test_masked_entmax_under_vmap_and_forward_mode(device):
    def compute_results(x):
        mask = torch.tensor([[1, 0, -1], [0, 0, 0]], device=x.device)
        function = partial(fyt.entmax, alpha=1.25, mask=mask)
        jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
        mapped = torch.vmap(lambda mask: function(x, mask=mask))(mask)
        return mapped, torch.func.jacfwd(function)(x), jacobian

    x = torch.tensor([[0.5, math.nan, 0], [1, 2, 3]])
    actual, expected = compute_results(x.to(device)), compute_results(x.double())
    torch.testing.assert_close([part.cpu() for part in actual], [part.float() for part in expected])


def test_compiled_graph_runs_kernels(assert_matches_host):
    def compute_loss(x, labels):
        return fyt.entmax_loss(fyt.entmax(x, dim=0, mask=x > -1), labels)

    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    arguments = torch.randn(3, 4).half(), torch.tensor([0, 3, -100])
    assert_matches_host(
        lambda x, y: (compute_loss if x.dtype is torch.float64 else compiled)(x, y), arguments
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fyt.entmax(x, 0.5),
        lambda x: fyt.entmax(x, x + 1),
        lambda x: fyt.entmax(x[:, :0]),
        lambda x: fyt.entmax(x, mask=x.T == 0),
        lambda x: fyt.entmax_loss(x, x[0].long()),
        lambda x: fyt.entmax_loss(x, x[:, 0].long(), math.nan),
        lambda x: fyt.entmax_loss(x, x[:, 0].long(), x[0] + 1),
        lambda x: fyt.entmax_loss(x, x[:, 0].long(), weight=x[:, 0]),
    ],
)
def test_invalid_argument_raises_host_error(call, device):
    with pytest.raises(ValueError) as expected:
        call(torch.zeros(2, 3, dtype=torch.float64))
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        call(torch.zeros(2, 3, device=device))
