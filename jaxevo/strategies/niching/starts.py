"""The beginning of a local search, and the starts that are random points."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.niching.archive import Archive
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape
from jaxevo.strategies.niching.lane import Lane, Phase, sample_rows, sample_width
from jaxevo.strategies.niching.local_search import LocalSearch


def sample_uniform(key: Array, landscape: Landscape) -> Array:
    return random.uniform(random.sample_bits_at(key, 0), landscape.scale.dtype)


def sample_log_uniform(
    key: Array, landscape: Landscape, low: Array | float, high: Array | float
) -> Array:
    return low * (high / low) ** sample_uniform(key, landscape)


def find_nearest(distances: Array, count: int) -> Array:
    """On a CPU, `top_k` is much faster for float32."""
    return lax.top_k(-distances.astype(jnp.float32), min(count, len(distances)))[1]


def begin_search(key: Array, lane: Lane, landscape: Landscape, start: Array, sigma: Array) -> Lane:
    counts = len(lane.search.taboo_radii), lane.search.constraint_count
    search = LocalSearch.create(start, sigma, landscape.scale, landscape.best_fitness, *counts)
    # A few searches go on until they are very close to a known optimum, and can resolve a pair.
    search = search._replace(duplicate_ratio=jnp.sqrt(sample_uniform(key, landscape)))
    optimum = lane.optimum._replace(step_size=sigma)
    return lane._replace(phase=jnp.int32(Phase.SEARCH), optimum=optimum, search=search)


def begin_elitist_search(key: Array, lane: Lane, landscape: Landscape, sigma: Array) -> Lane:
    """Search from the lane's best row, with steps that shrink until one of them is better."""
    lane, true = begin_search(key, lane, landscape, lane.optimum.row, sigma), jnp.array(True)
    return lane._replace(search=lane.search._replace(is_anchored=true, is_elitist=true))


def begin_random_search(
    key: Array,
    lane: Lane,
    archive: Archive,
    landscape: Landscape,
    start: Array,
    zoom: Array | float = 1,
) -> Lane:
    """Search with a random step size, which does not reach the nearest solution."""
    key_sigma, key_search = random.split(key)
    low, high = NICHING.sigma_range
    low = min(low * start.size**NICHING.sigma_gene_exponent, high / 3)
    distance = _compute_solution_distances(archive, landscape, start).min()
    limit = NICHING.sigma_per_distance * distance / math.sqrt(start.size)
    sigma = zoom * sample_log_uniform(key_sigma, landscape, low, high)
    sigma = jnp.minimum(sigma, jnp.maximum(limit, zoom * NICHING.min_sigma))
    return begin_search(key_search, lane, landscape, start, sigma)


def _compute_solution_distances(archive: Archive, landscape: Landscape, point: Array) -> Array:
    distances = archive.compute_distances(landscape, point)
    return jnp.where(archive.optima.is_solution(landscape), distances, jnp.inf)


def begin_sampling(key: Array, lane: Lane, archive: Archive, landscape: Landscape) -> Lane:
    """Evaluate random points, to start from the one with the lowest cost.

    The steepness finds a wide basin among many points. Only the fitness is fair to a narrow one.
    """
    key_cost, key_count, key_width = random.split(key, 3)
    uses_steepness = sample_uniform(key_cost, landscape) < NICHING.steepness_probability
    count = len(landscape.scale) * sample_log_uniform(key_count, landscape, *NICHING.sample_range)
    sampler = lane.sampler._replace(
        uses_steepness=uses_steepness,
        remaining=jnp.where(uses_steepness, count, 1).astype(jnp.int32),
        width=sample_width(key_width, landscape),
        max_cost=jnp.full_like(lane.sampler.max_cost, jnp.inf),
    )
    return lane._replace(sampler=sampler)


def _sample_zoom(key: Array, archive: Archive, landscape: Landscape) -> tuple[Array, Array]:
    """The center of the region to sample, and its size in lengths, which is 1 for the whole one.

    Between wide bounds, the solutions are often about as far from each other as from 0.
    """
    key_solution, key_gene, key_factor, key_choice = random.split(key, 4)
    is_solution = archive.optima.is_solution(landscape)
    bits = random.bits(key_solution, (len(is_solution),))
    index = jnp.argmax(jnp.where(is_solution, bits, 0))
    center = archive.optima.row[index]
    gene = random.sample_integers(random.sample_bits_at(key_gene, 0), center.size)
    magnitude = abs(center / landscape.scale)[gene]
    zoom = magnitude * sample_log_uniform(key_factor, landscape, *NICHING.zoom_range)
    is_drawn = sample_uniform(key_choice, landscape) < NICHING.zoom_probability
    low, high = NICHING.zoom_limits
    is_zoomed = is_drawn & is_solution[index] & (zoom > low) & (zoom < high)
    return select_tree(is_zoomed, (center, zoom), (landscape.origin, jnp.ones_like(zoom)))


def begin_distant_search(key: Array, lane: Lane, archive: Archive, landscape: Landscape) -> Lane:
    """Start far from all entries, with a taboo region around each of the nearest solutions.

    With many genes, such a region also covers the optima that differ from its center in only a few.
    So an independent search has none, and comes much closer to an entry before it is a duplicate.
    """
    keys = random.split(key, 7)
    key_zoom, key_width, key_rows, key_count, key_radius, key_search, key_choice = keys
    count = NICHING.max_distant_candidates
    center, zoom = _sample_zoom(key_zoom, archive, landscape)
    width = jnp.where(zoom < 1, zoom * landscape.scale, sample_width(key_width, landscape))
    rows = sample_rows(key_rows, landscape._replace(origin=center), width, count)
    used_count = sample_log_uniform(key_count, landscape, 1, count)
    isolation = archive.estimate_isolation(landscape, rows, rows[0])
    is_used = jnp.arange(count, dtype=rows.dtype) < used_count
    start = rows[jnp.argmax(jnp.where(is_used, isolation, -1))]
    lane = begin_random_search(key_search, lane, archive, landscape, start, zoom)

    is_independent = sample_uniform(key_choice, landscape) < NICHING.independent_probability
    distances = _compute_solution_distances(archive, landscape, start)
    nearest, (low, high) = find_nearest(distances, NICHING.taboo_count), NICHING.taboo_range
    radius = (low + (high - low) * sample_uniform(key_radius, landscape)) * distances.min()
    ratio = lane.search.duplicate_ratio
    search = lane.search._replace(
        taboo_rows=archive.optima.row[nearest],
        taboo_radii=jnp.where((distances[nearest] < jnp.inf) & ~is_independent, radius, 0),
        duplicate_ratio=jnp.where(is_independent, NICHING.independent_ratio * ratio**4, ratio),
    )
    return lane._replace(search=search)
