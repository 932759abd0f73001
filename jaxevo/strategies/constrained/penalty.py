"""A linear penalty whose weights keep the best parent near the boundary of the feasible region.

It serves genes that are all discrete, and searches whose steps do not shrink.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.strategies.constrained.merit import Generation, Merit, update_first_units


class PenaltyWeights(NamedTuple):
    factors: Array  # (C,)
    constraint_units: Array  # (C,), the first deviation of each constraint among the samples
    fitness_unit: Array  # likewise


@dataclasses.dataclass(frozen=True)
class AdaptivePenalty(Merit):
    """The leader is the parent of lowest merit. Factors change only while no child beats it."""

    growth: float = 0.1  # log(factor) per generation, for a constraint that the leader violates
    decay: float = 0.05  # likewise, if the leader is feasible
    min_oscillation_length: int = 100  # generations without a new best member
    factor_range: tuple[float, float] = (1e-3, 1e12)
    has_restarts: bool = False

    def init_weights(self, constraint_count: int, dtype: Any) -> PenaltyWeights:
        zeros = jnp.zeros(constraint_count, dtype)
        return PenaltyWeights(zeros + 1, zeros, jnp.zeros((), dtype))

    def compute_penalty(self, weights: PenaltyWeights, constraints: Array) -> Array:
        excess = divide_or_zero(jnp.maximum(constraints, 0), weights.constraint_units[None])
        return weights.fitness_unit * jnp.sum(weights.factors[None] * excess, -1)

    def update_weights(self, weights: PenaltyWeights, generation: Generation) -> PenaltyWeights:
        (parents, samples, age, stagnation_count, *_), old = generation, weights
        units = update_first_units(old.constraint_units, old.fitness_unit, samples)
        weights = PenaltyWeights(old.factors, *units)

        merits = [self.compute_merits(weights, x) for x in (parents, samples)]
        leader = parents.constraints[jnp.argmin(merits[0])]
        is_stalled = jnp.isfinite(merits[0].min()) & (merits[1].min() >= merits[0].min())
        # An oscillation that finds nothing ends, so that the search can stagnate and restart.
        limit = jnp.maximum(age - stagnation_count, self.min_oscillation_length)
        may_decay = (leader <= 0).all() & (stagnation_count < limit)
        change = jnp.where(leader > 0, self.growth, jnp.where(may_decay, -self.decay, 0))
        # A constraint that no sample violates gives no evidence that its factor is too high.
        is_binding = (leader > 0) | jnp.any(
            (samples.constraints > 0) & (samples.constraints < jnp.inf), 0
        )
        factors = old.factors * jnp.exp(jnp.where(is_stalled & is_binding, change, 0)).astype(
            old.factors.dtype
        )
        return weights._replace(factors=jnp.clip(factors, *self.factor_range))
