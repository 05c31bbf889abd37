"""Conversion of a polytope's arguments to operands, which a traced program can pass along."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fysolve._operations.base import Array
from fysolve.immutable import is_nested
from fysolve.oracles.base import Polytope
from fysolve.oracles.deferred import Arguments, Placeholder, PolytopeSpec
from fysolve.problem.signature import Batching


def get_class_and_arguments(item: Any) -> tuple[Any, Arguments]:
    """Return the class of a spec or another `Immutable`, and its constructor's named arguments."""
    if isinstance(item, PolytopeSpec):
        return item.polytope_class, item.arguments
    pairs = zip(type(item)._parameters, item._get_arguments())
    return type(item), tuple([(parameter.name, value) for parameter, value in pairs])


def extract_traced_arguments(
    spec: PolytopeSpec, is_traced: Callable[[Any], bool]
) -> tuple[Polytope | PolytopeSpec, list[Any]]:
    """Return `spec` with placeholders, and the traced arrays. If there is none, build it."""
    signature = spec.signature
    single_arrays = signature.instance_arguments.keys() - signature.tuple_arguments

    def is_operand(name: str, value: Any) -> bool:
        if name in single_arrays:  # one operand, even as a nested list
            return any(map(is_traced, iterate_leaves([value])))
        return is_traced(value)

    spec, operands = _extract_operands(spec, is_operand)
    return (spec if operands else spec.build_polytope()), operands


def extract_instance_arguments(
    polytope: Polytope | PolytopeSpec,
) -> tuple[Polytope | PolytopeSpec, list[Array]]:
    """Return `polytope` with placeholders for its remaining per-instance arrays, and those."""
    signature = polytope.signature
    if not signature.instance_arguments:
        return polytope, []
    tuples = [
        value
        for name, value in get_class_and_arguments(polytope)[1]
        if name in signature.tuple_arguments
    ]

    def is_operand(name: str, value: Any) -> bool:
        if value is None or isinstance(value, Placeholder) or any(value is t for t in tuples):
            return False
        return name in signature.instance_arguments

    spec, operands = _extract_operands(polytope, is_operand)
    return (spec if operands else polytope), [np.asarray(array) for array in operands]


def get_argument_batching(spec: PolytopeSpec) -> list[Batching | int]:
    """Return how the operand of each placeholder relates to the batch, in the operands' order."""
    instance_arguments, names = spec.signature.instance_arguments, _name_operands(spec.arguments)
    return [instance_arguments.get(names[index], Batching.SHARED) for index in range(len(names))]


def iterate_leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the entries of `values`, and of the tuples and lists nested in it."""
    for value in values:
        if is_nested(value):
            yield from iterate_leaves(value)
        else:
            yield value


def _name_operands(arguments: Arguments) -> dict[int, str]:
    """Map the index of each placeholder to the name of the argument that contains it."""
    return {
        leaf.index: name
        for name, value in arguments
        for leaf in iterate_leaves([value])
        if isinstance(leaf, Placeholder)
    }


def _extract_operands(
    polytope: Polytope | PolytopeSpec, is_operand: Callable[[str, Any], bool]
) -> tuple[PolytopeSpec, list[Any]]:
    """Replace each value that satisfies `is_operand(name, value)` with a new placeholder."""
    cls, arguments = get_class_and_arguments(polytope)
    first_index = len(_name_operands(arguments))
    operands: list[Any] = []

    def extract(name: str, value: Any) -> Any:
        if is_operand(name, value):
            operands.append(value)
            return Placeholder(first_index + len(operands) - 1, _count_axes(value))
        return tuple([extract(name, entry) for entry in value]) if is_nested(value) else value

    arguments = tuple([(name, extract(name, value)) for name, value in arguments])
    return PolytopeSpec(cls, arguments), operands


def _count_axes(value: Any) -> int:
    """`np.ndim`, without reading the values of traced arrays in a list."""
    return 1 + _count_axes(value[0]) if is_nested(value) and value else np.ndim(value)
