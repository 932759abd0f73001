"""The state and the update of a guided search, which moves one mean along a rank gradient.

`guided_mutation` and `GuidedStrategy` both run it. docs/adaptive.md has all equations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxevo.core.contracts import Distribution
from jaxevo.core.search_space import SearchSpace, clip
from jaxevo.distributions import gradient_estimation as gradients
from jaxevo.distributions import magnitudes, step_size
from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.kernels.population import materialize_on_cpu, select_tree

type Guide = optax.GradientTransformation | None


class GuidedState(NamedTuple):
    mean: Array  # (D,)
    sigma: Array  # the samples' standard deviation, in scales
    block_scales: Array  # a factor of sigma for each block of genes
    learning_rate: Array  # the mean's step per unit of the descent direction
    stagnation_count: Array  # generations without an improvement, or -1 before the first scores
    guide: optax.OptState
    scale_factor: Array  # of all scales: it absorbs the part of sigma that exceeds 1
    magnitudes: magnitudes.MagnitudeState
    has_plateaus: Array  # whether samples have tied with the mean since sigma was last reset


class ScoredSamples(NamedTuple):
    """What the update needs of one generation."""

    scores: Array  # of the mean and the samples, and inf for any other member
    direction: Array  # (D,), the samples' offsets, weighted by their standardized ranks
    deviation: Array  # (D,), of the samples
    undamped_deviation: Array  # (D,), as it would be far from all bounds
    mean_score: Array
    elite_score: Array  # of the best member before this generation
    lowest_score: Array  # of all members, including the elite
    best: Array  # (D,), the member with that score
    is_noisy: Array
    probe_scores: Array | None  # (2,), or None without scale probes
    bound_offset: Array | None = None  # (D,), the sum over the successful bound probes


def _create_momentum() -> optax.GradientTransformation:
    return optax.sgd(GUIDED.momentum_gain, GUIDED.momentum)


def init_distribution(mean: Array, guide: Guide = None) -> GuidedState:
    return GuidedState(
        mean=mean,
        sigma=jnp.array(GUIDED.initial_sigma, mean.dtype),
        block_scales=jnp.ones(-(-mean.size // GUIDED.block_size), mean.dtype),
        learning_rate=jnp.array(GUIDED.initial_learning_rate, mean.dtype),
        stagnation_count=jnp.int32(-1),
        guide=(guide or _create_momentum()).init(mean),
        scale_factor=jnp.ones((), mean.dtype),
        magnitudes=magnitudes.init_magnitudes(mean.dtype),
        has_plateaus=jnp.array(False),
    )


def has_scale_probes(scale: Array, mutant_count: int) -> bool:
    return scale.ndim > 0 and mutant_count >= GUIDED.scale_probe_mutants


def compute_scale(state: GuidedState, scale: Array) -> Array:
    """Return each gene's `scale` after all corrections."""
    scale = state.scale_factor * magnitudes.correct_scale(state.magnitudes, scale)
    block_scales = jnp.repeat(state.block_scales, GUIDED.block_size)[: state.mean.size]
    return materialize_on_cpu(scale * block_scales)


def get_distribution(state: GuidedState, scale: Array) -> Distribution:
    """That of the samples far from all bounds. The first ones deviate by one scale."""
    sigma = jnp.where(state.stagnation_count < 0, 1, state.sigma)
    info = {"step_size": sigma * state.scale_factor}
    return Distribution(state.mean, sigma * compute_scale(state, scale), info=info)


def update_distribution(
    state: GuidedState,
    sampled: ScoredSamples,
    space: SearchSpace,
    remaining: Array,
    guide: Guide = None,
) -> GuidedState:
    """`remaining` is the unspent fraction of the budget. The first update only sets the mean."""
    direction, mean_score, is_noisy = sampled.direction, sampled.mean_score, sampled.is_noisy
    dtype = state.mean.dtype
    stats = step_size.compute_statistics(
        sampled.scores, mean_score, sampled.elite_score, state.has_plateaus, is_noisy, dtype
    )
    velocity = optax.tree.get(state.guide, "trace") if guide is None else jnp.zeros_like(direction)
    sums = gradients.sum_blocks(direction, velocity, sampled.deviation)

    if guide is None:
        step, guide_state = _apply_momentum(direction, state, stats)
        agreement, trend = gradients.compare_with_velocity(sums, direction.size)
        trend = jnp.where(is_noisy, 0, trend)  # The short steps under noise always leave a trend.
        rate = step_size.update_learning_rate(state.learning_rate, stats, agreement, remaining)
    else:
        gradient = gradients.compute_unit_gradient(direction, sampled.undamped_deviation)
        value = jnp.where(jnp.isfinite(mean_score), mean_score, sampled.lowest_score)
        step, guide_state = _apply_guide(guide, gradient, state, value.astype(dtype))
        rate, agreement, trend = state.learning_rate, None, 0
    mean, best = state.mean + jnp.asarray(step, dtype), sampled.best
    if sampled.bound_offset is not None:
        mean += sampled.bound_offset
    mean = clip(mean, space.lower, space.upper)

    has_improved = sampled.lowest_score < sampled.elite_score
    stagnation_count = jnp.where(has_improved, 0, state.stagnation_count + 1)
    is_progressing = stagnation_count < GUIDED.stagnation_limit
    sigma = step_size.update_sigma(state.sigma, stats, agreement, remaining, mean.size)
    sigma = step_size.clip_sigma(sigma, space.scale.max(), state.scale_factor, is_noisy)
    sigma = jnp.where(is_progressing, sigma, GUIDED.initial_sigma)
    # An improvement with sigma above 1 shows that the initial values understate all scales.
    growth = jnp.where(has_improved, jnp.maximum(sigma, 1), 1)

    classes = state.magnitudes
    if sampled.probe_scores is not None:
        probed = jnp.append(mean_score, sampled.probe_scores)
        classes = magnitudes.update_magnitudes(classes, space.scale, probed, stats.spread / 2)
    block_scales = gradients.update_block_scales(state.block_scales, sums, trend)
    updated = GuidedState(
        mean=jnp.where(stats.has_diverged | ~jnp.isfinite(mean), best, mean),
        sigma=sigma / growth,
        block_scales=block_scales,
        learning_rate=rate,
        stagnation_count=stagnation_count % GUIDED.stagnation_limit,
        guide=guide_state,
        scale_factor=state.scale_factor * growth,
        magnitudes=classes,
        has_plateaus=stats.has_plateaus & is_progressing & (growth == 1),
    )
    initial = state._replace(mean=best, stagnation_count=jnp.int32(0))
    return select_tree(state.stagnation_count < 0, initial, updated)


def _apply_momentum(
    direction: Array, state: GuidedState, stats: step_size.FitnessStatistics
) -> tuple[optax.Updates, optax.OptState]:
    # With too large a sigma the ranks show curvature rather than slope, so they get less weight.
    weight = jnp.minimum(stats.success_rate / stats.target_success_rate, 1)
    weight = jnp.where(stats.has_plateaus, 1, weight) / (1 + stats.sample_count / direction.size)
    momentum = _create_momentum()
    step, updated = momentum.update(state.learning_rate * weight * direction, state.guide)
    return step, select_tree(stats.has_diverged, momentum.init(direction), updated)


def _apply_guide(
    guide: optax.GradientTransformation, gradient: Array, state: GuidedState, value: Array
) -> tuple[optax.Updates, optax.OptState]:
    """Return the guide's step and state. It skips a generation in which every member failed."""
    update, is_valid = optax.with_extra_args_support(guide).update, jnp.isfinite(value)
    value = jnp.where(is_valid, value, 0)
    try:
        with jax.numpy_dtype_promotion("standard"):  # which optax's optimizers rely on
            step, updated = update(gradient, state.guide, state.mean, value=value)
    except TypeError as error:
        raise TypeError(
            "guide must work with update(gradient, state, params, value=score). A transformation "
            f"that needs more, such as a line search, cannot be a guide. It raised: {error}"
        ) from error
    return jnp.where(is_valid, jnp.asarray(step), 0), select_tree(is_valid, updated, state.guide)
