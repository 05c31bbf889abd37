"""Entmax with its mask as an operand, for a device kernel that applies it in the same pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fysolve._operations import formulas
from fysolve._operations.base import Array, Layout
from fysolve._operations.entmax import Entmax
from fysolve.problem.signature import Batching


class MaskedEntmax(Entmax):
    """`(x[, alpha], mask) -> (p,)`. Its derivatives depend on the mask only through p."""

    def compute(self, *operands: Array) -> Sequence[Array]:
        x, *learned, mask = operands

        def compute_entmax(scores: Any) -> Array:
            return Entmax.compute(self, scores, *learned)[0]

        return (formulas.apply_masked(np, compute_entmax, x, mask, self.axis),)

    def infer_layout(self, *ndims: int) -> Layout:
        return 0, [Batching.BATCHED, *[ndims[0]] * (len(ndims) - 1)]
