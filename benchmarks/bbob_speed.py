"""Wall time of the whole BBOB suite, with compiling: `bench` against evosax's CMA-ES under `vmap`.

The suite is 24 functions × 15 instances at D = 10, with 20,000 evaluations for each run, in
float32. Both sides have 20 members, the same objective, and one program for all functions. Each row
runs in a fresh process, without a compilation cache. Imports and starting the device are not timed.
"""

import argparse
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import describe_machine, print_table
from jaxevo import adaptive, bench
from jaxevo.benchmarking import TARGETS
from jaxevo.problems import bbob, bbob_gap, bbob_suite

DIMENSION, INSTANCES, BUDGET, POPULATION_SIZE = 10, range(1, 16), 20_000, 20


def import_cma_es():
    """Importing evosax starts the device, so only the processes of the rows do it."""
    from evosax.algorithms import CMA_ES

    return CMA_ES


def run_with_bench(optimizer, targets=TARGETS):
    """The final gap of each run. A function stops once all its runs have the last target."""
    report = bench({"": optimizer}, bbob_suite(DIMENSION, INSTANCES), seeds=1, targets=targets)
    return [runs.gaps[:, 0, -1] for runs in report.runs]


def run_with_evosax():
    """The final gap of each run, from a `scan` that records the best after each generation."""
    algorithm = import_cma_es()(POPULATION_SIZE, jnp.zeros(DIMENSION))
    params = algorithm.default_params

    def run(function, instance, key):
        def run_generation(state, key):
            key_ask, key_tell = jax.random.split(key)
            points, state = algorithm.ask(key_ask, state, params)
            gaps = jax.vmap(bbob_gap, (0, None, None))(points, function, instance)
            state, _ = algorithm.tell(key_tell, points, gaps, state, params)
            return state, state.best_fitness

        key_start, key_init, key = jax.random.split(key, 3)
        mean = jax.random.uniform(key_start, (DIMENSION,), minval=-4, maxval=4)
        keys = jax.random.split(key, BUDGET // POPULATION_SIZE)
        return jax.lax.scan(run_generation, algorithm.init(key_init, mean, params), keys)[1]

    run_instances, histories = jax.jit(jax.vmap(run, (None, 0, 0))), []
    keys = jax.random.split(jax.random.key(0), len(INSTANCES))
    for function in range(1, 25):
        instances = [bbob(function, DIMENSION, instance).arrays for instance in INSTANCES]
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *instances)
        histories.append(run_instances(np.int32(function), stacked, keys))
    return [np.asarray(history)[:, -1] for history in histories]


ROWS = {
    "evosax": ("evosax `CMA_ES`, `scan` under `vmap`", run_with_evosax),
    "adaptive": ("`bench`, `adaptive`", lambda: run_with_bench(adaptive(POPULATION_SIZE))),
    "no-early-stop": (
        "`bench`, `adaptive`, with a last target of 1e-300",
        lambda: run_with_bench(adaptive(POPULATION_SIZE), [1e-300]),
    ),
    "bench-evosax": (
        "`bench`, evosax `CMA_ES`",
        lambda: run_with_bench(partial(import_cma_es(), population_size=POPULATION_SIZE)),
    ),
}


def measure_row(name):
    jax.config.update("jax_enable_compilation_cache", False)
    import_cma_es()
    jax.block_until_ready(jax.device_put(0))
    durations = Counter()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: durations.update({event: seconds})
    )
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    gaps = np.array(ROWS[name][1]())
    return {
        "Suite run by": ROWS[name][0],
        "Seconds": time.perf_counter() - start_time,
        "CPU seconds": time.process_time() - start_cpu_time,
        "Seconds in XLA's compiler": durations["/jax/core/compile/backend_compile_duration"],
        "Share of targets": float(np.mean(gaps[..., None] <= TARGETS)),
    }


def run_in_new_process(function, *args):
    """This process leaves the device alone, since JAX would reserve most of a GPU's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=list(ROWS))
    names = parser.parse_args().rows or list(ROWS)
    print(run_in_new_process(describe_machine), end="\n\n")
    rows = print_table(run_in_new_process(measure_row, name) for name in names)
    seconds = {name: row["Seconds"] for name, row in zip(names, rows, strict=True)}
    if {"evosax", "adaptive"} <= seconds.keys():
        print(f"`bench` is {seconds['evosax'] / seconds['adaptive']:.2f} times as fast.")


if __name__ == "__main__":
    main()
