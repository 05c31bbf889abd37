"""Each private PyTorch symbol behaves as `fysolve.torch._private_api` assumes."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
private_api = pytest.importorskip("fysolve.torch._private_api")
forward_ad = torch.autograd.forward_ad


def test_private_symbols_are_in_one_file():
    pattern = re.compile(r"(?<![\w.])(torch|forward_ad)(\.\w+)*\._[A-Za-z]")
    paths = Path(private_api.__file__).parent.rglob("*.py")
    users = [path.name for path in paths if pattern.search(path.read_text("utf-8"))]
    assert users == ["_private_api.py"]


def test_is_transform_active():
    assert not private_api.is_transform_active()
    assert torch.vmap(lambda x: x * private_api.is_transform_active())(torch.ones(2)).all()


def test_count_dispatch_modes():
    from torch.fx.experimental.proxy_tensor import make_fx

    counts = [private_api.count_dispatch_modes()]
    make_fx(lambda x: counts.append(private_api.count_dispatch_modes()) or x)(torch.ones(1))
    assert counts[0] == 0 < counts[1]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_is_graph_retained(retain_graph):
    x, flags = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: flags.append(private_api.is_graph_retained()))
    (2 * x).backward(retain_graph=retain_graph)
    assert flags == [retain_graph]


def test_dispatch_below_autograd():
    x = torch.ones((), requires_grad=True)
    with private_api.dispatch_below_autograd():
        assert not (2 * x).requires_grad


def test_forward_mode_state():
    assert not private_api.is_forward_mode_active()
    with forward_ad.dual_level():
        assert private_api.is_forward_mode_active()
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with private_api.set_forward_mode_enabled(False):
            assert forward_ad.unpack_dual(x).tangent is None
        assert forward_ad.unpack_dual(x).tangent == 1


def test_remove_tangent_under_vmap():
    square = torch.vmap(lambda x: x * private_api.remove_tangent(x))
    x = torch.tensor([2.0, 3.0])
    torch.testing.assert_close(torch.func.jvp(square, (x,), (torch.ones(2),)), (x * x, x))


def test_legacy_vmap():
    def reverse_batch(g):
        assert private_api.is_legacy_batched(g)
        return private_api.wrap_legacy_batched(private_api.unwrap_legacy_batched(g).flip(0))

    x = torch.ones(2, requires_grad=True)
    y = x * 1
    y.register_hook(reverse_batch)
    (gradients,) = torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert gradients.tolist() == [[0, 1], [1, 0]] and not private_api.is_legacy_batched(x)


def test_register_opaque_tuple():
    class Opaque(tuple):
        scale = 2

        def __getitem__(self, index):
            raise ValueError("indexing is not supported")

    private_api.register_opaque_tuple(Opaque)
    function = torch.compile(lambda x, item: x * item.scale, backend="eager", fullgraph=True)
    assert function(torch.ones(1), Opaque([1])) == 2


def test_skip_frames():
    def double(x):
        return 2 * x

    graphs = []
    private_api.skip_frames(double)
    function = torch.compile(double, backend=lambda graph, _: graphs.append(graph) or graph)
    assert function(torch.ones(1)) == 2 and not graphs
