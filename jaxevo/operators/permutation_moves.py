"""Moves and a crossover for rows of permutations, as int32 arrays.

Every move is a short list of reversals. Those are computed from a few entries of each row, and
composed into one gather, so a row is written once whichever move it gets.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.gene_types import invert_permutations
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, take_rows


class PermutationMove(enum.IntEnum):
    """Those from `COPY_POSITION` on are crossovers: they take a feature from another member."""

    INVERSION = 0  # reverse a stretch
    INSERTION = 1  # move a short block elsewhere
    SWAP = 2  # exchange two items
    COPY_POSITION = 3  # swap an item to the position that it has in the donor
    COPY_EDGE_BY_INSERTION = 4  # move a short block next to its neighbour in the donor
    COPY_ONE_EDGE = 5  # a chain of inversions, each of which makes one of a donor's adjacencies
    COPY_TWO_EDGES = 6
    COPY_THREE_EDGES = 7


class _Reversal(NamedTuple):
    start: Array
    stop: Array  # exclusive


_REVERSAL_COUNT = 3
_MAX_BLOCK_LENGTH = 3  # items
_TRIAL_COUNT = 8  # positions that are tried, to find one at which a donor differs
_LOCAL_PROBABILITY = 0.3  # that the distance of a move is log-uniform instead of uniform


def _read_entries(table: Array, member: Array, column: Array) -> Array:
    entries = table.at[member, column].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return materialize_on_cpu(entries)


def _reflect_positions(position: Array, reversals: list[_Reversal]) -> Array:
    for start, stop in reversals:
        is_inside = (start <= position) & (position < stop)
        position = jnp.where(is_inside, start + stop - 1 - position, position)
    return position


def _wrap_positions(position: Array, size: int) -> Array:
    """`position % size` for positions within one period of the range, without a division."""
    return jnp.where(
        position < 0, position + size, jnp.where(position >= size, position - size, position)
    )


def _sample_signs(bits: Array) -> Array:
    return 2 * (bits >> 31).astype(jnp.int32) - 1


def _sample_targets(bits: Array, position: Array, size: int) -> Array:
    """Another position for each of the given ones."""
    local = (size ** random.uniform(bits[0])).astype(jnp.int32).clip(1, size - 1)
    uniform = 1 + random.sample_integers(bits[0], size - 1)
    distance = jnp.where(random.bernoulli(bits[1], _LOCAL_PROBABILITY), local, uniform)
    return _wrap_positions(position + _sample_signs(bits[2]) * distance, size)


def _plan_inversion(position: Array, target: Array) -> list[_Reversal]:
    return [_Reversal(jnp.minimum(position, target), jnp.maximum(position, target) + 1)]


def _plan_swap(position: Array, target: Array) -> list[_Reversal]:
    (outer,) = _plan_inversion(position, target)
    return [outer, _Reversal(outer.start + 1, outer.stop - 1)]


def _plan_insertion(bits: Array, position: Array, target: Array, size: int) -> list[_Reversal]:
    """Move a block that ends at `position`, so that this end is next to `target`."""
    extent = _sample_signs(bits[0]) * random.sample_integers(bits[1], _MAX_BLOCK_LENGTH)
    other_end = jnp.clip(position + extent, 0, size - 1)
    other_end = jnp.where((other_end - target) * (position - target) > 0, other_end, position)
    (block,), gap = _plan_inversion(position, other_end), target + (bits[2] >> 31).astype(jnp.int32)
    # A gap that touches the block would move nothing, so the block passes the target instead.
    gap = jnp.where(gap == block.stop, gap + 1, jnp.where(gap == block.start, gap - 1, gap))
    is_forward, length = gap > block.stop, block.stop - block.start
    start, stop = jnp.minimum(block.start, gap), jnp.maximum(block.stop, gap)
    rest = jnp.where(is_forward, start, start + length), jnp.where(is_forward, stop - length, stop)
    moved = jnp.where(is_forward, stop - length, start)
    keeps_orientation = (block.start == position) == (gap > target)
    restored = _Reversal(moved, jnp.where(keeps_orientation, moved + length, moved))
    return [_Reversal(start, stop), _Reversal(*rest), restored]


def _plan_edge_chain(
    bits: Array,
    rows: Array,
    inverse: Array,
    donors: Array,
    first: tuple[Array, Array],
    depth: Array,
) -> list[_Reversal]:
    """Sequential edge exchanges, as in Lin and Kernighan (1973), but with the donors' edges.

    An inversion makes two adjacencies: one is the donor's, and the next inversion breaks the other.
    """
    (position, target), (count, size) = first, rows.shape
    member, side, reversals = jnp.arange(count), _sample_signs(bits[0]), []
    for step in range(_REVERSAL_COUNT):
        offset, is_active = (side + 1) >> 1, step < depth
        own_gap, target_gap = position + offset, target + offset
        start, stop = jnp.minimum(own_gap, target_gap), jnp.maximum(own_gap, target_gap)
        reversals.append(materialize_on_cpu(_Reversal(start, jnp.where(is_active, stop, start))))
        if step == _REVERSAL_COUNT - 1:
            break
        joined = _reflect_positions(target, reversals[-1:])
        is_beyond = (target - position) * side > 0
        position = _wrap_positions(jnp.where(is_beyond, target + side, position), size)
        side = jnp.where(is_beyond, -side, side)
        item = _read_entries(rows, member, _reflect_positions(position, reversals[::-1]))
        direction = _sample_signs(bits[step + 1])[None] * jnp.array([[1], [-1]], jnp.int32)
        donor = donors[step + 1][None]
        beside = _wrap_positions(_read_entries(inverse, donor, item[None]) + direction, size)
        neighbours = _read_entries(inverse, member[None], _read_entries(rows, donor, beside))
        targets = _reflect_positions(
            neighbours, [_Reversal(a[None], b[None]) for a, b in reversals]
        )
        is_new = _are_apart(position[None], targets, size) & (targets != joined[None])
        target = jnp.where(is_new[0], targets[0], targets[1])
        depth = jnp.where(is_new[0] | is_new[1], depth, 0)
    return reversals


def _are_apart(first: Array, second: Array, size: int) -> Array:
    """Whether two positions are neither equal nor adjacent, where the ends are adjacent."""
    return (abs(first - second) > 1) & (abs(first - second) < size - 1)


def _find_donor_feature(
    key: Array, rows: Array, inverse: Array, donor: Array, is_positional: Array
) -> tuple[Array, ...]:
    """Two positions whose items the donor has adjacent, or swapped, and whether any were found."""
    count, size = rows.shape
    bits, member = random.bits(key, (_TRIAL_COUNT, count)), jnp.arange(count)[None]
    position = materialize_on_cpu(random.sample_integers(bits, size))
    in_donor = _read_entries(inverse, donor[None], _read_entries(rows, member, position))
    beside = _wrap_positions(in_donor + _sample_signs(bits << 31), size)
    neighbour = _read_entries(inverse, member, _read_entries(rows, donor[None], beside))
    target = jnp.where(is_positional[None], in_donor, neighbour)
    is_apart = _are_apart(position, target, size)
    is_new = jnp.where(is_positional[None], target != position, is_apart)
    found = position[0], target[0], is_new[0]
    for trial in zip(position[1:], target[1:], is_new[1:], strict=True):
        found = tuple(jnp.where(trial[2], new, old) for new, old in zip(trial, found, strict=True))
    return materialize_on_cpu(found)


def apply_permutation_moves(key: Array, rows: Array, moves: Array, has_donors: bool) -> Array:
    """Apply a `PermutationMove` to each row, or none for a negative one. The rows are the donors.

    A crossover that finds nothing new in its donor makes the same kind of move at random.
    """
    count, size = rows.shape
    if size < 2:
        return rows
    key_moves, key_donor = random.split(key)
    bits = materialize_on_cpu(random.bits(key_moves, (13, count)))
    position = random.sample_integers(bits[0], size)
    position, target = materialize_on_cpu((position, _sample_targets(bits[1:4], position, size)))
    is_swap = (moves == PermutationMove.SWAP) | (moves == PermutationMove.COPY_POSITION)
    is_insertion = moves == PermutationMove.INSERTION
    is_insertion |= moves == PermutationMove.COPY_EDGE_BY_INSERTION
    plans = []
    if has_donors:
        inverse, donors = invert_permutations(rows), random.sample_integers(bits[4:7], count)
        donors = materialize_on_cpu(donors)
        *feature, is_found = _find_donor_feature(key_donor, rows, inverse, donors[0], is_swap)
        is_found &= moves >= PermutationMove.COPY_POSITION
        position, target = (
            jnp.where(is_found, *x) for x in zip(feature, (position, target), strict=True)
        )
        depth = moves - PermutationMove.COPY_EDGE_BY_INSERTION
        chain = _plan_edge_chain(bits[7:10], rows, inverse, donors, (position, target), depth)
        plans.append((is_found & (depth > 0), chain))
    plans.append((is_swap, _plan_swap(position, target)))
    plans.append((is_insertion, _plan_insertion(bits[10:], position, target, size)))
    plans.append((moves >= 0, _plan_inversion(position, target)))

    def select_reversal(step: int) -> _Reversal:
        start = stop = jnp.zeros(count, jnp.int32)
        for is_selected, plan in reversed(plans):
            own = plan[step] if step < len(plan) else (0, 0)
            start, stop = (
                jnp.where(is_selected, own[0], start),
                jnp.where(is_selected, own[1], stop),
            )
        return materialize_on_cpu(_Reversal(start[:, None], stop[:, None]))

    member, column = jnp.indices(rows.shape, jnp.int32, sparse=True)
    reversals = [select_reversal(step) for step in reversed(range(_REVERSAL_COUNT))]
    return _read_entries(rows, member, _reflect_positions(column, reversals))


def cross_orders(key: Array, rows: Array, mate: Array) -> Array:
    """Order crossover: keep a stretch that both mates share, with the rest in the mate's order."""
    member = jnp.arange(len(rows), dtype=mate.dtype)[:, None]
    pair = jnp.minimum(member, mate[:, None])
    ends = [
        random.sample_integers(random.sample_bits_at(key, pair, i), rows.shape[1]) for i in (0, 1)
    ]
    (kept,), donors = _plan_inversion(*ends), take_rows(rows, mate)
    position = _read_entries(invert_permutations(rows), member, donors)
    is_kept = (kept.start <= position) & (position < kept.stop)
    rank = jnp.cumsum(~is_kept, 1, jnp.int32) - 1
    free_position = jnp.where(rank < kept.start, rank, rank + kept.stop - kept.start)
    return rows.at[member, jnp.where(is_kept, position, free_position)].set(donors)
