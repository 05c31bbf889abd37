"""Feasible points that replace an inexact oracle's vertices where they score higher."""

from dataclasses import replace

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import SOLVER_TOLERANCE
from fysolve.arrays import Floats, Ints, Parts, compute_inner_product
from fysolve.engine.convex_combinations import ConvexCombinations
from fysolve.problem.problem import Problem, VertexBatch
from fysolve.problem.targets import select_rows
from fysolve.regularizers.base import Omega


def prefer_target(
    problem: Problem, omega: Omega, scores: Floats, batch: VertexBatch
) -> VertexBatch:
    """Return `batch`, with `problem.target` where that is better for `scores`.

    The solve then ends no lower than the target's objective, so that the loss is non-negative.
    """
    bound, target = batch.suboptimality_bound, problem.target
    if bound is None or target is None or not problem.oracle.is_external:
        return batch
    vertices, target = (
        problem.to_dense(batch.vertices),
        (target[0].clip(*omega.domain), *target[1:]),
    )
    with np.errstate(invalid="ignore"):
        gain = np.sum(
            [
                compute_inner_product(part, y - v)
                for part, y, v in zip(problem.get_parts(scores), target, vertices)
            ],
            axis=0,
        )
        # A target that exceeds the oracle's upper bound is infeasible, which the loss reports.
        is_better = (gain > 0) & (gain <= bound * (1 + SOLVER_TOLERANCE))
        bound = np.where(is_better, np.maximum(bound - gain, 0), bound)
    if not is_better.any():
        return batch
    return VertexBatch(
        tuple([select_rows(is_better, *pair) for pair in zip(target, vertices)]), bound
    )


def add_stored_target(
    problem: Problem, combinations: ConvexCombinations, instances: Ints
) -> Problem:
    """Return `problem` with each instance's best vertex in `combinations` as its target."""
    best: list[Parts] = []
    for row, instance in enumerate(instances.tolist()):
        block, index = combinations.find_instance(instance)
        stacks = block.get_vertices(index, problem.shapes, np.arange(block.counts[index]))
        values = problem.take(np.full(len(stacks[0]), row)).compute_inner_product(stacks)
        best.append(tuple([stack[values.argmax()] for stack in stacks]))
    return replace(problem, target=tuple(map(np.array, zip(*best))))
