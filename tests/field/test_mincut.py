import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from jcas_torch.field.solver.expansion import FlowGraph, solve_min_cut


def solve_cut_with_scipy(graph):
    """Return a mask of the nodes that can reach the sink in the residual graph of SciPy's maximum flow."""
    node_count, tails = len(graph.bias), graph.heads[np.arange(len(graph.heads)) ^ 1]
    source = node_count
    sink = node_count + 1
    capacities = np.zeros((node_count + 2, node_count + 2), np.int32)
    np.add.at(capacities, (tails, graph.heads), graph.capacities.astype(np.int32))
    capacities[source, :node_count] = graph.bias.clip(min=0)
    capacities[:node_count, sink] = -graph.bias.clip(max=0)
    residual = capacities - maximum_flow(sparse.csr_array(capacities), source, sink).flow.toarray()
    return np.isin(range(node_count), breadth_first_order(sparse.csr_array(residual.T), sink)[0])


@pytest.mark.parametrize("node_count", [2, 5, 40, 400])
@pytest.mark.parametrize("terminal_fraction", [0.1, 1])
def test_min_cut_matches_scipy(node_count, terminal_fraction):
    rng = np.random.default_rng(node_count)
    for _ in range(25):
        # Edges join nearby nodes, so augmenting paths are long and search trees are rebuilt often.
        tails = rng.integers(node_count, size=rng.integers(4 * node_count))
        heads = (tails + rng.integers(1, min(node_count, 12), len(tails))) % node_count
        graph = FlowGraph(
            bias=rng.integers(-20, 21, node_count)
            * (rng.random(node_count) < terminal_fraction).astype(float),
            heads=np.column_stack([heads, tails]).ravel().astype(np.int32),
            capacities=rng.integers(6, size=2 * len(tails)).astype(float),
        )
        expected = solve_cut_with_scipy(graph)
        assert (solve_min_cut(graph) == expected).all()
