"""The low-rank encoding: each member is a small adapter on one shared base model."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common import validation
from jaxevo.core.bounds import Limits
from jaxevo.core.contracts import Arrays, Encoding, Injection, Members
from jaxevo.core.low_rank import LowRankArray
from jaxevo.core.parameter_layout import Leaf, ParameterLayout
from jaxevo.core.scales import create_search_space
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random


class AdapterBase(NamedTuple):
    """What the adapters are added to, and the key of their bases."""

    base: Arrays  # with the shapes of `ParameterLayout.real`
    key: Array


@dataclasses.dataclass(frozen=True)
class LowRankEncoding(Encoding):
    """See `low_rank`."""

    rank: int
    fold_every: int
    has_genes = True

    def get_gene_layout(self, layout: ParameterLayout) -> ParameterLayout:
        leaves = tuple(
            Leaf(leaf.name, (max(shape), self.rank) if shape else leaf.shape, layout.dtype, True)
            for leaf in layout.real.leaves
            for shape in [self._get_matrix_shape(leaf)]
        )
        return ParameterLayout.from_leaves(leaves)

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        """An adapter has the scale of the leaf that it adapts."""
        adapters, arrays = self.get_gene_layout(layout), layout.convert_to_real(arrays)
        leaves, scales = layout.real.leaves, limits[2]
        for leaf, adapter, scale in zip(leaves, adapters.leaves, scales, strict=True):
            if np.ndim(scale) and adapter.shape != leaf.shape:
                raise ValueError(f"With an encoding, scale must be one number for {leaf.name!r}.")
        shared = AdapterBase([x.astype(layout.dtype) for x in arrays], jax.random.key_data(key))
        members = Members(jnp.zeros(adapters.size, layout.dtype), shared)
        return members, create_search_space(adapters, arrays, *limits)

    def decode_members(self, layout: ParameterLayout, members: Members) -> Arrays:
        return layout.convert_from_real(self._merge_adapters(layout, members))

    def factor_members(
        self, layout: ParameterLayout, members: Members
    ) -> list[Array | LowRankArray]:
        """`decode_members` for one row, where a real leaf with an adapter is a `LowRankArray`."""
        arrays: list[Array | LowRankArray] = []
        for leaf, parts in zip(layout.searched, self._split_leaves(layout, members), strict=True):
            base, adapter, basis = parts
            if basis is None or leaf.is_complex:
                arrays.append(leaf.convert_from_real(_merge_adapter(*parts, ())))
                continue
            left, right = (adapter, basis) if _is_tall(base, basis) else (basis.T, adapter.T)
            left = left.reshape(*leaf.shape[:-1], self.rank)
            arrays.append(LowRankArray(leaf.convert_from_real(base), left, right))
        return arrays

    def encode_members(self, layout: ParameterLayout, arrays: Arrays, like: Members) -> Array:
        """The adapters that fit stacked arrays in the least-squares sense."""
        adapters, count = [], len(arrays[0])
        parts = layout.convert_to_real(arrays), self._sample_bases(layout, like), like.shared.base
        for leaf, array, basis, base in zip(layout.real.leaves, *parts, strict=True):
            change = array.astype(base.dtype) - base[None]
            if basis is not None:
                order = "rc" if _is_tall(base, basis) else "cr"
                change = change.reshape(count, -1, leaf.shape[-1])
                inverse = jnp.linalg.pinv(basis)
                change = jnp.einsum(f"n{order},ck->nrk", change, inverse, precision="highest")
            adapters.append(change)
        rows = self.get_gene_layout(layout).flatten_arrays(adapters, (count,))
        return rows.astype(like.rows.dtype)

    def inject_params(
        self, layout: ParameterLayout, shared: Any, old: Arrays, new: Arrays, is_changed: Array
    ) -> tuple[Injection | None, Any]:
        _, base = super().inject_params(layout, shared.base, old, new, is_changed)
        return None, shared._replace(base=base)

    def rebase_members(
        self, layout: ParameterLayout, best: Members, generation: Array, is_evaluated: Array
    ) -> tuple[AdapterBase, Array]:
        """Every `fold_every` generations, merge the best adapter and draw new bases."""

        def fold_adapter(shared: AdapterBase) -> AdapterBase:
            key = random.split(random.wrap_key(shared.key), len(shared.base) + 1)[-1]
            base = self._merge_adapters(layout, best._replace(shared=shared))
            return AdapterBase(base, jax.random.key_data(key))

        is_due = is_evaluated & (generation % self.fold_every == 0)
        return jax.lax.cond(is_due, fold_adapter, lambda shared: shared, best.shared), is_due

    def _get_matrix_shape(self, leaf: Leaf) -> tuple[int, int] | None:
        """The leaf as a matrix, if an adapter for it is smaller than the leaf itself."""
        if len(leaf.shape) < 2:
            return None
        shape = math.prod(leaf.shape[:-1]), leaf.shape[-1]
        return shape if min(shape) > self.rank else None

    def _sample_bases(self, layout: ParameterLayout, members: Members) -> list[Array | None]:
        """Scaled so that a weight moves by as much as the genes of its adapter do."""
        keys = random.split(random.wrap_key(members.shared.key), len(layout.searched))
        shapes, scale = map(self._get_matrix_shape, layout.real.leaves), self.rank**-0.5
        return [
            shape and random.normal(random.bits(key, (self.rank, min(shape))), layout.dtype) * scale
            for key, shape in zip(keys, shapes, strict=True)
        ]

    def _split_leaves(
        self, layout: ParameterLayout, members: Members
    ) -> list[tuple[Array, Array, Array | None]]:
        """The base, the adapter and the basis of each searched leaf."""
        adapters = self.get_gene_layout(layout).unflatten_genes(members.rows)
        bases = self._sample_bases(layout, members)
        return list(zip(members.shared.base, adapters, bases, strict=True))

    def _merge_adapters(self, layout: ParameterLayout, members: Members) -> Arrays:
        """The real arrays of the members, in the dtype of the base."""
        leading = members.rows.shape[:-1]
        return [_merge_adapter(*parts, leading) for parts in self._split_leaves(layout, members)]


def _is_tall(base: Array, basis: Array) -> bool:
    """Whether `basis` spans the last axis of `base`, and the adapter the others."""
    return basis.shape[1] == base.shape[-1]


def _merge_adapter(
    base: Array, change: Array, basis: Array | None, leading: tuple[int, ...]
) -> Array:
    """One leaf of members with the axes `leading`. Without a basis, `change` is added as it is."""
    if basis is not None:
        order = "rc" if _is_tall(base, basis) else "cr"
        change = jnp.einsum(f"...rk,kc->...{order}", change, basis, precision="highest")
    return jax.lax.broadcast(base, leading) + change.reshape(leading + base.shape)


def low_rank(rank: int, fold_every: int = 20) -> LowRankEncoding:
    """An `encoding` for models that are too large to store N times.

    A member's matrix is `base + adapter @ basis`. Its genes are the adapter, with `rank` columns
    for each entry of the matrix's longer side. The base and the random basis are shared. Vectors
    and narrow matrices are searched in full. The objective and `best` still see full models.

    Every `fold_every` generations the best member becomes the base and another basis is drawn, so
    the total change is not limited to that rank. The operators' states are then reset.

    >>> import jax.numpy as jnp, jaxevo
    >>> optimizer = jaxevo.published(16, encoding=jaxevo.low_rank(2))
    >>> optimizer.init(0, jnp.ones((300, 200))).population.rows.shape
    (16, 600)
    """
    rank = validation.check_count("rank", rank)
    return LowRankEncoding(rank, validation.check_count("fold_every", fold_every, 2))
