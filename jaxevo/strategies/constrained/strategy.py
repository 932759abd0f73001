"""The wrapper that gives a strategy merits in place of scores, and keeps the best feasible member.

The outer state has the raw scores, so the stored members get new merits with each new weight.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import (
    Candidates,
    Distribution,
    Info,
    Injection,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.gene_types import GeneTypes
from jaxevo.distributions.cma import CmaState
from jaxevo.distributions.guided_search import GuidedState
from jaxevo.kernels.population import select_merged_row, select_tree, take_rows
from jaxevo.operators import noise
from jaxevo.operators.restarts import (
    count_restarts,
    is_searching_coordinates,
    prevent_backtracking,
    record_improvement,
    shift_records,
)
from jaxevo.strategies.constrained.dual_ascent import DualAscent, DualWeights
from jaxevo.strategies.constrained.lagrangian import AugmentedLagrangian
from jaxevo.strategies.constrained.merit import Generation, Merit, RawScores
from jaxevo.strategies.constrained.penalty import AdaptivePenalty, PenaltyWeights
from jaxevo.strategies.constrained.progress import ProgressState
from jaxevo.strategies.constrained.state import (
    ConstrainedState,
    convert_scores,
    discard_raw_scores,
    get_inner_state,
    get_raw_scores,
    store_inner_state,
    store_raw_scores,
)
from jaxevo.strategies.discrete import DiscreteStrategy
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.mirrored import MirroredState, MirroredStrategy

COVARIANCE_MERIT = AugmentedLagrangian(curvature=2.0, has_restarts=True)
# Without a covariance, a stiff penalty would shorten the steps in every direction.
GRADIENT_MERIT = AugmentedLagrangian(curvature=0.1, has_restarts=False, min_unit_ratio=0.01)
MIXED_MERIT = DualAscent()
ELITIST_MERIT = AdaptivePenalty()

# A phase that finds no better member in this many generations may be chasing the weights.
_MIN_PHASE_TIMEOUT, _PHASE_TIMEOUT_PER_GENE = 100, 10
_MAX_AGE = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstrainedStrategy(Strategy):
    inner: Strategy
    handles_violation = True

    @property
    def rescores_population(self) -> bool:  # pyright: ignore
        return self.inner.rescores_population

    @property
    def _has_parents(self) -> bool:
        """Whether the population holds earlier candidates, and not only new samples."""
        return isinstance(self.inner, GeneticStrategy | DiscreteStrategy)

    def get_config(self) -> dict[str, Any]:
        return {"name": "constrained", "strategy": self.inner.get_config()}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        state, spec = self.inner.init_state(key, start, context), context.spec
        fitness = state.fitness
        constraints = jnp.full((len(fitness), spec.constraint_count), jnp.inf, fitness.dtype)
        merit = _choose_merit(spec.layout.types, state.internal)
        internal = ConstrainedState(
            inner=state.internal,
            merits=fitness,
            leader=state.best._replace(shared=None),
            leader_scores=RawScores(fitness[:1], constraints[:1]),
            weights=merit.init_weights(spec.constraint_count, fitness.dtype),
            progress=ProgressState.create(spec.constraint_count, fitness.dtype),
        )
        # The base of an encoding moves with the leader, so the best member needs its own copy.
        has_fixed_base = spec.encoding.has_genes and spec.encoding.is_dense
        best = state.best._replace(shared=None if has_fixed_base else state.population.shared)
        return state._replace(best=best, internal=internal, constraints=constraints)

    def get_distribution(
        self, state: StrategyState, context: StrategyContext
    ) -> Distribution | None:
        return self.inner.get_distribution(get_inner_state(state), context)

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        state, count = convert_scores(state), get_raw_scores(state).constraints.shape[-1]
        inner = self.inner.reset_adaptation(get_inner_state(state))
        weights = _get_merit(state).init_weights(count, state.fitness.dtype)
        progress = ProgressState.create(count, state.fitness.dtype)
        return store_inner_state(state, inner, weights=weights, progress=progress)

    def replace_scores(
        self, state: StrategyState, context: StrategyContext, scores: Scores, best_scores: Scores
    ) -> StrategyState:
        raw = RawScores.from_scores(scores)
        merits = _get_merit(state).compute_parent_merits(state.internal.weights, raw)
        inner_scores = Scores(merits, {}), Scores(jnp.full_like(merits[:1], jnp.inf), {})
        inner = self.inner.replace_scores(get_inner_state(state), context, *inner_scores)
        leader_scores = raw.take_rows(jnp.argmin(merits)[None])
        progress = ProgressState.create(raw.constraints.shape[-1], raw.fitness.dtype)
        state = store_inner_state(state, inner, leader_scores=leader_scores, progress=progress)
        return state.replace_scores(scores, best_scores)

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        inner = get_inner_state(state)
        candidates, inner = self.inner.propose_candidates(keys, inner, context, injection)
        is_replaced = jnp.isinf(inner.fitness)
        return candidates, discard_raw_scores(store_inner_state(state, inner), is_replaced)

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        merged = RawScores.from_scores(scores)  # of the N parents and then their N children
        if context.spec.group_count == 1:
            merged = jax.tree.map(lambda *x: jnp.concatenate(x), get_raw_scores(state), merged)
        state = self._update_best(state, context, candidates, scores)
        state, merits = self._update_weights(state, context, merged)
        merits, before = merits[-len(scores.fitness) :], get_inner_state(state)

        tracked = context._replace(tracks_lineage=context.tracks_lineage or self._has_parents)
        after, info = self.inner.update_state(key, before, tracked, candidates, Scores(merits, {}))
        survivors = (
            info["survivors"] if "survivors" in info else _find_survivors(before, after, context)
        )
        is_leader_new = (after.best.fitness != before.best.fitness) | context.spec.rescore
        leader_scores = RawScores.from_scores(scores).take_rows(jnp.argmin(merits)[None])
        leader_scores = select_tree(is_leader_new, leader_scores, state.internal.leader_scores)
        state = store_inner_state(state, after, leader_scores=leader_scores)

        info = {x: value for x, value in info.items() if x != "survivors" or context.tracks_lineage}
        info["feasible_fraction"] = jnp.mean(scores.violation == 0, dtype=jnp.float32)
        return store_raw_scores(state, merged.take_rows(survivors)), info

    def _update_best(
        self, state: StrategyState, context: StrategyContext, candidates: Candidates, scores: Scores
    ) -> StrategyState:
        """The best member may have left the population, so only noise makes its score obsolete."""
        index, (parents, shared, _) = scores.find_best_index(), state.population
        raw, is_noisy = RawScores.from_scores(scores), jnp.array(context.spec.rescore)
        if context.spec.rescore and isinstance(self.inner, MirroredStrategy):
            index = jnp.where(raw.is_feasible[0], 0, index)  # the mean, and no lucky draw
        if context.spec.rescore and self._has_parents:
            rescored, dtype = scores.fitness[: len(parents)], context.spec.layout.dtype
            is_changed = noise.have_scores_changed(state.fitness, rescored, dtype)
            is_noisy = jnp.any(is_changed & jnp.isfinite(rescored))
        if context.spec.group_count == 2:
            row = select_merged_row(parents, candidates.rows, index)
        else:
            row = take_rows(candidates.rows, index)
        best = state.best.update(row, scores, index, is_noisy, shared)
        progress = state.internal.progress.update(raw)
        inner = record_improvement(
            state.internal.inner, (progress.stagnation_count == 0) & ~is_noisy
        )
        return state._replace(
            best=best, internal=state.internal._replace(inner=inner, progress=progress)
        )

    def _update_weights(
        self, state: StrategyState, context: StrategyContext, merged: RawScores
    ) -> tuple[StrategyState, Array]:
        """The state with new weights in every merit that it stores, and the merits of `merged`."""
        merit, own, size = _get_merit(state), state.internal, len(state.fitness)
        parents, children = (
            jax.tree.map(lambda x: x[:size], merged),
            jax.tree.map(lambda x: x[size:], merged),
        )
        mutants = getattr(own.inner, "mutants", None)
        samples = children if mutants is None else children.take_rows(mutants)
        known = parents if self._has_parents else own.leader_scores
        counts = context.generation, own.progress.stagnation_count, count_restarts(own.inner)
        generation = Generation(known, samples, *counts, context.progress, context.spec.gene_count)
        # Coordinate steps have no distribution to measure, and compete as parents do.
        is_elitist = is_searching_coordinates(own.inner) & merit.has_restarts
        is_measured = jnp.isfinite(samples.fitness).any() & ~is_elitist
        weights = select_tree(
            is_measured, merit.update_weights(own.weights, generation), own.weights
        )

        stored = get_raw_scores(state)
        new, old = (
            (merit.compute_merits(x, samples), merit.compute_parent_merits(x, stored))
            for x in (weights, own.weights)
        )
        timeout = min(
            _MIN_PHASE_TIMEOUT + _PHASE_TIMEOUT_PER_GENE * context.spec.gene_count, _MAX_AGE
        )
        max_age = jnp.where(own.progress.stagnation_count < timeout, _MAX_AGE, timeout)
        leader_merit = merit.compute_parent_merits(weights, own.leader_scores)[0]
        # A start on many boundaries has a lower merit than all samples, at any step size.
        has_lower_fitness = samples.fitness.min() < own.leader_scores.fitness[0]
        inner = prevent_backtracking(own.inner, has_lower_fitness)
        own = own._replace(
            inner=shift_records(inner, new, old, max_age),
            merits=new[1],
            leader=own.leader._replace(fitness=leader_merit),
            weights=weights,
        )
        parts = (
            merit.compute_parent_merits(weights, parents),
            merit.compute_merits(weights, children),
        )
        merits = jnp.where(
            is_elitist, merit.compute_parent_merits(weights, merged), jnp.concatenate(parts)
        )
        return state._replace(internal=own), merits


def _choose_merit(types: GeneTypes | None, inner: PyTree) -> Merit:
    """The Lagrangian's margin vanishes only with steps that shrink, in genes that are all real."""
    has_covariance = _has_node(inner, CmaState)
    if types and not types.is_real:
        return MIXED_MERIT if has_covariance and types.get_segments("real") else ELITIST_MERIT
    if has_covariance:
        return COVARIANCE_MERIT
    return GRADIENT_MERIT if _has_node(inner, GuidedState | MirroredState) else ELITIST_MERIT


def _get_merit(state: StrategyState) -> Merit:
    match state.internal.weights:
        case PenaltyWeights():
            return ELITIST_MERIT
        case DualWeights():
            return MIXED_MERIT
    return _choose_merit(None, state.internal.inner)


def _has_node(tree: PyTree, node_type: Any) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, node_type))
    return any(isinstance(node, node_type) for node in nodes)


def _find_survivors(before: StrategyState, after: StrategyState, context: StrategyContext) -> Array:
    """For a strategy that reports none: each member is its child, or else a rescored parent."""
    size = len(before.fitness)
    is_equal = (before.population.rows == after.population.rows).reshape(size, -1).all(1)
    return jnp.arange(size) + jnp.where(is_equal & (context.spec.group_count == 2), 0, size)
