"""Selections: Algorithm 6, and two baselines."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxevo.common import validation
from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import reduce_jointly
from jaxevo.operators.base import Operator, Outcome, Survivors
from jaxevo.operators.config import record_config
from jaxevo.operators.distance import DISTANCES
from jaxevo.operators.tournaments import tournaments

type Distance = Literal["pairwise", "nearest", "best"]


def improvement_rate(parent_fitness: Array, child_fitness: Array, step: Array) -> Array:
    """Eq. 16: the improvement per unit of distance, or 0 if `step` is 0 or either score failed."""
    is_known = jnp.isfinite(parent_fitness) & jnp.isfinite(child_fitness)
    is_known &= (step > 0) & jnp.isfinite(step)
    improvement = jnp.where(is_known, parent_fitness, 0) - jnp.where(is_known, child_fitness, 0)
    return improvement / jnp.where(is_known, step, 1).astype(child_fitness.dtype)


def weighted_fitness(fitness: Array, distance: Array, alpha: Array) -> Array:
    """Eq. 19: low for a member that is fit and far from the others, and inf for a failed one."""
    is_valid, distance = jnp.isfinite(fitness), distance.astype(fitness.dtype)
    # Both ranges must be finite, also where the squares behind a distance have overflowed.
    fitness, distance = fitness / 2, jnp.fmin(distance, jnp.finfo(distance.dtype).max)
    signed = [jnp.where(is_valid, x, jnp.inf) for x in (fitness, -fitness, distance, -distance)]
    extremes = reduce_jointly(signed, lax.min, jnp.inf, 0)

    def normalize(values: Array, low: Array, minus_high: Array) -> Array:
        has_range = -minus_high > low
        low, high = jnp.where(has_range, low, 0), jnp.where(has_range, -minus_high, 1)
        return (jnp.where(has_range & is_valid, values, low) - low) / (high - low)

    fitness_term = normalize(fitness, extremes[0], extremes[1])
    crowding_term = normalize(-distance, extremes[3], extremes[2])
    return jnp.where(is_valid, alpha * fitness_term + (1 - alpha) * crowding_term, jnp.inf)


def draw_quotas(key: Array, size: int) -> tuple[Array, Array, Array]:
    """Line 11: the number of survivors by fitness, by diversity and by improvement rate."""
    k1 = 1 + random.sample_integers(random.sample_bits_at(key, 0), size)
    k2 = jnp.minimum(
        1 + random.sample_integers(random.sample_bits_at(key, 1), size - k1), size - k1
    )
    return k1, k2, size - k1 - k2


@record_config
def tri_criterion_selection(distance: Distance = "pairwise") -> Operator:
    """Algorithm 6: survivors by fitness, by diversity and by improvement rate.

    Args:
        distance: The definition of Eq. 18: to all other members, to the nearest, or to the best.
    """
    validation.check_choice("distance", distance, DISTANCES)
    return Operator(Partial(_select_tri_criterion, DISTANCES[distance]))


def _select_tri_criterion(
    get_distance: Callable[[Outcome], Array], key: Array, outcome: Outcome, state: Any
) -> tuple[Survivors, Any]:
    key_quotas, key_alpha, key_pairs = random.split(key, 3)
    fitness, size = outcome.fitness, len(outcome.parents)

    improvement = jnp.pad(outcome.improvement, (size, 0))  # lines 2 to 5
    distance = lax.optimization_barrier(get_distance(outcome))  # lines 8 to 10
    k1, k2, k3 = draw_quotas(key_quotas, size)  # line 11

    pool_index = ranking.index_unselected(fitness, k1)  # line 7 and the fitness criterion
    by_fitness = pool_index < 0

    noise = random.normal(random.bits(key_alpha, (2 * size,)), fitness.dtype)
    alpha = jnp.clip(0.9 + 0.05 * noise, 0.8, 1)  # lines 13 and 14
    costs = (
        weighted_fitness(fitness, distance, alpha),  # line 15; Eq. 20 takes the lower
        jnp.where(jnp.isfinite(fitness), -improvement, jnp.inf),  # Eq. 21 takes the higher rate
    )
    by_diversity, by_rate = tournaments(key_pairs, pool_index, 2 * size - k1, costs, (k2, k3))
    return Survivors(by_fitness | by_diversity | by_rate, {"k1": k1, "k2": k2, "k3": k3}), state


@record_config
def truncation() -> Operator:
    """Keep the best N of the parents and the children."""
    return Operator(_select_fittest)


def _select_fittest(key: Array, outcome: Outcome, state: Any) -> tuple[Array, Any]:
    return ranking.index_unselected(outcome.fitness, jnp.int32(len(outcome.parents))) < 0, state


@record_config
def keep_offspring() -> Operator:
    """Algorithm 3, line 24: the children replace their parents."""
    return Operator(_select_children)


def _select_children(key: Array, outcome: Outcome, state: Any) -> tuple[Array, Any]:
    return jnp.arange(outcome.fitness.size) >= len(outcome.parents), state


@record_config
def selection_from(function: Callable[[Array, Outcome], Array]) -> Operator:
    """A selection from `function(key, outcome)`, which returns N indices into the 2N members."""
    return Operator(Partial(_call_selection, function))


def _call_selection(
    function: Callable[..., Array], key: Array, outcome: Outcome, state: Any
) -> tuple[Array, Any]:
    return function(key, outcome), state
