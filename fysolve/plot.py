"""Plots of solutions and regularizers. Requires Matplotlib, from the `plot` extra.

Each function returns its figure, which the caller shows or saves.
"""

import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import fysolve as fy
from fysolve.arrays import PointLike
from fysolve.oracles.function import OracleLike
from fysolve.regularizers.base import Omega

__all__ = ["convergence", "curves", "solution", "triangle"]


def solution(
    solution: fy.Solution,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    most: int = 6,
) -> Figure:
    """Plot one instance's prediction, and its active vertices with their weights.

    Parameters
    ----------
    solution : Solution
        The result of `frank_wolfe` for one instance. Of a tuple, the first part is drawn.
    rows : sequence of str, default None
        The tick labels of the first axis of the scores.
    columns : sequence of str, default None
        The tick labels of the second axis of the scores.
    most : int, default 6
        The maximum number of vertices to draw, in order of decreasing weight.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for the prediction, and one for each vertex.

    Raises
    ------
    ValueError
        If `solution` is a batch, or `most` is below 1.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import fysolve as fy
    >>> from fysolve import plot
    >>> figure = plot.solution(fy.frank_wolfe([[1.0, 0.5], [0.5, 1.0]], fy.Birkhoff()))
    >>> [axes.get_title() for axes in figure.axes]
    ['prediction', '= 0.75 ×', '+ 0.25 ×']
    >>> plt.close(figure)
    """
    if np.ndim(solution.gap):
        raise ValueError(
            "solution must hold one instance, got the batch shape "
            f"{np.shape(solution.gap)}: select one with solution[i]"
        )
    if most < 1:
        raise ValueError(f"most must be at least 1, got {most}")
    weights = solution.weights
    mu, vertices = (x[0] if isinstance(x, tuple) else x for x in (solution.mu, solution.vertices))
    # A vector is drawn as a column, so that its coordinates align across the panels.
    images = [np.reshape(x, (len(mu) if mu.ndim else 1, -1)) for x in (mu, *vertices[:most])]
    titles = ["prediction", *(f"{'+' if i else '='} {w:.3g} ×" for i, w in enumerate(weights))]
    height, width = images[0].shape
    figsize = min(max(0.35 * width, 1.1), 2.4) * len(images) + 0.8, min(0.35 * height, 3.2) + 1.3
    figure, panels = plt.subplots(
        1, len(images), figsize=figsize, sharey=True, layout="constrained"
    )
    low, high = min(vertices.min(), 0), max(vertices.max(), 0)
    colors = ("RdBu", -max(high, -low), max(high, -low)) if low < 0 else ("Blues", 0, high or 1)
    for axes, image, title in zip(panels, images, titles):
        axes.imshow(image, colors[0], vmin=colors[1], vmax=colors[2], aspect="auto")
        axes.set_title(title)
        for axis, names, count in ((axes.xaxis, columns, width), (axes.yaxis, rows, height)):
            if names is not None:
                axis.set_ticks(range(count), names, rotation=90 * (axis is axes.xaxis))
            elif count > 1:
                axis.set_major_locator(MaxNLocator(5, integer=True))
            else:
                axis.set_ticks([])
    if len(weights) > most:
        figure.supxlabel(
            f"+ {len(weights) - most} more, of total weight {weights[most:].sum():.3g}"
        )
    return figure


def convergence(theta: PointLike, oracle: OracleLike, *omegas: Omega, tol: float = 1e-9) -> Figure:
    """Plot the duality gap of `frank_wolfe` against the number of oracle calls.

    Parameters
    ----------
    theta : array_like or tuple of array_like
        The scores. For a batch, the largest gap is drawn.
    oracle : Polytope or callable
        The maximization oracle.
    *omegas : regularizer
        The regularizers. With none, `SquaredL2()` is used.
    tol : float, default 1e-9
        The gap at which each solve stops.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each regularizer, on a logarithmic axis.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import fysolve as fy
    >>> from fysolve import plot
    >>> plt.close(plot.convergence([0.3, 0.2, 0.0], fy.Simplex(), fy.SquaredL2(), fy.Shannon()))
    """
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for omega in omegas or (fy.SquaredL2(),):
        # The gap is not monotone, so plot its running minimum, clipped for the logarithmic axis.
        gaps = np.minimum.accumulate(_record_gaps(theta, oracle, omega, tol)).clip(min=1e-16)
        axes.semilogy(np.arange(1, len(gaps) + 1), gaps, marker="o", markevery=[-1], label=omega)
    axes.axhline(tol, color="gray", linestyle=":", linewidth=1)
    axes.set(xlabel="oracle calls", ylabel="running minimum of the gap")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _record_gaps(theta: PointLike, oracle: OracleLike, omega: Omega, tol: float) -> list[float]:
    gaps: list[float] = []
    fy.frank_wolfe(theta, oracle, omega, tol, callback=lambda _, gap: gaps.append(np.max(gap)))
    return gaps


def curves(*omegas: Omega, reach: float = 3.0) -> Figure:
    """Plot the prediction and the loss of the first of two classes, against its score margin.

    Parameters
    ----------
    *omegas : regularizer
        The regularizers. With none, `SquaredL2()` is used.
    reach : float, default 3.0
        The largest absolute margin.

    Returns
    -------
    matplotlib.figure.Figure
        A panel of predictions and a panel of losses, with one line for each regularizer.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import fysolve as fy
    >>> from fysolve import plot
    >>> plt.close(plot.curves(fy.Shannon(), fy.Tsallis(1.5), fy.SquaredL2(), fy.Zero()))
    """
    margins = np.linspace(-reach, reach, 401)
    theta, labels = np.stack([margins, np.zeros_like(margins)], axis=1), np.zeros(len(margins), int)
    figure, (prediction_axes, loss_axes) = plt.subplots(
        1, 2, figsize=(9, 3.4), layout="constrained"
    )
    for omega in omegas or (fy.SquaredL2(),):
        loss, gradient = fy.fy_loss_and_grad(theta, labels, fy.Simplex(), omega)
        prediction_axes.plot(margins, np.asarray(gradient)[:, 0] + 1)
        loss_axes.plot(margins, loss, label=omega)
    prediction_axes.set(xlabel="score margin of the class", title="prediction")
    loss_axes.set(xlabel="score margin of the true class", title="loss")
    loss_axes.legend()
    return figure


def triangle(*omegas: Omega, reach: float = 3.0) -> Figure:
    """Plot the predictions for a disk of scores in the simplex of three classes.

    The color of a point shows the size of its support.

    Parameters
    ----------
    *omegas : regularizer
        The regularizers. With none, `SquaredL2()` is used.
    reach : float, default 3.0
        The radius of the disk.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each regularizer.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import fysolve as fy
    >>> from fysolve import plot
    >>> plt.close(plot.triangle(fy.Shannon(), fy.SquaredL2()))
    """
    omegas = omegas or (fy.SquaredL2(),)
    angles = math.pi / 2 + 2 * math.pi / 3 * np.arange(3)
    vertices = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    grid = np.linspace(0, reach, 16)[1:, None] * np.exp(2j * math.pi * np.arange(72) / 72)
    theta = np.stack([grid.real.ravel(), grid.imag.ravel()], axis=1) @ vertices.T / math.sqrt(1.5)
    figure, panels = plt.subplots(
        1, len(omegas), figsize=(3.2 * len(omegas) + 1, 3.5), squeeze=False, layout="constrained"
    )
    for axes, omega in zip(panels[0], omegas):
        mu = fy.predict(theta, fy.Simplex(), omega)
        axes.fill(*vertices.T, fill=False, edgecolor="lightgray")
        for count, name in ((3, "three classes"), (2, "two"), (1, "one")):
            points = mu[np.count_nonzero(mu, axis=1) == count] @ vertices
            axes.scatter(*points.T, s=(45, 10, 4)[count - 1], label=name, zorder=2)
        for label, vertex in enumerate(vertices):
            axes.text(*1.15 * vertex, str(label), ha="center", va="center")
        axes.set(title=repr(omega), aspect="equal", xlim=(-1.1, 1.1), ylim=(-0.7, 1.25))
        axes.set_axis_off()
    handles, names = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return figure
