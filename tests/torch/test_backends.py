"""A registered device kernel replaces the host, under the same autograd rules."""

import sys
from types import SimpleNamespace

import pytest

from fysolve import Birkhoff, Zero
from fysolve._operations.entmax import Entmax, EntmaxLoss, EntmaxVjp
from fysolve._operations.structures import LossAndGradient
from fysolve._operations.task import Task
from fysolve.losses.fenchel_young import FenchelYoungLoss

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")
registry = pytest.importorskip("fysolve.torch._backends.registry")


@pytest.fixture
def kernel_calls(request, monkeypatch, lazy_device):
    """Register kernels for α = 1 on the lazy device, and return the calls that they accept."""
    calls = []

    def run_kernel(operation, x, *rest):
        if operation.alpha != 1:
            return None
        calls.append((type(operation), x.dtype))
        if type(operation) is EntmaxVjp:
            return (rest[0] * (x - (rest[0] * x).sum(-1, keepdim=True)),)
        if type(operation) is Entmax:
            return (x.softmax(-1),)
        y = torch.eye(x.shape[-1])[rest[0].cpu()].to(x.device)
        losses = -(x.log_softmax(-1) * y).sum(-1)
        return losses, x.softmax(-1) - y, torch.ones_like(losses), torch.ones_like(losses)

    name = f"kernels_{request.node.name}"
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(run=run_kernel))
    for operation_class in (Entmax, EntmaxVjp, EntmaxLoss):
        monkeypatch.setitem(registry.KERNELS, (lazy_device, operation_class), f"{name}:run")
    return calls


def compute_step(x, alpha):
    x = x.detach().requires_grad_()
    p, loss = fyt.entmax(x, alpha), fyt.entmax_loss(x, torch.tensor([0, 2]).to(x.device), alpha)
    return p, loss, torch.autograd.grad(p[0, 0] + loss, x)


def test_kernel_runs_only_on_its_device(kernel_calls, lazy_device):
    x = torch.tensor([[0.5, 0.25, -1], [1, 0, 0.75]])
    expected = compute_step(x, 1)
    assert not kernel_calls
    torch.testing.assert_close(compute_step(x.to(lazy_device), 1), expected, check_device=False)
    assert {cls for cls, _ in kernel_calls} == {Entmax, EntmaxVjp, EntmaxLoss}


def test_unsupported_call_runs_on_host_from_half_precision(kernel_calls, lazy_device):
    x = torch.tensor([[0.5, 0.25, -1], [1, 0, 0.75]], dtype=torch.bfloat16)
    p = fyt.sparsemax(x.to(lazy_device))
    assert p.device.type == lazy_device and not kernel_calls
    torch.testing.assert_close(p.cpu(), fyt.sparsemax(x))
    fyt.entmax(x.to(lazy_device), 1)
    assert kernel_calls == [(Entmax, torch.bfloat16)]


def test_host_operation_makes_one_transfer_each_way(lazy_device):
    class TransferRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.Tensor.to and result.device != args[0].device:
                transfers.append((result.device.type, result.nbytes))
            return result

    torch.manual_seed(0)
    inputs = torch.randn(3, 300, 300), torch.arange(300).repeat(3, 1)
    expected = fyt.fy_loss(inputs[0].requires_grad_(), inputs[1], Birkhoff(), Zero())
    transfers, (x, y) = [], (tensor.detach().to(lazy_device) for tensor in inputs)
    operation = LossAndGradient(Task(Birkhoff(), FenchelYoungLoss(Zero()), 1))
    with TransferRecorder():
        losses, gradient = registry.run_on_device(operation, (x, y))
    assert [device for device, _ in transfers] == ["cpu", lazy_device]
    assert (losses * 2).device.type == (gradient * 2).device.type == lazy_device
    assert transfers[1][1] < gradient.nbytes / 20
    torch.testing.assert_close(losses.cpu().mean(), expected)
    torch.testing.assert_close(gradient.cpu() / 3, torch.autograd.grad(expected, inputs[0])[0])
