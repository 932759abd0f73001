"""Rows of uniform offsets from the hash, and their weighted sum, which stores none of them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, sum_in_row_groups

_WIDTH = 12**0.5  # of the uniform distribution with a variance of 1
_CPU_BLOCK_ROWS = 8  # that one pass over the sum adds


def _sample_draws(key: Array, indices: Array, like: Array) -> Array:
    """For each index, a row of the size and dtype of `like`, uniform on (-1/2, 1/2)."""
    columns = jnp.arange(like.size, dtype=jnp.uint32)[None]
    return random.uniform(random.sample_bits_at(key, indices[:, None], columns), like.dtype) - 0.5


def sample_offsets(key: Array, indices: Array, is_sample: Array, deviation: Array) -> Array:
    """For each index, a row with the standard `deviation`, or of zeros unless it `is_sample`."""
    widths = materialize_on_cpu(jnp.where(is_sample, _WIDTH, 0).astype(deviation.dtype))
    draws = _sample_draws(key, indices, deviation)
    return widths[:, None] * materialize_on_cpu(deviation)[None] * draws


def sum_offsets(key: Array, indices: Array, weights: Array, deviation: Array) -> Array:
    """`weights @ sample_offsets(key, indices, True, deviation)`."""

    def weigh_draws(indices: Array, weights: Array) -> Array:
        return weights[:, None] * _sample_draws(key, indices, deviation)

    def add_block(total: Array, block: list[Array]) -> tuple[Array, None]:
        rows = (weigh_draws(*(x[i : i + 1] for x in block))[0] for i in range(_CPU_BLOCK_ROWS))
        return sum(rows, total), None

    def sum_by_blocks() -> Array:  # XLA:CPU would store all terms of one sum.
        padding = 0, -len(indices) % _CPU_BLOCK_ROWS
        blocks = [jnp.pad(x, padding).reshape(-1, _CPU_BLOCK_ROWS) for x in (indices, weights)]
        return lax.scan(add_block, jnp.zeros_like(deviation), blocks)[0]

    def sum_directly() -> Array:
        return sum_in_row_groups(weigh_draws(indices, weights))

    return _WIDTH * deviation * lax.platform_dependent(cpu=sum_by_blocks, default=sum_directly)
