"""Comparison of Frank-Wolfe with a closed form."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fysolve.arrays import PointLike, as_floats
from fysolve.engine.solution import Solution
from fysolve.engine.solve import frank_wolfe
from fysolve.oracles.function import OracleLike
from fysolve.prediction import predict
from fysolve.regularizers.base import Omega

_MAX_REPEAT_COUNT = 5
_REPEAT_TIME_LIMIT = 0.05  # seconds


class Comparison(NamedTuple):
    """The result of `compare`, which prints as one line.

    Parameters
    ----------
    error : float
        The largest absolute difference in any coordinate that Ω acts on.
    oracle_calls : int
        The number of oracle calls, summed over the instances.
    frank_wolfe_seconds : float
        The duration of `frank_wolfe` on the whole batch.
    closed_form_seconds : float
        The duration of the closed form.
    solution : Solution
        The result of `frank_wolfe`, with its gaps and vertices.

    Examples
    --------
    >>> from fysolve import Simplex
    >>> from fysolve.testing import compare
    >>> print(compare([2.0, 0.0], Simplex()))
    error 0.0e+00 after ... oracle calls; Frank-Wolfe ... ms, closed form ... ms
    """

    error: float
    oracle_calls: int
    frank_wolfe_seconds: float
    closed_form_seconds: float
    solution: Solution

    def __str__(self) -> str:
        return (
            f"error {self.error:.1e} after {self.oracle_calls} oracle calls; Frank-Wolfe "
            f"{self.frank_wolfe_seconds * 1e3:.3g} ms, closed form "
            f"{self.closed_form_seconds * 1e3:.3g} ms"
        )


def compare(
    theta: PointLike,
    oracle: OracleLike,
    omega: Omega | None = None,
    closed_form: Callable[..., PointLike] | None = None,
    tol: float = 1e-9,
) -> Comparison:
    """Solve by `frank_wolfe` and by a closed form, and measure the difference and the durations.

    Of a tuple only the first part is compared, since the others need not be unique. Each duration
    is the minimum over up to 5 calls.

    Parameters
    ----------
    theta : array_like or tuple of array_like
        The scores, with any batch axes in front.
    oracle : Polytope or callable
        The maximization oracle.
    omega : regularizer, default None
        None means `SquaredL2()`.
    closed_form : callable, default None
        ``closed_form(theta)`` returns the prediction for the whole batch. None means `predict`.
    tol : float, default 1e-9
        The duality gap at which `frank_wolfe` stops. It allows an error of about √`tol`, although
        the solution for `SquaredL2` is usually exact.

    Returns
    -------
    Comparison
        The error, the number of oracle calls, the two durations and the `Solution`.

    Raises
    ------
    ValueError
        If `closed_form` returns another shape than the prediction's.

    Examples
    --------
    >>> import numpy as np
    >>> from fysolve.testing import compare
    >>> result = compare([0.3, 2.0, -1.0], lambda s: s > 0, closed_form=lambda s: np.clip(s, 0, 1))
    >>> result.error < 1e-12, result.oracle_calls
    (True, 3)
    """
    closed_form = closed_form or partial(predict, oracle=oracle, omega=omega)
    solution, frank_wolfe_seconds = _time_call(lambda: frank_wolfe(theta, oracle, omega, tol))
    result, closed_form_seconds = _time_call(lambda: closed_form(theta))
    mu = solution.mu
    if isinstance(mu, tuple):
        mu, result = mu[0], result[0] if isinstance(result, tuple) else result
    expected = as_floats(cast(ArrayLike, result), "the result of closed_form")
    if expected.shape != mu.shape:
        raise ValueError(f"closed_form must return shape {mu.shape}, got shape {expected.shape}")
    error = float(np.abs(mu - expected).max(initial=0))
    return Comparison(
        error, int(solution.n_iter.sum()), frank_wolfe_seconds, closed_form_seconds, solution
    )


def _time_call[T](call: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `call` and its minimum duration in seconds."""
    min_seconds, deadline = math.inf, time.perf_counter() + _REPEAT_TIME_LIMIT
    for _ in range(_MAX_REPEAT_COUNT):
        start = time.perf_counter()
        result = call()
        stop = time.perf_counter()
        min_seconds = min(min_seconds, stop - start)
        if stop > deadline:
            break
    return result, min_seconds
