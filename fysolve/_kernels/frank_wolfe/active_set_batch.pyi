from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

MAX_VERTICES: int
MAX_ENTRIES: int

@disjoint_base
class ActiveSetBatch:
    mu: NDArray[Any]
    gradient: NDArray[Any]
    diagonal: NDArray[Any]
    gain: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    n_iter: NDArray[Any]
    is_merged: NDArray[Any]
    def __init__(
        self,
        theta: NDArray[Any],
        linear: tuple[tuple[NDArray[Any], NDArray[Any]], ...],
        gamma: float,
        has_hessian: bool,
    ) -> None: ...
    def set_candidates(self, rows: NDArray[Any], vertices: tuple[Any, ...]) -> None: ...
    def initialize_from_candidates(self, rows: NDArray[Any]) -> None: ...
    def load_vertices(
        self,
        rows: NDArray[Any],
        first: NDArray[Any],
        stop: NDArray[Any],
        start: NDArray[Any],
        index: NDArray[Any],
        value: NDArray[Any],
        weight: NDArray[Any],
    ) -> None: ...
    def drop_masked_vertices(self) -> NDArray[Any]: ...
    def set_low_rank_term(self, b: int, factors: NDArray[Any], signs: NDArray[Any]) -> None: ...
    def compute_oracle_scores(
        self, rows: NDArray[Any], duals: NDArray[Any] | None = None
    ) -> NDArray[Any]: ...
    def compute_inner_products(self, rows: NDArray[Any], gamma: float = 0.0) -> NDArray[Any]: ...
    def get_weights(self, b: int) -> NDArray[Any]: ...
    def get_candidate(self, b: int) -> NDArray[Any]: ...
    def get_vertices(self, b: int) -> NDArray[Any]: ...
    def add_linear_part(self, p: int, out: NDArray[Any]) -> None: ...
    def export_vertices(
        self,
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]: ...
