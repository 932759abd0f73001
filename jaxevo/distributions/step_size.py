"""Adapt sigma and the learning rate of a gradient-estimating search from one generation."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.distributions.numerics import compute_max_step, divide_or_zero, subtract_scores
from jaxevo.kernels.population import sum_and_minimize

_MIN_SIGMA, _MAX_SIGMA = 1e-30, 1e36  # within the range of float32


class FitnessStatistics(NamedTuple):
    sample_count: Array  # of the samples that did not fail
    spread: Array  # the samples' average score minus their lowest: about two standard deviations
    success_rate: Array  # the fraction of samples that score no worse than the mean
    target_success_rate: Array
    has_diverged: Array  # whether the elite scores far lower than the distribution
    has_plateaus: Array
    is_flat: Array  # whether all samples tie, up to rounding
    is_too_wide: Array  # whether all samples are far worse than the mean
    is_noisy: Array


def compute_statistics(
    scores: Array,
    mean_score: Array,
    elite_score: Array,
    had_plateaus: Array,
    is_noisy: Array,
    dtype: DTypeLike,
) -> FitnessStatistics:
    """Summarize `scores`, which include `mean_score`. Those that are inf are ignored."""
    is_finite = jnp.isfinite(scores)
    flags = is_finite, scores <= mean_score, is_finite & (scores == mean_score)
    # XLA refuses one reduction of floats with different precisions.
    *counts, lowest = sum_and_minimize([x.astype(scores.dtype) for x in flags], scores)
    count, no_worse_count, equal_count = (x.astype(dtype) for x in counts)
    target = jnp.where(is_noisy, GUIDED.noisy_success_rate, GUIDED.success_rate).astype(dtype)
    # A tie is a success, so the distribution widens where rounding hides its offsets.
    success = (no_worse_count - 1) / jnp.maximum(count - 1, 1)
    success = jnp.where(jnp.isfinite(mean_score), success, jnp.where(count > 0, target, 0))

    divisor = jnp.maximum(count, 1).astype(scores.dtype)
    excess = jnp.where(is_finite, subtract_scores(scores, lowest), 0)
    spread, gap = sum_and_minimize([excess / divisor], jnp.where(excess > 0, excess, jnp.inf))
    rounding_error = GUIDED.flat_tolerance * jnp.finfo(scores.dtype).eps * abs(lowest)

    tie_count = equal_count - 1
    has_ties = (tie_count > jnp.maximum(GUIDED.plateau_tie_fraction * count, 1)) & (spread > 0)
    has_plateaus = (had_plateaus | has_ties) & ~is_noisy

    mean_excess = jnp.where(jnp.isfinite(mean_score), subtract_scores(mean_score, lowest), 0)
    margin = jnp.maximum(mean_excess, spread * GUIDED.small_sample_count / divisor)
    # Samples that span several plateaus are all worse than their mean, so only its score counts.
    has_diverged = jnp.where(
        has_plateaus,
        subtract_scores(mean_score, elite_score) > GUIDED.plateau_margin * spread,
        subtract_scores(lowest, elite_score) > margin,
    )
    is_flat = (spread <= rounding_error) & (count >= GUIDED.flat_sample_count)
    is_too_wide = (success == 0) & (2 * gap > spread) & (count > GUIDED.small_sample_count)
    return FitnessStatistics(
        count, spread, success, target, has_diverged, has_plateaus, is_flat, is_too_wide, is_noisy
    )


def update_sigma(
    sigma: Array, stats: FitnessStatistics, agreement: Array | None, remaining: Array, size: int
) -> Array:
    """Apply the success rule to `size` genes. `remaining` is the unspent fraction of the budget."""
    # Under noise a small sigma gains no precision and gets trapped, so its target is lower.
    is_narrow = stats.is_noisy & (sigma < remaining * GUIDED.narrow_length / math.sqrt(size))
    target = jnp.where(is_narrow, GUIDED.narrow_success_rate, stats.target_success_rate)
    change = jnp.exp((stats.success_rate - target) / GUIDED.sigma_damping)
    change = jnp.where(stats.is_too_wide, 1 / GUIDED.fast_sigma_change, change)
    if agreement is not None:
        # The success rule would shrink the samples onto one plateau, where they show no direction.
        # So sigma follows the agreement, as in cumulative step-size adaptation.
        signal = jnp.minimum(stats.sample_count / math.sqrt(size), GUIDED.max_signal)
        biased = agreement + GUIDED.plateau_bias * signal
        biased = jnp.clip(biased, -GUIDED.max_agreement, GUIDED.max_agreement)
        on_plateaus = jnp.maximum(change, 1) * jnp.exp(GUIDED.plateau_sigma_rate * biased)
        change = jnp.where(stats.has_plateaus, on_plateaus, change)
    return sigma * jnp.where(stats.is_flat, GUIDED.fast_sigma_change, change)


def clip_sigma(sigma: Array, scale: Array, scale_factor: Array, is_noisy: Array) -> Array:
    """Limit the deviation `sigma * scale_factor * scale`, where `scale` is the largest one."""
    step = jnp.where(is_noisy, jnp.maximum(scale, GUIDED.noisy_step_limit), compute_max_step(scale))
    max_sigma = jnp.minimum(divide_or_zero(step, scale), _MAX_SIGMA) / scale_factor
    return jnp.maximum(jnp.minimum(sigma, max_sigma), _MIN_SIGMA)


def update_learning_rate(
    rate: Array, stats: FitnessStatistics, agreement: Array, remaining: Array
) -> Array:
    """Increase `rate` until the mean diverges. Under noise it follows `agreement`."""
    # All samples share one batch, so more samples must not take a much longer step on it.
    noisy_factor = remaining / (1 + stats.sample_count / GUIDED.noisy_sample_count)
    highest = GUIDED.max_learning_rate * jnp.where(stats.is_noisy, noisy_factor, 1)
    highest = jnp.where(stats.has_plateaus, GUIDED.plateau_learning_rate, highest)
    noisy_lowest = GUIDED.noisy_min_rate_ratio * highest
    lowest = jnp.where(stats.is_noisy, noisy_lowest, GUIDED.min_learning_rate)
    noisy_change = jnp.exp((agreement - GUIDED.target_agreement) / GUIDED.agreement_damping)
    change = jnp.where(stats.is_noisy, noisy_change, GUIDED.learning_rate_growth)
    change = jnp.where(stats.has_diverged, GUIDED.learning_rate_decay, change)
    return jnp.clip(rate * change, lowest, highest)
