"""The class axis, label smoothing, attention masks, soft targets and per-batch oracle data."""

import pickle

import numpy as np
import pytest

import fysolve as fy

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, np.array([1.0, 0, 3])], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_smoothing_on_axis_1_matches_cross_entropy_gradient(
    framework, rng, assert_close, has_labels, weight, reduction
):
    x = rng.normal(size=(2, 3, 4))
    labels = np.array([[0, 1, -100, 2], [2, 2, 1, 0]])
    y = labels if has_labels else fy.softmax(rng.normal(size=x.shape), 1)

    def compute_loss(x):
        return framework.lib.entmax_loss(x, y, 1, weight, -100, reduction, 1, 0.2)

    reference = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        reference,
        torch.tensor(y),
        None if weight is None else torch.tensor(weight),
        reduction=reduction,
        label_smoothing=0.2,
    )
    cotangent = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(cotangent))
    assert_close(framework.vjp(compute_loss, x, cotangent), reference.grad.numpy())


def test_smoothing_is_the_loss_of_the_smoothed_target(framework, rng, assert_close):
    x, labels = rng.normal(size=(3, 4)), np.array([1, -100, 3])
    x[1] = np.nan
    smoothed = 0.9 * np.eye(4)[[1, 3]] + 0.1 / 4
    expected = fy.fy_loss(x[::2], smoothed, fy.Simplex(), fy.Tsallis(1.5)).mean()

    def compute_loss(x):
        return framework.lib.entmax_loss(x, labels, label_smoothing=0.1)

    assert_close(framework(framework.jit(compute_loss), x), expected)
    v, product = rng.normal(size=x.shape), np.zeros(x.shape)
    product[::2] = fy.maps.entmax_vjp(fy.entmax(x[::2]), v[::2], 1.5) / 2
    assert_close(framework.vjp(framework.grad(compute_loss), x, v), product)


def test_invalid_options_raise(framework):
    x = framework.array(np.zeros((2, 3)))
    for value in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match="label_smoothing must be in"):
            framework.lib.entmax_loss(x, [0, 1], label_smoothing=value)
    with pytest.raises(IndexError):
        framework.lib.entmax_loss(x, [0, 1], 1.5, None, -100, "mean", 2)
    for shape in ((2,), (1, 2, 3)):
        with pytest.raises(ValueError, match=r"mask must broadcast to x.shape=\(2, 3\)"):
            framework.lib.sparsemax(x, mask=np.ones(shape, bool))
    with pytest.raises(TypeError, match="mask must be boolean"):
        framework.lib.sparsemax(x, mask=x)


@pytest.mark.parametrize("axis", [-1, 1])
def test_fully_masked_row_gives_zeros_and_zero_gradients(framework, rng, assert_close, axis):
    mask = np.array([[True, False, True], [False, False, False], [True, False, False]])
    x, g = rng.normal(size=(2, 2, 3, 3))
    expected = np.nan_to_num(fy.entmax(np.where(mask, x, -np.inf), 1.3, axis))
    grad_scores = np.nan_to_num(fy.maps.entmax_vjp(expected, g, 1.3, axis)) * (expected > 0)
    grad_alpha = np.nansum(
        fy.maps.entmax_alpha_vjp(fy.entmax(np.where(mask, x, -np.inf), 1.3, axis), g, 1.3, axis)
    )
    x, mask = np.where(mask, x, np.nan), framework.array(mask)

    def compute_attention(inputs):
        return framework.lib.entmax(*inputs, axis, mask=mask)

    assert_close(framework(framework.jit(compute_attention), (x, 1.3)), expected)
    assert_close(framework.vjp(compute_attention, (x, 1.3), g), (grad_scores, grad_alpha))
    half = framework.cast(framework.array(x), "bfloat16")
    assert (
        framework.lib.sparsemax(half, axis, mask=framework.cast(mask, "int32")).dtype == half.dtype
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("is_widened", [False, True])
def test_rounded_softmax_is_renormalized(framework, rng, assert_close, dtype, is_widened):
    x = rng.normal(size=(4, 3000))
    target = framework.cast(framework.array(fy.softmax(4 * rng.normal(size=x.shape))), dtype)
    exact = np.array(framework.numpy(target), float)
    exact /= exact.sum(axis=1, keepdims=True)
    target = framework.cast(target, "float32") if is_widened else target
    losses, gradient = fy.fy_loss_and_grad(x, exact, fy.Simplex())
    for compute_loss in (
        lambda x: framework.lib.entmax_loss(x, target, 2, reduction="sum"),
        lambda x: framework.lib.fy_loss(x, target, fy.Simplex(), reduction="sum"),
    ):
        assert_close(framework(compute_loss, x), losses.sum())
        assert_close(framework(framework.grad(compute_loss), x), gradient)


def test_modules_pass_their_options():
    x, y, mask = torch.randn(2, 3, 4), torch.ones(2, 4).long(), torch.tensor([1, 0, 1, 0]).bool()
    loss = fyt.SparsemaxLoss(dim=1, label_smoothing=0.1)
    assert loss(x, y) == fyt.entmax_loss(x.mT, y, 2, label_smoothing=0.1)
    assert repr(loss).endswith("dim=1, label_smoothing=0.1)")
    assert torch.equal(fyt.Sparsemax(1)(x, mask), fyt.Entmax(2, 1)(x, mask))
    assert torch.equal(fyt.Sparsemax(1)(x, mask), fyt.sparsemax(x, 1) * mask)


def test_pickle_without_options_uses_defaults():
    x, y, loss = torch.randn(2, 3, 4), torch.ones(2, 3).long(), fyt.EntmaxLoss()
    del loss.dim, loss.label_smoothing
    assert pickle.loads(pickle.dumps(loss))(x, y) == fyt.entmax_loss(x, y)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_modules_accept_per_batch_lengths_and_mask(assert_close, is_compiled):
    torch.compiler.reset()
    loss, layer = fyt.FYLoss(fy.Chain(), fy.Gibbs()), fyt.Predict(fy.Tree(projective=True))
    if is_compiled:
        loss, layer = (torch.compile(m, backend="aot_eager", fullgraph=True) for m in (loss, layer))
    x, tags = torch.randn(2, 4, 4, dtype=torch.float64), torch.ones(2, 4).long()
    mask = torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1]]).bool()
    for lengths in ([4, 2], [1, 3]):
        expected = fy.fy_loss((x, x[0]), tags, fy.Chain(lengths, mask), fy.Gibbs()).mean()
        assert_close(loss((x, x[0]), tags, torch.tensor(lengths), mask), expected)
        assert_close(
            layer(x, torch.tensor(lengths)), fy.predict(x, fy.Tree(lengths, projective=True))
        )


def test_module_constructed_in_compiled_function_accepts_lengths(assert_close):
    torch.compiler.reset()
    x, lengths = torch.linspace(0, 1, 32).reshape(2, 4, 4).sin(), torch.tensor([4, 2])
    predict = torch.compile(lambda x: fyt.Predict(fy.Tree())(x, lengths), backend="aot_eager")
    assert_close(predict(x), fy.predict(x, fy.Tree(lengths)))


@pytest.mark.parametrize("has_labels", [True, False])
def test_class_axis_under_torch_vmap(rng, assert_close, has_labels):
    x = torch.tensor(rng.normal(size=(2, 5, 3, 4)))
    y = x.argmin(2) if has_labels else x.softmax(2)
    losses = torch.vmap(lambda x, y: fyt.entmax_loss(x, y, reduction="none", dim=1))(x, y)
    assert_close(losses, fyt.entmax_loss(x, y, reduction="none", dim=2))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_tensor_as_target(layout):
    x, y = torch.zeros(2, 2), torch.eye(2).to_sparse(layout=layout)
    assert fyt.fy_loss(x, y, fy.Cube()) == 0.5
    assert fyt.entmax_loss(x, y, alpha=2) == 0.25


@pytest.mark.parametrize("oracle", [fy.Tree(), np.sign])
def test_unsupported_mask_raises(oracle):
    with pytest.raises(TypeError, match="mask needs an oracle with that parameter"):
        fyt.Predict(oracle)(torch.zeros(3, 3), mask=torch.ones(3).bool())


@pytest.mark.parametrize("mode", ["eager", "vmap", "compile"])
@pytest.mark.parametrize(
    "oracle",
    [fy.Simplex(), fy.OrderSimplex(), fy.Chain(2), fy.Birkhoff(partial=True), fy.Tree(2)],
    ids=repr,
)
def test_predicted_labels_have_no_perceptron_loss(oracle, mode):
    torch.compiler.reset()
    x = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def make_theta(x):
        return (x, torch.eye(3)) if isinstance(oracle, fy.Chain) else x

    def predict(x):
        return fyt.predict_labels(make_theta(x), oracle)

    if mode == "vmap":
        predict = torch.vmap(predict)
    elif mode == "compile":
        predict = torch.compile(predict, backend="aot_eager", fullgraph=True)
    labels = predict(x)
    assert labels.dtype == torch.int64 and labels.shape == (4, 3)
    assert fyt.fy_loss(make_theta(x), labels, oracle, fy.Zero()) == 0
    labels[1] = -1
    assert torch.equal(predict(x.index_fill(0, torch.tensor(1), torch.inf)), labels)


def test_predicted_labels_need_an_oracle_with_labels():
    with pytest.raises(TypeError, match=r"oracle must have labels.* got Cube"):
        fyt.predict_labels(torch.zeros(3), fy.Cube())
    assert fyt.predict_labels(torch.zeros(2, 3, device="meta"), fy.Simplex()).is_meta
