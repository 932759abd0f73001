"""Directed rounding to a narrower floating-point dtype, for NumPy arrays and for tracers."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxevo.common import validation


def round_to_dtype(
    values: Any, dtype: DTypeLike, direction: Literal["down", "nearest", "up"]
) -> Any:
    """`values` in their own dtype, float32 or float64, rounded to numbers that `dtype` holds.

    It uses integer operations, because XLA removes a cast to `dtype` and back on a GPU. Finite
    values stay finite. No result is subnormal in the dtype of arithmetic, which XLA flushes to 0.
    """
    xp: Any = jnp if validation.is_traced(values) else np
    source, target = jnp.finfo(values.dtype), jnp.finfo(dtype)
    integer = np.dtype(f"int{source.bits}")

    def get_bits(number: Any) -> Any:
        return np.asarray(number, values.dtype).view(integer)

    arithmetic = jnp.finfo(np.float64 if target.bits == 64 else np.float32)
    smallest = max(float(target.smallest_subnormal), float(arithmetic.tiny))
    bits = xp.asarray(values).view(integer)
    magnitude, is_negative = bits & np.iinfo(integer).max, bits < 0

    # Below the smallest normal number of `dtype`, each halving loses one more bit.
    exponent_gap = (get_bits(target.tiny) >> source.nmant) - (magnitude >> source.nmant)
    lost_bit_count = xp.clip(exponent_gap, 0, target.nmant) + (source.nmant - target.nmant)
    lost_bits = (integer.type(1) << lost_bit_count) - 1
    if direction == "nearest":
        increment, is_outward = (lost_bits + 1) >> 1, magnitude > get_bits(smallest / 2)
    else:
        is_outward = (is_negative != (direction == "up")) & (magnitude > 0)
        increment = xp.where(is_outward, lost_bits, 0)
    largest = get_bits(target.max)
    rounded = (xp.minimum(magnitude, largest) + increment) & ~lost_bits
    underflow = xp.where(is_outward, get_bits(smallest), 0)
    rounded = xp.where(magnitude < get_bits(smallest), underflow, rounded)
    rounded = xp.where(magnitude >= get_bits(np.inf), magnitude, rounded)
    return xp.asarray(rounded | (bits & np.iinfo(integer).min), integer).view(values.dtype)
