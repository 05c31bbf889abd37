from fysolve.arrays import Bools, Floats, Ints

def predict(
    x: Floats, alpha: float | Floats, axis: int, gamma: float, out: Floats | None = None
) -> tuple[Floats, bool]: ...
def apply_jacobian(
    p: Floats, g: Floats, alpha: float | Floats, axis: int, out: Floats | None = None
) -> Floats: ...
def compute_alpha_vjp(p: Floats, g: Floats, alpha: float | Floats, axis: int) -> Floats: ...
def compute_loss(
    x: Floats,
    target: Ints | Floats,
    alpha: float | Floats,
    gamma: float,
    subtract: bool,
    out: Floats | None = None,
) -> tuple[Floats, Floats, bool, Bools | None]: ...
