"""Validation of the arguments that both estimators take."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import sparray, spmatrix
from sklearn.utils import check_array

from fysolve.arrays import Floats, as_array, unwrap_containers

type Matrix = ArrayLike | sparray | spmatrix
type Features = Matrix | Sequence[Matrix]


def check_unmasked(values: Any, name: str) -> Any:
    """Return `values`, or raise for a masked entry, which scikit-learn's validation would read."""
    if isinstance(values, np.ndarray | list | tuple):
        return unwrap_containers(values, name)
    return values


def as_sample_weight(sample_weight: ArrayLike | None, sample_count: int) -> Floats:
    """Return validated float64 weights `(sample_count,)`, which default to ones."""
    if sample_weight is None:
        return np.ones(sample_count)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(sample_count, sample_weight)
    weights: Floats = check_array(
        as_array(sample_weight, "sample_weight"),
        ensure_2d=False,
        dtype=np.float64,
        input_name="sample_weight",
    )
    if weights.shape != (sample_count,):
        raise ValueError(f"sample_weight must have shape {(sample_count,)}, got {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            "sample_weight must be non-negative and not all zero, got weights from "
            f"{weights.min()} to {weights.max()}"
        )
    return weights
