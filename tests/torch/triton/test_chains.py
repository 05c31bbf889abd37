"""The public functions of `Chain`, and `CRF`, on the kernels."""

import copy
import math
import re

import pytest
import torch

import fysolve as fy
import fysolve.torch as fyt

INF, NAN = math.inf, math.nan


def generate_chains(n, m, transitions_shape, batch_shape=(2,)):
    """Scores, tags, mask and lengths, with gaps, a forbidden transition and NaN padding."""
    unary, transitions = torch.randn(*batch_shape, n, m), torch.randn(transitions_shape)
    transitions[..., 0, 1:2] = -INF
    mask = torch.rand(*batch_shape, n) < 0.8
    mask[..., 1], mask[..., 2], mask.view(-1, n)[0, 0] = False, True, False
    lengths = (n - torch.arange(math.prod(batch_shape)) % 2).view(batch_shape)
    unary[~mask | (torch.arange(n) >= lengths[..., None])] = NAN
    return unary, transitions, torch.randint(min(2, m - 1), m, mask.shape), mask, lengths


def make_chain_function(omega, cost=None):
    def compute_all(unary, transitions, tags, mask, lengths):
        theta, chain = (unary, transitions), fy.Chain(lengths, mask)
        loss = fyt.fy_loss(theta, tags, chain, omega, "none", cost)
        return loss, *fyt.predict(theta, chain, omega), fyt.predict_labels(theta, chain)

    return compute_all


def make_crf_function(crf, call):
    def call_crf(emissions, transitions, start, end, *rest):
        model = copy.deepcopy(crf).to(emissions.device)
        del model.transitions, model.start_transitions, model.end_transitions
        model.transitions, model.start_transitions, model.end_transitions = transitions, start, end
        return call(model, emissions, *rest)

    return call_crf


def call_every_method(crf, emissions, tags, *padding):
    loss = crf(emissions, tags, *padding, reduction="token_mean")
    return loss, crf.marginals(emissions, *padding), crf.decode(emissions, *padding)


@pytest.mark.parametrize(
    ("batch_shape", "shape", "omega", "cost"),
    [
        ((2,), (2, 4, 5, 5), fy.Gibbs(0.7), None),
        ((1, 2), (1, 1, 1, 5, 5), fy.Zero(), "hamming"),
        ((), (5, 5), fy.Gibbs(), "hamming"),
    ],
)
def test_ragged_chains(batch_shape, shape, omega, cost, assert_matches_host):
    arguments = generate_chains(5, 5, shape, batch_shape)
    assert_matches_host(make_chain_function(omega, cost), arguments, 2)


@pytest.mark.parametrize("omega", [fy.Gibbs(), fy.Zero()])
@pytest.mark.parametrize(("n", "m"), [(9, 1), (300, 2), (128, 9), (50, 17), (512, 37), (40, 128)])
def test_every_tile(n, m, omega, gpu, assert_matches_host):
    assert_matches_host(make_chain_function(omega), generate_chains(n, m, (m, m)), 2, 1e-4)


@pytest.mark.parametrize("omega", [fy.Gibbs(), fy.Zero()])
def test_ties_large_offsets_and_constant_lengths(omega, assert_matches_host):
    compute_all = make_chain_function(omega)
    unary, transitions = (torch.randn(1, 5, 3) / 2).round() + 1e6, torch.eye(3) - 1e6
    arguments = unary, transitions, torch.randint(3, (1, 5))
    assert_matches_host(lambda *x: compute_all(*x, None, [4]), arguments, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_crf_with_every_option(dtype, assert_matches_host):
    crf = fyt.CRF(3, allowed=fyt.bio_allowed(["O", "I", "B"]), batch_first=False, ignore_index=7)
    emissions, transitions, tags, mask, lengths = generate_chains(5, 3, (3, 3))
    tags[0, 3] = 7
    scores = [x.to(dtype) for x in (emissions.transpose(0, 1), transitions, *torch.randn(2, 3))]
    function = make_crf_function(crf, call_every_method)
    assert_matches_host(function, (*scores, tags.T, mask.T, lengths), 4)


def test_crf_with_tag_weights(assert_matches_host):
    function = make_crf_function(fyt.CRF(3, weight=[1, 2, 2]), fyt.CRF.forward)
    scores = torch.randn(1, 4, 3), torch.randn(3, 3), *torch.randn(2, 3)
    assert_matches_host(function, (*scores, torch.tensor([[0, 1, -100, 2]])), 4)


def test_small_loss_has_relative_accuracy(device):
    tags = torch.tensor([0, 2, 1], device=device)
    theta = 30 * torch.eye(3, device=device)[tags], torch.zeros(3, 3, device=device)
    loss = fyt.fy_loss(theta, tags, fy.Chain(), fy.Gibbs())
    assert loss.item() == pytest.approx(6 * math.exp(-30), rel=1e-5, abs=0)


def test_invalid_forbidden_and_empty_chains(device):
    unary, tags = torch.zeros(8, 2, 2, device=device), torch.zeros(8, 2, device=device).long()
    unary[0, 1, 0], unary[1, 0, 1], unary[2, 0, 1], unary[2, 1, 0] = NAN, INF, -INF, -INF
    tags[4, 1], tags[5, 1] = 2, 1
    theta = unary.requires_grad_(), torch.tensor([[0, -INF], [0, 0]], device=device)
    chain = fy.Chain(torch.tensor([2, 2, 2, 3, 2, 2, 0, 1], device=device))
    best = fyt.predict_labels(theta, chain)
    assert best.tolist() == [[-1, -1]] * 4 + [[0, 0], [0, 0], [-1, -1], [0, -1]]
    losses = fyt.fy_loss(theta, tags, chain, fy.Gibbs(), "none")
    assert losses.tolist() == pytest.approx([NAN] * 5 + [INF, 0, math.log(2)], nan_ok=True)
    (gradient,) = torch.autograd.grad(losses.sum(), unary)
    assert gradient[:5].isnan().all() and gradient[5:].isfinite().all() and not gradient[6].any()


def test_invalid_tag_with_tag_weights_gives_nan(device):
    crf, tags = fyt.CRF(2, weight=[1, 1]).to(device), torch.tensor([[9], [-3], [1]], device=device)
    losses = crf(torch.zeros(3, 1, 2, device=device), tags, reduction="none")
    assert losses.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda crf, x: crf.decode(x[..., :2]),
        lambda crf, x: crf.decode(x, x[..., 0]),
        lambda crf, x: crf.decode(x, x[:, :1, 0].bool()),
        lambda crf, x: crf.marginals(x, lengths=x[0, 0].long()),
        lambda crf, x: crf(x, x[0, :, 0].long()),
        lambda _, x: fyt.predict((x, x[:, :3]), fy.Chain(), fy.Gibbs()),
    ],
)
def test_invalid_argument_raises_host_error(call, device):
    with pytest.raises((ValueError, TypeError)) as expected:
        call(fyt.CRF(3), torch.zeros(2, 4, 3, dtype=torch.float64))
    message = re.escape(str(expected.value)).replace("float64", "float32")
    with pytest.raises(expected.type, match=message):
        call(fyt.CRF(3).to(device), torch.zeros(2, 4, 3, device=device))


@pytest.mark.parametrize(("m", "omega"), [(129, fy.Gibbs()), (3, fy.SquaredL2())])
def test_unsupported_chain_runs_on_host(m, omega, device):
    theta = torch.randn(2, 3, m), torch.randn(m, m)
    actual = fyt.predict(tuple(part.to(device) for part in theta), fy.Chain(), omega)
    expected = fy.predict(tuple(part.numpy() for part in theta), fy.Chain(), omega)
    torch.testing.assert_close([part.cpu().numpy() for part in actual], expected)
