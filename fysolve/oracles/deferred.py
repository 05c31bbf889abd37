"""Deferred construction of a polytope whose arguments a framework is tracing."""

from collections.abc import Callable, Sequence
from typing import Any

from fysolve.immutable import Immutable, is_nested
from fysolve.problem.signature import Signature

type Arguments = tuple[tuple[str, Any], ...]

# Each adapter registers a predicate: whether any of a constructor's arguments has no values yet.
TRACER_PREDICATES: list[Callable[[tuple[Any, ...]], bool]] = []


class Placeholder(Immutable):
    """A constructor's argument with `ndim` axes that is passed as the operand at `index`."""

    index: int
    ndim: int

    def __init__(self, index: int, ndim: int = 0) -> None:
        self._set(index=index, ndim=ndim)


class PolytopeSpec(Immutable):
    """A polytope's class and its arguments by name, which may be traced arrays or placeholders.

    `Chain(lengths=n)` returns one while `n` is traced. The adapters pass the traced arrays through
    the program as operands, and build the polytope when it runs. A spec that outlives the trace
    delegates to its polytope.
    """

    polytope_class: Any
    arguments: Arguments

    def __init__(self, polytope_class: Any, arguments: Arguments) -> None:
        self._set(polytope_class=polytope_class, arguments=arguments)

    @property
    def signature(self) -> Signature:
        return self.polytope_class.infer_signature(dict(self.arguments))

    def build_polytope(self, operands: Sequence[Any] = ()) -> Any:
        """Return the polytope, with `operands` in place of the placeholders."""
        polytope = object.__new__(self.polytope_class)
        polytope.__init__(**{name: _substitute(value, operands) for name, value in self.arguments})
        return polytope

    def __call__(self, theta: Any) -> Any:
        return self.build_polytope()(theta)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.build_polytope(), name)


def allocate_polytope(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return an uninitialized instance of `cls`, or a `PolytopeSpec` if an argument is traced."""
    # A traced program needs the signature of a polytope that does not exist yet.
    if cls.__module__ == "fysolve" or isinstance(cls.signature, Signature):
        for is_traced in TRACER_PREDICATES:
            if is_traced((*args, *kwargs.values())):
                names = [parameter.name for parameter in cls._parameters]
                if len(args) <= len(names):
                    arguments = (*zip(names, args), *kwargs.items())
                    return PolytopeSpec(cls, cls._normalize_arguments(arguments))
    return object.__new__(cls)


def _substitute(value: Any, operands: Sequence[Any]) -> Any:
    if isinstance(value, Placeholder):
        return operands[value.index]
    if operands and is_nested(value):
        return tuple([_substitute(entry, operands) for entry in value])
    return value
