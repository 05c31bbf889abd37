"""Oracle calls on a `concurrent.futures.Executor`."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any


def map_calls(
    executor: Executor, fn: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]
) -> list[Any]:
    """Return `fn(*args)` for each of `arguments`. Any exception cancels the pending calls."""
    futures: list[Future[Any]] = []
    try:
        # `Executor.map` would not cancel after an interrupt during submission.
        for args in arguments:
            futures.append(executor.submit(_call_and_copy, fn, *args))  # noqa: PERF401
        return [future.result() for future in futures]
    except BaseException:
        # In reverse, so that no worker starts a call while the earlier ones are cancelled.
        for future in reversed(futures):
            future.cancel()
        raise


def _call_and_copy(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn` may reuse its output buffer in the worker's next call."""
    return copy.deepcopy(fn(*args))
