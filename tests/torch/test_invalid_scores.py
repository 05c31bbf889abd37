"""An instance with invalid scores gives NaN in PyTorch, and leaves the other instances alone."""

import numpy as np
import pytest

import fysolve as fy
from tests.polytope_cases import POLYTOPES

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")

INVALID_VALUES = [np.nan, np.inf, -np.inf]


def select_best_class(scores):
    return np.eye(len(scores))[scores.argmax()]


def compute_with_gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    cotangent = torch.arange(result[0].numel()).view(result.shape[1:]).cos().to(result)
    return result.detach(), *torch.autograd.grad(result, x, cotangent.expand_as(result))


@pytest.mark.parametrize("name", [name for name in POLYTOPES if "function" not in name])
def test_every_polytope_gives_nan_exactly_where_numpy_raises(rng, name):
    case = POLYTOPES[name](rng)
    flat = rng.normal(size=(8, case.flat.shape[1]))
    for row, value, rate in [(1, np.nan, 0.4), (2, np.inf, 0.4), (3, -np.inf, 1)]:
        flat[row, rng.random(flat.shape[1]) < rate] = value
    flat[4:7][rng.random(flat[4:7].shape) < 0.4] = -np.inf
    instances = [case.unpack(case.unflatten(row)) for row in flat]
    first, rest = np.stack([parts[0] for parts in instances]), instances[4][1:]
    rest = [part[None] if part.ndim == 3 and "chain" in name else part for part in rest]
    x = torch.tensor(first, requires_grad=True)
    cotangent = rng.normal(size=first.shape)

    mu = case.unpack(fyt.predict(case.pack([x, *map(torch.tensor, rest)]), case.oracle))[0]
    mu.backward(torch.tensor(cotangent))
    for row in range(len(first)):
        try:
            expected, vjp = fy.predict_and_vjp(case.pack([first[[row]], *rest]), case.oracle)
        except ValueError:
            assert mu[row].isnan().all() and x.grad[row].isnan().all()
            continue
        gradient = vjp(case.pack([cotangent[[row]], *[None] * len(rest)]))
        np.testing.assert_allclose(mu[row].detach(), case.unpack(expected)[0][0], atol=1e-6)
        np.testing.assert_allclose(x.grad[row], case.unpack(gradient)[0][0], atol=1e-6)


def build_layers():
    labels, lengths = torch.tensor([0, 1, 2]), torch.tensor([2])
    transitions, crf = torch.eye(3), fyt.CRF(3)
    weighted = fyt.CRF(3, weight=[1, 2, 3])
    own = fy.Oracle(select_best_class, 1)

    def expand_labels(x):
        return labels.expand(x.shape[:-1])

    return {
        "entmax_loss": lambda x: fyt.entmax_loss(x, expand_labels(x), reduction="none"),
        "own oracle": fyt.Predict(own),
        "unbounded cube": fyt.Predict(fy.Cube(-np.inf, np.inf)),
        "sinkhorn": fyt.Predict(fy.Birkhoff(), fy.Shannon()),
        "tree marginals": fyt.Predict(fy.Tree(), fy.Gibbs()),
        "hinge": lambda x: fyt.FYLoss(fy.Birkhoff(), fy.Zero(), "none", "hamming")(
            x, expand_labels(x)
        ),
        "sparsemap": lambda x: fyt.fy_loss(
            (x, transitions), expand_labels(x), fy.Chain(lengths[0]), reduction="none"
        ),
        "crf": lambda x: crf(x, expand_labels(x), reduction="none"),
        "weighted crf": lambda x: weighted(x, expand_labels(x), reduction="none"),
        "crf marginals": crf.marginals,
    }


LAYERS = build_layers()


@pytest.mark.parametrize("mode", ["eager", "vmap", "compile"])
@pytest.mark.parametrize("name", LAYERS)
def test_only_the_invalid_instance_is_nan(name, mode):
    torch.compiler.reset()
    layer = LAYERS[name]
    x = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
    expected = compute_with_gradient(layer, x[[0, 2, 3]])
    if mode == "vmap":
        layer = torch.vmap(layer)
    elif mode == "compile":
        layer = torch.compile(layer, backend="aot_eager", fullgraph=name != "own oracle")
    for value in INVALID_VALUES:
        x[1] = value
        for actual, valid in zip(compute_with_gradient(layer, x), expected):
            assert actual[1].isnan().all()
            torch.testing.assert_close(actual[[0, 2, 3]], valid)


def test_per_instance_data_is_subset_with_valid_instances():
    x = torch.randn(2, 3, 4, 3, dtype=torch.float64)
    lengths, transitions = torch.tensor([4, 2, 3]), torch.randn(2, 1, 3, 3, 3, dtype=torch.float64)
    expected = fyt.predict((x, transitions), fy.Chain(lengths))
    x[0, 2, 0, 0] = x[1, 1, 3, 0] = torch.nan  # the second is padding
    for actual, valid in zip(fyt.predict((x, transitions), fy.Chain(lengths)), expected):
        valid[0, 2] = torch.nan
        torch.testing.assert_close(actual, valid, equal_nan=True)


@pytest.mark.parametrize("value", INVALID_VALUES)
def test_oracle_calls_do_not_grow_with_the_invalid_instances(value):
    def count_calls(invalid_count):
        calls = []

        def maximize(scores):
            calls.append(len(scores))
            return np.eye(3)[scores.argmax(axis=1)]

        x = torch.tensor([0.3, 0.1, 0.0]).repeat(200, 1)
        x[: 2 * invalid_count : 2] = value
        mu = fyt.predict(x, fy.Oracle(maximize, 1, vectorized=True))
        assert mu.isnan().all(1).sum() == invalid_count
        return len(calls)

    assert count_calls(100) == count_calls(1) <= count_calls(0) + 2


@pytest.mark.parametrize("value", INVALID_VALUES)
def test_other_errors_still_raise(value):
    x = torch.tensor([[value] * 3, [0, 1, 2]])
    for labels, instance in (([3, 0], 0), ([0, 3], 1)):
        with pytest.raises(ValueError, match=f"instance {instance}: the label 3"):
            fyt.fy_loss(x, labels, fy.Simplex())
    with pytest.raises(ValueError, match="shape"):
        fyt.fy_loss(x, [0, 0, 0], fy.Simplex())
    with pytest.raises(ValueError, match="#P-complete"):
        fyt.predict(x, fy.Birkhoff(), fy.Gibbs())
    with pytest.raises(fy.OracleError, match="shape"):
        fyt.predict(x, fy.Oracle(lambda scores: scores[0], 1))


@pytest.mark.parametrize("value", INVALID_VALUES)
@pytest.mark.parametrize("name", LAYERS)
def test_overflowed_cotangent_stays_in_its_instance(name, value):
    x = (0.1 * torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))).requires_grad_()
    result = LAYERS[name](x)
    cotangent = torch.ones_like(result).cumsum(-1)
    (expected,) = torch.autograd.grad(result, x, cotangent, retain_graph=True)
    cotangent[0] = value
    (actual,) = torch.autograd.grad(result, x, cotangent)
    assert not actual[0].isfinite().all()
    torch.testing.assert_close(actual[1], expected[1])


def test_grad_scaler_skips_the_step_that_overflows():
    torch.manual_seed(0)
    linear, crf = torch.nn.Linear(3, 3), fyt.CRF(3)
    optimizer = torch.optim.SGD([*linear.parameters(), *crf.parameters()], 0.1)
    scaler, tags = torch.amp.GradScaler("cpu", init_scale=4), torch.zeros(2, 4, dtype=torch.long)
    for scale, is_skipped in ((1e6, True), (1, False)):
        before = linear.weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = crf(linear(scale * torch.randn(2, 4, 3)), tags)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(linear.weight, before) == is_skipped
    assert linear.weight.isfinite().all() and scaler.get_scale() == 2
