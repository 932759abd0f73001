"""The optima that the local searches have found, and the test of which ones are global.

The steepness of a point is the highest `(its fitness − an entry's) / distance²` over the entries.
It is high on the slope of a known funnel, and low for a point that is fit and far from all better
entries.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.numerics import divide_or_zero, subtract_scores
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape, Samples

_BOX_WIDTH = 5.0  # scales
_MAX_RELATIVE_GAP, _MIN_SQUARED_DISTANCE = 1e20, 1e-12  # Their ratio is finite in float32.


class Optimum(NamedTuple):
    """The result of a local search, or several of them on a leading axis."""

    row: Array
    fitness: Array  # inf for none
    uncertainty: Array  # the last variation of the samples' fitness that rounding did not reduce
    has_converged: Array
    step_size: Array  # the last one at which that variation exceeded the gap

    def is_solution(self, landscape: Landscape) -> Array:
        return self.has_converged & landscape.is_near_best(self.fitness, self.uncertainty)


class Archive(NamedTuple):
    optima: Optimum  # local and global ones
    isolation: Array  # the distance to the nearest entry that is at least as good
    steepness: Array
    perturbation: Array  # (capacity, 2): the sigma and the accumulation factor of the next one
    visit_count: Array  # (capacity, 2): the perturbations and the differences of each entry
    dropped_count: Array  # the solutions that did not fit
    dropped_fitness: Array  # the best of those

    @classmethod
    def create(cls, capacity: int, row: Array, fitness: Array) -> "Archive":
        """An empty archive, with the dtypes of `row` and `fitness`."""
        lengths, scores = jnp.zeros(capacity, row.dtype), jnp.zeros(capacity, fitness.dtype)
        rows = jnp.tile(row, (capacity, 1))
        return cls(
            optima=Optimum(rows, scores + jnp.inf, scores, jnp.zeros(capacity, bool), lengths),
            isolation=lengths,
            steepness=scores,
            perturbation=jnp.zeros((capacity, 2), row.dtype),
            visit_count=jnp.zeros((capacity, 2), jnp.int32),
            dropped_count=jnp.int32(0),
            dropped_fitness=jnp.full_like(fitness, jnp.inf),
        )

    @property
    def is_occupied(self) -> Array:
        return self.optima.fitness < jnp.inf

    def get_optimum(self, index: Array) -> Optimum:
        return Optimum(*(x[index] for x in self.optima))

    def count_solutions(self, landscape: Landscape) -> Array:
        return jnp.sum(self.optima.is_solution(landscape), dtype=jnp.int32)

    def count_dropped(self, landscape: Landscape) -> Array:
        """The solutions that did not fit, unless better ones have been found since."""
        fitness = self.dropped_fitness
        is_current = landscape.is_near_best(fitness, jnp.full_like(fitness, jnp.inf))
        return jnp.where(is_current, self.dropped_count, 0)

    def compute_distances(self, landscape: Landscape, point: Array) -> Array:
        """From `point` to each entry, and inf for an empty slot."""
        distances = landscape.compute_distances(self.optima.row, point)
        return jnp.where(self.is_occupied, distances, jnp.inf)

    def estimate_isolation(self, landscape: Landscape, rows: Array, center: Array) -> Array:
        """The distance from each row to the nearest entry. It is precise only near `center`."""
        squares = self._estimate_squared_distances(landscape, rows, center)
        return jnp.sqrt(squares.min(0)).astype(rows.dtype)

    def estimate_steepness(self, landscape: Landscape, samples: Samples) -> Array:
        """In fitness scales. The best fitness counts as an entry at the far corner of the box."""
        squares = self._estimate_squared_distances(landscape, samples.rows, landscape.origin)
        entry_gaps, gaps = (
            jnp.minimum(landscape.compute_relative_gap(x), _MAX_RELATIVE_GAP).astype(jnp.float32)
            for x in (self.optima.fitness, samples.fitness)
        )
        ratios = (gaps[None] - entry_gaps[:, None]) / (squares + _MIN_SQUARED_DISTANCE)
        steepness = jnp.maximum(ratios.max(0), gaps / (_BOX_WIDTH**2 * len(landscape.scale)))
        return jnp.where(samples.fitness < jnp.inf, steepness, jnp.inf)

    def _estimate_squared_distances(
        self, landscape: Landscape, rows: Array, center: Array
    ) -> Array:
        """From each entry to each row, by one product in float32."""
        first, second = (
            ((x - center[None]) / landscape.scale[None]).astype(jnp.float32)
            for x in (self.optima.row, rows)
        )
        squares = jnp.where(self.is_occupied, jnp.sum(first**2, 1), jnp.inf)[:, None]
        products = jnp.matmul(first, second.T, precision="highest")
        return jnp.maximum(squares + jnp.sum(second**2, 1)[None] - 2 * products, 0)

    def compute_priorities(self, landscape: Landscape) -> Array:
        """Highest for the bottom of a funnel that has no solution, and -inf for an empty slot."""
        steepness = divide_or_zero(self.steepness, landscape.fitness_scale) * len(landscape.scale)
        priority = -jnp.log(steepness.astype(jnp.float32) + NICHING.min_steepness)
        return jnp.where(self.is_occupied, priority, -jnp.inf)

    def find_free_slot(self, landscape: Landscape, optimum: Optimum) -> tuple[Array, Array]:
        """The index to replace by `optimum`, and whether to do so: a solution is replaced only by
        a better one.
        """
        is_solution = self.optima.is_solution(landscape)
        is_full = is_solution.all()
        index = jnp.argmin(jnp.where(is_solution, jnp.inf, self.compute_priorities(landscape)))
        index = jnp.where(is_full, jnp.argmax(self.optima.fitness), index).astype(jnp.int32)
        margin = landscape.compute_margin(optimum.fitness, optimum.uncertainty)
        is_better = optimum.has_converged & (optimum.fitness + margin < self.optima.fitness[index])
        return index, ~is_full | is_better

    def write_optimum(self, landscape: Landscape, index: Array, optimum: Optimum) -> "Archive":
        is_other = jnp.arange(len(self.isolation), dtype=index.dtype) != index
        distances = jnp.where(is_other, self.compute_distances(landscape, optimum.row), jnp.inf)
        is_worse = self.optima.fitness > optimum.fitness
        isolation = jnp.where(is_worse, jnp.minimum(self.isolation, distances), self.isolation)
        own_isolation = jnp.min(distances, where=~is_worse, initial=optimum.row.size**0.5)
        squares = (distances**2).astype(self.steepness.dtype)
        ratios = divide_or_zero(subtract_scores(self.optima.fitness, optimum.fitness), squares)
        return self._replace(
            optima=Optimum(
                *(x.at[index].set(y) for x, y in zip(self.optima, optimum, strict=True))
            ),
            isolation=isolation.at[index].set(own_isolation),
            steepness=jnp.maximum(self.steepness, ratios).at[index].set(-ratios.min()),
        )

    def record_drop(self, fitness: Array) -> "Archive":
        lowest = jnp.minimum(self.dropped_fitness, fitness)
        return self._replace(dropped_count=self.dropped_count + 1, dropped_fitness=lowest)
