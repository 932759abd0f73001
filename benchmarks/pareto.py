"""The hypervolume of `pareto` on ZDT, DTLZ and bbob-biobj, beside pymoo's NSGA-II and NSGA-III.

    python -m benchmarks.pareto

It needs `pip install pymoo coco-experiment`. pymoo runs for 20,000 evaluations, and `pareto` is
read at 10,000 and at 20,000. The sets are of equal size: `archive_size` is pymoo's population size,
which is 100, 105 and 126 for 2, 3 and 5 objectives, and all of pymoo's last population counts.
Objectives are scaled from the ideal point at 0 to the nadir at 1, and the reference point is 1.1.
Each run starts at a uniformly random point. Figures are medians over the seeds.
"""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import numpy as np

import jaxevo
from benchmarks.pareto_peers import BBOB_DIMENSION, EVALUATIONS, get_directions, run_peer
from benchmarks.timing import print_table
from jaxevo import problems
from jaxevo.benchmarking.indicators import compute_hypervolume

# A case is (family, function, objective count), or for bbob-biobj (family, function, instance).
# In each list, every one of the ten base functions of bbob-biobj is in two pairs.
REPORTED_CASES = [
    *(("zdt", function, 2) for function in (1, 2, 3, 4, 6)),
    *(("dtlz", function, count) for count in (3, 5) for function in range(1, 8)),
    *(("biobj", function, 1) for function in (4, 8, 14, 18, 23, 27, 31, 38, 44, 49)),
]
TUNING_CASES = [
    *(("biobj", function, 2) for function in (2, 10, 12, 21, 29, 36, 42, 47, 51, 54)),
    *(("dtlz", function, 4) for function in (1, 2, 3, 4, 7)),
]
PEERS = ("NSGA-II", "NSGA-III")


@functools.cache
def create_problem(case):
    family, function, variant = case
    if family == "biobj":
        return problems.bbob_biobj(function, BBOB_DIMENSION, variant)
    return problems.zdt(function) if family == "zdt" else problems.dtlz(function, variant)


def measure_volume(problem, scores):
    points = (np.asarray(scores, float) - problem.ideal) / (problem.nadir - problem.ideal)
    return compute_hypervolume(points, np.full(points.shape[1], 1.1))


def measure_peer(name, case, seed, cache_directory):
    problem, scores = create_problem(case), run_peer(name, case, seed, cache_directory)
    if case[0] == "biobj":  # COCO's values include the optima.
        scores = scores - [each.optimum for each in problem.objective.args]
    return measure_volume(problem, scores)


def run_cases(cases, seeds, budgets, change_strategy=lambda strategy: strategy):
    """For each case, the volumes as (seeds, budgets). Problems of one shape share a program."""

    def get_shape(case):
        return create_problem(case).dimension, create_problem(case).directions

    volumes = {}
    for (_, directions), group in itertools.groupby(sorted(cases, key=get_shape), get_shape):
        group = list(group)
        optimizer = jaxevo.pareto(directions, archive_size=len(get_directions(len(directions))))
        optimizer = optimizer.replace(strategy=change_strategy(optimizer.strategy))
        objectives = [create_problem(case).objective for case in group]
        advance_state = jax.jit(functools.partial(run_generations, optimizer, objectives))
        for index, case in enumerate(group):
            problem, volumes[case] = create_problem(case), np.zeros((len(seeds), len(budgets)))
            bounded = optimizer.replace(lower=problem.lower, upper=problem.upper)
            for row, seed in enumerate(seeds):
                start = np.random.default_rng(seed).uniform(problem.lower, problem.upper)
                state = bounded.init(seed, start.astype(np.float32))
                for column, budget in enumerate(budgets):
                    state = advance_state(state, index, budget // optimizer.population_size)
                    scores = optimizer.get_solutions(state)[1]
                    volumes[case][row, column] = measure_volume(problem, scores)
    return volumes


def run_generations(optimizer, objectives, state, index, last_generation):
    def run_generation(_, state):
        return optimizer.step(state, lambda x: jax.lax.switch(index, objectives, x))[0]

    return jax.lax.fori_loop(state.generation, last_generation, run_generation, state)


def format_case(case):
    name = create_problem(case).name
    return f"{name}, {case[2]} objectives" if case[0] == "dtlz" else name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/jaxevo/pareto")
    options = parser.parse_args()
    seeds = range(options.seeds)
    volumes = run_cases(REPORTED_CASES, seeds, (EVALUATIONS // 2, EVALUATIONS))
    rows, win_count, ratios = [], 0, []
    for case in REPORTED_CASES:
        half, full = np.median(volumes[case], 0)
        peers = {
            name: np.median([measure_peer(name, case, seed, options.cache) for seed in seeds])
            for name in PEERS
        }
        best = max(peers.values())
        win_count += half >= best and half > 0
        ratios += [full / best] if best else []
        figures = peers | {"`pareto`, half": half, "`pareto`": full}
        row = {"Problem": format_case(case)} | {name: f"{x:.4f}" for name, x in figures.items()}
        rows.append(row | {"Ratio": f"{full / best:.1%}" if best else "–"})
    print_table(rows)
    print(f"Reached in half the evaluations: {win_count} of {len(rows)}")
    print(f"Lowest ratio at equal evaluations: {min(ratios):.1%}")


if __name__ == "__main__":
    main()
