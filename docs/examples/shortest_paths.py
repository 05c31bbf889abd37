"""Learn the cost of each kind of terrain from observed shortest paths.

The oracle is SciPy's Dijkstra, as a black box. The maps are generated.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize
from scipy.sparse import diags_array, eye_array, kron
from scipy.sparse.csgraph import dijkstra

import fysolve as fy
from fysolve.testing import check_oracle

TERRAIN = {"road": 1.0, "grass": 1.7, "forest": 3.1, "swamp": 5.3, "water": 8.9}
SYMBOLS = '=."%~'


def find_shortest_paths(scores: NDArray) -> NDArray:
    """Return the cells on the shortest corner-to-corner path of each grid. Costs are -scores."""
    count, grid_size, _ = scores.shape
    line = diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(grid_size, grid_size))
    # One graph holds all the grids. A step to any of eight neighbours costs the cell it enters.
    graph = kron(eye_array(count), kron(line, line, format="csr"), format="csr")
    graph.data = -scores.ravel()[graph.indices]
    starts = np.arange(count) * grid_size**2
    _, previous, _ = dijkstra(graph, indices=starts, return_predecessors=True, min_only=True)
    on_path, cells = np.zeros(scores.size), starts + grid_size**2 - 1
    while cells.size:
        on_path[cells] = 1
        cells = previous[cells][previous[cells] >= 0]
    return on_path.reshape(scores.shape)


ORACLE = fy.Oracle(find_shortest_paths, ndim=2, vectorized=True)


def generate_maps(count: int, grid_size: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Return each cell's proportions of the kinds of terrain, and each map's shortest path."""
    noise = rng.standard_normal((count, grid_size, grid_size, len(TERRAIN)))
    terrain = fy.softmax(12 * gaussian_filter(noise, 1, axes=(1, 2)))
    return terrain, ORACLE(-terrain @ list(TERRAIN.values()))


def learn_costs(terrain: NDArray, paths: NDArray) -> NDArray:
    def compute_objective(costs: NDArray) -> tuple[float, NDArray]:
        losses, gradient = fy.fy_loss_and_grad(-terrain @ costs, paths, ORACLE)
        cost_gradient = -np.tensordot(gradient, terrain, 3)
        return losses.sum() + 0.005 * costs @ costs, cost_gradient + 0.01 * costs

    # The loss is convex, and the bounds keep Dijkstra's costs positive.
    bounds = [(1e-3, None)] * len(TERRAIN)
    return minimize(compute_objective, np.ones(len(TERRAIN)), jac=True, bounds=bounds, tol=1e-6).x


def main(count: int = 100, grid_size: int = 12) -> float:
    check_oracle(ORACLE, -np.ones((grid_size, grid_size)), trials=50)
    rng = np.random.default_rng(0)
    costs = learn_costs(*generate_maps(count, grid_size, rng))
    print("terrain     true  learnt (paths fix costs only up to a factor)")
    for symbol, (name, true), learnt in zip(SYMBOLS, TERRAIN.items(), costs / costs[0]):
        print(f"{symbol} {name:<8} {true:5.1f} {learnt:7.2f}")

    terrain, paths = generate_maps(500, grid_size, rng)
    true_costs = terrain @ list(TERRAIN.values())
    print("\nOn 500 new maps:")
    for name, estimate in (("equal", np.ones(len(TERRAIN))), ("learnt", costs)):
        predicted = ORACLE(-terrain @ estimate)
        exact = (predicted == paths).all(axis=(1, 2)).mean()
        excess = (predicted * true_costs).sum() / (paths * true_costs).sum() - 1
        print(
            f"{name:>7} costs find {exact:5.1%} of the paths, with an excess cost of {excess:.2%}"
        )

    solutions = fy.frank_wolfe(-terrain[:20] @ costs, ORACLE)
    index = int(np.argmin([solution.weights[0] for solution in solutions]))
    solution = solutions[index]
    print(f"\nThe top paths (#) of an ambiguous map, with a gap of {solution.gap:.0e}:")
    print("".join(f"{weight:<{grid_size + 3}.2f}" for weight in solution.weights[:4]))
    symbols = np.array(list(SYMBOLS))[terrain[index].argmax(axis=-1)]
    for rows in np.where(solution.vertices[:4], "#", symbols).swapaxes(0, 1):
        print("   ".join(map("".join, rows)))
    return exact


if __name__ == "__main__":
    main()
