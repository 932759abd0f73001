"""Detect an objective's noise from rescored parents, and anneal the steps under it."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxevo.core.contracts import StrategyContext
from jaxevo.distributions.numerics import subtract_scores
from jaxevo.operators.base import Context, Outcome

_ROUNDING_TOLERANCE = 128  # machine epsilons: a long sum in another order differs by tens of them
_MIN_REMAINING_FRACTION = 0.03  # of the budget, so that steps never vanish


def have_scores_changed(old: Array, new: Array, gene_dtype: DTypeLike) -> Array:
    """Return whether each new score differs from the old one by more than rounding."""
    # An objective of float32 genes rounds like float32, even if its scores are stored in float64.
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (old.dtype, gene_dtype))
    return abs(subtract_scores(new, old)) > _ROUNDING_TOLERANCE * epsilon * abs(old)


def _detect_changes(outcome: Outcome) -> Array:
    old = outcome.context.fitness
    return have_scores_changed(old, outcome.fitness[: old.size], outcome.centre.dtype)


def have_parents_changed(outcome: Outcome) -> Array:
    """Return whether over three quarters of the parents' scores changed."""
    # The worst are excluded: a failure, or an episode that times out, always scores the same.
    old = outcome.context.fitness
    is_counted = old < old.max()
    return 4 * jnp.sum(is_counted & _detect_changes(outcome)) > 3 * is_counted.sum()


def has_best_changed(outcome: Outcome) -> Array:
    """Return whether the score of the best parent, which no mutation moves, changed."""
    return _detect_changes(outcome)[jnp.argmin(outcome.context.fitness)]


def get_remaining_fraction(context: Context | StrategyContext, dtype: DTypeLike) -> Array:
    """Return the unspent fraction of the budget. Noise averages out only if steps shrink too."""
    return jnp.maximum(1 - jnp.asarray(context.progress, dtype), _MIN_REMAINING_FRACTION)
