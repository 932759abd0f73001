"""The seed encoding: a member is the shared mean plus a perturbation that its seed determines.

A perturbation of a matrix is the outer product of two vectors of ±1, and that of any other leaf is
an array of ±1. All come from a hash, so no member is ever stored.
"""

import collections
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxevo.core.bounds import Limits
from jaxevo.core.contracts import Arrays, Encoding, Injection, Members
from jaxevo.core.low_rank import LowRankArray, materialize_array
from jaxevo.core.parameter_layout import Leaf, ParameterLayout
from jaxevo.core.scales import create_search_space
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random
from jaxevo.kernels.population import sum_over_rows

# The columns of a row, which is int32. The sign is 1 or -1, or 0 for the mean itself.
SEED, SIGN, PAIR = range(3)
_JITTER_STREAM = 0  # of random numbers. Each leaf has two more.
_MAX_STORED_LENGTH = 2**16  # A longer vector's perturbation is hashed wherever it is used.


class SeedBase(NamedTuple):
    mean: Arrays  # with the shapes and dtypes of `ParameterLayout.real`
    deviations: Array  # of the perturbation, one for each leaf


@dataclasses.dataclass(frozen=True)
class SeedEncoding(Encoding):
    # A seed's variance in each leaf is above or below the average by this fraction, so that the
    # scores show which leaves matter.
    jitter_depth: ClassVar[float] = 0.6

    def count_pairs(self, population_size: int) -> int:
        return (population_size - 1) // 2

    def get_pair_indices(self, rows: Array) -> Array:
        return rows[:, PAIR]

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        """The space has one scale for each leaf."""
        leaves, mean = layout.real.leaves, layout.convert_to_real(arrays)
        for leaf, scale in zip(leaves, limits[2], strict=True):
            if np.ndim(scale):
                raise ValueError(f"For mirrored pairs, scale must be one number for {leaf.name!r}.")
        scalars = ParameterLayout.from_leaves([Leaf("", (), layout.dtype, True)] * len(leaves))
        scale = jnp.broadcast_to(create_search_space(scalars, mean, *limits).scale, (len(leaves),))
        mean = [jnp.asarray(array, leaf.dtype) for leaf, array in zip(leaves, mean, strict=True)]
        members = Members(jnp.zeros(3, jnp.int32), SeedBase(mean, jnp.zeros_like(scale)))
        return members, SearchSpace(scale, None, None)

    def refer_to_arrays(self, shared: SeedBase, arrays: Arrays) -> SeedBase | None:
        def describe_array(array: Any) -> Any:
            return isinstance(array, Array) and (array.dtype, array.shape, array.devices())

        is_same = [*map(describe_array, arrays)] == [*map(describe_array, shared.mean)]
        return SeedBase(arrays, jnp.zeros_like(shared.deviations)) if is_same else None

    def factor_members(self, layout: ParameterLayout, members: Members) -> list[Any]:
        (mean, deviations), seed = members.shared, members.rows[SEED]
        sign = members.rows[SIGN].astype(layout.dtype)
        amplitudes = self.compute_amplitudes(seed, deviations) * sign
        arrays, factors = [], _sample_factors(layout, seed, amplitudes)
        for leaf, base, (left, *right) in zip(layout.searched, mean, factors, strict=True):
            left_shape, right_shape = _split_shape(leaf)
            if right:
                parts = left.reshape(*left_shape, 1), right[0].reshape(1, *right_shape)
                arrays.append(LowRankArray(base, *parts))
            else:
                values = base.astype(left.dtype) + left.reshape(left_shape)
                arrays.append(leaf.convert_from_real(values))
        return arrays

    def decode_members(self, layout: ParameterLayout, members: Members) -> Arrays:
        def decode_row(row: Array) -> Arrays:
            factored = self.factor_members(layout, members._replace(rows=row))
            return [*map(materialize_array, factored)]

        return (decode_row if members.rows.ndim == 1 else jax.vmap(decode_row))(members.rows)

    def inject_params(
        self, layout: ParameterLayout, shared: Any, old: Arrays, new: Arrays, is_changed: Array
    ) -> tuple[Injection | None, Any]:
        _, mean = super().inject_params(layout, shared.mean, old, new, is_changed)
        return None, shared._replace(mean=mean)

    def compute_amplitudes(self, seeds: Array, deviations: Array) -> Array:
        """The size of each seed's perturbation of each leaf. Its mean square is `deviations**2`."""
        jitter = sample_jitter(seeds, len(deviations), deviations.dtype)
        depth = self.jitter_depth if len(deviations) > 1 else 0
        return jnp.broadcast_to(deviations, jitter.shape) * jnp.sqrt(1 + depth * jitter)

    def sum_perturbations(self, layout: ParameterLayout, seeds: Array, weights: Array) -> Arrays:
        """The weighted sum of the seeds' perturbations of each leaf, for deviations of 1."""
        leaves = layout.real.leaves
        amplitudes = weights[:, None] * self.compute_amplitudes(
            seeds, jnp.ones(len(leaves), weights.dtype)
        )

        def sum_leaf(index: int, left: Array, right: Array | None = None) -> Array:
            def weigh_signs(weights: Array, seeds: Array) -> Array:
                streams = [_get_stream(index, 0)]
                return (
                    weights[:, :1] * _sample_signs(seeds, streams, left.shape[1], left.dtype)[:, 0]
                )

            if right is not None:
                return jnp.matmul(left.astype(right.dtype).T, right, precision="highest")
            if left.shape[1] <= _MAX_STORED_LENGTH:
                return left.sum(0)
            stacked = jnp.broadcast_to(amplitudes[:, index, None], left.shape)
            return sum_over_rows(weigh_signs, stacked, seeds)

        factors = _sample_factors(layout, seeds, amplitudes)
        return [sum_leaf(index, *factors[index]).reshape(x.shape) for index, x in enumerate(leaves)]


@dataclasses.dataclass(frozen=True)
class PolicyEncoding(SeedEncoding):
    """The seeds of `episodic`, which learns no factor for each leaf."""

    jitter_depth = 0.0

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        """A policy's last layer often starts near 0, which says nothing of its final size.

        So a matrix has at least the lowest gain of the others, where a gain is scale × √fan-in.
        Libraries order axes differently, so each fan-in is the one that gives the lower scale.
        """
        members, space = super().init_members(key, layout, arrays, limits, fixed)
        shapes = {i: leaf.shape for i, leaf in enumerate(layout.searched) if len(leaf.shape) > 1}
        if len(shapes) < 2:
            return members, space
        indices = np.array([*shapes])
        low_fans = np.array([min(shape) for shape in shapes.values()], space.scale.dtype)
        high_fans = np.array([*map(math.prod, shapes.values())], space.scale.dtype) / low_fans
        gains = space.scale[indices] * np.sqrt(low_fans)
        others = jnp.where(np.eye(len(indices), dtype=bool), jnp.inf, gains[None]).min(1)
        is_default = np.array([limits[2][index] is None for index in indices])
        lowest = jnp.where(is_default, others / np.sqrt(high_fans), 0)
        return members, space._replace(scale=space.scale.at[indices].max(lowest))


def create_rows(seeds: Array, population_size: int) -> Array:
    """The mean once or twice, and then each pair's positive and negative member."""
    member = np.arange(population_size) - (population_size - 2 * len(seeds))
    pair = np.where(member < 0, np.arange(population_size) % len(seeds), member // 2)
    sign = np.where(member < 0, 0, 1 - 2 * (member % 2))
    return jnp.stack([seeds[pair], sign.astype(np.int32), pair.astype(np.int32)], 1)


def sample_jitter(seeds: Array, leaf_count: int, dtype: DTypeLike) -> Array:
    """For each seed and leaf, 1 if the leaf's noise is stronger than on average, and else -1."""
    return _sample_signs(seeds, [_JITTER_STREAM], leaf_count, dtype)[..., 0, :]


def _sample_factors(layout: ParameterLayout, seeds: Array, amplitudes: Array) -> list[Arrays]:
    """For each leaf, its one or two flattened factors. The first is multiplied by the amplitude.

    Factors of one length are hashed together, which shortens the compilation of a deep model.
    """
    groups, factors = collections.defaultdict(list), [[] for _ in layout.searched]
    for index, leaf in enumerate(layout.searched):
        left_shape, right_shape = _split_shape(leaf)
        groups[0, math.prod(left_shape), amplitudes.dtype, not right_shape].append(index)
        if right_shape:
            groups[1, math.prod(right_shape), leaf.dtype, False].append(index)
    for (side, length, dtype, is_dense), indices in sorted(groups.items(), key=lambda x: x[0][0]):
        signs = _sample_signs(seeds, [_get_stream(i, side) for i in indices], length, dtype)
        signs = signs if side else signs * amplitudes[..., np.array(indices), None]
        if not is_dense or length <= _MAX_STORED_LENGTH:
            signs = lax.optimization_barrier(signs)  # or each row of a batch would hash them again
        for index, factor in zip(indices, jnp.unstack(signs, axis=-2), strict=True):
            factors[index].append(factor)
    return factors


def _get_stream(leaf_index: int, side: int) -> int:
    return _JITTER_STREAM + 1 + 2 * leaf_index + side


def _split_shape(leaf: Leaf) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the two factors with the fewest elements, or the leaf's own shape and ()."""
    shape = leaf.real.shape
    splits = [(shape[:axis], shape[axis:]) for axis in range(1, len(shape)) if not leaf.is_complex]
    split = min(splits, key=lambda parts: sum(map(math.prod, parts)), default=None)
    return split if split and 2 * sum(map(math.prod, split)) < leaf.size else (shape, ())


def _sample_signs(seeds: Array, streams: list[int], length: int, dtype: DTypeLike) -> Array:
    """Independent ±1, with the shape `(*seeds.shape, len(streams), length)`."""
    key, stream_ids = random.wrap_key(jnp.zeros(2, jnp.uint32)), np.array(streams, np.uint32)
    words = random.sample_bits_at(key, seeds[..., None], lax.broadcast(stream_ids, seeds.shape))
    columns = lax.broadcasted_iota(jnp.uint32, (*words.shape, length), words.ndim)
    bits = random.sample_bits_at(key, words[..., None], columns)
    return jnp.where(bits >> 31, 1, -1).astype(dtype)
