"""Shares of BBOB's 51 targets within few evaluations, through `map`, on `ioh`'s functions.

Run `python -m benchmarks.bbob_surrogate SECTION...`, with the sections that `--help` lists. The
surrogate was tuned on the instances 1, 2, 101 and 102. "optuna" needs optuna, scipy and torch.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxevo
from benchmarks.bbob_surrogate_peers import (
    BOUND,
    DIMENSION,
    FINAL_TARGET,
    RecordedProblem,
    load_peer_run,
)
from benchmarks.timing import describe_machine
from jaxevo.benchmarking import TARGETS

FUNCTIONS = range(1, 25)
OPTUNA_FUNCTIONS = (1, 6, 10, 15, 20)  # the first of each group


def create_optimizer(population_size=None, **settings):
    return jaxevo.adaptive(population_size, lower=-BOUND, upper=BOUND, **settings)


def run_ahead(optimizer, function, instance, budget):
    """`ask` and `tell` with rows that were proposed early, as `Workers` has them proposed."""
    problem, start_time = RecordedProblem(function, instance), time.process_time()
    with jax.enable_x64(True):
        state = optimizer.init(100 * instance + function, problem.sample_start())
        while len(problem.gaps) < budget and min(problem.gaps[-4:], default=1) > FINAL_TARGET:
            rows, state = optimizer.ask(state)
            state, _ = optimizer.tell(state, rows, np.array([*map(problem, np.asarray(rows))]))
    return problem.get_lowest_gaps(budget), (time.process_time() - start_time) / len(problem.gaps)


def run_search(optimizer, function, instance, budget, dimension):
    """The lowest gap after each evaluation, and the CPU seconds for each evaluation."""
    problem, start_time = RecordedProblem(function, instance, dimension), time.process_time()
    limits = {"evaluations": budget, "target": problem.optimum + FINAL_TARGET}
    key = 100 * instance + function
    jaxevo.minimize(problem, problem.sample_start(), optimizer, key=key, map=map, **limits)
    return problem.get_lowest_gaps(budget), (time.process_time() - start_time) / len(problem.gaps)


def print_header(marks):
    columns = ["Search", *(f"{mark:,} evaluations" for mark in marks), "CPU ms per evaluation"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))


def print_row(name, runs, marks):
    """The time is a median, so it excludes the run that compiles."""
    gaps, seconds = zip(*runs, strict=True)
    shares = [
        f"{np.mean(np.array(gaps)[:, mark - 1, None] <= TARGETS):.3f}"
        if mark <= len(gaps[0])
        else ""
        for mark in marks
    ]
    print(f"| {name} |", " | ".join(shares), f"| {1000 * np.median(seconds):.2f} |", flush=True)


def compare_searches(optimizers, problems, marks, dimension=DIMENSION):
    """A smaller budget chooses the same search, whose run is then the start of this one."""
    print_header(marks)
    for name, optimizer in optimizers.items():
        runs = [run_search(optimizer, *problem, marks[-1], dimension) for problem in problems]
        print_row(name, runs, marks)


def show_default(problems, options):
    marks = [100 * DIMENSION, 200 * DIMENSION]
    optimizers = {
        "adaptive": create_optimizer(),
        "surrogate=False": create_optimizer(surrogate=False),
    }
    compare_searches(optimizers, problems, marks)
    runs = [load_peer_run(options.cache, "lq-CMA-ES", *x, marks[-1]) for x in problems]
    print_row("lq-CMA-ES", runs, marks)


def show_batches(problems, _):
    optimizers = {f"N = {size}": create_optimizer(size) for size in (8, 16)}
    marks, ahead = [100 * DIMENSION, 200 * DIMENSION], create_optimizer(surrogate=True)
    compare_searches(optimizers, problems, marks)
    ahead = ahead.replace(strategy=ahead.strategy.set_lookahead(16))
    print_row("N = 4, 16 rows ahead", [run_ahead(ahead, *x, marks[-1]) for x in problems], marks)


def show_large_budget(problems, _):
    optimizers = {"adaptive": create_optimizer()}
    compare_searches(optimizers, problems, [2000 * DIMENSION])


def show_forty_genes(problems, _):
    optimizers = {
        "adaptive": create_optimizer(),
        "surrogate=False": create_optimizer(surrogate=False),
    }
    compare_searches(optimizers, problems, [500, 1000], dimension=40)


def show_optuna(problems, options):
    problems, marks = [(x, problems[0][1]) for x in OPTUNA_FUNCTIONS], [100, 200]
    compare_searches({"adaptive": create_optimizer()}, problems, marks)
    for name, budget in (("lq-CMA-ES", 2000), ("Optuna TPE", 200), ("Optuna GP", 100)):
        print_row(name, [load_peer_run(options.cache, name, *x, budget) for x in problems], marks)


SECTIONS = {
    "default": show_default,
    "batches": show_batches,
    "large-budget": show_large_budget,
    "forty-genes": show_forty_genes,
    "optuna": show_optuna,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--instances", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' results")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        options.cache = options.cache or Path(scratch)
        options.cache.mkdir(parents=True, exist_ok=True)
        for section in options.sections:
            print(f"\n## {section}\n")
            SECTIONS[section](list(itertools.product(FUNCTIONS, options.instances)), options)


if __name__ == "__main__":
    main()
