"""Scoring one generation of influence networks: beside a plain loop, and as hypergraphs grow.

    python -m benchmarks.influence_speed HYPERGRAPH.json...

Each file is a JSON list of hyperedges. The loop is the NumPy and SciPy reference of the tests.
"""

import argparse
import json
import statistics
import timeit
from pathlib import Path

import jax
import numpy as np

from benchmarks.timing import describe_machine, print_table
from jaxevo.problems.hypergraph import from_hyperedges
from jaxevo.problems.influence import init_network, objective, seeding_problem
from jaxevo.problems.spread import threshold_model
from tests.problems.influence_reference import Reference, generate_hyperedges, sample_networks


def measure_milliseconds(function, repeats):
    return 1e3 * statistics.median(timeit.repeat(function, number=1, repeat=repeats))


def measure(name, hyperedges, k, size):
    hypergraph, reference = from_hyperedges(hyperedges), Reference(hyperedges)
    population = sample_networks(init_network(jax.random.key(0)), size)
    arguments = (population, seeding_problem(threshold_model(hypergraph), k))
    compiled = jax.jit(jax.vmap(objective, (0, None))).lower(*arguments).compile()
    same = np.sum(np.asarray(compiled(*arguments)) == reference.score_population(population, k))
    ours = measure_milliseconds(lambda: compiled(*arguments).block_until_ready(), 21)
    loop = measure_milliseconds(lambda: reference.score_population(population, k), 3)
    memory = compiled.memory_analysis()
    megabytes = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6
    return {
        "Hypergraph": name,
        "Memberships": f"{hypergraph.membership_count:,}",
        "Members": size,
        "ms": ours,
        "Loop, ms": round(loop),
        "Faster": f"{loop / ours:.1f}×",
        "MB": megabytes,
        "Same spread": same,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("-k", type=int, default=20)
    parser.add_argument("--members", type=int, nargs="+", default=[64])
    parser.add_argument("--scales", type=int, nargs="*", default=[1, 10])
    options = parser.parse_args()
    cases = {path.stem: json.loads(path.read_bytes()) for path in options.files}
    cases |= {f"generated {scale}×": generate_hyperedges(1000 * scale) for scale in options.scales}

    print(f"{describe_machine()}, K = {options.k}\n")
    print_table(
        measure(*case, options.k, size) for size in options.members for case in cases.items()
    )


if __name__ == "__main__":
    main()
