import numpy as np
from numpy.typing import NDArray

from fysolve.arrays import Floats, Ints

VALID: int
CYCLE: int
MULTIPLE_ROOTS: int
CROSSING: int

def find_best_trees(
    scores: Floats,
    lengths: Ints,
    projective: bool,
    single_root: bool,
    heads: Ints,
    start: int,
    stop: int,
) -> None: ...
def validate_trees(
    heads: Ints, lengths: Ints, projective: bool, single_root: bool, statuses: NDArray[np.int8]
) -> None: ...
