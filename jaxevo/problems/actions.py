"""Action spaces, and the conversion of a policy's output to an action."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# A wider range is a placeholder for "unbounded", and does not indicate the values' scale.
_MAX_BOUNDED_RANGE = 1e3


class Discrete(NamedTuple):
    """The integers from 0 to `size` − 1."""

    size: int
    dtype: str

    def sample_outputs(self, outputs: Array, key: Array) -> Array:
        """Scores whose maximum is a sample of the softmax of `outputs`."""
        return outputs + jax.random.gumbel(key, outputs.shape, outputs.dtype)

    def count_outputs(self, is_stochastic: bool) -> int:
        del is_stochastic
        return self.size

    def squash_outputs(self, outputs: Array) -> Array:
        return outputs

    def convert_output(self, output: Array) -> Array:
        if output.shape == (self.size,):
            return jnp.argmax(output).astype(self.dtype)
        if output.shape == () and not jnp.issubdtype(output.dtype, jnp.floating):
            return output.astype(self.dtype)
        raise ValueError(
            f"policy returned {output.dtype} of shape {output.shape}; return an integer below "
            f"{self.size}, or one score for each of those choices"
        )


class Box(NamedTuple):
    """Arrays from `low` to `high`, of their shape. With no `dtype`, the policy's is kept."""

    low: np.ndarray
    high: np.ndarray
    dtype: str | None

    @classmethod
    def create(cls, low: Any, high: Any, shape: tuple[int, ...], dtype: str | None) -> "Box":
        low, high = (np.broadcast_to(np.asarray(x, np.float64), shape) for x in (low, high))
        return cls(low, high, dtype)

    def measure_ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The midpoint and half width of each entry's range, and whether it has one (else 0, 1)."""
        is_bounded = (self.high > self.low) & (self.high - self.low <= _MAX_BOUNDED_RANGE)
        low, high = np.where(is_bounded, self.low, -1), np.where(is_bounded, self.high, 1)
        return (low + high) / 2, (high - low) / 2, is_bounded

    def sample_outputs(self, outputs: Array, key: Array) -> Array:
        """A normal sample. `outputs` has the means, then the deviations before a softplus."""
        mean, deviation = jnp.split(outputs, 2)
        return mean + jax.nn.softplus(deviation) * jax.random.normal(key, mean.shape, mean.dtype)

    def count_outputs(self, is_stochastic: bool) -> int:
        return math.prod(self.low.shape) * (2 if is_stochastic else 1)

    def squash_outputs(self, outputs: Array) -> Array:
        """Map a network's outputs to the range of each bounded entry."""
        midpoint, width, is_bounded = self.measure_ranges()
        outputs = outputs.reshape(self.low.shape)
        midpoint, width = jnp.asarray(midpoint, outputs.dtype), jnp.asarray(width, outputs.dtype)
        return jnp.where(is_bounded, midpoint + width * jnp.tanh(outputs), outputs)

    def convert_output(self, output: Array) -> Array:
        if output.size != self.low.size:
            raise ValueError(
                f"policy returned {output.dtype} of shape {output.shape}; return an action of "
                f"shape {self.low.shape}"
            )
        action = output.reshape(self.low.shape).astype(self.dtype or output.dtype)
        return jnp.clip(action, *(jnp.asarray(x, action.dtype) for x in (self.low, self.high)))


type ActionSpace = Discrete | Box
