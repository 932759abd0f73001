"""Tour lengths on TSPLIB as a black box, beside pymoo's genetic algorithm.

    python -m benchmarks.tsplib DIRECTORY

DIRECTORY holds berlin52.tsp, eil76.tsp, kroA100.tsp and ch150.tsp. It needs `pip install pymoo`,
which runs with the settings of its own travelling salesman example and a vectorized objective.
A gap is the median excess over the optimum in percent, with the worst seed's in parentheses.
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks.discrete_runs import run_seeds
from benchmarks.timing import describe_machine, print_table

OPTIMA = {"berlin52": 7542, "eil76": 538, "kroA100": 21282, "ch150": 6528}


def read_distances(path):
    """The matrix of an EUC_2D instance, whose distances are rounded to the nearest integer."""
    lines = path.read_text(encoding="utf-8").partition("NODE_COORD_SECTION")[2].partition("EOF")[0]
    cities = np.array(lines.split(), float).reshape(-1, 3)[:, 1:]
    return np.floor(np.linalg.norm(cities[:, None] - cities[None], axis=-1) + 0.5)


def create_objective(distances):
    distances = jnp.asarray(distances, jnp.float32)
    return lambda tour: distances[tour, jnp.roll(tour, 1)].sum()


def run_pymoo(distances, budget, seed_count):
    from pymoo.algorithms.soo.nonconvex.ga import GA
    from pymoo.core.problem import Problem
    from pymoo.core.repair import Repair
    from pymoo.operators.crossover.ox import OrderCrossover
    from pymoo.operators.mutation.inversion import InversionMutation
    from pymoo.operators.sampling.rnd import PermutationRandomSampling
    from pymoo.optimize import minimize

    class Tours(Problem):
        def _evaluate(self, tours, out, *args, **kwargs):
            out["F"] = distances[tours, np.roll(tours, 1, 1)].sum(1)

    class RotateToFirstCity(Repair):
        def _do(self, problem, tours, **kwargs):
            columns = np.arange(problem.n_var) + np.argmin(tours, 1)[:, None]
            return np.take_along_axis(tours, columns % problem.n_var, 1)

    problem = Tours(n_var=len(distances), xl=0, xu=len(distances) - 1, vtype=int)
    algorithm = GA(
        pop_size=20,
        sampling=PermutationRandomSampling(),
        crossover=OrderCrossover(),
        mutation=InversionMutation(),
        repair=RotateToFirstCity(),
        eliminate_duplicates=True,
    )
    started = time.process_time()
    runs = [minimize(problem, algorithm, ("n_eval", budget), seed=x) for x in range(seed_count)]
    count = sum(run.algorithm.evaluator.n_eval for run in runs)
    return np.array([run.F[0] for run in runs]), count / (time.process_time() - started)


def format_gaps(lengths, optimum):
    gaps = 100 * (lengths / optimum - 1)
    return f"{np.median(gaps):.1f} ({gaps.max():.1f})"


def compare_on_instance(name, options):
    distances, budgets = read_distances(options.directory / f"{name}.tsp"), options.budgets
    objective, tour = create_objective(distances), jaxevo.permutation(len(distances))
    lengths, rate = run_seeds(
        jaxevo.adaptive(), objective, tour, budgets, options.seeds, OPTIMA[name]
    )
    row = {"Instance": name}
    for budget, column in zip(budgets, lengths.T, strict=True):
        row[f"Gap at {budget:,}"] = format_gaps(column, OPTIMA[name])
    row["Evaluations/s"] = f"{rate:,.0f}"
    if not options.without_pymoo:
        lengths, peer_rate = run_pymoo(distances, budgets[0], options.seeds)
        row[f"pymoo at {budgets[0]:,}"] = format_gaps(lengths, OPTIMA[name])
        row["pymoo's evaluations/s"] = f"{peer_rate:,.0f}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--budgets", type=int, nargs="+", default=[20_000, 200_000, 2_000_000])
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--without-pymoo", action="store_true")
    options = parser.parse_args()
    print(describe_machine())
    print_table(compare_on_instance(name, options) for name in OPTIMA)


if __name__ == "__main__":
    main()
