"""Run any operation through NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from fysolve.torch._numpy import view_as_numpy


def run_on_host(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Return `function(*options, *arrays)` as tensors, for plain CPU tensors, without copies."""
    results: tuple[Any, ...] = ()
    for result in function(*options, *map(view_as_numpy, tensors)):
        if type(result) is not float:
            result = from_numpy(result if result.flags.carray else np.array(result, order="C"))
        results += (result,)
    return results
