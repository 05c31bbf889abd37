import matplotlib.pyplot as plt
import numpy as np
import pytest

import fysolve as fy
from fysolve import plot


@pytest.fixture(autouse=True)
def draw_and_close_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.mark.parametrize(
    "theta, oracle",
    [
        (np.zeros(4), fy.Simplex()),
        (np.zeros(4), fy.Cube(-1, 2)),
        (np.zeros((4, 4)), fy.Birkhoff()),
        ((np.zeros((5, 3)), np.zeros((3, 3))), fy.Chain()),
    ],
)
def test_weighted_vertex_images_sum_to_the_prediction(theta, oracle):
    solution = fy.frank_wolfe(theta, oracle)
    mu, *vertices = (axes.images[0].get_array() for axes in plot.solution(solution, most=30).axes)
    np.testing.assert_allclose(np.tensordot(solution.weights, vertices, 1), mu, atol=1e-14)


def test_omitted_vertices_are_counted():
    figure = plot.solution(fy.frank_wolfe(np.zeros(10), fy.Simplex()), most=2)
    assert figure.get_supxlabel() == "+ 8 more, of total weight 0.8"


def test_batched_solution_raises():
    with pytest.raises(ValueError, match="one instance"):
        plot.solution(fy.frank_wolfe(np.zeros((2, 3)), fy.Simplex()))


def test_plotted_gap_reaches_tol():
    theta = np.random.default_rng(0).normal(size=(5, 5))
    calls, gaps = plot.convergence(theta, fy.Birkhoff(), fy.Shannon()).axes[0].lines[0].get_data()
    assert calls[-1] == fy.frank_wolfe(theta, fy.Birkhoff(), fy.Shannon()).n_iter
    assert gaps[0] > 1 and gaps[-1] <= 1e-9


def test_shannon_curves_are_sigmoid_and_logistic_loss():
    (margins, mu), (_, loss) = (axes.lines[0].get_data() for axes in plot.curves(fy.Shannon()).axes)
    np.testing.assert_allclose(mu, 1 / (1 + np.exp(-margins)))
    np.testing.assert_allclose(loss, np.log1p(np.exp(-margins)))


def test_only_sparse_predictions_reach_the_simplex_boundary():
    dense, sparse = plot.triangle(fy.Shannon(), fy.SquaredL2()).axes
    assert [len(points.get_offsets()) > 0 for points in dense.collections] == [True, False, False]
    assert all(len(points.get_offsets()) for points in sparse.collections)
