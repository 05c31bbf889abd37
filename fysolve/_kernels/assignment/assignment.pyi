from fysolve.arrays import Floats, Ints

UNSOLVED: int

def solve_batch(
    scores: Floats, lengths: Ints | None, partial: bool, labels: Ints, start: int, stop: int
) -> None: ...
def solve_matrix(scores: object) -> Ints | None: ...
def subtract_prices(
    scores: Floats, lengths: Ints | None, resolution: float, out: Floats, start: int, stop: int
) -> None: ...
