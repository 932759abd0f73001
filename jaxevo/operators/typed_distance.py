"""The distance between members with typed genes, for Algorithm 6.

Its square is the sum of the Hamming distance of the bits and choices, the number of adjacent pairs
that two permutations do not share, and the squared differences of the integers and reals in units
of their ranges. That is a Euclidean distance between indicator vectors, so Eq. 18 holds as it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.gene_types import GeneTypes, invert_permutations
from jaxevo.core.search_space import compute_box_scale
from jaxevo.kernels.population import Distances
from jaxevo.operators.base import Context, Outcome

_BLOCK_ENTRIES = 2**20  # comparisons of genes, at one time


class _Features(NamedTuple):
    coordinates: Array  # of the bits, integers and reals
    options: Array
    successors: Array  # of each item of each permutation, which is taken as a cycle
    predecessors: Array


def _compute_features(parents: Array, children: Array, context: Context) -> _Features:
    types, rows = context.types, jnp.concatenate([parents, children])
    assert isinstance(types, GeneTypes)
    scale = types.get_latent_space(context.space).scale
    unit = scale / compute_box_scale(jnp.zeros_like(scale), jnp.ones_like(scale))
    unit = jnp.where(types.get_mask("binary") | (unit == 0), 1, unit)
    coordinates = types.convert_to_latent(rows) / unit[None]
    neighbours = [[jnp.zeros((len(rows), 0), jnp.int32)] for _ in range(2)]
    for segment in types.get_segments("permutation"):
        items = rows[:, segment.columns].astype(jnp.int32)
        for parts, shift in zip(neighbours, (-1, 1), strict=True):
            parts.append(
                jnp.take_along_axis(jnp.roll(items, shift, 1), invert_permutations(items), 1)
            )
    return _Features(
        coordinates[:, types.get_columns("binary", "integer", "real")],
        rows[:, types.get_columns("choice")],
        *(jnp.concatenate(parts, 1) for parts in neighbours),
    )


def _measure_squares(first: _Features, second: _Features) -> Array:
    """The squared distances between corresponding rows, which broadcast."""
    is_unshared = (first.successors != second.successors) & (
        first.successors != second.predecessors
    )
    count = jnp.sum(first.options != second.options, -1) + is_unshared.sum(-1)
    squares = jnp.sum((first.coordinates - second.coordinates) ** 2, -1)
    return squares + count.astype(squares.dtype)


def _take_features(features: _Features, index: Array | slice) -> _Features:
    return jax.tree.map(lambda x: x[index], features)


def _reduce_pairs(reduce: Callable[[Array, Array], Array], features: _Features) -> Array:
    """`reduce(index, squared distances to all members)` for each member, in O(N²·D) time."""

    def reduce_member(index: Array) -> Array:
        return reduce(index, _measure_squares(_take_features(features, index[None]), features))

    count, entries = len(features.options), sum(x.size for x in features)
    block_size = max(1, min(count, _BLOCK_ENTRIES // max(entries, 1)))
    return lax.map(reduce_member, jnp.arange(count), batch_size=block_size)


def measure_typed_geometry(
    parents: Array, children: Array, context: Context
) -> tuple[Array, Distances]:
    """The `geometry` for `compare`: the mean row, and the squares of the steps and the radii."""
    features, size = _compute_features(parents, children, context), len(parents)
    steps = _measure_squares(
        *(_take_features(features, x) for x in (slice(size), slice(size, None)))
    )
    coordinates = features.coordinates
    radii = jnp.sum((coordinates - coordinates.mean(0, keepdims=True)) ** 2, 1)
    if features.options.size or features.successors.size:
        # Σⱼ‖xᵢ − xⱼ‖² = 2N‖xᵢ − μ‖² + Σⱼ‖xⱼ − μ‖² gives the radii without the indicator vectors.
        others = features._replace(coordinates=coordinates[:, :0])
        means = _reduce_pairs(lambda _, squares: squares.mean(), others)
        radii += jnp.maximum(means - means.mean() / 2, 0)
    return (parents.mean(0) + children.mean(0)) / 2, (steps, radii[:size], radii[size:])


def measure_typed_best(outcome: Outcome) -> Array:
    features = _compute_features(outcome.parents, outcome.children, outcome.context)
    best = _take_features(features, jnp.argmin(outcome.fitness)[None])
    return jnp.sqrt(_measure_squares(best, features))


def measure_typed_nearest(outcome: Outcome) -> Array:
    features = _compute_features(outcome.parents, outcome.children, outcome.context)
    return jnp.sqrt(_reduce_pairs(lambda i, squares: squares.at[i].set(jnp.inf).min(), features))
