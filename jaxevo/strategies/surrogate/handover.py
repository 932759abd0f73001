"""Run the generations of a genetic strategy through a queue, a few rows at a time.

A surrogate search ends in this phase. It has the restarts for a large budget, and handles noise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.contracts import (
    Best,
    Candidates,
    Members,
    Scores,
    StrategyContext,
    StrategyState,
)
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.surrogate.archive import NO_TAG

# A generation with missing scores ends after this many scores of any rows for each of its members.
_MAX_SCORES_PER_MEMBER = 8


class Handover(NamedTuple):
    genetic: StrategyState  # of M members
    children: Array  # (M, D), the queue
    fitness: Array  # (2, M), of the parents under rescoring and of the children
    is_scored: Array  # (M,)
    proposal_count: Array  # in this generation, like the next two
    score_count: Array
    best: Best
    is_rescoring: Array  # whether this generation began under rescoring
    first_ticket: Array  # the tags of earlier rows refer to a generation that has ended

    @property
    def has_rows(self) -> Array:
        return self.proposal_count < len(self.children)

    def clear_generation(self) -> "Handover":
        return self._replace(
            fitness=jnp.full_like(self.fitness, jnp.inf),
            is_scored=jnp.zeros_like(self.is_scored),
            proposal_count=jnp.int32(0),
            score_count=jnp.int32(0),
            best=self.best.discard_scores(is_constrained=False),
        )


def create_handover(genetic: StrategyState) -> Handover:
    """`genetic` before its first generation."""
    size, zero = len(genetic.fitness), jnp.int32(0)
    fitness, is_scored = jnp.stack([genetic.fitness] * 2), jnp.zeros(size, bool)
    rows = genetic.population.rows
    best, is_rescoring = genetic.best, jnp.array(False)
    return Handover(genetic, rows, fitness, is_scored, zero, zero, best, is_rescoring, zero)


def reset_handover(strategy: GeneticStrategy, state: Handover, like: StrategyState) -> Handover:
    """The state without its scores and its adaptation, in the dtypes of `like`."""
    rows = state.genetic.population.rows.astype(like.population.rows.dtype)
    genetic = StrategyState.create(Members(rows), state.genetic.internal)
    return create_handover(strategy.reset_adaptation(genetic))


def propose_rows(
    keys: Array,
    strategy: GeneticStrategy,
    state: Handover,
    context: StrategyContext,
    best_row: Array,
    count: int,
) -> tuple[Handover, Array, Array]:
    """Return the state, and `count` children with their indices. Past the queue's end, NO_TAG."""

    def start_generation() -> Handover:
        genetic, rows = state.genetic, state.genetic.population.rows
        # Otherwise it starts independently: a good member would cut its restarts short.
        if context.spec.rescore:
            first = jnp.where(genetic.is_evaluated, rows[0], best_row)
            genetic = genetic.replace_rows(rows.at[0].set(first), genetic.best.row)
        candidates, genetic = strategy.propose_candidates(keys, genetic, context, None)
        is_rescoring = jnp.array(context.spec.rescore)
        return state._replace(genetic=genetic, children=candidates.rows, is_rescoring=is_rescoring)

    state = lax.cond(state.proposal_count == 0, start_generation, lambda: state)
    indices = state.proposal_count + jnp.arange(count, dtype=jnp.int32)
    rows = state.children[indices % len(state.children)]
    indices = jnp.where(indices < len(state.children), indices, NO_TAG)
    return state._replace(proposal_count=state.proposal_count + count), rows, indices


def record_scores(
    state: Handover, indices: Array, rows: Array, fitness: Array, score_count: Array
) -> Handover:
    """`rows` and `fitness` have a leading axis: the parents under rescoring, and the children."""
    indices = jnp.where(indices == NO_TAG, len(state.children), indices)
    genetic = state.genetic
    if len(rows) == 2:
        parents = genetic.population.rows.at[indices].set(rows[0], mode="drop")
        genetic = genetic.replace_rows(parents, genetic.best.row)
    return state._replace(
        genetic=genetic,
        children=state.children.at[indices].set(rows[-1], mode="drop"),
        fitness=state.fitness.at[-len(rows) :, indices].set(fitness, mode="drop"),
        is_scored=state.is_scored.at[indices].set(True, mode="drop"),
        score_count=state.score_count + score_count,
    )


def finish_generation(
    key: Array, strategy: GeneticStrategy, state: Handover, context: StrategyContext
) -> tuple[Handover, Array]:
    """Update the genetic state if its generation is complete. Also return whether it was."""
    is_complete = state.score_count >= _MAX_SCORES_PER_MEMBER * len(state.children)
    is_complete = (is_complete & (state.proposal_count > 0)) | state.is_scored.all()

    def update_genetic() -> Handover:
        scores = Scores(state.fitness[-context.spec.group_count :].ravel(), {})
        candidates, inner = Candidates(state.children), context._replace(tracks_lineage=False)
        genetic, _ = strategy.update_state(key, state.genetic, inner, candidates, scores)
        genetic = genetic._replace(is_evaluated=jnp.array(True))
        return state._replace(genetic=genetic).clear_generation()

    return lax.cond(is_complete, update_genetic, lambda: state), is_complete


def select_rescored_best(old: Best, scored: Best, genetic: Best) -> Best:
    """The best member of a generation under rescoring, with its auxiliaries.

    `scored` is the best of its scores. The genetic search keeps `old` if only that one failed.
    """
    best = select_tree(scored.fitness == genetic.fitness, scored, old)
    return select_tree(jnp.isfinite(genetic.fitness), best, old)
