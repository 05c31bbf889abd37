"""Dynamo's decorators, deferred until the program imports Dynamo, which imports Triton.

An import hook applies them. A registration in our own traced code would be too late for an
argument that Dynamo inspects in the caller's frame, such as a `LowLevelCallable`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from fysolve.torch._private_api import DYNAMO_MODULE, skip_frames

_PENDING_CALLBACKS: list[Callable[[], object]] = []


def call_after_dynamo_import(callback: Callable[[], object]) -> None:
    """Call `callback` as soon as Dynamo is imported, and so before it traces anything."""
    if DYNAMO_MODULE in sys.modules:
        callback()
    else:
        _PENDING_CALLBACKS.append(callback)


def allow_in_graph[F: Callable[..., Any]](function: F) -> F:
    """A deferred `torch.compiler.allow_in_graph`."""
    call_after_dynamo_import(lambda: torch.compiler.allow_in_graph(function))
    return function


def disable_dynamo[**P, R](function: Callable[P, R], reason: str | None = None) -> Callable[P, R]:
    """A deferred `torch.compiler.disable`."""
    target = function

    @wraps(function)
    def call_target(*args: P.args, **kwargs: P.kwargs) -> R:
        return target(*args, **kwargs)

    def replace_target() -> None:
        nonlocal target
        target = torch.compiler.disable(function, reason=reason)
        skip_frames(call_target)

    call_after_dynamo_import(replace_target)
    return call_target


class _DynamoImportHook:
    """Makes the loader that the next finders choose for Dynamo run the pending callbacks."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != DYNAMO_MODULE:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)))
        execute_module = spec.loader.exec_module

        def execute_with_callbacks(module: ModuleType) -> None:
            execute_module(module)
            while module.__name__ == DYNAMO_MODULE and _PENDING_CALLBACKS:
                _PENDING_CALLBACKS.pop(0)()

        spec.loader.exec_module = execute_with_callbacks
        return spec


sys.meta_path.insert(0, _DynamoImportHook())
