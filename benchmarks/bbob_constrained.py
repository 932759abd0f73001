"""The fraction of targets reached on COCO's bbob-constrained, beside pycma's augmented Lagrangian.

    python -m benchmarks.bbob_constrained

It needs `pip install coco-experiment cma`. The 41 targets run from 100 to 1e-6 above the optimum.
COCO's measure adds a point's violation to its gap. The stricter one counts only feasible points.
One evaluation is the objective and all constraints at one point. Both optimizers start at COCO's
feasible initial solution without bounds, and a run's seed is its instance. `fmin_con2` has a first
step of 1, and restarts with twice the population when it stops.
"""

import argparse
import contextlib
import json
import warnings
from pathlib import Path

import cocoex
import jax
import numpy as np

import jaxevo
from benchmarks.bbob_mixint import RunEnded, compute_optimum
from benchmarks.timing import print_table

TARGETS = 10 ** np.linspace(2, -6, 41)
FUNCTION_GROUPS = {"Separable": (1, 18), "Ill-conditioned": (19, 42), "Rastrigin": (43, 54)}


class CountedProblem:
    """Records the lowest gaps, and raises `RunEnded` at the budget or at the last target."""

    def __init__(self, problem, budget):
        self._problem, self._optimum, self._remaining = problem, compute_optimum(problem), budget
        self.start, self.constraint_count = problem.initial_solution, problem.number_of_constraints
        self.compute_constraints = problem.constraint
        self.gap = self.feasible_gap = np.inf

    def evaluate_point(self, point):
        fitness, values = self._problem(point), self._problem.constraint(point)
        violation = np.maximum(values, 0).sum()
        gap, self._remaining = max(fitness - self._optimum, 0) + violation, self._remaining - 1
        self.gap = min(self.gap, gap)
        self.feasible_gap = min(self.feasible_gap, np.inf if violation else gap)
        if not self._remaining or self.feasible_gap <= TARGETS[-1]:
            raise RunEnded
        return fitness, values


OPTIMIZER = jaxevo.adaptive(rescore=False)


@jax.jit
def tell_and_ask(state, candidates, fitness, values):
    return OPTIMIZER.ask(OPTIMIZER.tell(state, candidates, fitness, constraints=values)[0])


def run_jaxevo(problem, seed):
    with jax.enable_x64(True):
        state = OPTIMIZER.init(seed, problem.start, constraints=problem.constraint_count)
        candidates, state = OPTIMIZER.ask(state)
        while True:
            fitness, values = zip(*map(problem.evaluate_point, np.asarray(candidates)), strict=True)
            candidates, state = tell_and_ask(state, candidates, np.array(fitness), np.array(values))


def run_pycma(problem, seed):
    import cma

    options = {"seed": seed, "verbose": -9}
    while True:
        strategy = cma.fmin_con2(
            lambda point: problem.evaluate_point(point)[0],
            problem.start,
            1.0,
            problem.compute_constraints,
            kwargs_confit={"logging": 0},
            options=options,
        )[1]
        options |= {"seed": options["seed"] + 1000, "popsize": 2 * strategy.popsize}


RUNNERS = {"jaxevo": run_jaxevo, "pycma": run_pycma}


def compute_gaps(name, instance, options):
    """Both gaps for each of the 54 functions."""
    gaps, dimension = [], options.dimension
    for each in cocoex.Suite(
        "bbob-constrained", f"instances:{instance}", f"dimensions:{dimension}"
    ):
        problem = CountedProblem(each, options.budget * dimension)
        with contextlib.suppress(RunEnded), warnings.catch_warnings(action="ignore"):
            RUNNERS[name](problem, instance)
        gaps.append([problem.gap, problem.feasible_gap])
    return gaps


def load_gaps(name, instance, options):
    if options.cache is None or name == "jaxevo":
        return compute_gaps(name, instance, options)
    path = options.cache / f"{name}-{options.dimension}-{instance}-{options.budget}.json"
    if not path.exists():
        path.write_text(json.dumps(compute_gaps(name, instance, options)))
    return json.loads(path.read_text())


def measure_optimizer(name, options):
    gaps = np.array([load_gaps(name, instance, options) for instance in options.instances])
    fractions = np.mean(gaps[..., None] <= TARGETS, (0, 3))
    groups = {x: fractions[first - 1 : last, 0] for x, (first, last) in FUNCTION_GROUPS.items()}
    columns = {"All": fractions[:, 0], "Feasible only": fractions[:, 1], **groups}
    return {"Optimizer": name, **{x: f"{values.mean():.3f}" for x, values in columns.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--dimension", type=int, default=10)
    parser.add_argument("--instances", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--budget", type=int, default=1000, help="evaluations per variable")
    parser.add_argument("--cache", type=Path, help="a directory for pycma's results")
    options = parser.parse_args()
    print_table(measure_optimizer(name, options) for name in options.optimizers)


if __name__ == "__main__":
    main()
