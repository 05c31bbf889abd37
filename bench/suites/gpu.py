"""The PyTorch adapter beside its peers on a CUDA GPU, forward and backward, with peak memory."""

import importlib
import time
from functools import partial
from typing import Any

from bench.harness import Bench, Call, Table
from bench.suites.torch import make_step, run_crf_step

DEVICE = "cuda"
MAP_SIZE = 2**26  # scores in each case, which exceeds the L2 cache
ROW_LENGTHS = [128, 1024, 8192, 32_000, 50_257, 128_000]
LINEAR_SHAPE = 8192, 2048, 128_256  # rows, hidden units, classes
# The standard deviation of the logits. 0.9 is that of a layer initialized with N(0, 0.02²).
LOGIT_SCALES = {"peaked": 3.0, "initial": 0.9, "flat": 0.02}
CHAINS = [(32, 128, 9), (32, 512, 37)]  # sentences, words, tags


def run(bench: Bench) -> None:
    if (torch := bench.import_optional("torch")) is None or not torch.cuda.is_available():
        bench.missing.add("a CUDA GPU")
        return
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    benchmark_maps(bench, torch)
    benchmark_linear_loss(bench, torch)
    benchmark_crf(bench, torch)


def measure_call(bench: Bench, torch: Any, call: Call) -> tuple[float, float]:
    """The best wall-clock seconds for a call, and the peak MB that it allocates."""

    def time_calls(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    call()  # compiles and autotunes
    torch.cuda.reset_peak_memory_stats()
    allocated, seconds = torch.cuda.memory_allocated(), time_calls(1)
    megabytes = (torch.cuda.max_memory_allocated() - allocated) / 1e6
    count = max(1, int(bench.budget / 3 / seconds))
    return min(time_calls(count) for _ in range(3)), megabytes


def record_row(
    table: Table, case: str, ours: tuple[float, float], peer: str, theirs: tuple[float, float]
) -> None:
    table.record(case, ours[0], peer, theirs[0], f"{ours[1]:.0f} MB, peer {theirs[1]:.0f} MB")


def check_agreement(case: str, ours: Any, theirs: Any, tolerance: float) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        if not error <= tolerance:
            raise AssertionError(f"{case}: the relative error {error} exceeds {tolerance}")


def benchmark_maps(bench: Bench, torch: Any) -> None:
    import fysolve.torch as fyt

    entmax, results = bench.import_peer("entmax"), []
    for length in ROW_LENGTHS:
        # Its autotuner does not key on the row length, so each length gets a new one.
        adasplash = bench.import_peer("adasplash.triton_entmax_v2")
        adasplash = adasplash and importlib.reload(adasplash)
        for dtype in (torch.float32, torch.bfloat16):
            x, g = torch.randn(2, MAP_SIZE // length, length, dtype=dtype, device=DEVICE)
            step = partial(make_step, torch, inputs=(x.requires_grad_(),), g=g)
            # Forward and backward read three arrays and write two, as 2.5 copies do.
            seconds, megabytes = measure_call(bench, torch, x.detach().clone)
            shared = {"2.5 copies": (2.5 * seconds, megabytes)}
            shared["torch.softmax"] = measure_call(
                bench, torch, step(partial(torch.softmax, dim=-1))
            )
            for alpha in (1.5, 2.0):
                case = f"{len(x)}×{length}, {str(dtype)[6:]}, α = {alpha}"
                ours, peers = step(partial(fyt.entmax, alpha=alpha)), {}
                if entmax:
                    reference = entmax.entmax15 if alpha == 1.5 else entmax.sparsemax
                    check_agreement(case, [ours()[0][:64]], [reference(x[:64].float())], 5e-3)
                    peers["entmax"] = measure_call(bench, torch, step(reference))
                if adasplash:
                    function = partial(adasplash.triton_entmax, alpha=alpha)
                    peers["adasplash"] = measure_call(bench, torch, step(function))
                results.append((case, measure_call(bench, torch, ours), shared | peers))

    targets = {"entmax": 10, "torch.softmax": 0.8, "adasplash": 2, "2.5 copies": None}
    for peer, target in targets.items():
        with bench.open_table(f"GPU: maps beside {peer}", target) as table:
            for case, ours, peers in results:
                if peer in peers:
                    record_row(table, case, ours, peer, peers[peer])


def benchmark_linear_loss(bench: Bench, torch: Any) -> None:
    import fysolve.torch as fyt

    n, h, d = LINEAR_SHAPE
    labels, functional = torch.randint(d, (n,), device=DEVICE), torch.nn.functional

    def compute_unfused(hidden: Any, weight: Any, alpha: float) -> Any:
        return fyt.entmax_loss(hidden @ weight.T, labels, alpha)

    functions = {"cross_entropy": lambda x, w: functional.cross_entropy(x @ w.T, labels)}
    if liger := bench.import_peer("liger_kernel.transformers.fused_linear_cross_entropy"):
        functions["Liger"] = lambda x, w: liger.LigerFusedLinearCrossEntropyLoss()(w, x, labels)
    hidden = torch.randn(n, h, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    results = []
    for name, scale in LOGIT_SCALES.items():
        weight = hidden.new_empty(d, h).normal_(std=scale / h**0.5).requires_grad_()
        step = partial(make_step, torch, inputs=(hidden, weight))
        peers = {peer: measure_call(bench, torch, step(f)) for peer, f in functions.items()}
        for alpha in (1.5, 2.0):
            case = f"{n}×{h}×{d}, {name}, α = {alpha}"
            ours = step(partial(fyt.linear_entmax_loss, target=labels, alpha=alpha))
            check_agreement(case, ours(), step(partial(compute_unfused, alpha=alpha))(), 0.02)
            results.append((name, case, measure_call(bench, torch, ours), peers))

    for is_flat, target in ((False, 2), (True, None)):
        with bench.open_table(f"GPU: fused loss{', flat logits' * is_flat}", target) as table:
            for name, case, ours, peers in results:
                for peer, theirs in peers.items() if (name == "flat") == is_flat else ():
                    record_row(table, case, ours, peer, theirs)


def benchmark_crf(bench: Bench, torch: Any) -> None:
    import fysolve.torch as fyt

    if (torchcrf := bench.import_peer("torchcrf")) is None:
        return
    batches = []
    for size, n, m in CHAINS:
        models = fyt.CRF(m).to(DEVICE), torchcrf.CRF(m, batch_first=True).to(DEVICE)
        models[0].load_state_dict(models[1].state_dict())
        with torch.device(DEVICE):
            x, tags = torch.randn(size, n, m, requires_grad=True), torch.randint(m, (size, n))
            mask = torch.arange(n) < torch.linspace(n // 2, n, size)[:, None]
        batches.append((f"{size}×{n}×{m}", models, (x, tags, mask)))

    with bench.open_table("GPU: a CRF training step", 50) as table:
        for case, models, inputs in batches:
            steps = [partial(run_crf_step, torch, *pair, *inputs) for pair in zip(models, (1, -1))]
            check_agreement(case, steps[0](), steps[1](), 1e-3)
            ours, theirs = (measure_call(bench, torch, step) for step in steps)
            record_row(table, case, ours, "pytorch-crf", theirs)
    with bench.open_table("GPU: CRF decoding") as table, torch.no_grad():
        for case, models, (x, _, mask) in batches:
            ours, theirs = (
                measure_call(bench, torch, partial(crf.decode, x, mask)) for crf in models
            )
            record_row(table, case, ours, "pytorch-crf", theirs)
