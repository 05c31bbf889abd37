"""The value semantics that oracles and regularizers share."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Each adapter may append a function that converts its arrays in a public constructor's argument.
ARGUMENT_CONVERTERS: list[Callable[[Any], Any]] = []


class Immutable:
    """A value object that is compared, printed and pickled by its constructor's arguments.

    A subclass stores each argument in an attribute of the same name, through `_set`. A pickle
    holds only the public class name and those arguments, so it is independent of private state.
    """

    _parameters: tuple[inspect.Parameter, ...] = ()

    def __init__(self) -> None:
        pass

    def __init_subclass__(cls, public: bool = False) -> None:
        cls._parameters = tuple(inspect.signature(cls.__init__).parameters.values())[1:]
        if public:
            # An assignment under `ABCMeta` bypasses this descriptor, which also removes the
            # `__firstlineno__` that `inspect` would look up in the wrong file.
            vars(type)["__module__"].__set__(cls, "fysolve")
            if cls._parameters:
                cls.__init__ = _wrap_constructor(cls.__init__)  # type: ignore[method-assign]

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"{type(self).__name__} is immutable: construct a new instance to set {name}"
        )

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name}")

    def _get_arguments(self) -> tuple[Any, ...]:
        return tuple(getattr(self, parameter.name) for parameter in self._parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._get_arguments()

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and is_equal(self._get_arguments(), other._get_arguments())

    def __hash__(self) -> int:
        numbers = (value for value in self._get_arguments() if isinstance(value, int | float))
        return hash((type(self), *numbers))

    def __repr__(self) -> str:
        fields = (
            f"{parameter.name}={_format_value(value)}"
            for parameter, value in zip(self._parameters, self._get_arguments())
            if not is_equal(value, parameter.default)
        )
        return f"{type(self).__name__}({', '.join(fields)})"


def is_low_level(value: Any) -> bool:
    """Return whether `value` is a `scipy.LowLevelCallable`."""
    # An instance can exist only if SciPy is already imported.
    return "scipy" in sys.modules and isinstance(value, sys.modules["scipy"].LowLevelCallable)


def is_nested(value: Any) -> bool:
    """Return whether `value` is a tuple or a list of values. A `LowLevelCallable` is one value."""
    return isinstance(value, (tuple, list)) and not is_low_level(value)


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def convert_and_construct(self: Any, *args: Any, **kwargs: Any) -> None:
        for convert in ARGUMENT_CONVERTERS:
            args = tuple([convert(value) for value in args])
            for name, value in kwargs.items():
                kwargs[name] = convert(value)
        constructor(self, *args, **kwargs)

    return convert_and_construct


def is_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(is_equal, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and np.array_equal(a, b)
    if hasattr(type(a), "tocsr") or hasattr(type(b), "tocsr"):  # SciPy's sparse arrays
        return type(a) is type(b) and a.shape == b.shape and not (a != b).nnz
    if is_low_level(a) and is_low_level(b):
        # Each has its own capsule, which compares by identity.
        first, second = ((fn.function, fn.user_data, fn.signature) for fn in (a, b))
        return first == second
    return bool(a == b)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 8 else f"<array of shape {value.shape}>"
    if type(value) is tuple:
        return f"({', '.join(map(_format_value, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or repr(value)
