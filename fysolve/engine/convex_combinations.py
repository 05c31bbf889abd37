"""The weighted vertices of a finished batch, stored sparsely."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fysolve._kernels.frank_wolfe.active_set_batch import ActiveSetBatch
from fysolve.arrays import Bools, Floats, Ints, Parts


def _compute_offsets(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


class Block:
    """The vertices of consecutive instances, in a two-level compressed sparse row layout.

    `counts` has the number of vertices of each instance, and `sizes` the number of entries of each
    vertex. `index` holds each entry's position in the concatenated parts.
    """

    def __init__(
        self,
        counts: Ints,
        sizes: Ints,
        index: NDArray[np.int32],
        values: Floats,
        weights: Floats,
        is_merged: Bools | None = None,
    ) -> None:
        self.counts, self.sizes, self.index, self.weights = counts, sizes, index, weights
        self.values = values  # empty where all are 1
        # Whether an instance's vertices may include convex combinations of vertices.
        self.is_merged = np.zeros(len(counts), bool) if is_merged is None else is_merged

    @cached_property
    def _first_vertex(self) -> Ints:
        return _compute_offsets(self.counts)

    @cached_property
    def _first_entry(self) -> Ints:
        return _compute_offsets(self.sizes)

    def load_into(self, sets: ActiveSetBatch, rows: Ints, instances: Ints) -> None:
        first, stop = self._first_vertex[instances], self._first_vertex[instances + 1]
        sets.load_vertices(
            rows, first, stop, self._first_entry, self.index, self.values, self.weights
        )
        sets.is_merged[rows] = self.is_merged[instances]

    def get_weights(self, instance: int) -> Floats:
        return self.weights[self._first_vertex[instance] : self._first_vertex[instance + 1]]

    def get_vertices(self, instance: int, shapes: Sequence[tuple[int, ...]], order: Ints) -> Parts:
        """Return one instance's vertices in the given order, as a dense stack for each part."""
        first, stop = self._first_vertex[instance : instance + 2]
        entries = slice(self._first_entry[first], self._first_entry[stop])
        vertex_index = np.repeat(np.argsort(order), self.sizes[first:stop])
        index = self.index[entries]
        values = self.values[entries] if self.values.size else np.ones(len(index))
        parts = []
        for shape in shapes:
            stack = np.zeros((len(order), math.prod(shape)))
            is_in_part = (index >= 0) & (index < stack.shape[1])
            np.add.at(stack, (vertex_index[is_in_part], index[is_in_part]), values[is_in_part])
            parts.append(stack.reshape(len(order), *shape))
            index = index - stack.shape[1]
        return tuple(parts)


class ConvexCombinations:
    """The blocks of a batch, in order. Concatenating them would double the memory."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.counts = (
            blocks[0].counts
            if len(blocks) == 1
            else np.concatenate([np.empty(0, np.int64), *[block.counts for block in blocks]])
        )

    @cached_property
    def _starts(self) -> Ints:
        return _compute_offsets(np.array([len(block.counts) for block in self.blocks], np.int64))

    def find_instance(self, instance: int) -> tuple[Block, int]:
        """Return the block that holds `instance`, and the instance's index in that block."""
        block_index = self._starts.searchsorted(instance, "right") - 1
        return self.blocks[block_index], int(instance - self._starts[block_index])

    def load_into(self, sets: ActiveSetBatch, instances: Ints) -> None:
        if len(self.blocks) == 1:
            return self.blocks[0].load_into(sets, np.arange(len(instances)), instances)
        block_indices = self._starts.searchsorted(instances, "right") - 1
        for block_index in np.unique(block_indices):
            rows = np.flatnonzero(block_indices == block_index)
            self.blocks[block_index].load_into(
                sets, rows, instances[rows] - self._starts[block_index]
            )
