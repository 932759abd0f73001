"""Distinguish a changed objective from rounding, and replace the scores that it made stale."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.core.contracts import Evaluator, Members, Scores, Strategy
from jaxevo.core.state import State
from jaxevo.kernels import random

# The difference between two scores of one point that is attributed to rounding.
HOST_ULP_COUNT = 16  # two calls of one function
PROGRAM_ULP_COUNT = 1000  # two programs for one device, in separate runs
_STEP_TOLERANCE = 1e-5  # relative: two parts of one training step


def are_equal_up_to_rounding(
    first: ArrayLike, second: ArrayLike, ulp_count: int = HOST_ULP_COUNT
) -> bool:
    """Scores that float32 holds exactly are taken to have been computed in float32."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    with np.errstate(over="ignore"):
        is_float32 = any(np.all(each.astype(np.float32) == each) for each in (first, second))
    epsilon = float(np.finfo(np.float32 if is_float32 else np.float64).eps)
    return bool(np.allclose(first, second, rtol=ulp_count * epsilon, atol=0))


def replace_scores(state: State, strategy: Strategy, scores: Scores, best_scores: Scores) -> State:
    """`state` with new scores, as a strategy takes them, for the population and the best member."""
    new = strategy.replace_scores(state.strategy, state.context, scores, best_scores)
    return state.replace(strategy=new)


def refresh_stale_scores(
    state: State, strategy: Strategy, evaluator: Evaluator, is_stale: Array
) -> State:
    """Evaluate the population again if `is_stale`, or if the best member's score has changed.

    The objective may close over leaves that another optimizer trains, or over a new batch.
    """

    def compute_scores(members: Members) -> Scores:
        scores = evaluator.evaluate_members(random.wrap_key(state.key), state, [members], ())
        return state.normalize_scores(scores)

    def compute_new_fields() -> Any:
        new = replace_scores(state, strategy, compute_scores(state.population), best_scores)
        return new.fitness, new.best

    def get_old_fields() -> Any:
        return state.fitness, state.best

    is_evaluated = state.strategy.is_evaluated
    best_scores = compute_scores(state.strategy.best_member._replace(rows=state.best.row[None]))
    is_close = jnp.isclose(best_scores.fitness[0], state.best.fitness, _STEP_TOLERANCE, 0)
    is_stale |= is_evaluated & ~is_close
    if validation.is_traced(is_stale):
        fitness, best = lax.cond(is_stale, compute_new_fields, get_old_fields)
    else:  # Outside `jit`, `cond` would compile again at each call.
        fitness, best = compute_new_fields() if is_stale else get_old_fields()
    state = state.replace_strategy(fitness=fitness, best=best, is_evaluated=is_evaluated | is_stale)
    return state.add_evaluations(1 + len(fitness) * is_stale.astype(jnp.int32))
