"""The exceptions of a failed check, and the formatting of the input that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from fysolve.errors import OracleError, RegularizerError


class CheckError(AssertionError):
    """A failed check. `input` holds the scores or the point, in full precision."""

    def __init__(self, message: str, input: Any = None) -> None:
        super().__init__(message if input is None else f"{message}\n{_describe_input(input)}")
        self.input = input


class OracleCheckError(CheckError, OracleError):
    """The exception of `check_oracle`."""


class RegularizerCheckError(CheckError, RegularizerError):
    """The exception of `check_regularizer`."""


def is_shape(example: object) -> bool:
    """Return whether `example` is an integer or a tuple of integers."""
    sizes = example if isinstance(example, tuple) else (example,)
    return all(isinstance(size, Integral) for size in sizes)


def format_array(value: Any) -> str:
    """Format an array, or a tuple of arrays, in full precision."""
    if isinstance(value, tuple):
        return f"({', '.join(map(format_array, value))})"
    return np.array2string(np.asarray(value), separator=", ", floatmode="unique", threshold=200)


def _describe_input(input: Any) -> str:
    return f"Failing input: {format_array(input)}"


@contextmanager
def attach_input(input: Any, error_type: type[CheckError]) -> Iterator[None]:
    """Attach `input` to any exception. Exceptions from a user's code keep their type."""
    try:
        yield
    except CheckError:
        raise
    except (OracleError, RegularizerError) as error:
        raise error_type(str(error), input) from None
    except Exception as error:
        error.add_note(_describe_input(input))
        raise
