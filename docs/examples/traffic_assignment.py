"""Find the user equilibrium of a road network, at which no driver has a faster route.

The equilibrium flows minimize Beckmann's potential, the sum over links of the integral of the
travel time. Its linear term is the scores, and the rest is a regularizer. The oracle sends all
demand along shortest paths. The network is generated.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

import fysolve as fy


class Network:
    """A grid of two-way roads, with demand between its corners. Flows are in 1,000 cars an hour."""

    def __init__(self, grid_size: int, rng: np.random.Generator) -> None:
        nodes = np.arange(grid_size**2).reshape(grid_size, grid_size)
        first = np.r_[nodes[:, :-1].ravel(), nodes[:-1].ravel()]
        second = np.r_[nodes[:, 1:].ravel(), nodes[1:].ravel()]
        self.tails, self.heads = np.r_[first, second], np.r_[second, first]
        self.links = {pair: i for i, pair in enumerate(zip(self.tails, self.heads))}
        self.free_flow_times = rng.uniform(2, 6, len(self.links))
        self.capacities = rng.uniform(0.5, 1.5, len(self.links))
        self.origins = nodes[[0, 0, -1], [0, -1, 0]]
        self.destinations, self.demands = nodes.size - 1 - self.origins, np.array([3.0, 2.0, 1.5])

    def compute_delays(self, flows: NDArray) -> NDArray:
        """Return the minutes that congestion adds, by the Bureau of Public Roads' formula."""
        return 0.15 * self.free_flow_times * (flows / self.capacities) ** 4

    def assign_demand(self, scores: NDArray) -> NDArray:
        """Return the link flows if all demand takes shortest paths. Times are -scores."""
        graph = csr_array((-scores, (self.tails, self.heads)))
        _, predecessors = dijkstra(graph, indices=self.origins, return_predecessors=True)
        flows = np.zeros(len(scores))
        for previous, node, demand in zip(predecessors, self.destinations, self.demands):
            while previous[node] >= 0:
                flows[self.links[previous[node], node]] += demand
                node = previous[node]
        return flows


def main(grid_size: int = 6) -> tuple[Network, NDArray]:
    network = Network(grid_size, np.random.default_rng(0))
    congestion = fy.Regularizer(
        lambda flows: network.compute_delays(flows) @ flows / 5, network.compute_delays
    )
    solution = fy.frank_wolfe(-network.free_flow_times, network.assign_demand, congestion)
    print(f"{solution.n_iter} oracle calls, with a gap of {solution.gap:.0e}")

    initial_flows = network.assign_demand(-network.free_flow_times)
    for name, flows in (("ignoring congestion", initial_flows), ("at equilibrium", solution.mu)):
        times = network.free_flow_times + network.compute_delays(flows)
        mean = times @ flows / network.demands.sum()
        fastest = times @ network.assign_demand(-times) / network.demands.sum()
        print(f"{name}: a trip takes {mean:.2f} minutes, and {fastest:.2f} on the fastest route")
    return network, solution.mu


if __name__ == "__main__":
    main()
