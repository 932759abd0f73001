"""Cut a front to a given size, by removing the points that add least to its hypervolume.

For two objectives the contributions are exact. For more, they are estimated from the lengths of
rays that start at a point and end where another point dominates them. There is no reference point:
one near the front would reject the points that extend it, and the front would shrink.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import take_rows

_RAY_COUNT = 16
_MAX_SINGLE_CELL_SIZE = 512  # points. More are split into cells, with fewer rays.
_CELL_SIZE = 32
_CELL_RAY_COUNT = 4
_LINEAR_LIMIT = 1e4  # of a normalized objective, which is logarithmic beyond it
_MAX_OFFSET = 1e6
_LONGEST_WORD = 0x7F000000  # the bits of a float32 that is longer than any ray
_OUTLIER_SHARE = 0.1  # of a front's points
_OUTLIER_FACTOR = 1.5  # times the range of the other points

# From the points that remain: each one's contribution, and the points that bound it, (K, n).
type Measure = Callable[[Array], tuple[Array, Array]]


def normalize_objectives(objectives: Array, is_included: Array) -> Array:
    """The objectives shifted and scaled so that the included rows span 0 to 1, but for outliers.

    A point may be marginally better than the others in one objective and far worse in another. The
    range ignores such points, which would compress all others into a corner. Where the included
    rows have no range, all finite rows give the unit.
    """
    lowest = jnp.min(objectives, 0, where=is_included[:, None], initial=jnp.inf)
    lowest = jnp.where(jnp.isfinite(lowest), lowest, 0)
    # The difference stays finite, and its reciprocal, by which XLA may multiply, stays normal.
    offsets = objectives / 16 - lowest[None] / 16
    included = jnp.where(is_included[:, None], offsets, 0)
    outlier_count = (_OUTLIER_SHARE * is_included.sum(dtype=jnp.float32)).astype(jnp.int32)
    largest = lax.top_k(included.T, int(_OUTLIER_SHARE * len(objectives)) + 1)[0]
    span, limit = largest[:, 0], _OUTLIER_FACTOR * largest[:, outlier_count]
    span = jnp.where(limit > 0, jnp.minimum(span, limit), span)
    span = jnp.where(span > 0, span, jnp.max(abs(offsets), 0, where=offsets < jnp.inf, initial=0))
    span = jnp.where(span > 0, span, 1)[None]
    normalized = offsets / span
    # Clipping would make distant points equal, and then they could never widen a collapsed range.
    compressed = _LINEAR_LIMIT * (1 + jnp.log(jnp.minimum(normalized / _LINEAR_LIMIT, 1e30)))
    normalized = jnp.where(normalized > _LINEAR_LIMIT, compressed, normalized)
    return jnp.clip(normalized, -_MAX_OFFSET, _MAX_OFFSET).astype(jnp.float32)


def find_extremes(objectives: Array, is_included: Array) -> Array:
    """For each objective, the index of the first included row with the lowest value."""
    return jnp.where(is_included[:, None], objectives, jnp.inf).argmin(0).astype(jnp.int32)


def truncate_front(key: Array, objectives: Array, is_member: Array, count: Array | int) -> Array:
    """Which rows remain if a front is cut to `count` points, one least contributor at a time.

    The rows with `is_member` must be finite and distinct, and must not dominate each other. The
    best row in each objective remains if `count` allows. `key` shifts the cells of a large front.
    """
    points = jnp.where(is_member[:, None], normalize_objectives(objectives, is_member), jnp.inf)
    index = jnp.arange(len(points), dtype=jnp.int32)
    is_extreme = (index[:, None] == find_extremes(objectives, is_member)[None]).any(1)
    if objectives.shape[1] == 2:
        order, measure = _sort_indices(points[:, 0]), _measure_areas
    elif len(points) <= _MAX_SINGLE_CELL_SIZE:
        order, measure = index, functools.partial(_measure_rays, _RAY_COUNT)
    else:
        order, measure = _sort_indices(_compute_morton_codes(key, points)), _measure_cells
    points, is_member, is_extreme = (take_rows(x, order) for x in (points, is_member, is_extreme))
    is_kept = _remove_least(functools.partial(measure, points.T), is_member, is_extreme, count)
    return jnp.zeros_like(is_kept).at[order].set(is_kept, unique_indices=True)


def _sort_indices(values: Array) -> Array:
    return lax.sort_key_val(values, jnp.arange(len(values), dtype=jnp.int32))[1]


def _remove_least(measure: Measure, is_kept: Array, is_extreme: Array, count: Array | int) -> Array:
    """Each round removes many points, with the result of removing them one at a time.

    Contributions only grow. So a point among the least is certain to go, unless a lesser point
    bounds its contribution.
    """
    index = jnp.arange(len(is_kept), dtype=jnp.int32)
    # Ties are broken in a scattered order: in a sorted one, a round would remove one point.
    ties = random.sample_bits_at(random.wrap_key(jnp.ones(2, jnp.uint32)), index)

    def count_excess(is_kept: Array) -> Array:
        return is_kept.sum(dtype=jnp.int32) - count

    def remove_points(is_kept: Array) -> Array:
        values, neighbours = measure(is_kept)
        values = jnp.where(is_extreme, jnp.finfo(values.dtype).max, values)
        values = jnp.where(is_kept, values, jnp.inf)
        is_least = ranking.index_unselected(values, count_excess(is_kept)) < 0
        others, other_ties = (take_rows(x, neighbours) for x in (values, ties))
        is_lesser = (others < values[None]) | ((others == values[None]) & (other_ties < ties[None]))
        return is_kept & ~(is_least & ~(is_lesser & take_rows(is_least, neighbours)).any(0))

    return lax.while_loop(lambda is_kept: count_excess(is_kept) > 0, remove_points, is_kept)


def _measure_areas(points: Array, is_kept: Array) -> tuple[Array, Array]:
    """For two objectives, with the points in ascending order of the first."""
    size = len(is_kept)
    index = jnp.arange(size, dtype=jnp.int32)
    previous = lax.cummax(jnp.roll(jnp.where(is_kept, index, -1), 1).at[0].set(-1))
    following = jnp.roll(jnp.where(is_kept, index, size), -1).at[-1].set(size)
    following = lax.cummin(following, reverse=True)
    neighbours = jnp.stack([following, previous])
    exists = (neighbours >= 0) & (neighbours < size)
    neighbours = jnp.where(exists, neighbours, index[None])
    ends = jnp.where(exists, jnp.take_along_axis(points, neighbours, 1, mode="clip"), jnp.inf)
    return jnp.clip(ends - points, 0, _MAX_OFFSET).prod(0), neighbours


@functools.cache
def _create_rays(count: int, objective_count: int) -> np.ndarray:
    """Unit vectors that are spread evenly over the positive orthant: centroids of k-means."""
    samples = abs(np.random.default_rng(0).normal(size=(256 * count, objective_count)))
    rays = samples = samples / np.linalg.norm(samples, axis=1, keepdims=True)
    for _ in range(32):
        rays = np.eye(count)[np.argmax(samples @ rays[:count].T, 1)].T @ samples
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return rays.astype(np.float32)


def _measure_rays(ray_count: int, points: Array, is_kept: Array) -> tuple[Array, Array]:
    """The contribution is proportional to the mean of the rays' lengths to the power M."""
    objective_count, size = points.shape
    index, index_mask = jnp.arange(size, dtype=jnp.int32), 2 ** (size - 1).bit_length() - 1
    inverse_rays = 1 / _create_rays(ray_count, objective_count).T[:, :, None]
    scaled = jnp.where(is_kept[None], points, 1e30)[:, None] * inverse_rays  # (M, K, n)
    lengths = functools.reduce(jnp.maximum, (x[:, :, None] - x[:, None] for x in scaled))
    # The index replaces the lowest bits, because a minimum is many times faster than an argmin.
    words = lax.bitcast_convert_type(lengths, jnp.int32) & ~index_mask | index[None, :, None]
    is_self = (index[:, None] == index[None])[None]
    words = jnp.where(is_self, _LONGEST_WORD, words).min(1)
    lengths = jnp.maximum(lax.bitcast_convert_type(words & ~index_mask, jnp.float32), 0)
    neighbours = words & index_mask
    longest = lengths.max(0)  # Relative lengths do not underflow in the power.
    relative = lengths / jnp.where(longest > 0, longest, 1)[None]
    return longest * jnp.mean(relative**objective_count, 0) ** (1 / objective_count), neighbours


def _compute_morton_codes(key: Array, points: Array) -> Array:
    """Positions on a randomly shifted Z-order curve. Points that are not finite come last."""
    objective_count = points.shape[1]
    depth = max(30 // objective_count, 1)
    shift = random.uniform(random.bits(key, (objective_count,)))
    cells = ((jnp.minimum(points, 1) + shift[None]) * 2 ** (depth - 1)).astype(jnp.int32)
    codes = jnp.zeros(len(points), jnp.int32)
    for level in reversed(range(depth)):
        for column in cells.T[:30]:
            codes = codes << 1 | column >> level & 1
    return jnp.where(jnp.isfinite(points[:, 0]), codes, 2**30)


def _measure_cells(points: Array, is_kept: Array) -> tuple[Array, Array]:
    """`_measure_rays` within each run of `_CELL_SIZE` points, so that the time is linear."""
    size, padding = len(is_kept), -len(is_kept) % _CELL_SIZE
    cells = jnp.pad(points, ((0, 0), (0, padding))).reshape(len(points), -1, _CELL_SIZE)
    is_kept = jnp.pad(is_kept, (0, padding)).reshape(-1, _CELL_SIZE)
    measure = jax.vmap(functools.partial(_measure_rays, _CELL_RAY_COUNT), (1, 0), (0, 1))
    values, neighbours = measure(cells, is_kept)
    neighbours += _CELL_SIZE * jnp.arange(len(is_kept), dtype=jnp.int32)[None, :, None]
    return values.ravel()[:size], neighbours.reshape(_CELL_RAY_COUNT, -1)[:, :size].clip(
        max=size - 1
    )
