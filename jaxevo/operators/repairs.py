"""How `covariance_mutation` learns from mutants that clipping or the caller's repair has moved."""

import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import clip
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels import ranking
from jaxevo.kernels.population import promote_to_float32
from jaxevo.operators.base import Outcome
from jaxevo.operators.restarts import RestartState, compute_limits


def penalize_repairs(ranks: Array, state: RestartState, outcome: Outcome, is_local: Array) -> Array:
    """Rank the mutants again, with a penalty for the distance that a repair moved them."""
    scored = promote_to_float32(outcome.children[outcome.context.mutants])
    shift = divide_or_zero(
        scored - state.proposed[: ranks.size], state.distribution.deviation[None]
    )
    penalty = jnp.where(is_local, COVARIANCE.local_clip_penalty, COVARIANCE.clip_penalty)
    return ranking.compute_ranks(
        ranks.astype(scored.dtype) + penalty * ranks.size * jnp.mean(shift**2, 1)
    )


def find_clipped_genes(
    new: cma.CmaState, state: RestartState, outcome: Outcome, best: Array, unit: Array
) -> Array:
    """Return the genes whose long steps may skip an optimum just inside a bound or a projection."""
    context = outcome.context
    lower, upper, _ = compute_limits(context, best)
    is_outside = (new.mean <= lower) | (new.mean >= upper)

    # A repair that projects moves a gene in one direction, and one that rounds moves it in both.
    scored = promote_to_float32(outcome.children[context.mutants])
    shift = scored - clip(state.proposed[: len(scored)], context.lower, context.upper)
    threshold = COVARIANCE.min_projection_shift * state.distribution.deviation[None]
    up_count, down_count = jnp.sum(shift > threshold, 0), jnp.sum(shift < -threshold, 0)
    is_projected = (up_count * down_count == 0) & (2 * (up_count + down_count) >= len(scored))

    resolution = jnp.finfo(best.dtype).eps * abs(best)
    can_shrink = new.deviation > jnp.maximum(COVARIANCE.min_clipped_sigma * unit, resolution)
    return (is_outside | is_projected) & can_shrink


def shrink_genes(state: cma.CmaState, is_selected: Array, best: Array) -> cma.CmaState:
    """Shorten the steps of the selected genes, and center them on `best`."""
    factor = jnp.where(is_selected, COVARIANCE.clipped_decay, 1)[:, None] * state.factor
    return state._replace(mean=jnp.where(is_selected, best, state.mean), factor=factor)
