"""A generation under rescoring, in which a surrogate search only runs its genetic search."""

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import (
    Scores,
    StrategyContext,
    StrategyState,
)
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.surrogate import handover
from jaxevo.strategies.surrogate.state import replace_internal


def propose_with_parents(
    genetic: GeneticStrategy, keys: Array, state: StrategyState, context: StrategyContext
) -> tuple[Array, StrategyState]:
    """The queue's next N children, with their parents as the population."""
    _, search, queue, *_ = state.internal
    is_open = queue.is_rescoring & queue.has_rows
    queue = select_tree(is_open, queue, queue.clear_generation())
    arguments = keys, genetic, queue, context, state.best.row, len(state.fitness)
    queue, rows, indices = handover.propose_rows(*arguments)
    search = search._replace(is_handed_over=jnp.array(True))
    state = state.replace_rows(queue.genetic.population.rows[indices], state.best.row)
    return rows, replace_internal(state, search=search, handover=queue)


def update_with_parents(
    genetic: GeneticStrategy,
    key: Array,
    state: StrategyState,
    context: StrategyContext,
    rows: Array,
    scores: Scores,
) -> StrategyState:
    queue, size = state.internal.handover, len(rows)
    indices = queue.proposal_count + jnp.arange(-size, 0, dtype=jnp.int32)
    rows, fitness = jnp.stack([state.population.rows, rows]), scores.fitness.reshape(2, size)
    index = jnp.argmin(scores.fitness)
    scored = queue.best.update(rows[index // size, index % size], scores, index, False)
    queue = handover.record_scores(queue, indices, rows, fitness, jnp.int32(size))
    queue, is_complete = handover.finish_generation(
        key, genetic, queue._replace(best=scored), context
    )
    # The best member changes when a genetic generation is complete, or if there was none.
    best = handover.select_rescored_best(state.best, scored, queue.genetic.best)
    interim = select_tree(jnp.isinf(state.best.fitness), scored, state.best)
    best = select_tree(is_complete, best, interim)
    internal = state.internal._replace(handover=queue)
    return state._replace(fitness=fitness[0], best=best, internal=internal)
