"""The gap to the optimum on 0-1 knapsacks, with the capacity as a constraint.

    python -m benchmarks.knapsack

Weights are uniform integers from 1 to 1,000, and the capacity is half their sum. Profits are
uncorrelated, within 100 of the weight, or the weight plus 100, as in Pisinger's three classes.
The search is `adaptive()`, from the default start of `binary`. Each seed has its own instance.
"""

import argparse

import jax
import numpy as np

import jaxevo
from benchmarks.timing import print_table

KINDS = ("uncorrelated", "weakly correlated", "strongly correlated")


def create_instance(kind, item_count, seed):
    generator = np.random.default_rng([KINDS.index(kind), item_count, seed])
    weights = generator.integers(1, 1001, item_count)
    profits = {
        "uncorrelated": generator.integers(1, 1001, item_count),
        "weakly correlated": np.maximum(weights + generator.integers(-100, 101, item_count), 1),
        "strongly correlated": weights + 100,
    }
    return profits[kind], weights, weights.sum() // 2


def compute_optimum(profits, weights, capacity):
    """By dynamic programming over the capacity."""
    best = np.zeros(capacity + 1, np.int32)
    for profit, weight in zip(profits.tolist(), weights.tolist(), strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + profit)
    return best[-1]


@jax.jit
def run_search(seed, evaluation_count, profits, weights, capacity):
    """The best member. One program serves all instances of a size."""
    optimizer = jaxevo.adaptive(maximize=True, rescore=False)

    def compute_excess(is_packed):
        return weights @ is_packed - capacity

    def run_generation(_, state):
        return optimizer.step(state, lambda x: profits @ x, constraints=compute_excess)[0]

    state = optimizer.init(seed, jaxevo.binary(len(weights)), constraints=compute_excess)
    state = jax.lax.fori_loop(0, evaluation_count // state.candidate_count, run_generation, state)
    return optimizer.best(state)[0]


def measure_gaps(kind, item_count, options):
    gaps, evaluation_count = [], options.budget * item_count
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        profits, weights, capacity = instance = create_instance(kind, item_count, seed)
        is_packed = np.asarray(run_search(seed, evaluation_count, *instance))
        profit = profits @ is_packed if weights @ is_packed <= capacity else 0
        gaps.append(1 - profit / compute_optimum(*instance))
    return {
        "Profits": kind,
        "Items": f"{item_count:,}",
        "Evaluations": f"{evaluation_count:,}",
        "Median gap": f"{np.median(gaps):.3%}",
        "Worst gap": f"{np.max(gaps):.3%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--budget", type=int, default=300, help="evaluations per item")
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    print_table(measure_gaps(kind, count, options) for count in options.items for kind in KINDS)


if __name__ == "__main__":
    main()
