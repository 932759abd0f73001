"""The search of `guided_mutation` without a stored population, for `adaptive` on many genes.

Selection in that search only keeps the best member. So rows are indices, and the samples' offsets
are hashed once for the objective and again for the update.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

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
from jaxevo.distributions import guided_search, magnitudes
from jaxevo.distributions.gradient_estimation import compute_rank_weights
from jaxevo.distributions.guided_search import GuidedState, ScoredSamples
from jaxevo.encodings.samples import (
    ELITE,
    FIRST_PROBE,
    INJECTED,
    MEAN,
    POINT_COUNT,
    SECOND_PROBE,
    SampleBase,
    decode_genes,
)
from jaxevo.kernels import random, uniform_offsets
from jaxevo.kernels.population import select_tree
from jaxevo.operators import noise
from jaxevo.strategies.outages import has_information, restore_best_score


class GuidedStrategyState(NamedTuple):
    distribution: GuidedState
    best_failure_count: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GuidedStrategy(Strategy):
    """It needs `SampleEncoding`. Under rescoring, the population is the elite and more samples."""

    rescores_population = True

    def get_config(self) -> dict[str, Any]:
        return {"name": "guided"}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        rows = _create_parents(start.population_size)
        return self.reset_adaptation(StrategyState.create(start.members._replace(rows=rows)))

    def get_distribution(self, state: StrategyState, context: StrategyContext) -> Distribution:
        return guided_search.get_distribution(state.internal.distribution, context.space.scale)

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        distribution = guided_search.init_distribution(decode_genes(state.best_member))
        return state._replace(internal=GuidedStrategyState(distribution, jnp.int32(0)))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """The best member becomes the new base's elite. The first samples deviate by one scale."""
        distribution, size, space = state.internal.distribution, len(state.fitness), context.space
        mean, classes = distribution.mean, distribution.magnitudes
        sigma = jnp.where(state.is_evaluated, distribution.sigma, 1)
        deviation = sigma * guided_search.compute_scale(distribution, space.scale)
        points = [mean] * POINT_COUNT
        # The barrier lets the new base overwrite the old one, which XLA would otherwise copy.
        points[ELITE], deviation = lax.optimization_barrier(
            (decode_genes(state.best_member), deviation)
        )
        if guided_search.has_scale_probes(space.scale, size):
            offset = magnitudes.sample_probe_offset(keys[1], classes, mean, deviation, space)
            points[FIRST_PROBE], points[SECOND_PROBE] = mean + offset, mean + 2 * offset
        if injection is not None:
            points[INJECTED] = injection.row

        is_injected = None if injection is None else injection.is_active
        rows = _create_children(state, context, is_injected)
        parents = _create_parents(size) if context.spec.rescore else rows
        base = SampleBase(jax.random.key_data(keys[0]), jnp.stack(points), deviation)
        return Candidates(rows, is_injected), state._replace(
            population=Members(parents, base),
            fitness=jnp.full_like(state.fitness, jnp.inf),
            best=state.best._replace(row=jnp.full_like(state.best.row, ELITE)),
        )

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        """Under rescoring, the better of each parent and its child stays in the population."""
        (parents, base, _), (old, failure_count) = state.population, state.internal
        size, rescore, dtype = len(parents), context.spec.rescore, old.mean.dtype
        rows = _create_children(state, context, candidates.cache)  # `tell` cannot recover them.
        is_informative = has_information(state.best, scores) if rescore else state.is_evaluated
        if rescore:
            rows = jnp.concatenate([parents, rows])
            scores, failure_count = restore_best_score(state.best, scores, 0, failure_count)
        fitness, index = scores.fitness, jnp.argmin(scores.fitness)
        best = state.best.update(rows[index], scores, index, rescore)

        elite_score = fitness[0] if rescore else state.best.fitness
        is_sample = rows[:, 0] >= POINT_COUNT
        ranked = jnp.where(is_sample | (rows[:, 0] == MEAN), fitness, jnp.inf)
        ranks, factor = compute_rank_weights(ranked, dtype)
        direction = uniform_offsets.sum_offsets(
            random.wrap_key(base.key), rows[:, 0], jnp.where(is_sample, ranks, 0), base.deviation
        )
        has_probes = guided_search.has_scale_probes(context.space.scale, size)
        sampled = ScoredSamples(
            scores=ranked,
            direction=factor * direction,
            deviation=base.deviation,
            undamped_deviation=base.deviation,
            mean_score=fitness[-size],
            elite_score=elite_score,
            lowest_score=fitness[index] if rescore else best.fitness,
            best=decode_genes(Members(best.row, base)),
            is_noisy=noise.have_scores_changed(state.best.fitness, elite_score, dtype),
            probe_scores=fitness[-2:] if has_probes else None,
        )
        remaining = noise.get_remaining_fraction(context, dtype)
        new = guided_search.update_distribution(old, sampled, context.space, remaining)
        internal = GuidedStrategyState(select_tree(is_informative, new, old), failure_count)

        if rescore:
            is_child = fitness[size:] < fitness[:size]
            rows = jnp.where(is_child[:, None], rows[size:], parents)
            fitness = jnp.minimum(fitness[size:], fitness[:size])
        state = state._replace(population=Members(rows, base), fitness=fitness, best=best)
        info = {"sigma": old.sigma, "learning_rate": old.learning_rate}
        return state._replace(internal=internal), info


def _create_rows(size: int, first_sample: int, points: dict[int, tuple[int, ArrayLike]]) -> Array:
    """Consecutive samples, except that `points` maps a member to a point and whether it is that."""
    member = jnp.arange(size, dtype=jnp.int32)[:, None]
    rows = POINT_COUNT + first_sample + member
    for index, (point, is_active) in points.items():
        rows = jnp.where((member == index) & is_active, point, rows)
    return rows


def _create_parents(size: int) -> Array:
    return _create_rows(size, 0, {0: (ELITE, True)})


def _create_children(
    state: StrategyState, context: StrategyContext, is_injected: Array | None
) -> Array:
    """The mean is first, any injected member follows, and the scale probes are last."""
    size = len(state.fitness)
    points: dict[int, tuple[int, ArrayLike]] = {0: (MEAN, True)}
    if is_injected is not None:
        points[1] = INJECTED, is_injected
    if guided_search.has_scale_probes(context.space.scale, size):
        is_active = state.internal.distribution.magnitudes.probed_class > 0
        points |= {size - 2: (FIRST_PROBE, is_active), size - 1: (SECOND_PROBE, is_active)}
    return _create_rows(size, size * context.spec.rescore, points)
