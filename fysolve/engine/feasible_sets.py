"""Deciding which instances have the same feasible set, so that they can share vertices."""

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from fysolve.arrays import Ints, as_rows
from fysolve.immutable import is_equal
from fysolve.oracles.base import Polytope, get_polytope
from fysolve.problem.problem import Problem


class _Identity:
    """Compares an object by identity, and keeps it alive so that its address is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_same_oracle(first: Polytope, second: Polytope) -> bool:
    """Return whether two polytopes differ at most in per-instance arguments and executors."""
    if first is second or type(first) is not type(second):
        return first is second
    per_instance = first.signature.instance_arguments
    return first == second or (
        bool(per_instance)
        and per_instance == second.signature.instance_arguments
        and all(
            is_equal(getattr(first, name), getattr(second, name))
            for name in [parameter.name for parameter in first._parameters]
            if name not in per_instance and name != "executor"
        )
    )


def group_instances(problem: Problem) -> tuple[list[Hashable], Ints]:
    """Return a key for each distinct feasible set, and each instance's index into those keys.

    The key is `(problem.shapes,)` if there is no per-instance data and no forbidden coordinate.
    """
    columns = list(problem.args)
    if problem.padding is not None:
        columns.append(problem.padding)
    # Arguments that `prepare` did not convert to per-instance data apply to the whole batch.
    polytope = get_polytope(problem)
    names = () if columns else polytope.signature.instance_arguments
    values = [getattr(polytope, name) for name in names]
    common = problem.shapes, *[_make_key(x) for x in values if not (x is None or is_equal(x, ()))]

    masks = [as_rows(problem.scores) == -np.inf]
    masks += [as_rows(table == -np.inf)[indices] for table, indices in problem.linear]
    if not (columns or any(mask.any() for mask in masks)):
        return [common], np.zeros(len(problem), np.int64)
    indices: dict[Hashable, int] = {}
    groups = np.empty(len(problem), np.int64)
    for row, mask in enumerate(np.packbits(np.concatenate(masks, axis=1), axis=1)):
        key = common + tuple([_make_key(column[row, ...]) for column in columns])
        groups[row] = indices.setdefault(
            (*key, ("mask", _make_key(mask))) if mask.any() else key, len(indices)
        )
    return list(indices), groups


def _make_key(value: Any) -> Hashable:
    array = np.asarray(value)
    if array.dtype.hasobject:
        return array.shape, *map(_Identity, array.flat)
    return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()
