"""The starts that derive from a parent in the archive: perturbations and differences."""

import math

import jax.numpy as jnp
from jax import Array

from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.niching import starts
from jaxevo.strategies.niching.archive import Archive
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape
from jaxevo.strategies.niching.lane import Lane, Source
from jaxevo.strategies.niching.local_search import Status


def get_visit_column(source: Array) -> Array:
    return (source == Source.DIFFERENCE).astype(jnp.int32)


def select_parent(
    key: Array, archive: Archive, landscape: Landscape, source: Array
) -> tuple[Array, Array]:
    """The local optimum with the highest priority, or the least visited solution, and whether
    there is either.
    """
    column, is_solution = get_visit_column(source), archive.optima.is_solution(landscape)
    visit_count = archive.visit_count[:, column].astype(jnp.float32)
    penalty = jnp.array(NICHING.visit_exponents, jnp.float32)[column] * jnp.log1p(visit_count)
    priorities = jnp.where(is_solution, -jnp.inf, archive.compute_priorities(landscape) - penalty)
    has_local_parent = priorities.max() > -math.log(NICHING.max_steepness)

    # The differences of solutions are the more promising, the more entries are solutions.
    share = jnp.mean(is_solution, dtype=landscape.scale.dtype, where=archive.is_occupied)
    share = jnp.where(has_local_parent, jnp.where(source == Source.DIFFERENCE, share, 0), 1)
    is_drawn = starts.sample_uniform(key, landscape) < NICHING.solution_parent_probability + share
    has_solution_parent = is_drawn & is_solution.any()
    solution = jnp.argmin(jnp.where(is_solution, visit_count, jnp.inf))
    parent = jnp.where(has_solution_parent, solution, jnp.argmax(priorities))
    return parent.astype(jnp.int32), has_solution_parent | has_local_parent


def begin_perturbation(key: Array, lane: Lane, archive: Archive, landscape: Landscape) -> Lane:
    """Search around the parent, with steps that are long enough to leave its basin."""
    key_sigma, key_search = random.split(key)
    parent, spread = archive.get_optimum(lane.parent), NICHING.perturbation_spread
    sigma, accumulation = archive.perturbation[lane.parent]
    # A solution cannot be improved, and its neighbor may be at any distance.
    is_solution = parent.is_solution(landscape)
    local_scale = jnp.max(landscape.compute_local_scale(parent.row) / landscape.scale)
    min_sigma = NICHING.min_perturbation * jnp.maximum(local_scale, NICHING.min_perturbation)
    low, high, accumulation = select_tree(
        is_solution,
        (min_sigma, NICHING.max_perturbation, jnp.ones_like(accumulation)),
        (sigma / spread, sigma * spread, accumulation),
    )
    sigma = starts.sample_log_uniform(key_sigma, landscape, low, high)
    lane = starts.begin_search(key_search, lane, landscape, parent.row, sigma)
    search = lane.search.replace_accumulation(accumulation)
    # It returns to a solution only at the shortest steps, so it can end at any closer neighbor.
    ratio = jnp.minimum(search.duplicate_ratio, jnp.where(is_solution, low / sigma, 1))
    return lane._replace(search=search._replace(duplicate_ratio=ratio))


def create_perturbation(lane: Lane, archive: Archive) -> Array:
    """The settings for the lane's optimum. One that improves on its parent inherits larger ones."""
    optimum = lane.optimum
    sigma = NICHING.initial_perturbation * optimum.step_size
    sigma = jnp.clip(sigma, float(jnp.finfo(sigma.dtype).eps), NICHING.max_perturbation)
    accumulation = jnp.full_like(sigma, 1 + NICHING.initial_accumulation * optimum.row.size)
    inherited = jnp.where(
        optimum.fitness < lane.parent_fitness, archive.perturbation[lane.parent], 0
    )
    return jnp.maximum(jnp.stack([sigma, accumulation]), inherited)


def adapt_perturbation(lane: Lane, archive: Archive, landscape: Landscape) -> Archive:
    """Correct the settings of the entry that `lane` has perturbed, by where its search ended."""
    parent, settings = archive.get_optimum(lane.parent), archive.perturbation[lane.parent]
    distance = landscape.compute_distances(lane.optimum.row, parent.row)
    has_returned = distance < lane.search.compute_resolution(parent)
    outcome = jnp.where(has_returned, 0, jnp.where(lane.search.status == Status.DISCARDED, 1, 2))
    factors = (NICHING.return_factor, 1), (NICHING.escape_factor, 1), NICHING.neighbor_factors
    settings *= jnp.array(factors, settings.dtype)[outcome]
    limits = NICHING.max_perturbation, 1 + NICHING.max_accumulation * parent.row.size
    # A search that was too short to leave the basin is no evidence against the entry.
    is_void = has_returned & (settings[0] < limits[0]) & ~parent.is_solution(landscape)
    settings = jnp.minimum(settings, jnp.array(limits, settings.dtype))
    visit_count = archive.visit_count.at[lane.parent, 0].subtract(is_void.astype(jnp.int32))
    perturbation = archive.perturbation.at[lane.parent].set(settings)
    return archive._replace(perturbation=perturbation, visit_count=jnp.maximum(visit_count, 0))


def begin_differences(key: Array, lane: Lane, archive: Archive, landscape: Landscape) -> Lane:
    """Where optima repeat, the difference of two of them leads from a third to a fourth."""
    key_neighbors, key_pairs = random.split(key)
    optima, parent = archive.optima, archive.get_optimum(lane.parent)
    neighbors, count = _find_neighbors(key_neighbors, archive, landscape, lane.parent)
    first_bits, second_bits = random.bits(key_pairs, (2, NICHING.trial_count))
    first = random.sample_integers(first_bits, count)
    second = (first + 1 + random.sample_integers(second_bits, jnp.maximum(count - 1, 1))) % count
    first, second = neighbors[first], neighbors[second]
    is_reversed = (optima.fitness[first] > optima.fitness[second]) & ~parent.is_solution(landscape)
    first, second = select_tree(is_reversed, (second, first), (first, second))
    trials = parent.row[None] + (optima.row[first] - optima.row[second])

    # Only the trials that are new and inside the bounds are evaluated.
    min_isolation = NICHING.trial_novelty * landscape.compute_distances(trials, parent.row)
    is_new = archive.estimate_isolation(landscape, trials, parent.row) > min_isolation
    is_new &= jnp.all((trials >= landscape.lower[None]) & (trials <= landscape.upper[None]), 1)
    is_same_pair = (first[:, None] == first[None]) & (second[:, None] == second[None])
    is_new &= ~jnp.tril(is_same_pair, -1).any(1)
    sampler = lane.sampler._replace(
        remaining=is_new.sum(dtype=jnp.int32),
        trials=trials[jnp.argsort(~is_new, stable=True)],
        max_cost=parent.fitness + NICHING.trial_slack * landscape.fitness_scale,
    )
    return lane._replace(sampler=sampler)


def begin_trial_search(key: Array, lane: Lane, archive: Archive, landscape: Landscape) -> Lane:
    """A good trial is already close to its optimum."""
    row = lane.optimum.row
    step = landscape.compute_distances(row, archive.optima.row[lane.parent]) / math.sqrt(row.size)
    return starts.begin_elitist_search(key, lane, landscape, NICHING.trial_sigma * step)


def _find_neighbors(
    key: Array, archive: Archive, landscape: Landscape, parent: Array
) -> tuple[Array, Array]:
    """The nearest entries that are about as fit and as isolated as `parent`, and their number."""
    key_gap, key_isolation = random.split(key)
    fitness, unit = archive.optima.fitness, landscape.fitness_scale
    slack = starts.sample_log_uniform(key_gap, landscape, *NICHING.neighbor_gap_range)
    ratio = starts.sample_log_uniform(key_isolation, landscape, *NICHING.neighbor_isolation_range)
    is_eligible = fitness <= fitness[parent] + slack.astype(unit.dtype) * unit
    is_eligible &= archive.isolation >= ratio * archive.isolation[parent]
    distances = archive.compute_distances(landscape, archive.optima.row[parent])
    distances = jnp.where(is_eligible, distances, jnp.inf)
    nearest = starts.find_nearest(distances, NICHING.neighbor_count)
    return nearest, jnp.sum(distances[nearest] < jnp.inf, dtype=jnp.int32)
