from fysolve.arrays import Floats

def compute_sigmoid(scores: Floats, gamma: float, mu: Floats, start: int, stop: int) -> None: ...
def vjp(
    scores: Floats, gamma: float, cotangent: Floats, product: Floats, start: int, stop: int
) -> None: ...
def compute_cross_entropy(
    scores: Floats,
    gamma: float,
    target: Floats,
    gradient: Floats,
    sums: Floats,
    start: int,
    stop: int,
) -> None: ...
