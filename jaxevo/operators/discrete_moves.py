"""Moves for rows of typed genes: bits, integers and choices here, and permutations by leaf."""

import enum

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, take_rows
from jaxevo.operators.permutation_moves import PermutationMove, apply_permutation_moves

SCALAR_KINDS = ("binary", "integer", "choice")  # discrete, and valid gene by gene


class GeneMove(enum.IntEnum):
    """Those from `UNIFORM_CROSSOVER` on take genes from another member."""

    ONE_GENE = 0
    TWO_GENES = 1
    MANY_GENES = 2  # at a heavy-tailed rate, as in Doerr et al., Fast Genetic Algorithms (2017)
    EXCHANGE = 3  # of two different values in one leaf, which keeps their counts
    UNIFORM_CROSSOVER = 4
    TWO_POINT_CROSSOVER = 5


_TRIAL_COUNT = 8  # genes that are tried, to find one with another value


def change_genes(key: Array, rows: Array, types: GeneTypes, space: SearchSpace) -> Array:
    """Another value for every gene: a flipped bit, another option, or an integer step.

    A step is heavy-tailed: it is most often 1, and may span the range.
    """
    lower, upper = (bound[None] for bound in types.get_bounds(space))
    if not types.get_segments("integer", "choice"):
        return 1 - rows
    bits = random.bits(key, (len(rows), types.size))
    width = jnp.where(types.get_mask("real")[None], 0, upper - lower)
    changed = rows + 1 + random.sample_integers(bits, width.astype(jnp.int32)).astype(rows.dtype)
    changed = jnp.where(changed > upper, changed - (width + 1), changed)
    if types.get_segments("integer"):
        length = jnp.floor(jnp.exp(jnp.log1p(width) * random.uniform(bits, rows.dtype) ** 2))
        step = jnp.where(bits & 1, 1, -1) * jnp.clip(length, 1, width)
        step = jnp.where((rows + step < lower) | (rows + step > upper), -step, step)
        changed = jnp.where(types.get_mask("integer")[None], rows + step, changed)
    return jnp.clip(changed, lower, upper)


def _sample_columns(bits: Array, types: GeneTypes) -> Array:
    columns = types.get_columns(*SCALAR_KINDS)
    index = random.sample_integers(bits, columns.size)
    return materialize_on_cpu(take_rows(jnp.asarray(columns), index))


def apply_gene_moves(
    key: Array, rows: Array, moves: Array, types: GeneTypes, space: SearchSpace
) -> Array:
    """Apply a `GeneMove` to each row, or none for a negative one. The rows are the donors.

    A move that would leave its row as it is changes one gene instead.
    """
    key_moves, key_mask, key_values, key_trials = random.split(key, 4)
    is_scalar, count = types.get_mask(*SCALAR_KINDS), len(rows)
    bits = materialize_on_cpu(random.bits(key_moves, (4, count)))
    first, second = _sample_columns(bits[:2], types)[:, :, None]
    moves, column = moves[:, None], jnp.arange(types.size, dtype=jnp.int32)[None]
    draws = random.bits(key_mask, (count, types.size))
    gene_count, fraction = int(is_scalar.sum()), random.uniform(bits[2])[:, None]

    is_two_point = (jnp.minimum(first, second) <= column) & (column <= jnp.maximum(first, second))
    is_copied = jnp.where(
        moves == GeneMove.UNIFORM_CROSSOVER,
        random.bernoulli(draws, materialize_on_cpu(0.5 * gene_count ** -(fraction**2))),
        (moves == GeneMove.TWO_POINT_CROSSOVER) & is_two_point,
    )
    donors = take_rows(rows, materialize_on_cpu(random.sample_integers(bits[3], count)))
    children = jnp.where(is_copied & is_scalar[None], donors, rows)
    exchanged = _exchange_genes(key_trials, rows, first, types)
    exchanged = jnp.clip(exchanged, *(bound[None] for bound in types.get_bounds(space)))
    children = jnp.where(moves == GeneMove.EXCHANGE, exchanged, children)

    is_unchanged = jnp.all(children == rows, 1, keepdims=True) & (moves >= 0)
    rate = materialize_on_cpu(jnp.minimum(2 * gene_count ** (fraction**3 - 1), 0.5))
    is_changed = (column == first) | ((moves == GeneMove.TWO_GENES) & (column == second))
    is_changed |= (moves == GeneMove.MANY_GENES) & random.bernoulli(draws, rate) & is_scalar[None]
    changed = change_genes(key_values, rows, types, space)
    return jnp.where(is_unchanged & is_changed, changed, children)


def _exchange_genes(key: Array, rows: Array, first: Array, types: GeneTypes) -> Array:
    """Exchange the gene in the column `first` with another of its leaf that has another value."""
    starts, sizes = (
        take_rows(jnp.asarray(types.expand_values(values), jnp.int32), first)
        for values in ([x.start for x in types.segments], [x.size for x in types.segments])
    )
    trials = starts + random.sample_integers(random.bits(key, (len(rows), _TRIAL_COUNT)), sizes)
    own, others = (jnp.take_along_axis(rows, x, 1, mode="clip") for x in (first, trials))
    index = jnp.argmax(others != own, 1, keepdims=True)
    second, other = (jnp.take_along_axis(x, index, 1, mode="clip") for x in (trials, others))
    own, second, other = materialize_on_cpu((own, second, other))
    column = jnp.arange(types.size, dtype=jnp.int32)[None]
    return jnp.where(column == first, other, jnp.where(column == second, own, rows))


def move_permutations(
    key: Array, rows: Array, moves: Array, types: GeneTypes, has_donors: bool = False
) -> Array:
    """Apply each row's `PermutationMove` to one of its permutations, drawn by their lengths."""
    segments = [segment for segment in types.get_segments("permutation") if segment.size > 1]
    key_leaf, *keys = random.split(key, 1 + len(segments))
    ends = np.cumsum([0, *(segment.size for segment in segments)]).tolist()
    draw = random.sample_integers(random.bits(key_leaf, (len(rows),)), ends[-1])
    for index, segment in enumerate(segments):
        own_moves = jnp.where((ends[index] <= draw) & (draw < ends[index + 1]), moves, -1)
        items = rows[:, segment.columns].astype(jnp.int32)
        items = apply_permutation_moves(keys[index], items, own_moves, has_donors)
        rows = rows.at[:, segment.columns].set(items.astype(rows.dtype))
    return rows


def mutate_permutations(key: Array, rows: Array, is_mutated: Array, types: GeneTypes) -> Array:
    """An inversion, an insertion or a swap, in each row for which `is_mutated` is true."""
    key_kind, key_move = random.split(key)
    bits = random.bits(key_kind, (len(rows),))
    moves = random.sample_integers(bits, PermutationMove.COPY_POSITION)
    return move_permutations(key_move, rows, jnp.where(is_mutated, moves, -1), types)


def mutate_discrete_genes(
    key: Array, rows: Array, types: GeneTypes, space: SearchSpace, rate: ArrayLike | None = None
) -> Array:
    """Change each discrete gene at `rate`, or without one, exactly one discrete gene of each row.

    If any gene of a permutation is drawn, one of the row's permutations gets one move.
    """
    key_mask, key_values, key_moves = random.split(key, 3)
    if rate is None:
        columns = types.get_columns(*SCALAR_KINDS, "permutation")
        index = random.sample_integers(random.bits(key_mask, (len(rows),)), max(columns.size, 1))
        is_changed = (np.cumsum(~types.get_mask("real"), dtype=np.int32) - 1)[None] == index[
            :, None
        ]
    else:
        is_changed = random.bernoulli(random.bits(key_mask, (len(rows), types.size)), rate)
    changed = change_genes(key_values, rows, types, space)
    rows = jnp.where(is_changed & types.get_mask(*SCALAR_KINDS)[None], changed, rows)
    is_moved = jnp.any(is_changed & types.get_mask("permutation")[None], 1)
    return mutate_permutations(key_moves, rows, is_moved, types)
