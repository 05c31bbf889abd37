from fysolve.arrays import Floats, Ints

def solve(
    scores: Floats,
    order: Ints,
    weights: Floats,
    link: dict[str, float],
    prediction: Floats,
    target: Floats | None = None,
    shifted_scores: Floats | None = None,
    losses: Floats | None = None,
) -> None: ...
def vjp(
    scores: Floats,
    order: Ints,
    weights: Floats,
    link: dict[str, float],
    cotangent: Floats,
    product: Floats,
) -> None: ...
