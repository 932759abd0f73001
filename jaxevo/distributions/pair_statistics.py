"""Tune sigma, the learning rate and the leaves' shares from the scores of mirrored pairs.

docs/large-models.md has the equations. Every statistic is relative to the pairs' own differences,
so none depends on the units of the fitness.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxevo.distributions.hyperparameters import MIRRORED
from jaxevo.distributions.numerics import divide_or_zero


class PairStatistics(NamedTuple):
    """Slopes and curvatures are in units of the root mean square of the slopes."""

    slopes: Array  # (f₊ − f₋) / 2, for each pair
    curvatures: Array  # f₊ + f₋ − 2·f₀, for the first pairs: those that share data with the mean
    tie_fraction: Array


def compute_pair_statistics(
    positive: Array, negative: Array, centre: Array, dtype: DTypeLike
) -> PairStatistics:
    """From the scores of the pairs' members, and of the mean on the data of the first pairs."""
    count, is_valid = len(centre), jnp.isfinite(positive) & jnp.isfinite(negative)
    # One member's failure is a slope of the usual size away from it.
    failure_slopes = jnp.isinf(positive).astype(dtype) - jnp.isinf(negative).astype(dtype)
    # Halves, so that no difference overflows.
    positive, negative = (jnp.where(is_valid, x, 0) / 2 for x in (positive, negative))
    slopes = positive - negative
    peak = abs(slopes).max()
    unit = peak * jnp.sqrt(jnp.mean(divide_or_zero(slopes, peak) ** 2))

    is_known, limit = jnp.isfinite(centre), MIRRORED.max_curvature
    centre = jnp.where(is_known, centre, 0) / 2
    excess = (positive[:count] - centre) + (negative[:count] - centre)
    curvatures = jnp.where(unit > 0, 2 * divide_or_zero(excess, unit), limit * jnp.sign(excess))
    curvatures = jnp.where(is_valid[:count], jnp.clip(curvatures, -limit, limit), limit)
    curvatures = jnp.where(is_known, curvatures, MIRRORED.target_curvature).astype(dtype)
    tie_fraction = jnp.mean(is_valid & (slopes == 0), dtype=dtype)
    slopes = divide_or_zero(slopes, unit).astype(dtype) + failure_slopes
    return PairStatistics(slopes, curvatures, tie_fraction)


def update_sigma(sigma: Array, stats: PairStatistics, age: Array, is_noisy: bool) -> Array:
    """Hold the curvature at its target, and widen the pairs if many of them tie."""
    rate = min(MIRRORED.sigma_rate * len(stats.curvatures), MIRRORED.max_sigma_rate)
    error = 1 - stats.curvatures.mean() / MIRRORED.target_curvature
    error += MIRRORED.tie_weight * jnp.maximum(stats.tie_fraction - MIRRORED.max_tie_fraction, 0)
    sigma *= jnp.exp(jnp.clip(jnp.maximum(rate, 1 / (age + 2)) * error, -1, 1))
    lowest, highest = MIRRORED.sigma_range
    return jnp.clip(sigma, lowest, MIRRORED.max_noisy_sigma if is_noisy else highest)


class SlopeSums(NamedTuple):
    """For each pair, the sum and the number of the slopes that its seed has had so far."""

    totals: Array
    counts: Array


class SignalEstimate(NamedTuple):
    """The fraction of the slopes' variance that repeats on other data, had the mean not moved."""

    fraction: Array
    product_count: Array  # of the products of two slopes that it averages

    def update(self, slopes: Array, earlier: SlopeSums, learning_rate: Array) -> "SignalEstimate":
        # A step lowers the slope along each of its directions by `learning_rate` times that slope.
        products = (slopes + learning_rate * earlier.totals) * earlier.totals
        window = MIRRORED.signal_window / jnp.maximum(self.fraction, MIRRORED.signal_range[0]) ** 2
        new_count = earlier.counts.sum()
        count = jnp.minimum(self.product_count, window) + new_count
        fraction = self.fraction + (products.sum() - new_count * self.fraction) / count
        return SignalEstimate(jnp.clip(fraction, -1, 1), count)

    def compute_repeat_probability(self) -> Array:
        """Of a seed. A repeat wastes the signal's part of a pair, so a weak signal allows many."""
        odds = MIRRORED.repeat_cost / jnp.clip(self.fraction, *MIRRORED.signal_range)
        return odds / (1 + odds)

    def compute_learning_rate(
        self, pair_count: int, planned_pair_count: Array, remaining: Array, is_noisy: bool
    ) -> Array:
        """The fraction of a Newton step that the mean takes along each direction.

        The best one is about the signal's fraction. A signal that is too weak to measure gets a
        rate at which the whole run adds little noise. `remaining` is the unspent budget's fraction.
        """
        lowest = MIRRORED.min_rate_factor * planned_pair_count ** (-1 / 3)
        if not is_noisy:
            return jnp.maximum(self.fraction, lowest)
        threshold = MIRRORED.signal_margin**2 / self.product_count
        rate = self.fraction - divide_or_zero(threshold, self.fraction)
        # The steps of many pairs add up along the most curved directions, and overshoot there.
        rate = remaining * jnp.minimum(rate, pair_count**-0.5)
        return jnp.maximum(rate, lowest * jnp.minimum(remaining / MIRRORED.final_decay_fraction, 1))


class LeafShares(NamedTuple):
    """A factor of sigma for each leaf. It follows the leaf's merit, where that is significant."""

    logarithms: Array
    merits: Array  # a moving average
    merit_variance: Array  # of that average, for a leaf without any effect

    def update(
        self, jitter: Array, stats: PairStatistics, earlier: SlopeSums, signal: Array
    ) -> "LeafShares":
        """Regress the pairs' merits on `jitter`, which is ±1 for each pair and leaf.

        Progress is slope² / curvature. So a pair has merit if its slope is large, if that repeats
        better than `signal` predicts, and if its curvature is small.
        """
        energies, count = stats.slopes**2, len(stats.curvatures)
        repeats = stats.slopes * earlier.totals - jnp.maximum(signal, 0) * earlier.counts * energies
        merits = (energies - energies.mean() + MIRRORED.repeat_weight * repeats) / len(energies)
        merits = merits.at[:count].add((1 - stats.curvatures / MIRRORED.target_curvature) / count)

        rate, limit = MIRRORED.merit_smoothing, MIRRORED.max_log_share
        average = (1 - rate) * self.merits + rate * jnp.sum(jitter * merits[:, None], 0)
        # A repeated seed repeats its jitter, so its merits are not independent samples.
        variance = rate**2 * jnp.sum(merits**2 * (1 + earlier.counts))
        variance += (1 - rate) ** 2 * self.merit_variance
        margin = MIRRORED.merit_margin * jnp.sqrt(math.log(len(average)) * variance)
        significant = jnp.maximum(abs(average) - margin, 0)
        logarithms = (1 - MIRRORED.share_decay) * self.logarithms
        logarithms += MIRRORED.share_rate * jnp.sign(average) * significant
        logarithms = jnp.clip(logarithms - logarithms.mean(), -limit, limit)
        return LeafShares(logarithms, average, variance)
