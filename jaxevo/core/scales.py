"""The search space of a parameter layout, with a default scale for each gene that has none."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.core.bounds import PerLeaf
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.search_space import SearchSpace, compute_box_scale
from jaxevo.kernels.segments import expand_segments, reduce_segments

# The ratio of geometric mean to root mean square is 0.53 for samples of one normal distribution.
# Below this ratio, the genes of a leaf are taken to have different units.
_MIN_MEAN_RATIO = 0.2
# A gene is an outlier if the smallest of its leaf's samples is that small with this probability.
_OUTLIER_PROBABILITY = 0.01
# Bounds whose scale exceeds max(initial magnitude, 1) by this factor are treated as infinite.
_LOOSE_BOUNDS_RATIO = 1e4


def _clip_peak(peak: Array) -> Array:
    """Return a divisor for magnitudes up to `peak`, after which no square overflows."""
    limits = jnp.finfo(peak.dtype)
    return jnp.clip(peak, limits.tiny, 1 / limits.tiny)


def _compute_rms(magnitudes: Array, axis: int | None = None) -> Array:
    peak = _clip_peak(magnitudes.max(axis, keepdims=True))
    return peak.squeeze(axis) * jnp.sqrt(jnp.mean((magnitudes / peak) ** 2, axis))


def _get_magnitudes(array: Array, lower: Array | None, upper: Array | None) -> Array:
    """Return the absolute initial values, after clipping unless that takes them towards 0."""
    lower, upper = (x if x is None else jnp.broadcast_to(x, array.shape) for x in (lower, upper))
    clipped = abs(jnp.clip(array, lower, upper))
    magnitudes = jnp.where(clipped >= 1, clipped, jnp.minimum(abs(array), 1))
    return jnp.where(jnp.isfinite(magnitudes), magnitudes, 0)


def _compute_gene_magnitudes(
    layout: ParameterLayout, arrays: Sequence[Array], lower: Array | None, upper: Array | None
) -> Array:
    """Return the initial magnitude of each gene, from one model or from a stacked population."""

    def reduce_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
        if array.shape == shape:
            return array
        magnitudes = _get_magnitudes(jnp.asarray(array, layout.dtype), None, None)
        axis = 0 if array.shape[1:] == shape else None
        return jnp.broadcast_to(_compute_rms(magnitudes, axis), shape)

    pairs = [(array, leaf.shape) for array, leaf in zip(arrays, layout.searched, strict=True)]
    leading = arrays[0].shape[:1]
    if all(leading and array.shape == leading + shape for array, shape in pairs):
        rows = layout.flatten_arrays(arrays, leading)
        return _compute_rms(_get_magnitudes(rows, lower, upper), 0)
    # An adapter's genes do not correspond to its leaf's values, so they share one magnitude.
    genes = layout.flatten_arrays([reduce_to_shape(*pair) for pair in pairs])
    return _get_magnitudes(genes, lower, upper)


def _compute_initial_scales(layout: ParameterLayout, magnitudes: Array) -> Array:
    """Return a leaf's root mean square for its genes that share a magnitude, or else their own.

    A leaf of zeros gets the mean of the other leaves, or else 1/√fan-in.
    """
    dtype, sizes = layout.dtype, [leaf.size for leaf in layout.searched]
    reduce = functools.partial(reduce_segments, sizes=sizes)
    expand = functools.partial(expand_segments, sizes=sizes)
    size, is_nonzero = np.array(sizes, dtype), magnitudes > 0
    peak = _clip_peak(reduce(jnp.max, magnitudes))
    rms = peak * jnp.sqrt(reduce(jnp.sum, (magnitudes / expand(peak)) ** 2) / size)
    count = jnp.maximum(reduce(jnp.sum, is_nonzero.astype(dtype)), 1)
    geometric_mean = jnp.exp(reduce(jnp.sum, jnp.log(jnp.where(is_nonzero, magnitudes, 1))) / count)
    is_mixed = geometric_mean < _MIN_MEAN_RATIO * rms * jnp.sqrt(size / count)

    leaf_count = jnp.sum(rms > 0, dtype=dtype)
    fan_in = jnp.array([math.prod(leaf.shape[:-1]) for leaf in layout.searched], dtype)
    fallback = jnp.where(leaf_count > 0, jnp.sum(rms / jnp.maximum(leaf_count, 1)), fan_in**-0.5)
    shared = jnp.where(rms > 0, jnp.where(is_mixed, geometric_mean, rms), fallback)
    # A nonzero gene below this threshold keeps its own magnitude.
    threshold = jnp.where(is_mixed, jnp.inf, _OUTLIER_PROBABILITY / count * rms)
    return jnp.where(is_nonzero & (magnitudes < expand(threshold)), magnitudes, expand(shared))


def _has_one_scale(gene_shape: tuple[int, ...], array_shape: tuple[int, ...]) -> bool:
    """Whether a leaf is a scalar or an adapter, for which the default scale is one number."""
    return not gene_shape or gene_shape not in (array_shape, array_shape[1:])


def create_search_space(
    layout: ParameterLayout,
    arrays: Sequence[Array],
    lowers: PerLeaf,
    uppers: PerLeaf,
    scales: PerLeaf,
) -> SearchSpace:
    """Join the limits of the leaves. `arrays` are the searched leaves at the start."""

    def join_leaves(values: PerLeaf, missing: float) -> Array:
        parts = [jnp.asarray(missing if each is None else each, layout.dtype) for each in values]
        if len(parts) == 1 and not parts[0].ndim:
            return parts[0]
        shapes = (leaf.shape for leaf in layout.searched)
        return layout.flatten_arrays(list(map(jnp.broadcast_to, parts, shapes)))

    lower, upper = (
        join_leaves(bounds, missing) if any(bound is not None for bound in bounds) else None
        for bounds, missing in ((lowers, -np.inf), (uppers, np.inf))
    )
    # An array of scales may have NaN for the genes that take the default.
    if all(scale is not None and not np.ndim(scale) for scale in scales):
        return SearchSpace(join_leaves(scales, 0), lower, upper)
    magnitudes = _compute_gene_magnitudes(layout, arrays, lower, upper)
    default = _compute_initial_scales(layout, magnitudes)
    if len(arrays) == 1 and _has_one_scale(layout.searched[0].shape, arrays[0].shape):
        default = default[0]
    if lower is not None and upper is not None:
        box_scale = compute_box_scale(lower, upper)
        is_tight = box_scale / _LOOSE_BOUNDS_RATIO <= jnp.maximum(default, 1)
        default = jnp.where(is_tight, box_scale, default)
    if all(scale is None for scale in scales):
        return SearchSpace(default, lower, upper)
    explicit = join_leaves(scales, 0)
    return SearchSpace(jnp.where(explicit > 0, explicit, default), lower, upper)
