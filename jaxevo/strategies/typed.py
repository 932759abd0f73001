"""The genetic strategy for a model with typed leaves."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import (
    Candidates,
    Info,
    Injection,
    Scores,
    Start,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import SearchSpace, clip
from jaxevo.kernels import random
from jaxevo.operators.duplicates import create_table, replace_duplicates
from jaxevo.operators.typed import adapt_crossover, adapt_mutation
from jaxevo.operators.typed_distance import measure_typed_geometry
from jaxevo.strategies.genetic import GeneticStrategy, PerOperator, create_operator_context


class TypedState(NamedTuple):
    """The fields of `GeneticState`, and a table for a space without real genes."""

    mate: Array
    mutants: Array
    operators: PerOperator[Any]
    best_failure_count: Array
    table: Array | None


def sample_initial_rows(key: Array, start: Start, types: GeneTypes, space: SearchSpace) -> Array:
    """The given population, or else the start followed by samples."""
    rows, size = clip(start.members.rows, *space[1:]), start.population_size
    if rows.ndim > 1:
        return types.repair_rows(rows, space)
    samples = types.sample_rows(key, rows, size, space, start.fills_bounds)
    return jnp.where(jnp.arange(size)[:, None] == 0, rows[None], samples)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TypedGeneticStrategy(GeneticStrategy):
    """Algorithm 3 and Algorithm 6, with each type's own operators and distance."""

    types: GeneTypes

    @classmethod
    def create(cls, strategy: GeneticStrategy, types: GeneTypes) -> "TypedGeneticStrategy":
        crossover, mutation, selection = strategy.operators
        operators = adapt_crossover(crossover, types), adapt_mutation(mutation, types), selection
        return cls(PerOperator(*operators), strategy.crossing_share, types)

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        rows = sample_initial_rows(key, start, self.types, context.space)
        return super().init_state(
            key, start._replace(members=start.members._replace(rows=rows)), context
        )

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        table = None if self.types.get_segments("real") else create_table()
        mate, mutants, operators, count, *_ = super().reset_adaptation(state).internal
        return state._replace(internal=TypedState(mate, mutants, operators, count, table))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        (rows, _), state = super().propose_candidates(keys, state, context, injection)
        if (table := state.internal.table) is not None and not context.spec.rescore:
            key, generation = random.split(keys[-1])[0], context.generation
            rows, table = replace_duplicates(
                key, rows, table, generation, self.types, context.space
            )
        return Candidates(rows), state._replace(internal=state.internal._replace(table=table))

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        operands = create_operator_context(state, context)
        geometry = measure_typed_geometry(state.population.rows, candidates.rows, operands)
        return super().update_state(
            key, state, context, candidates._replace(cache=geometry), scores
        )

    def get_distribution(self, state: StrategyState, context: StrategyContext) -> None:  # pyright: ignore
        return None
