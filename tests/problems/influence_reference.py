"""MSS as a plain NumPy and SciPy loop over the members, independent of the package."""

import numpy as np
from scipy import sparse


def generate_hyperedges(nodes=120):
    """As many hyperedges as nodes, of ten members on average, with skewed sizes and degrees."""
    rng = np.random.default_rng(0)
    popularity = rng.lognormal(0, 1, nodes)
    sizes = 1 + rng.geometric(1 / 9, nodes)
    members = rng.choice(nodes, sizes.sum(), p=popularity / popularity.sum())
    return [edge.tolist() for edge in np.split(members, np.cumsum(sizes)[:-1])]


def list_hyperedges(graph):
    """The node ids of each hyperedge of a `Hypergraph`."""
    rows = np.split(np.asarray(graph.neighbours), np.asarray(graph.starts)[1:-1])
    return [[graph.ids[node] for node in row] for row in rows[graph.node_count :]]


def sample_networks(network, size):
    """A population around one network, like the first generation of a search."""
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(weights, 0.5, (size, *weights.shape)).astype(np.float32)
        for name, weights in network.items()
    }


class Reference:
    def __init__(self, hyperedges, edge_fraction=0.5, node_fraction=0.5):
        self.ids = sorted({node for edge in hyperedges for node in edge})
        index = {node: position for position, node in enumerate(self.ids)}
        pairs = [(e, index[node]) for e, edge in enumerate(hyperedges) for node in set(edge)]
        ones = np.ones(len(pairs), np.float32)
        self.by_edge = sparse.csr_array((ones, tuple(np.array(pairs, np.int32).T)))
        self.by_node = self.by_edge.T.tocsr()
        self.degrees = self.by_node.sum(1)
        self.edge_thresholds = np.maximum(1, np.floor(edge_fraction * self.by_edge.sum(1)))
        self.node_thresholds = np.ceil(node_fraction * self.degrees)

    def propagate(self, active):
        """The active nodes once nothing changes, and what each hyperedge and node still needs."""
        while True:
            edge_need = self.edge_thresholds - self.by_edge @ active
            node_need = self.node_thresholds - self.by_node @ (edge_need <= 0)
            activated = (node_need <= 0) & ~active
            if not activated.any():
                return active, edge_need, node_need
            active = active | activated

    def spread(self, seeds):
        return int(self.propagate(np.isin(self.ids, seeds))[0].sum())

    def features(self, active, edge_need, node_need, picks_left, k):
        def total(matrix, terms):
            return matrix @ np.minimum(np.floor(terms * 64 + 0.49), 8191) / 64

        worth = total(self.by_edge, ~active / np.maximum(node_need, 1) ** 2)
        reachable_worth = worth * ((edge_need > 0) & (edge_need <= picks_left))
        divisor = np.maximum(edge_need, 1)
        counts = [
            self.degrees,
            np.maximum(node_need, 0),
            total(self.by_node, worth * (edge_need == 1)),
            total(self.by_node, reachable_worth / divisor),
            total(self.by_node, reachable_worth / divisor**2),
        ]
        return np.vstack([np.sqrt(counts), np.full_like(self.degrees, picks_left / k)])

    def select_seeds(self, network, k):
        """The seeds that one network picks until every node is active, and their spread."""
        active = np.zeros(len(self.ids), bool)
        edge_need, node_need, seeds = self.edge_thresholds, self.node_thresholds, []
        while len(seeds) < k and not active.all():
            features = self.features(active, edge_need, node_need, k - len(seeds), k)
            hidden = np.maximum(network["hidden"] @ features + network["bias"][:, None], 0)
            scores = network["linear"] @ features + network["output"] @ hidden
            best = np.where(active, -np.inf, scores).argmax()
            seeds.append(self.ids[best])
            active[best] = True
            active, edge_need, node_need = self.propagate(active)
        return seeds, int(active.sum())

    def score_population(self, population, k):
        """The spread of each member of a population of networks."""
        members = zip(*population.values(), strict=True)
        networks = (dict(zip(population, weights, strict=True)) for weights in members)
        return np.array([self.select_seeds(network, k)[1] for network in networks])
