"""What only a GPU can check: synchronization, CUDA graphs, Inductor, streams and large offsets."""

import pytest
import torch

import fysolve as fy
import fysolve.torch as fyt


@pytest.fixture(params=["maps", "chain", "crf"])
def model(request, gpu):
    """A scalar function, and the tensors that it is differentiated in."""
    torch.manual_seed(0)
    allowed = ~torch.eye(9, dtype=torch.bool).roll(1, 0)
    crf = fyt.CRF(9, allowed=allowed, weight=[1] * 8 + [2]).to(gpu)
    with torch.device(gpu):
        x, g = torch.randn(4, 20, 9, requires_grad=True), torch.randn(4, 20, 9)
        alpha = torch.full((4, 1, 1), 1.3, requires_grad=True)
        tags, lengths = torch.arange(4)[:, None].repeat(1, 20), torch.tensor([20, 7, 1, 15])
        mask, weight = torch.rand(4, 20) < 0.8, torch.rand(9)

    def compute_maps():
        p = fyt.entmax(x, alpha, mask=mask[..., None]) + fyt.sparsemax(x.bfloat16(), 1)
        return (p * g).sum() + fyt.entmax_loss(x, tags, weight=weight)

    def compute_chain():
        theta, chain = (x, crf.transitions), fy.Chain(lengths, mask)
        loss = fyt.fy_loss(theta, fyt.predict_labels(theta, chain), chain, fy.Gibbs())
        return loss + (fyt.predict(theta, chain, fy.Gibbs())[0] * g).sum()

    def compute_crf():
        loss = crf(x, tags, mask, lengths, "token_mean")
        return loss + (crf.marginals(x, mask) * g).sum() + crf.decode(x, lengths=lengths).sum()

    return {
        "maps": (compute_maps, (x, alpha)),
        "chain": (compute_chain, (x, crf.transitions)),
        "crf": (compute_crf, (x, *crf.parameters())),
    }[request.param]


def compute_step(function, inputs):
    loss = function()
    return loss.detach(), *torch.autograd.grad(loss, inputs)


def test_step_does_not_synchronize(model):
    expected = compute_step(*model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_step(*model)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


def test_cuda_graph_replays_step_on_new_scores(model):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        compute_step(*model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = compute_step(*model)
    model[1][0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, compute_step(*model))


def test_inductor_compiles_full_graph(model):
    actual = compute_step(torch.compile(model[0], fullgraph=True), model[1])
    torch.testing.assert_close(actual, compute_step(*model), rtol=0.02, atol=0.02)


def test_host_operation_follows_current_stream(gpu):
    scores = torch.randn(16, 200, 200)
    expected, x = fyt.predict(scores, fy.Birkhoff(), fy.Zero()), scores.to(gpu)
    with torch.cuda.stream(torch.cuda.Stream()):
        delayed = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        actual = fyt.predict(delayed.copy_(x), fy.Birkhoff([200, 200]), fy.Zero())
        assert actual.is_cuda and torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(("shape", "dim"), [((2**24 + 8, 128), 1), ((2**15 + 8, 2**16), 0)])
def test_entmax_beyond_32_bit_offsets(shape, dim, gpu):
    def compute_results(x, dim):
        p = fyt.entmax(x.requires_grad_(), 1.5, dim)
        labels = torch.ones_like(x.select(dim, 0), dtype=torch.int64)
        loss = fyt.entmax_loss(x, labels, reduction="sum", dim=dim)
        results = p, *torch.autograd.grad(p, x, x), *torch.autograd.grad(loss, x)
        return [result.detach().movedim(dim, 1)[-8:] for result in results]

    x = torch.randn(shape, dtype=torch.bfloat16, device=gpu)
    expected = compute_results(x.movedim(dim, 1)[-8:].cpu(), 1)
    actual = compute_results(x, dim)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=4e-3, check_device=False)


def test_crf_beyond_32_bit_offsets(gpu):
    crf, emissions = fyt.CRF(16).to(gpu), torch.randn(2**21 + 2, 64, 16, device=gpu)
    for method in (crf.decode, torch.no_grad(crf.marginals)):
        torch.testing.assert_close(method(emissions)[-2:], method(emissions[-2:]))
