"""Closed forms on the simplex: entmax and its special cases, their derivatives and their loss."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from fysolve._kernels.entmax import entmax as kernel
from fysolve.arrays import Floats, Ints, as_array, as_floats, as_ints, as_scores

# For gamma within this factor of 1, no product in the kernel overflows or underflows in float32.
_MAX_KERNEL_GAMMA = 1e10


def softmax(x: ArrayLike, axis: int = -1) -> Floats:
    """Compute exp(x) / Σ exp(x) along `axis`, which is `entmax` at α = 1.

    Parameters
    ----------
    x : array_like
        Real scores of any shape. A score that is ``-inf`` or masked gets exactly 0.
    axis : int, default -1
        The axis along which the result sums to 1.

    Returns
    -------
    numpy.ndarray
        Probabilities with the shape of `x`: float32 for float32 or float16 input, else float64.
        A row with NaN, ``+inf`` or only ``-inf`` is NaN, and does not affect the other rows.

    Raises
    ------
    ValueError
        If `axis` is out of range or has size 0.
    TypeError
        If an array is not real.

    Examples
    --------
    >>> softmax([0.0, 0.0, -float("inf")])
    array([0.5, 0.5, 0. ])
    """
    return entmax(x, 1.0, axis)


def sparsemax(x: ArrayLike, axis: int = -1) -> Floats:
    """Project each row along `axis` onto the probability simplex.

    The result minimizes ‖p − x‖² over the simplex, and equals `entmax` at α = 2.

    Parameters
    ----------
    x : array_like
        Real scores of any shape. A score that is ``-inf`` or masked gets exactly 0.
    axis : int, default -1
        The axis along which the result sums to 1.

    Returns
    -------
    numpy.ndarray
        Probabilities with the shape of `x`: float32 for float32 or float16 input, else float64.
        A row with NaN, ``+inf`` or only ``-inf`` is NaN, and does not affect the other rows.

    Raises
    ------
    ValueError
        If `axis` is out of range or has size 0.
    TypeError
        If an array is not real.

    References
    ----------
    .. [1] A. Martins and R. Astudillo, "From Softmax to Sparsemax: A Sparse Model of Attention and
       Multi-Label Classification", ICML, 2016.

    Examples
    --------
    >>> sparsemax([0.2, 0.0, -2.0])
    array([0.6, 0.4, 0. ])
    """
    return entmax(x, 2.0, axis)


def entmax(x: ArrayLike, alpha: ArrayLike = 1.5, axis: int = -1) -> Floats:
    """Compute α-entmax along `axis`.

    The result maximizes ⟨x, p⟩ − Σ (p^α − p) / (α(α − 1)) over the probability simplex. A row of
    d scores takes a few passes, and O(d log d) time in the worst case.

    Parameters
    ----------
    x : array_like
        Real scores of any shape. A score that is ``-inf`` or masked gets exactly 0.
    alpha : float or array_like, default 1.5
        From 1 (softmax) through 2 (sparsemax) to infinity (uniform on the maximum scores). An
        array must broadcast to `x` and have size 1 on `axis`.
    axis : int, default -1
        The axis along which the result sums to 1.

    Returns
    -------
    numpy.ndarray
        Probabilities with the shape of `x`: float32 for float32 or float16 input, else float64.
        A row with NaN, ``+inf`` or only ``-inf`` is NaN, and does not affect the other rows.

    Raises
    ------
    ValueError
        If `axis` is out of range or has size 0, or `alpha` is below 1, is NaN or does not
        broadcast.
    TypeError
        If an array is not real.

    References
    ----------
    .. [1] B. Peters, V. Niculae and A. Martins, "Sparse Sequence-to-Sequence Models", ACL, 2019.
    .. [2] M. Blondel, A. Martins and V. Niculae, "Learning with Fenchel-Young Losses", JMLR 21(35),
       2020.

    Examples
    --------
    >>> entmax([1.0, 0.5, -2.0]).round(3)
    array([0.674, 0.326, 0.   ])
    >>> entmax([[1.0, 0.5], [1.0, 0.5]], alpha=[[2], [float("inf")]])
    array([[0.75, 0.25],
           [1.  , 0.  ]])
    """
    x, axis = _check_axis(as_scores(x, "x"), axis, "x")
    return kernel.predict(x, _validate_alpha(alpha, x.shape, axis), axis, 1.0)[0]


def project_simplex(x: ArrayLike, radius: float = 1.0, axis: int = -1) -> Floats:
    """Project each row along `axis` onto the simplex of a given radius.

    The result minimizes ‖p − x‖² subject to p ≥ 0 and Σ p = `radius`.

    Parameters
    ----------
    x : array_like
        Real scores of any shape. A score that is ``-inf`` or masked gets exactly 0.
    radius : float, default 1.0
        The sum of each row of the result, positive and finite.
    axis : int, default -1
        The axis along which the result sums to `radius`.

    Returns
    -------
    numpy.ndarray
        Projections with the shape of `x`: float32 for float32 or float16 input, else float64.
        A row with NaN, ``+inf`` or only ``-inf`` is NaN, and does not affect the other rows.

    Raises
    ------
    ValueError
        If `radius` is not positive and finite, or `axis` is out of range or has size 0.
    TypeError
        If an array is not real.

    Examples
    --------
    >>> project_simplex([3.0, 1.0, -2.0], radius=4)
    array([3., 1., 0.])
    """
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite, got {radius}")
    x, axis = _check_axis(as_scores(x, "x"), axis, "x")
    p = compute_scaled_entmax(x, 2.0, float(radius), axis)[0]
    if radius != 1:
        p *= float(radius)
    return p.astype(x.dtype, copy=False)


def entmax_vjp(p: ArrayLike, g: ArrayLike, alpha: ArrayLike, axis: int = -1) -> Floats:
    """Compute the gradient of ⟨g, p⟩ with respect to x, where p is the `entmax` of x.

    The Jacobian is symmetric, so this is also the Jacobian-vector product with `g`.

    Parameters
    ----------
    p : array_like
        The output of ``entmax(x, alpha, axis)``.
    g : array_like
        The cotangent, which broadcasts to `p`. Its values where `p` is 0 are ignored.
    alpha : float or array_like
        The α that produced `p`. An array must broadcast to `p` and have size 1 on `axis`.
    axis : int, default -1
        The axis along which `p` sums to 1.

    Returns
    -------
    numpy.ndarray
        The gradient with the shape of `p`, exactly 0 outside the support: float32 if `p` is
        float32 or float16, else float64.

    Raises
    ------
    ValueError
        If `axis` is out of range or has size 0, `alpha` is below 1 or NaN, or `g` or `alpha` does
        not broadcast.
    TypeError
        If an array is not real.

    References
    ----------
    .. [1] B. Peters, V. Niculae and A. Martins, "Sparse Sequence-to-Sequence Models", ACL, 2019.

    Examples
    --------
    >>> entmax_vjp([0.6, 0.4, 0.0], [1, 0, 0], alpha=2)
    array([ 0.5, -0.5,  0. ])
    """
    p, axis = _check_axis(as_floats(p, "p"), axis, "p")
    return kernel.apply_jacobian(
        p, _broadcast_cotangent(p, g), _validate_alpha(alpha, p.shape, axis), axis
    )


def entmax_alpha_vjp(p: ArrayLike, g: ArrayLike, alpha: ArrayLike, axis: int = -1) -> Floats:
    """Compute the derivative of ⟨g, p⟩ with respect to α, where p is the `entmax` of x.

    At α = 1 it is the derivative from the right.

    Parameters
    ----------
    p : array_like
        The output of ``entmax(x, alpha, axis)``.
    g : array_like
        The cotangent, which broadcasts to `p`. Its values where `p` is 0 are ignored.
    alpha : float or array_like
        The α that produced `p`. An array must broadcast to `p` and have size 1 on `axis`.
    axis : int, default -1
        The axis along which `p` sums to 1.

    Returns
    -------
    numpy.ndarray
        One derivative per row, with the shape of `p` but size 1 on `axis`: float32 if `p` is
        float32 or float16, else float64.

    Raises
    ------
    ValueError
        If `axis` is out of range or has size 0, `alpha` is below 1 or NaN, or `g` or `alpha` does
        not broadcast.
    TypeError
        If an array is not real.

    References
    ----------
    .. [1] G. Correia, V. Niculae and A. Martins, "Adaptively Sparse Transformers", EMNLP, 2019.

    Examples
    --------
    >>> entmax_alpha_vjp(softmax([1, 0.75, -1]), [1, 0, 0], alpha=1).round(4)
    array([0.163])
    """
    p, axis = _check_axis(as_floats(p, "p"), axis, "p")
    return kernel.compute_alpha_vjp(
        p, _broadcast_cotangent(p, g), _validate_alpha(alpha, p.shape, axis), axis
    )


def entmax_loss_and_grad(
    x: ArrayLike, target: ArrayLike, alpha: ArrayLike
) -> tuple[Floats, Floats]:
    """Compute the Tsallis Fenchel-Young loss of each row, and its gradient p − y.

    Parameters
    ----------
    x : array_like of shape (B, d)
        Real scores. A row with NaN, ``+inf`` or only ``-inf`` gives NaN.
    target : array_like of shape (B,) or (B, d)
        Integer labels, or proportions. Proportions are not validated.
    alpha : float or array_like of shape (B,) or (B, 1)
        At least 1.

    Returns
    -------
    losses : numpy.ndarray of shape (B,)
        Non-negative, with a small relative error, and ``+inf`` for a target on a score of ``-inf``.
    gradient : numpy.ndarray of shape (B, d)
        The gradient with respect to `x`. Both results have the dtype that `entmax` returns.

    Raises
    ------
    ValueError
        If a shape is invalid, a label is out of range, or `alpha` is below 1 or NaN.

    References
    ----------
    .. [1] M. Blondel, A. Martins and V. Niculae, "Learning with Fenchel-Young Losses", JMLR 21(35),
       2020.

    Examples
    --------
    >>> entmax_loss_and_grad([[1.0, 0.5, -2.0]], [1], alpha=2)
    (array([0.5625]), array([[ 0.75, -0.75,  0.  ]]))
    """
    x, _ = _check_axis(as_scores(x, "x"), -1, "x")
    if x.ndim != 2:
        raise ValueError(f"x must have shape (B, d), got x.shape={x.shape}")
    y = as_array(target, "target")
    if y.shape not in (x.shape, x.shape[:1]):
        raise ValueError(f"target must have shape {x.shape[:1]} or {x.shape}, got {y.shape}")
    y = as_floats(y, "target", x.dtype) if y.ndim == 2 else as_ints(y, "target")
    if not isinstance(alpha, float) and np.ndim(alpha) == 1:
        alpha = as_array(alpha, "alpha")[:, None]
    losses, gradient, _ = compute_scaled_loss(
        x, y, _validate_alpha(alpha, x.shape, 1), 1.0, subtract=True
    )
    with np.errstate(over="ignore"):
        return losses.astype(x.dtype, copy=False), gradient


def compute_scaled_entmax(x: Floats, alpha: float, gamma: float, axis: int) -> tuple[Floats, bool]:
    """Return `entmax(x / gamma)`, possibly in float64, and whether any row is invalid.

    The arguments are not validated.
    """
    if 1 / _MAX_KERNEL_GAMMA <= gamma <= _MAX_KERNEL_GAMMA:
        return kernel.predict(x, alpha, axis, gamma)
    return kernel.predict(_scale_scores(x, gamma, axis), alpha, axis, 1.0)


def compute_scaled_loss(
    x: Floats,
    target: Ints | Floats,
    alpha: float | Floats,
    gamma: float,
    subtract: bool,
    out: Floats | None = None,
) -> tuple[Floats, Floats, bool]:
    """Return float64 losses, p − y if `subtract` else p, and whether any row is invalid.

    The arguments are not validated. The second result is `out`, unless `gamma` is extreme.
    """
    if target.ndim == 1:
        target = np.ascontiguousarray(target)
    if not 1 / _MAX_KERNEL_GAMMA <= gamma <= _MAX_KERNEL_GAMMA:
        z = _scale_scores(x, gamma, 1)
        losses, p, has_invalid = compute_scaled_loss(z, _to_float64(target), alpha, 1.0, subtract)
        # Where x / gamma overflowed, the regularizer is negligible.
        unregularized = kernel.compute_loss(x, target, math.inf, 1.0, False)[0]
        with np.errstate(over="ignore"):
            return np.where(np.isinf(losses), unregularized, losses * gamma), p, has_invalid
    losses, p, has_invalid, is_inaccurate = kernel.compute_loss(
        x, target, alpha, gamma, subtract, out
    )
    if is_inaccurate is not None and x.dtype == np.float32:
        alpha = alpha if isinstance(alpha, float) else alpha[is_inaccurate]
        x, target = _to_float64(x[is_inaccurate]), _to_float64(target[is_inaccurate])
        losses[is_inaccurate] = kernel.compute_loss(x, target, alpha, gamma, False)[0]
    return losses, p, has_invalid


def _scale_scores(x: Floats, gamma: float, axis: int) -> Floats:
    """Return (x − max x) / gamma in float64, without intermediate overflow."""
    factor = 0.5 if gamma > 1 else 1.0
    z = np.multiply(x, factor, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        z -= z.max(axis, keepdims=True)
        z /= gamma * factor
    return z


def _to_float64(array: Ints | Floats) -> Ints | Floats:
    return array.astype(np.float64, copy=False) if array.ndim == 2 else array


def _check_axis(array: Floats, axis: int, name: str) -> tuple[Floats, int]:
    axis = normalize_axis_index(axis, array.ndim)
    if array.shape[axis] == 0:
        raise ValueError(f"{name}.shape[{axis}] must be at least 1, got {name}.shape={array.shape}")
    return array, axis


def _broadcast_cotangent(p: Floats, g: ArrayLike) -> Floats:
    array = as_floats(g, "g", p.dtype)
    return array if array.shape == p.shape else _broadcast_to(array, p.shape, "g")


def _validate_alpha(alpha: ArrayLike, shape: tuple[int, ...], axis: int) -> float | Floats:
    """Return `alpha` as a float, or as a view with one entry per row."""
    if isinstance(alpha, (float, int)) and alpha >= 1:
        return float(alpha)
    array = as_floats(alpha, "alpha", np.float64)
    if array.size and not array.min() >= 1:
        raise ValueError(f"alpha must be at least 1, got {array.min()}")
    if array.size == 1 and array.ndim <= len(shape):
        return float(array.item())
    return _broadcast_to(array, (*shape[:axis], 1, *shape[axis + 1 :]), "alpha")


def _broadcast_to(array: Floats, shape: tuple[int, ...], name: str) -> Floats:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{name} must broadcast to {shape}, got {name}.shape={array.shape}"
        ) from None
