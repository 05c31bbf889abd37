"""Each row of docs/moving-over.md, against the installed `entmax` and `pytorch-crf`."""

import re
from pathlib import Path

import pytest

import fysolve as fy

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")
entmax = pytest.importorskip("entmax")
torchcrf = pytest.importorskip("torchcrf")

assert_close = torch.testing.assert_close

PAGE = (Path(__file__).parents[2] / "docs" / "moving-over.md").read_text(encoding="utf-8")
CHECKED_CASES = []
LABELS = torch.tensor([0, 3, 6, 2, 2])
PAIRS = {
    "sparsemax": (lambda x: entmax.sparsemax(x, 0), lambda x: fyt.sparsemax(x, 0)),
    "entmax15": (entmax.entmax15, fyt.entmax),
    "entmax_bisect": (lambda x: entmax.entmax_bisect(x, 1.3), lambda x: fyt.entmax(x, 1.3)),
    "learned alpha": (
        lambda x: entmax.entmax_bisect(x, 1 + x[:, :1].sigmoid()),
        lambda x: fyt.entmax(x, 1 + x[:, :1].sigmoid()),
    ),
    "sparsemax_loss": (
        lambda x: entmax.sparsemax_loss(x, LABELS),
        lambda x: fyt.entmax_loss(x, LABELS, 2, reduction="none"),
    ),
    "entmax_bisect_loss": (
        lambda x: entmax.entmax_bisect_loss(x, LABELS, 1.3),
        lambda x: fyt.entmax_loss(x, LABELS, 1.3, reduction="none"),
    ),
    "Entmax15Loss": (
        lambda x: entmax.Entmax15Loss(ignore_index=2)(x, LABELS),
        lambda x: fyt.EntmaxLoss(ignore_index=2)(x, LABELS),
    ),
    "normmax_bisect": (
        lambda x: entmax.normmax_bisect(x, 3),
        lambda x: fyt.predict(x, fy.Simplex(), fy.Norm(3)),
    ),
    "normmax_bisect_loss": (
        lambda x: entmax.normmax_bisect_loss(x, LABELS, 3),
        lambda x: fyt.fy_loss(x, LABELS, fy.Simplex(), fy.Norm(3), "none"),
    ),
    "budget_bisect": (
        lambda x: entmax.budget_bisect(x, 3),
        lambda x: fyt.predict(x, fy.Budget(3, 3)),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_entmax(name):
    torch.manual_seed(0)
    x = torch.randn(5, 7, dtype=torch.float64, requires_grad=True)
    expected, actual = (function(x) for function in PAIRS[name])
    g = torch.randn_like(actual)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(result, x, g) for result in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_weights_trained_with_pytorch_crf(reduction):
    torch.manual_seed(0)
    emissions = torch.randn(4, 6, 5, dtype=torch.float64, requires_grad=True)
    tags, mask = torch.randint(5, (4, 6)), torch.arange(6) < torch.tensor([[6], [1], [3], [5]])
    peer_crf = torchcrf.CRF(5, batch_first=True).double()
    optimizer = torch.optim.SGD(peer_crf.parameters(), lr=0.1)
    for _ in range(3):
        (-peer_crf(emissions, tags, mask)).backward()
        optimizer.step()
    our_crf = fyt.CRF(5).double()
    our_crf.load_state_dict(peer_crf.state_dict())

    results = []
    for crf, sign in ((our_crf, 1), (peer_crf, -1)):
        loss = sign * crf(emissions, tags, mask, reduction=reduction)
        results.append((loss, torch.autograd.grad(loss.sum(), [emissions, *crf.parameters()])))
    torch.testing.assert_close(*results)
    best_tags = [row[row >= 0].tolist() for row in our_crf.decode(emissions, mask.byte())]
    assert best_tags == peer_crf.decode(emissions, mask)


def read_table_rows(package, heading):
    """Return the cells of the tables under `heading`, a regular expression, without headers."""
    section = PAGE.split(f"## From `{package}`")[1].split("\n## ")[0]
    tables = [part for part in section.split("\n### ") if re.match(heading, part)]
    rows = [row for table in tables for row in re.findall(r"^\| (.*) \|$", table, re.M)[1:]]
    assert rows
    return [row.split(" | ") for row in rows]


def mark_case(name):
    """Record that the decorated test checks the row `name` of a table of differences."""
    CHECKED_CASES.append(name)
    return lambda test: test


def test_each_difference_has_a_test():
    rows = [row for name in ("entmax", "pytorch-crf") for row in read_table_rows(name, "Sil|Calls")]
    assert sorted(row[0] for row in rows) == sorted(CHECKED_CASES)


def test_each_public_name_of_entmax_has_a_row():
    names = {re.match(r"`(\w+)", row[0])[1] for row in read_table_rows("entmax", "Equivalent")}
    assert names == {name for name, value in vars(entmax).items() if callable(value)}


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(5, 7, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("calls", read_table_rows("entmax", "Equivalent"), ids=lambda row: row[0])
def test_equivalent_entmax_calls(x, calls):
    names = vars(entmax) | {"fy": fy, "fyt": fyt, "x": x, "y": LABELS}
    names |= {"dim": 0, "k": 3, "alpha": 1.7, "budget": 3}
    expected, actual = (eval(call.strip("`"), names) for call in calls)
    g = torch.randn_like(actual)
    results = [(result, torch.autograd.grad(result, x, g)) for result in (actual, expected)]
    assert_close(*results, atol=1e-6, rtol=0)


@mark_case("Positional `k`")
@mark_case("Positional `dim`")
@mark_case("Reduction of a loss function")
def test_positional_arguments_become_alpha(x):
    losses = entmax.entmax15_loss(x, LABELS, 100)
    assert losses.shape == (5,)
    assert_close(fyt.entmax_loss(x, LABELS), losses.mean())
    assert fyt.entmax_loss(x, LABELS, 100) == fyt.entmax_loss(x, LABELS, alpha=100) != losses.mean()
    assert entmax.Entmax15Loss(100).k == fyt.EntmaxLoss(100).alpha
    assert_close(entmax.entmax15(x, 1), fyt.entmax(x, dim=1))
    assert_close(fyt.entmax(x, 1), x.softmax(-1))
    assert entmax.Entmax15(1).dim == fyt.Entmax(1).alpha


@mark_case("α = 1")
def test_alpha_one(x):
    assert not torch.allclose(entmax.entmax_bisect(x, 1.0), x.softmax(-1), atol=0.1)
    assert_close(fyt.entmax(x, 1.0), x.softmax(-1))


@mark_case("`-inf` scores in a loss or a budget")
def test_forbidden_classes(x):
    padded = torch.nn.functional.pad(x, (0, 1), value=-torch.inf)
    assert entmax.entmax15_loss(padded, LABELS).isnan().all()
    assert entmax.budget_bisect(padded, 2).isnan().all()
    assert_close(fyt.entmax_loss(padded, LABELS), entmax.entmax15_loss(x, LABELS).mean())
    assert_close(fyt.predict(padded, fy.Budget(2, 2))[:, :-1], entmax.budget_bisect(x, 2))


@mark_case("Second derivative of a loss")
def test_loss_hessian(x):
    hessian, jacobian = torch.autograd.functional.hessian, torch.autograd.functional.jacobian
    assert not hessian(lambda x: entmax.entmax15_loss(x, LABELS).sum(), x).any()
    actual = hessian(lambda x: fyt.entmax_loss(x, LABELS, reduction="sum"), x)
    assert_close(actual, jacobian(entmax.entmax15, x))


@mark_case("Rounding")
def test_rounding(x):
    shifted = x.float() + 1e6
    centered = shifted - 1e6
    assert not torch.allclose(entmax.entmax_bisect(shifted), entmax.entmax15(centered), atol=1e-3)
    assert_close(fyt.entmax(shifted), entmax.entmax15(centered))
    expected = entmax.entmax15_loss(centered, LABELS)
    assert not torch.allclose(entmax.entmax15_loss(shifted, LABELS), expected, atol=1e-3)
    assert_close(fyt.entmax_loss(shifted, LABELS, reduction="none"), expected)
    expected = entmax.entmax15(x.bfloat16().float()).bfloat16()
    assert not torch.equal(entmax.entmax15(x.bfloat16()), expected)
    assert torch.equal(fyt.entmax(x.bfloat16()), expected)


@mark_case("A tensor `alpha` in a module")
def test_alpha_buffer():
    state = entmax.EntmaxBisect(torch.tensor(1.5)).state_dict()
    result = fyt.Entmax(torch.tensor(1.5)).load_state_dict(state, strict=False)
    assert result.missing_keys == ["alpha"]


KEYWORDS, POSITIONAL = (
    "`k`, `n_iter`, `ensure_sum_one`, `X`",
    "Positional `k` or `n_iter` elsewhere",
)
BUDGETS = "Fractional, infeasible or per-row budget"
DEFAULTS = "Defaults and `dim` of normmax and budget"
# For each case: a call that the peer accepts, its literal translation, and the error of that.
REJECTED_BY_FYSOLVE = {
    KEYWORDS: [
        ("entmax.sparsemax(x, k=3)", "fyt.sparsemax(x, k=3)", TypeError),
        ("entmax.sparsemax(X=x)", "fyt.sparsemax(X=x)", TypeError),
        ("entmax.entmax_bisect(x, n_iter=9)", "fyt.entmax(x, n_iter=9)", TypeError),
        ("entmax.entmax_bisect(x, ensure_sum_one=1)", "fyt.entmax(x, ensure_sum_one=1)", TypeError),
    ],
    POSITIONAL: [
        ("entmax.sparsemax(x, -1, 100)", "fyt.sparsemax(x, -1, 100)", TypeError),
        ("entmax.entmax_bisect(x, 1.5, -1, 50)", "fyt.entmax(x, 1.5, -1, 50)", TypeError),
        ("entmax.Sparsemax(-1, 100)", "fyt.Sparsemax(-1, 100)", TypeError),
        (
            "entmax.entmax_bisect_loss(x, LABELS, 1.5, 50)",
            "fyt.entmax_loss(x, LABELS, 1.5, 50)",
            ValueError,
        ),
        ("entmax.SparsemaxLoss(100)", "fyt.SparsemaxLoss(100)", TypeError),
    ],
    '`reduction="elementwise_mean"`': [
        (
            "entmax.Entmax15Loss(reduction='elementwise_mean')(x, LABELS)",
            "fyt.EntmaxLoss(reduction='elementwise_mean')(x, LABELS)",
            ValueError,
        )
    ],
    "α < 1": [("entmax.entmax_bisect(x, 0.5)", "fyt.entmax(x, 0.5)", ValueError)],
    "Gradient of a loss in α": [
        (
            "entmax.entmax_bisect_loss(x, LABELS, 1 + x[0, 0].sigmoid()).sum().backward()",
            "fyt.entmax_loss(x, LABELS, 1 + x[0, 0].sigmoid()).backward()",
            NotImplementedError,
        )
    ],
    BUDGETS: [
        ("entmax.budget_bisect(x, 1.5)", "fy.Budget(1.5, 1.5)", ValueError),
        ("entmax.budget_bisect(x, 8)", "fyt.predict(x, fy.Budget(8, 8))", ValueError),
        ("entmax.budget_bisect(x, LABELS[:, None])", "fy.Budget(LABELS, LABELS)", ValueError),
    ],
    "Per-row α of normmax": [
        (
            "entmax.normmax_bisect(x, LABELS[:, None] + 2.0)",
            "fy.Norm(LABELS[:, None] + 2.0)",
            TypeError,
        )
    ],
    DEFAULTS: [
        ("entmax.normmax_bisect(x)", "fy.Norm()", TypeError),
        ("entmax.budget_bisect(x)", "fy.Budget()", TypeError),
        ("entmax.budget_bisect(x, dim=0)", "fyt.predict(x, fy.Budget(2, 2), dim=0)", TypeError),
    ],
    "Positional `batch_first`": [("torchcrf.CRF(5, True)", "fyt.CRF(5, True)", TypeError)],
    "Positional `reduction`": [
        ("peer(emissions, tags, mask, 'sum')", "crf(emissions, tags, mask, 'sum')", TypeError)
    ],
    "An unmasked tag of -1": [
        ("peer(emissions, tags - 1)", "crf(emissions, tags - 1)", ValueError)
    ],
}
# For each case: a call that the peer rejects, its translation, and the expected result of that.
REJECTED_BY_PEER = {
    "A label of -100": [
        (
            "entmax.Entmax15Loss()(x, LABELS.where(LABELS != 2, -100))",
            "fyt.EntmaxLoss()(x, LABELS.where(LABELS != 2, -100))",
            "entmax.Entmax15Loss()(x[:3], LABELS[:3])",
        )
    ],
    "A row that is all `-inf`, or holds NaN": [
        ("entmax.entmax15(x - torch.inf)", "fyt.entmax(x - torch.inf)", "x * torch.nan"),
        ("entmax.sparsemax(x * torch.nan)", "fyt.sparsemax(x * torch.nan)", "x * torch.nan"),
        ("entmax.sparsemax(x - torch.inf)", "fyt.sparsemax(x, mask=x > 99)", "x * 0"),
    ],
    "Integer scores": [
        ("entmax.sparsemax(LABELS)", "fyt.sparsemax(LABELS)", "entmax.sparsemax(LABELS.double())")
    ],
    "Losses with more axes, or proportions as targets": [
        (
            "entmax.entmax15_loss(x.T[None], LABELS[None])",
            "fyt.entmax_loss(x.T[None], LABELS[None], dim=1)",
            "entmax.entmax15_loss(x, LABELS).mean()",
        ),
        (
            "entmax.entmax15_loss(x, torch.eye(7)[LABELS])",
            "fyt.entmax_loss(x, torch.eye(7)[LABELS])",
            "entmax.entmax15_loss(x, LABELS).mean()",
        ),
    ],
    "`weight`, `label_smoothing`": [
        (
            "entmax.Entmax15Loss(weight=torch.eye(7)[0])",
            "fyt.EntmaxLoss(weight=torch.eye(7)[0])(x, LABELS)",
            "entmax.entmax15_loss(x, LABELS)[0]",
        ),
        (
            "entmax.Entmax15Loss(label_smoothing=1.0)",
            "fyt.EntmaxLoss(label_smoothing=1.0)(x, LABELS)",
            "fyt.entmax_loss(x, torch.full_like(x, 1 / 7))",
        ),
    ],
    "`torch.func` transforms": [
        ("torch.vmap(entmax.entmax15)(x)", "torch.vmap(fyt.entmax)(x)", "entmax.entmax15(x)")
    ],
    "The tag -100 with fewer than 100 tags": [
        (
            "peer(emissions, tags.where(mask, -100), mask)",
            "crf(emissions, tags.where(mask, -100))",
            "-peer(emissions, tags, mask, 'mean')",
        )
    ],
    "A mask that starts with False": [
        (
            "peer(emissions, tags, ~mask)",
            "crf(emissions, tags, ~mask, reduction='sum')",
            "-peer(emissions[1:, 2:], tags[1:, 2:])",
        )
    ],
    "An int64 mask, or one of shape `(n,)`": [
        (
            "peer(emissions, tags, mask.long())",
            "crf(emissions, tags, mask.long())",
            "-peer(emissions, tags, mask, 'mean')",
        ),
        (
            "peer(emissions, tags, mask[1])",
            "crf(emissions, tags, mask[1])",
            "-peer(emissions[:, :2], tags[:, :2], None, 'mean')",
        ),
    ],
    "No batch axis, or several": [
        (
            "peer(emissions[0], tags[0])",
            "crf(emissions[0], tags[0])",
            "-peer(emissions[:1], tags[:1])",
        ),
        (
            "peer(emissions[None], tags[None])",
            "crf(emissions[None], tags[None])",
            "-peer(emissions, tags, None, 'mean')",
        ),
    ],
}
CHECKED_CASES += [*REJECTED_BY_FYSOLVE, *REJECTED_BY_PEER]


def make_crf_example(num_tags=3, batch_first=True):
    """Return the peer's layer, an equal `CRF`, and emissions, tags and a mask for them."""
    torch.manual_seed(0)
    peer = torchcrf.CRF(num_tags, batch_first).double()
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter)
    crf = fyt.CRF(num_tags, batch_first=batch_first).double()
    crf.load_state_dict(peer.state_dict())
    emissions = torch.randn(2, 4, num_tags, dtype=torch.float64, requires_grad=True)
    batch = (
        emissions,
        torch.tensor([[0, 1, 2, 1], [1, 0, 2, 2]]),
        torch.arange(4) < LABELS.new([[4], [2]]),
    )
    return peer, crf, *(part if batch_first else part.transpose(0, 1) for part in batch)


@pytest.fixture
def namespace(x):
    names = "peer", "crf", "emissions", "tags", "mask"
    return globals() | {"x": x} | dict(zip(names, make_crf_example()))


@pytest.mark.parametrize("case", REJECTED_BY_FYSOLVE)
def test_calls_rejected_by_fysolve(namespace, case):
    for peer_call, call, error in REJECTED_BY_FYSOLVE[case]:
        eval(peer_call, namespace)
        with pytest.raises(error):
            eval(call, namespace)


@pytest.mark.parametrize("case", REJECTED_BY_PEER)
def test_calls_rejected_by_peer(namespace, case):
    for peer_call, call, expected in REJECTED_BY_PEER[case]:
        with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)):
            eval(peer_call, namespace)
        assert_close(eval(call, namespace), eval(expected, namespace), equal_nan=True)


@mark_case("Sign")
@mark_case("Default reduction")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("calls", read_table_rows("pytorch-crf", "Equivalent"), ids=lambda r: r[0])
def test_equivalent_crf_calls(batch_first, calls):
    *layers, emissions, tags, mask = make_crf_example(batch_first=batch_first)
    results = []
    for crf, call in zip(layers, calls):
        loss = eval(
            call.strip("`"), {"crf": crf, "emissions": emissions, "tags": tags, "mask": mask}
        )
        results.append((loss, torch.autograd.grad(loss.sum(), [emissions, *crf.parameters()])))
    assert_close(*results)


@mark_case("Default axis order")
def test_default_axis_order():
    batch = make_crf_example()[2:4]
    assert torchcrf.CRF(3)(*batch, reduction="none").shape == (4,)
    assert fyt.CRF(3)(*batch, reduction="none").shape == (2,)


@mark_case("A mask with gaps")
def test_mask_with_gaps():
    peer, crf, emissions, tags, _ = make_crf_example()
    is_unmasked = torch.tensor([True, False, True, True])
    mask, other_tags = is_unmasked.expand(2, 4), tags.where(is_unmasked, 2)
    assert peer(emissions, tags, mask) != peer(emissions, other_tags, mask)
    expected = -peer(emissions[:, is_unmasked], tags[:, is_unmasked])
    assert_close(crf(emissions, other_tags, mask, reduction="sum"), expected)
    emissions, mask = torch.randn(20, 4, 3).double(), is_unmasked.expand(20, 4)
    best_tags = peer.decode(emissions[:, is_unmasked])
    assert (
        crf.decode(emissions, mask)[:, is_unmasked].tolist()
        == best_tags
        != peer.decode(emissions, mask)
    )


@mark_case("Result of `decode`")
def test_decode_result():
    peer, crf, emissions, _, mask = make_crf_example(batch_first=False)
    first, second = peer.decode(emissions, mask)
    assert crf.decode(emissions, mask).T.tolist() == [first, [*second, -1, -1]]


@mark_case("NaN in masked emissions")
def test_nan_padding():
    peer, crf, emissions, tags, mask = make_crf_example()
    padded = emissions.where(mask[..., None], torch.nan)
    assert peer(padded, tags, mask).isnan()
    assert_close(crf(padded, tags, mask), -peer(emissions, tags, mask, "mean"))


@mark_case("`decode` of a sentence with NaN or `+inf`, or with no allowed sequence")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_decode_of_invalid_scores(value):
    peer, crf, emissions, _, _ = make_crf_example()
    emissions.detach()[1, 2] = value
    first, second = peer.decode(emissions)
    assert min(second) >= 0 and crf.decode(emissions).tolist() == [first, [-1] * 4]


@mark_case("The tag -100 with 100 or more tags")
def test_ignored_tag_in_a_large_tag_set():
    peer, crf, emissions, tags, mask = make_crf_example(num_tags=100)
    assert peer(emissions, tags.where(mask, -100)) == peer(emissions, tags.where(mask, 0))
    assert_close(crf(emissions, tags.where(mask, -100)), -peer(emissions, tags, mask, "mean"))
