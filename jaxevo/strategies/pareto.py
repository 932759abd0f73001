"""The search for a Pareto front. docs/pareto.md describes it.

The pool holds the best of all scored rows, in order of rank. Its first N rows are the population,
and the others are the reserve. Its first front is the archive.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.contracts import (
    Candidates,
    Info,
    Injection,
    Scores,
    Solutions,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import clip, sample_population
from jaxevo.distributions.numerics import divide_or_zero, subtract_scores
from jaxevo.kernels import random
from jaxevo.kernels.contributions import find_extremes, normalize_objectives, truncate_front
from jaxevo.kernels.population import materialize_on_cpu, select_tree, take_rows
from jaxevo.operators.duplicates import create_table, replace_duplicates
from jaxevo.strategies import pareto_moves, pareto_projection, pareto_scout
from jaxevo.strategies.pareto_moves import Move, MoveState, Progress, Relatives
from jaxevo.strategies.pareto_projection import ConstrainedRows, ProjectionState
from jaxevo.strategies.pareto_scout import ScoutState
from jaxevo.strategies.pareto_selection import (
    VectorScores,
    find_leaders,
    rank_scores,
    select_survivors,
)


@dataclasses.dataclass(frozen=True)
class ParetoConfig:
    """Tuned on the problems that benchmarks/pareto.py lists for tuning."""

    population_size: int = 32
    archive_size: int = 100  # or the population's size, if that is larger
    rank_power: float = 1.5  # A parent's relative rank is a uniform number to this power.
    convergence_weight: float = 2.0  # of the sum of objectives, in the order within a front
    guide_rank_power: float = 4.0
    extreme_share: float = 0.1  # of the parents, which are the best in one objective
    neighbour_trial_count: int = 8  # random members, of which the nearest is a neighbour
    max_credited_count: int = 128  # children that are compared with the whole pool


PARETO = ParetoConfig()


class ParetoState(NamedTuple):
    reserve: Array | None  # (P − N, D), if the pool is larger than the population
    scores: VectorScores  # of the pool
    points: Array  # (P, M), its normalized objectives
    is_leader: Array  # (P,), see `find_leaders`
    pending_count: Array  # of the last rows of the pool, which have yet to be scored
    moves: MoveState
    scout: ScoutState | None
    projection: ProjectionState | None
    table: Array | None  # of `replace_duplicates`, for a space without real genes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ParetoStrategy(Strategy):
    """An elitist search that selects by non-dominated front, and then by hypervolume."""

    signs: tuple[int, ...]
    archive_size: int | None = None
    handles_types = True
    handles_violation = True
    reports_improvement = True

    def get_objective_signs(self) -> tuple[int, ...]:
        return self.signs

    def get_config(self) -> dict[str, Any]:
        # As text, because a stored state must match it: numbers may change between runs.
        return {"name": "pareto", "archive_size": str(self.archive_size)}

    def list_moves(self, types: GeneTypes | None) -> list[Move]:
        return pareto_moves.list_moves(types)

    def count_scout_samples(self, population_size: int, gene_count: int) -> int:
        return pareto_scout.count_scout_samples(population_size, gene_count)

    def compute_costs(self, points: Array, rows: Array, parents: Array) -> Array:
        """What orders the rows within a front, and so decides how often each is a parent.

        `points` and `rows` are the children's and then the pool's, and `parents` index them.
        """
        return PARETO.convergence_weight * points.sum(1)

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        size, types, objective_count = (
            start.population_size,
            context.spec.layout.types,
            len(self.signs),
        )
        pool_size = max(size, self.archive_size or PARETO.archive_size, objective_count)
        given = jnp.atleast_2d(clip(start.members.rows, *context.space[1:]))
        given = types.repair_rows(given, context.space) if types else given
        rows = _sample_rows(key, given[0], pool_size, context, start.fills_bounds)
        rows = rows.at[: len(given)].set(given)

        def create_unscored(*shape: int) -> Array:
            return jnp.full((pool_size, *shape), jnp.inf, float)

        count = context.spec.constraint_count
        constraints = create_unscored(count) if count else None
        is_ordered = not types or not types.get_segments("binary", "choice", "permutation")
        scout_size = self.count_scout_samples(size, rows.shape[1]) if is_ordered else 0
        projection = pareto_projection.init_projection(rows[:size], count, float)
        internal = ParetoState(
            reserve=None,
            scores=VectorScores(create_unscored(objective_count), create_unscored(), constraints),
            points=jnp.zeros((pool_size, objective_count), jnp.float32),
            is_leader=jnp.zeros(pool_size, bool),
            pending_count=jnp.int32(pool_size),
            moves=pareto_moves.init_moves(size, len(self.list_moves(types))),
            scout=pareto_scout.init_scout(rows[0], scout_size, objective_count)
            if scout_size
            else None,
            projection=projection if pareto_projection.can_project(context.spec) else None,
            table=create_table() if types and not types.get_segments("real") else None,
        )
        state = StrategyState.create(start.members._replace(rows=rows[:size]))
        return _store_pool(state, internal, rows)

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        """The pool stays, in the dtypes of the population and of its fitness."""
        old, rows = state.internal, state.population.rows
        internal = old._replace(
            reserve=None if old.reserve is None else old.reserve.astype(rows.dtype),
            scores=jax.tree.map(lambda x: x.astype(state.fitness.dtype), old.scores),
            moves=pareto_moves.init_moves(len(rows), old.moves.credits.size),
            scout=old.scout
            and pareto_scout.init_scout(rows[0], 2 * len(old.scout.normals), len(self.signs)),
            projection=old.projection
            and pareto_projection.init_projection(
                rows, len(old.projection.jacobian), state.fitness.dtype
            ),
            table=None if old.table is None else create_table(),
        )
        return state._replace(internal=internal)

    def replace_scores(
        self, state: StrategyState, context: StrategyContext, scores: Scores, best_scores: Scores
    ) -> StrategyState:
        """The reserve is scored again in the next generations."""
        state = state.replace_scores(scores, best_scores)
        size, pool_size = len(state.fitness), len(state.internal.is_leader)
        index = jnp.arange(pool_size, dtype=jnp.int32)
        pool_scores = VectorScores.from_scores(scores).take_rows(jnp.minimum(index, size - 1))
        pool_scores = pool_scores.discard_rows(index >= size)
        is_leader = find_leaders(pool_scores, rank_scores(pool_scores))
        internal = state.internal._replace(
            scores=pool_scores,
            points=normalize_objectives(pool_scores.objectives, is_leader),
            is_leader=is_leader,
            pending_count=jnp.int32(pool_size - size),
        )
        return state._replace(internal=internal)

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """The pending rows of the pool come first, or else the scout's. The moves make the rest."""
        key_relatives, key_indices, key_moves, key_scout, key_others = keys
        key_samples, key_repair = random.split(key_others)
        state, types, space = _discard_void_scores(state), context.spec.layout.types, context.space
        old, pool, size = state.internal, _get_pool(state), len(state.fitness)
        relatives = _sample_relatives(key_relatives, old, size)
        moves = old.moves._replace(
            indices=pareto_moves.sample_move_indices(key_indices, old.moves),
            parents=relatives.parents,
        )
        rows = pareto_moves.create_children(
            key_moves, pool, relatives, moves, self.list_moves(types), types, space
        )
        index, has_leader = jnp.arange(size, dtype=jnp.int32), old.is_leader.any()
        is_pending = index < old.pending_count
        is_moved, scout = has_leader & ~is_pending, old.scout
        if scout:
            share = pareto_moves.compute_dense_share(moves, self.list_moves(types))
            probability = jnp.where(is_moved[0], pareto_scout.compute_scout_probability(share), 0)
            samples, scout = _sample_scout(key_scout, scout, pool[0], context, probability)
            count = len(samples)
            rows = rows.at[:count].set(jnp.where(scout.is_active, samples, rows[:count]))
            is_moved &= ~(scout.is_active & (index < count))
        if (projection := old.projection) and (values := old.scores.constraints) is not None:
            known = ConstrainedRows(pool, values, old.is_leader & (old.scores.violation == 0))
            rows, projection = pareto_projection.project_children(
                key_repair, projection, context, rows, is_moved, moves.parents, known
            )
            is_moved &= ~projection.is_retried
        # While every evaluation has failed, the samples are a random walk through the space.
        rows = lax.cond(
            has_leader, lambda: rows, lambda: _sample_rows(key_samples, pool[0], size, context)
        )
        pending = take_rows(pool, jnp.minimum(len(pool) - old.pending_count + index, len(pool) - 1))
        rows, table = jnp.where(is_pending[:, None], pending, rows), old.table
        if types and table is not None:
            distinct, table = replace_duplicates(
                key_repair, rows, table, context.generation, types, space
            )
            rows = jnp.where(is_pending[:, None], rows, distinct)
        moves = moves._replace(indices=jnp.where(is_moved, moves.indices, -1))
        internal = old._replace(moves=moves, scout=scout, projection=projection, table=table)
        return Candidates(rows), state._replace(internal=internal)

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        if context.tracks_lineage:
            raise ValueError(
                "lineage=True cannot go with pareto, whose parents come from its whole archive."
            )
        state = _discard_void_scores(state)
        old, pool, children = state.internal, _get_pool(state), candidates.rows
        size, pool_size = len(children), len(pool)

        # The children come first, so that they win ties, and the search can cross plateaus.
        merged = VectorScores.from_scores(scores).append_rows(old.scores)
        fronts = rank_scores(merged)
        is_leader = find_leaders(merged, fronts)
        points = normalize_objectives(merged.objectives, is_leader)
        new = self._adapt_search(old, context, children, pool, merged, points, fronts)

        pending_count = jnp.maximum(old.pending_count - size, 0)
        index, count = jnp.arange(pool_size, dtype=jnp.int32), pool_size - pending_count
        rows = jnp.concatenate([children, pool])
        costs = self.compute_costs(points, rows, size + old.moves.parents)
        order = select_survivors(key, merged, fronts, count, costs)[:pool_size]
        order = materialize_on_cpu(jnp.where(index < count, order, size + index))
        new = new._replace(
            scores=merged.take_rows(order),
            points=take_rows(points, order),
            is_leader=take_rows(is_leader, order),
            pending_count=pending_count,
        )

        first = find_extremes(merged.objectives, is_leader)[0]
        child = jnp.minimum(first, size - 1)
        best = state.best.discard_scores(scores.violation is not None)
        best = best.update(take_rows(children, child), scores, child, rescore=False)
        best = select_tree((first < size) & is_leader[first], best, state.best)
        info = {
            "front_size": _count_solutions(new, self.archive_size),
            "improved": _hash_leaders(new) != _hash_leaders(old),
        }
        return _store_pool(state._replace(best=best), new, take_rows(rows, order)), info

    def get_solutions(self, state: StrategyState, context: StrategyContext) -> Solutions:
        """The first front, from the best in the first objective to the worst."""
        scores = _discard_void_scores(state).internal.scores
        is_valid = state.internal.is_leader & (scores.violation == 0)
        if self.archive_size is not None and self.archive_size < len(is_valid):
            key = random.wrap_key(jnp.zeros(2, jnp.uint32))
            is_valid = truncate_front(key, scores.objectives, is_valid, self.archive_size)
        order = jnp.lexsort(scores.objectives.T[::-1])
        members = state.population._replace(rows=take_rows(_get_pool(state), order))
        return Solutions(members, take_rows(scores.objectives, order), take_rows(is_valid, order))

    def _adapt_search(
        self,
        old: ParetoState,
        context: StrategyContext,
        children: Array,
        pool: Array,
        merged: VectorScores,
        points: Array,
        fronts: Array,
    ) -> ParetoState:
        """Update what proposes children. `merged`, `points` and `fronts` start with them."""
        size, types = len(children), context.spec.layout.types
        space = types.get_latent_space(context.space) if types else context.space
        credited = slice(-min(size, PARETO.max_credited_count), None)
        own, parents = jnp.arange(size, dtype=jnp.int32)[credited], old.moves.parents[credited]
        progress = _measure_progress(merged, points, old.is_leader, own, size + parents)
        ends = children[credited], take_rows(pool, parents)
        steps = jnp.subtract(*(map(types.convert_to_latent, ends) if types else ends))
        steps = steps / space.scale.reshape(1, -1)
        moves = pareto_moves.update_moves(old.moves, self.list_moves(types), progress, steps)
        if (scout := old.scout) is not None:
            count = 2 * len(scout.normals)
            violation = merged.violation
            is_below = (points[:count, None] < points[None, size:]).all(2)
            is_below = jnp.where(
                violation[None, size:] > 0,
                violation[:count, None] < violation[None, size:],
                is_below & (fronts[:count, None] == 0),
            )
            has_dominated = jnp.any(is_below & old.is_leader[None])
            scout = pareto_scout.update_scout(
                scout, points[:count], violation[:count], has_dominated, space
            )
        projection = old.projection and pareto_projection.update_projection(
            old.projection, context, children, jax.tree.map(lambda x: x[:size], merged), old.scores
        )
        return old._replace(moves=moves, scout=scout, projection=projection)


def _get_pool(state: StrategyState) -> Array:
    rows, reserve = state.population.rows, state.internal.reserve
    return rows if reserve is None else jnp.concatenate([rows, reserve])


def _store_pool(state: StrategyState, internal: ParetoState, rows: Array) -> StrategyState:
    size = len(state.fitness)
    objectives, _, constraints = jax.tree.map(lambda x: x[:size], internal.scores)
    return state._replace(
        population=state.population._replace(rows=rows[:size]),
        fitness=objectives[:, 0],
        objectives=objectives,
        constraints=constraints,
        internal=internal._replace(reserve=rows[size:] if len(rows) > size else None),
    )


def _discard_void_scores(state: StrategyState) -> StrategyState:
    """The whole pool is pending in a state that is not evaluated."""
    old, is_void = state.internal, ~state.is_evaluated
    internal = old._replace(
        scores=old.scores.discard_rows(is_void[None]),
        is_leader=old.is_leader & ~is_void,
        pending_count=jnp.where(is_void, len(old.is_leader), old.pending_count),
    )
    return state._replace(internal=internal)


def _sample_rows(
    key: Array, centre: Array, count: int, context: StrategyContext, fills_bounds: bool = True
) -> Array:
    sample = types.sample_rows if (types := context.spec.layout.types) else sample_population
    return sample(key, centre, count, context.space, fills_bounds)


def _sample_scout(
    key: Array, scout: ScoutState, centre: Array, context: StrategyContext, probability: Array
) -> tuple[Array, ScoutState]:
    types, space = context.spec.layout.types, context.space
    if not types:
        return pareto_scout.sample_scout(key, scout, centre, space, probability)
    latent_centre, latent_space = types.convert_to_latent(centre), types.get_latent_space(space)
    latent, scout = pareto_scout.sample_scout(key, scout, latent_centre, latent_space, probability)
    return types.round_rows(types.convert_from_latent(latent, centre[None]), space), scout


def _sample_relatives(key: Array, state: ParetoState, size: int) -> Relatives:
    """Failed and pending rows are at the end of the pool, and are never drawn."""
    trial_count = PARETO.neighbour_trial_count
    bits = materialize_on_cpu(random.bits(key, (6 + 2 * trial_count, size)))
    count = jnp.maximum(jnp.sum(state.scores.violation < jnp.inf, dtype=jnp.int32), 1)

    def sample_by_rank(bits: Array, power: float) -> Array:
        index = (random.uniform(bits) ** power * count.astype(jnp.float32)).astype(jnp.int32)
        return jnp.minimum(index, count - 1)

    objectives, share = state.scores.objectives, PARETO.extreme_share
    if objectives.shape[1] > 2:  # The worst leaders are other ones, and only they widen the front.
        objectives, share = jnp.concatenate([objectives, -objectives], 1), 2 * share
    extremes = find_extremes(objectives, state.is_leader)
    parents = jnp.where(
        random.bernoulli(bits[0], share),
        take_rows(extremes, random.sample_integers(bits[1], len(extremes))),
        sample_by_rank(bits[2], PARETO.rank_power),
    )
    parents, others = materialize_on_cpu((parents, random.sample_integers(bits[4:], count)))
    trials = others[2:].reshape(2, trial_count, size)
    offsets = (take_rows(x, trials) - take_rows(x, parents)[None, None] for x in state.points.T)
    distances = jnp.where(trials == parents[None, None], jnp.inf, sum(x * x for x in offsets))
    neighbours = jnp.take_along_axis(trials, distances.argmin(1, keepdims=True), 1, mode="clip")
    guides = sample_by_rank(bits[3], PARETO.guide_rank_power)
    return materialize_on_cpu(Relatives(parents, guides, neighbours[:, 0], others[:2]))


def _measure_progress(
    merged: VectorScores, points: Array, was_leader: Array, children: Array, parents: Array
) -> Progress:
    """`children` and `parents` index `merged`, which ends with the earlier pool."""
    own, earlier = take_rows(points, children), points[-len(was_leader) :]
    margins = (a[:, None] - b[None] for a, b in zip(earlier.T, own.T, strict=True))
    margins = jnp.where(was_leader[:, None], functools.reduce(jnp.maximum, margins), 1).min(0)
    child_scores, parent_scores = merged.take_rows(children), merged.take_rows(parents)
    is_feasible = child_scores.violation == 0
    dominates = jnp.all(child_scores.objectives <= parent_scores.objectives, 1) & is_feasible
    improvement = jnp.where(dominates, jnp.sum(take_rows(points, parents) - own, 1), 0)

    def compare_violations(reference: Array, gain: Array) -> Array:
        decrease = divide_or_zero(subtract_scores(reference, child_scores.violation), reference)
        return jnp.maximum(jnp.where(reference > 0, decrease.astype(gain.dtype), gain), 0)

    return Progress(
        compare_violations(
            merged.violation[-len(was_leader) :].min(), jnp.where(is_feasible, margins, 0)
        ),
        compare_violations(parent_scores.violation, improvement),
    )


def _count_solutions(state: ParetoState, archive_size: int | None) -> Array:
    count = jnp.sum(state.is_leader & (state.scores.violation == 0), dtype=jnp.int32)
    return count if archive_size is None else jnp.minimum(count, archive_size)


def _hash_leaders(state: ParetoState) -> Array:
    """It changes with the first front's scores, or with the lowest violation, not with order."""
    objectives, violation, _ = state.scores
    key = random.wrap_key(jnp.ones(2, jnp.uint32))

    def hash_rows(values: Array) -> Array:
        words = lax.bitcast_convert_type(values, jnp.uint32).reshape(len(values), -1)
        rows = random.sample_bits_at(key, words, jnp.arange(words.shape[1])[None])
        return random.sample_bits_at(key, rows.sum(1, dtype=jnp.uint32))

    hashes = jnp.where(state.is_leader & (violation == 0), hash_rows(objectives), 0)
    return hashes.sum(dtype=jnp.uint32) + hash_rows(violation.min(keepdims=True))[0]
