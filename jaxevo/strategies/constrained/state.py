"""The state of a constrained search, which holds the state of the strategy that it wraps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Best, StrategyState
from jaxevo.strategies.constrained.merit import RawScores
from jaxevo.strategies.constrained.progress import ProgressState


class ConstrainedState(NamedTuple):
    inner: PyTree  # the wrapped strategy's own `internal`
    merits: Array  # (N,), of the population
    leader: Best  # the best member by merit, relative to the population's `shared`
    leader_scores: RawScores  # one row
    weights: PyTree  # of the merit
    progress: ProgressState


def get_inner_state(state: StrategyState) -> StrategyState:
    inner, merits, leader, *_ = state.internal
    return StrategyState(state.population, merits, state.is_evaluated, leader, inner)


def store_inner_state(state: StrategyState, inner: StrategyState, **changes: Any) -> StrategyState:
    """The inverse of `get_inner_state`, with `changes` to other fields of `ConstrainedState`."""
    internal = state.internal._replace(
        inner=inner.internal, merits=inner.fitness, leader=inner.best
    )
    state = state._replace(population=inner.population, is_evaluated=inner.is_evaluated)
    return state._replace(internal=internal._replace(**changes))


def get_raw_scores(state: StrategyState) -> RawScores:
    assert state.constraints is not None
    return RawScores(state.fitness, state.constraints)


def store_raw_scores(state: StrategyState, scores: RawScores) -> StrategyState:
    return state._replace(fitness=scores.fitness, constraints=scores.constraints)


def discard_raw_scores(state: StrategyState, is_discarded: Array) -> StrategyState:
    fitness, constraints = get_raw_scores(state)
    fitness = jnp.where(is_discarded, jnp.inf, fitness)
    constraints = jnp.where(is_discarded[:, None], jnp.inf, constraints)
    return store_raw_scores(state, RawScores(fitness, constraints))


def convert_scores(state: StrategyState) -> StrategyState:
    """The inner scores in the dtype of the outer ones, after a change of precision."""
    old, dtype = state.internal, state.fitness.dtype
    fields = old.merits, old.leader._replace(row=None), old.leader_scores
    merits, leader, scores = jax.tree.map(lambda x: x.astype(dtype), fields)
    leader = leader._replace(row=old.leader.row)
    return state._replace(internal=old._replace(merits=merits, leader=leader, leader_scores=scores))
