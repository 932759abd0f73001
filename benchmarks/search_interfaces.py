"""Each kind of search through each interface, on a small and a large input of awkward sizes.

    python -m benchmarks.search_interfaces [small large]

The objectives are nearly free, so a figure is jaxevo's own microseconds for an evaluation. Through
`minimize` it is the time between two callbacks, after compiling.
"""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxevo
from benchmarks.interfaces import repeat_step
from benchmarks.timing import Scanned, measure_median_seconds, print_chosen_tables

BOUNDS = {"lower": -3, "upper": 5}


class Search(NamedTuple):
    optimizer: Any
    params: Any
    objective: Any  # of JAX or NumPy arrays
    constraints: Any = None


def compute_ripples(x):
    return (abs(x - 1) + abs(x % 1 - 0.5)).sum()


def compute_two_distances(x):
    return (x**2).sum(), ((x - 1) ** 2).sum()


def create_searches(gene_count, surrogate_gene_count, niching_gene_count):
    start, weights = np.full(gene_count, 2, np.float32), np.linspace(1, 2, gene_count, dtype="f")
    mixed = jaxevo.integer(0, 9, gene_count // 2), jaxevo.real(-3, 5, gene_count // 2)
    genetic = jaxevo.adaptive(surrogate=False, rescore=False)
    return {
        "Reals": Search(genetic, start, compute_ripples),
        "With 3 constraints": Search(genetic, start, compute_ripples, lambda x: 1.5 - x[:3]),
        "Bits": Search(genetic, jaxevo.binary(gene_count), lambda x: (x * weights).sum()),
        "A permutation": Search(
            genetic, jaxevo.permutation(gene_count), lambda x: abs(x[1:] - x[:-1]).sum()
        ),
        "Integers and reals": Search(genetic, mixed, lambda x: x[0].sum() + compute_ripples(x[1])),
        "`pareto`": Search(jaxevo.pareto(("min", "min"), **BOUNDS), start, compute_two_distances),
        "`niching`": Search(jaxevo.niching(**BOUNDS), start[:niching_gene_count], compute_ripples),
        "Surrogate": Search(
            jaxevo.adaptive(surrogate=True), start[:surrogate_gene_count], compute_ripples
        ),
    }


def measure_minimize(search, generation_count, **options):
    """The seconds of an evaluation, and those until the first callback."""
    marks, start = [], time.perf_counter()
    jaxevo.minimize(
        search.objective,
        search.params,
        search.optimizer,
        key=0,
        constraints=search.constraints,
        generations=2 * generation_count,
        every=generation_count,
        callback=lambda result: marks.append((time.perf_counter(), result.evaluations)),
        **options,
    )
    (first_time, first_count), (last_time, last_count) = marks
    seconds = last_time - first_time
    return seconds / (last_count - first_count), first_time - start - seconds


def measure_search(search, generation_count):
    optimizer, params, objective, constraints = search
    state = optimizer.init(0, params, constraints=constraints)
    compute_scores = jax.jit(jax.vmap(lambda x: jax.numpy.array(objective(x), float)))
    compute_values = constraints and jax.jit(jax.vmap(constraints))

    def step(state):
        return optimizer.step(state, objective, constraints=constraints)[0]

    def ask_and_tell(state):
        rows, state = optimizer.ask(state)
        values = compute_values and compute_values(rows)
        return optimizer.tell(state, rows, compute_scores(rows), constraints=values)[0]

    runs = {
        "`scan`": Scanned(step, state, generation_count // 2),
        "`ask` and `tell`": repeat_step(ask_and_tell, state, generation_count // 2),
    }
    seconds = {k: x / state.candidate_count for k, x in measure_median_seconds(runs, 3).items()}
    seconds["`minimize`"], start_seconds = measure_minimize(search, generation_count)
    seconds["`map`"], host_start_seconds = measure_minimize(search, generation_count // 2, map=map)
    row = {"N × D": f"{len(state.fitness)} × {state.spec.gene_count:,}"}
    row |= {name: 1e6 * value for name, value in seconds.items()}
    return row | {"Start, s": start_seconds, "With `map`, s": host_start_seconds}


def compare_searches(searches, generation_count):
    return ({"Search": k} | measure_search(x, generation_count) for k, x in searches.items())


def small():
    return compare_searches(create_searches(14, 7, 3), 400)


def large():
    return compare_searches(create_searches(2_002, 37, 53), 100)


if __name__ == "__main__":
    print_chosen_tables(__doc__, small, large)
