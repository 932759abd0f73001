"""Products of arrays with labeled axes, in the forms that XLA runs fastest."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

RANK = "rank"  # the label of the axis that the two factors are summed over


class Labeled(NamedTuple):
    """An array with a label for each axis, as in `einsum`. No axis has size 1."""

    array: Array
    labels: tuple[Hashable, ...]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))


def label_axes(array: Array, labels: Sequence[Hashable]) -> Labeled:
    """Axes of size 1 are dropped, so at rank 1 there is no sum over the rank."""
    unit_axes = [axis for axis, size in enumerate(array.shape) if size == 1]
    kept = tuple(label for axis, label in enumerate(labels) if axis not in unit_axes)
    return Labeled(lax.squeeze(array, unit_axes), kept)


def get_accumulator_dtype(dtype: Any) -> np.dtype:
    """`dtype`, or float32 if that is wider."""
    return np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.float32)


def count_product_elements(a: Labeled, b: Labeled, kept: Collection[Hashable]) -> int:
    """The size of the result of `contract_arrays`."""
    return math.prod(size for label, size in (a.sizes | b.sizes).items() if label in kept)


def contract_arrays(
    a: Labeled, b: Labeled, kept: Collection[Hashable], dtype: Any, precision: Any
) -> Labeled:
    """The product, summed over the common labels that are not `kept`, in float32 or wider.

    A matrix product takes its operands in `dtype`.
    """
    accumulator = get_accumulator_dtype(dtype)
    common = [label for label in a.labels if label in b.labels]
    summed = [label for label in common if label not in kept]
    if not summed or len(common) == len(b.labels):
        # XLA fuses a broadcast or a reduction into its neighbors, where a dot is one more kernel.
        labels = (*a.labels, *(label for label in b.labels if label not in common))
        terms = lax.mul(*(_align_axes(x, labels).astype(accumulator) for x in (a, b)))
        total = lax.reduce_sum(terms, [labels.index(label) for label in summed])
        return Labeled(total, tuple(label for label in labels if label not in summed))
    batch = [label for label in common if label in kept]
    numbers: Any = [
        [[x.labels.index(k) for k in group] for x in (a, b)] for group in (summed, batch)
    ]
    operands = a.array.astype(dtype), b.array.astype(dtype)
    product = lax.dot_general(*operands, numbers, precision, accumulator)
    return Labeled(product, (*batch, *(k for k in a.labels + b.labels if k not in common)))


def add_product(
    array: Array, labels: Sequence[Hashable], a: Labeled, b: Labeled, dtype: Any, precision: Any
) -> Array:
    """`array`, whose axes have `labels`, plus the product of `a` and `b`, in its own dtype."""
    product = _align_axes(contract_arrays(a, b, labels, dtype, precision), labels)
    accumulator = get_accumulator_dtype(array.dtype)
    return lax.add(array.astype(accumulator), product.astype(accumulator)).astype(array.dtype)


def _align_axes(x: Labeled, labels: Sequence[Hashable]) -> Array:
    """The array with its axes in the order of `labels`, and size 1 for those that it lacks."""
    order = [x.labels.index(label) for label in labels if label in x.labels]
    missing = [axis for axis, label in enumerate(labels) if label not in x.labels]
    return jnp.expand_dims(lax.transpose(x.array, order), missing)
