"""Whether a constrained search still improves, by a test that depends on no unit."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.operators.restarts import compute_rounding_error
from jaxevo.strategies.constrained.merit import RawScores, compute_moments, update_constraint_units


class ProgressState(NamedTuple):
    units: Array  # (C,), the first deviation of each constraint
    records: Array  # (2,), the lowest violation in those units, and the lowest feasible fitness
    stagnation_count: Array  # generations without a new record

    @classmethod
    def create(cls, constraint_count: int, dtype: Any) -> "ProgressState":
        return cls(jnp.zeros(constraint_count, dtype), jnp.full(2, jnp.inf, dtype), jnp.int32(0))

    def update(self, scores: RawScores) -> "ProgressState":
        is_valid = jnp.isfinite(scores.fitness)
        units = update_constraint_units(self.units, compute_moments(scores.constraints, is_valid))
        units = jnp.where(self.units > 0, self.units, units)
        violations = divide_or_zero(jnp.maximum(scores.constraints, 0), units[None]).sum(1)
        violation = jnp.min(violations, where=is_valid, initial=jnp.inf)
        fitness = jnp.min(scores.fitness, where=scores.is_feasible, initial=jnp.inf)
        latest = jnp.stack([violation, fitness])
        margins = COVARIANCE.improvement_margin * compute_rounding_error(latest)
        is_record = latest + margins < self.records
        count = jnp.where(is_record.any(), 0, self.stagnation_count + 1)
        return ProgressState(units, jnp.where(is_record, latest, self.records), count)
