"""Restore the rows given to `tell` to the order of `ask`.

Operators identify a child by its row, so the order matters. `ask` records a fingerprint of each
candidate: a hash that identifies an unchanged row, and a sample of its columns that locates a
repaired one. Only genes can be repaired, so other rows have the hash alone.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.state import SearchSpec, State
from jaxevo.kernels.population import take_rows

_MAX_SAMPLE_COUNT = 2**14  # sampled values, over all candidates
MAX_ASSIGNMENT_SIZE = 1024  # candidates; an optimal assignment takes up to cubic time
_CPU_BLOCK_SHAPE = 16, 8  # the longest sum that XLA:CPU unrolls, and the words in a vector register
_MIN_BLOCKED_SIZE = 2**16  # words
_LARGEST_DIFFERENCE = 1e6  # in units of a column's range, so that squares stay finite


def _get_sample_count(layout: ParameterLayout, candidate_count: int) -> int:
    if candidate_count > MAX_ASSIGNMENT_SIZE:
        return 0
    return min(layout.size, _MAX_SAMPLE_COUNT // candidate_count)


def create_empty_fingerprints(spec: SearchSpec, candidate_count: int) -> Array:
    """The fingerprints of a state that waits for no `tell`."""
    sample_count = _get_sample_count(spec.layout, candidate_count) * spec.encoding.has_genes
    word_count = sample_count * spec.layout.dtype.itemsize // 4
    return jnp.zeros((candidate_count, 1 + word_count), jnp.uint32)


def replace_settings(state: State, **settings: Any) -> State:
    """`state` with another `rescore` or `layout`, which determine the shape of its fingerprints."""
    state = state.replace_spec(**settings)
    return state.replace(fingerprints=_create_fingerprints(state.spec, state.candidate_count))


@functools.partial(jax.jit, static_argnums=1)
def _create_fingerprints(spec: SearchSpec, candidate_count: int) -> Array:
    return spec.sharding.replicate_tree(create_empty_fingerprints(spec, candidate_count))


def _convert_to_words(values: Array) -> Array:
    """The bits of each row of `values`, as a row of 32-bit words."""
    unsigned = np.dtype(f"uint{8 * min(values.dtype.itemsize, 4)}")
    return lax.bitcast_convert_type(values, unsigned).astype(jnp.uint32).reshape(len(values), -1)


def _hash_words(words: Array) -> Array:
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def _sum_rows_in_blocks(words: Array) -> Array:
    """XLA:CPU stores the operand of a long sum, but fuses and vectorizes sums of short stacks."""
    block_count, remainder = divmod(words.shape[1], math.prod(_CPU_BLOCK_SHAPE))
    width = words.shape[1] - remainder
    blocks = words[:, :width].reshape(len(words), block_count, *_CPU_BLOCK_SHAPE)
    sums = lax.optimization_barrier(lax.reduce(blocks, np.uint32(0), lax.add, (2,)))
    return sums.sum((1, 2), dtype=jnp.uint32) + _sum_rows(words[:, width:])


def _sum_rows(words: Array) -> Array:
    return words.sum(1, dtype=jnp.uint32)


def _hash_rows(values: Array, seed: int) -> Array:
    """An integer sum, which unlike a floating-point one is the same in every program."""
    words = _convert_to_words(values)
    column = lax.broadcasted_iota(jnp.uint32, words.shape, 1) + np.uint32(seed % 2**32)
    hashes = _hash_words(words + column * np.uint32(0x9E3779B9))
    if hashes.size < _MIN_BLOCKED_SIZE or jax.sharding.get_abstract_mesh().size > 1:
        return _sum_rows(hashes)
    return lax.platform_dependent(hashes, cpu=_sum_rows_in_blocks, default=_sum_rows)


def hash_members(layout: ParameterLayout, arrays: Sequence[Array]) -> Array:
    """One hash for each member of the stacked searched `arrays`."""
    hashes, offset = jnp.zeros(len(arrays[0]), jnp.uint32), 1
    for leaf, array in zip(layout.searched, arrays, strict=True):
        hashes += _hash_rows(leaf.convert_to_real(array).astype(leaf.real.dtype), offset)
        offset += leaf.real.size
    return hashes


def compute_fingerprints(layout: ParameterLayout, arrays: Sequence[Array], genes: Array) -> Array:
    """For stacked searched `arrays`, and `genes`, their columns without the fixed ones."""
    hashes, sample_count = hash_members(layout, arrays), _get_sample_count(layout, len(genes))
    if not sample_count:
        return hashes[:, None]
    samples = genes[:, np.linspace(0, layout.size - 1, sample_count).round().astype(np.int32)]
    return jnp.concatenate([hashes[:, None], _convert_to_words(samples)], 1)


def _get_samples(fingerprints: Array, dtype: np.dtype) -> Array:
    words = fingerprints[:, 1:]
    pairs = words.reshape(len(words), -1, 2) if dtype.itemsize == 8 else words
    return lax.bitcast_convert_type(pairs, dtype)


def _argsort(values: Array) -> Array:
    return jnp.argsort(values, stable=True).astype(jnp.int32)


def match_hashes(asked: Array, told: Array) -> tuple[Array, Array]:
    """A told row for each asked one, and whether their hashes are equal.

    The rows without an equal are paired in their order.
    """
    count = len(asked)
    index = jnp.arange(count, dtype=jnp.int32)
    asked_order, told_order = _argsort(asked), _argsort(told)
    asked, told = asked[asked_order], told[told_order]
    # The k-th asked row with a given hash gets the k-th told row with it.
    position = index - jnp.searchsorted(asked, asked) + jnp.searchsorted(told, asked)
    is_equal = (position < count) & (told.at[position].get(mode="clip") == asked)
    rows = jnp.where(is_equal, told_order.at[position].get(mode="clip"), count)
    rows = jnp.zeros_like(rows).at[asked_order].set(rows)
    is_equal = rows < count
    unused = _argsort(jnp.zeros(count, bool).at[rows].set(True, mode="drop"))
    return jnp.where(is_equal, rows, unused[jnp.cumsum(~is_equal) - 1]), is_equal


def _assign_repaired_rows(asked: Array, told: Array, is_equal: Array) -> Array:
    """The order of the `told` samples with the least sum of squared distances to `asked`.

    It undoes any permutation of rows that were clipped, rounded, shifted or scaled. A row for
    which `is_equal` is true stays where it is.
    """
    index = jnp.arange(len(asked), dtype=jnp.int32)
    width = jnp.ptp(asked, 0)
    differences = (asked[:, None] - told[None]) / jnp.where(width > 0, width, np.inf)[None, None]
    differences = jnp.abs(differences)
    differences = jnp.where(differences < _LARGEST_DIFFERENCE, differences, _LARGEST_DIFFERENCE)
    distances = jnp.sum(differences**2, -1).astype(float)
    # A constant for each told row changes no assignment, and an outlier's would dominate the sum.
    distances -= distances.min(0, keepdims=True)
    is_unmatched = ~is_equal[:, None] & ~is_equal[None]
    excluded = jnp.where(index[:, None] == index[None], 0, 2 * len(asked) * distances.max() + 1)
    costs = jnp.where(is_unmatched, distances, excluded)

    def solve_assignment() -> Array:
        rows, columns = optax.assignment.hungarian_algorithm(costs)
        return index.at[rows].set(columns.astype(jnp.int32))

    # The solver is sequential, and is not needed if no two rows share their nearest.
    nearest = jnp.argmin(costs, 1).astype(jnp.int32)
    is_permutation = jnp.zeros(len(asked), bool).at[nearest].set(True).all()
    return lax.cond(is_permutation, lambda: nearest, solve_assignment)


def find_row_order(asked: Array, told: Array, fitness: Array, dtype: np.dtype) -> Array:
    """For each row of the `asked` fingerprints, the index of its row among the `told` ones."""
    index = jnp.arange(len(asked), dtype=jnp.int32)

    def match_rows() -> Array:
        if len(asked) > MAX_ASSIGNMENT_SIZE:
            # An unchanged row keeps its index, so that repaired rows given in order keep theirs.
            salt = _hash_words(index.astype(jnp.uint32) + 1)
            salt = jnp.where(asked[:, 0] == told[:, 0], salt, 0)
            return match_hashes(asked[:, 0] ^ salt, told[:, 0] ^ salt)[0]
        # Sorting by content first makes every tie independent of the given order.
        order = jnp.lexsort((_hash_rows(fitness[:, None], 1), told[:, 0])).astype(jnp.int32)
        rows, is_equal = match_hashes(asked[:, 0], told[order, 0])
        order = order[rows]
        samples = _get_samples(asked, dtype), _get_samples(take_rows(told, order), dtype)
        return order[_assign_repaired_rows(*samples, is_equal)]

    is_ordered = jnp.all(asked == told) | ~jnp.any(asked != 0)
    return lax.cond(is_ordered, lambda: index, match_rows)
