"""The state of a surrogate search, and its bookkeeping of evaluated rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import (
    Scores,
    StrategyState,
)
from jaxevo.distributions.quadratic_model import count_fitted_rows
from jaxevo.strategies.surrogate import phases
from jaxevo.strategies.surrogate.archive import Archive, Entries
from jaxevo.strategies.surrogate.handover import Handover
from jaxevo.strategies.surrogate.phases import Search

MAX_LOOKAHEAD = 128  # pending rows, for which the archive has room beside the fitted ones


class SurrogateState(NamedTuple):
    archive: Archive
    search: Search
    handover: Handover
    proposes_population: Array  # whether the given members of `init_population` need scores
    reserved_count: Array  # the latest pending rows, which no generation has returned yet


def replace_internal(state: StrategyState, **changes: Any) -> StrategyState:
    return state._replace(internal=state.internal._replace(**changes))


def get_due_tickets(state: StrategyState) -> Array:
    """Those of the N rows that the latest `propose_candidates` returned."""
    end = state.internal.archive.next_ticket - state.internal.reserved_count
    return end + jnp.arange(-len(state.fitness), 0, dtype=jnp.int32)


def create_internal(state: StrategyState, queue: Handover) -> SurrogateState:
    """The model has the precision of the scores, which under `map` may exceed that of the genes."""
    start = state.best.row.astype(state.fitness.dtype)
    capacity = count_fitted_rows(start.size) + MAX_LOOKAHEAD + 4 * len(queue.children)
    archive, search = Archive.create(start, capacity), phases.init_search(start)
    return SurrogateState(archive, search, queue, jnp.array(False), jnp.int32(0))


def record_rows(
    state: StrategyState, rows: Array, fitness: Array, tickets: Array, is_valid: Array
) -> tuple[StrategyState, Entries, Array]:
    """Return the state with the rows in its archive, their entries, and which are of this phase."""
    archive, search, *_ = state.internal
    rows, fitness = (x.astype(search.best_row.dtype) for x in (rows, fitness))
    archive, entries = archive.add_scores(rows, fitness, tickets, is_valid)
    is_current = is_valid & ~entries.is_genetic & (entries.tickets >= search.first_ticket)
    search = phases.record_scores(search, rows, fitness, is_valid, is_current)
    return replace_internal(state, archive=archive, search=search), entries, is_current


def keep_best_rows(
    state: StrategyState, rows: Array, scores: Scores, is_valid: Array
) -> StrategyState:
    index = jnp.argmin(scores.fitness)
    best = state.best.update(rows[index], scores, index, rescore=False)
    fitness = jnp.concatenate([state.fitness, scores.fitness])
    kept = jnp.argsort(fitness)[: len(state.fitness)]
    rows = jnp.concatenate([state.population.rows, rows])[kept]
    is_evaluated = state.is_evaluated | is_valid.any()
    state = state._replace(fitness=fitness[kept], best=best, is_evaluated=is_evaluated)
    return state.replace_rows(rows, best.row)
