from fysolve.arrays import Floats

def compute_best_vertices(scores: Floats, vertices: Floats, start: int, stop: int) -> None: ...
def compute_gibbs(
    scores: Floats,
    gamma: float,
    mu: Floats,
    target: Floats | None,
    losses: Floats | None,
    start: int,
    stop: int,
) -> None: ...
def compute_gibbs_vjp(
    scores: Floats, gamma: float, g: Floats, product: Floats, start: int, stop: int
) -> None: ...
def fit_isotonic(
    scores: Floats,
    fit: Floats,
    g: Floats | None,
    target: Floats | None,
    losses: Floats | None,
    start: int,
    stop: int,
) -> None: ...
