"""The step rule of `mirrored`: a fraction of a Newton step along each pair's direction."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import StrategyContext
from jaxevo.distributions.hyperparameters import MIRRORED
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.distributions.pair_statistics import (
    LeafShares,
    SignalEstimate,
    SlopeSums,
    compute_pair_statistics,
    update_sigma,
)
from jaxevo.encodings.seeds import sample_jitter
from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.operators.noise import get_remaining_fraction
from jaxevo.strategies.step_rule import PairScores, RuleUpdate, Step, StepRule


class SlopeAdaptation(NamedTuple):
    sigma: Array
    shares: LeafShares
    signal: SignalEstimate
    sums: SlopeSums
    age: Array  # the generations that it has learned from


@dataclasses.dataclass(frozen=True)
class SlopeRule(StepRule):
    name = "mirrored"

    def init_adaptation(self, step: Step, gene_count: int) -> SlopeAdaptation:
        zero, by_leaf, by_pair = map(jnp.zeros_like, (step.length, step.deviations, step.slopes))
        return SlopeAdaptation(
            sigma=zero + MIRRORED.initial_sigma,
            shares=LeafShares(by_leaf, by_leaf, zero),
            signal=SignalEstimate(
                zero + MIRRORED.initial_signal, zero + MIRRORED.initial_product_count
            ),
            sums=SlopeSums(by_pair, by_pair),
            age=zero,
        )

    def choose_seeds(
        self, key: Array, adaptation: SlopeAdaptation, previous: Array, fresh: Array
    ) -> Array:
        """Some pairs keep their seeds, which measures how much of a slope is signal."""
        probability = adaptation.signal.compute_repeat_probability()
        is_repeated = random.bernoulli(random.bits(key, (len(previous),)), probability)
        return jnp.where(is_repeated, previous, fresh)

    def compute_deviations(self, adaptation: SlopeAdaptation, scale: Array) -> Array:
        return adaptation.sigma * jnp.exp(adaptation.shares.logarithms) * scale

    def update_adaptation(
        self,
        adaptation: SlopeAdaptation,
        scores: PairScores,
        previous: Step,
        context: StrategyContext,
    ) -> RuleUpdate:
        old, (seeds, positive, negative, centre) = adaptation, scores
        is_noisy, pair_count = context.spec.rescore, len(seeds)
        # Only a fixed objective scores the mean on the data of every pair.
        references = centre[:pair_count] if is_noisy else jnp.repeat(centre[0], pair_count)
        stats = compute_pair_statistics(positive, negative, references, old.sigma.dtype)

        is_repeated = (seeds == previous.seeds) & (previous.length > 0)
        earlier = SlopeSums(*(jnp.where(is_repeated, x, 0) for x in old.sums))
        jitter = sample_jitter(seeds, len(previous.deviations), old.sigma.dtype)
        new = SlopeAdaptation(
            sigma=update_sigma(old.sigma, stats, old.age, is_noisy),
            shares=old.shares.update(jitter, stats, earlier, old.signal.fraction),
            signal=old.signal.update(
                stats.slopes, earlier, previous.length * MIRRORED.target_curvature
            ),
            sums=SlopeSums(earlier.totals + stats.slopes, earlier.counts + 1),
            age=old.age + 1,
        )
        new = select_tree(scores.has_finite_score(), new, old)
        rate = _compute_learning_rate(new.signal, pair_count, context)
        return RuleUpdate(new, stats.slopes, rate / MIRRORED.target_curvature, rate)


def _compute_learning_rate(
    signal: SignalEstimate, pair_count: int, context: StrategyContext
) -> Array:
    """Without a budget, the run is taken to last a few times its age."""
    dtype = signal.fraction.dtype
    spent, progress = context.generation.astype(dtype) * pair_count, context.progress.astype(dtype)
    by_age = MIRRORED.planned_age_factor * spent
    planned = jnp.where(progress > 0, divide_or_zero(spent, progress), by_age)
    planned = jnp.maximum(planned, MIRRORED.min_planned_pairs)
    remaining = get_remaining_fraction(context, dtype)
    return signal.compute_learning_rate(pair_count, planned, remaining, context.spec.rescore)
