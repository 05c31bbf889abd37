"""Conversion between the parts of a batch and one matrix with a row for each instance."""

import math
from dataclasses import replace

import numpy as np

from fysolve.arrays import Floats, Ints, Parts, as_rows
from fysolve.problem.problem import LinearPart, Problem


def flatten_parts(parts: Parts, rows: Ints | slice = slice(None)) -> Floats:
    """Concatenate the `rows` of parts `(B, ...)` into one float64 matrix."""
    return np.concatenate([as_rows(part[rows]) for part in parts], axis=1, dtype=np.float64)


def split_parts(problem: Problem, flat: Floats) -> Parts:
    """Invert `flatten_parts`, and return C-contiguous parts."""
    parts, start = [], 0
    for shape in problem.shapes:
        stop = start + math.prod(shape)
        parts.append(np.ascontiguousarray(flat[:, start:stop]).reshape(len(flat), *shape))
        start = stop
    return tuple(parts)


def replace_scores(problem: Problem, flat: Floats) -> Problem:
    """Return `problem` with the flattened scores `flat`, which no two instances share."""
    first, *tables = split_parts(problem, flat)
    linear = tuple([LinearPart(table, np.arange(len(flat), dtype=np.int64)) for table in tables])
    return replace(problem, scores=first, linear=linear, max_magnitude=math.inf)
