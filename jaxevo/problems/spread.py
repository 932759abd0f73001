"""The deterministic threshold model of spread on a hypergraph, and two baselines."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import pairwise
from numbers import Integral, Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.problems.hypergraph import Hypergraph, NodeId


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ThresholdModel:
    """A hypergraph with its thresholds, as a pytree. `threshold_model` makes one."""

    hypergraph: Hypergraph
    thresholds: jax.Array  # for each vertex, how many active neighbours make it active


class Selection(NamedTuple):
    """Seeds by their own ids, in the order picked, and how many nodes end up active."""

    seeds: list[NodeId]
    spread: int


def threshold_model(
    hypergraph: Hypergraph, edge_fraction: float = 0.5, node_fraction: float = 0.5
) -> ThresholdModel:
    """The model in which activity spreads from the seeds until nothing changes.

    A hyperedge fires once max(1, ⌊edge_fraction · size⌋) of its nodes are active, and a node
    becomes active once ⌈node_fraction · degree⌉ of its hyperedges have fired.
    """
    sizes, degrees = np.asarray(hypergraph.sizes), np.asarray(hypergraph.degrees)
    edges = np.maximum(1, _floor_product(edge_fraction, sizes, "edge_fraction"))
    nodes = np.maximum(1, -_floor_product(node_fraction, -degrees, "node_fraction"))
    return ThresholdModel(hypergraph, jnp.asarray(np.r_[nodes, edges].astype(np.int32)))


def _floor_product(fraction: float, counts: np.ndarray, name: str) -> np.ndarray:
    """⌊fraction · counts⌋ in integers, since in floats 0.29 · 100 is just under 29."""
    if not isinstance(fraction, Real) or not 0 < fraction <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {fraction!r}")
    exact = Fraction(float(fraction)).limit_denominator(10**6)
    return counts.astype(np.int64) * exact.numerator // exact.denominator


def check_seed_count(model: ThresholdModel, k: int) -> None:
    """Raise `ValueError` unless `k` seeds can be picked."""
    nodes = model.hypergraph.node_count
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= nodes:
        raise ValueError(f"k must be an integer from 1 to the node count, {nodes}, not {k!r}")


def add_seeds(model: ThresholdModel, needs: jax.Array, seeds: jax.Array) -> jax.Array:
    """Activate node `seeds[i]` in cascade i, and run every cascade to its fixed point.

    `needs` has a row for each vertex and a column for each cascade. An entry starts at the
    vertex's threshold and counts down its active neighbours: at zero or below, the node is active
    or the hyperedge has fired. A seed must be inactive, unless every node of its cascade is active.
    """
    operands = (model.hypergraph, needs, seeds)
    return jax.lax.platform_dependent(*operands, cpu=_spread_by_queue, default=_spread_by_rounds)


def _spread_by_rounds(graph: Hypergraph, needs: jax.Array, seeds: jax.Array) -> jax.Array:
    """Update every vertex of every cascade in each round, which suits an accelerator."""

    def run_round(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        node_needs, edge_needs, activated = carry
        edge_gains = graph.nodes_of_edges.sum(activated.astype(jnp.uint8), needs.dtype)
        fired = (edge_needs > 0) & (edge_gains >= edge_needs)
        node_gains = graph.edges_of_nodes.sum(fired.astype(jnp.uint8), needs.dtype)
        activated = (node_needs > 0) & (node_gains >= node_needs)
        return node_needs - node_gains, edge_needs - edge_gains, activated

    node_needs, edge_needs = jnp.split(needs, [graph.node_count])
    nodes = jnp.arange(graph.node_count, dtype=seeds.dtype)
    seeded = nodes[:, None] == seeds[None, :]
    start = (jnp.where(seeded, 0, node_needs), edge_needs, seeded)
    return jnp.concatenate(jax.lax.while_loop(lambda carry: carry[2].any(), run_round, start)[:2])


_get = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set = partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def _spread_by_queue(graph: Hypergraph, needs: jax.Array, seeds: jax.Array) -> jax.Array:
    """Visit only the entries that become active, each once, which suits a CPU.

    XLA:CPU compiles loops into one native function as long as their bodies touch only scalars.
    """
    count = len(seeds)

    def visit(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        needs, queue, tail, head = carry
        entry = _get(queue, head)
        vertex, cascade = jax.lax.div(entry, jnp.int32(count)), jax.lax.rem(entry, jnp.int32(count))

        def notify(link: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            needs, queue, tail = carry
            entry = _get(graph.neighbours, link) * count + cascade
            needs = _set(needs, _get(needs, entry) - 1, entry)
            # The entry is always written, but stays in the queue only if it became active.
            return (needs, _set(queue, entry, tail), tail + jnp.int32(_get(needs, entry) == 0))

        first, end = _get(graph.starts, vertex), _get(graph.starts, vertex + 1)
        return *jax.lax.fori_loop(first, end, notify, (needs, queue, tail)), head + 1

    seeded = seeds * count + jnp.arange(count, dtype=jnp.int32)
    queue = jnp.zeros(needs.size + 1, jnp.int32).at[:count].set(seeded)
    head = jnp.zeros_like(seeds[0])  # Under shard_map it must vary by device, as the seeds do.
    start = (needs.ravel().at[seeded].set(0), queue, head + count, head)
    final = jax.lax.while_loop(lambda carry: carry[3] < carry[2], visit, start)[0]
    return final.reshape(needs.shape)


class _HostCascade:
    """One cascade in Python, which is not compiled and can simulate a seed without side effects."""

    def __init__(self, model: ThresholdModel) -> None:
        graph = model.hypergraph
        neighbours = graph.neighbours.tolist()
        self.neighbours = [neighbours[a:b] for a, b in pairwise(graph.starts.tolist())]
        self.needs: list[int] = model.thresholds.tolist()
        self.node_count = graph.node_count

    def simulate_seed(self, seed: int) -> tuple[int, dict[int, int]]:
        """How many nodes `seed` would activate, and the needs that it would change."""
        if self.needs[seed] <= 0:
            return 0, {}
        queue, changed = [seed], {seed: 0}
        for vertex in queue:  # It grows as it is read.
            for neighbour in self.neighbours[vertex]:
                need = changed[neighbour] if neighbour in changed else self.needs[neighbour]
                changed[neighbour] = need - 1
                if need == 1:
                    queue.append(neighbour)
        return sum(vertex < self.node_count for vertex in queue), changed

    def add_seed(self, seed: int) -> int:
        """Activate `seed`, and return the increase in spread."""
        gain, changed = self.simulate_seed(seed)
        for vertex, need in changed.items():
            self.needs[vertex] = need
        return gain


def evaluate_selection(model: ThresholdModel, indices: Iterable[int]) -> Selection:
    """The ids and the spread of the nodes at these indices in `hypergraph.ids`."""
    cascade, indices = _HostCascade(model), list(indices)
    seeds = [model.hypergraph.ids[index] for index in indices]
    return Selection(seeds, sum(map(cascade.add_seed, indices)))


def spread(model: ThresholdModel, seeds: Iterable[NodeId]) -> int:
    """How many nodes end up active, these seeds included."""
    indices = {node: index for index, node in enumerate(model.hypergraph.ids)}
    try:
        return evaluate_selection(model, [indices[seed] for seed in seeds]).spread
    except KeyError as error:
        raise ValueError(f"seeds contains {error}, which is not a node of the hypergraph") from None


def degree_seeds(model: ThresholdModel, k: int) -> Selection:
    """The `k` nodes of highest degree. Ties go to the lowest id."""
    check_seed_count(model, k)
    ranking = np.argsort(-np.asarray(model.hypergraph.degrees), kind="stable")
    return evaluate_selection(model, ranking[:k].tolist())


def greedy_seeds(model: ThresholdModel, k: int) -> Selection:
    """`k` times, add the node that gives the largest spread. Ties go to the lowest id."""
    check_seed_count(model, k)
    cascade, seeds, total = _HostCascade(model), [], 0
    candidates = list(range(model.hypergraph.node_count))
    for _ in range(k):
        best = max(candidates, key=lambda node: cascade.simulate_seed(node)[0])
        candidates.remove(best)
        seeds.append(model.hypergraph.ids[best])
        total += cascade.add_seed(best)
    return Selection(seeds, total)
