"""A call leaves its tensors as they were, and accepts any subclass or view of one."""

import numpy as np
import pytest

import fysolve as fy

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")


def select_best_class(scores, scale=1):
    return scale * np.eye(len(scores))[scores.argmax()]


def call_crf(x, data):
    crf = fyt.CRF(3, allowed=data["allowed"])
    data |= dict(crf.named_parameters())
    crf.decode(x, data["mask"])
    return crf(x, data["tags"], data["mask"]) + crf.marginals(x, lengths=data["lengths"])


CALLS = {
    "sparsemax": lambda x, d: fyt.sparsemax(x, mask=d["mask"][..., None]) + fyt.sparsemax(x),
    "entmax": lambda x, d: fyt.entmax(x, d["alpha"]),
    "label loss": lambda x, d: fyt.entmax_loss(x[0], d["tags"][0]),
    "weighted loss": lambda x, d: fyt.entmax_loss(x, d["proportions"], weight=d["weights"]),
    "list of tensors": lambda x, d: fyt.fy_loss(x, list(d["tags"]), fy.Simplex()),
    "chain": lambda x, d: fyt.fy_loss((x, x[0]), d["tags"], fy.Chain(d["lengths"], mask=d["mask"])),
    "tree": lambda x, d: fyt.predict(x, fy.Tree(list(d["lengths"]))),
    "weights": lambda x, d: fyt.predict(x, fy.Permutahedron(d["weights"])),
    "hull": lambda x, d: fyt.predict(x, fy.Hull(d["proportions"])),
    "args": lambda x, d: fyt.predict(x, fy.Oracle(select_best_class, 1, args=(d["tags"],))),
    "gamma": lambda x, d: fyt.predict(x, fy.Simplex(), fy.SquaredL2(d["weights"][0])),
    "vmap": lambda x, d: torch.vmap(fyt.entmax)(x),
    "crf": call_crf,
}


@pytest.mark.parametrize("name", CALLS)
def test_storages_stay_resizable(name):
    x = torch.randn(2, 3, 3, requires_grad=True)
    data = {
        "tags": torch.ones(2, 3, dtype=torch.long),
        "mask": torch.ones(2, 3, dtype=torch.bool),
        "allowed": torch.ones(3, 3, dtype=torch.bool),
        "lengths": torch.tensor([3, 2]),
        "alpha": torch.tensor(1.3, requires_grad=True),
        "weights": torch.tensor([1.0, 2, 3]),
        "proportions": torch.randn(2, 3, 3).softmax(-1),
    }
    saved = []

    def save_copy(tensor):
        saved.append(tensor.detach().clone())
        return saved[-1]

    if name == "vmap":  # `torch.func` has no hooks for saved tensors
        result = CALLS[name](x, data)
    else:
        with torch.autograd.graph.saved_tensors_hooks(save_copy, lambda tensor: tensor):
            result = CALLS[name](x, data)
    cotangent = torch.ones_like(result)
    result.backward(cotangent)
    tensors = x, cotangent, *data.values(), *saved
    assert [tensor.untyped_storage().resizable() for tensor in tensors] == [True] * len(tensors)


def test_storage_reallocation_before_backward():
    """FSDP does this to each parameter."""
    values = 0.1 * torch.randn(50, 4, 4, dtype=torch.float64)
    x, clone = values.clone().requires_grad_(), values.clone().requires_grad_()
    results = [fyt.predict(scores, fy.Tree()) for scores in (x, clone)]
    x.untyped_storage().resize_(0)
    other = torch.full_like(values, torch.nan)
    x.untyped_storage().resize_(other.nbytes)
    x.data.copy_(values)
    for result in results:
        result.backward(values)
    torch.testing.assert_close(x.grad, clone.grad)


def test_views_are_read_with_their_values():
    x = torch.randn(4, 6)
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    for view in (
        negated,
        x[1:, ::2],
        x.T,
        x[:1].expand(3, 6),
        x[:0],
        torch._efficientzerotensor(2, 3),
    ):
        expected = fy.sparsemax(view.clone().numpy(force=True))
        np.testing.assert_array_equal(fyt.sparsemax(view), expected)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        map_only = torch.utils._pytree.tree_map_only
        args, kwargs = map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return map_only(torch.Tensor, cls, function(*args, **kwargs))


@pytest.mark.parametrize(
    "wrap", [lambda x: x.as_subclass(Tagged), Wrapper], ids=["plain", "wrapper"]
)
def test_tensor_subclass_with_custom_oracle_and_regularizer(wrap):
    values, scales = torch.tensor([[0.5, 0.2, -2], [0.1, 0.2, 0.3]]), torch.tensor([1, 1])
    omega = fy.Regularizer(lambda mu: mu @ mu / 2, lambda mu: mu)
    x, clone = wrap(values.clone()).requires_grad_(), values.clone().requires_grad_()
    oracle = fy.Oracle(select_best_class, 1, args=(wrap(scales),))
    actual = fyt.predict(x, oracle, omega), fyt.fy_loss(x, torch.eye(3)[:2], oracle, omega)
    expected = fyt.sparsemax(clone), fyt.entmax_loss(clone, torch.arange(2), 2)
    for results in (actual, expected):
        (results[0].square().sum() + results[1]).backward()
    assert type(actual[0]) is type(x)
    for result, reference in zip((*actual, x.grad), (*expected, clone.grad)):
        assert torch.allclose(result, reference, atol=1e-5)


def test_oracle_converts_plain_subclass_eagerly():
    assert fy.Chain(torch.tensor([1, 2]).as_subclass(Tagged)) == fy.Chain([1, 2])
