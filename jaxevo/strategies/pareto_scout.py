"""The scout of a Pareto search: restarted runs of CMA-ES on randomly weighted sums.

The moves recombine an elitist pool, so they refine the basins that it has found. The scout is not
elitist, learns a full covariance, and starts each run anew. Its samples compete for the pool.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import SearchSpace, clip, sample_population
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import compute_max_step, divide_or_zero
from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree


@dataclasses.dataclass(frozen=True)
class ScoutConfig:
    """Tuned on the problems that benchmarks/pareto.py lists for tuning."""

    share: float = 1 / 3  # of a generation's children
    size_range: tuple[int, int] = (4, 64)  # samples. A smaller population has no scout.
    tolerance: float = 0.03  # the geometric mean of the deviations that ends a run, per scale
    max_generations_per_gene: int = 100
    min_weight: float = 0.3  # added to a uniform one
    accumulation_factor: float = 1.5  # see `CmaState`
    dense_share_range: tuple[float, float] = (0.2, 0.4)  # see `compute_scout_probability`
    min_activity: float = 0.125


SCOUT = ScoutConfig()


class ScoutState(NamedTuple):
    distribution: cma.CmaState
    normals: Array  # of the latest samples
    weights: Array  # (M,)
    age: Array  # generations of this run; 0 if it has yet to start
    run_count: Array
    activity: Array  # a factor of the probability that it samples in a generation
    is_active: Array
    has_contributed: Array  # whether a sample of this run has dominated a leader


def count_scout_samples(population_size: int, gene_count: int) -> int:
    """An even number, or 0 for no scout."""
    count = min(2 * int(SCOUT.share * population_size / 2), SCOUT.size_range[1])
    return (
        count if count >= SCOUT.size_range[0] and gene_count <= COVARIANCE.max_default_genes else 0
    )


def compute_scout_probability(dense_share: Array) -> Array:
    """Where only moves of single genes succeed, the scout would cost more than it finds."""
    low, high = SCOUT.dense_share_range
    return jnp.clip((dense_share - low) / (high - low), SCOUT.min_activity, 1)


def init_scout(row: Array, sample_count: int, objective_count: int) -> ScoutState:
    distribution = cma.init_distribution(
        row, jnp.ones_like(row), jnp.asarray(SCOUT.accumulation_factor, row.dtype)
    )
    normals = jnp.zeros((sample_count // 2, row.size), row.dtype)
    weights, zero, false = jnp.ones(objective_count, jnp.float32), jnp.int32(0), jnp.array(False)
    return ScoutState(distribution, normals, weights, zero, zero, jnp.float32(1), false, false)


def sample_scout(
    key: Array, state: ScoutState, centre: Array, space: SearchSpace, probability: Array
) -> tuple[Array, ScoutState]:
    """Samples within the bounds. They count only if the new state `is_active`.

    The first run starts at `centre` with equal weights, and each later one at a random sample.
    """
    key_start, key_weights, key_normals = random.split(key, 3)
    draws = random.uniform(random.bits(key_weights, (state.weights.size + 1,)))
    is_first = state.run_count == 0
    start = jnp.where(is_first, centre, sample_population(key_start, centre, 1, space, True)[0])
    scale = jnp.broadcast_to(space.scale, centre.shape)
    fresh = (
        cma.init_distribution(start, scale, state.distribution.accumulation_factor),
        jnp.where(is_first, 1, SCOUT.min_weight + draws[1:]),
    )
    distribution, weights = select_tree(state.age == 0, fresh, (state.distribution, state.weights))
    count = len(state.normals)
    normals = cma.sample_normals(key_normals, count, centre, count <= centre.size)
    state = state._replace(
        distribution=distribution,
        normals=normals,
        weights=weights,
        is_active=draws[0] < probability * state.activity,
    )
    return clip(cma.transform_normals(distribution, normals, 2 * count), *space[1:]), state


def update_scout(
    state: ScoutState, points: Array, violation: Array, has_dominated: Array, space: SearchSpace
) -> ScoutState:
    """Learn from the samples' normalized objectives, `points`, and end a run that has converged.

    `has_dominated` says whether a sample has dominated a leader, which prolongs the run. A run in
    which none ever does halves the activity, and any other restores it.
    """
    old, is_scored = state.distribution, violation < jnp.inf
    values = jnp.sum(points * state.weights[None], 1)
    # Clipped samples have equal scores, so a penalty keeps the mean near the bounds.
    samples = cma.transform_normals(old, state.normals, len(points))
    excess = divide_or_zero(samples - clip(samples, *space[1:]), old.deviation[None])
    spread = jnp.nan_to_num(jnp.std(values, where=is_scored))
    values += spread * jnp.mean(excess**2, 1).astype(values.dtype)
    ranks = jnp.argsort(jnp.lexsort((values, violation)))
    new = cma.update_distribution(old, state.normals, ranks, jnp.array(False))

    has_contributed = state.has_contributed | has_dominated
    is_finished = (
        jnp.log(new.deviation / space.scale).mean() < jnp.log(SCOUT.tolerance)
    ) & ~has_dominated
    is_finished |= state.age >= SCOUT.max_generations_per_gene * old.mean.size
    is_finished |= ~jnp.all(new.deviation < compute_max_step(space.scale))
    activity = jnp.where(has_contributed, 1, jnp.maximum(state.activity / 2, SCOUT.min_activity))
    updated = state._replace(
        distribution=new,
        age=jnp.where(is_finished, 0, state.age + 1),
        run_count=state.run_count + is_finished.astype(jnp.int32),
        activity=jnp.where(is_finished, activity, state.activity),
        has_contributed=has_contributed & ~is_finished,
    )
    return select_tree(state.is_active, updated, state)
