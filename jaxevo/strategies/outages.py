"""Keep the best member and the adaptation through failed evaluations under rescoring."""

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import Best, Scores

# The best member is evicted after this many consecutive failures beside others' finite scores.
_MAX_BEST_FAILURES = 10


def has_information(best: Best, scores: Scores) -> Array:
    """False in an outage: every evaluation failed, although an earlier one did not."""
    return jnp.isfinite(scores.fitness).any() | jnp.isinf(best.fitness)


def restore_best_score(
    best: Best, scores: Scores, index: Array | int, count: Array, is_best: Array | bool = True
) -> tuple[Scores, Array]:
    """Give the member at `index` the scores of `best` if it `is_best` and its evaluation failed.

    Also returns the new `count` of its consecutive failures.
    """
    has_failed = jnp.isinf(scores.fitness[index])
    count = jnp.where(has_failed, count + jnp.isfinite(scores.fitness).any().astype(count.dtype), 0)
    is_restored = has_failed & (count < _MAX_BEST_FAILURES) & is_best
    count = jnp.where(is_restored, count, 0)
    is_restored &= jnp.arange(scores.fitness.size) == index
    previous_aux = zip(scores.aux.items(), best.aux, strict=False)
    aux = {name: jnp.where(is_restored, old, new) for (name, new), old in previous_aux}
    return Scores(jnp.where(is_restored, best.fitness, scores.fitness), aux), count
