from fysolve.arrays import Floats

def select_top_sets(
    scores: Floats, lower: int, upper: int, sets: Floats, start: int, stop: int
) -> None: ...
