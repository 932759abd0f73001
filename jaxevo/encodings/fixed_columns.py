"""Elements with `lower == upper`. They are stored once, and are not genes."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common import validation
from jaxevo.core.bounds import Limits
from jaxevo.core.parameter_layout import ParameterLayout


class FixedColumns(NamedTuple):
    """The map between a layout's C columns and its D genes."""

    values: Array  # (C,), the value of each fixed column, and 0 for a gene
    gene_indices: Array  # (C,), the gene of each column, and -1 for a fixed one
    column_indices: Array  # (D,), the column of each gene


def select_genes(fixed: Any, columns: Array) -> Array:
    """`columns` without the fixed ones, if `fixed`, a population's `shared`, holds any."""
    if not isinstance(fixed, FixedColumns):
        return columns
    return jnp.take(columns, fixed.column_indices, -1, mode="clip")


def expand_genes(fixed: Any, genes: Array) -> Array:
    """The inverse of `select_genes`."""
    if not isinstance(fixed, FixedColumns):
        return genes
    columns = jnp.take(genes, fixed.gene_indices, -1, mode="clip").astype(fixed.values.dtype)
    is_fixed = jnp.broadcast_to(fixed.gene_indices < 0, columns.shape)
    return jnp.where(is_fixed, jnp.broadcast_to(fixed.values, columns.shape), columns)


def find_fixed_columns(
    layout: ParameterLayout, limits: Limits
) -> tuple[ParameterLayout, FixedColumns | None]:
    """Remove the columns with equal concrete bounds from the genes, unless that leaves none."""
    bounds = zip(layout.real.leaves, *limits[:2], strict=True)
    masks = [np.broadcast_to(_compare_bounds(low, high), leaf.shape) for leaf, low, high in bounds]
    counts = [int(np.count_nonzero(mask)) if _has_true(mask) else 0 for mask in masks]
    if sum(counts) in (0, layout.size):
        return layout, None
    is_free = ~np.concatenate([mask.ravel() for mask in masks])
    sources = zip(masks, limits[0], counts, strict=True)
    values = [np.where(mask, low if count else 0, 0).ravel() for mask, low, count in sources]
    fixed: Any = (
        np.concatenate(values).astype(layout.dtype),
        np.where(is_free, np.cumsum(is_free) - 1, -1).astype(np.int32),
        np.flatnonzero(is_free).astype(np.int32),
    )
    remaining = iter(counts)
    leaves = (x._replace(fixed_count=next(remaining)) if x.searched else x for x in layout.leaves)
    return dataclasses.replace(layout, leaves=tuple(leaves)), FixedColumns(*fixed)


def _compare_bounds(low: Any, high: Any) -> Any:
    """`low == high`, or False unless both are concrete."""
    return not (low is None or high is None or validation.is_traced(low, high)) and low == high


def _has_true(mask: np.ndarray) -> bool:
    """`mask.any()`, without reading a broadcast axis more than once."""
    return bool(mask[tuple(slice(None if stride else 1) for stride in mask.strides)].any())


def select_free_elements(
    layout: ParameterLayout, fixed: FixedColumns | None, arrays: list[Array], limits: Limits
) -> tuple[ParameterLayout, list[Array], Limits]:
    """The layout, the real `arrays` and the limits of the genes alone.

    A partly fixed leaf becomes a vector of its free elements, and a fully fixed one is omitted.
    """
    if fixed is None:
        return layout.real, arrays, limits
    rows, first_column, first_gene = [], 0, 0
    for leaf, array, *settings in zip(layout.real.leaves, arrays, *limits, strict=True):
        gene_count, column_count = leaf.size - leaf.fixed_count, leaf.size
        if gene_count and leaf.fixed_count:
            indices = fixed.column_indices[first_gene : first_gene + gene_count] - first_column
            array = array.reshape(*array.shape[: array.ndim - len(leaf.shape)], -1)[..., indices]
            settings = [
                jnp.broadcast_to(each, leaf.shape).ravel()[indices] if np.ndim(each) else each
                for each in settings
            ]
            leaf = leaf._replace(shape=(gene_count,), fixed_count=0)
        if gene_count:
            rows.append((leaf._replace(dtype=layout.dtype), array, *settings))
        first_column, first_gene = first_column + column_count, first_gene + gene_count
    leaves, free_arrays, lowers, uppers, scales = map(list, zip(*rows, strict=True))
    return ParameterLayout.from_leaves(leaves), free_arrays, (lowers, uppers, scales)
