"""The distinct vertices of one feasible set, stored in a dense or a sparse matrix."""

from functools import lru_cache
from typing import Any

import numpy as np

from fysolve.arrays import Floats, Ints

# Limits the temporary matrix of scores in a search to 8 MB.
_MAX_VALUES_PER_CHUNK = 2**20
# With fewer coordinates or more nonzeros, BLAS searches faster than a sparse product.
_MIN_SPARSE_WIDTH = 2**12
_MAX_SPARSE_DENSITY = 1 / 32


class VertexPool:
    """Vertices in the first `len(self)` rows of a dense matrix."""

    def __init__(self, vertices: Any) -> None:
        self.vertices = vertices
        self.last_used: Ints = np.empty(0, np.int64)
        # A collision only leaves a vertex out, so a random projection is a sufficient hash.
        self.hashes: dict[float, None] = {}

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def entry_count(self) -> int:
        """The memory of all vertices, in units of 8 bytes."""
        return len(self) * self.vertices.shape[1]

    def count_row_entries(self) -> Ints:
        return np.full(len(self), self.vertices.shape[1])

    def insert_vertices(self, vertices: Floats, time: int) -> None:
        start, new_rows = len(self), []
        hashes = np.einsum("ij,j->i", vertices, _get_projection(vertices.shape[1]))
        for row, value in enumerate(hashes.tolist()):
            if value not in self.hashes:
                self.hashes[value] = None
                new_rows.append(row)
        if new_rows:
            if len(self) > len(self.last_used):
                self.last_used = np.resize(self.last_used, len(self) + start // 2)
            self.last_used[start : len(self)] = time
            self._append_rows(start, vertices[new_rows])

    def find_best(self, scores: Floats, time: int) -> Floats:
        """Return the vertex with the highest score, for each row of the finite `scores`."""
        step = max(_MAX_VALUES_PER_CHUNK // len(self), 1)
        indices = np.empty(len(scores), np.intp)
        for start in range(0, len(scores), step):
            chunk = slice(start, start + step)
            self._compute_values(scores[chunk]).argmax(axis=1, out=indices[chunk])
        self.last_used[indices] = time
        return self._get_dense_rows(indices)

    def take(self, indices: Ints) -> "VertexPool":
        """Return a pool with copies of the vertices at `indices`."""
        pool, hashes = type(self)(self.vertices[indices]), list(self.hashes)
        pool.last_used = self.last_used[indices]
        pool.hashes = dict.fromkeys([hashes[index] for index in indices.tolist()])
        return pool

    def _append_rows(self, start: int, vertices: Floats) -> None:
        if len(self) > len(self.vertices):
            self.vertices = np.resize(self.vertices, (len(self.last_used), vertices.shape[1]))
        self.vertices[start : len(self)] = vertices

    def _compute_values(self, scores: Floats) -> Floats:
        return scores @ self.vertices[: len(self)].T

    def _get_dense_rows(self, indices: Ints) -> Floats:
        return self.vertices[indices]


class SparseVertexPool(VertexPool):
    """Vertices in a CSR matrix, so that memory and searches are linear in their nonzeros."""

    @property
    def entry_count(self) -> int:
        return 2 * self.vertices.nnz  # a value and an index

    def count_row_entries(self) -> Ints:
        return 2 * np.diff(self.vertices.indptr).astype(np.int64)

    def _append_rows(self, start: int, vertices: Floats) -> None:
        from scipy.sparse import csr_array, vstack

        # NumPy finds nonzeros several times faster in a flat Boolean array.
        indices = np.divmod(np.flatnonzero(vertices != 0), vertices.shape[1])
        rows = csr_array((vertices[indices], indices), vertices.shape)
        self.vertices = vstack([self.vertices, rows], format="csr")

    def _compute_values(self, scores: Floats) -> Floats:
        return (self.vertices @ scores.T).T

    def _get_dense_rows(self, indices: Ints) -> Floats:
        return self.vertices[indices].toarray()


def create_pool(vertices: Floats) -> VertexPool:
    """Return an empty pool, in the format that suits its first `vertices`."""
    shape = 0, vertices.shape[1]
    if shape[1] >= _MIN_SPARSE_WIDTH and (vertices != 0).mean() <= _MAX_SPARSE_DENSITY:
        from scipy.sparse import csr_array

        return SparseVertexPool(csr_array(shape))
    return VertexPool(np.empty(shape))


@lru_cache(maxsize=8)
def _get_projection(width: int) -> Floats:
    return np.random.default_rng(0).uniform(1, 2, width)
