"""Bounds and scales of genes. Each is one number for all genes, or a vector with one for each."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxevo.kernels import random

_BOX_SCALE_FRACTION = 0.2  # of the distance between two bounds


class SearchSpace(NamedTuple):
    scale: Array
    lower: Array | None
    upper: Array | None


def _take_genes(values: Array, genes: Array | None, rank: int) -> Array:
    if not values.ndim:
        return values
    return values[genes] if genes is not None else jnp.expand_dims(values, range(rank - 1))


def get_bounds(
    lower: Array | None, upper: Array | None, genes: Array, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Return the bounds of the given genes, infinite where there are none."""
    return (
        jnp.array(-jnp.inf, dtype) if lower is None else _take_genes(lower, genes, genes.ndim),
        jnp.array(jnp.inf, dtype) if upper is None else _take_genes(upper, genes, genes.ndim),
    )


def clip(
    values: Array, lower: Array | None, upper: Array | None, genes: Array | None = None
) -> Array:
    """Clip whole rows, or the values of the given genes."""
    if lower is not None:
        values = jnp.maximum(values, _take_genes(lower, genes, values.ndim))
    if upper is not None:
        values = jnp.minimum(values, _take_genes(upper, genes, values.ndim))
    return values


def compute_box_scale(lower: Array, upper: Array) -> Array:
    """Return the scale that two bounds imply, which is inf if either is infinite."""
    return _BOX_SCALE_FRACTION * upper - _BOX_SCALE_FRACTION * lower


def interpolate_bounds(lower: Array, upper: Array, fraction: Array) -> Array:
    """Return the point at `fraction` of the way between two bounds. Infinite ones count as 0."""
    lower, upper = (jnp.where(jnp.isfinite(bound), bound, 0) for bound in (lower, upper))
    return lower * (1 - fraction) + upper * fraction


def reflect(values: Array, lower: Array, upper: Array) -> Array:
    """Reflect values at the bounds repeatedly, until they are inside."""
    width = upper - lower
    nearest = jnp.clip(values, lower, upper)
    excess = abs(values - nearest)
    is_periodic = (excess >= width) & (width > 0)
    period = jnp.where(is_periodic, 2 * width, 1)
    remainder = excess - period * jnp.floor(excess / period)
    depth = jnp.where(is_periodic, jnp.minimum(remainder, period - remainder), excess)
    depth = jnp.where(width > 0, depth, 0)
    return nearest + jnp.where(values < lower, depth, -depth)


def sample_population(
    key: Array, mean: Array, size: int, space: SearchSpace, fill_box: ArrayLike
) -> Array:
    """Sample normally around `mean`, with the deviation `space.scale`.

    With `fill_box`, a gene whose scale comes from its two bounds is uniform between them.
    """
    bits = random.bits(key, (size, mean.size))
    scale = space.scale.reshape(1, -1)
    samples = mean[None] + scale * random.normal(bits, mean.dtype)
    if space.lower is None and space.upper is None:
        return samples
    lower, upper = get_bounds(space.lower, space.upper, jnp.arange(mean.size)[None], mean.dtype)
    uniform = interpolate_bounds(lower, upper, random.uniform(bits, mean.dtype))
    # The factor of 2 allows for rounding: the scale of loose bounds is many times smaller.
    is_uniform = (compute_box_scale(lower, upper) / 2 <= scale) & fill_box
    samples = jnp.where(is_uniform, uniform, reflect(samples, lower, upper))
    return clip(samples, space.lower, space.upper)
