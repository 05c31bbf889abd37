"""The library's exceptions, and the description of an instance in their messages."""

from typing import Any

import numpy as np


class OracleError(ValueError):
    """An oracle returned something other than an optimal vertex.

    The causes are a wrong shape or dtype, NaN or infinity, a nonzero return code of a compiled
    oracle, and a vertex that scores below another of the same oracle. It is a `ValueError`.

    Examples
    --------
    >>> from fysolve import predict
    >>> predict([1.0, 2.0], lambda scores: [1.0, 0.0, 0.0])
    Traceback (most recent call last):
    fysolve.OracleError: the oracle must return shape (2,), got shape (3,)
    """


class RegularizerError(ValueError):
    """A user's regularizer returned NaN or the wrong shape, or is not convex.

    It is a `ValueError`.

    Examples
    --------
    >>> from fysolve import Regularizer, Simplex, predict
    >>> omega = Regularizer(lambda mu: mu @ mu, lambda mu: mu * float("nan"))
    >>> try:
    ...     predict([1.0, 0.9], Simplex(), omega)
    ... except RegularizerError:
    ...     print("invalid gradient")
    invalid gradient
    """


class ConvergenceError(RuntimeError):
    """A solver terminated before its duality gap reached the tolerance.

    It is a `RuntimeError`.

    Parameters
    ----------
    message : str
        The description of the failure.
    solution : Solution or None, default None
        The last iterates with their duality gaps, stored as the attribute `solution`.

    Examples
    --------
    A solve fails on this regularizer, whose kinks couple the coordinates.

    >>> import numpy as np
    >>> from fysolve import Cube, Regularizer, frank_wolfe
    >>> max_norm = Regularizer(
    ...     lambda x: np.abs(x).max(), lambda x: np.eye(3)[np.abs(x).argmax()] * np.sign(x)
    ... )
    >>> try:
    ...     frank_wolfe([0.3, -0.2, 0.1], Cube(-1, 1), max_norm)
    ... except ConvergenceError as error:
    ...     print(error.solution.gap > 0)
    True
    """

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


# Set outside a class body, where `inspect` would look for its source in the wrong file.
OracleError.__module__ = RegularizerError.__module__ = ConvergenceError.__module__ = "fysolve"


def describe_instance(flat_index: int, batch_shape: tuple[int, ...]) -> str:
    """Return the description of the instance at `flat_index` of the batch, for a message."""
    if not batch_shape:
        return "the instance"
    index = tuple(int(i) for i in np.unravel_index(flat_index, batch_shape))
    return f"instance {index[0] if len(index) == 1 else index}"
