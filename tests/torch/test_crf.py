"""`CRF` against enumeration and pytorch-crf."""

from itertools import product

import pytest

import fysolve as fy

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")

TAGS = ["O", "B-X", "I-X"]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_crf(*arguments, **options):
    crf = fyt.CRF(3, *arguments, **options).double()
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    return crf


def make_sentences(size=4, n=5):
    return torch.randn(size, n, 3, dtype=torch.float64, requires_grad=True)


def compute_score(crf, emissions, tags):
    total = crf.start_transitions[tags[0]] + crf.end_transitions[tags[-1]]
    total = total + sum(crf.transitions[a, b] for a, b in zip(tags, tags[1:]))
    return total + sum(emissions[t, tag] for t, tag in enumerate(tags))


def test_matches_enumeration_with_constraints_and_gaps():
    crf, (emissions,) = make_crf(allowed=fyt.bio_allowed(TAGS)), make_sentences(1, 6)
    mask, tags = torch.tensor([0, 1, 0, 1, 1, 1]), torch.tensor([-100, 1, -100, 2, 0, -100])
    kept = [1, 3, 4]
    valid = [y for y in product(range(3), repeat=3) if (0, 2) not in zip((0, *y), y)]
    scores = torch.stack([compute_score(crf, emissions[kept], y) for y in valid])
    expected = scores.logsumexp(0) - compute_score(crf, emissions[kept], (1, 2, 0))
    loss, wrt = crf(emissions, tags, mask, 5), [emissions, *crf.parameters()]
    torch.testing.assert_close(loss, expected)
    marginals = torch.autograd.grad(scores.logsumexp(0), emissions, retain_graph=True)[0]
    torch.testing.assert_close(torch.autograd.grad(loss, wrt), torch.autograd.grad(expected, wrt))
    torch.testing.assert_close(crf.marginals(emissions, mask, 5), marginals)
    best = crf.decode(emissions, mask, 5)
    assert tuple(best[kept]) == valid[scores.argmax()] and (best[[0, 2, 5]] == -1).all()

    crf.omega = fy.Zero()
    perceptron = scores.max() - compute_score(crf, emissions[kept], (1, 2, 0))
    torch.testing.assert_close(crf(emissions, tags, mask, 5), perceptron)


@pytest.mark.parametrize("omega", [fy.Gibbs(), fy.SquaredL2()], ids=repr)
def test_derivatives_in_every_parameter(omega):
    crf, tags = make_crf(omega, fyt.bio_allowed(TAGS)), torch.tensor([[1, 2, 0]] * 3)
    names = [name for name, _ in crf.named_parameters()]

    def compute_loss(emissions, *parameters):
        inputs = emissions, tags, None, [3, 1, 0]
        return torch.func.functional_call(crf, dict(zip(names, parameters)), inputs)

    inputs = (make_sentences(3, 3), *crf.parameters())
    assert torch.autograd.gradcheck(compute_loss, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(compute_loss, inputs, fast_mode=True)


def test_gradients_for_each_sentence_under_vmap():
    crf, emissions = make_crf(), make_sentences()
    tags, mask = torch.randint(3, (4, 5)), torch.rand(4, 5) < 0.7

    def compute_loss(parameters, *inputs):
        return torch.func.functional_call(crf, parameters, inputs)

    gradient, parameters = torch.func.grad(compute_loss), dict(crf.named_parameters())
    each = torch.vmap(gradient, (None, 0, 0, 0))(parameters, emissions, tags, mask)
    means = {name: gradients.mean(0) for name, gradients in each.items()}
    torch.testing.assert_close(means, gradient(parameters, emissions, tags, mask))
    assert torch.equal(torch.vmap(crf.decode)(emissions, mask), crf.decode(emissions, mask))


def test_constraints_persist_after_weight_decay_and_loading():
    crf = make_crf(allowed=fyt.bio_allowed(TAGS))
    optimizer = torch.optim.AdamW(crf.parameters(), lr=0.5, weight_decay=1)
    for _ in range(5):
        crf(make_sentences(), torch.zeros(4, 5, dtype=torch.int64)).backward()
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in crf.parameters())
    crf.load_state_dict(make_crf().state_dict())
    assert crf.decode(torch.tensor([[0, -1, 1e6], [0, 0, 1e6]])).tolist() == [1, 2]
    assert crf(make_sentences(1, 2), [[0, 2]]) == torch.inf


def test_hinge_loss_and_a_large_offset_in_float32():
    crf, tags = fyt.CRF(3, fy.Zero(), cost="hamming"), (0, 2)
    emissions = torch.tensor([[0.5, 0, 0.25], [0, 0.5, 1]])
    scores = [
        compute_score(crf, emissions, y) + sum(a != b for a, b in zip(y, tags))
        for y in product(range(3), repeat=2)
    ]
    expected = max(scores) - compute_score(crf, emissions, tags)
    torch.testing.assert_close(crf(emissions + 1e6, tags), expected)


def test_large_start_scores_preserve_emissions():
    crf, emissions = fyt.CRF(2), torch.tensor([[[0, 1e-3]]])
    for parameter in crf.parameters():
        torch.nn.init.constant_(parameter, 1e6)
    torch.testing.assert_close(crf.marginals(emissions), emissions.softmax(-1))
    assert crf.decode(emissions) == crf.decode(emissions, lengths=[1]) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_small_batch_decoding_matches_general_path(dtype):
    crf, emissions = make_crf(allowed=fyt.bio_allowed(TAGS)), make_sentences(9, 6).to(dtype)
    mask = (torch.rand(6, 9) < torch.linspace(0, 1, 9)).T
    emissions = emissions.masked_fill(~mask[..., None], torch.nan)
    expected = crf.decode(emissions, mask, lengths=6)
    for kept in (mask, mask.contiguous(), mask.long()):
        assert torch.equal(crf.decode(emissions, kept), expected)
    assert torch.equal(crf.decode(emissions), expected.where(mask.all(1, keepdim=True), -1))


def test_positional_reduction_raises():
    with pytest.raises(TypeError, match="write reduction='sum'"):
        make_crf()(make_sentences(), torch.zeros(4, 5).long(), None, "sum")


def test_allowed_as_a_matrix_or_with_last_tags():
    emissions = torch.tensor([[9.0, 0, 0], [0, 5, 0]])
    assert fyt.CRF(3, allowed=torch.eye(3).bool()).decode(emissions).tolist() == [0, 0]
    assert fyt.CRF(3, allowed=fyt.Allowed(end=[0, 0, 1])).decode(emissions).tolist() == [0, 2]
    best = fyt.CRF(3, allowed=torch.zeros(3, 3).bool()).decode(make_sentences(2), lengths=[1, 2])
    assert best[0, 0] >= 0 and (best[1] == -1).all()


def test_empty_sentences_and_padding_that_holds_nan():
    crf, emissions = make_crf(), torch.full((2, 2, 3), torch.nan, requires_grad=True)
    loss = crf(emissions, torch.full((2, 2), -100), lengths=[0, 0])
    loss.backward()
    assert loss == 0 and not any(t.grad.any() for t in (emissions, *crf.parameters()))
    assert crf(make_sentences(2, 0), torch.zeros(2, 0, dtype=torch.int64)) == 0
    assert crf.decode(make_sentences(0, 4)).shape == (0, 4)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda: fyt.CRF(0), ValueError),
        (lambda: fyt.CRF(3, True), TypeError),
        (lambda: fyt.CRF(3, allowed=torch.ones(2, 2).bool()), ValueError),
        (lambda: fyt.CRF(2, allowed=[[0, -1e4], [0, 0]]), ValueError),
        (lambda: fyt.bio_allowed(["O", "PER"]), ValueError),
        (lambda: make_crf().decode(torch.zeros(2, 4)), ValueError),
        (lambda: make_crf().decode(make_sentences(), torch.ones(4, 4).bool()), ValueError),
        (lambda: make_crf().decode(make_sentences(), torch.zeros(4, 5)), TypeError),
        (lambda: make_crf().decode(make_sentences(), lengths=[1, 2]), ValueError),
        (lambda: make_crf().decode(make_sentences(), lengths=[1, 2, 3, 6]), ValueError),
        (lambda: make_crf()(make_sentences(), torch.full((4, 5), 3)), ValueError),
    ],
)
def test_invalid_input_raises(call, error):
    with pytest.raises(error):
        call()
