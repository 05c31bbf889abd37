"""The public entry point of the Frank-Wolfe engine."""

from fysolve.arrays import PointLike
from fysolve.engine.batch import Callback, solve_batch
from fysolve.engine.options import make_options
from fysolve.engine.solution import Solution, get_warm_start
from fysolve.engine.validation import check_result
from fysolve.engine.vertex_cache import VertexCache
from fysolve.oracles.function import OracleLike, as_polytope
from fysolve.problem.context import DEFAULT_TOL
from fysolve.regularizers.base import Omega
from fysolve.regularizers.squared_l2 import as_regularizer


def frank_wolfe(
    theta: PointLike,
    oracle: OracleLike,
    omega: Omega | None = None,
    tol: float = DEFAULT_TOL,
    max_iter: int | None = None,
    warm_start: Solution | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    cache: VertexCache | None = None,
) -> Solution:
    """Maximize ⟨theta, μ⟩ − Ω(μ) over a polytope, given only its linear maximization oracle.

    Fully corrective Frank-Wolfe [1]_ returns μ as a sparse convex combination of vertices, with a
    duality gap that certifies it. Under `SquaredL2` this is SparseMAP [2]_.

    Parameters
    ----------
    theta : array_like or tuple of array_like
        Real scores of shape ``(*batch, *instance)``. A score of ``-inf`` forbids a coordinate. In a
        tuple, Ω acts on the first part, and the others are scored linearly.
    oracle : Polytope or callable
        A built-in polytope, an `Oracle`, or a function ``scores -> vertex``. A plain function takes
        all of `theta` as one instance.
    omega : regularizer, optional
        The regularizer Ω. The default is ``SquaredL2()``.
    tol : float, default 1e-9
        An instance has converged when its gap is at most `tol` times the objective's unit
        (``omega.gamma``, or less on a small polytope), or is at rounding level.
    max_iter : int, optional
        Return the current iterate after this many oracle calls. By default the solve converges or
        raises. With a `cache` it may be 0, which optimizes over the cached vertices alone.
    warm_start : Solution, optional
        An earlier solution on the same polytope, whose vertices are the initial active sets. One
        from another function is ignored, since its vertices may be infeasible.
    callback : callable, optional
        Called as ``callback(n_iter, gap)`` after each iteration, with `gap` of shape ``batch``.
    progress : bool, default False
        Show a progress bar of finished instances. It needs ``tqdm``.
    cache : VertexCache, optional
        Vertices of earlier calls, which replace most oracle calls. It receives the new ones.

    Returns
    -------
    Solution
        The prediction, its vertices and weights, and its gap, in float64.

    Raises
    ------
    ValueError
        If `theta` has NaN, ``+inf`` or no feasible vertex, `tol` is negative, `max_iter` is below
        1, `warm_start` or `cache` is from another polytope, or `omega` does not apply to it.
    TypeError
        If `oracle`, `omega`, `warm_start` or `cache` has the wrong type.
    OracleError
        If the oracle returns an invalid vertex, or is observed not to maximize.
    ConvergenceError
        If `max_iter` is None and an instance does not converge.

    References
    ----------
    .. [1] S. Lacoste-Julien and M. Jaggi, "On the Global Linear Convergence of Frank-Wolfe
       Optimization Variants", NeurIPS, 2015.
    .. [2] V. Niculae, A. F. T. Martins, M. Blondel and C. Cardie, "SparseMAP: Differentiable Sparse
       Structured Inference", ICML, 2018.

    Examples
    --------
    >>> import numpy as np
    >>> solution = frank_wolfe([0.2, 0.0, -2.0], lambda s: np.eye(3)[s.argmax()])
    >>> solution.mu
    array([0.6, 0.4, 0. ])
    >>> bool(solution.gap <= 1e-9)
    True
    """
    options = make_options(tol, max_iter, cache)
    problem = as_polytope(oracle, theta).bind(theta)
    if options and cache:
        problem = options.attach_context(problem)
    resume = None if warm_start is None else get_warm_start(warm_start, problem)
    arguments = problem, as_regularizer(omega), tol, max_iter, resume, callback
    if progress:
        from tqdm.auto import tqdm

        with tqdm(total=len(problem), unit=" instances") as bar:
            batch_result = solve_batch(*arguments, bar.update)
    else:
        batch_result = solve_batch(*arguments)
    return Solution(check_result(batch_result, must_converge=max_iter is None))
