"""The method of multipliers, for a search that samples real and discrete genes together.

A change of a discrete gene violates constraints until the real genes have followed it. So the
penalty starts soft, and stiffens by a schedule. docs/constraints.md has the equations.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels import ranking
from jaxevo.strategies.constrained.merit import Generation, Merit, RawScores, update_first_units

_MAX_DISTANCE = 1e9  # constraint units
_MAX_LOG_GROWTH = 25.0


class DualWeights(NamedTuple):
    multipliers: Array  # (C,), in fitness units per constraint unit
    constraint_units: Array  # (C,), the first deviation of each constraint among the samples
    fitness_unit: Array  # likewise
    log_growth: Array  # of the curvature, since the latest restart
    restart_count: Array


@dataclasses.dataclass(frozen=True)
class DualAscent(Merit):
    """Tuned on ten mixed-integer programs of 9 to 25 genes."""

    initial_curvature: float = 0.5  # fitness units per squared constraint unit
    growth: float = 0.25  # log(factor) of the curvature in one generation, times the gene count
    final_growth: float = 40.0  # an extra log(factor) over the budget, if no sample is feasible
    step_size: float = 0.1  # of the multipliers, as a fraction of the curvature
    quantile: float = 0.6  # the fraction of the better samples that should satisfy a constraint
    has_restarts: bool = True

    def init_weights(self, constraint_count: int, dtype: Any) -> DualWeights:
        zeros, zero = jnp.zeros(constraint_count, dtype), jnp.zeros((), dtype)
        return DualWeights(zeros, zeros, zero, zero, jnp.int32(0))

    def compute_penalty(self, weights: DualWeights, constraints: Array) -> Array:
        multipliers, curvature = weights.multipliers[None], self._compute_curvature(weights)
        distances = jnp.maximum(_scale_constraints(weights, constraints), -multipliers / curvature)
        terms = distances * (multipliers + curvature / 2 * distances)
        return weights.fitness_unit * terms.sum(-1)

    def update_weights(self, weights: DualWeights, generation: Generation) -> DualWeights:
        samples = generation.samples
        has_restarted = generation.restart_count != weights.restart_count
        log_growth = jnp.where(has_restarted, 0, weights.log_growth)
        log_growth += self._compute_growth(generation, log_growth.dtype)
        weights = DualWeights(
            jnp.where(has_restarted, 0, weights.multipliers),
            *update_first_units(weights.constraint_units, weights.fitness_unit, samples),
            log_growth,
            jnp.int32(generation.restart_count),
        )
        residuals = _scale_constraints(weights, self._compute_quantiles(weights, samples)[None])[0]
        step = self.step_size * self._compute_curvature(weights) * residuals
        return weights._replace(multipliers=jnp.maximum(weights.multipliers + step, 0))

    def _compute_growth(self, generation: Generation, dtype: Any) -> Array:
        """A short run needs faster growth to find a feasible member, which then would stall it."""
        progress, age = (jnp.asarray(x, dtype) for x in (generation.progress, generation.age))
        # The derivative of `final_growth * progress**3` with respect to the generation.
        extra = 3 * self.final_growth * progress**3 / jnp.maximum(age, 1)
        needs_extra = (generation.restart_count == 0) & ~generation.samples.is_feasible.any()
        return self.growth / generation.gene_count + jnp.where(needs_extra, extra, 0)

    def _compute_curvature(self, weights: DualWeights) -> Array:
        return self.initial_curvature * jnp.exp(jnp.minimum(weights.log_growth, _MAX_LOG_GROWTH))

    def _compute_quantiles(self, weights: DualWeights, samples: RawScores) -> Array:
        """Unlike a mean, a quantile ignores the few samples with other discrete genes."""
        merits = self.compute_merits(weights, samples)
        is_better = (2 * ranking.compute_ranks(merits) < merits.size) & (merits < jnp.inf)
        ordered = jnp.sort(jnp.where(is_better[:, None], samples.constraints, jnp.inf), 0)
        return ordered[(self.quantile * is_better.sum(dtype=jnp.float32)).astype(jnp.int32)]


def _scale_constraints(weights: DualWeights, constraints: Array) -> Array:
    distances = divide_or_zero(constraints, weights.constraint_units[None])
    return jnp.clip(distances, -_MAX_DISTANCE, _MAX_DISTANCE)
