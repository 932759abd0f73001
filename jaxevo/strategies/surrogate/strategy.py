"""The surrogate strategy: few true evaluations, chosen by a model that is fitted to an archive."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.contracts import (
    Candidates,
    Distribution,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.search_space import clip, reflect, sample_population
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.numerics import compute_row_norms, divide_or_zero
from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.operators.covariance import compute_population_size
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.surrogate import handover, phases, proposals, rescoring
from jaxevo.strategies.surrogate.archive import NO_TAG, NO_TICKET, Entries
from jaxevo.strategies.surrogate.handover import Handover
from jaxevo.strategies.surrogate.phases import GENETIC, GLOBAL, INITIAL, LINES, Limits, Search
from jaxevo.strategies.surrogate.state import (
    MAX_LOOKAHEAD,
    SurrogateState,
    create_internal,
    get_due_tickets,
    keep_best_rows,
    record_rows,
    replace_internal,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SurrogateStrategy(Strategy):
    """Its population is the N best rows so far, or under rescoring the latest parents.

    `propose_rows` and `learn_rows` are its two halves for any number of rows in any order.
    A generation is one call of each with N rows.
    """

    genetic: GeneticStrategy  # takes over when the phases with a model have ended, or under noise
    lookahead: int = dataclasses.field(default=0, metadata={"static": True})  # rows
    rescores_population = True

    def set_lookahead(self, row_count: int) -> "SurrogateStrategy":
        """The strategy that proposes each row this many rows before its generation is due."""
        return dataclasses.replace(self, lookahead=min(row_count, MAX_LOOKAHEAD))

    def get_upcoming_rows(
        self, state: StrategyState, context: StrategyContext
    ) -> tuple[Array, Array]:
        """After `propose_candidates`: the next generations' rows, and which of them are valid."""
        internal, indices = state.internal, jnp.arange(self.lookahead, dtype=jnp.int32)
        tickets = internal.archive.next_ticket - internal.reserved_count + indices
        rows = internal.archive.get_entries(tickets).rows.astype(state.best.row.dtype)
        return rows, (indices < internal.reserved_count) & (not context.spec.rescore)

    def get_config(self) -> dict[str, Any]:
        return {"name": "surrogate"}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        size, space, gene_count = start.population_size, context.space, context.spec.gene_count
        if gene_count > SURROGATE.max_genes:
            raise ValueError(
                f"surrogate=True takes at most {SURROGATE.max_genes} genes, not {gene_count:,}. "
                "Leave surrogate out."
            )
        if context.spec.constraint_count:
            raise ValueError("surrogate=True cannot go with constraints. Leave surrogate out.")
        rows, is_given = clip(start.members.rows, *space[1:]), start.members.rows.ndim == 2
        first = rows[0] if is_given else rows
        if not is_given:
            rows = sample_population(key, first, size, space, start.fills_bounds).at[0].set(first)
        # A whole number of this strategy's generations makes one of the genetic strategy's.
        genetic_size = size * max(1, round(compute_population_size(gene_count) / size))
        genetic_start = start._replace(members=Members(first), population_size=genetic_size)
        genetic = self.genetic.init_state(key, genetic_start, context)
        state = StrategyState.create(Members(rows.astype(start.dtype), start.members.shared))
        internal = create_internal(state, handover.create_handover(genetic))
        return state._replace(internal=internal._replace(proposes_population=jnp.array(is_given)))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        if context.spec.rescore:
            rows, state = rescoring.propose_with_parents(self.genetic, keys, state, context)
        else:
            rows, proposed = self._take_reserved_rows(keys[0], state, context)
            is_given = state.internal.proposes_population
            rows, state = select_tree(is_given, (state.population.rows, state), (rows, proposed))
        if injection is not None:
            row = clip(injection.row, *context.space[1:]).astype(rows.dtype)
            rows = rows.at[-1].set(jnp.where(injection.is_active, row, rows[-1]))
        return Candidates(rows), state

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        rows, size = candidates.rows, len(candidates.rows)
        if context.spec.rescore:
            return rescoring.update_with_parents(
                self.genetic, key, state, context, rows, scores
            ), {}
        tickets = get_due_tickets(state)
        new = self.learn_rows(key, state, context, rows, scores, tickets, jnp.ones(size, bool))
        # The first generation keeps its order, with the start in row 0.
        later, first = (new.population.rows, new.fitness), (rows, scores.fitness)
        rows, fitness = select_tree(state.is_evaluated, later, first)
        return new.replace_rows(rows, new.best.row)._replace(fitness=fitness), {}

    @jax.default_matmul_precision("highest")
    def propose_rows(
        self, keys: Array, state: StrategyState, context: StrategyContext, count: int
    ) -> tuple[Array, Array, StrategyState]:
        """Return `count` new rows, their tickets, and the state in which they are pending.

        Earlier rows may still be pending. `keys` holds five keys. It needs `rescore=False`.
        """
        key_start, key_rows, key_fallback = random.split(keys[0], 3)
        archive, search, queue, *_ = state.internal
        dtype, gene_dtype = search.best_row.dtype, state.best.row.dtype
        limits = Limits.create(context.space, search.best_row)
        indices = search.proposal_count + jnp.arange(count, dtype=jnp.int32)

        def round_rows(rows: Array) -> Array:
            return clip(rows.astype(gene_dtype), *context.space[1:]).astype(dtype)

        def start_phase() -> Search:
            best = state.best.row.astype(dtype), state.best.fitness.astype(dtype)
            probes = round_rows(phases.create_probe_rows(search.probe_rows[0], limits))
            return phases.start_phase(key_start, search, *best, limits)._replace(probe_rows=probes)

        search = lax.cond(search.is_started, lambda: search, start_phase)

        def propose_from_model() -> tuple[Search, Entries, Handover]:
            return *proposals.propose_from_model(key_rows, search, archive, limits, indices), queue

        def propose_on_lines() -> tuple[Search, Entries, Handover]:
            return *proposals.propose_on_lines(search, limits, indices), queue

        def propose_from_queue() -> tuple[Search, Entries, Handover]:
            arguments = keys, self.genetic, queue, context, state.best.row, count
            new_queue, rows, tags = handover.propose_rows(*arguments)
            entries = Entries.create(rows.astype(dtype))
            return search, entries._replace(tags=tags, is_genetic=jnp.ones(count, bool)), new_queue

        is_genetic = search.is_handed_over & queue.has_rows
        branch = jnp.where(is_genetic, 2, jnp.where(search.phase == LINES, 1, 0))
        branches = propose_from_model, propose_on_lines, propose_from_queue
        search, entries, queue = lax.switch(branch, branches)
        proposal_count = search.proposal_count + jnp.where(is_genetic, 0, count)
        search = search._replace(proposal_count=proposal_count)
        state = replace_internal(state, search=search, handover=queue)

        # A random sample replaces a row that would give no new score.
        rows = round_rows(entries.rows)
        is_replaced = archive.find_duplicates(rows) | ~jnp.isfinite(rows).all(1)
        is_replaced = jnp.where(is_genetic, entries.tags == NO_TAG, is_replaced)
        mean, _, factor, _ = self.get_distribution(state, context)
        assert isinstance(mean, Array)
        assert factor is not None
        normals = random.normal(random.bits(key_fallback, (count, mean.size)), gene_dtype)
        samples = (mean[None] + normals @ factor.T).astype(dtype)
        samples = round_rows(reflect(samples, limits.lower[None], limits.upper[None]))
        samples = jnp.where(jnp.isfinite(samples), samples, search.best_row[None])
        entries = entries._replace(
            rows=jnp.where(is_replaced[:, None], samples, rows),
            tags=jnp.where(is_replaced & ~search.is_local, NO_TAG, entries.tags),
        )
        archive, tickets = archive.add_pending(entries)
        state = replace_internal(state, archive=archive, reserved_count=jnp.int32(0))
        return entries.rows.astype(gene_dtype), tickets, state

    @jax.default_matmul_precision("highest")
    def learn_rows(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        rows: Array,
        scores: Scores,
        tickets: Array,
        is_valid: Array,
    ) -> StrategyState:
        """Learn from the valid `rows`, in any number and order. It needs `rescore=False`.

        A row that `propose_rows` did not return has the ticket `NO_TICKET`.
        """
        scores = scores._replace(fitness=jnp.where(is_valid, scores.fitness, jnp.inf))
        rows = jnp.where(is_valid[:, None], rows, state.best.row[None])
        old_ticket = state.internal.archive.next_ticket
        state, entries, is_current = record_rows(state, rows, scores.fitness, tickets, is_valid)
        archive, search, queue, _, reserved_count = state.internal

        search = proposals.update_distributions(search, entries, is_current)
        limits, epsilon = Limits.create(context.space, search.best_row), jnp.finfo(rows.dtype).eps
        best_fitness, next_ticket = state.best.fitness, archive.next_ticket
        search = phases.advance_phase(search, best_fitness, limits, float(epsilon), next_ticket)

        is_queued = entries.is_genetic & (entries.tickets >= queue.first_ticket)
        tags = jnp.where(is_queued, entries.tags, NO_TAG)
        count = jnp.where(queue.proposal_count > 0, is_valid.sum(dtype=jnp.int32), 0)
        queue = handover.record_scores(queue, tags, rows[None], scores.fitness[None], count)
        queue, is_complete = handover.finish_generation(key, self.genetic, queue, context)
        first_ticket = jnp.where(is_complete, archive.next_ticket, queue.first_ticket)
        queue = queue._replace(first_ticket=first_ticket)

        # A row without a ticket gets a new one, so the reserved rows are no longer the latest.
        reserved_count = jnp.where(archive.next_ticket == old_ticket, reserved_count, 0)
        internal = SurrogateState(archive, search, queue, jnp.array(False), reserved_count)
        return keep_best_rows(state._replace(internal=internal), rows, scores, is_valid)

    def get_distribution(self, state: StrategyState, context: StrategyContext) -> Distribution:
        """In the line searches, it is that of the first samples."""
        _, search, queue, *_ = state.internal
        dtype, limits = state.best.row.dtype, Limits.create(context.space, search.best_row)
        mean = jnp.where(search.phase == GLOBAL, search.distribution.mean, search.best_row)
        factor = jnp.where(search.phase == GLOBAL, search.distribution.factor, search.region.factor)
        is_unset = ~search.is_started & (search.phase == INITIAL)
        factor = jnp.where(is_unset, jnp.diag(limits.first_distance), factor)
        genetic = self.genetic.get_distribution(queue.genetic, context)
        assert genetic.info is not None
        assert genetic.factor is not None
        own = mean.astype(dtype), factor.astype(dtype)
        is_genetic = search.is_handed_over & queue.genetic.is_evaluated
        mean, factor = select_tree(is_genetic, (genetic.mean, genetic.factor), own)
        deviation = compute_row_norms(factor)
        smallest = jnp.where(deviation > 0, deviation, jnp.inf).min()
        info = {
            "step_size": divide_or_zero(deviation, limits.scale.astype(dtype)).mean(),
            "diagonal_condition": divide_or_zero(deviation.max(), smallest) ** 2,
            "restarts": search.restart_count + genetic.info["restarts"],
            "phase": jnp.where(search.is_handed_over, GENETIC, search.phase),
        }
        return Distribution(mean, deviation, factor, info)

    def replace_scores(
        self, state: StrategyState, context: StrategyContext, scores: Scores, best_scores: Scores
    ) -> StrategyState:
        """The archive's scores are void, so the search starts again at the best member."""
        state = state.replace_scores(scores, best_scores)
        is_given = state.internal.proposes_population & jnp.isinf(state.fitness).all()
        state = self.reset_adaptation(state)
        return replace_internal(state, proposes_population=is_given)

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        queue = handover.reset_handover(self.genetic, state.internal.handover, state)
        state = state._replace(internal=create_internal(state, queue))
        rows = jnp.concatenate([state.population.rows, state.best.row[None]])
        fitness = jnp.append(state.fitness, state.best.fitness)
        tickets = jnp.full(len(rows), NO_TICKET, jnp.int32)
        return record_rows(state, rows, fitness, tickets, jnp.isfinite(fitness))[0]

    def _take_reserved_rows(
        self, key: Array, state: StrategyState, context: StrategyContext
    ) -> tuple[Array, StrategyState]:
        """Reserve N rows at a time until `lookahead` more than N are, and return the oldest N."""
        size = len(state.fitness)

        def reserve_rows(carry: tuple[Array, StrategyState]) -> tuple[Array, StrategyState]:
            keys, count = random.split(carry[0], 6), carry[1].internal.reserved_count
            *_, new = self.propose_rows(keys[1:], carry[1], context, size)
            return keys[0], replace_internal(new, reserved_count=count + size)

        _, state = lax.while_loop(
            lambda carry: carry[1].internal.reserved_count < size + self.lookahead,
            reserve_rows,
            (key, state),
        )
        state = replace_internal(state, reserved_count=state.internal.reserved_count - size)
        rows = state.internal.archive.get_entries(get_due_tickets(state)).rows
        return rows.astype(state.best.row.dtype), state
