"""What crossover and each selection contribute, on a tour and on a seed set.

    python -m benchmarks.discrete_ablation INSTANCE.tsp HYPERGRAPH.json

A cell is the median over the seeds, with the worst in parentheses: of the gap to the optimal tour
in percent, and of the spread of 10 seeds.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks import influence_seed_sets, tsplib
from benchmarks.discrete_runs import run_seeds
from benchmarks.timing import describe_machine, print_table
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.operators import Context, Survivors, compare, tri_criterion_selection, truncation
from jaxevo.operators.discrete_moves import GeneMove
from jaxevo.operators.permutation_moves import PermutationMove
from jaxevo.operators.replacement import find_survivors
from jaxevo.operators.typed_distance import measure_typed_geometry
from jaxevo.strategies.discrete import DiscreteStrategy

FIRST_CROSSOVERS = {
    GeneMove: GeneMove.UNIFORM_CROSSOVER,
    PermutationMove: PermutationMove.COPY_POSITION,
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AblatedStrategy(DiscreteStrategy):
    has_crossover: bool = True
    create_selection: object = None  # replaces the selection in groups, except around a restart

    def list_moves(self):
        moves = super().list_moves()
        return [x for x in moves if self.has_crossover or x < FIRST_CROSSOVERS[type(x)]]

    def select_survivors(self, key, state, context, children, fitness, new):
        in_groups = super().select_survivors(key, state, context, children, fitness, new)
        if self.create_selection is None:
            return in_groups
        parents, member = state.population.rows, jnp.arange(len(children))
        operands = Context(state.fitness, member, member, *context.space, types=self.types)
        geometry = measure_typed_geometry(parents, children, operands)
        outcome = compare(parents, children, fitness, operands, geometry)
        chosen, _ = self.create_selection().apply(key, outcome, ())
        chosen = chosen.chosen if isinstance(chosen, Survivors) else chosen
        is_restart = (new.stagnation_count < 0) | (state.internal.stagnation_count < 0)
        return jnp.where(is_restart, in_groups, find_survivors(chosen, len(children)))


def create_variants(params):
    default = jaxevo.adaptive().specialize(infer_layout(params))

    def ablate(**changes):
        return default.replace(strategy=AblatedStrategy(default.strategy.types, **changes))

    return {
        "`adaptive`": default,
        "without crossover": ablate(has_crossover=False),
        "with Algorithm 6": ablate(create_selection=tri_criterion_selection),
        "with truncation": ablate(create_selection=truncation),
        "`published(32)`": jaxevo.published(32),
        "`published(32)` without crossover": jaxevo.published(32, p_crossover=0.0),
        "`published(32)` with truncation": jaxevo.genetic(32, selection=truncation()),
    }


def measure_tours(path, options):
    distances, optimum = tsplib.read_distances(path), tsplib.OPTIMA[path.stem]
    objective, tour = tsplib.create_objective(distances), jaxevo.permutation(len(distances))
    for name, optimizer in create_variants(tour).items():
        lengths, _ = run_seeds(optimizer, objective, tour, options.tour_budgets, options.seeds)
        pairs = zip(options.tour_budgets, lengths.T, strict=True)
        yield {path.stem: name} | {f"At {x:,}": tsplib.format_gaps(y, optimum) for x, y in pairs}


def measure_seed_sets(path, options):
    objective, leaf, _ = influence_seed_sets.create_problem(path, 10)
    for name, optimizer in create_variants(leaf).items():
        optimizer, budgets = optimizer.replace(maximize=True), options.seed_set_budgets
        spreads, _ = run_seeds(optimizer, objective, leaf, budgets, options.seeds, batched=True)
        pairs = zip(budgets, spreads.T, strict=True)
        yield {path.stem: name} | {
            f"At {x:,}": f"{np.median(y):.0f} ({y.min():.0f})" for x, y in pairs
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tour-budgets", type=int, nargs="+", default=[20_000, 100_000])
    parser.add_argument("--seed-set-budgets", type=int, nargs="+", default=[10_000])
    parser.add_argument("--seeds", type=int, default=11)
    options = parser.parse_args()
    print(describe_machine())
    for path in options.files:
        print_table((measure_tours if path.suffix == ".tsp" else measure_seed_sets)(path, options))


if __name__ == "__main__":
    main()
