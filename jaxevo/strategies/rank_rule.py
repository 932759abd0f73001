"""The step rule of `episodic`: long steps towards the best-ranked members, and a success rule.

An episode's return is rugged, so its slope and curvature say little beyond a tiny neighbourhood.
docs/policies.md has the equations.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxevo.core.contracts import StrategyContext
from jaxevo.distributions.hyperparameters import EPISODIC
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels.population import select_tree
from jaxevo.kernels.ranking import compute_centered_ranks
from jaxevo.strategies.step_rule import PairScores, RuleUpdate, Step, StepRule


class RankAdaptation(NamedTuple):
    sigma: Array
    age: Array  # the generations that it has learned from
    average_score: Array  # of the mean, over recent generations; inf before the first
    reference_score: Array  # the lowest recent `average_score`


@dataclasses.dataclass(frozen=True)
class RankRule(StepRule):
    name = "episodic"

    def init_adaptation(self, step: Step, gene_count: int) -> RankAdaptation:
        sigma = _get_exploration_sigma(gene_count)
        zero, unknown = jnp.zeros_like(step.length), jnp.array(jnp.inf, float)
        return RankAdaptation(zero + sigma, zero, unknown, jnp.copy(unknown))

    def update_adaptation(
        self,
        adaptation: RankAdaptation,
        scores: PairScores,
        previous: Step,
        context: StrategyContext,
    ) -> RuleUpdate:
        (sigma, age, *_), gene_count = adaptation, context.spec.gene_count
        dtype = sigma.dtype
        samples = jnp.concatenate([scores.positive, scores.negative])
        positive, negative = jnp.split(_compute_utilities(samples, dtype), 2)
        slopes = divide_or_zero(negative - positive, jnp.linalg.norm(negative - positive))

        progress = jnp.minimum(context.progress.astype(dtype), 1)
        average, reference = _update_averages(adaptation, scores.centre)
        # Around a mean that has diverged, half of the samples succeed, and sigma would grow.
        rates = (_compute_success_rate(samples, x, dtype) for x in (scores.centre, reference[None]))
        success_rate = jnp.minimum(*rates)
        length = _compute_step_length(len(slopes), gene_count, success_rate, age, progress)

        is_narrow = sigma < (1 - progress**2) * _get_exploration_sigma(gene_count)
        target = jnp.where(is_narrow, EPISODIC.narrow_success_rate, EPISODIC.success_rate)
        rate = EPISODIC.sigma_rate * (1 + EPISODIC.warmup_length / (age + 1))
        sigma *= jnp.exp(rate * (success_rate - target.astype(dtype)))
        sigma = jnp.clip(sigma, *EPISODIC.sigma_range)
        updated = RankAdaptation(sigma, age + 1, average, reference)
        updated = select_tree(scores.has_finite_score(), updated, adaptation)
        return RuleUpdate(updated, slopes, length, length)


def _get_exploration_sigma(gene_count: int) -> float:
    """A small policy has more local optima, and a budget can cover more of its space."""
    sigma = max(EPISODIC.exploration_length / math.sqrt(gene_count), EPISODIC.min_exploration_sigma)
    return min(sigma, EPISODIC.sigma_range[1])


def _compute_utilities(scores: Array, dtype: DTypeLike) -> Array:
    """A power of the fraction of the other scores that are worse. A tie counts half."""
    is_failed = jnp.isinf(scores)
    lead = is_failed.sum(dtype=dtype) - compute_centered_ranks(scores).astype(dtype)
    fractions = 0.5 + lead / (2 * (len(scores) - 1))
    return jnp.where(is_failed, 0, fractions**EPISODIC.rank_exponent)


def _update_averages(old: RankAdaptation, centre: Array) -> tuple[Array, Array]:
    """The new `average_score` and `reference_score`. A failure of the mean changes neither."""

    def interpolate(first: Array, second: Array, weight: ArrayLike) -> Array:
        return jnp.where(jnp.isfinite(first), (1 - weight) * first + weight * second, second)

    is_known = jnp.isfinite(centre)
    score = jnp.sum(centre / is_known.sum(dtype=centre.dtype), where=is_known)
    weight = jnp.maximum(1 / (old.age + 1), EPISODIC.score_smoothing).astype(centre.dtype)
    average = interpolate(old.average_score, score, weight)
    reference = jnp.minimum(
        average, interpolate(old.reference_score, average, EPISODIC.reference_decay)
    )
    return select_tree(is_known.any(), (average, reference), old[2:])


def _compute_success_rate(samples: Array, centre: Array, dtype: DTypeLike) -> Array:
    """How often a sample beats a score in `centre`. A tie counts half, which widens sigma."""
    samples, is_known = samples[:, None], jnp.isfinite(centre)[None]
    wins = (samples < centre[None]).astype(dtype) + (samples <= centre[None]).astype(dtype)
    rate = jnp.mean(wins / 2, where=is_known)
    return jnp.where(is_known.any(), rate, EPISODIC.success_rate)


def _compute_step_length(
    pair_count: int, gene_count: int, success_rate: Array, age: Array, progress: Array
) -> Array:
    """The root mean square of the mean's step, in deviations of the samples."""
    # A step is mostly noise, which does more harm in more dimensions.
    length = EPISODIC.step_length * max(gene_count / 100, 1) ** -EPISODIC.gene_exponent
    length = max(length, EPISODIC.min_step_length)
    # Many pairs add up along the gradient, where the same length would overshoot near an optimum.
    ratio = pair_count / ((EPISODIC.population_size - 1) // 2)
    exponent = EPISODIC.population_exponent * jnp.minimum(age / EPISODIC.population_ramp, 1)
    length *= ratio**0.5 if ratio <= 1 else ratio**-exponent
    # Samples that are all worse than the mean show curvature rather than slope.
    shortfall = jnp.maximum(1 - success_rate / EPISODIC.success_rate, 0)
    decay = 1 - (1 - EPISODIC.final_step_fraction) * progress**3
    return length * decay * (1 - EPISODIC.step_damping * shortfall)
