"""Take members out of a state, and decode them. These work with any strategy, encoding and mesh."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Members
from jaxevo.core.observations import Statistics
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.kernels import random


def copy_state(state: State) -> State:
    """A copy of every array that a chunk of generations donates."""
    copy = copy_arrays(state.replace_constants(frozen=[]))
    return copy.replace_constants(frozen=state.constants.frozen)


@jax.jit
def copy_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)


def get_elites(state: State, count: int) -> Members:
    """The best member, and the next best in the population, unless those are mirrored samples.

    Their `shared` is the state's own, so to outlast a donation they need `copy_arrays`.
    """
    rows = _get_elite_rows(state, 1 if state.pair_count else count)
    statistics = state.best_statistics and copy_arrays(state.best_statistics)
    return state.strategy.best_member._replace(rows=rows, statistics=statistics)


@jit_on_mesh
def _get_elite_rows(state: State, count: int) -> Array:
    fitness, constraints = state.fitness, state.strategy.constraints
    if constraints is not None:
        fitness = jnp.where((constraints <= 0).all(-1), fitness, jnp.inf)
    others = [state.population.rows[jnp.argsort(fitness)[1:count]]] if count > 1 else []
    return jnp.concatenate([state.best.row[None], *others])


def select_member(state: State, members: Members, index: ArrayLike) -> Members:
    return members._replace(rows=_select_row(state, members.rows, index))


@jit_on_mesh
def _select_row(state: State, rows: Array, index: ArrayLike) -> Array:
    return rows[index][None]


def copy_best(state: State, params: PyTree = None) -> Members:
    """A copy of the best member. If that is `params`, it may refer to those arrays instead."""
    best, spec = get_elites(state, 1), state.spec
    arrays = None if params is None else spec.layout.partition_params(params)[0]
    shared = arrays and spec.encoding.refer_to_arrays(best.shared, arrays)
    return best._replace(shared=shared or (best.shared and copy_arrays(best.shared)))


@jit_on_mesh
def decode_members(state: State, members: Members, index: int | None = None) -> list[Array]:
    """The searched arrays of one row, or of all rows stacked."""
    members = members if index is None else members._replace(rows=members.rows[index])
    return state.spec.encoding.decode_members(state.spec.layout, members)


def get_model(state: State, members: Members) -> PyTree:
    """The model of the first row."""
    return state.combine_params(decode_members(state, members, 0), members.statistics)


def get_host_models(state: State, members: Members) -> list[PyTree]:
    """A NumPy model for each row. Its searched arrays are copies, which the caller may change."""
    rows = get_host_arrays(state, members)
    return [combine_host_params(state, arrays, members.statistics) for arrays in rows]


def get_host_arrays(state: State, members: Members) -> list[tuple[np.ndarray, ...]]:
    """The searched arrays of each row."""
    return list(zip(*jax.device_get(decode_members(state, members)), strict=True))


def combine_host_params(
    state: State, searched: tuple[np.ndarray, ...], statistics: Statistics | None
) -> PyTree:
    frozen = [
        x if pytrees.is_key(x) else np.asarray(x) for x in state.get_frozen_arrays(statistics)
    ]
    return state.spec.layout.combine_host_params([np.array(array) for array in searched], frozen)


@jit_on_mesh
def derive_keys(state: State, count: int) -> list[Array]:
    """Keys from a stream that is independent of the search's."""
    return list(random.split(random.wrap_key(~state.key), count))
