"""Learns to rank labels through a `Birkhoff` layer whose scores start at exactly zero.

At zero scores every permutation ties, and the prediction is the centre of the polytope. A few
permutations are enough to give that point, but its derivative needs all of them. The layer's
gradient covers the whole face, so the network learns from its first step.

FYSOLVE_DATA=/path/to/data python docs/examples/birkhoff_layer.py
"""

import torch
from label_ranking import read_rankings
from torch import nn

import fysolve as fy
import fysolve.torch as fyt


def build_network(feature_count: int, label_count: int, width: int = 32) -> nn.Module:
    """Build a network that returns a doubly stochastic matrix `[label, rank]` for each sample."""
    output_layer = nn.Linear(width, label_count * label_count)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(
        nn.Linear(feature_count, width),
        nn.Tanh(),
        output_layer,
        nn.Unflatten(-1, (label_count, label_count)),
        fyt.Predict(fy.Birkhoff(), fy.SquaredL2()),
    )


def main(name: str = "glass", steps: int = 200) -> list[float]:
    torch.manual_seed(0)
    x, y = (torch.tensor(array, dtype=torch.float32) for array in read_rankings(name))
    training, test = torch.randperm(len(x)).split(4 * len(x) // 5)
    x = x[:, :-1]  # without the constant feature
    x = (x - x[training].mean(0)) / x[training].std(0)

    model, accuracies = build_network(x.shape[1], y.shape[1]), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    print("step  squared error  rank accuracy on the test set")
    for step in range(steps + 1):
        loss = (model(x[training]) - y[training]).square().sum((1, 2)).mean()
        if step % (steps // 4) == 0:
            ranks = fy.hungarian(model(x[test]).detach())
            accuracies.append(float((ranks == y[test].argmax(-1).numpy()).mean()))
            print(f"{step:4}  {loss.item():13.3f}  {accuracies[-1]:.1%}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return accuracies


if __name__ == "__main__":
    main()
