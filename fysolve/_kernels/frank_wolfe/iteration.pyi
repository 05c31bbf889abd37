from typing import Any, final

from numpy.typing import NDArray

from fysolve._kernels.frank_wolfe.active_set_batch import ActiveSetBatch

NO_IMPROVEMENT: int
RUNNING: int
CONVERGED: int
MAX_ITER_REACHED: int
STALLED: int
SUBOPTIMAL_VERTEX: int
SOLVER_TOLERANCE: float
MAX_ROUNDING_GROWTH: int

@final
class FrankWolfeState(ActiveSetBatch):
    gap: NDArray[Any]
    rounding: NDArray[Any]
    status: NDArray[Any]
    is_added: NDArray[Any]
    unit: NDArray[Any]
    target_gap: NDArray[Any]
    omega_error: NDArray[Any]
    cost: float
    full_rows: list[int] | None
    def __init__(
        self,
        theta: NDArray[Any],
        linear: tuple[tuple[NDArray[Any], NDArray[Any]], ...],
        gamma: float,
        has_hessian: bool,
        tol: float,
        max_iter: int | None,
        is_external: bool,
    ) -> None: ...
    def choose_duals(self, rows: NDArray[Any]) -> tuple[Any, Any]: ...
    def update_gaps(
        self,
        rows: NDArray[Any],
        duals: NDArray[Any] | None = None,
        residuals: NDArray[Any] | None = None,
        suboptimality_bound: NDArray[Any] | None = None,
    ) -> NDArray[Any]: ...
    def add_and_correct(self, rows: NDArray[Any], min_gain: NDArray[Any] | None = None) -> None: ...
    def merge_vertices(self, b: int, groups: list[NDArray[Any]]) -> None: ...
    def reoptimize(
        self,
        rows: NDArray[Any],
        points: NDArray[Any] | None = None,
        gradients: NDArray[Any] | None = None,
    ) -> None: ...
