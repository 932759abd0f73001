import itertools

import jax
import numpy as np
import pytest

from jaxevo.problems import from_hyperedges
from tests.problems.influence_reference import list_hyperedges


def test_a_repeated_node_counts_once_and_a_repeated_hyperedge_each_time():
    graph = from_hyperedges([["b", 10, "b"], [], np.array([10, -3]), [10, -3]])
    assert graph.ids == (-3, 10, "b")
    assert graph.sizes.tolist() == [2, 2, 2]
    assert graph.degrees.tolist() == [2, 3, 1]
    assert (graph.node_count, graph.edge_count, graph.membership_count) == (3, 3, 6)


@pytest.mark.parametrize("sizes", [[1], [2] * 30, [8, 16, 9], [1, 1, 2, 300]])
def test_links_sum_like_the_dense_matrix(sizes):
    rng = np.random.default_rng(0)
    graph = from_hyperedges(rng.permutation(max(sizes) + 5)[:size] for size in sizes)
    dense = np.array([np.isin(graph.ids, edge) for edge in list_hyperedges(graph)], int)
    for links, matrix in ((graph.nodes_of_edges, dense), (graph.edges_of_nodes, dense.T)):
        values = rng.integers(0, 32, (matrix.shape[1], 3), np.uint8)
        total = jax.jit(lambda links, values: links.sum(values, np.int32))(links, values)
        np.testing.assert_array_equal(total, matrix @ values)


def test_one_huge_hyperedge_does_not_widen_the_others():
    graph = from_hyperedges([range(2000), *itertools.pairwise(range(2000))])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(graph)) < 32 * graph.membership_count
