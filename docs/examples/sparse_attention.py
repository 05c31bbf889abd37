"""Tags words with one layer of self-attention, in which each head learns its α.

FYSOLVE_DATA=/path/to/data python docs/examples/sparse_attention.py
"""

import torch
from neural_tagger import Batch, compute_accuracy, load_batches, train_model
from torch import Tensor, nn
from treebank import UPOS

import fysolve.torch as fyt

MAX_OFFSET = 4  # words that are further apart share one position score


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.projection = head_count, nn.Linear(width, 3 * width)
        self.position_scores = nn.Parameter(
            2 * torch.eye(2 * MAX_OFFSET + 1)[MAX_OFFSET - head_count // 2 :][:head_count]
        )
        self.raw_alpha = nn.Parameter(torch.zeros(head_count, 1, 1))

    @property
    def alpha(self) -> Tensor:
        """One for each head, between softmax at 1 and sparsemax at 2."""
        return 1 + self.raw_alpha.sigmoid()

    def forward(self, words: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        projected = self.projection(words).unflatten(-1, (3, self.head_count, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        positions = torch.arange(words.shape[1])
        offsets = (positions - positions[:, None]).clamp(-MAX_OFFSET, MAX_OFFSET) + MAX_OFFSET
        scores = queries @ keys.mT / keys.shape[-1] + self.position_scores[:, offsets]
        weights = fyt.entmax(scores.masked_fill(~mask[:, None, None], -torch.inf), self.alpha)
        return (weights @ values).transpose(1, 2).flatten(2), weights


class Tagger(nn.Module):
    def __init__(self, n_features: int, width: int = 64, head_count: int = 4) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(n_features, width), nn.Dropout(0.3)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.attention, self.output_layer = (
            Attention(width, head_count),
            nn.Linear(width, len(UPOS)),
        )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        words = self.dropout(self.embedding(batch.features).sum(2))
        context, weights = self.attention(words, batch.tags >= 0)
        return self.output_layer(words + self.dropout(context.tanh())), weights

    def compute_loss(self, batch: Batch) -> Tensor:
        return fyt.entmax_loss(self(batch)[0], batch.tags)

    def predict_tags(self, batch: Batch) -> Tensor:
        return self(batch)[0].argmax(-1)


def main(epochs: int = 8, limit: int | None = None) -> tuple[float, Tensor, Tensor]:
    training, test, n_features = load_batches(limit)
    torch.manual_seed(0)
    model = Tagger(n_features)
    train_model(model, training, epochs, "Training")
    accuracy = compute_accuracy(model, test)
    print(f"Test accuracy {accuracy:.2%}")

    with torch.no_grad():
        attended = [(model(b)[1] > 0).sum(-1).transpose(1, 2)[b.tags >= 0] for b in test]
        alphas, counts = model.attention.alpha.flatten(), torch.cat(attended).float().mean(0)
    lengths = torch.cat([(batch.tags >= 0).sum(1) for batch in test])
    print(f"Softmax would attend to {lengths.square().sum() / lengths.sum():.1f} words on average")
    for head, (alpha, count) in enumerate(zip(alphas, counts)):
        print(f"Head {head}: α went from 1.50 to {alpha:.2f}, and it attends to {count:.1f}")
    return accuracy, alphas, counts


if __name__ == "__main__":
    main()
