"""Preserving the signs of the scores that a user's oracle receives.

A quadratic model overshoots the gradient of Ω, and an oracle such as Dijkstra's algorithm accepts
scores of only one sign.
"""

from collections.abc import Callable

import numpy as np

from fysolve.arrays import Bools, Floats, Ints

# Clipped scores may never select a vertex that improves the model. A solve stalls at 200 steps.
_MAX_CLIPPED_FAILED_STEPS = 100


class SignHistory:
    """The signs that θ − ∇Ω was seen to have at the iterates, for each instance and coordinate."""

    def __init__(self, theta: Floats) -> None:
        self.theta = theta
        self.was_negative, self.was_positive = np.zeros((2, *theta.shape), bool)
        self.is_clipped = np.zeros(len(theta), bool)  # whether the last dual point was modified

    def record_signs(self, rows: Ints | slice, gradients: Floats) -> None:
        theta = self.theta[rows]
        self.was_negative[rows] |= theta < gradients
        self.was_positive[rows] |= theta > gradients

    def find_new_signs(self, rows: Ints | slice, duals: Floats) -> Bools:
        """Return where θ − `duals` has a sign that is not recorded."""
        theta = self.theta[rows]
        is_new = (theta < duals) > self.was_negative[rows]
        return is_new | ((theta > duals) > self.was_positive[rows])

    def clip_duals(
        self,
        rows: Ints,
        duals: Floats,
        get_gradients: Callable[[Ints], Floats],
        failed_step_count: Ints,
    ) -> None:
        """Modify `duals` so that θ − u has only recorded signs. `get_gradients` gives ∇Ω at μ."""
        index = slice(None) if len(rows) == len(self.theta) else rows  # a view is faster
        self.is_clipped[index] = False
        if not np.count_nonzero(is_new := self.find_new_signs(index, duals)):
            return
        # Recording only for these rows keeps each instance independent of its batch.
        theta, gradients, has_new = self.theta[index], get_gradients(rows), is_new.any(axis=1)
        self.record_signs(index, np.where(has_new[:, None], gradients, theta))
        if np.count_nonzero(is_flipped := self.find_new_signs(index, duals)):
            self.is_clipped[index] = is_flipped.any(axis=1)
            is_flipped[failed_step_count[index] > _MAX_CLIPPED_FAILED_STEPS] = False
            theta, exact = theta[is_flipped], (theta - gradients)[is_flipped]
            # A larger overshoot maps closer to 0, which preserves the order of these scores.
            ratio = exact / (exact - (theta - duals[is_flipped]))
            duals[is_flipped] = theta - exact / 16 * ratio
