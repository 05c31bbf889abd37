from typing import Any, final

from numpy.typing import NDArray

from fysolve._kernels.frank_wolfe.active_set_batch import ActiveSetBatch

SIZE_LIMIT: str

@final
class FaceBatch(ActiveSetBatch):
    def initialize_search(
        self, gaps: NDArray[Any], roundings: NDArray[Any], units: NDArray[Any], is_external: bool
    ) -> None: ...
    def factorize(self) -> None: ...
    def perturb_scores(self, rows: NDArray[Any]) -> NDArray[Any]: ...
    def extend_spans(self, rows: NDArray[Any]) -> NDArray[Any]: ...
    def apply_jacobian(self, cotangents: NDArray[Any], out: NDArray[Any]) -> None: ...
