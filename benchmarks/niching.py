"""`niching` on the 20 functions of the CEC 2013 niching suite, at the competition's budgets.

Every run is in float64, starts at a uniform point, and has the default settings. The scores of the
returned solutions are computed again. Precision is the share of them that are distinct global
optima at the finest level, 1e-5. Functions 11 to 20 need the package `ioh`, for its data.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks.timing import describe_machine, print_table
from jaxevo.problems import cec2013_niching, count_peaks


@functools.cache
def create_search(functions, instance):
    """`search(index, seed)`, one program for several functions of one dimension."""
    problems = [cec2013_niching(x, instance if x > 10 else 0) for x in functions]

    @jax.jit
    def run_generations(index, seed, lower, upper, evaluations):
        def objective(x):
            return jax.lax.switch(index, problems, x)

        key_start, key = jax.random.split(jax.random.key(seed))
        optimizer = jaxevo.niching(lower=lower, upper=upper, maximize=True)
        state = optimizer.init(key, jax.random.uniform(key_start, lower.shape, float, lower, upper))
        count = evaluations // state.candidate_count
        return jax.lax.fori_loop(0, count, lambda _, x: optimizer.step(x, objective)[0], state)

    def search(index, seed):
        problem = problems[index]
        state = run_generations(index, seed, problem.lower, problem.upper, problem.evaluations)
        assert state.read_evaluation_count() <= problem.evaluations
        return np.asarray(jaxevo.niching().get_solutions(state)[0])

    return problems, search


def measure_function(function, functions, instance, seed_count):
    """For each seed, the peak ratio and the precision."""
    dimensions = {x: cec2013_niching(x, int(x > 10)).dimension for x in functions}
    group = tuple(x for x in functions if dimensions[x] == dimensions[function])
    (problems, search), index = create_search(group, instance), group.index(function)
    problem, rows = problems[index], []
    evaluate = jax.jit(lambda x: problem(x))
    for seed in range(seed_count):
        solutions = search(index, seed)
        counts = count_peaks(problem, solutions, [evaluate(x) for x in solutions])
        rows.append((counts.mean() / problem.optimum_count, counts[-1] / len(solutions)))
    return problem, np.array(rows)


def compare_functions(functions, instance, seed_count):
    def create_row(name, dimension, count, results):
        ratio, precision = results.mean(0)
        error = results[:, 0].std(ddof=1) / len(results) ** 0.5 if len(results) > 1 else np.nan
        return {
            "Function": name,
            "Genes": dimension,
            "Optima": count,
            "Peak ratio": f"{ratio:.3f} ± {error:.3f}",
            "Precision": f"{precision:.3f}",
        }

    all_results = []
    for function in functions:
        problem, results = measure_function(function, functions, instance, seed_count)
        all_results.append(results)
        yield create_row(function, problem.dimension, problem.optimum_count, results)
    yield create_row("Mean", "", "", np.mean(all_results, 0))


def measure_overhead(dimension, evaluations=100_000):
    """CPU microseconds for each evaluation of a cheap objective, without compiling."""
    import cma

    def objective(x):
        return jnp.sum(x**2 - 10 * jnp.cos(2 * jnp.pi * x))

    optimizer = jaxevo.niching(lower=-5, upper=5)
    state = optimizer.init(0, jnp.full(dimension, 3.0))
    count = evaluations // state.candidate_count
    run = jax.jit(
        lambda state: jax.lax.fori_loop(
            0, count, lambda _, x: optimizer.step(x, objective)[0], state
        )
    )
    jax.block_until_ready(run(state))
    start = time.process_time()
    jax.block_until_ready(run(state))
    own = (time.process_time() - start) / (count * state.candidate_count)

    # pycma's ask and tell alone, for one search: no objective, archive or tests.
    peer = cma.CMAEvolutionStrategy([3.0] * dimension, 2, {"bounds": [-5, 5], "verbose": -9})
    scores = np.random.default_rng(0).random((100, peer.popsize))
    start = time.process_time()
    for row in scores:
        peer.tell(peer.ask(), row.tolist())
    other = (time.process_time() - start) / scores.size
    return {"Genes": dimension, "niching, µs": 1e6 * own, "pycma, µs": 1e6 * other}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, nargs="+", default=range(1, 21))
    parser.add_argument("--instance", type=int, default=0, help="0 is the competition's")
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--overhead", action="store_true", help="time the search instead")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    if options.overhead:
        print_table(map(measure_overhead, (2, 5, 20)))
    else:
        print_table(compare_functions(options.functions, options.instance, options.seeds))


if __name__ == "__main__":
    main()
