from typing_extensions import disjoint_base

from fysolve.arrays import Floats, Ints

@disjoint_base
class KnapsackSolver: ...

def solve_knapsacks(
    scores: Floats, order: Ints, weights: Ints, capacity: int, selected: Floats
) -> None: ...
