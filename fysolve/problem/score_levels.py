"""Decomposing rows of scores by magnitude: θ = Σ unit · coefficients + remainder."""

from typing import NamedTuple

import numpy as np

from fysolve.arrays import Bools, Floats

# Sums of non-integer coefficients can be close, so their levels need a wider separation.
FRACTIONAL_MARGIN = 256
_MAX_LEVELS = 8


class Level(NamedTuple):
    """A component `reduction[b] * coefficients[b]` that was subtracted from the scores of row b."""

    reduction: Floats
    coefficients: Floats
    unit: Floats  # the multiple of `coefficients` that remains in the scores
    is_integer: Bools  # whether all differences between vertices' sums of coefficients are integers


def shrink_levels(
    scores: Floats, diameter: Floats, gradient_bound: Floats, is_lattice: Bools, fractional: bool
) -> tuple[Floats, list[Level]]:
    """Reduce each level's unit to one that still dominates the lower levels.

    `diameter` estimates the 1-norm distance between two vertices, and `is_lattice` marks the rows
    with integer vertices. Unless `fractional` is set, only the leading integer levels are reduced.
    """
    is_forbidden = scores == -np.inf
    remainder, threshold = np.where(is_forbidden, 0, scores), diameter * gradient_bound
    components: list[tuple[Floats, Floats, Bools, Floats]] = []
    is_reducible = np.ones(len(scores), bool)
    while len(components) < _MAX_LEVELS and (np.abs(remainder).max(axis=1) > threshold).any():
        unit, coefficients, lower = _split_top_level(remainder, diameter, threshold)
        is_integer = is_lattice & (coefficients == np.rint(coefficients)).all(axis=1)
        if (rows := np.flatnonzero(~is_integer)).size:
            unit[rows], coefficients[rows], lower[rows] = _split_top_level(
                remainder[rows], 2 * FRACTIONAL_MARGIN * diameter[rows], threshold[rows]
            )
        is_reducible, remainder = is_reducible & (is_integer | fractional), lower
        margin = np.where(is_reducible, np.where(is_integer, 1, FRACTIONAL_MARGIN), np.inf)
        components.append((unit, coefficients, is_integer, margin))
    levels = []
    for unit, coefficients, is_integer, margin in reversed(components):
        with np.errstate(over="ignore"):
            lower_levels = np.abs(remainder).max(axis=1) + gradient_bound
            sufficient = _floor_to_power_of_two(2 * margin * diameter * lower_levels)
        reduced = np.where(sufficient < unit / 8, sufficient, unit)
        remainder += coefficients * reduced[:, None]
        levels.append(Level(unit - reduced, coefficients, reduced, is_integer))
    return np.where(is_forbidden, -np.inf, remainder), levels


def _split_top_level(
    scores: Floats, gap: Floats, threshold: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return unit, coefficients and remainder, split at the top magnitude ratio above `gap`."""
    magnitudes = np.sort(np.abs(scores), axis=1)
    gap, threshold = gap[:, None], threshold[:, None]
    is_above_gap = magnitudes / gap > np.pad(magnitudes[:, :-1], ((0, 0), (1, 0)))
    unit = np.maximum(
        magnitudes.max(axis=1, keepdims=True, where=is_above_gap, initial=0), threshold
    )
    residue = np.fmod(scores, unit)
    residue -= unit * np.rint(residue / unit)
    is_integer = np.abs(residue).max(axis=1, keepdims=True) <= unit / gap
    is_integer &= unit > threshold
    remainder = np.where(is_integer, residue, np.where(np.abs(scores) < unit, scores, 0))
    unit = np.where(is_integer, unit, _floor_to_power_of_two(unit))
    coefficients = np.where(is_integer, np.rint(scores / unit), (scores - remainder) / unit)
    return unit[:, 0], coefficients, remainder


def _floor_to_power_of_two(x: Floats) -> Floats:
    """Round down to a power of two. Scaling by one is exact, so it preserves ties."""
    return np.where(x < np.inf, np.ldexp(0.5, np.frexp(x)[1]), x)
