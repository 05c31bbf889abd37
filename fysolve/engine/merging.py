"""Merging vertices when an active set reaches its memory budget.

A merged point is the weighted mean of a group of vertices, so μ does not change, the point is
feasible, and the gap remains a true bound. Only the group's relative weights become fixed. The
kernel raises an instance's budget by an eighth whenever the gap stops halving.
"""

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import FrankWolfeState
from fysolve.arrays import Floats, Ints


def merge_full_sets(state: FrankWolfeState, rows: Ints) -> None:
    """Shrink the active sets of the unconverged `rows` that are in `state.full_rows`."""
    full_rows, state.full_rows = state.full_rows or [], None
    for row in np.intersect1d(full_rows, rows).tolist():
        state.merge_vertices(row, select_groups(state.get_weights(row)))


def select_groups(weights: Floats) -> list[Ints]:
    """Pair the eighth of the vertices that have the smallest weights.

    Merging heavy or old vertices, or larger groups, leaves the remaining ones too little freedom:
    it takes several times more iterations, or converges only sublinearly.
    """
    pair_count = max(len(weights) // 16, 1)
    return list(np.argsort(weights, kind="stable")[: 2 * pair_count].reshape(pair_count, 2))
