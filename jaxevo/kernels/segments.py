"""Consecutive segments of a vector, with a compile time that grows little with their number.

`jax.ops.segment_sum` is a floating-point scatter-add, which is not reproducible on a GPU.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.kernels.population import take_rows

_MIN_SEGMENT_COUNT = 16  # from which segments of equal size share a kernel
_MAX_SHARED_SIZE = 2**16  # a larger segment keeps its static offset, and so a known alignment


def split_segments(values: Array, sizes: Sequence[int]) -> list[Array]:
    """The segments of the last axis.

    XLA compiles a kernel for each static offset, but only one for equal slices at dynamic offsets.
    """
    counts = collections.Counter(sizes)
    is_enabled = len(sizes) >= _MIN_SEGMENT_COUNT and sum(sizes) < 2**31
    is_enabled &= jax.sharding.get_abstract_mesh().size <= 1
    segments = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    shared = {
        start: np.int32(start)
        for start, size in segments
        if counts[size] > 1 and size <= _MAX_SHARED_SIZE and is_enabled
    }
    offsets = lax.optimization_barrier(shared) if shared else {}
    return [
        lax.dynamic_slice_in_dim(values, offsets[start], size, -1, allow_negative_indices=False)
        if start in offsets
        else values[..., start : start + size]
        for start, size in segments
    ]


def reduce_segments(reduce: Callable[..., Array], values: Array, sizes: Sequence[int]) -> Array:
    """`reduce` for each segment, as in `jnp.sum`. Its result must not change with padding by 0."""
    if len(sizes) == 1:
        return reduce(values)[None]
    # Two levels limit the padding of each segment to the square root of the largest size.
    width, lengths = math.isqrt(max(sizes)), np.array(sizes)
    block_counts = -(-lengths // width)
    block_lengths = np.full(block_counts.sum(), width)
    block_lengths[block_counts.cumsum() - 1] = lengths - (block_counts - 1) * width
    partial_results = reduce(_pad_segments(values, block_lengths), axis=1)
    return reduce(_pad_segments(partial_results, block_counts), axis=1)


def expand_segments(values: Array, sizes: Sequence[int]) -> Array:
    """`values[i]` for each element of segment i."""
    if len(sizes) == 1:
        return jnp.broadcast_to(values, sizes)
    ends = _prevent_constant_folding(np.cumsum(sizes))
    return take_rows(values, jnp.searchsorted(ends, lax.iota(jnp.int32, sum(sizes)), "right"))


def _pad_segments(values: Array, lengths: np.ndarray) -> Array:
    """A row for each segment, padded with 0."""
    column = lax.iota(jnp.int32, int(lengths.max()))[None]
    starts, counts = _prevent_constant_folding(np.stack([lengths.cumsum() - lengths, lengths]))
    rows = values.at[starts[:, None] + column].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(column < counts[:, None], rows, 0)


def _prevent_constant_folding(indices: np.ndarray) -> Array:
    """XLA would otherwise compute an index for every element while it compiles."""
    return lax.optimization_barrier(jnp.asarray(indices, jnp.int32))
