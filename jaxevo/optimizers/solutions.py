"""A strategy's `Solutions`, as the user's models and scores."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Solutions, Strategy
from jaxevo.core.members import combine_host_params, decode_members
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State


def get_solutions(
    state: State, strategy: Strategy, is_host: bool = False
) -> tuple[PyTree, Any] | None:
    """The valid solutions, stacked, and their scores in the user's signs. None without a set."""
    if (solutions := find_solutions(state, strategy)) is None:
        return None
    members, scores, is_valid, _ = solutions
    # Selecting on the device would compile a program for each number of solutions.
    arrays, scores, is_valid = jax.device_get((decode_members(state, members), scores, is_valid))
    arrays, scores = tuple(x[is_valid] for x in arrays), state.apply_signs(scores[is_valid])
    if is_host:
        return combine_host_params(state, arrays, members.statistics), scores
    return state.combine_params([*map(jnp.asarray, arrays)], members.statistics), jnp.asarray(
        scores
    )


def find_solutions(state: State, strategy: Strategy) -> Solutions | None:
    """Nothing is compiled for a strategy that has none."""
    return _call_strategy(state, strategy) if strategy.has_solutions else None


@jit_on_mesh
def _call_strategy(state: State, strategy: Strategy) -> Solutions | None:
    return strategy.get_solutions(state.strategy, state.context)
