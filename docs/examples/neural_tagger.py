"""Trains a small BiLSTM tagger in PyTorch, in which one argument selects the loss.

FYSOLVE_DATA=/path/to/data python docs/examples/neural_tagger.py
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from treebank import UPOS, Sentence, read_treebank

import fysolve as fy
import fysolve.torch as fyt

LOSSES = {"CRF": fy.Gibbs(), "SparseMAP": fy.SquaredL2(), "perceptron": fy.Zero()}


class Batch(NamedTuple):
    features: Tensor  # (sentences, max_length, features), with 0 for unknown and for padding
    tags: Tensor  # (sentences, max_length), with -100 in the padding


def extract_features(word: str) -> list[str]:
    lower, shape = word.lower(), (word[0].isupper(), word.isupper(), word[0].isdigit())
    return [lower, f"{lower[:2]}-", *(f" -{lower[-k:]}" for k in (1, 2, 3)), str(shape)]


def load_batches(limit: int | None, batch_size: int = 32) -> tuple[list[Batch], list[Batch], int]:
    """Return the training batches, the test batches and the number of features."""
    training, test = read_treebank("dev", limit), read_treebank("test", limit)
    counts = Counter(
        feature for s in training for word in s.words for feature in extract_features(word)
    )
    # Features that occur once map to 0, so that the unknown embedding is trained too.
    ids = {feature: i for i, feature in enumerate((p for p in counts if counts[p] > 1), start=1)}

    def encode_batch(sentences: list[Sentence]) -> Batch:
        words = [
            [[ids.get(p, 0) for p in extract_features(word)] for word in s.words] for s in sentences
        ]
        return Batch(
            pad_sequence([torch.tensor(sentence) for sentence in words], True),
            pad_sequence([torch.tensor(s.tags) for s in sentences], True, -100),
        )

    def make_batches(sentences: list[Sentence]) -> list[Batch]:
        ordered = sorted(sentences, key=lambda s: len(s.words))
        return [
            encode_batch(ordered[i : i + batch_size]) for i in range(0, len(ordered), batch_size)
        ]

    return make_batches(training), make_batches(test), len(ids) + 1


class Tagger(nn.Module):
    def __init__(self, n_features: int, omega: object, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(n_features, width), nn.Dropout(0.3)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.output_layer = nn.Linear(width, len(UPOS))
        self.crf = fyt.CRF(len(UPOS), omega)  # the only line that depends on the loss

    def compute_emissions(self, batch: Batch) -> Tensor:
        words = self.dropout(self.embedding(batch.features).sum(2))
        return self.output_layer(words + self.dropout(self.lstm(words)[0]))

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.crf(self.compute_emissions(batch), batch.tags)

    def predict_tags(self, batch: Batch) -> Tensor:
        return self.crf.decode(self.compute_emissions(batch), mask=batch.tags >= 0)


def train_model(model: nn.Module, batches: list[Batch], epochs: int, name: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    order = torch.cat([torch.randperm(len(batches)) for _ in range(epochs)])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(order))
    for i in tqdm(order, desc=name, unit="batch", leave=False):
        optimizer.zero_grad()
        model.compute_loss(batches[i]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


@torch.no_grad()
def compute_accuracy(model: nn.Module, batches: list[Batch]) -> float:
    is_correct = [(model.predict_tags(batch) == batch.tags)[batch.tags >= 0] for batch in batches]
    return torch.cat(is_correct).float().mean().item()


def main(epochs: int = 8, limit: int | None = None) -> dict[str, float]:
    training, test, n_features = load_batches(limit)
    results = {}
    for name, omega in LOSSES.items():
        torch.manual_seed(0)
        model = Tagger(n_features, omega)
        train_model(model, training, epochs, name)
        results[name] = compute_accuracy(model, test)
        print(f"{name:<10}  test accuracy {results[name]:.2%}")
    return results


if __name__ == "__main__":
    main()
