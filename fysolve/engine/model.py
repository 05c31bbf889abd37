"""The quadratic model of Ω under which the active sets are corrected."""

from collections.abc import Callable

import numpy as np

from fysolve._kernels.frank_wolfe.iteration import FrankWolfeState
from fysolve.arrays import Floats, Ints
from fysolve.engine.merging import merge_full_sets
from fysolve.problem.problem import Problem
from fysolve.regularizers.base import Omega
from fysolve.threads import run_parallel


class Model:
    """The exact model of `SquaredL2` or `Zero`: Wolfe's algorithm, which terminates finitely."""

    has_hessian = False

    def __init__(self, problem: Problem, omega: Omega, tol: float, max_iter: int | None) -> None:
        self.omega, self.tol, self.max_iter = omega, tol, max_iter
        self.is_external = problem.oracle.is_external
        self.shape = problem.scores.shape[1:]
        self.state = FrankWolfeState(
            problem.scores,
            problem.linear,
            omega.gamma,
            self.has_hessian,
            tol,
            max_iter,
            self.is_external,
        )
        if type(self) is Model:  # These only forward their arguments, which a small solve notices.
            self.choose_duals = self.state.choose_duals  # type: ignore[method-assign]
            self.update_gaps = self.state.update_gaps  # type: ignore[method-assign, assignment]

    def compute_units(self, rows: Ints) -> Floats:
        """Return the objective's unit, which `tol` multiplies: gamma, or less on small vertices."""
        lengths = np.minimum(np.maximum(self.state.high[rows], -self.state.low[rows]), 1)
        return self.omega.gamma * lengths**self.omega.degree

    def get_points(self, rows: Ints | slice) -> Floats:
        """Return μ, clipped to the vertices' largest coordinate, which rounding may exceed."""
        state = self.state
        if not self.has_hessian:
            points = state.mu[rows]
        elif isinstance(rows, slice) or len(rows) < len(state.mu):
            points = np.minimum(state.mu[rows], state.high[rows, None])
        else:
            points = np.minimum(state.mu, state.high[:, None])  # indexing would copy both
        return points.reshape(len(points), *self.shape)

    def compute_objective(self) -> Floats:
        """Return ⟨θ, μ⟩ − Ω(μ) for every instance."""
        gamma = 0 if self.omega.is_zero else self.omega.gamma
        return self.state.compute_inner_products(np.arange(len(self.state.gap)), gamma)

    def compute_initial_gaps(self, rows: Ints) -> Floats:
        """Return the gaps of the initial vertices for u = 0: a bound on Ω(μ) − min Ω."""
        return self.omega.compute_values(self.get_points(rows))

    def prepare_iterations(self, rows: Ints, is_warm: bool) -> None:
        """Maximize over the convex hull of the initial vertices."""
        if is_warm:
            self.run_kernel(self.state.reoptimize, self.state.cost * 20, rows)

    def choose_duals(self, rows: Ints) -> tuple[Floats | None, Floats | None]:
        """Return the dual points u for the oracle call, and the residuals Ω(μ) + Ω*(u) − ⟨u, μ⟩.

        None means the model's gradient, and residuals of 0.
        """
        return self.state.choose_duals(rows)

    def update_gaps(
        self, rows: Ints, duals: Floats | None, residuals: Floats | None, bound: Floats | None
    ) -> Ints:
        """Update the gaps from the candidates, and return the unconverged rows.

        `bound` is the oracle's bound on the suboptimality of the candidates.
        """
        return self.state.update_gaps(rows, duals, residuals, bound)

    def add_and_correct(self, rows: Ints) -> None:
        """Add the candidates to the active sets, and maximize over their convex hulls."""
        state = self.state
        if state.full_rows:
            merge_full_sets(state, rows)
        if len(rows) > 1:
            self.run_kernel(state.add_and_correct, state.cost, rows)
        else:
            state.add_and_correct(rows)

    def compute_reported_gaps(self) -> Floats:
        """Return a valid gap for every instance, between an oracle call and its correction."""
        return self.state.gap.copy()

    @staticmethod
    def run_kernel(kernel: Callable[..., object], cost: float, *arrays: Floats) -> None:
        """Call `kernel` in parallel on slices of `arrays`, which have one entry for each row."""
        if len(arrays[0]) == 1:
            kernel(*arrays)
        else:
            run_parallel(lambda a, b: kernel(*[x[a:b] for x in arrays]), len(arrays[0]), cost)
