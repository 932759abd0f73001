"""Estimate a descent direction from ranked samples, and learn a scale for each block of genes.

Without block scales, a few genes of high curvature, such as a last layer, decide every score.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels import ranking, uniform_offsets
from jaxevo.kernels.population import (
    materialize_on_cpu,
    promote_to_float32,
    sum_in_blocks,
    sum_jointly,
    sum_over_rows,
)

_MAX_RELATIVE_OFFSET = 1e6  # in deviations, so that sums of squares stay finite


class BlockSums(NamedTuple):
    """Sums over each block of genes, from which all sums over genes follow."""

    direction_square: Array
    product: Array  # of the direction and the velocity
    velocity_square: Array
    free_count: Array  # genes with a positive deviation


def sample_uniform(key: Array, is_sample: Array, mean: Array, deviation: Array) -> Array:
    """Return a sample or `mean` for each row. Uniform noise is much cheaper than normal noise."""
    indices = jnp.arange(is_sample.size, dtype=jnp.uint32)
    return mean[None] + uniform_offsets.sample_offsets(key, indices, is_sample, deviation)


def compute_rank_weights(scores: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return centered ranks, which are 0 for an inf, and the factor that standardizes them."""
    ranks = ranking.compute_centered_ranks(scores).astype(dtype) / scores.size
    variance = divide_or_zero(jnp.sum(ranks**2), jnp.isfinite(scores).sum(dtype=dtype))
    return ranks, divide_or_zero(jnp.ones_like(variance), jnp.sqrt(variance))


def estimate_descent_direction(scores: Array, mean: Array, groups: Sequence[Array]) -> Array:
    """Sum the offsets from `mean`, weighted by standardized ranks. An inf score has no weight.

    Like a gradient, the sum is subtracted to descend. `groups` are equally large matrices of
    samples, in the order of `scores`.
    """
    ranks, factor = compute_rank_weights(scores, mean.dtype)
    weights = materialize_on_cpu(ranks).reshape(len(groups), -1, 1)

    def weigh_offsets(weights: Array, rows: Array) -> Array:
        return weights * (promote_to_float32(rows) - mean[None])

    sums = [sum_over_rows(weigh_offsets, *pair) for pair in zip(weights, groups, strict=True)]
    return sum(sums[1:], sums[0]) * factor


def standardize_offset(offset: Array, deviation: Array) -> Array:
    return jnp.clip(divide_or_zero(offset, deviation), -_MAX_RELATIVE_OFFSET, _MAX_RELATIVE_OFFSET)


def sum_blocks(direction: Array, velocity: Array, deviation: Array) -> BlockSums:
    """Summarize `direction` and `velocity`, both in units of each gene's `deviation`."""
    direction, velocity = materialize_on_cpu(
        (standardize_offset(direction, deviation), standardize_offset(velocity, deviation))
    )
    is_free = (deviation > 0).astype(direction.dtype)
    terms = direction**2, direction * velocity, velocity**2, is_free
    return BlockSums(*sum_in_blocks(terms, GUIDED.block_size))


def compare_with_velocity(sums: BlockSums, size: int) -> tuple[Array, Array]:
    """Return the agreement, cosine times √D, and the multiple of the velocity that is a trend."""
    total = BlockSums(*sum_jointly(sums, 0))
    direction_norm, velocity_norm = (
        jnp.sqrt(total.direction_square),
        jnp.sqrt(total.velocity_square),
    )
    cosine = divide_or_zero(total.product, direction_norm * velocity_norm)
    trend = GUIDED.trend_weight * divide_or_zero(direction_norm, velocity_norm)
    return cosine * math.sqrt(size), trend


def compute_unit_gradient(direction: Array, deviation: Array) -> Array:
    """Return the gradient in the genes' units, normalized to a root mean square of 1."""
    smallest = deviation.min(where=deviation > 0, initial=jnp.finfo(deviation.dtype).max)
    gradient = standardize_offset(direction, deviation) * divide_or_zero(smallest, deviation)
    gradient = divide_or_zero(gradient, abs(gradient).max())
    return divide_or_zero(gradient, jnp.sqrt(jnp.mean(gradient**2)))


def update_block_scales(scales: Array, sums: BlockSums, trend: ArrayLike) -> Array:
    """Shrink the blocks that hold more of the standardized direction than chance explains.

    `trend` times the velocity shows distance rather than curvature, so it does not count.
    """
    total = BlockSums(*sum_jointly(sums, 0))
    energy, total_energy = (x.direction_square - trend * x.product for x in (sums, total))
    # For a random direction this is a standardized χ².
    excess = energy * total.free_count - total_energy * sums.free_count
    excess = divide_or_zero(excess, total.direction_square)
    excess = divide_or_zero(excess, jnp.sqrt(2 * sums.free_count))
    log_change = jnp.minimum(GUIDED.block_rate * (GUIDED.block_recovery - excess), 1)
    return jnp.clip(scales * jnp.exp(log_change), GUIDED.min_block_scale, 1)
