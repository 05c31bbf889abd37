"""`CRF`'s ignored tags, axis order, token mean and tag weights, and the shape of a mask."""

import io
import pickle
from itertools import pairwise, product

import numpy as np
import pytest

import fysolve as fy

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")
assert_close = torch.testing.assert_close

WEIGHT = torch.tensor([0.5, 4.0, 2.0], dtype=torch.float64)
OMEGAS = [fy.Gibbs(), fy.SquaredL2(), fy.Zero()]
REDUCTIONS = ["mean", "sum", "token_mean", "none"]


def make_crf(*arguments, **options):
    torch.manual_seed(0)
    crf = fyt.CRF(3, *arguments, **options).double()
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    return crf


def make_batch(size=4, n=5):
    """Return emissions, tags with some -100, a mask with gaps, and lengths."""
    torch.manual_seed(1)
    emissions = torch.randn(size, n, 3, dtype=torch.float64, requires_grad=True)
    tags = torch.randint(3, (size, n)).masked_fill(torch.rand(size, n) < 0.2, -100)
    return emissions, tags, torch.rand(size, n) < 0.8, n - torch.arange(size) % n


def add_gradients(loss, *inputs):
    return loss, torch.autograd.grad(loss.square().sum(), inputs)


@pytest.mark.parametrize("omega", OMEGAS, ids=repr)
@pytest.mark.parametrize("has_mask, has_lengths", list(product([False, True], repeat=2)))
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_positions_are_deleted(omega, has_mask, has_lengths, ignore_index):
    crf, (emissions, tags, mask, lengths) = make_crf(omega, ignore_index=ignore_index), make_batch()
    tags = tags.masked_fill(tags < 0, ignore_index)
    in_length = torch.arange(5) < lengths[:, None]
    kept = (tags != ignore_index) & (mask | (not has_mask)) & (in_length | (not has_lengths))
    inputs = emissions, *crf.parameters()
    for reduction, divisor in (("sum", 1), ("mean", 4), ("token_mean", kept.sum())):
        expected = sum(crf(x[row], y[row]) for x, y, row in zip(emissions, tags, kept)) / divisor
        padded = emissions.masked_fill(~kept[..., None], torch.nan)
        options = mask if has_mask else None, lengths if has_lengths else None, reduction
        actual = crf(padded, tags, *options)
        assert_close(add_gradients(actual, *inputs), add_gradients(expected, *inputs))


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 3)])
def test_token_mean_without_tokens_is_zero(weight, shape):
    emissions = torch.ones(*shape, 3, requires_grad=True)
    loss = make_crf(weight=weight)(emissions, torch.full(shape, -100), reduction="token_mean")
    assert loss == 0 and not torch.autograd.grad(loss, emissions)[0].any()


@pytest.mark.parametrize("batch_shape", [(), (4,), (2, 2)])
def test_position_axis_first(batch_shape):
    reference, crf = make_crf(), make_crf(batch_first=False)
    batch = [x.view(*batch_shape, *x.shape[1:]) if batch_shape else x[0] for x in make_batch()]
    (emissions, _, mask, lengths), axis = batch, len(batch_shape)
    x, y, kept = (part.movedim(axis, 0) for part in batch[:3])
    assert_close(crf(x, y, kept, lengths, "none"), reference(*batch, "none"))
    for method, size in product(("decode", "marginals"), (None, lengths)):
        expected = getattr(reference, method)(emissions, mask, size).movedim(axis, 0)
        assert_close(getattr(crf, method)(x, kept, size), expected)


@pytest.mark.parametrize("weight", [[0.5, 4, 2], [0, 3, 3], [1, 1, 1]])
def test_weighted_loss_matches_conditional_probabilities(weight):
    crf = make_crf(weight=weight, allowed=fyt.bio_allowed(["O", "B", "I"]))
    emissions, targets = make_batch(3, 4)[0], [(0, 1, 2, 0), (1, 2, 2, 1), (0, 0, 0, 0)]
    sequences = [y for y in product(range(3), repeat=4) if (0, 2) not in pairwise((0, *y))]
    paths = torch.tensor(sequences)
    scores = emissions[:, torch.arange(4), paths].sum(-1)
    scores = scores + crf.transitions[paths[:, :-1], paths[:, 1:]].sum(-1)
    scores = scores + crf.start_transitions[paths[:, 0]] + crf.end_transitions[paths[:, -1]]
    expected = torch.zeros(3, dtype=torch.float64)
    for index, target in enumerate(targets):
        consistent = torch.ones(len(paths), dtype=torch.bool)
        for position in sorted(range(4), key=lambda position: weight[target[position]]):
            log_normalizer = scores[index, consistent].logsumexp(0)
            consistent = consistent & (paths[:, position] == target[position])
            log_probability = scores[index, consistent].logsumexp(0) - log_normalizer
            expected[index] -= weight[target[position]] * log_probability
    inputs, actual = (emissions, *crf.parameters()), crf(emissions, targets, reduction="none")
    assert_close(add_gradients(actual, *inputs), add_gradients(expected, *inputs))


def test_weighted_loss_without_transitions_is_cross_entropy():
    crf, (emissions, tags, _, _) = make_crf(weight=WEIGHT), make_batch()
    for parameter in crf.parameters():
        torch.nn.init.zeros_(parameter)
    expected = torch.nn.functional.cross_entropy(emissions.mT, tags, WEIGHT)
    actual = crf(emissions, tags, reduction="token_mean")
    assert_close(add_gradients(actual, emissions), add_gradients(expected, emissions))


@pytest.mark.parametrize("omega", OMEGAS, ids=repr)
@pytest.mark.parametrize("cost", [None, "hamming"])
def test_weighted_loss_is_bounded_and_differentiable(omega, cost):
    crf, (emissions, *rest) = make_crf(omega, cost=cost, weight=WEIGHT), make_batch()
    unweighted = make_crf(omega, cost=cost)(emissions, *rest, "none")
    losses = crf(emissions, *rest, "none")
    assert ((0.5 * unweighted - 1e-9 <= losses) & (losses <= 4 * unweighted + 1e-9)).all()
    uniform = make_crf(omega, cost=cost, weight=[3, 3, 3])
    assert_close(uniform(emissions, *rest, "none"), 3 * unweighted)
    assert torch.autograd.gradcheck(
        lambda x: crf(x, *rest), emissions, check_forward_ad=True, fast_mode=True
    )


@pytest.mark.parametrize("tags", [[0, 2, 1], [2, 0, 0], [0, 2, 2]])
def test_weighted_loss_of_forbidden_tags_is_infinite(tags):
    crf = make_crf(allowed=fyt.bio_allowed(["O", "B", "I"]), weight=WEIGHT)
    losses = crf(make_batch(2, 3)[0], [tags, [0, 1, 2]], reduction="none")
    assert losses[0] == torch.inf and losses[1].isfinite()


class Tagger(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.crf = make_crf(batch_first=False, weight=weight)

    def forward(self, emissions, tags, mask, lengths):
        emissions, tags, mask = (part.transpose(0, 1) for part in (emissions, tags, mask))
        loss = self.crf(emissions, tags) + self.crf(emissions, tags, mask, lengths, "token_mean")
        return loss, self.crf.decode(emissions, mask), self.crf.marginals(emissions, mask)


def assert_same_step(actual_model, expected_model, batch):
    actual, expected = actual_model(*batch), expected_model(*batch)
    assert_close(actual, expected)
    assert_close(add_gradients(actual[0], batch[0]), add_gradients(expected[0], batch[0]))


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_options_compile_in_one_graph(weight):
    torch.compiler.reset()
    model = Tagger(weight)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (make_batch(), make_batch(6, 7)):
        assert_same_step(compiled, model, batch)


@pytest.mark.parametrize("weight, strict", [(None, False), (WEIGHT, False), (WEIGHT, True)])
def test_options_export_at_new_lengths(weight, strict):
    model, size, n = Tagger(weight), torch.export.Dim("size"), torch.export.Dim("n")
    shapes = *[{0: size, 1: n}] * 3, {0: size}
    program = torch.export.export(model, make_batch(), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    assert_same_step(torch.export.load(file).module(), model, make_batch(6, 7))


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_options_under_vmap(weight):
    crf, batch = make_crf(batch_first=False, weight=weight), make_batch()
    gradient = torch.func.grad_and_value(lambda *inputs: crf(*inputs, reduction="token_mean"))
    expected = map(torch.stack, zip(*(gradient(*sentence) for sentence in zip(*batch))))
    assert_close(torch.vmap(gradient)(*batch), tuple(expected))


def test_pickles_and_state_dict_keys():
    batch, weighted, old = make_batch(), make_crf(weight=WEIGHT), make_crf()
    assert list(weighted.state_dict()) == ["start_transitions", "end_transitions", "transitions"]
    assert pickle.loads(pickle.dumps(weighted))(*batch) == weighted(*batch)
    del old.batch_first, old.ignore_index, old._weight_table  # as version 0.1.0 pickled it
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded(*batch) == make_crf()(*batch) and repr(loaded) == repr(make_crf())


@pytest.mark.parametrize(
    "weight", [[1, 2], [1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], torch.ones(3).requires_grad_()]
)
def test_invalid_weight_raises(weight):
    with pytest.raises(ValueError, match="weight must"):
        fyt.CRF(3, weight=weight)


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_invalid_arguments_raise_with_every_option(weight, reduction):
    crf, (emissions, tags, mask, _) = make_crf(weight=weight), make_batch()
    with pytest.raises(ValueError, match=r"mask has shape \(4, 1\)"):
        crf(emissions, tags, mask[:, :1], reduction=reduction)
    with pytest.raises(ValueError, match=r"\(4, 1\)"):
        crf(emissions, tags[:, :1], reduction=reduction)
    with pytest.raises(ValueError, match="label -1"):
        crf(emissions, tags.clamp(min=-1), reduction=reduction)
    with pytest.raises(ValueError, match='"token_mean" or "none", got'):
        crf(emissions, tags, reduction=reduction.upper())


@pytest.mark.parametrize("shape", [(), (1,), (4, 1)])
def test_mask_never_broadcasts_along_positions(framework, shape):
    def predict_tags(unary, transitions, mask):
        return framework.lib.predict((unary, transitions), fy.Chain(mask=mask), fy.Gibbs())

    unary, mask = np.zeros((4, 5, 3)), np.ones(shape, bool)
    with pytest.raises(ValueError, match="each of the 5 positions"):
        fy.Chain(mask=mask)((unary, np.eye(3)))
    for function in (predict_tags, framework.jit(predict_tags)):
        with pytest.raises(ValueError, match="each of the 5 positions"):
            framework(function, unary, np.eye(3), mask)
    with pytest.raises(ValueError, match="each of the 5 positions"):
        framework(
            framework.vmap(predict_tags, (0, None, 0)), unary, np.eye(3), np.ones((4, 1), bool)
        )


def test_mask_may_be_shared_by_the_batch():
    crf, (emissions, tags, mask, _) = make_crf(), make_batch()
    for shared in (mask[0], mask[:1]):
        assert crf(emissions, tags, shared) == crf(emissions, tags, shared.expand(4, 5))
        assert_close(crf.decode(emissions, shared), crf.decode(emissions, shared.expand(4, 5)))
    with pytest.raises(ValueError, match=r"mask has shape \(4, 1\)"):
        crf.decode(emissions, mask[:, :1])


@pytest.mark.parametrize("omega", OMEGAS, ids=repr)
@pytest.mark.parametrize("weight", [None, [0, 4, 2]])
@pytest.mark.parametrize("value", [torch.inf, torch.nan, -torch.inf])
def test_overflow_affects_only_its_sentence(omega, weight, value):
    crf, (emissions, tags, mask, lengths) = make_crf(omega, weight=weight), make_batch()
    tags[1, 0], mask[1, 0] = 0, True
    overflowed = emissions.detach().clone()
    overflowed[1, 0] = value

    def compute_results(x):
        losses = crf(x.requires_grad_(), tags, mask, lengths, "none")
        return losses, *torch.autograd.grad(losses.sum(), x), crf.marginals(x, mask, lengths)

    for actual, expected in zip(compute_results(overflowed), compute_results(emissions)):
        assert actual[1].isnan().any()
        assert_close(actual[[0, 2, 3]], expected[[0, 2, 3]])
    for size in (None, lengths):
        expected = crf.decode(emissions, mask, size).index_fill(0, torch.tensor(1), -1)
        assert torch.equal(crf.decode(overflowed, mask, size), expected)
    assert torch.equal(torch.vmap(crf.decode)(overflowed, mask, lengths), expected)


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_grad_scaler_skips_a_float16_overflow(weight):
    crf = fyt.CRF(3, allowed=fyt.bio_allowed(["O", "B", "I"]), weight=weight)
    optimizer, scaler = torch.optim.SGD(crf.parameters(), 0.1), torch.amp.GradScaler("cpu")
    initial, tags = crf.transitions.detach().clone(), torch.tensor([[1, 2, -100], [0, 0, 1]])
    for magnitude in (1e5, 1.0):
        assert torch.equal(crf.transitions, initial)
        emissions = (magnitude * torch.eye(3)).expand(2, 3, 3).half()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss, best = crf(emissions, tags, reduction="token_mean"), crf.decode(emissions)
        assert (best >= 0).all() == loss.isfinite() == (magnitude == 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert crf.transitions.isfinite().all() and not torch.equal(crf.transitions, initial)


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_storages_stay_resizable(weight):
    crf, (emissions, tags, mask, lengths) = make_crf(weight=weight), make_batch()
    for reduction in REDUCTIONS:
        crf(emissions, tags, mask, lengths, reduction).sum().backward()
    crf.marginals(emissions, mask, lengths).square().sum().backward()
    crf.decode(emissions, mask)
    crf.decode(emissions, mask, lengths)
    for tensor in (emissions, tags, mask, lengths, *crf.parameters()):
        assert tensor.untyped_storage().resizable()
