"""The default search for bits, choices and permutations. docs/discrete.md describes it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.core.contracts import (
    Candidates,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.gene_types import GeneTypes, Segment
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, select_merged_row, select_tree, take_rows
from jaxevo.operators.discrete_moves import (
    SCALAR_KINDS,
    GeneMove,
    apply_gene_moves,
    move_permutations,
)
from jaxevo.operators.duplicates import create_table, replace_duplicates
from jaxevo.operators.permutation_moves import PermutationMove
from jaxevo.strategies.genetic import restore_best_member_score
from jaxevo.strategies.outages import has_information
from jaxevo.strategies.typed import sample_initial_rows

type Move = GeneMove | PermutationMove


@dataclasses.dataclass(frozen=True)
class DiscreteConfig:
    """Tuned on a random tour, a quadratic assignment problem and a spin glass."""

    size_range: tuple[int, int] = (8, 64)  # members
    group_growth: int = 4  # factor per restart
    stagnation_limit: float = 3.0  # evaluations without an improvement, per neighbour of a point
    integer_neighbour_count: int = 8  # values, which the heavy-tailed steps mostly reach
    min_stagnation_count: int = 8  # generations
    uniform_share: float = 0.2  # of the moves, which are drawn regardless of their success
    success_memory: float = 50.0  # successes after which an earlier one counts 1/e


DISCRETE = DiscreteConfig()


class DiscreteState(NamedTuple):
    group_count: Array  # Member i belongs to the group i % group_count.
    stagnation_count: Array  # generations in which no child beat its parent; -1 for a restart
    restart_count: Array
    moves: Array  # (N,), the index of each child's move
    success_counts: Array  # for each move, with exponential decay
    trial_counts: Array
    table: Array  # of `replace_duplicates`
    best_failure_count: Array


def compute_discrete_size(gene_count: int, rescore: bool) -> int:
    """The number of genes, rounded down to a power of two, within `size_range`."""
    return int(np.clip(2 ** int(math.log2(gene_count)), *DISCRETE.size_range))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DiscreteStrategy(Strategy):
    """Groups of members, each of which keeps the best of its parents and children.

    One group is a (1 + N) search. Each restart makes more groups, up to one for each member, so
    that crossover has more to recombine. Moves are drawn in proportion to their success rates.
    """

    types: GeneTypes
    rescores_population = True

    def get_config(self) -> dict[str, Any]:
        return {"name": "discrete"}

    def list_moves(self) -> list[Move]:
        has_permutation = any(x.size > 1 for x in self.types.get_segments("permutation"))
        has_scalars = bool(self.types.get_segments(*SCALAR_KINDS))
        moves: list[Move] = [*GeneMove] if has_scalars else []
        return [*moves, *PermutationMove] if has_permutation or not has_scalars else moves

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        rows = sample_initial_rows(key, start, self.types, context.space)
        return self.reset_adaptation(StrategyState.create(Members(rows)))

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        zero, counts = jnp.int32(0), jnp.ones(len(self.list_moves()), jnp.float32)
        moves = jnp.zeros(len(state.fitness), jnp.int32)
        internal = DiscreteState(zero + 1, zero, zero, moves, counts, counts, create_table(), zero)
        return state._replace(internal=internal)

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """Child i comes from parent i. Without rescoring, the first ones are the members."""
        key_moves, key_genes, key_permutations, key_restart, key_duplicates = keys
        internal, parents, space = state.internal, state.population.rows, context.space
        moves = _sample_moves(key_moves, internal)

        def create_children() -> Array:
            children = self._apply_moves(key_genes, key_permutations, parents, moves, space)
            return jnp.where(context.spec.rescore | state.is_evaluated, children, parents)

        def sample_restart() -> Array:
            return self.types.sample_rows(key_restart, parents[0], len(parents), space)

        children = lax.cond(internal.stagnation_count < 0, sample_restart, create_children)
        table = internal.table
        if not context.spec.rescore:
            children, table = replace_duplicates(
                key_duplicates, children, table, context.generation, self.types, space
            )
        internal = internal._replace(moves=moves, table=table)
        return Candidates(children), state._replace(internal=internal)

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        parents, children, size = state.population.rows, candidates.rows, len(state.fitness)
        rescore = context.spec.rescore
        is_informative = has_information(state.best, scores) if rescore else state.is_evaluated
        state, scores = restore_best_member_score(state, scores) if rescore else (state, scores)
        old = state.internal
        fitness = scores.fitness if rescore else jnp.concatenate([state.fitness, scores.fitness])

        is_success = (fitness[size:] < fitness[:size]) & (old.stagnation_count >= 0)
        new = _advance_restarts(
            _count_successes(old, is_success),
            is_success.any(),
            _compute_stagnation_limit(self.types, size),
        )
        new = select_tree(is_informative, new, old)
        chosen = self.select_survivors(key, state, context, children, fitness, new)

        # `minimize` reads the score of the start from the first generation's row 0.
        if not rescore:
            chosen = chosen.at[0].set(jnp.where(state.is_evaluated, chosen[0], size))

        index = jnp.argmin(scores.fitness)
        row = select_merged_row(parents, children, index) if rescore else take_rows(children, index)
        best = state.best.update(row, scores, index, rescore)
        own = materialize_on_cpu(jnp.where(chosen < size, chosen, chosen - size))
        rows = jnp.where(chosen[:, None] < size, take_rows(parents, own), take_rows(children, own))
        state = state._replace(fitness=take_rows(fitness, chosen), best=best, internal=new)
        info = {"groups": new.group_count, "restarts": new.restart_count}
        if context.tracks_lineage:
            info["survivors"] = chosen
        return state.replace_rows(rows, best.row), info

    def select_survivors(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        children: Array,
        fitness: Array,
        new: DiscreteState,
    ) -> Array:
        """For each member, the index of its group's best among the 2N. A child wins a tie.

        Before a restart all members are one group. In it, only group 0 may keep its parents.
        """
        size, old = len(children), state.internal
        index = jnp.arange(2 * size, dtype=jnp.int32)
        group = lax.rem(index[:size], jnp.where(new.stagnation_count < 0, 1, old.group_count))
        groups = materialize_on_cpu(jnp.tile(group, 2))
        is_dropped = (old.stagnation_count < 0) & (groups > 0) & (index < size)
        costs = jnp.where(is_dropped, jnp.inf, fitness)
        lowest = jnp.full(size, jnp.inf, costs.dtype).at[groups].min(costs)
        is_lowest = costs == take_rows(lowest, groups)
        is_outage = (
            context.spec.rescore & jnp.isinf(fitness).all() & jnp.isfinite(state.best.fitness)
        )
        winners = jnp.zeros(size, jnp.int32).at[groups].max(jnp.where(is_lowest, index, 0))
        return jnp.where(is_outage, index[:size], take_rows(winners, group))

    def _apply_moves(
        self, key_genes: Array, key_order: Array, rows: Array, indices: Array, space: SearchSpace
    ) -> Array:
        def select_moves(move_type: type[Move]) -> Array:
            table = [move if isinstance(move, move_type) else -1 for move in self.list_moves()]
            return materialize_on_cpu(take_rows(jnp.array(table, jnp.int32), indices))

        if self.types.get_segments(*SCALAR_KINDS):
            rows = apply_gene_moves(key_genes, rows, select_moves(GeneMove), self.types, space)
        return move_permutations(key_order, rows, select_moves(PermutationMove), self.types, True)


def _compute_stagnation_limit(types: GeneTypes, size: int) -> int:
    """The generations without an improvement after which the search restarts."""

    def count_neighbours(segment: Segment) -> float:
        if segment.kind == "permutation":
            return segment.size**2 / 2
        return segment.size * (segment.option_count or DISCRETE.integer_neighbour_count)

    limit = DISCRETE.stagnation_limit * sum(map(count_neighbours, types.segments)) / size
    return min(max(math.ceil(limit), DISCRETE.min_stagnation_count), 2**30)


def _sample_moves(key: Array, state: DiscreteState) -> Array:
    rates = state.success_counts / state.trial_counts + jnp.finfo(jnp.float32).tiny
    share = DISCRETE.uniform_share
    thresholds = jnp.cumsum((1 - share) * rates / rates.sum() + share / rates.size)[:-1]
    draws = random.uniform(random.bits(key, (state.moves.size,)))
    return materialize_on_cpu(jnp.sum(draws[None] > thresholds[:, None], 0, dtype=jnp.int32))


def _count_successes(state: DiscreteState, is_success: Array) -> DiscreteState:
    """The counts decay with each success, so that rare successes are remembered for longer."""
    is_used = jnp.arange(state.trial_counts.size, dtype=jnp.int32)[:, None] == state.moves[None]
    successes = jnp.sum(is_used & is_success[None], 1, dtype=jnp.float32)
    decay = jnp.exp(-successes.sum() / DISCRETE.success_memory)
    return state._replace(
        success_counts=decay * state.success_counts + successes,
        trial_counts=jnp.maximum(decay * state.trial_counts + is_used.sum(1, jnp.float32), 1),
    )


def _advance_restarts(state: DiscreteState, has_improved: Array, limit: int) -> DiscreteState:
    count = jnp.where(has_improved, 0, state.stagnation_count + 1)
    is_due = count >= limit
    grown = jnp.minimum(DISCRETE.group_growth * state.group_count, state.moves.size)
    return state._replace(
        group_count=jnp.where(is_due, grown, state.group_count),
        stagnation_count=jnp.where(is_due, -1, count),
        restart_count=state.restart_count + is_due.astype(jnp.int32),
    )
