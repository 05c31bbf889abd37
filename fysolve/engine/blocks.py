"""Splitting a batch into blocks that each run the whole loop."""

from collections.abc import Callable

from fysolve.arrays import Ints
from fysolve.problem.problem import Problem
from fysolve.threads import get_num_threads, run_parallel

# Large enough to amortize Python's overhead per iteration, and small enough to fit in the cache.
_SCORES_PER_BLOCK = 32_768
_NANOSECONDS_PER_SCORE = 30
# An iteration of this many nanoseconds reads about 8 MB of Cholesky factors.
_MAX_ITERATION_COST = 600_000
# Without a cache, a smaller block shares no vertices, since it cannot amortize the overhead.
MIN_SHARING_BLOCK_SIZE = 16


def exceeds_cache_size(problem: Problem, rows: Ints, cost: float) -> bool:
    """Return whether the unconverged `rows` exceed the cache, so that half should finish first."""
    is_too_large = len(rows) * cost > _MAX_ITERATION_COST and len(rows) >= 2 * get_num_threads()
    return is_too_large and problem.oracle.is_compiled


def run_on_blocks(
    solve_block: Callable[[Problem, slice], None], problem: Problem, as_single_block: bool = False
) -> None:
    """Call `solve_block(block, block_slice)` on each block. A Python oracle uses this thread."""
    size, oracle = len(problem), problem.oracle
    if size <= 1:
        return solve_block(problem, slice(0, 1)) if size else None
    d, has_cache = max(problem.scores[0].size, 1), problem.context.store is not None
    block_size = max(1, min(_SCORES_PER_BLOCK // d, 1024))
    # Blocks that share vertices are the same with and without an executor, and so are the results.
    if (
        as_single_block
        or (oracle.is_concurrent and block_size < MIN_SHARING_BLOCK_SIZE)
        or ((oracle.vectorized or has_cache) and not oracle.is_compiled)
    ):
        solve_block(problem, slice(0, size))
    else:
        # Blocks that share a cache run in order, so that results do not depend on the threads.
        is_parallel = oracle.is_compiled and not has_cache
        run_parallel(
            lambda start, stop: solve_block(problem.take(slice(start, stop)), slice(start, stop)),
            size,
            cost=_NANOSECONDS_PER_SCORE * d if is_parallel else 0,
            max_chunk_size=block_size,
        )
