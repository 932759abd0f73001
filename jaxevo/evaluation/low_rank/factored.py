"""The interpreter's form of a `LowRankArray`, which transposes and slices preserve."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxevo.core.low_rank import LowRankArray
from jaxevo.evaluation.low_rank.contraction import (
    RANK,
    Labeled,
    add_product,
    get_accumulator_dtype,
    label_axes,
)


@dataclasses.dataclass(eq=False)
class Origin:
    """Records whether an input, or a value derived from it, fell back to materialization."""

    is_materialized: bool = False


def _get_current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


@dataclasses.dataclass(eq=False)
class Factored:
    """`scale * (base + (factors[0] * factors[1]).sum(-1))`, in the dtype of `base`.

    A factor has the axes of `base` and then the rank. It *spans* the axes on which it has the size
    of `base`, and has size 1 on the others.
    """

    base: Array
    factors: Sequence[Array]
    origin: Origin
    scale: Array | None = None  # not applied to `base`, because it may differ between members
    is_table_slice: bool = False  # some rows or columns of a matrix
    # For a view of another value: computes the dense array from that of the other.
    derive_dense: Callable[[], Array] | None = None
    _trace: Any = dataclasses.field(default_factory=_get_current_trace, init=False)
    _dense: Array | None = dataclasses.field(default=None, init=False)

    @classmethod
    def from_low_rank(cls, array: LowRankArray, origin: Origin) -> "Factored":
        split, ndim = array.left.ndim - 1, array.base.ndim
        left = lax.expand_dims(array.left, range(split, ndim))
        right = lax.expand_dims(jnp.moveaxis(array.right, 0, -1), range(split))
        return cls(array.base, (left, right), origin)

    def label_factors(self, labels: Sequence[Any]) -> list[Labeled]:
        """The factors, given the `labels` of the axes of `base`."""
        return [label_axes(factor, (*labels, RANK)) for factor in self.factors]

    def apply_scale(self, array: Array) -> Array:
        """Scale `array`, a linear function of the base and the low-rank term."""
        if self.scale is None:
            return array
        dtype = get_accumulator_dtype(array.dtype)
        return (array.astype(dtype) * self.scale.astype(dtype)).astype(array.dtype)

    def compute_dense(self) -> Array:
        """The values, computed once. This is not recorded as a fallback."""
        if self._dense is None:
            # In the trace that created this value, so that an inner loop does not repeat it.
            with core.set_current_trace(self._trace):
                self._dense = (self.derive_dense or self._add_factors)()
        return self._dense

    def _add_factors(self) -> Array:
        axes, dtype = range(self.base.ndim), get_accumulator_dtype(self.base.dtype)
        left, right = self.label_factors(axes)
        return self.apply_scale(add_product(self.base, axes, left, right, dtype, "highest"))


def materialize_value(value: Any) -> Any:
    """The fallback: a `Factored` as a dense array. Any other value is returned as it is."""
    if not isinstance(value, Factored):
        return value
    value.origin.is_materialized = True
    return value.compute_dense()


def count_long_axes(shape: Sequence[int]) -> int:
    """The number of axes whose size is not 1."""
    return sum(size != 1 for size in shape)


def wrap_selection(value: Factored, base: Array, factors: Sequence[Array]) -> Factored | Array:
    """A part of `value`. A vector is computed at once, since it is as small as its factors."""
    is_table_slice = count_long_axes(value.base.shape) == 2
    part = Factored(base, factors, value.origin, value.scale, is_table_slice)
    return part if count_long_axes(base.shape) > 1 else part.compute_dense()


def bind_equation(equation: Any, *operands: Any, **overrides: Any) -> Any:
    """Apply the primitive of `equation`, with `overrides` in place of those parameters."""
    params = equation.primitive.get_bind_params(equation.params | overrides)
    return equation.primitive.bind(*operands, **params)
