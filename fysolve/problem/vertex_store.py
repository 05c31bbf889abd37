"""Bounded, thread-safe storage of flattened vertices, partitioned by feasible set."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fysolve.arrays import Floats, Ints
from fysolve.problem.vertex_pool import VertexPool, create_pool

# Over all vertices, which then take 128 MB.
MAX_ENTRIES = 2**24

# The key of a feasible set, and the indices of the rows that belong to it.
type Partition = tuple[Hashable, Ints | slice]


class VertexStore:
    """A `VertexPool` for each key. Past `max_size` or `MAX_ENTRIES`, it evicts in LRU order."""

    def __init__(self, max_size: int) -> None:
        self.max_size, self.size, self.entry_count, self.time = max_size, 0, 0, 0
        self.hit_count = self.call_count = 0
        self.pools: dict[Hashable, VertexPool] = {}
        self.passed_checks: set[str] = set()  # see `get_passed_checks`
        self.lock = threading.RLock()

    def insert_vertices(self, partitions: Sequence[Partition], vertices: Floats) -> None:
        with self.lock, np.errstate(all="ignore"):
            self.time += 1
            for key, rows in partitions:
                if (pool := self.pools.get(key)) is None:
                    pool = self.pools[key] = create_pool(vertices[rows])
                size, entry_count = len(pool), pool.entry_count
                pool.insert_vertices(vertices[rows], self.time)
                self.size += len(pool) - size
                self.entry_count += pool.entry_count - entry_count
            if self.size > self.max_size or self.entry_count > MAX_ENTRIES:
                self._evict_vertices()

    def find_best(self, partitions: Sequence[Partition], scores: Floats) -> Floats:
        """Return each row's best stored vertex, or NaN if its feasible set has none."""
        vertices = np.full(scores.shape, np.nan)
        with self.lock:
            self.time += 1
            for key, rows in partitions:
                if pool := self.pools.get(key):
                    vertices[rows] = pool.find_best(scores[rows], self.time)
        return vertices

    def record_counts(self, hit_count: int = 0, call_count: int = 0) -> None:
        with self.lock:
            self.hit_count += hit_count
            self.call_count += call_count

    def _evict_vertices(self) -> None:
        """Shrink to three quarters of the capacity, which amortizes the copies."""
        times = np.concatenate([pool.last_used[: len(pool)] for pool in self.pools.values()])
        entry_counts = np.concatenate([pool.count_row_entries() for pool in self.pools.values()])
        order = np.argsort(times, kind="stable")[::-1]
        fitting_count = int(np.count_nonzero(entry_counts[order].cumsum() <= MAX_ENTRIES))
        capacity = min(max(fitting_count, 1), self.max_size)
        is_retained, start = np.zeros(len(times), bool), 0
        is_retained[order[: capacity - capacity // 4]] = True
        for key, pool in self.pools.items():
            self.pools[key] = pool.take(np.flatnonzero(is_retained[start : start + len(pool)]))
            start += len(pool)
        self.pools = {key: pool for key, pool in self.pools.items() if pool}
        self.size, self.entry_count = int(is_retained.sum()), int(entry_counts[is_retained].sum())

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            pools = {key: pool.take(np.arange(len(pool))) for key, pool in self.pools.items()}
            return vars(self) | {"pools": pools, "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())
