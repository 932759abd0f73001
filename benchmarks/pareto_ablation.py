"""What Algorithm 6's criteria, the crossover and the scout change in `pareto`.

    python -m benchmarks.pareto_ablation

It runs tuning problems of benchmarks/pareto.py for 10,000 evaluations, and prints the mean
hypervolume over their seeds, with the standard error of that mean. Algorithm 6's criteria enter the
order within a front, which decides how often a member is a parent. They do not decide survival,
because the pool is also the archive, which must keep the front.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.pareto import TUNING_CASES, run_cases
from benchmarks.timing import print_table
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.strategies.pareto import ParetoStrategy
from jaxevo.strategies.pareto_moves import RealMove

GROUPS = {
    "bbob-biobj, unimodal": [case for case in TUNING_CASES[:10] if case[1] in (2, 12, 21, 29, 36)],
    "bbob-biobj, multimodal": [
        case for case in TUNING_CASES[:10] if case[1] in (10, 42, 47, 51, 54)
    ],
    "DTLZ2 and 4": [("dtlz", 2, 4), ("dtlz", 4, 4)],
    "DTLZ3": [("dtlz", 3, 4)],
}


def scale_to_unit(values):
    return divide_or_zero(values - values.min(), jnp.ptp(values))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AblatedStrategy(ParetoStrategy):
    variant: str = ""

    def list_moves(self, types):
        removed = RealMove.CROSSOVER if self.variant == "No crossover" else None
        return [move for move in super().list_moves(types) if move is not removed]

    def count_scout_samples(self, *sizes):
        return 0 if self.variant == "No scout" else super().count_scout_samples(*sizes)

    def compute_costs(self, points, rows, parents):
        costs = super().compute_costs(points, rows, parents)
        if self.variant == "With diversity in genes":  # Eq. 18, "pairwise"
            squares = jnp.sum((rows - rows.mean(0)) ** 2, 1)
            return costs - scale_to_unit(jnp.sqrt(squares + squares.mean()))
        if self.variant == "With improvement rate":  # Eq. 16, on the sum of the objectives
            count, sums = len(parents), points.sum(1)
            distances = jnp.linalg.norm(rows[:count] - rows[parents], axis=1)
            rates = divide_or_zero(jnp.maximum(sums[parents] - sums[:count], 0), distances)
            return costs.at[:count].add(-scale_to_unit(rates))
        return costs


def measure_variant(variant, seeds):
    def change_strategy(strategy):
        return AblatedStrategy(strategy.signs, strategy.archive_size, variant)

    cases = [case for group in GROUPS.values() for case in group]
    volumes, row = run_cases(cases, seeds, [10_000], change_strategy), {"Variant": variant}
    for name, group in GROUPS.items():
        means = np.mean([volumes[case][:, 0] for case in group], 0)
        row[name] = f"{means.mean():.4f} ± {means.std(ddof=1) / np.sqrt(len(means)):.4f}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=11)
    seeds = range(parser.parse_args().seeds)
    variants = "With diversity in genes", "With improvement rate", "No crossover", "No scout"
    print_table(measure_variant(variant, seeds) for variant in ("Default", *variants))


if __name__ == "__main__":
    main()
