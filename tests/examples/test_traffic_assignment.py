import runpy
from pathlib import Path

import networkx as nx
import pytest

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "traffic_assignment.py"


def test_flows_meet_the_demand_on_fastest_routes():
    network, flows = runpy.run_path(str(EXAMPLE))["main"](grid_size=4)
    times = network.free_flow_times * (1 + 0.15 * (flows / network.capacities) ** 4)
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(zip(network.tails, network.heads, times))
    trips = zip(network.origins, network.destinations)
    fastest = [nx.dijkstra_path_length(graph, *trip) for trip in trips]
    assert times @ flows == pytest.approx(network.demands @ fastest, rel=1e-6)
    assert flows[network.tails == 0].sum() - flows[network.heads == 0].sum() == pytest.approx(3)
