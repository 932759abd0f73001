"""Influence maximisation by a direct search of seed sets, beside the swap baseline.

    python -m benchmarks.influence_seed_sets HYPERGRAPH.json...

Both start from the K nodes of highest degree. The baseline makes two sweeps, each of which
replaces every seed by the best node for its position if that is better, at 2·K·nodes evaluations.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks.discrete_runs import run_seeds
from benchmarks.timing import describe_machine, print_table
from jaxevo import problems


def create_objective(model):
    """The spread of each row of seeds. A repeated seed is wasted."""

    graph = model.hypergraph
    node_needs, edge_needs = jnp.split(
        model.thresholds[:, None].astype(jnp.int16), [graph.node_count]
    )

    def run_round(carry):
        is_active = carry[0]
        has_fired = graph.nodes_of_edges.sum(is_active.astype(jnp.uint8), jnp.int16) >= edge_needs
        counts = graph.edges_of_nodes.sum(has_fired.astype(jnp.uint8), jnp.int16)
        return is_active | (counts >= node_needs), is_active

    def compute_spreads(seed_sets):
        nobody = jnp.zeros((graph.node_count, len(seed_sets)), bool)
        seeded = nobody.at[seed_sets, jnp.arange(len(seed_sets))[:, None]].set(True)
        return jax.lax.while_loop(lambda x: jnp.any(x[0] != x[1]), run_round, (seeded, nobody))[
            0
        ].sum(0)

    return compute_spreads


def create_problem(path, k):
    """The objective, the typed leaf, and the highest possible spread."""
    model = problems.threshold_model(problems.read_hypergraph(path))
    start = np.argsort(-np.asarray(model.hypergraph.degrees), kind="stable")[:k]
    node_count = model.hypergraph.node_count
    return create_objective(model), jaxevo.choice(range(node_count), k, initial=start), node_count


def run_swap_baseline(objective, leaf):
    seeds, nodes, objective = leaf.initial.copy(), np.array(leaf.options), jax.jit(objective)
    for position in [*range(len(seeds))] * 2:
        candidates = np.tile(seeds, (len(nodes), 1))
        candidates[:, position] = nodes
        spreads = np.asarray(objective(candidates))
        if spreads.max() > spreads[seeds[position]]:
            seeds[position] = np.argmax(spreads)
    return int(spreads.max())


def compare_on_hypergraph(path, k, options):
    objective, leaf, node_count = create_problem(path, k)
    budgets = sorted([2 * k * node_count, options.evaluations])
    optimizer = jaxevo.adaptive(maximize=True)
    spreads, _ = run_seeds(optimizer, objective, leaf, budgets, options.seeds, node_count, True)
    cells = {
        x: f"{np.median(y):.0f} ({y.min():.0f})" for x, y in zip(budgets, spreads.T, strict=True)
    }
    return {
        "Hypergraph": path.stem,
        "K": k,
        "Swap": run_swap_baseline(objective, leaf),
        "At equal evaluations": cells[2 * k * node_count],
        f"At {options.evaluations:,}": cells[options.evaluations],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 20, 30])
    parser.add_argument("--evaluations", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=11)
    options = parser.parse_args()
    print(f"{describe_machine()}. Median spreads, with the lowest in parentheses.")
    print_table(compare_on_hypergraph(x, k, options) for x in options.files for k in options.counts)


if __name__ == "__main__":
    main()
