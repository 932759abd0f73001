"""The parts of a generation, as pure functions of N × D arrays of genes."""

from jaxevo.core.contracts import Distribution
from jaxevo.operators.base import Context, Edits, Operator, Outcome, Survivors
from jaxevo.operators.covariance import covariance_mutation
from jaxevo.operators.crossover import crossover_from, uniform_crossover
from jaxevo.operators.distance import best_distance, nearest_distance, pairwise_distance
from jaxevo.operators.exploration import scouting_mutation
from jaxevo.operators.guided import guided_mutation
from jaxevo.operators.mutation import gaussian_mutation, mutation_from, reset_mutation
from jaxevo.operators.pairing import crossing_count, split_and_pair
from jaxevo.operators.replacement import breed, compare, survive
from jaxevo.operators.selection import (
    draw_quotas,
    improvement_rate,
    keep_offspring,
    selection_from,
    tri_criterion_selection,
    truncation,
    weighted_fitness,
)
from jaxevo.operators.switch import switch_mutation
from jaxevo.operators.tournaments import tournaments

__all__ = [
    "Context",
    "Distribution",
    "Edits",
    "Operator",
    "Outcome",
    "Survivors",
    "best_distance",
    "breed",
    "compare",
    "covariance_mutation",
    "crossing_count",
    "crossover_from",
    "draw_quotas",
    "gaussian_mutation",
    "guided_mutation",
    "improvement_rate",
    "keep_offspring",
    "mutation_from",
    "nearest_distance",
    "pairwise_distance",
    "reset_mutation",
    "scouting_mutation",
    "selection_from",
    "split_and_pair",
    "survive",
    "switch_mutation",
    "tournaments",
    "tri_criterion_selection",
    "truncation",
    "uniform_crossover",
    "weighted_fitness",
]
