from typing import Any

from numpy.typing import NDArray

def add_ones(out: NDArray[Any], labels: NDArray[Any], stride: int, sign: int = 1) -> None: ...
