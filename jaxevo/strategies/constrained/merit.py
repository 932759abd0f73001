"""The contract of a merit function, and the statistics that make one independent of units."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import Scores
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels.population import take_rows

_MIN_RELATIVE_SPREAD = 100  # machine epsilons of the fitness, for a fitness without any spread


class RawScores(NamedTuple):
    """A failed row is inf in both fields."""

    fitness: Array  # (n,)
    constraints: Array  # (n, C)

    @classmethod
    def from_scores(cls, scores: Scores) -> "RawScores":
        assert scores.constraints is not None
        return cls(scores.fitness, scores.constraints)

    def take_rows(self, indices: Array) -> "RawScores":
        return RawScores(*(take_rows(field, indices) for field in self))

    @property
    def is_feasible(self) -> Array:
        return (self.constraints <= 0).all(-1)


class Generation(NamedTuple):
    parents: RawScores
    samples: RawScores  # the new candidates, without those that crossover made
    age: Array  # generations, like the next
    stagnation_count: Array  # since the best member last improved
    restart_count: Array | int = 0
    progress: Array | float = 0.0  # the fraction of the budget that is spent
    gene_count: int = 1


class Merit(Protocol):
    has_restarts: bool  # whether it follows a distribution that restarts far from the parents

    def init_weights(self, constraint_count: int, dtype: Any) -> Any: ...

    def update_weights(self, weights: Any, generation: Generation) -> Any: ...

    def compute_penalty(self, weights: Any, constraints: Array) -> Array:
        """What is added to the fitness of each row of finite `constraints`."""
        ...

    def compute_merits(self, weights: Any, scores: RawScores) -> Array:
        """The fitness plus the penalty, which is inf only for a failed row."""
        is_valid, limit = jnp.isfinite(scores.fitness), jnp.finfo(scores.fitness).max
        penalty = self.compute_penalty(weights, jnp.where(is_valid[:, None], scores.constraints, 0))
        total = jnp.clip(jnp.where(is_valid, scores.fitness, 0) + penalty, -limit, limit)
        return jnp.where(is_valid, total, jnp.inf)

    def compute_parent_merits(self, weights: Any, parents: RawScores) -> Array:
        """The merit holds only near the samples. So across restarts, a feasible parent keeps its
        fitness, and no other parent gets ahead of the best of those.
        """
        merits = self.compute_merits(weights, parents)
        if not self.has_restarts:
            return merits
        lowest = jnp.min(parents.fitness, where=parents.is_feasible, initial=jnp.inf)
        floor = jnp.where(jnp.isfinite(lowest), jnp.nextafter(lowest, jnp.inf), -jnp.inf)
        return jnp.where(parents.is_feasible, parents.fitness, jnp.maximum(merits, floor))


class Moments(NamedTuple):
    mean: Array
    deviation: Array
    offsets: Array  # from the mean, and 0 in a failed row


def compute_moments(values: Array, is_valid: Array) -> Moments:
    """Of each column over the valid rows. No sum or square overflows."""
    is_valid = is_valid.reshape(-1, *[1] * (values.ndim - 1))
    count, limit = jnp.maximum(is_valid.sum(dtype=values.dtype), 1), jnp.finfo(values).max / 4
    values = jnp.clip(values, -limit, limit)
    # Relative to one row, equal values have a deviation of exactly 0.
    first = values[jnp.argmax(is_valid.ravel())]
    offsets = jnp.where(is_valid, values - first[None], 0)
    shift = jnp.sum(offsets / count, 0)
    offsets = jnp.where(is_valid, offsets - shift[None], 0)
    peak = abs(offsets).max(0)
    deviation = peak * jnp.sqrt(jnp.sum(divide_or_zero(offsets, peak[None]) ** 2, 0) / count)
    return Moments(first + shift, deviation, offsets)


def update_constraint_units(old: Array, moments: Moments) -> Array:
    """The deviation of each constraint. A constant one keeps its unit, or takes its magnitude."""
    return jnp.where(
        moments.deviation > 0, moments.deviation, jnp.where(old > 0, old, abs(moments.mean))
    )


def update_first_units(
    constraint_units: Array, fitness_unit: Array, samples: RawScores
) -> tuple[Array, Array]:
    """Set each unit that is still 0 from `samples`, and keep the others."""
    fitness, constraints = (compute_moments(x, jnp.isfinite(samples.fitness)) for x in samples)
    new_units = update_constraint_units(constraint_units, constraints)
    new_unit = update_fitness_unit(fitness_unit, fitness.deviation, fitness.mean)
    return (
        jnp.where(constraint_units > 0, constraint_units, new_units),
        jnp.where(fitness_unit > 0, fitness_unit, new_unit),
    )


def update_fitness_unit(old: Array, deviation: Array, mean: Array) -> Array:
    """A positive unit, which rounding does not erase even if the fitness is constant."""
    lowest = _MIN_RELATIVE_SPREAD * jnp.finfo(mean).eps * abs(mean)
    fallback = jnp.where(old > 0, jnp.maximum(old, lowest), jnp.where(mean == 0, 1, abs(mean)))
    return jnp.where(deviation > 0, deviation, fallback)
