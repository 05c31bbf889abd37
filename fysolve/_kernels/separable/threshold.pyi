from fysolve.arrays import Floats

def solve(
    scores: Floats,
    link: dict[str, float],
    lower: int,
    upper: int,
    prediction: Floats,
    target: Floats | None,
    shifted_scores: Floats | None,
    losses: Floats | None,
    start: int,
    stop: int,
) -> None: ...
def vjp(
    scores: Floats,
    link: dict[str, float],
    lower: int,
    upper: int,
    prediction: Floats,
    cotangent: Floats,
    product: Floats,
    start: int,
    stop: int,
) -> None: ...
