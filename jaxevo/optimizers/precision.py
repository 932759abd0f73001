"""Keep float64 in jaxevo's own computations, without changing the caller's JAX settings."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import State
from jaxevo.evaluation.call_scheduler import Scope
from jaxevo.optimizers.row_order import replace_settings

_NARROW_DTYPES = {f"{kind}64": f"{kind}32" for kind in ("float", "int", "uint")}
_NARROW_DTYPES["complex128"] = "complex64"


def capture_x64_setting() -> Scope:
    """A scope that restores the current value of `jax_enable_x64`."""
    return functools.partial(jax.enable_x64, jax.enable_x64.value)


def call_in_scope[**P, T](scope: Scope, function: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with scope():
            return function(*args, **kwargs)

    return call


def enable_x64_for(tree: PyTree) -> AbstractContextManager[Any]:
    """Enable x64 if `tree` has a float64 JAX array, as the state of a host objective's run does."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | jax.ShapeDtypeStruct))
    has_float64 = any(array.dtype == np.float64 for array in arrays)
    return jax.enable_x64(has_float64 or jax.enable_x64.value)


def widen_state(state: State, dtypes: dict[str, list[str]]) -> State:
    """`state` with 64-bit dtypes wherever the stored `dtypes` of its state or model are."""
    (arrays, structure), leaves = jax.tree.flatten(state), state.spec.layout.leaves
    if (len(arrays), len(leaves)) != (len(dtypes["state"]), len(dtypes["model"])):
        return state
    for index, (array, name) in enumerate(zip(arrays, dtypes["state"], strict=True)):
        if _NARROW_DTYPES.get(name) == str(array.dtype):
            with jax.enable_x64(True):
                is_abstract = isinstance(array, jax.ShapeDtypeStruct)
                arrays[index] = array.update(dtype=name) if is_abstract else array.astype(name)
    leaves = tuple(
        leaf._replace(dtype=np.dtype(name)) if _NARROW_DTYPES.get(name) == str(leaf.dtype) else leaf
        for leaf, name in zip(leaves, dtypes["model"], strict=True)
    )
    layout = dataclasses.replace(state.spec.layout, leaves=leaves)
    widened = structure.unflatten(arrays)
    return widened if layout == state.spec.layout else replace_settings(widened, layout=layout)
