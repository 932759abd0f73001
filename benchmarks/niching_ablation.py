"""Whether Algorithm 6 helps to find many optima, and what each source of starts adds to `niching`.

`selection` runs `published`'s crossover and mutation, with 64 members, under each selection:

- As a peak finder, for 50,000 evaluations. The peak ratio is that of the final population.
- As the rule that selects starts, for 10 generations. A short CMA-ES run then starts from each
  member, and the peak ratio is that of their results. "None" is the initial, uniform population.

Both count at the coarsest level, 0.1. `sources` runs `niching` without each source in turn.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks import niching as suite
from benchmarks.timing import describe_machine, print_table
from jaxevo.distributions import cma
from jaxevo.operators import tri_criterion_selection, truncation
from jaxevo.problems import cec2013_niching, compute_peak_ratio
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.lane import Source

SELECTION_FUNCTIONS = (4, 6, 7, 10, 11, 12, 13)  # those with two genes and over two optima
SOURCE_FUNCTIONS = (8, 9, 14, 15)  # those with three genes
POPULATION_SIZE, EVALUATIONS, START_GENERATIONS = 64, 50_000, 10
LOCAL_SIZE, LOCAL_GENERATIONS, LOCAL_SIGMA = 8, 60, 0.01  # sigma is a fraction of the range
SELECTIONS = {
    "Truncation": truncation(),
    "Algorithm 6": tri_criterion_selection(),
    'Algorithm 6, "nearest"': tri_criterion_selection("nearest"),
}


def run_local_search(objective, lower, upper, key, start):
    def run_generation(distribution, key):
        normals = cma.sample_normals(key, LOCAL_SIZE // 2, start, False)
        rows = jnp.clip(cma.transform_normals(distribution, normals, LOCAL_SIZE), lower, upper)
        scores = jax.vmap(objective)(rows)
        ranks = jnp.argsort(jnp.argsort(-scores))
        distribution = cma.update_distribution(distribution, normals, ranks, jnp.array(False))
        return distribution, (rows[scores.argmax()], scores.max())

    initial = cma.init_distribution(start, LOCAL_SIGMA * (upper - lower), jnp.array(1.0))
    rows, scores = jax.lax.scan(run_generation, initial, jax.random.split(key, LOCAL_GENERATIONS))[
        1
    ]
    return rows[scores.argmax()], scores.max()


def compare_selections(seed_count):
    problems = [cec2013_niching(function) for function in SELECTION_FUNCTIONS]

    @functools.partial(jax.jit, static_argnums=0)
    def evolve_population(name, index, lower, upper, seed, generations):
        optimizer = jaxevo.genetic(
            POPULATION_SIZE,
            selection=SELECTIONS[name],
            lower=lower,
            upper=upper,
            maximize=True,
            rescore=False,
        )
        objective = functools.partial(jax.lax.switch, index, problems)
        state = optimizer.init(seed, (lower + upper) / 2)
        state = jax.lax.fori_loop(
            0, generations, lambda _, x: optimizer.step(x, objective)[0], state
        )
        return optimizer.population(state)

    @jax.jit
    def refine_starts(index, lower, upper, seed, starts):
        objective = functools.partial(jax.lax.switch, index, problems)
        keys = jax.random.split(jax.random.key(seed), len(starts))
        return jax.vmap(functools.partial(run_local_search, objective, lower, upper))(keys, starts)

    def measure_ratio(name, generations, refines):
        ratios = []
        for index, problem in enumerate(problems):
            for seed in range(seed_count):
                inputs = index, problem.lower, problem.upper, seed
                rows, scores = evolve_population(name, *inputs, generations)
                rows, scores = refine_starts(*inputs, rows) if refines else (rows, scores)
                ratios.append(compute_peak_ratio(problem, rows, scores, [0.1]))
        return float(np.mean(ratios))

    yield {"Selection": "None", "Peak finder": "", "Starts": measure_ratio("Truncation", 1, True)}
    for name in SELECTIONS:
        yield {
            "Selection": name,
            "Peak finder": measure_ratio(name, EVALUATIONS // POPULATION_SIZE, False),
            "Starts": measure_ratio(name, 1 + START_GENERATIONS, True),
        }


def compare_sources(functions, seed_count):
    defaults = NICHING.source_shares
    for source in Source:
        # A source with a negligible share runs only in its first episodes.
        shares = tuple(1e-9 if x == source else defaults[x] for x in Source)
        object.__setattr__(NICHING, "source_shares", shares)
        suite.create_search.cache_clear()
        jax.clear_caches()
        results = (suite.measure_function(x, functions, 0, seed_count)[1] for x in functions)
        ratios = {f"f{x}": float(y[:, 0].mean()) for x, y in zip(functions, results, strict=True)}
        yield {"Without": source.name.lower()} | ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("selection", "sources"))
    parser.add_argument("--functions", type=int, nargs="+", default=SOURCE_FUNCTIONS)
    parser.add_argument("--seeds", type=int, default=11)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    if options.study == "selection":
        print_table(compare_selections(options.seeds))
    else:
        print_table(compare_sources(options.functions, options.seeds))


if __name__ == "__main__":
    main()
