"""An augmented Lagrangian for a search that adapts a distribution of real genes.

Its multipliers are least-squares estimates, as in Fletcher's exact penalty function, from a
regression of the samples' fitness on their constraints. docs/constraints.md has the equations.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.least_squares import improve_solution
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.strategies.constrained.merit import (
    Generation,
    Merit,
    compute_moments,
    update_constraint_units,
    update_fitness_unit,
)

_MAX_DISTANCE = 1e12  # deviations, so that a square stays within float32
_MIN_RESTART_GROWTH = 2.0  # log(factor) of the units in one generation, beyond any step-size rule
_MAX_COEFFICIENT = 1e4  # deviations of the fitness per deviation of a constraint


class LagrangianWeights(NamedTuple):
    multipliers: Array  # (C,)
    constraint_units: Array  # (C,), the deviation of each constraint among the samples
    fitness_unit: Array  # the deviation of the Lagrangian among them
    window: Array  # (rows, 1 + C), the latest samples' offsets in fitness and constraints
    margin_lag: Array  # log(factor) of the units' growth that the margin has not yet followed


@dataclasses.dataclass(frozen=True)
class AugmentedLagrangian(Merit):
    """Tuned on instance 1 of bbob-constrained, and on small engineering design problems."""

    curvature: float  # fitness units per squared constraint unit
    has_restarts: bool
    margin: float = 1.2  # constraint units by which the optimum moves into the feasible region
    margin_rate: float = 0.02  # log(factor) by which the margin follows growing units, a generation
    margin_tolerance: float = 0.5  # log(factor) of growth that it follows at once
    min_unit_ratio: float = 0.002  # the lowest fitness unit, over the deviation of the fitness
    active_distance: float = 3.0  # constraint units: a nearer constraint's multiplier is free
    release_distance: float = 30.0  # further units, at which a multiplier is certainly 0
    unit_rate: float = 0.04  # fraction of a constraint unit's change, beyond that of all units
    max_unit_lag: float = 2.0  # log(factor) by which a unit may differ from the latest deviation
    window_size: int = 64  # samples

    def init_weights(self, constraint_count: int, dtype: Any) -> LagrangianWeights:
        window_shape = self.window_size, 1 + constraint_count
        shapes = constraint_count, constraint_count, (), window_shape, ()
        return LagrangianWeights(*(jnp.zeros(shape, dtype) for shape in shapes))

    def compute_penalty(self, weights: LagrangianWeights, constraints: Array) -> Array:
        multipliers, units, fitness_unit, _, margin_lag = weights
        slopes, curvature = (multipliers * units)[None], self.curvature * fitness_unit
        margin = self.margin * jnp.exp(jnp.minimum(self.margin_tolerance - margin_lag, 0))
        distances = divide_or_zero(constraints, units[None]) + margin
        distances = jnp.maximum(distances, -divide_or_zero(slopes, curvature))
        distances = jnp.clip(distances, -_MAX_DISTANCE, _MAX_DISTANCE)
        return jnp.sum(distances * (slopes + curvature / 2 * distances), -1)

    def update_weights(
        self, weights: LagrangianWeights, generation: Generation
    ) -> LagrangianWeights:
        is_valid = jnp.isfinite(generation.samples.fitness)
        fitness, constraints = (compute_moments(x, is_valid) for x in generation.samples)
        units = update_constraint_units(weights.constraint_units, constraints)
        units, growth = self._smooth_units(
            weights.constraint_units, units, constraints.deviation > 0
        )
        # A margin that grew with the steps would move the optimum away, and so enlarge them again.
        margin_lag = jnp.maximum(weights.margin_lag + growth - self.margin_rate, 0)
        margin_lag = jnp.where(growth > _MIN_RESTART_GROWTH, 0, margin_lag)
        # In units of their own generation's fitness, old and new samples have equal weights.
        rows = jnp.concatenate([fitness.offsets[:, None], constraints.offsets], 1)
        window = jnp.concatenate([divide_or_zero(rows, fitness.deviation), weights.window])
        window = window[: self.window_size]
        excess = -divide_or_zero(constraints.mean, units) - self.active_distance
        costs = jnp.clip(excess / self.release_distance, 0, 1)
        multipliers = _fit_multipliers(window, costs, weights.multipliers)

        lagrangian = fitness.offsets + jnp.sum(multipliers[None] * constraints.offsets, 1)
        deviation = compute_moments(lagrangian, is_valid).deviation
        deviation = jnp.clip(deviation, self.min_unit_ratio * fitness.deviation, fitness.deviation)
        fitness_unit = update_fitness_unit(weights.fitness_unit, deviation, fitness.mean)
        return LagrangianWeights(multipliers, units, fitness_unit, window, margin_lag)

    def _smooth_units(self, old: Array, new: Array, is_measured: Array) -> tuple[Array, Array]:
        """The units, and the log(factor) by which they grew on average.

        Noise in their ratios would move the penalty's minimum between violated constraints.
        """
        is_measured &= old > 0
        changes = jnp.log(
            jnp.clip(jnp.where(is_measured, divide_or_zero(new, old), 1), 1e-30, 1e30)
        )
        shared = changes.sum() / jnp.maximum(is_measured.sum(dtype=new.dtype), 1)
        lags = jnp.clip(
            (1 - self.unit_rate) * (shared - changes), -self.max_unit_lag, self.max_unit_lag
        )
        return new * jnp.exp(jnp.where(is_measured, lags, 0)), shared


def _fit_multipliers(window: Array, costs: Array, start: Array) -> Array:
    """Those that leave the least variance in the Lagrangian. A cost of 1 excludes one."""
    peaks = abs(window).max(0)
    norms = peaks * jnp.linalg.norm(divide_or_zero(window, peaks[None]), axis=0)
    columns = divide_or_zero(window, norms[None])
    matrix = jnp.where(costs[None] < 1, columns[:, 1:], 0)
    start = jnp.minimum(start * divide_or_zero(norms[1:], norms[0]), _MAX_COEFFICIENT)
    coefficients = improve_solution(matrix, columns[:, 0], costs, start)
    return coefficients * divide_or_zero(norms[0], norms[1:])
