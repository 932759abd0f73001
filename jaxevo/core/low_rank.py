"""An array that is a shared base plus a member's own low-rank term."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRankArray:
    """`base + tensordot(left, right, 1)`, in the dtype of `base`.

    The axes of `base` are split in two groups. Stacked members add leading axes to `left` or
    `right`, and never to `base`.
    """

    base: Array
    left: Array  # (*base.shape[:split], rank)
    right: Array  # (rank, *base.shape[split:])


def materialize_array(array: Any) -> Array:
    """The values of one member's `LowRankArray`. Any other array is returned as it is."""
    if not isinstance(array, LowRankArray):
        return array
    dtype = jnp.float64 if array.base.dtype == jnp.float64 else jnp.float32
    base, left, right = (x.astype(dtype) for x in (array.base, array.left, array.right))
    return (base + jnp.tensordot(left, right, 1, precision="highest")).astype(array.base.dtype)
