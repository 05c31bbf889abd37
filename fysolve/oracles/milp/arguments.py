"""Conversion of constraints and bounds, in any form that `scipy.optimize.milp` takes, to arrays."""

import reprlib
from contextlib import suppress
from typing import Any

import numpy as np

from fysolve.arrays import Floats, as_floats, copy_readonly, unwrap_containers


def stack_constraints(constraints: Any) -> tuple[Any, Floats, Floats] | None:
    """Return one matrix `(m, d)`, and its two bounds `(..., m)`."""
    from scipy.optimize import LinearConstraint
    from scipy.sparse import csc_array, issparse, vstack

    def parse_constraint(block: Any) -> tuple[Any, Floats, Floats]:
        if not isinstance(block, LinearConstraint):
            matrix, *sides = block
            if any(np.ndim(side) > 1 for side in sides):  # SciPy has no batch axes
                matrix = parse_constraint(LinearConstraint(matrix))[0]
                low, high = (np.asarray(side, np.float64) for side in sides)
                _, low, high = np.broadcast_arrays(np.empty(matrix.shape[0]), low, high)
                return matrix, low, high
            block = LinearConstraint(*block)
        return block.A, block.lb, block.ub

    constraints = unwrap_containers(constraints, "constraints", keep_sparse=True)
    if constraints is None or (isinstance(constraints, tuple | list) and not constraints):
        return None
    is_single = isinstance(constraints, LinearConstraint)
    blocks = None
    if is_single or (isinstance(constraints, tuple | list) and len(constraints) == 3):
        with suppress(TypeError, ValueError):
            blocks = [parse_constraint(constraints)]
    try:
        blocks = blocks or [parse_constraint(block) for block in constraints]
        matrices, lows, highs = zip(*blocks)
        low, high = _concatenate_sides(lows), _concatenate_sides(highs)
        if low.shape[-1] != sum(matrix.shape[0] for matrix in matrices):
            raise ValueError("lb and ub must have one entry for each row of A")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "constraints must be a LinearConstraint, a tuple (A, lb, ub), or a sequence of either, "
            f"got {reprlib.repr(constraints)}"
        ) from error
    matrix = csc_array(vstack(list(map(csc_array, matrices))), dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all() or np.isnan([low, high]).any():
        raise ValueError(
            "constraints must have finite coefficients and no NaN in lb or ub, got "
            f"{np.count_nonzero(~np.isfinite(matrix.data))} non-finite coefficients and "
            f"{np.count_nonzero(np.isnan([low, high]))} NaN bounds"
        )
    matrix.data.flags.writeable = False
    return matrix if any(map(issparse, matrices)) else copy_readonly(matrix.toarray()), low, high


def _concatenate_sides(sides: tuple[Floats, ...]) -> Floats:
    batch_shape = np.broadcast_shapes(*[side.shape[:-1] for side in sides])
    expanded = [np.broadcast_to(side, (*batch_shape, side.shape[-1])) for side in sides]
    return copy_readonly(np.concatenate(expanded, axis=-1, dtype=np.float64))


def parse_bounds(bounds: Any, name: str) -> tuple[Floats, Floats] | None:
    """Return the lower and upper bounds, broadcast to one shape of at least one axis."""
    from scipy.optimize import Bounds

    if (bounds := unwrap_containers(bounds, name)) is None:
        return None
    try:
        bounds = bounds if isinstance(bounds, Bounds) else Bounds(*bounds)
        pair = np.array(np.broadcast_arrays(bounds.lb, bounds.ub))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a Bounds or a pair (lb, ub), got {reprlib.repr(bounds)}"
        ) from error
    lower, upper = copy_readonly(as_floats(pair, name, np.float64))
    if np.isnan([lower, upper]).any():
        raise ValueError(f"{name} must not contain NaN, got lb={lower} and ub={upper}")
    return lower, upper
