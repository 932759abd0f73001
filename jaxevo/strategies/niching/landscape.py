"""Scored rows, and the units in which their distances and fitness are compared.

The gap of a fitness is its distance from the best one so far.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import Scores
from jaxevo.distributions.numerics import divide_or_zero, subtract_scores
from jaxevo.kernels.ranking import compute_ranks
from jaxevo.strategies.constrained.merit import RawScores
from jaxevo.strategies.niching.config import NICHING

_MAX_UNROLLED_GENES = 12  # XLA:CPU reduces a short axis several times slower than it adds slices.


class Samples(NamedTuple):
    """Rows with their scores."""

    rows: Array
    fitness: Array  # inf for a failed or infeasible row
    raw: RawScores | None  # with constraints, also of an infeasible row
    violation: Array | None  # with constraints: 0 for a feasible row, and inf for a failed one

    @classmethod
    def create(cls, rows: Array, scores: Scores) -> "Samples":
        if scores.violation is None:
            return cls(rows, scores.fitness, None, None)
        fitness = jnp.where(scores.violation > 0, jnp.inf, scores.fitness)
        return cls(rows, fitness, RawScores.from_scores(scores), scores.violation)

    @property
    def has_failed(self) -> Array:
        return (self.fitness if self.violation is None else self.violation) == jnp.inf

    def compute_ranks(self) -> Array:
        """The feasible rows by fitness, followed by the others by violation."""
        ranks = compute_ranks(self.fitness)
        if self.violation is None:
            return ranks
        return jnp.where(self.fitness < jnp.inf, ranks, compute_ranks(self.violation))

    def compute_quartile(self) -> Array:
        return jnp.sort(self.fitness)[jnp.sum(self.fitness < jnp.inf) // 4]


class Landscape(NamedTuple):
    """What all lanes know about the objective, apart from the archive."""

    scale: Array  # (D,), like the next four
    lower: Array
    upper: Array
    origin: Array  # the user's start
    best_row: Array
    best_fitness: Array
    fitness_scale: Array  # from the best fitness to that of a good random sample
    tolerance: Array  # the user's: an optimum with at most this gap is a solution

    def compute_distances(self, rows: Array, point: Array) -> Array:
        """In scales, between two arrays of rows that broadcast."""
        rows, point, scale = jnp.broadcast_arrays(rows, point, self.scale)
        squares = ((rows - point) / scale) ** 2
        if len(self.scale) > _MAX_UNROLLED_GENES:
            return jnp.sqrt(squares.sum(-1))
        return jnp.sqrt(sum(jnp.unstack(squares, axis=-1)))

    def compute_local_scale(self, row: Array) -> Array:
        """The scale, or less for a gene near 0, where wide bounds say nothing about the detail."""
        ratios = jnp.minimum(NICHING.scale_per_magnitude * abs(row) / self.scale, 1)
        lowest = jnp.maximum(NICHING.min_local_ratio * ratios.max(), NICHING.min_local_scale)
        return jnp.maximum(ratios, lowest) * self.scale

    def compute_gap(self, fitness: Array) -> Array:
        return subtract_scores(fitness, self.best_fitness)

    def compute_relative_gap(self, fitness: Array) -> Array:
        return divide_or_zero(self.compute_gap(fitness), self.fitness_scale)

    def compute_margin(self, fitness: Array, uncertainty: Array) -> Array:
        """The difference from `fitness` that rounding and incomplete convergence can explain."""
        epsilon = float(jnp.finfo(fitness.dtype).eps)
        gene_epsilon = float(jnp.finfo(self.scale.dtype).eps)
        limit = max(NICHING.max_uncertainty, gene_epsilon**0.5) * self.fitness_scale
        rounding = NICHING.rounding_errors * epsilon * jnp.where(fitness < jnp.inf, abs(fitness), 0)
        return rounding + jnp.minimum(NICHING.uncertainty_factor * uncertainty, limit)

    def is_near_best(self, fitness: Array, uncertainty: Array) -> Array:
        limit = self.tolerance + self.compute_margin(fitness, uncertainty)
        return (self.compute_gap(fitness) <= limit) & (fitness < jnp.inf)
