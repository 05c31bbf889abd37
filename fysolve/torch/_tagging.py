"""The operations of `CRF`: a chain with scores for its first and last tag."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fysolve._kernels.chain.boundary import add_boundary_scores, gather_boundary_rows
from fysolve._kernels.chain.viterbi import find_best_tags
from fysolve._operations.arguments import get_class_and_arguments
from fysolve._operations.base import Array
from fysolve._operations.structures import PredictLabels, TaskOperation
from fysolve._operations.task import Task
from fysolve.arrays import Parts
from fysolve.oracles.base import Polytope
from fysolve.oracles.chain import Chain, broadcast_mask
from fysolve.oracles.deferred import Placeholder, PolytopeSpec
from fysolve.problem.oracle_call import call_oracle
from fysolve.problem.problem import OFFSET_THRESHOLD, Labels, Problem
from fysolve.problem.signature import Batching, Shape, Signature
from fysolve.regularizers.zero import Zero

# Below this number of transitions, Viterbi takes less time than a second thread would save.
_MAX_SERIAL_TRANSITIONS = 500_000


class _BoundaryChainSignature(Signature):
    def get_batching(self, ndims: Sequence[int]) -> list[Batching | int]:
        return [Batching.BATCHED, *[Batching.SHARED] * 3]


class BoundaryChain(Chain):
    """`Chain` for `(emissions, transitions, start, end)`. It adds the last two to the emissions."""

    signature: Any = _BoundaryChainSignature(
        (*Chain.signature.parts, ("tag",), ("tag",)), "one_hot", Chain.signature.instance_arguments
    )
    ignore_index: int | None

    def __init__(
        self,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(lengths, mask)
        self._set(ignore_index=ignore_index)

    def mask_ignored_tags(self, tags: Array) -> "BoundaryChain":
        """Return a chain that also masks the positions where `tags` is `ignore_index`."""
        is_kept = tags != self.ignore_index
        if self.mask is None:
            if np.count_nonzero(is_kept) == is_kept.size:
                return self
        else:
            mask = broadcast_mask(self.mask, tags.shape[:-1], tags.shape[-1]).reshape(tags.shape)
            is_kept &= mask
            if np.count_nonzero(is_kept) == np.count_nonzero(mask):
                return self
        return BoundaryChain(self.lengths, is_kept)

    def prepare(self, theta: Any) -> Problem:
        shape, tag_count = theta[0].shape, len(theta[1])
        if len(shape) < 2 or shape[-1] != tag_count:
            raise ValueError(f"emissions must have shape (..., n, {tag_count}), got {shape}")
        problem = super().prepare(theta[:2])
        scores, max_magnitude = _add_boundaries(problem.scores, problem.padding, theta[2:])
        if max_magnitude > OFFSET_THRESHOLD and scores.dtype == np.float32:
            # A large sum has lost the smaller of its terms to rounding.
            problem = problem.to_float64()
            scores = _add_boundaries(problem.scores, problem.padding, theta[2:])[0]
        problem.scores = scores
        return problem


class TaggingTask(Task):
    """The four parts map linearly to `Chain`'s two, and results map back by the transpose."""

    def unpack_inputs(self, inputs: Sequence[Array]) -> tuple[Any, Any, Polytope]:
        theta, tags, chain = super().unpack_inputs(inputs)
        assert isinstance(chain, BoundaryChain)
        # `checked_target` reports tags of any other shape.
        if tags is not None and tags.ndim and tags.shape == theta[0].shape[:-1]:
            chain = chain.mask_ignored_tags(tags)
        return theta, tags, chain

    def flatten_cotangent(self, problem: Problem, parts: Sequence[Array]) -> Parts:
        unary, pairs = super().flatten_cotangent(problem, parts[:2])
        boundaries = [part.reshape(len(unary), unary.shape[2]) for part in parts[2:]]
        return _add_boundaries(unary, problem.padding, boundaries)[0], pairs

    def restore_results(self, problem: Problem, parts: Parts, dtype: Any) -> list[Array]:
        boundaries = gather_boundary_rows(np.ascontiguousarray(parts[0]), problem.padding)
        return super().restore_results(problem, (*parts, *boundaries), dtype)


class DecodeTags(PredictLabels):
    """`inputs -> (tags,)`, by Viterbi."""

    def compute(self, *operands: Array) -> Sequence[Array]:
        if not self.has_lengths and (tags := _decode_small(*operands)) is not None:
            return (tags,)
        return super().compute(*operands)

    def solve(self, *operands: Array) -> Sequence[Array]:
        theta, _, chain = self.task.unpack_inputs(operands)
        tags = call_oracle(chain.prepare(theta)).vertices[0]
        assert isinstance(tags, Labels)
        return (tags.labels.reshape(theta[0].shape[:-1]),)

    @cached_property
    def has_lengths(self) -> bool:
        return dict(get_class_and_arguments(self.task.polytope)[1]).get("lengths") is not None


class ValidateTags(TaskOperation):
    """`inputs -> (tags,)`: the validated target, with -1 at each masked position."""

    returns_labels = True

    def compute(self, *operands: Array) -> Sequence[Array]:
        theta, tags, chain = self.task.unpack_inputs(operands)
        target = chain.checked_target(chain.prepare(theta), tags)[0]
        assert isinstance(target, Labels)
        return (target.labels.reshape(tags.shape).copy(),)

    def infer_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return (shapes[0][:-1],)


@cache
def get_chain(
    has_mask: bool, has_lengths: bool, ignore_index: int | None = None
) -> BoundaryChain | PolytopeSpec:
    """Return the polytope whose operands are the mask and then the lengths, where present."""
    names = ["mask"] * has_mask + ["lengths"] * has_lengths
    arguments = [(name, Placeholder(index)) for index, name in enumerate(names)]
    spec = PolytopeSpec(BoundaryChain, (*arguments, ("ignore_index", ignore_index)))
    return spec if names else spec.build_polytope()


@cache
def get_decode_operation(has_mask: bool, has_lengths: bool) -> DecodeTags:
    return DecodeTags(TaggingTask(get_chain(has_mask, has_lengths), Zero()))


def _decode_small(
    emissions: Array, transitions: Array, start: Array, end: Array, mask: Array | None = None
) -> Array | None:
    """Return the tags of a valid batch that is faster to decode than to prepare, or else None."""
    shape = emissions.shape
    if len(shape) != 3 or not 0 < emissions.size * shape[2] < _MAX_SERIAL_TRANSITIONS:
        return None
    if transitions.shape != (shape[2], shape[2]):
        return None
    if mask is not None and (mask.shape != shape[:2] or mask.dtype.kind != "b"):
        return None
    unary, tags = emissions.astype(np.float64, "C"), np.empty(shape[:2], np.int64)
    padding = None if mask is None else ~mask
    linear_part = transitions[None], np.zeros(shape[0], np.int64)
    try:
        add_boundary_scores(unary, padding, start, end)
        invalid_row = find_best_tags(unary, linear_part, padding, math.inf, tags, 0, shape[0])
    except ValueError:  # an array whose memory layout the kernels do not accept
        return None
    return tags if invalid_row < 0 else None


def _add_boundaries(unary: Array, padding: Any, boundaries: Sequence[Array]) -> tuple[Array, float]:
    """Return a copy with the start and end scores added, and the largest finite sum's magnitude."""
    unary = unary.copy()
    return unary, add_boundary_scores(unary, padding, *map(np.ascontiguousarray, boundaries))
