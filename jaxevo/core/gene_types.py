"""The type of each gene of a model with typed leaves, and the rows that are valid for it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.core.domains import Kind
from jaxevo.core.search_space import SearchSpace, clip, compute_box_scale, sample_population
from jaxevo.kernels import random


class Segment(NamedTuple):
    """The adjacent genes of one leaf. A plain array is of the kind "real"."""

    kind: Kind
    start: int
    stop: int
    log: bool = False
    option_count: int = 0  # of a choice, or 2 for bits

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def size(self) -> int:
        return self.stop - self.start


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GeneTypes:
    segments: tuple[Segment, ...]

    @property
    def size(self) -> int:
        return self.segments[-1].stop

    @property
    def is_real(self) -> bool:
        """Whether every gene is."""
        return len(self.get_segments("real")) == len(self.segments)

    def get_segments(self, *kinds: Kind) -> list[Segment]:
        return [segment for segment in self.segments if segment.kind in kinds]

    def expand_values(self, values: list[int] | list[bool]) -> np.ndarray:
        """A value for each gene, from one for each segment."""
        return np.repeat(values, [segment.size for segment in self.segments])

    def get_mask(self, *kinds: Kind) -> np.ndarray:
        return self.expand_values([segment.kind in kinds for segment in self.segments])

    def get_columns(self, *kinds: Kind) -> np.ndarray:
        return np.flatnonzero(self.get_mask(*kinds)).astype(np.int32)

    @functools.cached_property
    def log_mask(self) -> np.ndarray:
        return self.expand_values([segment.log for segment in self.segments])

    def convert_to_latent(self, rows: Array) -> Array:
        """Rows in the coordinates of the search, which for `log=True` are logarithms."""
        if not self.log_mask.any():
            return rows
        return jnp.where(jnp.broadcast_to(self.log_mask, rows.shape), jnp.log(rows), rows)

    def convert_from_latent(self, latent: Array, like: Array) -> Array:
        """The inverse of `convert_to_latent`. It is exact where a gene equals that of `like`."""
        if not self.log_mask.any():
            return latent
        rows = jnp.where(jnp.broadcast_to(self.log_mask, latent.shape), jnp.exp(latent), latent)
        return jnp.where(latent == self.convert_to_latent(like), like, rows)

    def get_bounds(self, space: SearchSpace) -> tuple[Array, Array]:
        assert space.lower is not None  # A typed leaf has both bounds.
        assert space.upper is not None
        return jnp.broadcast_to(space.lower, self.size), jnp.broadcast_to(space.upper, self.size)

    def get_latent_space(self, space: SearchSpace) -> SearchSpace:
        """The continuous space in which each discrete value has an interval of width 1."""
        is_discrete = ~self.get_mask("real")
        lower, upper = map(self.convert_to_latent, self.get_bounds(space))
        padding = jnp.asarray(is_discrete / 2, lower.dtype)
        lower, upper = lower - padding, upper + padding
        has_own_scale = is_discrete | self.log_mask
        scale = jnp.where(has_own_scale, compute_box_scale(lower, upper), space.scale)
        return SearchSpace(scale, lower, upper)

    def select_latent_space(self, space: SearchSpace, *kinds: Kind) -> SearchSpace:
        """`get_latent_space` for the genes of some kinds."""
        return jax.tree.map(lambda x: x[self.get_columns(*kinds)], self.get_latent_space(space))

    def round_rows(self, rows: Array, space: SearchSpace) -> Array:
        """Round the discrete genes, and clip all genes to their bounds."""
        # The cast turns -0.0 into 0.0, so that equal rows have equal hashes.
        rounded = jnp.round(jnp.nan_to_num(rows)).astype(jnp.int32).astype(rows.dtype)
        return clip(jnp.where(self.get_mask("real")[None], rows, rounded), *space[1:])

    def repair_rows(self, rows: Array, space: SearchSpace) -> Array:
        """`round_rows`, with the genes of each permutation replaced by their ranks."""
        repaired = self.round_rows(rows, space)
        for segment in self.get_segments("permutation"):
            ranks = invert_permutations(jnp.argsort(rows[:, segment.columns], axis=1))
            repaired = repaired.at[:, segment.columns].set(ranks.astype(rows.dtype))
        return repaired

    def sample_rows(
        self, key: Array, mean: Array, count: int, space: SearchSpace, fills_bounds: bool = True
    ) -> Array:
        """Uniform samples of the typed leaves. Plain arrays are sampled around `mean`."""
        latent_space, is_real = self.get_latent_space(space), self.get_mask("real")
        fills_box = ~is_real[None] | self.log_mask[None] | fills_bounds
        latent = sample_population(
            key, self.convert_to_latent(mean), count, latent_space, fills_box
        )
        if self.get_segments("permutation"):
            sort_keys = random.uniform(random.bits(key, (count, self.size)), latent.dtype)
            latent = jnp.where(self.get_mask("permutation")[None], sort_keys, latent)
        return self.repair_rows(self.convert_from_latent(latent, mean[None]), space)


def invert_permutations(rows: Array) -> Array:
    """For each row of integers, the position of each item."""
    member, position = jnp.indices(rows.shape, jnp.int32, sparse=True)
    return (
        jnp.zeros(rows.shape, jnp.int32)
        .at[member, rows]
        .set(position, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)
    )
