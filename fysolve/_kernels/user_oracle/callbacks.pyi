from collections.abc import Callable
from typing import Any, final

from numpy.typing import NDArray

from fysolve.arrays import Floats, Ints, Parts

@final
class CompiledFunction:
    cost: float
    def __new__(cls, capsule: object, is_shaped: bool) -> CompiledFunction: ...

@final
class OracleCallBatch:
    vertices: Parts
    sparse_outputs: list[tuple[int, int, Any]] | None
    bounds: Floats | None
    is_valid: bool
    def __new__(
        cls,
        scores: Floats,
        linear: tuple[tuple[Floats, Ints], ...],
        args: tuple[NDArray[Any], ...],
    ) -> OracleCallBatch: ...
    def call_python(
        self,
        fn: Callable[..., Any],
        is_tuple: bool,
        stacked: bool,
        normalize: bool,
        parse: Callable[..., Any],
        map_calls: Callable[..., list[Any]] | None,
    ) -> None: ...
    def call_compiled(
        self, fn: CompiledFunction, describe: Callable[[int], str], start: int, stop: int
    ) -> None: ...
