"""Brax's Ant at full size on a GPU: the return for the wall time, beside evosax's OpenES.

    python -m benchmarks.locomotion_speed [--seconds 100] [--size 256] [--seeds 1]
    python -m benchmarks.locomotion_speed --generations 56

OpenES has its published settings and all of the time. The default search has as many members and
half of the time. Each schedule follows the fraction of the method's time that is spent. The first
generation, which compiles, is not timed. With `--generations`, the budget is in generations, so the
result does not depend on the device's speed.
"""

import argparse
import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import locomotion
from benchmarks.networks_peers import summary
from benchmarks.timing import describe_machine, print_table

TASK = locomotion.Task("ant", "spring", episode_length=1000, step_budget=0)
SEARCHES = {
    "OpenES": functools.partial(locomotion.search_with_peer, peer="OpenES", sigma=0.04, rate=0.01),
    "adaptive": locomotion.search_with_default,
}
BUDGET_FRACTIONS = {"OpenES": 1, "adaptive": 0.5}
CHECKPOINTS = (0.25, 0.5, 0.75, 1)


def compile_search(method, size):
    """Two generations, since the second may get other types than the initial state has."""
    list(itertools.islice(SEARCHES[method](TASK, 0, lambda _: 0, size=size), 2))


def measure_return(model):
    return float(locomotion.create_control(TASK).test(model, locomotion.TEST_EPISODES))


def measure_run(method, seed, size, budget, unit):
    """The generations, the environment steps, and the test return at each of `CHECKPOINTS`."""
    progress, models, generation_count, start = 0.0, [], 0, None
    search = SEARCHES[method](TASK, seed, lambda _: progress, size=size)
    for limit in CHECKPOINTS:
        while progress < limit:
            step_count, get_model = next(search)
            generation_count, start = generation_count + 1, start or time.perf_counter()
            spent = generation_count if unit == "generations" else time.perf_counter() - start
            progress = spent / budget
        models.append(get_model)
    return generation_count, step_count, *(measure_return(get_model()) for get_model in models)


def measure_method(method, options):
    unit = "generations" if options.generations else "seconds"
    budget = BUDGET_FRACTIONS[method] * getattr(options, unit)
    runs = [measure_run(method, seed, options.size, budget, unit) for seed in range(options.seeds)]
    names = "Generations", "Steps", *(f"Return at {x:.0%}" for x in CHECKPOINTS)
    columns = zip(names, zip(*runs, strict=True), strict=True)
    labels = {"Method": method, "Budget": f"{budget:g} {unit}"}
    return labels | {name: summary(values, ",.0f") for name, values in columns}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100, help="for OpenES")
    parser.add_argument("--generations", type=int, help="for OpenES, in place of --seconds")
    parser.add_argument("--size", type=int, default=256, help="the population size")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    start = locomotion.create_control(TASK).params
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(compile_search, method, options.size) for method in SEARCHES]
        measure_return(start)
        for future in futures:
            future.result()
    print_table(measure_method(method, options) for method in SEARCHES)


if __name__ == "__main__":
    main()
