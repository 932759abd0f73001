"""Rebuild a fresh state in the gene layout of a format-1 checkpoint.

In format 1, elements with `lower == upper` are genes, Python numbers and complex arrays are
constants, and linen's state collections are searched. `as_optax` stored a module's settings as
arrays. A run that resumes from such a checkpoint keeps that layout.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxevo.common import model_libraries
from jaxevo.common.model_libraries import Role
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import ParameterLayout, create_layout
from jaxevo.core.state import State
from jaxevo.encodings.fixed_columns import FixedColumns
from jaxevo.optimizers.optax_adapter import EvolutionState
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.presets import genetic


def _create_format_1_model(state: State, stored: dict[str, bool]) -> tuple[PyTree, ParameterLayout]:
    """Member 0 and its layout. Only differences that the format explains follow `stored`."""
    params = state.combine_params(state.decode_rows(state.population.rows[0]))
    layout = state.spec.layout
    if [leaf.name for leaf in layout.leaves] == [""] and "0" in stored and params.ndim == 1:
        params = list(params)  # a list of NumPy scalars
        return params, create_layout(params, [True] * len(params))
    leaves = {leaf.name: leaf for leaf in layout.leaves}
    values, structure = jax.tree.flatten(params)
    names, roles = model_libraries.get_leaf_names(params), model_libraries.get_leaf_roles(params)
    searched = []
    for index, (name, role) in enumerate(zip(names, roles, strict=True)):
        is_searched = name in leaves and leaves[name].searched
        if name in layout.number_names and name not in stored:
            values[index], is_searched = values[index].item(), False
        elif role is Role.SETTING and name in stored:
            values[index], is_searched = jnp.asarray(values[index]), stored[name]
        elif name in stored and name in leaves:
            is_collection = not model_libraries.LINEN_STATE_COLLECTIONS.isdisjoint(name.split("/"))
            if leaves[name].is_complex or is_collection:
                is_searched = stored[name]
        searched.append(is_searched)
    params = structure.unflatten(values)
    return params, create_layout(params, searched)


def _adapt_state(state: State, stored: dict[str, bool], optimizer: Optimizer | None) -> State:
    current = {leaf.name: leaf.searched for leaf in state.spec.layout.leaves}
    rows, spec = state.population.rows, state.spec
    has_fixed_columns = isinstance(state.population.shared, FixedColumns)
    if isinstance(rows, jax.ShapeDtypeStruct) or (current == stored and not has_fixed_columns):
        return state
    if rows.ndim > 2:  # from `jax.vmap`
        first = _adapt_state(jax.tree.map(lambda x: x[0], state), stored, optimizer)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(rows), *x.shape)), first)
    params, layout = _create_format_1_model(state, stored)
    if not layout.size or (layout.leaves == spec.layout.leaves and not has_fixed_columns):
        return state
    settings = (optimizer or genetic(len(rows))).replace(
        maximize=spec.maximize,
        rescore=spec.rescore,
        dtype=rows.dtype if rows.dtype == jnp.bfloat16 else None,
        encoding=spec.encoding,
        mesh=spec.sharding.mesh,
    )
    plan = settings.resolve_settings(layout, params, keep_fixed=True)
    adapted = settings.create_state(0, plan, params).replace(key=state.key)
    adapted = adapted.replace_constants(budget=state.constants.budget)
    if optimizer is not None:
        return adapted
    adapted = adapted.replace_spec(strategy_names=spec.strategy_names)
    adapted = adapted.replace_strategy(internal=state.strategy.internal)
    return adapted.replace_constants(space=state.constants.space)


def adapt_to_format_1(
    like: PyTree, stored_models: list[list[list[Any]]], optimizer: Optimizer | None
) -> PyTree:
    """`like`, with each `State` in the layout that format 1 gave the same call.

    A state of another model is left as it is, for the caller to refuse.

    Args:
        like: A pytree with fresh states.
        stored_models: For each state, the `model` entry of the checkpoint's manifest.
        optimizer: The optimizer of the states. Without it, the population size, `operators` and
            `space` stay as in `like`, and the shapes of their arrays must come from the checkpoint.
    """
    models = iter(stored_models)

    def adapt_node(node: Any) -> Any:
        if isinstance(node, State):
            stored = {name: searched for name, _, searched in next(models, [])}
            return _adapt_state(node, stored, optimizer)
        if not isinstance(node, EvolutionState):
            return node
        search = adapt_node(node.search)
        if search is node.search:
            return node
        return EvolutionState(search, search.decode_best())

    return jax.tree.map(adapt_node, like, is_leaf=lambda x: isinstance(x, State | EvolutionState))
