"""Non-dominated sorting, in memory that is linear in the number of points.

In lexicographic order a point can be dominated only by earlier ones, and its front is one more than
the last front among those. So the points are ranked a block at a time.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

_BLOCK_SIZE = 64  # points that are ranked together
_TILE_SIZE = 512  # earlier points that a block is compared with in one step
_MAX_SINGLE_BLOCK_SIZE = 192


def compute_fronts(objectives: Array) -> Array:
    """The index of the non-dominated front of each row of an (n, M) array, with lower as better.

    Of equal rows, each later one is in a later front. A row with an inf gets the index n. The time
    is O(n log n) for two objectives, and otherwise O(M n²).
    """
    count, is_finite = len(objectives), jnp.isfinite(objectives).all(1)
    columns = (jnp.where(is_finite, column, jnp.inf) for column in objectives.T)
    index = jnp.arange(count, dtype=jnp.int32)
    _, *columns, order = lax.sort((*columns, index), num_keys=objectives.shape[1] + 1)
    # NaN compares as false, so these points form no chain, which would take a step for each.
    ordered = jnp.stack([jnp.where(jnp.isinf(column), jnp.nan, column) for column in columns])
    if count <= _MAX_SINGLE_BLOCK_SIZE:
        fronts = _rank_block(ordered, jnp.zeros_like(index))
    else:
        padded = jnp.pad(ordered, ((0, 0), (0, -count % _TILE_SIZE)), constant_values=jnp.nan)
        rank_blocks = _rank_by_bisection if len(ordered) == 1 else _rank_by_tiles
        fronts = rank_blocks(padded, -(-count // _BLOCK_SIZE))[:count]
    return jnp.where(is_finite, index.at[order].set(fronts, unique_indices=True), count)


def find_covered(points: Array, others: Array, is_valid: Array) -> Array:
    """Whether a valid row of `others` is nowhere above each row of `points`."""

    def is_covered(point: Array) -> Array:
        return jnp.any(_compare_points(others.T, point[:, None])[:, 0] & is_valid)

    return lax.map(is_covered, points, batch_size=min(len(points), _BLOCK_SIZE))


def _compare_points(first: Array, second: Array) -> Array:
    """`[i, j]` says whether `first[:, i]` is nowhere above `second[:, j]`."""
    pairs = zip(first, second, strict=True)
    return functools.reduce(jnp.logical_and, (a[:, None] <= b[None] for a, b in pairs))


def _compute_next_fronts(dominates: Array, fronts: Array) -> Array:
    return jnp.where(dominates, fronts[:, None] + 1, 0).max(0)


def _rank_block(block: Array, lowest: Array) -> Array:
    """The fronts of consecutive points, given the `lowest` that the earlier points allow."""
    index = jnp.arange(block.shape[1])
    dominates = _compare_points(block, block) & (index[:, None] < index[None])

    def raise_fronts(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        fronts = jnp.maximum(carry[0], _compute_next_fronts(dominates, carry[0]))
        return fronts, jnp.any(fronts != carry[0])

    return lax.while_loop(lambda carry: carry[1], raise_fronts, (lowest, dominates.any()))[0]


def _rank_by_bisection(points: Array, block_count: int) -> Array:
    """For two objectives. The fronts' minima of the second objective ascend."""

    def rank_next_block(minima: Array, block: Array) -> tuple[Array, Array]:
        lowest = jnp.searchsorted(minima, block, "right", method="scan_unrolled")
        fronts = _rank_block(block[None], lowest.astype(jnp.int32))
        return minima.at[fronts].min(jnp.where(jnp.isnan(block), jnp.inf, block)), fronts

    blocks = points.reshape(-1, _BLOCK_SIZE)[:block_count]
    return lax.scan(rank_next_block, jnp.full_like(points[0], jnp.inf), blocks)[1].ravel()


def _rank_by_tiles(points: Array, block_count: int) -> Array:
    def rank_next_block(index: Array, fronts: Array) -> Array:
        start = index * _BLOCK_SIZE
        block = lax.dynamic_slice_in_dim(points, start, _BLOCK_SIZE, 1)

        def compare_tile(tile_index: Array, lowest: Array) -> Array:
            tile, tile_fronts = (
                lax.dynamic_slice_in_dim(x, tile_index * _TILE_SIZE, _TILE_SIZE, x.ndim - 1)
                for x in (points, fronts)
            )
            dominates = _compare_points(tile, block)
            return jnp.maximum(lowest, _compute_next_fronts(dominates, tile_fronts))

        tile_count = (start + _TILE_SIZE - 1) // _TILE_SIZE
        lowest = lax.fori_loop(0, tile_count, compare_tile, jnp.zeros(_BLOCK_SIZE, jnp.int32))
        return lax.dynamic_update_slice_in_dim(fronts, _rank_block(block, lowest), start, 0)

    unranked = jnp.full(points.shape[1], -1, jnp.int32)
    return lax.fori_loop(0, block_count, rank_next_block, unranked)
