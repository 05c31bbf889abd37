"""Chains: Viterbi against hmmlearn, and the CRF loss and a whole tagger against pytorch-crf."""

import importlib
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import fysolve as fy
from bench.harness import Bench, Call, Floats, Table, make_check


def run(bench: Bench) -> None:
    compare_viterbi(bench, bench.import_peer("hmmlearn._hmmc"))
    torchcrf = bench.import_peer("torchcrf")
    compare_crf_losses(bench, torchcrf)
    if torchcrf and bench.import_peer("conllu") and bench.import_peer("tqdm"):
        if "FYSOLVE_DATA" in os.environ:
            compare_taggers(bench, torchcrf)
        else:
            bench.missing.add("the tagger's data (FYSOLVE_DATA)")


def compare_viterbi(bench: Bench, hmmlearn: ModuleType | None) -> None:
    rng = np.random.default_rng(0)

    def compare_case(
        table: Table, size: int, n: int, m: int, scale: float = 1, note: str = ""
    ) -> None:
        unary, transitions = scale * rng.normal(size=(size, n, m)), scale * rng.normal(size=(m, m))
        lengths = rng.integers(1, n + 1, size) if note == "ragged" else None
        if note == "masked":
            unary[..., 1:][rng.random((size, n, m - 1)) < 0.5] = -np.inf
        if note == "tied":
            unary, transitions = 0 * unary, 0 * transitions
        if note == "offset 1e12":
            unary += 1e12
        inputs = [x.astype(np.float32) if note == "float32" else x for x in (unary, transitions)]
        unary, transitions = (x.astype(np.float64) for x in inputs)
        # hmmlearn takes probabilities, and logarithms only for the emissions.
        start, probabilities = np.ones(m), np.exp(transitions)
        sentences = list(unary) if lengths is None else [u[:k] for u, k in zip(unary, lengths)]

        def has_same_score(tags: Any, paths: Any) -> bool:
            return all(
                np.isclose(
                    u[np.arange(len(u)), y[: len(u)]].sum()
                    + transitions[y[: len(u) - 1], y[1 : len(u)]].sum(),
                    best,
                    rtol=1e-12,
                )
                for u, y, (best, _) in zip(sentences, tags, paths)
            )

        peers = {"hmmlearn": lambda: [hmmlearn.viterbi(start, probabilities, u) for u in sentences]}
        table.compare(
            f"{size} × {n} × {m}, scale {scale:g} {note}",
            lambda: fy.viterbi(*inputs, lengths),
            peers if hmmlearn else {},
            has_same_score,
        )

    with bench.open_table("viterbi, batches, 10 to 50 tags", 4) as table:
        shapes = [(256, 25, 10), (64, 100, 13), (64, 25, 17), (500, 9, 23), (33, 61, 33)]
        shapes += [(64, 40, 50), (8, 1000, 10)]
        for shape, scale in zip(shapes, itertools.cycle([3, 1, 0.1])):
            compare_case(table, *shape, scale)
        for note in ("ragged", "masked", "tied", "float32"):
            compare_case(table, 128, 40, 17, note=note)
    with bench.open_table("viterbi, edge cases", 1) as table:
        for m in (2, 3, 5, 9):
            compare_case(table, 256, 25, m)
            compare_case(table, 1, 20_000, m)
        for shape in [(8, 30, 129), (4, 30, 500), (1, 20, 1500), (1, 25, 17), (1, 10, 5)]:
            compare_case(table, *shape)
        compare_case(table, 64, 25, 17, note="offset 1e12")


def make_peer_loss(
    torchcrf: ModuleType, unary: Floats, transitions: Floats, tags: Any, lengths: Any
) -> Call:
    """Return a call that computes pytorch-crf's loss and its gradients."""
    import torch

    emissions, labels = torch.from_numpy(unary).requires_grad_(), torch.from_numpy(tags)
    mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
    crf = torchcrf.CRF(len(transitions), batch_first=True).to(emissions.dtype)
    crf.transitions.data = torch.from_numpy(transitions)
    for boundary_scores in (crf.start_transitions, crf.end_transitions):
        boundary_scores.requires_grad_(False).zero_()

    def compute_loss() -> tuple[Any, ...]:
        loss = -crf(emissions, labels, mask)
        return loss.detach(), *torch.autograd.grad(loss, (emissions, crf.transitions))

    return compute_loss


def compare_crf_losses(bench: Bench, torchcrf: ModuleType | None) -> None:
    rng = np.random.default_rng(1)

    def compare_case(
        table: Table, size: int, n: int, m: int, scale: float, dtype: str = "float32"
    ) -> None:
        lengths = rng.integers(n * 3 // 5, n * 7 // 5 + 1, size)
        unary = (scale * rng.normal(size=(size, lengths.max(), m))).astype(dtype)
        transitions = (scale * rng.normal(size=(m, m))).astype(dtype)
        tags = rng.integers(m, size=unary.shape[:2])

        def compute_loss() -> tuple[Any, ...]:
            losses, gradient = fy.fy_loss_and_grad(
                (unary, transitions), tags, fy.Chain(lengths), fy.Gibbs()
            )
            return losses.sum(), gradient[0], gradient[1].sum(axis=0)

        def is_close(actual: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
            rtol = np.finfo(dtype).eps * n * max(scale, 1) * 100
            return all(make_check(rtol * np.abs(x).max())(x, y) for x, y in zip(actual, expected))

        peers = {}
        if torchcrf:
            peers["pytorch-crf"] = make_peer_loss(torchcrf, unary, transitions, tags, lengths)
        table.compare(
            f"{size} × {n} × {m}, scale {scale:g}, {dtype}", compute_loss, peers, is_close
        )

    with bench.open_table(
        "CRF loss and gradient, 64 sentences of about 25 words, 17 tags", 8
    ) as table:
        for scale in (3, 1, 0.1):
            compare_case(table, 64, 25, 17, scale)
        compare_case(table, 64, 25, 17, 1, "float64")
    with bench.open_table("CRF loss and gradient, edge cases", 1) as table:
        for shape in [(1, 10, 5), (512, 30, 2), (256, 50, 9), (32, 40, 65), (4, 20, 300)]:
            compare_case(table, *shape, 1)
        for scale in (30, 100, 1e4):
            compare_case(table, 64, 25, 17, scale, "float64")


def compare_taggers(bench: Bench, torchcrf: ModuleType) -> None:
    """The same features, batches and optimizer on both sides. Only training is timed."""
    import torch

    sys.path.append(str(Path(__file__).parents[2] / "docs" / "examples"))
    example = importlib.import_module("tagger")
    sentences, m = example.read_treebank("dev"), len(example.UPOS)
    vocabulary = example.build_vocabulary(sentences)
    training = example.make_batches(sentences, vocabulary)
    test = example.make_batches(example.read_treebank("test"), vocabulary)

    def train() -> Any:
        return example.train_tagger(training, len(vocabulary), is_quiet=True)

    def train_with_peer() -> Any:
        # The example's own sparse updates, which are faster than a sparse embedding's.
        tagger, rng = example.Tagger(len(vocabulary)), np.random.default_rng(0)
        crf = torchcrf.CRF(m, batch_first=True)
        for boundary_scores in (crf.start_transitions, crf.end_transitions):
            boundary_scores.requires_grad_(False).zero_()
        for i in np.concatenate([rng.permutation(len(training)) for _ in range(5)]):
            batch = training[i]
            unary, crf.transitions.data = (
                torch.from_numpy(part).float() for part in tagger.compute_scores(batch)
            )
            tags = torch.from_numpy(batch.tags)
            loss = -crf(unary.requires_grad_(), tags.clamp(min=0), tags >= 0)
            nodes, edges = torch.autograd.grad(
                loss, (unary, crf.transitions), materialize_grads=True
            )
            tagger.apply_gradient(
                batch.feature_indices, batch.occurrences.T @ nodes.numpy().reshape(-1, m)
            )
            tagger.apply_gradient(tagger.transition_rows, edges.numpy())
        return tagger

    def compute_accuracy(tagger: Any) -> float:
        is_correct = [
            (fy.viterbi(*tagger.compute_scores(b), b.lengths) == b.tags)[b.tags >= 0] for b in test
        ]
        return np.concatenate(is_correct).mean()

    with bench.open_table("Five epochs of the tagger, SparseMAP against the CRF loss", 1) as table:
        accuracies = compute_accuracy(train()), compute_accuracy(train_with_peer())
        if accuracies[0] < 0.918 or accuracies[1] < 0.91:
            raise AssertionError(
                f"expected accuracies of at least 0.918 and 0.91, got {accuracies}"
            )
        note = f"accuracy {accuracies[0]:.2%} and {accuracies[1]:.2%}"
        table.compare("English Web Treebank", train, {"pytorch-crf": train_with_peer}, None, note)
