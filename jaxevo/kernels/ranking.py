"""Ordering and counting over vectors with one entry for each member.

Each routine has two forms with equal results. Comparing all pairs is one kernel, which is faster
for short vectors. The general form uses sorts, prefix sums and scatters.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels.population import materialize_on_cpu, reduce_jointly, take_rows


class _Limits(NamedTuple):
    """The longest vectors for which comparing all pairs is the faster form."""

    cpu: int
    accelerator: int


_SORT_LIMITS = _Limits(cpu=512, accelerator=4096)  # where the general form sorts
_SORT_AND_COUNT_LIMITS = _Limits(cpu=512, accelerator=8192)  # where it sorts, and then does more
_SCATTER_LIMITS = _Limits(cpu=64, accelerator=4096)
_COUNT_LIMITS = _Limits(cpu=0, accelerator=4096)
_PREFIX_SUM_LIMIT = 2048  # on an accelerator; a longer prefix sum goes by blocks
_PREFIX_BLOCK_SIZE = 128

type Sum = Callable[..., Array]  # sum_terms(term, *vectors) sums term(*vectors) over its last axis


def _sum_directly(term: Callable[..., Array], *vectors: Array) -> Array:
    return term(*vectors).sum(-1, dtype=jnp.int32)


def _sum_by_halves(term: Callable[..., Array], *vectors: Array) -> Array:
    """XLA:CPU stores the terms of one long sum, but not those of two halves summed side by side."""
    size = len(vectors[0])
    first, second = (
        term(*(vector[half] for vector in vectors)).astype(jnp.int32)
        for half in (slice(size // 2, None), slice(size // 2))
    )
    second = jnp.pad(second, [(0, 0)] * (second.ndim - 1) + [(0, size % 2)])
    return jnp.add(*reduce_jointly((first, second), lax.add, 0, first.ndim - 1))


def _dispatch[T](
    run_pairwise: Callable[..., T], run_general: Callable[..., T], limits: _Limits, *args: Array
) -> T:
    def run_on_cpu(*args: Array) -> T:
        args = lax.optimization_barrier(args)
        return run_pairwise(_sum_by_halves, *args) if size <= limits.cpu else run_general(*args)

    size = len(args[0])
    default = partial(run_pairwise, _sum_directly) if size <= limits.accelerator else run_general
    return lax.platform_dependent(*args, cpu=run_on_cpu, default=default)


def _get_indices(like: Array) -> Array:
    return jnp.arange(len(like), dtype=jnp.int32)


def _to_ordinals(values: Array) -> Array:
    """Integers in the order of these floats. They sort twice as fast, and have a successor."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    word = lax.bitcast_convert_type(values, integer)
    return jnp.where(word < 0, jnp.iinfo(integer).min - word, word)


def _precedes(other: Array, other_ties: Array, words: Array, ties: Array) -> Array:
    """`[i, j]` says whether `other[j]` comes before `words[i]`."""
    return other[None] < words[:, None] + (other_ties[None] < ties[:, None]).astype(words.dtype)


def _rank_pairwise(sum_terms: Sum, words: Array) -> Array:
    index = _get_indices(words)
    return sum_terms(partial(_precedes, words=words, ties=index), words, index)


def compute_ranks(values: Array) -> Array:
    """The rank of each value in ascending order, from 0. Ties keep their order."""

    def run_general(words: Array) -> Array:
        index = _get_indices(words)
        return index.at[lax.sort_key_val(words, index)[1]].set(index, unique_indices=True)

    return _dispatch(_rank_pairwise, run_general, _SORT_LIMITS, _to_ordinals(values))


def compute_centered_ranks(values: Array) -> Array:
    """How many finite values are below each one, minus how many are above. It is 0 for an inf."""
    infinity = _to_ordinals(jnp.array(jnp.inf, values.dtype))

    def run_pairwise(sum_terms: Sum, words: Array) -> Array:
        def compare(other: Array) -> Array:
            is_below, is_above = other[None] < words[:, None], other[None] > words[:, None]
            return is_below.astype(jnp.int32) - (is_above & (other < infinity)[None]).astype(
                jnp.int32
            )

        return sum_terms(compare, words)

    def run_general(words: Array) -> Array:
        ordered = lax.sort(words, is_stable=False)
        start, end = (
            jnp.searchsorted(ordered, words, side, method="scan_unrolled")
            for side in ("left", "right")
        )
        return (start + end).astype(jnp.int32) - (words < infinity).sum(dtype=jnp.int32)

    words = _to_ordinals(values)
    ranks = _dispatch(run_pairwise, run_general, _SORT_AND_COUNT_LIMITS, words)
    return jnp.where(words < infinity, ranks, 0)


def rank_distinct(words: Array) -> Array:
    """How many of a few integers are below each one."""

    def run_pairwise(sum_terms: Sum, words: Array) -> Array:
        return sum_terms(lambda other: other[None] < words[:, None], words)

    return _dispatch(run_pairwise, partial(run_pairwise, _sum_directly), _SORT_LIMITS, words)


def _sum_preceding(counts: Array) -> Array:
    """The exclusive prefix sums of each row, in few kernels. For CUDA, `cumsum` is a loop."""
    row_count, length = counts.shape
    if length <= _PREFIX_SUM_LIMIT:
        index = jnp.arange(length)
        is_earlier = (index[None] < index[:, None])[None]
        return jnp.where(is_earlier, counts[:, None], 0).sum(2, dtype=counts.dtype)
    blocks = jnp.pad(counts, ((0, 0), (0, -length % _PREFIX_BLOCK_SIZE)))
    blocks = blocks.reshape(row_count, -1, _PREFIX_BLOCK_SIZE)
    within = _sum_preceding(blocks.reshape(-1, _PREFIX_BLOCK_SIZE)).reshape(blocks.shape)
    before = _sum_preceding(blocks.sum(2, dtype=counts.dtype))
    return (before[..., None] + within).reshape(row_count, -1)[:, :length]


def _count_packed(flags: Array) -> Array:
    """Running counts of each row. The prefix sum only runs over words that each hold 32 flags."""
    row_count, length = flags.shape
    bit = jnp.arange(32, dtype=jnp.uint32)[None, None]
    bits = jnp.pad(flags, ((0, 0), (0, -length % 32))).reshape(row_count, -1, 32)
    words = materialize_on_cpu((bits.astype(jnp.uint32) << bit).sum(2, dtype=jnp.uint32))
    before = lax.platform_dependent(
        lax.population_count(words),
        cpu=lambda counts: lax.optimization_barrier(lax.cumsum(counts, 1) - counts),
        default=_sum_preceding,
    )
    within = lax.population_count(words[..., None] << (31 - bit))
    counts = materialize_on_cpu(before[..., None] + within)
    return counts.reshape(row_count, -1)[:, :length].astype(jnp.int32)


def compute_running_counts(first: Array, second: Array) -> tuple[Array, Array]:
    """For each of two vectors of flags, the inclusive prefix sums."""

    def run_pairwise(sum_terms: Sum, first: Array, second: Array) -> tuple[Array, Array]:
        def mask_later(position: Array, flags: Array) -> Array:
            return jnp.where(position[None] <= index[:, None], flags[None], 0)

        index = _get_indices(first)
        packed = first.astype(jnp.int32) + (second.astype(jnp.int32) << 16)
        both = sum_terms(mask_later, index, packed)
        return both & 0xFFFF, both >> 16

    def run_general(first: Array, second: Array) -> tuple[Array, Array]:
        counts = _count_packed(jnp.stack([first, second]))
        return counts[0], counts[1]

    return _dispatch(run_pairwise, run_general, _COUNT_LIMITS, first, second)


def _find_kth_by_bisection(words: Array, count: Array) -> Array:
    """The `count`-th lowest integer, one bit at a time: ten times faster than a CPU's sort."""
    width = 8 * words.dtype.itemsize

    def refine_bit(bit: Array, low: Array) -> Array:
        middle = low + (jnp.ones_like(low) << jnp.asarray(width - 1 - bit, low.dtype))
        return jnp.where(_sum_by_halves(lambda word: word < middle, words) < count, middle, low)

    return lax.fori_loop(0, width, refine_bit, jnp.array(jnp.iinfo(words.dtype).min, words.dtype))


def _find_kth_by_sorting(words: Array, count: Array) -> Array:
    return lax.sort(words, is_stable=False)[count - 1]


def index_unselected(values: Array, count: Array) -> Array:
    """Negative for the `count` lowest values, and 0, 1, 2... in some order for the others."""

    def run_pairwise(sum_terms: Sum, words: Array, count: Array) -> Array:
        return _rank_pairwise(sum_terms, words) - count

    def run_general(words: Array, count: Array) -> Array:
        kth = lax.platform_dependent(
            words, count, cpu=_find_kth_by_bisection, default=_find_kth_by_sorting
        )
        equal_count, above_count = compute_running_counts(words == kth, words > kth)
        surplus = len(words) - count - above_count[-1]  # unselected, but equal to the k-th
        tied = equal_count - 1 - (equal_count[-1] - surplus)
        return jnp.where(words > kth, surplus + above_count - 1, jnp.where(words == kth, tied, -1))

    return _dispatch(run_pairwise, run_general, _SORT_AND_COUNT_LIMITS, _to_ordinals(values), count)


def _attach_empty_table(words: Array, group: Array) -> tuple[Array, Array, Array]:
    """Add a table below all `words`. It depends on `group`, as a constant would cost a launch."""
    table = jnp.minimum(group, 0).astype(words.dtype) + (jnp.iinfo(words.dtype).min + 1)
    return lax.optimization_barrier((words, group, table))


def find_group_maxima(values: Array, group: Array, ties: Array) -> Array:
    """Whether each value is the highest of its group, or of several the one with most `ties`.

    Groups are numbered from 0, below the length of the vector. A value whose group is -1 is not a
    maximum. `ties` are not negative, and are distinct within a group.
    """

    def run_pairwise(sum_terms: Sum, words: Array, group: Array, ties: Array) -> Array:
        def is_better(other: Array, other_ties: Array, other_group: Array) -> Array:
            is_higher = _precedes(~other, ~other_ties, ~words, ~ties)
            return is_higher & (other_group[None] == group[:, None])

        return (sum_terms(is_better, words, ties, group) == 0) & (group >= 0)

    def run_general(words: Array, group: Array, ties: Array) -> Array:
        # Values without a group are dropped: a GPU serializes atomic updates of one address.
        def is_maximum(words: Array, group: Array) -> Array:
            words, group, top = _attach_empty_table(words, group)
            top = top.at[group].max(words, mode="drop", wrap_negative_indices=False)
            return (group >= 0) & (words == take_rows(top, jnp.maximum(group, 0)))

        return is_maximum(ties, jnp.where(is_maximum(words, group), group, -1))

    words = _to_ordinals(values)
    return _dispatch(run_pairwise, run_general, _SCATTER_LIMITS, words, group, ties)


def look_up_values(queries: Array, labels: Array, values: Array) -> Array:
    """For each label in `queries`, the integer value that has it, or 0.

    Labels are distinct and below the length of `queries`. A negative one labels nothing.
    """

    def run_pairwise(sum_terms: Sum, queries: Array, labels: Array, values: Array) -> Array:
        def select_matches(label: Array, value: Array) -> Array:
            return jnp.where(label[None] == queries[:, None], value[None], 0)

        return sum_terms(select_matches, labels, values)

    def run_general(queries: Array, labels: Array, values: Array) -> Array:
        table = jnp.zeros_like(queries).at[labels]
        return take_rows(table.set(values, mode="drop", wrap_negative_indices=False), queries)

    return _dispatch(run_pairwise, run_general, _SCATTER_LIMITS, queries, labels, values)


def match_halves(values: Array, labels: Array, size: int) -> Array:
    """Pair the i-th lowest value with the i-th of the higher half. Ties keep their order.

    Returns, for each label below `size`, the label of its partner, or itself if it has no value.
    """
    identity, half = jnp.arange(size, dtype=labels.dtype), len(labels) // 2
    if half == 1:
        first, second = labels
        return jnp.where(identity == first, second, jnp.where(identity == second, first, identity))

    def run_pairwise(sum_terms: Sum, words: Array, labels: Array) -> Array:
        index = _rank_pairwise(sum_terms, words)
        partner = look_up_values(jnp.where(index < half, index + half, index - half), index, labels)
        return identity + look_up_values(identity, labels, partner - labels)

    def run_general(words: Array, labels: Array) -> Array:
        ordered = take_rows(labels, lax.sort_key_val(words, _get_indices(words))[1])
        entries = identity.at[ordered]
        return entries.set(jnp.roll(ordered, half), unique_indices=True, mode="promise_in_bounds")

    return _dispatch(run_pairwise, run_general, _SORT_LIMITS, _to_ordinals(values), labels)
