"""The public cache of an oracle's vertices."""

import operator
import pickle
from typing import Any

import numpy as np

from fysolve.arrays import PointLike, as_floats
from fysolve.engine.feasible_sets import group_instances, is_same_oracle
from fysolve.oracles.base import Polytope, get_polytope
from fysolve.oracles.function import OracleLike, as_polytope, get_function
from fysolve.problem.flattening import flatten_parts
from fysolve.problem.problem import Problem
from fysolve.problem.vertex_store import Partition, VertexStore


class VertexCache:
    """Vertices of one oracle, kept between calls, so that a slow oracle is called less often.

    Given as ``cache=``, it makes Frank-Wolfe optimize over the cached vertices first, and call the
    oracle only to certify the result or to find a better vertex [1]_. The gap comes from an oracle
    call, so it is as valid as without a cache. A closed form or a specialized solver is still used
    where there is one.

    Instances share vertices only if their shapes, per-instance arguments and ``-inf`` scores are
    equal. Python objects in `Oracle`'s ``args`` are compared by identity, and must not be modified.
    Integral targets of a loss are cached if a built-in polytope has verified them. The cache is
    thread-safe, and can be pickled if its oracle can.

    Parameters
    ----------
    max_size : int, default 4096
        The maximum number of vertices. They also take at most 128 MB, where long and sparse ones
        store only their nonzeros. The least recently used are evicted. A search takes time linear
        in the memory.

    Raises
    ------
    ValueError
        If `max_size` is below 1. A call raises it for an oracle other than that of the first call.

    References
    ----------
    .. [1] G. Braun, S. Pokutta and D. Zink, "Lazifying Conditional Gradient Algorithms", ICML,
       2017.

    Examples
    --------
    >>> import numpy as np
    >>> from fysolve import frank_wolfe
    >>> def argmax(scores):
    ...     return np.eye(3)[scores.argmax()]
    >>> cache = VertexCache()
    >>> int(frank_wolfe([0.2, 0.1, 0.0], argmax, cache=cache).n_iter)
    4
    >>> int(frank_wolfe([0.0, 0.3, 0.1], argmax, cache=cache).n_iter)
    1
    >>> len(cache), cache.calls
    (3, 5)
    """

    def __init__(self, max_size: int = 4096) -> None:
        if operator.index(max_size) < 1:
            raise ValueError(f"max_size must be at least 1, got {max_size}")
        self._store = VertexStore(operator.index(max_size))
        self._polytope: Polytope | None = None
        self._is_unpickled = False

    @property
    def max_size(self) -> int:
        """The maximum number of vertices. ``len(cache)`` is the current number."""
        return self._store.max_size

    @property
    def hits(self) -> int:
        """The number of Frank-Wolfe iterations that used a cached vertex instead of the oracle."""
        return self._store.hit_count

    @property
    def calls(self) -> int:
        """The number of instances that the oracle has solved for this cache, tests included."""
        return self._store.call_count

    def add(self, vertices: PointLike, oracle: OracleLike | None = None) -> None:
        """Add vertices that the caller knows to be feasible, such as the training targets.

        Their feasibility is not tested, and an infeasible one makes results wrong.

        Parameters
        ----------
        vertices : array_like of shape (k, *instance_shape), or tuple of array_like
            The k vertices, with one array for each part if the scores are a tuple. They are copied.
        oracle : Polytope or callable, optional
            Required if the oracle has per-instance arguments: the oracle for a batch of k
            instances, where vertex i is feasible for instance i. Instances with ``-inf`` scores
            outside their padding do not use added vertices.

        Raises
        ------
        ValueError
            If `vertices` is not finite, or `oracle` is not the cache's oracle.
        """
        parts = vertices if isinstance(vertices, tuple) else (vertices,)
        arrays = tuple([as_floats(part, "vertices", np.float64) for part in parts])
        if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
            raise ValueError(
                f"vertices must have shape (k, ...) in each part, got {[a.shape for a in arrays]}"
            )
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError("vertices must be finite, got NaN or infinity")
        if not len(arrays[0]):
            return
        shapes = tuple([array.shape[1:] for array in arrays])
        partitions: list[Partition] = [((shapes,), slice(None))]
        if oracle is not None:
            point: Any = arrays if isinstance(vertices, tuple) else arrays[0]
            instance = tuple([a[0] for a in arrays]) if isinstance(point, tuple) else point[0]
            polytope = as_polytope(oracle, instance)
            problem = polytope.bind(polytope.make_zero_scores(point))
            bind_cache(self, problem)
            arrays, (keys, groups) = (
                problem.flatten_batch(point, "vertices"),
                group_instances(problem),
            )
            partitions = [(key, np.flatnonzero(groups == i)) for i, key in enumerate(keys)]
        self._store.insert_vertices(partitions, flatten_parts(arrays))

    def _bind_polytope(self, polytope: Polytope) -> None:
        with self._store.lock:
            known = self._polytope
            # Unpickling copies a callable object, which then no longer equals its original.
            if not (
                known is None
                or is_same_oracle(known, polytope)
                or (self._is_unpickled and _has_same_function(known, polytope))
            ):
                raise ValueError(
                    f"cache holds the vertices of {known!r}, got another oracle, {polytope!r}. "
                    "Use one cache for each oracle, and the same function object in every call"
                )
            self._polytope, self._is_unpickled = polytope, False

    def __len__(self) -> int:
        return self._store.size

    def __bool__(self) -> bool:
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_unpickled=True)

    def __repr__(self) -> str:
        return (
            f"VertexCache(max_size={self.max_size}, size={len(self)}, hits={self.hits}, "
            f"calls={self.calls})"
        )


# Set outside the class body, where `inspect` would look for its source in the wrong file.
VertexCache.__module__ = "fysolve"


def bind_cache(cache: VertexCache, problem: Problem) -> VertexStore:
    """Return the storage of `cache`, or raise `ValueError` if it belongs to another oracle."""
    cache._bind_polytope(get_polytope(problem))
    return cache._store


def _has_same_function(first: Polytope, second: Polytope) -> bool:
    """Return whether both are an `Oracle`, and their functions have equal pickles."""
    functions = get_function(first), get_function(second)
    try:
        return None not in functions and len(set(map(pickle.dumps, functions))) == 1
    except (pickle.PicklingError, TypeError):
        return False
