"""The PyTorch adapter as a user calls it, forward and backward, beside entmax and pytorch-crf."""

import pydoc_data.topics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fysolve as fy
from bench.harness import Bench, Table, make_check

ATTENTION = [(4, 8, 33, 33), (8, 8, 128, 128), (1, 4, 500, 500)]
VOCABULARY = [(4, 32_000), (32, 32_000), (17, 50_257)]
# Sentences, words, tags.
CHAINS = [(1, 20, 9), (8, 15, 5), (32, 25, 17), (64, 50, 17), (16, 128, 9), (32, 40, 47)]

LANGUAGE_MODEL = "distilbert/distilgpt2"

# Runs in a process of its own, and prints how far the peak rose above the scores, in MB.
PEAK_MEMORY_SCRIPT = """
import re, sys, torch, entmax, fysolve.torch as fyt
step = eval("lambda x, y: " + sys.argv[1])
def read_megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024e-6
for rows in (1, 512):
    x = torch.randn(rows, 50_000, requires_grad=True)
    before = read_megabytes("VmRSS")
    result = step(x, torch.zeros(rows, dtype=torch.int64))
    result.backward(x.detach() if result.ndim else None)
print(read_megabytes("VmHWM") - before)
"""


def run(bench: Bench) -> None:
    if (torch := bench.import_optional("torch")) is None:
        return
    torch.manual_seed(0)
    if entmax := bench.import_optional("entmax"):
        compare_maps(bench, torch, entmax)
        compare_losses(bench, torch, entmax)
        if sys.platform == "linux" and bench.has_peers:
            report_peak_memory()
    if bench.has_peers:  # an older build lacks the fused loss
        compare_linear_loss(bench, torch)
    if torchcrf := bench.import_optional("torchcrf"):
        compare_crf(bench, torch, torchcrf)


def make_step(
    torch: Any, function: Callable[..., Any], inputs: Any, g: Any = None
) -> Callable[[], Any]:
    """Return a function that computes the result and the gradients."""

    def run_step() -> Any:
        result = function(*inputs)
        return result.detach(), *torch.autograd.grad(result, inputs, g)

    return run_step


def is_nearly_equal(ours: Any, peer: Any) -> bool:
    """Return whether results are equal, except in a few rows whose support rounding changes."""
    return make_check(1e-4)(ours[0], peer[0]) and all(
        ((a - b).abs() > 1e-3 * (1 + b.abs().max())).float().mean() < 1e-3
        for a, b in zip(ours[1:], peer[1:])
    )


def generate_cases(torch: Any, shapes: list[tuple[int, ...]], scales: tuple[float, ...]) -> Any:
    for shape in shapes:
        for scale in scales:
            x = (scale * torch.randn(shape)).requires_grad_()
            yield f"{'×'.join(map(str, shape))}, scale {scale}", x


def make_entmax_peers(function: Callable[..., Any], x: Any) -> dict[str, Callable[..., Any]]:
    """entmax sorts whole rows, or starts from the top `k`."""
    k_values = [None, 100] if x.shape[-1] > 200 else [None]
    return {f"entmax, k={k}": partial(function, k=k) for k in k_values[x.shape[-1] > 10_000 :]}


def compare_maps(bench: Bench, torch: Any, entmax: Any) -> None:
    import fysolve.torch as fyt

    pairs = {
        "sparsemax": (fyt.sparsemax, entmax.sparsemax),
        "1.5-entmax": (fyt.entmax, entmax.entmax15),
    }
    for name, (ours, peer) in pairs.items():
        with bench.open_table(f"torch: {name}, forward and backward", 8) as table:
            for case, x in generate_cases(torch, ATTENTION + VOCABULARY, (3, 1, 0.1)):
                make_case = partial(make_step, torch, inputs=[x], g=torch.randn_like(x))
                peers = {k: make_case(f) for k, f in make_entmax_peers(peer, x).items()}
                table.compare(case, make_case(ours), peers, is_nearly_equal)

    with bench.open_table("torch: entmax with a learned α", 20) as table:
        for case, x in generate_cases(
            torch, [(4, 8, 33, 33), (2, 8, 128, 128), (8, 32_000)], (3, 0.1)
        ):
            heads = (x.shape[1], 1, 1) if x.ndim == 4 else (1, 1)
            alpha = (1.1 + 0.8 * torch.rand(heads)).requires_grad_()
            make_case = partial(make_step, torch, inputs=[x, alpha], g=torch.randn_like(x))
            table.compare(
                case,
                make_case(fyt.entmax),
                {"entmax_bisect": make_case(entmax.entmax_bisect)},
                is_nearly_equal,
            )

    with bench.open_table("torch: maps on 10 numbers", 1) as table:
        x, g = torch.randn(1, 10, requires_grad=True), torch.randn(1, 10)
        for name, (ours, peer) in pairs.items():
            make_case = partial(make_step, torch, inputs=[x], g=g)
            table.compare(name, make_case(ours), {"entmax": make_case(peer)}, is_nearly_equal)
            peers = {"entmax": partial(peer, x.detach())}
            table.compare(
                f"{name}, forward only", partial(ours, x.detach()), peers, make_check(1e-6)
            )
        make_case = partial(
            make_step, torch, inputs=[x, torch.tensor(1.3, requires_grad=True)], g=g
        )
        table.compare(
            "learned α",
            make_case(fyt.entmax),
            {"entmax": make_case(entmax.entmax_bisect)},
            is_nearly_equal,
        )
        y = torch.tensor([3])
        ours = make_step(torch, partial(fyt.entmax_loss, target=y, alpha=2), [x])
        peer = make_step(torch, partial(entmax.SparsemaxLoss(), target=y), [x])
        table.compare("sparsemax loss", ours, {"entmax": peer}, is_nearly_equal)


def compare_losses(bench: Bench, torch: Any, entmax: Any) -> None:
    import fysolve.torch as fyt

    def compute_mean_loss(x: Any, loss: Any, y: Any) -> Any:
        return loss(x, y).mean()

    for alpha, peer in ((2, entmax.sparsemax_loss), (1.5, entmax.entmax15_loss)):
        with bench.open_table(
            f"torch: entmax loss at α = {alpha}, forward and backward", 8
        ) as table:
            for case, x in generate_cases(torch, [(4096, 128), *VOCABULARY], (3, 1, 0.1)):
                y = torch.randint(x.shape[1], x.shape[:1])
                ours = make_step(torch, partial(fyt.entmax_loss, target=y, alpha=alpha), [x])
                peers = {
                    name: make_step(torch, partial(compute_mean_loss, loss=loss, y=y), [x])
                    for name, loss in make_entmax_peers(peer, x).items()
                }
                table.compare(case, ours, peers, is_nearly_equal)


def compute_language_model_states(bench: Bench, torch: Any) -> tuple[Any, Any, Any] | None:
    """Return distilgpt2's last hidden states on 512 tokens, its output weights and the labels."""
    if (transformers := bench.import_optional("transformers")) is None:
        return None
    text = pydoc_data.topics.topics["execmodel"] + pydoc_data.topics.topics["objects"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), truncation=True).input_ids[:513])
    model = transformers.AutoModel.from_pretrained(LANGUAGE_MODEL)
    with torch.no_grad():
        return model(tokens[None, :-1]).last_hidden_state[0], model.wte.weight.clone(), tokens[1:]


def measure_extra_megabytes(step: Callable[[], Any]) -> float:
    """Return the peak resident memory of `step` on Linux, beyond that of its results."""

    def read_bytes(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_bytes("VmRSS:")
    result_bytes = sum(result.nbytes for result in step())
    return max(read_bytes("VmHWM:") - before - result_bytes, 0) / 1e6


def compare_linear_loss(bench: Bench, torch: Any) -> None:
    import fysolve.torch as fyt

    if not hasattr(fyt, "linear_entmax_loss"):  # a baseline build may predate it
        return

    def compare_steps(table: Table, name: str, hidden: Any, weight: Any, labels: Any) -> None:
        make_case = partial(
            make_step, torch, inputs=[hidden.requires_grad_(), weight.requires_grad_()]
        )
        peer = make_case(lambda x, w: torch.nn.functional.cross_entropy(x @ w.T, labels))
        for alpha in (1.5, 2.0):
            ours = make_case(partial(fyt.linear_entmax_loss, target=labels, alpha=alpha))
            note = ""
            if sys.platform == "linux":
                sizes = [measure_extra_megabytes(step) for step in (ours, peer)]
                note = "{:.0f} MB, peer {:.0f} MB".format(*sizes)
            table.compare(
                f"{name}, α = {alpha}", ours, {"linear + cross_entropy": peer}, None, note
            )

    if states := compute_language_model_states(bench, torch):
        with bench.open_table("torch: fused loss, 512×768×50257", 2) as table:
            compare_steps(table, "distilgpt2", *states)
    with bench.open_table("torch: fused loss on flat logits", 0.8) as table:
        layer = 0.01 * torch.randn(512, 768), 0.02 * torch.randn(50_257, 768)
        compare_steps(table, "logits of scale 0.006", *layer, torch.randint(50_257, (512,)))


def run_crf_step(torch: Any, model: Any, sign: int, x: Any, tags: Any, mask: Any) -> Any:
    loss = model(x, tags, mask, reduction="mean")
    loss = loss if sign > 0 else -loss
    return loss.detach(), *torch.autograd.grad(loss, [x, *model.parameters()])


def compare_crf(bench: Bench, torch: Any, torchcrf: Any) -> None:
    import fysolve.torch as fyt

    def has_same_tags(ours: Any, peer: Any) -> bool:
        return [row[row >= 0].tolist() for row in ours] == peer

    batches = []
    for size, n, m in CHAINS:
        ours, peer = fyt.CRF(m, fy.Gibbs()), torchcrf.CRF(m, batch_first=True)
        ours.load_state_dict(peer.state_dict())
        mask = torch.arange(n) < torch.randint(n // 2, n + 1, (size, 1))
        inputs = torch.randn(size, n, m, requires_grad=True), torch.randint(m, (size, n)), mask
        batches.append((f"{size} sentences of up to {n}, {m} tags", ours, peer, inputs))

    with bench.open_table("torch: a CRF training step", 5) as table:
        for case, ours, peer, inputs in batches:
            peers = {"pytorch-crf": partial(run_crf_step, torch, peer, -1, *inputs)}
            table.compare(
                case, partial(run_crf_step, torch, ours, 1, *inputs), peers, make_check(2e-3)
            )
    with bench.open_table("torch: CRF decoding", 20) as table, torch.no_grad():
        for case, ours, peer, (x, _, mask) in batches:
            peers = {"pytorch-crf": partial(peer.decode, x, mask)}
            table.compare(case, partial(ours.decode, x, mask), peers, has_same_tags)


def report_peak_memory() -> None:
    print("\nPeak memory of forward and backward, above 512 × 50,000 float32 scores (102 MB)")
    for call in (
        "fyt.entmax(x)",
        "entmax.entmax15(x)",
        "entmax.entmax15(x, k=100)",
        "fyt.entmax_loss(x, y)",
        "entmax.Entmax15Loss(k=100)(x, y)",
    ):
        peak = subprocess.run(
            [sys.executable, "-c", PEAK_MEMORY_SCRIPT, call], capture_output=True, check=True
        )
        print(f"  {call:<42} {float(peak.stdout):>6.0f} MB", flush=True)
