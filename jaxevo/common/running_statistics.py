"""The mean and variance of all that a policy has observed, and an objective's output with them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

MAX_DEVIATIONS = 5.0  # the limit of a normalized value, so that a rare event saturates no policy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RunningStatistics:
    """The count, mean and variance of some samples.

    As a part of `params` it is not searched. All members read the same values, and once in each
    generation the optimizer merges into it what the objective returns in `Observed`.
    """

    count: Array
    mean: Array
    variance: Array

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        """The leaves, in the order of the pytree."""
        return self.count, self.mean, self.variance

    @classmethod
    def create(cls, shape: int | Sequence[int]) -> "RunningStatistics":
        """The statistics of no sample, which normalize nothing."""
        return cls(jnp.zeros((), float), jnp.zeros(shape, float), jnp.zeros(shape, float))

    @classmethod
    def from_samples(
        cls, samples: ArrayLike, where: ArrayLike | None = None
    ) -> "RunningStatistics":
        """Of the samples along the first axis, or along all axes of `where` at which it is true."""
        samples = jnp.asarray(samples, float)
        count = jnp.ones(samples.shape[:1], float) if where is None else jnp.asarray(where, float)
        if samples.shape[: count.ndim] != count.shape:
            raise ValueError(
                f"where must have the leading shape of samples, {samples.shape}, not {count.shape}."
            )
        return cls(count, samples, jnp.zeros_like(samples)).reduce()

    def reduce(self) -> "RunningStatistics":
        """Merge statistics that are stacked along the axes of `count`, if they are finite."""
        axes, ndim = tuple(range(self.count.ndim)), self.mean.ndim
        entry_axes = tuple(range(len(axes), ndim))
        is_finite = jnp.all(jnp.isfinite(self.mean) & jnp.isfinite(self.variance), entry_axes)
        count = jnp.where(is_finite, self.count, 0)
        total = count.sum()
        weight = jnp.expand_dims(count / jnp.maximum(total, 1), entry_axes)
        is_used = weight > 0
        # Relative to one of the samples, a constant entry has a variance of exactly 0.
        origin = jnp.max(self.mean, axes, where=is_used, initial=-jnp.inf, keepdims=True)
        origin = jnp.where(total > 0, origin, 0)
        mean = origin + jnp.sum(weight * (self.mean - origin), axes, where=is_used, keepdims=True)
        variance = jnp.sum(weight * (self.variance + (self.mean - mean) ** 2), axes, where=is_used)
        return RunningStatistics(total, mean.reshape(variance.shape), variance)

    def merge(self, other: "RunningStatistics") -> "RunningStatistics":
        """The statistics of the samples of both."""
        return jax.tree.map(lambda *pair: jnp.stack(pair), self, other).reduce()

    def normalize(self, values: ArrayLike) -> Array:
        """`(values − mean) / deviation`, within ±5. A constant entry is only shifted."""
        values = jnp.asarray(values, self.mean.dtype)
        mean, variance = (jnp.broadcast_to(x, values.shape) for x in (self.mean, self.variance))
        scaled = (values - mean) * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
        return jnp.where(self.count > 0, jnp.clip(scaled, -MAX_DEVIATIONS, MAX_DEVIATIONS), values)


class Observed(NamedTuple):
    """An objective's fitness, with the statistics of the samples that it saw in this evaluation.

    `statistics` is one `RunningStatistics`, or a pytree of one for each in `params`, in order.
    """

    fitness: Any
    statistics: Any
