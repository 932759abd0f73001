"""Check that an earlier state, given or restored, fits the model and optimizer of this call."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Strategy
from jaxevo.core.domains import TypedLeaf
from jaxevo.core.members import copy_state, get_elites, get_host_models
from jaxevo.core.observations import ObservationState
from jaxevo.core.parameter_layout import Leaf, infer_layout
from jaxevo.core.search_space import clip
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.encodings.fixed_columns import FixedColumns
from jaxevo.kernels.population import promote_to_float32
from jaxevo.operators.config import find_config_difference, format_names
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.precision import enable_x64_for
from jaxevo.optimizers.row_order import replace_settings

_SPACE_SETTINGS = ("lower", "upper", "scale")
_FLOAT32_TOLERANCE = 2.0**-22  # relative: covers a bound that was rounded inwards


def continue_state(state: State, params: PyTree, optimizer: Optimizer) -> State:
    """A copy of `state` for a run to donate, in the precision of that run."""
    with enable_x64_for(state):
        _check_optimizer(state, optimizer)
        if params is None:
            params = get_host_models(state, get_elites(state, 1))[0]
    params = state.spec.layout.restore_typed_leaves(params)
    _check_model(state, params, optimizer)
    is_converted = state.fitness.dtype != jnp.result_type(float)
    if is_converted:
        state = _convert_state(state, params, optimizer)
    if state.constants.frozen or any(getattr(optimizer, x) is not None for x in _SPACE_SETTINGS):
        fresh = create_fresh_state(state, params, optimizer)
        if difference := find_changed_constant(state, fresh, optimizer, is_converted):
            raise ValueError(
                f"state does not match this call: {difference}. Use the settings that made it, or "
                "start a new run from result.best."
            )
        state = adopt_constants(state, fresh, optimizer)
        if is_converted and state.spec.encoding.has_genes:
            state = _clip_members(state)
    return copy_state(state)


def create_fresh_state(state: State, params: PyTree, optimizer: Optimizer) -> State:
    """The constants that this call would give a state with the gene layout of `state`."""
    leaves = tuple(leaf._replace(fixed_count=0) for leaf in state.spec.layout.leaves)
    layout = dataclasses.replace(state.spec.layout, leaves=leaves)
    optimizer = optimizer.replace(
        rescore=state.spec.rescore,
        encoding=state.spec.encoding,
        mesh=state.spec.sharding.requested_mesh,
    )
    keep_fixed = not isinstance(state.population.shared, FixedColumns)
    plan = optimizer.resolve_settings(layout, params, len(state.fitness), keep_fixed)
    fresh = optimizer.create_state(0, plan, params)
    return fresh.replace(strategy=fresh.strategy.replace_rows(None, None))


def find_changed_constant(
    saved: State, fresh: State, optimizer: Optimizer, was_float32: bool
) -> str | None:
    """A difference in what the search never changes. The default scale follows the start."""
    names = (leaf.name for leaf in fresh.spec.layout.leaves if not leaf.searched)
    labels = (f"the array {name!r}, which is not searched," for name in names)
    frozen = zip(saved.constants.frozen, fresh.constants.frozen, strict=True)
    skipped = fresh.spec.layout.statistics_indices  # Those change, like the searched arrays.
    pairs = dict(x for i, x in enumerate(zip(labels, frozen, strict=True)) if i not in skipped)
    settings = _get_given_settings(fresh, optimizer)
    if settings and saved.spec.gene_count != fresh.spec.gene_count:
        return "lower and upper are equal for other elements"
    for name, value in settings.items():
        if getattr(saved.constants.space, name) is None:
            return f"{name} was absent"
        pairs[name] = getattr(saved.constants.space, name), value
    old, new = saved.population.shared, fresh.population.shared
    if isinstance(old, FixedColumns) and isinstance(new, FixedColumns):
        pairs["the mask of lower == upper"] = old.gene_indices, new.gene_indices
        pairs["lower, where it equals upper,"] = old.values, new.values
    tolerance = _FLOAT32_TOLERANCE if was_float32 else 0
    are_equal = jax.device_get(_compare_pairs(list(pairs.values()), tolerance))
    changed = (name for name, is_equal in zip(pairs, are_equal, strict=True) if not is_equal)
    return next((f"{name} has other values" for name in changed), None)


def adopt_constants(saved: State, fresh: State, optimizer: Optimizer) -> State:
    """`saved` with the constants of this call, which differ from its own by rounding at most."""
    if isinstance(shared := fresh.population.shared, FixedColumns):
        saved = saved.replace_strategy(population=saved.population._replace(shared=shared))
    space = saved.constants.space._replace(**_get_given_settings(fresh, optimizer))
    return saved.replace_constants(space=space, frozen=fresh.constants.frozen)


@jit_on_mesh
def reset_adaptation(state: State, strategy: Strategy) -> State:
    return state.replace(strategy=strategy.reset_adaptation(state.strategy))


def _get_given_settings(fresh: State, optimizer: Optimizer) -> dict[str, Array]:
    names = (name for name in _SPACE_SETTINGS if getattr(optimizer, name) is not None)
    return {x: value for x in names if (value := getattr(fresh.constants.space, x)) is not None}


@functools.partial(jax.jit, static_argnums=1)
def _compare_pairs(pairs: list[tuple[Array, Array]], tolerance: float) -> list[Array]:
    def compare(old: Array, new: Array) -> Array:
        old, new = jnp.broadcast_arrays(old, new)
        if jnp.issubdtype(new.dtype, jnp.inexact):
            return jnp.allclose(old.astype(new.dtype), new, tolerance, atol=0, equal_nan=True)
        return jnp.all(old == new)

    return [compare(*pair) for pair in pairs]


@jit_on_mesh
def _clip_members(state: State) -> State:
    """Narrowing rounds a gene to the nearest value, but a bound inwards."""
    bounds, rows = state.constants.space[1:], (state.population.rows, state.best.row)
    rows = (clip(promote_to_float32(x), *bounds).astype(x.dtype) for x in rows)
    return state.replace(strategy=state.strategy.replace_rows(*rows))


def _check_optimizer(state: State, optimizer: Optimizer) -> None:
    size, expected_size = len(state.fitness), optimizer.population_size
    if isinstance(expected_size, int) and expected_size != size:
        raise ValueError(f"state has {size} members, but population_size is {expected_size}.")
    if optimizer.rescore not in (None, state.spec.rescore):
        raise ValueError(f"state has rescore={state.spec.rescore}, but the optimizer does not.")
    if (signs := optimizer.strategy.get_objective_signs()) != state.spec.objective_signs:
        raise ValueError(
            f"state has the objective directions {state.spec.objective_signs}, but the optimizer "
            f"has {signs}, where 1 minimizes and -1 maximizes."
        )
    names = state.spec.strategy_names, format_names(optimizer.strategy.get_config())
    difference = find_config_difference(*map(json.loads, names))
    if difference is None:
        expected = jax.eval_shape(optimizer.strategy.reset_adaptation, state.strategy)
        if jax.tree.structure(expected) != jax.tree.structure(state.strategy):
            difference = "the state of an operator has another structure"
    if difference:
        raise ValueError(
            f"state comes from another optimizer: {difference}. Pass the one that made it."
        )


def _check_model(state: State, params: PyTree, optimizer: Optimizer) -> None:
    if not state.spec.layout.describes_params(params):
        raise ValueError("state is of another model: the shapes of params do not match it.")
    given = [leaf.domain for leaf in jax.tree.leaves(params) if isinstance(leaf, TypedLeaf)]
    layout = state.spec.layout
    stored = [x.domain for x in layout.merge_arrays(layout.searched, layout.frozen) if x.domain]
    if list(map(repr, given)) != list(map(repr, stored)):
        raise ValueError(f"state has the typed leaves {stored}, but params has {given}.")
    if optimizer.encoding != state.spec.encoding:
        raise ValueError(f"state has encoding={state.spec.encoding}, but the optimizer does not.")
    if optimizer.mask is not None:
        masked = {leaf.name: leaf.searched for leaf in infer_layout(params, optimizer.mask).leaves}
        if any(masked.get(x.name, x.searched) != x.searched for x in state.spec.layout.leaves):
            raise ValueError("state was made with another mask. Pass the optimizer that made it.")


def _convert_state(state: State, params: PyTree, optimizer: Optimizer) -> State:
    """`state` in the current precision, to continue a host objective's run traced or vice versa."""
    searched, frozen = state.spec.layout.partition_params(params)
    arrays = iter(frozen), iter(searched)
    leaves = tuple(_convert_leaf(x, next(arrays[x.searched])) for x in state.spec.layout.leaves)
    layout = dataclasses.replace(state.spec.layout, leaves=leaves)
    gene_dtype, score_dtype = layout.dtype, jnp.result_type(float)

    def convert(tree: PyTree, dtype: Any) -> PyTree:
        def convert_array(array: Array) -> Array:
            return array.astype(dtype) if array.dtype in (jnp.float32, jnp.float64) else array

        with jax.enable_x64(True):
            return jax.tree.map(convert_array, tree)

    old = state.strategy
    if state.spec.encoding.has_genes:
        best = convert(old.best, score_dtype)._replace(row=convert(old.best.row, gene_dtype))
        fitness = convert(old.fitness, score_dtype)
        like = convert(old, gene_dtype)._replace(fitness=fitness, best=best)
        objectives, constraints = convert((old.objectives, old.constraints), score_dtype)
        like = like._replace(objectives=objectives, constraints=constraints)
        internal = jax.eval_shape(optimizer.strategy.reset_adaptation, like).internal
        like = like._replace(internal=internal)
    else:  # Each copy of the model has the dtypes of its leaves.
        optimizer = optimizer.replace(rescore=old.best.shared is None)
        settings = optimizer.resolve_settings(layout, params, len(old.fitness))
        like = jax.eval_shape(lambda: optimizer.create_state(0, settings, params)).strategy
    with jax.enable_x64(True):
        strategy = jax.tree.map(lambda x, other: x.astype(other.dtype), old, like)
        if state.observations:
            likes = [layout.get_statistics([leaf.dtype for leaf in layout.frozen])] * 3
            observations = jax.tree.map(jnp.astype, state.observations, ObservationState(*likes))
            state = state.replace(observations=observations)
    state = state.replace_constants(space=convert(state.constants.space, gene_dtype))
    return replace_settings(state.replace(strategy=strategy), layout=layout)


def _convert_leaf(leaf: Leaf, array: Any) -> Leaf:
    dtype = array.dtype
    if leaf.searched and not leaf.domain and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.float64
    return leaf._replace(dtype=jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))
