"""Under noise, use the evaluations that rescoring spends on parents to search other basins."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxevo.core.contracts import Distribution
from jaxevo.kernels import random
from jaxevo.kernels.population import promote_to_float32, select_merged_row, select_tree, take_rows
from jaxevo.operators import noise
from jaxevo.operators.base import (
    Context,
    Operator,
    Outcome,
    get_distribution,
    get_restart_count,
    mark_best_parent,
)
from jaxevo.operators.config import record_config


@dataclass(frozen=True)
class ExplorationConfig:
    """Tuned on the control tasks of benchmarks/control.py, with 12 hidden units."""

    elite_count: int = 4  # members
    median_sigma: float = 0.7  # scales
    warmup: int = 20  # evaluations per gene
    win_limit: int = 10  # consecutive generations, after which `main` restarts
    noise_free_limit: int = 10  # consecutive generations, after which exploration stops


EXPLORATION = ExplorationConfig()


class ExplorationState(NamedTuple):
    exploration_elites: Array  # the best samples of the last generation
    age: Array  # generations with exploration
    noise_free_count: Array  # generations since noise was last detected
    win_count: Array  # consecutive generations in which a sample has beaten every mutant
    main: Any
    restart_count: Array  # those before the latest initialization of `main`, and that one


@record_config
def scouting_mutation(main: Operator) -> Operator:
    """The mutation `main`, beside a (4, N − 1) evolution strategy if rescoring detects noise.

    That strategy replaces every parent but the best, and `main` restarts from the best member
    when it keeps losing. Without noise, this is `main` itself. docs/adaptive.md has the equations.
    """
    if main.move is not None:
        raise ValueError("main moves the parents itself, so none are left for exploration.")
    functions = (Partial(each, main) for each in (_mutate, _init, _update, _resample_parents))
    return Operator(*functions)._replace(get_distribution=Partial(_get_distribution, main))


def _init(main: Operator, population: Array) -> ExplorationState:
    elites, zero = promote_to_float32(population[: EXPLORATION.elite_count]), jnp.int32(0)
    count = zero + EXPLORATION.noise_free_limit
    return ExplorationState(elites, zero, count, zero, main.init(population), zero)


def _get_distribution(
    main: Operator, rows: Array, state: ExplorationState, context: Context
) -> Distribution | None:
    if (distribution := get_distribution(main, rows, state.main, context)) is None:
        return None
    count = get_restart_count(distribution) + state.restart_count
    return distribution._replace(info=(distribution.info or {}) | {"restarts": count})


def _is_exploring(state: ExplorationState) -> Array:
    return state.noise_free_count < EXPLORATION.noise_free_limit


def _is_warmup(state: ExplorationState, context: Context) -> Array:
    evaluations = EXPLORATION.warmup * state.exploration_elites.shape[1]
    return _is_exploring(state) & (state.age < evaluations // (2 * context.mate.size))


def _sample_around_elites(key: Array, state: ExplorationState, context: Context) -> Array:
    """The step sizes are log-normal, so some of them suit any problem."""
    (key_sigma, key_step), size = random.split(key), context.mate.size
    elites = take_rows(state.exploration_elites, jnp.arange(size) % EXPLORATION.elite_count)
    sigma = jnp.exp(random.normal(random.bits(key_sigma, (size,)), elites.dtype))
    sigma *= EXPLORATION.median_sigma * jnp.sqrt(noise.get_remaining_fraction(context, sigma.dtype))
    steps = random.normal(random.bits(key_step, (size, elites.shape[1])), elites.dtype)
    return elites + sigma[:, None] * context.scale.reshape(1, -1) * steps


def _resample_parents(
    main: Operator, key: Array, rows: Array, state: ExplorationState, context: Context
) -> Array:
    is_sample = (_is_exploring(state) & ~mark_best_parent(context))[:, None]
    return jnp.where(
        is_sample, _sample_around_elites(key, state, context), promote_to_float32(rows)
    )


def _mutate(
    main: Operator, key: Array, rows: Array, state: ExplorationState, context: Context
) -> tuple[Array, ExplorationState]:
    children, main_state = main.apply(key, rows, state.main, context)
    result = children, state._replace(main=main_state)
    if not context.rescore:
        return result
    warmup_result = _sample_around_elites(key, state, context), state
    return select_tree(_is_warmup(state, context), warmup_result, result)


def _update(main: Operator, state: ExplorationState, outcome: Outcome) -> ExplorationState:
    context, main_state = outcome.context, main.update(state.main, outcome)
    if not context.rescore:
        return state._replace(main=main_state)
    is_exploring, is_warmup = _is_exploring(state), _is_warmup(state, context)
    parents, children = jnp.split(outcome.fitness, 2)
    # The best parent is excluded: as an elite, it would hold the samples in its basin.
    samples = jnp.where(is_exploring & mark_best_parent(context), jnp.inf, parents)
    scores = jnp.concatenate([samples, jnp.where(is_warmup | ~is_exploring, children, jnp.inf)])
    top, index = lax.top_k(-scores, EXPLORATION.elite_count)
    index = jnp.where(jnp.isfinite(top), index, jnp.argmin(outcome.fitness).astype(index.dtype))
    elites = jax.vmap(select_merged_row, (None, None, 0))(outcome.parents, outcome.children, index)

    has_won = is_exploring & ~is_warmup & (samples.min() < children[context.mutants].min())
    wins = jnp.where(has_won, state.win_count + 1, 0)
    main_state = select_tree(is_warmup, state.main, main_state)
    is_restart = wins == EXPLORATION.win_limit
    earlier_count = get_restart_count(get_distribution(main, outcome.parents, main_state, context))
    restart_count = state.restart_count + jnp.where(is_restart, earlier_count + 1, 0)
    main_state = select_tree(is_restart, main.init(outcome.parents), main_state)

    changes = noise.has_best_changed(outcome), noise.have_parents_changed(outcome)
    count = jnp.minimum(state.noise_free_count + 1, EXPLORATION.noise_free_limit)
    count = jnp.where(jnp.where(is_exploring, *changes), 0, count)
    age, wins = jnp.where(is_exploring, state.age + 1, state.age), wins % EXPLORATION.win_limit
    return ExplorationState(promote_to_float32(elites), age, count, wins, main_state, restart_count)
