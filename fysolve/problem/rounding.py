"""Removal of a solver's rounding errors from vertices and labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Ten times the integrality tolerance of the usual MIP solvers.
ROUNDING_TOLERANCE = 1e-5


def round_integral_entries(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` with each entry within `ROUNDING_TOLERANCE` of an integer rounded to it."""
    if values.dtype.kind != "f":
        return values
    rounded = np.rint(values) + 0.0  # Adding 0 converts -0.0 to 0.0.
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - rounded) <= ROUNDING_TOLERANCE, rounded, values)


def is_nearly_binary(values: NDArray[Any]) -> bool:
    """Return whether `values` holds only 0 and 1, to within `ROUNDING_TOLERANCE`."""
    rounded = round_integral_entries(values)
    # Nonzero points in small units also round to 0, but are not binary.
    return bool(((rounded == 0) | (rounded == 1)).all() and rounded.any() == values.any())
