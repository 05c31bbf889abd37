"""Tag weights for `CRF`: a non-negative combination of conditional losses."""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fysolve.torch._tensors import as_floats


def tabulate_weights(weight: Tensor | ArrayLike, num_tags: int) -> tuple[Tensor, Tensor]:
    """Return the validated weights `(num_tags,)`, and their distinct values in ascending order."""
    weights = as_floats(weight, "weight")
    if weights.requires_grad:
        raise ValueError("weight must be a constant, got a tensor with requires_grad=True")
    if weights.shape != (num_tags,):
        raise ValueError(f"weight must have shape {(num_tags,)}, got {tuple(weights.shape)}")
    weights = weights.to("cpu", torch.float64, copy=True)
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError(f"weight must be finite and at least 0, got {weights.tolist()}")
    return weights, weights.unique()


def compute_weighted_losses(
    compute_losses: Callable[[Tensor, Tensor], Tensor],
    emissions: Tensor,
    tags: Tensor,
    token_weights: Tensor,
    thresholds: Tensor,
) -> Tensor:
    """Integrate over τ the loss with the tags of weight below τ fixed to the target's.

    `tags` is -1 and `token_weights` is 0 where a position is left out. The integrand changes only
    at the ascending `thresholds`, so a sum over them is exact. `compute_losses(emissions, tags)`
    must leave out the tag -1.
    """
    # Up to the lowest threshold, no tag is fixed.
    losses, lowest = compute_losses(emissions, tags), thresholds[0]
    is_finite = losses.isfinite()
    losses = losses * torch.where(is_finite, lowest, 1)

    # The other thresholds form a new batch axis. A sentence gets no positions at a threshold that
    # does not occur in it, or if its target is forbidden: fixing tags could leave no sequence.
    thresholds = thresholds.view(-1, *[1] * tags.ndim)
    occurs = (token_weights == thresholds).any(-1, keepdim=True) & is_finite[..., None]
    widths = torch.where(occurs, thresholds, lowest)[..., 0].cummax(0).values.diff(dim=0)
    is_wrong = torch.arange(emissions.shape[-1], device=tags.device) != tags[..., None]
    is_fixed = token_weights < thresholds[1:]
    conditioned = torch.where(is_fixed[..., None] & is_wrong, -math.inf, emissions)
    return losses + (widths * compute_losses(conditioned, torch.where(occurs[1:], tags, -1))).sum(0)
