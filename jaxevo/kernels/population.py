"""Single passes over the population. None allocates a temporary array of its size."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_LANE_COUNT = 8  # floats in a vector register
_UNROLL_DEPTH = 16  # the longest sum that XLA:CPU unrolls
_BLOCK_SIZE = 2**18  # array elements: 1 MB of float32, which fits a CPU core's cache
_MIN_GROUPED_ENTRIES = 2**22  # from this size a column sum on a GPU is worth a second launch
_MIN_PARALLEL_SUMS = 2**14  # occupy all cores of a GPU
_MIN_GROUP_ROWS = 128
_MAX_UNSPLIT_ROWS = 4096  # XLA:GPU splits a longer column itself

# Row by row: from the first array to the second, from the first to a point, from the second to it.
type Distances = tuple[Array, ...]


def materialize_on_cpu[T](values: T) -> T:
    """Have XLA:CPU compute these once, rather than again inside each loop that reads them.

    On an accelerator that would cost a launch, and computing them again is the cheaper way.
    """
    return lax.platform_dependent(values, cpu=lax.optimization_barrier, default=lambda same: same)


def select_tree[T](condition: Array | bool, if_true: T, if_false: T) -> T:
    """`jnp.where` for two pytrees. An array that both share is returned unchanged."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def compute_if[T](condition: Array, compute: Callable[[], T], default: T) -> T:
    """`compute()` or `default`. A CPU skips the work, while on an accelerator a select fuses."""
    return lax.platform_dependent(
        cpu=lambda: lax.cond(condition, compute, lambda: default),
        default=lambda: select_tree(condition, compute(), default),
    )


def promote_to_float32(genes: Array) -> Array:
    """At least float32, in which all arithmetic on genes is done."""
    return genes if genes.dtype.itemsize >= 4 else genes.astype(jnp.float32)


def reduce_jointly(
    operands: Sequence[Array], combine: Callable[[Array, Array], Array], start: float, axis: int
) -> tuple[Array, ...]:
    """Several reductions in one loop, into which XLA also fuses the producers of the operands."""
    starts = tuple(jnp.array(start, operand.dtype) for operand in operands)
    return lax.reduce(tuple(operands), starts, lambda a, b: tuple(map(combine, a, b)), (axis,))


def sum_jointly(operands: Sequence[Array], axis: int) -> tuple[Array, ...]:
    """Several sums: one launch on an accelerator, but separate on a CPU, which vectorizes them."""
    return lax.platform_dependent(
        cpu=lambda: tuple(operand.sum(axis) for operand in operands),
        default=lambda: reduce_jointly(operands, lax.add, 0, axis),
    )


def sum_in_blocks(vectors: Sequence[Array], block_size: int) -> tuple[Array, ...]:
    """The sums of consecutive blocks of each vector. The last block may be shorter."""
    tail_size = len(vectors[0]) % block_size

    def sum_padded() -> tuple[Array, ...]:
        padded = (jnp.pad(vector, (0, -tail_size % block_size)) for vector in vectors)
        return sum_jointly([vector.reshape(-1, block_size) for vector in padded], 1)

    def sum_without_padding(vector: Array) -> Array:  # which XLA:CPU does not vectorize
        blocks, tail = jnp.split(vector, [len(vector) - tail_size])
        sums = blocks.reshape(-1, block_size).sum(1)
        return jnp.append(sums, tail.sum()) if tail_size else sums

    return lax.platform_dependent(
        cpu=lambda: tuple(map(sum_without_padding, vectors)), default=sum_padded
    )


def sum_and_minimize(terms: Sequence[Array], values: Array) -> tuple[Array, ...]:
    """The sum of each vector in `terms`, and then the minimum of `values`, in one loop."""

    def combine(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, ...]:
        return *map(lax.add, first[:-1], second[:-1]), lax.min(first[-1], second[-1])

    highest = jnp.iinfo(values.dtype).max if jnp.issubdtype(values.dtype, jnp.integer) else jnp.inf
    starts = *(jnp.zeros((), term.dtype) for term in terms), jnp.array(highest, values.dtype)
    return lax.reduce((*terms, values), starts, combine, (0,))


def _count_row_groups(rows: Array) -> int:
    """The number of equal groups of rows whose column sums would occupy a whole GPU."""
    row_count = len(rows)
    if rows.size < _MIN_GROUPED_ENTRIES or row_count > _MAX_UNSPLIT_ROWS:
        return 1
    limit = min(row_count // _MIN_GROUP_ROWS, 2 * _MIN_PARALLEL_SUMS * row_count // rows.size)
    return max((count for count in range(1, limit + 1) if row_count % count == 0), default=1)


def sum_in_row_groups(terms: Array) -> Array:
    """`terms.sum(0)`. For few columns XLA:GPU uses few cores, and stores `terms`, unless split."""
    if (group_count := _count_row_groups(terms)) == 1:
        return terms.sum(0)
    return lax.optimization_barrier(terms.reshape(group_count, -1, *terms.shape[1:]).sum(1)).sum(0)


def take_rows(rows: Array, index: Array) -> Array:
    """`rows[index]` for indices in range, without the checks that keep it from being vectorized."""
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select_merged_row(first: Array, second: Array, index: Array) -> Array:
    """Row `index` of the two arrays as if they were concatenated."""
    size = len(first)
    return jnp.where(index < size, take_rows(first, index % size), take_rows(second, index % size))


def sum_squared_differences(
    first: Array, second: Array, point: Array, *, axis: int = 1
) -> Distances:
    """The three squared distances of each row, in one pass."""
    first, second, point = map(promote_to_float32, (first, second, point))
    differences = (first - second, first - point, second - point)
    return reduce_jointly([each * each for each in differences], lax.add, 0, axis)


def _sum_squares_by_lanes(*arrays: Array) -> Distances:
    """XLA:CPU adds along a row one number at a time, unless it sees short stacks of vectors."""
    vector_count = arrays[0].shape[1] // _LANE_COUNT
    if vector_count < 2:
        return sum_squared_differences(*arrays)
    # Shallow stacks leave more partial sums to store, and a long tail is slow.
    depths = range(2, _UNROLL_DEPTH + 1)
    depth = min(depths, key=lambda depth: vector_count / depth + vector_count % depth)
    width = vector_count // depth * depth * _LANE_COUNT
    stacks = (rows[:, :width].reshape(len(rows), -1, depth, _LANE_COUNT) for rows in arrays)
    by_lane = lax.optimization_barrier(sum_squared_differences(*stacks, axis=2))
    totals = tuple(lanes.sum((1, 2)) for lanes in by_lane)
    if width == arrays[0].shape[1]:
        return totals
    tails = sum_squared_differences(*(rows[:, width:] for rows in arrays))
    return tuple(map(jnp.add, totals, tails))


def _average_separate_sums(first: Array, second: Array) -> Array:
    total = promote_to_float32(first).sum(0) + promote_to_float32(second).sum(0)
    return total / (2 * len(first))


def _measure_rows(
    sum_squares: Callable[..., Distances], first: Array, second: Array, point: Array | None
) -> tuple[Array, Distances]:
    point = _average_separate_sums(first, second) if point is None else point
    return promote_to_float32(point), sum_squares(first, second, materialize_on_cpu(point)[None])


def _measure_by_blocks(first: Array, second: Array, point: Array | None) -> tuple[Array, Distances]:
    """XLA:CPU would store a float32 copy of bfloat16 rows to sum them, so those go by blocks."""
    (size, width), stack_size = first.shape, _UNROLL_DEPTH * _LANE_COUNT
    columns = max(1, _BLOCK_SIZE // (size * stack_size)) * stack_size
    count = width // columns
    if count < 2 or first.dtype.itemsize >= 4:
        return _measure_rows(_sum_squares_by_lanes, first, second, point)

    def add_block(carry: Any, start: Array | int, length: int = columns) -> Any:
        def slice_block(genes: Array) -> Array:
            return lax.dynamic_slice_in_dim(genes, start, length, -1, allow_negative_indices=False)

        rows = slice_block(first), slice_block(second)
        if point is None:  # one copy to sum, where `_measure_rows` would make two
            total = materialize_on_cpu(promote_to_float32(rows[0]) + promote_to_float32(rows[1]))
            part = total.sum(0) / (2 * size)
        else:
            part = slice_block(point)
        part, sums = _measure_rows(_sum_squares_by_lanes, *rows, part)
        parts = lax.dynamic_update_slice(carry[0], part, (start,), allow_negative_indices=False)
        return parts, tuple(map(jnp.add, carry[1], sums))

    row, column = (jnp.zeros_like(x, jnp.float32) for x in (first[0], first[:, 0]))
    carry = row, (column,) * 3
    carry = lax.fori_loop(0, count, lambda index, carry: add_block(carry, index * columns), carry)
    return add_block(carry, count * columns, width % columns) if width % columns else carry


def compute_centroid(first: Array, second: Array) -> Array:
    """The mean of all rows: one reduction, unless XLA:GPU would store its terms."""
    is_narrow = first.shape[1] * _count_row_groups(first) < _MIN_PARALLEL_SUMS
    if is_narrow and first.size >= _BLOCK_SIZE:
        return _average_separate_sums(first, second)
    total = promote_to_float32(first) + promote_to_float32(second)
    return sum_in_row_groups(total / (2 * len(first)))


def _measure_on_accelerator(
    first: Array, second: Array, point: Array | None
) -> tuple[Array, Distances]:
    point = compute_centroid(first, second) if point is None else point
    return _measure_rows(sum_squared_differences, first, second, point)


def compute_squared_distances(
    first: Array, second: Array, point: Array | None = None
) -> tuple[Array, Distances]:
    """A point, by default the mean of all rows, and the squared distances to it."""
    if jax.sharding.get_abstract_mesh().size > 1:  # blocks would straddle the devices
        return _measure_rows(sum_squared_differences, first, second, point)
    return lax.platform_dependent(
        first, second, point, cpu=_measure_by_blocks, default=_measure_on_accelerator
    )


def sum_over_rows(term: Callable[..., Array], *arrays: Array) -> Array:
    """`term(*arrays).sum(0)`. XLA:CPU stores what it sums, so slices are added as they are made."""

    def sum_directly(*arrays: Array) -> Array:
        return term(*arrays).sum(0)

    def sum_by_groups(*arrays: Array) -> Array:
        return sum_in_row_groups(term(*arrays))

    def sum_by_slices(*arrays: Array) -> Array:
        height = len(arrays[0]) // _UNROLL_DEPTH
        starts = range(0, _UNROLL_DEPTH * height, height)
        slices = (term(*(x[start : start + height] for x in arrays)) for start in starts)
        total = jnp.sum(lax.optimization_barrier(sum(slices)), 0)
        return total + sum_directly(*(x[_UNROLL_DEPTH * height :] for x in arrays))

    if len(arrays[0]) < _UNROLL_DEPTH or max(x.size for x in arrays) < _BLOCK_SIZE:
        return sum_directly(*arrays)
    return lax.platform_dependent(*arrays, cpu=sum_by_slices, default=sum_by_groups)
