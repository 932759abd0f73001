"""Influence maximisation, Algorithm 3's MSS: a small network picks K seeds, one at a time.

The network scores every inactive node, the best becomes a seed, and the cascade runs on. Its
weights do not depend on the hypergraph, so a network found on one can pick seeds on another.

    problem = seeding_problem(threshold_model(read_hypergraph(path)), k=10)
    result = jaxevo.maximize(objective, init_network(key), args=(problem,), key=key)
    seeds, spread = pick_seeds(result.best, problem)
"""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxevo.common.validation import check_integer
from jaxevo.problems.hypergraph import MAX_WIDTH, Links
from jaxevo.problems.spread import (
    Selection,
    ThresholdModel,
    add_seeds,
    check_seed_count,
    evaluate_selection,
)

type Network = dict[str, jax.Array]
type SeedsAndSpread = tuple[jax.Array, jax.Array]  # the indices of the seeds, and their spread

FEATURES = ("degree", "need", "tipped", "promise", "pressure", "picks_left")
"""The network's inputs for a node. All but the last go through a square root.

- degree: how many hyperedges it is in.
- need: how many more of them must fire for it to become active with no seed spent on it.
- tipped: the worth of the hyperedges that it would make fire. A hyperedge's worth is Σ 1/need² over
  its inactive nodes: 1 for each that it would activate, and less for those it would bring closer.
- promise: Σ worth/need over its unfired hyperedges that the picks left could make fire.
- pressure: the same with need², which favours those that are nearly there.
- picks_left: the fraction of the picks that are left, this one included.
"""

# Terms are summed in 16-bit fixed point, which is faster than floats and the same in any order.
# The resolution is 1/64, and a term saturates at 128.
_FIXED_POINT_SCALE = 64
_FIXED_POINT_MAX = (2**16 - 1) // MAX_WIDTH


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SeedingProblem:
    """The argument of `objective`, as a pytree. `seeding_problem` makes one."""

    model: ThresholdModel
    k: int = field(metadata={"static": True})


def seeding_problem(model: ThresholdModel, k: int) -> SeedingProblem:
    """The problem of picking the `k` seeds that spread furthest."""
    check_seed_count(model, k)
    return SeedingProblem(model, int(k))


def init_network(key: jax.Array, hidden: int = 3) -> Network:
    """A linear score plus `hidden` ReLU units, as a dict of float32 arrays.

    The output weights start at 0, and the linear part as a heuristic: prefer a node that brings
    valuable hyperedges near firing, and that would not soon become active anyway.
    """
    hidden = check_integer("hidden", hidden)
    policy = {"need": 0.5, "tipped": 0.5, "promise": 1.0}
    return {
        "linear": jnp.array([policy.get(name, 0.0) for name in FEATURES], jnp.float32),
        "hidden": 0.5 * jax.random.normal(key, (hidden, len(FEATURES)), jnp.float32),
        "bias": jnp.zeros(hidden, jnp.float32),
        "output": jnp.zeros(hidden, jnp.float32),
    }


def objective(params: Network, problem: SeedingProblem) -> jax.Array:
    """Φ, to be maximised: the spread of the seeds that this network picks, as a float32."""
    return _run_network(params, problem)[1].astype(jnp.float32)


def pick_seeds(params: Network, problem: SeedingProblem) -> Selection:
    """The `k` distinct seeds that this network picks, by their own ids, and their spread.

    Once every node is active, the lowest ids not yet taken fill the remaining picks.
    """
    picked = _run_network(params, problem)[0].tolist()
    distinct = dict.fromkeys([*picked, *range(problem.k)])
    return evaluate_selection(problem.model, list(distinct)[: problem.k])


@jax.jit
def _run_network(network: Network, problem: SeedingProblem) -> SeedsAndSpread:
    check_network(network)
    networks = jax.tree.map(lambda weights: weights[None].astype(jnp.float32), network)
    seeds, spreads = _run_blocks(networks, problem)
    return seeds[0], spreads[0]


def check_network(network: Network, name: str = "params") -> None:
    """Raise `ValueError` unless this has the form that `init_network` gives."""
    shapes = jax.tree.map(jnp.shape, network)
    units = shapes.get("bias", ()) if isinstance(shapes, dict) else ()
    inputs = (len(FEATURES),)
    if shapes != {"linear": inputs, "hidden": units + inputs, "bias": units, "output": units}:
        raise ValueError(f"{name} must be one influence network, but has shapes {shapes!s:.200}")


# From here on there are many networks, and each node or hyperedge has a column for each of them.


def _select_seeds(networks: Network, problem: SeedingProblem) -> SeedsAndSpread:
    """The seeds and the spread of each network."""
    model, nodes = problem.model, problem.model.hypergraph.node_count
    networks = jax.tree.map(lambda weights: jnp.moveaxis(weights, 0, -1), networks)

    def pick_seed(needs: jax.Array, picks_left: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = _score_nodes(networks, _compute_features(problem, needs, picks_left))
        seeds = _find_best_node(scores, allowed=needs[:nodes] > 0)
        return add_seeds(model, needs, seeds), seeds

    start = model.thresholds[:, None] + jnp.zeros_like(networks["linear"][:1], jnp.int32)
    needs, seeds = jax.lax.scan(pick_seed, start, jnp.arange(problem.k, 0, -1, dtype=jnp.float32))
    return seeds.T, jnp.sum(needs[:nodes] <= 0, axis=0, dtype=jnp.int32)


def _compute_features(
    problem: SeedingProblem, needs: jax.Array, picks_left: jax.Array
) -> list[jax.Array]:
    graph = problem.model.hypergraph
    node_need, edge_need = jnp.split(jnp.maximum(needs, 0).astype(jnp.float32), [graph.node_count])
    worth = _sum_linked(graph.nodes_of_edges, jnp.where(node_need > 0, 1 / node_need**2, 0))
    can_fire = (edge_need > 0) & (edge_need <= picks_left)
    tipped = jnp.where(edge_need == 1, worth, 0)
    promise = jnp.where(can_fire, worth / edge_need, 0)
    pressure = jnp.where(can_fire, worth / edge_need**2, 0)
    totals = [_sum_linked(graph.edges_of_nodes, terms) for terms in (tipped, promise, pressure)]
    counts = [graph.degrees.astype(jnp.float32)[:, None], node_need, *totals]
    return [*map(jnp.sqrt, counts), jnp.full((1, 1), picks_left / problem.k)]


def _sum_linked(links: Links, terms: jax.Array) -> jax.Array:
    # Rounding just off the half keeps exact halves, which are common, safe from rounding errors.
    quantized = jnp.minimum(terms * _FIXED_POINT_SCALE + 0.49, _FIXED_POINT_MAX).astype(jnp.uint16)
    return links.sum(quantized, jnp.float32) / _FIXED_POINT_SCALE


def _score_nodes(networks: Network, features: list[jax.Array]) -> jax.Array:
    units = zip(networks["hidden"], networks["bias"], strict=True)
    hidden = [jnp.maximum(_dot(weights, features) + bias[None], 0) for weights, bias in units]
    return _dot(networks["linear"], features) + _dot(networks["output"], hidden)


def _dot(weights: jax.Array, inputs: list[jax.Array]) -> jax.Array:
    """A dot product written out, so that XLA fuses the whole network into one pass."""
    return reduce(jnp.add, (weight[None] * x for weight, x in zip(weights, inputs, strict=True)))


def _find_best_node(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    """The first allowed row with the highest score, where NaN is lowest; 0 if none is allowed."""
    lowest = jnp.finfo(scores.dtype).min
    scores = jnp.where(allowed, jnp.where(scores > lowest, scores, lowest), -jnp.inf)
    # Two plain reductions of stored scores are vectorised by XLA:CPU, and `argmax` is not.
    scores = jax.lax.optimization_barrier(scores)
    rows = jnp.arange(len(scores), dtype=jnp.float32)[:, None]
    return jnp.where(scores == scores.max(0, keepdims=True), rows, jnp.inf).min(0).astype(jnp.int32)


@custom_vmap
def _run_blocks(networks: Network, problem: SeedingProblem) -> SeedsAndSpread:
    """`_select_seeds` on blocks of networks, sized for the cache and for vector registers."""
    count = len(networks["linear"])
    max_width = min(128, max(32, 2**19 // len(problem.model.thresholds)))
    blocks = math.ceil(count / max_width)
    width = 8 * math.ceil(count / blocks / 8)
    members = np.arange(blocks * width).reshape(blocks, width).clip(max=count - 1)
    blocked = jax.tree.map(lambda weights: weights[members], networks)
    outcome = jax.lax.map(lambda block: _select_seeds(block, problem), blocked)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], outcome)


@_run_blocks.def_vmap
def _run_batched(size: int, mapped: Any, networks: Network, problem: SeedingProblem) -> Any:
    """Turn `vmap` into more columns; the default rule would put the members on a strided axis."""

    def add_batch_axis(has_axis: bool, x: jax.Array) -> jax.Array:
        return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

    networks = jax.tree.map(add_batch_axis, mapped[0], networks)
    if any(jax.tree.leaves(mapped[1])):
        problems = jax.tree.map(add_batch_axis, mapped[1], problem)
        return jax.lax.map(lambda pair: _run_blocks(*pair), (networks, problems)), (True, True)
    flattened = jax.tree.map(lambda weights: jax.lax.collapse(weights, 0, 2), networks)
    outcome = _run_blocks(flattened, problem)
    return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), outcome), (True, True)
