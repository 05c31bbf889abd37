from fysolve.arrays import Bools, Floats, Ints

def find_best_tags(
    unary: Floats,
    transitions: tuple[Floats, Ints],
    padding_mask: Bools | None,
    max_magnitude: float,
    tags: Ints,
    start: int,
    stop: int,
) -> int: ...
def encode_edges(tags: Ints, m: int) -> Ints: ...
def try_decode_single_chain(unary: object, transitions: object) -> Ints | None: ...
