"""The peers of benchmarks.bbob, each with the best settings of a small grid."""

import functools
import time

import numpy as np

from benchmarks.bbob_evosax import GRIDS, grid, run_evosax
from benchmarks.bbob_ipop import run_ipop
from jaxevo.benchmarking import TARGETS, Runs, checkpoints
from jaxevo.problems import bbob

FUNCTIONS = range(1, 25)
TUNING = {10: (1, 2), 40: (1,)}  # instances, by dimension
HELD_OUT = {10: (3, 4, 5), 40: (3,)}
SEEDS = 5
IPOP = "IPOP-CMA-ES"
PEERS = {IPOP: grid(step=[2.0], size_factor=[1, 2, 4]) + grid(step=[1.0], size_factor=[2])} | GRIDS

cached_bbob = functools.cache(bbob)


def get_budget(dimension):
    return 2000 * dimension


def _gaps(name, settings, function, dimension, instances, seeds):
    budget = get_budget(dimension)
    marks = checkpoints(budget)
    if name != IPOP:
        problems = [cached_bbob(function, dimension, instance) for instance in instances]
        return run_evosax(name, function, problems, seeds, budget, marks, **settings)
    run = functools.partial(run_ipop, function, dimension, budget=budget, **settings)
    return [[run(instance, seed)[marks - 1] for seed in range(seeds)] for instance in instances]


def _compute_suite_gaps(cache, name, settings, dimension, instances, seeds):
    """(functions, instances, seeds, checkpoints), from the cache directory if it is there."""
    words = (name, *(f"{k}={v}" for k, v in settings.items()), dimension, *instances, seeds)
    path = cache / f"{'_'.join(map(str, words))}.npy"
    if not path.exists():
        began = time.process_time()
        np.save(path, [_gaps(name, settings, f, dimension, instances, seeds) for f in FUNCTIONS])
        print(f"{path.stem}: {time.process_time() - began:.0f} s", flush=True)
    return np.load(path)


def _sort_best_first(cache, name, dimension):
    """The grid, by its shares of targets. At D = 40 only the best three from D = 10 are tried."""

    def share(settings):
        gaps = _compute_suite_gaps(cache, name, settings, dimension, TUNING[dimension], 1)
        return np.mean(gaps[..., -1, None] <= TARGETS)

    choices = PEERS[name] if dimension == 10 else _sort_best_first(cache, name, 10)[:3]
    return sorted(choices, key=share, reverse=True)


def run_tuned_peer(cache, name, dimension):
    """The best settings on the tuning instances, and the runs with them on the held-out ones."""
    best, instances, seeds = _sort_best_first(cache, name, dimension)[0], HELD_OUT[dimension], SEEDS
    gaps = _compute_suite_gaps(cache, name, best, dimension, instances, seeds)
    marks, optimum = checkpoints(get_budget(dimension)), np.zeros(len(instances))
    return best, [
        Runs(name, f"f{function}", tuple(range(seeds)), marks, each, optimum, False, np.nan)
        for function, each in zip(FUNCTIONS, gaps, strict=True)
    ]
