"""Arithmetic that the search distributions share. No intermediate value in it is NaN."""

import jax.numpy as jnp
from jax import Array

_MAX_RELATIVE_STEP = 1e12  # in units of max(scale, 1)
_OVERFLOW_MARGIN = 1e-6  # the longest step, as a fraction of the dtype's largest value


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return the quotient where `denominator` is positive and finite, and 0 elsewhere."""
    is_valid = (denominator > 0) & (denominator < jnp.inf)
    return jnp.where(is_valid, numerator / jnp.where(is_valid, denominator, 1), 0)


def subtract_scores(first: Array, second: Array) -> Array:
    """Return `first - second`, with 0 for two failed scores, which are both inf."""
    are_equal = first == second
    return jnp.where(are_equal, 0, first) - jnp.where(are_equal, 0, second)


def compute_row_norms(matrix: Array) -> Array:
    """Return the norm of each row. Rows are normalized first, so no square overflows."""
    tiny = jnp.finfo(matrix.dtype).tiny
    peak = jnp.clip(abs(matrix).max(1), tiny, 1 / tiny)
    return peak * jnp.linalg.norm(matrix / peak[:, None], axis=1)


def compute_max_step(scale: Array) -> Array:
    """Return the step limit that keeps genes finite on an objective without a minimum."""
    limit = _OVERFLOW_MARGIN * float(jnp.finfo(scale.dtype).max)
    return jnp.maximum(scale, jnp.minimum(_MAX_RELATIVE_STEP * jnp.maximum(scale, 1), limit))
