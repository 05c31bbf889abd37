"""Pass oracles, regularizers and losses through Dynamo, whose graphs hold tensors and numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import LowLevelCallable
from torch import Tensor

from fysolve._operations.arguments import get_class_and_arguments, iterate_leaves
from fysolve.immutable import ARGUMENT_CONVERTERS, Immutable
from fysolve.oracles.base import Polytope
from fysolve.oracles.deferred import TRACER_PREDICATES, PolytopeSpec
from fysolve.problem.signature import Signature
from fysolve.torch._lazy_dynamo import allow_in_graph, call_after_dynamo_import, disable_dynamo
from fysolve.torch._modes import is_readable
from fysolve.torch._private_api import register_opaque_tuple
from fysolve.torch._serialization import deserialize, find_class, is_builtin_class, serialize
from fysolve.torch._tensors import convert_tensors


def as_graph_node(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function(oracle, objective, *rest)` one node, or a graph break for a user's classes."""
    call_eagerly = disable_dynamo(function, "a user's oracle, regularizer or loss is Python code")

    @allow_in_graph
    def call_in_graph(oracle: Any, objective: Any, *rest: Any) -> Any:
        return function(_unflatten_object(oracle), _unflatten_object(objective), *rest)

    def call_function(oracle: Any, objective: Any, *rest: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(oracle, objective, *rest)
        if _can_flatten(oracle) and _can_flatten(objective):
            return call_in_graph(_flatten_object(oracle), _flatten_object(objective), *rest)
        return call_eagerly(oracle, objective, *rest)

    return call_function


def _is_exporting() -> bool:
    """A constant result: PyTorch 2.11 traces a direct call as True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _is_graph_constant(item: Any) -> bool:
    """Return whether the graph holds `item` serialized, so that its arrays are not inputs."""
    if not isinstance(item, Polytope):
        return False
    if _is_exporting():
        return True  # a strict export would keep NumPy arrays as tensors without values
    cls: Any = type(item)
    is_declared = is_builtin_class(cls) and isinstance(cls.signature, Signature)
    return is_declared and cls.signature.is_graph_constant


def _can_flatten(item: Any) -> bool:
    """Return whether `item` consists of this package's classes, numbers, strings and arrays."""
    if item is None or _is_graph_constant(item):
        return True
    if type(item) is tuple:
        return all(map(_can_flatten, item))
    if not isinstance(item, Immutable):
        return False
    cls, arguments = get_class_and_arguments(item)
    if not is_builtin_class(cls):
        return False
    for _, value in arguments:
        if isinstance(value, LowLevelCallable):
            return False
        for leaf in iterate_leaves([value]):
            if not (isinstance(leaf, (int, float, str, np.ndarray, Tensor)) or _can_flatten(leaf)):
                return False
    return True


def _flatten_object(item: Any) -> Any:
    """Return dicts and tuples of constants, which Dynamo guards, and of the graph's inputs."""
    if isinstance(item, tuple | list):
        return tuple([_flatten_object(entry) for entry in item])
    if isinstance(item, np.ndarray):
        return torch.as_tensor(item)
    if not isinstance(item, Immutable):
        return item
    if _is_graph_constant(item):
        id(item)  # Dynamo guards the graph on the identity of `item`, which is immutable
        return {"text": item._serialize_constant()}  # type: ignore[attr-defined]
    cls, arguments = get_class_and_arguments(item)
    return {"class": cls.__name__, "arguments": _flatten_object(arguments)}


def _serialize_constant(oracle: Immutable) -> str:
    """A method of `Polytope`: PyTorch 2.11 passes an object to a constant call only as `self`."""
    return serialize(oracle)


def _unflatten_object(value: Any) -> Any:
    """Invert `_flatten_object`. The graph is specialized to the values of symbolic numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(_unflatten_object, value))
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    if not isinstance(value, dict):
        return value
    if "text" in value:
        return deserialize(value["text"])
    cls, arguments = find_class(value["class"]), _unflatten_object(value["arguments"])
    return PolytopeSpec(cls, arguments) if issubclass(cls, Polytope) else cls(**dict(arguments))


def _has_traced_tensor(arguments: tuple[Any, ...]) -> bool:
    """Return whether NumPy cannot read the arguments of a polytope's constructor now."""
    if torch.compiler.is_dynamo_compiling():
        return True
    leaves = iterate_leaves(arguments)
    return any(isinstance(value, Tensor) and not is_readable(value) for value in leaves)


# It is first, so that Dynamo does not trace another framework's predicate.
TRACER_PREDICATES.insert(0, _has_traced_tensor)
ARGUMENT_CONVERTERS.append(convert_tensors)
Polytope._serialize_constant = _serialize_constant  # type: ignore[attr-defined]
call_after_dynamo_import(lambda: torch.compiler.assume_constant_result(_serialize_constant))
call_after_dynamo_import(lambda: torch.compiler.assume_constant_result(_is_exporting))
call_after_dynamo_import(lambda: register_opaque_tuple(LowLevelCallable))  # indexing one raises
