"""One lane: its state, the rows that it proposes, and what it learns from their scores.

A lane runs one episode after another. An episode samples for a start, tests that the start is in
a new basin, searches that basin, and tests that the optimum is new. `episodes.py` has the
transitions between these phases.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import SearchSpace, compute_box_scale, reflect, sample_population
from jaxevo.distributions import cma
from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.niching.archive import Archive, Optimum
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape, Samples
from jaxevo.strategies.niching.local_search import LocalSearch, Status


class Phase(enum.IntEnum):
    SAMPLE = 0
    TEST_START = 1
    SEARCH = 2
    TEST_OPTIMUM = 3


class Source(enum.IntEnum):
    """Where the start of an episode comes from."""

    SAMPLED = 0  # of several random points, the one with the lowest fitness or steepness
    DISTANT = 1  # a random point far from the archive
    PERTURBED = 2  # an entry of the archive
    DIFFERENCE = 3  # an entry plus the difference of two of its neighbors


class Sampler(NamedTuple):
    remaining: Array  # rows
    width: Array  # (D,), the deviation of random samples around the origin
    trials: Array  # (T, D), of which the first `remaining` are still to be evaluated
    uses_steepness: Array  # as the cost of a row, in place of its fitness
    max_cost: Array  # of the next start


class HillValleyTest(NamedTuple):
    """Two points are in one basin if no point between them is worse than both."""

    entry_index: Array  # of the other end
    row: Array
    max_fitness: Array
    min_score: Array | None  # with constraints: of an infeasible point that is no hill
    has_hill: Array
    is_tested: Array  # for each entry of the archive


class Lane(NamedTuple):
    phase: Array
    source: Array
    is_finished: Array  # whether the phase is
    age: Array  # the generations of this episode
    parent: Array  # an index in the archive
    parent_fitness: Array  # -inf without a parent
    optimum: Optimum  # the best of this episode
    sampler: Sampler
    search: LocalSearch
    test: HillValleyTest


def create_lane(row: Array, fitness: Array, capacity: int, constraint_count: int) -> Lane:
    """A lane that takes the best row of its next generation as a start."""
    zero, false = jnp.int32(0), jnp.array(False)
    optimum = Optimum(row, fitness, jnp.zeros_like(fitness), false, jnp.zeros_like(row[0]))
    trials = jnp.tile(row, (NICHING.trial_count, 1))
    sampler = Sampler(zero, jnp.zeros_like(row), trials, false, fitness)
    taboo_count = min(NICHING.taboo_count, capacity)
    search = LocalSearch.create(
        row, jnp.ones_like(row[0]), jnp.ones_like(row), fitness, taboo_count, constraint_count
    )
    min_score = fitness if constraint_count else None
    test = HillValleyTest(zero, row, fitness, min_score, false, jnp.zeros(capacity, bool))
    return Lane(zero, zero, false, zero, zero, -fitness, optimum, sampler, search, test)


def sample_width(key: Array, landscape: Landscape) -> Array:
    """Half of the widths fill any finite bounds, and the others are multiples of the scale."""
    fills_box, exponent = random.uniform(random.bits(key, (2,)), landscape.scale.dtype)
    box_scale = compute_box_scale(landscape.lower, landscape.upper)
    width = jnp.minimum(landscape.scale * NICHING.max_unbounded_width**exponent, box_scale)
    has_box = box_scale / NICHING.max_box_scale < landscape.scale
    return jnp.where(has_box & (fills_box < 0.5), box_scale, width)


def sample_rows(key: Array, landscape: Landscape, width: Array, count: int) -> Array:
    space = SearchSpace(width, landscape.lower, landscape.upper)
    return sample_population(key, landscape.origin, count, space, True)


def _get_trial_indices(sampler: Sampler, count: int) -> Array:
    """Negative for the rows that are left after the last trial, which get random samples."""
    return sampler.remaining - 1 - jnp.arange(count, dtype=jnp.int32)


def propose_rows(key: Array, lane: Lane, landscape: Landscape, count: int) -> tuple[Array, Array]:
    """`count` rows for the lane's phase, and the normal vectors of its local search."""
    key_sample, key_normals, key_test = random.split(key, 3)
    sampler, row = lane.sampler, lane.optimum.row
    samples = sample_rows(key_sample, landscape, jnp.maximum(sampler.width, landscape.scale), count)

    trial_indices = _get_trial_indices(sampler, count)
    is_trial = (lane.source == Source.DIFFERENCE) & (trial_indices >= 0)
    samples = jnp.where(is_trial[:, None], sampler.trials[jnp.maximum(trial_indices, 0)], samples)

    normals = cma.sample_normals(key_normals, (count + 1) // 2, row, False)
    mutants = cma.transform_normals(lane.search.distribution, normals, count)

    # One point in each interval, at a random position that no period of the objective can match.
    offsets = 0.25 + 0.5 * random.uniform(random.bits(key_test, (count,)), row.dtype)
    fractions = (jnp.arange(count, dtype=row.dtype) + offsets) / count
    segment = row[None] + fractions[:, None] * (lane.test.row - row)[None]

    rows = jnp.where(lane.phase == Phase.SEARCH, mutants, segment)
    rows = jnp.where(lane.phase == Phase.SAMPLE, samples, rows)
    lower, upper = landscape.lower[None], landscape.upper[None]
    return reflect(rows, lower, upper), normals


def _has_hill(lane: Lane, samples: Samples, landscape: Landscape) -> Array:
    """A failure may be transient, so one alone is no hill. Neither is the infeasible chord between
    two close points on a curved constraint, where the objective is almost as at its ends.
    """
    is_finite = samples.fitness < jnp.inf
    is_infeasible = ~is_finite & ~samples.has_failed
    is_separated = is_infeasible.any() | (is_finite.sum() <= 1)
    length = landscape.compute_distances(lane.optimum.row, lane.test.row)
    is_hill = is_finite & (samples.fitness > lane.test.max_fitness)
    if samples.raw is not None and lane.test.min_score is not None:
        is_hill |= is_infeasible & (samples.raw.fitness < lane.test.min_score)
    return is_hill.any() | (is_separated & (length > NICHING.min_infeasible_length))


def update_lane(
    lane: Lane,
    normals: Array,
    samples: Samples,
    steepness: Array,
    archive: Archive,
    landscape: Landscape,
) -> Lane:
    """Account for one generation of the lane's phase."""
    is_sampling, is_searching = lane.phase == Phase.SAMPLE, lane.phase == Phase.SEARCH
    is_trial = _get_trial_indices(lane.sampler, len(samples.rows)) >= 0
    costs = jnp.where(is_trial | (lane.source == Source.SAMPLED), samples.fitness, jnp.inf)
    costs = jnp.where(lane.sampler.uses_steepness, steepness.astype(costs.dtype), costs)
    index = jnp.argmin(jnp.where(is_sampling, costs, samples.fitness))
    row, fitness = samples.rows[index], samples.fitness[index]
    is_start = is_sampling & (costs[index] < lane.sampler.max_cost)
    is_better = is_start | (is_searching & (fitness < lane.optimum.fitness))
    optimum = select_tree(is_better, lane.optimum._replace(row=row, fitness=fitness), lane.optimum)
    sampler = lane.sampler._replace(
        remaining=lane.sampler.remaining - len(samples.rows),
        max_cost=jnp.where(is_start, costs[index], lane.sampler.max_cost),
    )

    distances = archive.compute_distances(landscape, row)
    distances = jnp.where(archive.optima.fitness < optimum.fitness, distances, jnp.inf)
    nearest = jnp.argmin(distances)
    known, is_known_better = archive.get_optimum(nearest), distances[nearest] < jnp.inf
    search, searched = lane.search.update(landscape, normals, samples, optimum)
    search = search.detect_duplicate(landscape, row, known, is_known_better)
    search, optimum = select_tree(is_searching, (search, searched), (lane.search, optimum))

    test = lane.test._replace(has_hill=_has_hill(lane, samples, landscape))

    is_finished = jnp.where(is_searching, search.status != Status.RUNNING, sampler.remaining <= 0)
    return lane._replace(
        is_finished=is_finished,
        age=lane.age + 1,
        optimum=optimum,
        sampler=sampler,
        search=search,
        test=test,
    )
