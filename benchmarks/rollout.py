"""The time to score a population with the rollout that stops early, and with a scan of all steps.

python -m benchmarks.rollout [--tasks swing-up Catch-bsuite ...]
"""

import argparse
import time
from statistics import median

import jax

from benchmarks.timing import describe_machine, print_table
from jaxevo import problems

POPULATION_SIZE, REPEAT_COUNT = 128, 20


def measure_task(name):
    """One row of the table."""
    task = problems.swing_up() if name == "swing-up" else problems.gymnax_control(name)
    keys = jax.random.split(jax.random.key(0), POPULATION_SIZE)
    # Small weights keep swing-up's cart on the track, so that no step can be saved there.
    members = jax.tree.map(
        lambda leaf: 0.01 * jax.random.normal(keys[0], (POPULATION_SIZE, *leaf.shape)), task.params
    )

    def compile_rollout(record):
        run = jax.jit(jax.vmap(lambda params, key: task.play(params, key, task.episodes, record)))
        return run.lower(members, keys).compile()

    # Recording nothing still selects the scan of all steps.
    programs = [compile_rollout(None), compile_rollout(lambda observation, state: None)]
    timings = [[], []]
    for _ in range(REPEAT_COUNT):
        for program, seconds in zip(programs, timings, strict=True):
            start = time.perf_counter()
            lengths = jax.block_until_ready(program(members, keys)).length
            seconds.append(time.perf_counter() - start)
    return {
        "Task": name,
        "Mean steps": float(lengths.mean()),
        "Early stop, ms": 1e3 * median(timings[0]),
        "All steps, ms": 1e3 * median(timings[1]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["swing-up", "Pendulum-v1", "Catch-bsuite"])
    tasks = parser.parse_args().tasks
    print(describe_machine())
    print_table(map(measure_task, tasks))


if __name__ == "__main__":
    main()
