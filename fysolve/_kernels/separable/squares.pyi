from fysolve.arrays import Floats

def compute_loss(
    scores: Floats,
    gamma: float,
    prediction: Floats | None,
    lower: float,
    upper: float,
    target: Floats,
    gradient: Floats | None,
    losses: Floats,
    start: int,
    stop: int,
) -> None: ...
