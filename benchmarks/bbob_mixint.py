"""The fraction of targets reached on COCO's bbob-mixint, beside `cmaes` and nevergrad.

    python -m benchmarks.bbob_mixint

It needs `pip install coco-experiment cmaes nevergrad`, and nevergrad 1.0.12 needs `numpy<2.4`.
The targets are COCO's 51, from 100 to 1e-8 above the optimum. Every optimizer starts at the centre,
and a run's seed is its instance.
The `cmaes` variants restart at a random point with twice the population when they stop.
"""

import argparse
import contextlib
import tempfile
import warnings
from pathlib import Path

import cocoex
import jax
import numpy as np

import jaxevo
from benchmarks.timing import print_table

TARGETS = 10 ** np.linspace(2, -8, 51)
FUNCTION_GROUPS = {"f1–5": 5, "f6–9": 9, "f10–14": 14, "f15–19": 19, "f20–24": 24}


class RunEnded(Exception):
    pass


class CountedProblem:
    """Records the lowest gap, and raises `RunEnded` at the budget or at the last target."""

    def __init__(self, problem, optimum, budget):
        self._problem, self._optimum, self._remaining, self.gap = problem, optimum, budget, np.inf
        self.lower, self.upper = problem.lower_bounds, problem.upper_bounds
        self.integer_count = problem.number_of_integer_variables

    def __call__(self, point):
        value = self._problem(np.asarray(point, float))
        self.gap, self._remaining = min(self.gap, value - self._optimum), self._remaining - 1
        if not self._remaining or self.gap <= TARGETS[-1]:
            raise RunEnded
        return value


def compute_optimum(problem):
    """COCO gives the optimal point only as a file in the working directory."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        problem._best_parameter("print")
        return problem(np.loadtxt(next(Path().iterdir())))


OPTIMIZER = jaxevo.adaptive(rescore=False)
ask, tell = jax.jit(OPTIMIZER.ask), jax.jit(OPTIMIZER.tell)


def run_jaxevo(problem, seed):
    lower, upper, count = problem.lower, problem.upper, problem.integer_count
    space = jaxevo.integer(lower[:count], upper[:count]), jaxevo.real(lower[count:], upper[count:])
    with jax.enable_x64(True):
        state = OPTIMIZER.init(seed, space)
        while True:
            candidates, state = ask(state)
            scores = np.array([problem(x) for x in np.concatenate(jax.device_get(candidates), 1)])
            state, _ = tell(state, candidates, scores)


def restart_cmaes(create_optimizer, ask_solution, problem, seed):
    generator, mean, size = np.random.default_rng(seed), (problem.lower + problem.upper) / 2, None
    while True:
        optimizer = create_optimizer(mean, size, int(generator.integers(2**31)))
        with contextlib.suppress(np.linalg.LinAlgError):
            while not optimizer.should_stop():
                asked = [ask_solution(optimizer) for _ in range(optimizer.population_size)]
                optimizer.tell([(solution, problem(point)) for point, solution in asked])
        mean, size = generator.uniform(problem.lower, problem.upper), 2 * optimizer.population_size


def run_cmawm(problem, seed):
    from cmaes import CMAwM

    bounds, count = np.stack([problem.lower, problem.upper], 1), problem.integer_count
    steps = (np.arange(len(bounds)) < count).astype(float)

    def create_optimizer(mean, size, seed):
        variances = np.diag(((problem.upper - problem.lower) / 5) ** 2)
        return CMAwM(mean, 1.0, bounds, steps, seed=seed, population_size=size, cov=variances)

    restart_cmaes(create_optimizer, CMAwM.ask, problem, seed)


def run_catcmawm(problem, seed):
    from cmaes import CatCMAwM

    bounds, count = np.stack([problem.lower, problem.upper], 1), problem.integer_count
    values = [list(range(int(low), int(high) + 1)) for low, high in bounds[:count]]

    def create_optimizer(mean, size, seed):
        mean = np.roll(mean, -count)  # Its real variables come first.
        return CatCMAwM(bounds[count:], values, population_size=size, mean=mean, seed=seed)

    def ask_solution(optimizer):
        solution = optimizer.ask()
        return np.concatenate([solution.z, solution.x]), solution

    restart_cmaes(create_optimizer, ask_solution, problem, seed)


def run_ngopt(problem, seed):
    import nevergrad

    lower, upper, count = problem.lower, problem.upper, problem.integer_count
    integers = nevergrad.p.Array(lower=lower[:count], upper=upper[:count], shape=(count,))
    reals = nevergrad.p.Array(lower=lower[count:], upper=upper[count:], shape=(len(lower) - count,))
    space = nevergrad.p.Tuple(integers.set_integer_casting(), reals)
    space.random_state = np.random.RandomState(seed)
    optimizer = nevergrad.optimizers.NGOpt(space, budget=problem._remaining)
    optimizer.minimize(lambda value: problem(np.concatenate(value)))


RUNNERS = {"jaxevo": run_jaxevo, "CMAwM": run_cmawm, "CatCMAwM": run_catcmawm, "NGOpt": run_ngopt}


def measure_optimizer(name, dimension, options):
    instances = ",".join(map(str, options.instances))
    suite = cocoex.Suite("bbob-mixint", f"instances:{instances}", f"dimensions:{dimension}")
    fractions = [[] for _ in range(24)]
    for each in suite:
        problem = CountedProblem(each, compute_optimum(each), options.budget * dimension)
        with contextlib.suppress(RunEnded), warnings.catch_warnings(action="ignore"):
            RUNNERS[name](problem, each.id_instance)
        fractions[each.id_function - 1].append(np.mean(problem.gap <= TARGETS))
    groups = np.split(np.array(fractions), [*FUNCTION_GROUPS.values()][:-1])
    means = {group: f"{x.mean():.2f}" for group, x in zip(FUNCTION_GROUPS, groups, strict=True)}
    return {"Optimizer": name, "D": dimension, "All": f"{np.mean(fractions):.3f}", **means}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--dimensions", type=int, nargs="+", default=[10, 20])
    parser.add_argument("--instances", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--budget", type=int, default=500, help="evaluations per variable")
    options = parser.parse_args()
    pairs = ((name, size) for size in options.dimensions for name in options.optimizers)
    print_table(measure_optimizer(*pair, options) for pair in pairs)


if __name__ == "__main__":
    main()
