"""Let `flax.serialization`, which has a registry of its own, store a `State`."""

import functools
from typing import Any

import jax

from jaxevo.common import pytrees
from jaxevo.core.state import State


def _convert_to_state_dict(state: State) -> dict[str, Any]:
    leaves = pytrees.name_leaves(state).items()
    return {name: jax.random.key_data(x) if pytrees.is_key(x) else x for name, x in leaves}


def _restore_from_state_dict(like: State, arrays: dict[str, Any]) -> State:
    expected = _convert_to_state_dict(like)
    if different := sorted(expected.keys() ^ arrays.keys()):
        raise ValueError(f"The stored state is of another model or optimizer: see {different}.")
    return jax.tree.structure(like).unflatten(
        jax.random.wrap_key_data(arrays[name], dtype=x.dtype) if pytrees.is_key(x) else arrays[name]
        for name, x in pytrees.name_leaves(like).items()
    )


@functools.cache
def register_state_with_flax() -> None:
    """Import flax, if it is installed, and register `State` with it."""
    try:
        from flax import serialization
    except (AttributeError, ImportError):  # The former comes from a flax for another jax.
        return
    serialization.register_serialization_state(
        State, _convert_to_state_dict, _restore_from_state_dict, override=True
    )
