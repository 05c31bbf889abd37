"""Operations and oracles as JSON, which a recorded graph can hold and save to a file."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from fysolve.immutable import Immutable

# The operations of the operator calls in progress that no graph records, by handle.
_REGISTERED: dict[str, Immutable] = {}
_HANDLE_COUNTER = itertools.count()


def is_builtin_class(cls: type) -> bool:
    """Return whether `cls` belongs to this package."""
    return cls.__module__.partition(".")[0] == "fysolve"


def _collect_classes(base: Any) -> dict[str, type]:
    classes = {base.__name__: base} if is_builtin_class(base) else {}
    for subclass in base.__subclasses__():
        classes |= _collect_classes(subclass)
    return classes


@lru_cache
def find_class(name: str) -> Any:
    """Return this package's oracle, regularizer, loss or operation class of that `name`."""
    return _collect_classes(Immutable)[name]


def serialize(item: Immutable) -> str:
    return json.dumps(item, default=_as_json)


@contextmanager
def register_temporarily(item: Immutable) -> Iterator[str]:
    """Yield a handle that `deserialize` resolves to `item`, which may hold a user's function."""
    handle = f"handle {next(_HANDLE_COUNTER)}"
    _REGISTERED[handle] = item
    try:
        yield handle
    finally:
        del _REGISTERED[handle]


def deserialize(text: str) -> Any:
    return _REGISTERED.get(text) or _parse_json(text)


@lru_cache(maxsize=256)
def _parse_json(text: str) -> Any:
    return _as_tuples(json.loads(text, object_hook=_from_json))


def _as_json(value: Any) -> Any:
    cls = value if isinstance(value, type) else type(value)
    if issubclass(cls, Immutable) and is_builtin_class(cls):
        arguments = None if value is cls else value._get_arguments()
        return {"class": cls.__name__, "arguments": arguments}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return {"dtype": value.dtype.name, "shape": value.shape, "values": value.ravel().tolist()}
    if isinstance(value, csc_array):
        return {"sparse": (value.data, value.indices, value.indptr), "shape": value.shape}
    raise NotImplementedError(
        f"a traced or exported graph cannot hold {value!r}, only built-in oracles and "
        "regularizers. Run eagerly, or use torch.compile without fullgraph"
    )


def _from_json(fields: dict[str, Any]) -> Any:
    if "dtype" in fields:
        return np.array(fields["values"], fields["dtype"]).reshape(fields["shape"])
    if "sparse" in fields:
        return csc_array(tuple(fields["sparse"]), shape=tuple(fields["shape"]))
    cls = find_class(fields["class"])
    return cls if fields["arguments"] is None else cls(*_as_tuples(fields["arguments"]))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
