"""Read and check a user's `lower`, `upper` and `scale` for each searched leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.common import model_libraries, pytrees, validation
from jaxevo.common.model_libraries import Role
from jaxevo.common.pytrees import PyTree
from jaxevo.common.rounding import round_to_dtype
from jaxevo.core.parameter_layout import (
    INTEGER_ADVICE,
    SETTING_ADVICE,
    Leaf,
    ParameterLayout,
    broadcast_setting,
    convert_plain_start,
    get_initial_value,
)

# For each searched leaf: None, or an array that broadcasts to the leaf's real shape.
type PerLeaf = list[Any]
type Limits = tuple[PerLeaf, PerLeaf, PerLeaf]  # lower, upper and scale

# The value of an element that is given as None. NaN selects the default scale.
_ABSENT = {"lower": -np.inf, "upper": np.inf, "scale": np.nan}


def _format_label(name: str, leaf_name: str) -> str:
    return f"{name} for {leaf_name!r}" if leaf_name else name


def _replace_none(value: Any, replacement: float) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_replace_none(item, replacement) for item in value]
    return replacement if value is None else value


def _convert_to_real_array(label: str, value: Any, leaf: Leaf) -> Any:
    """`value` for `leaf.real`. A real value applies to both parts of a complex leaf."""
    xp: Any = jnp if validation.is_traced(*jax.tree.leaves(value)) else np
    try:
        is_complex = leaf.is_complex and xp.iscomplexobj(xp.asarray(value))
        array = xp.asarray(value, complex if is_complex else float)
    except (TypeError, ValueError):
        raise TypeError(f"{label} must be a number or an array, but it is {value!r}.") from None
    sizes = zip(reversed(array.shape), reversed(leaf.shape), strict=False)
    if array.ndim > len(leaf.shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"{label} has shape {array.shape}: it does not broadcast to {leaf.shape}.")
    if not leaf.is_complex or not (is_complex or array.ndim):
        return array
    array = xp.broadcast_to(array, leaf.shape)
    return xp.stack([array.real, array.imag if is_complex else array], -1).reshape(leaf.real.shape)


def _read_leaf_setting(name: str, value: Any, leaf: Leaf) -> Any:
    if value is None:
        return None
    label = _format_label(name, leaf.name)
    given = _convert_to_real_array(label, _replace_none(value, 1.0), leaf)
    if not validation.is_traced(given):
        if name == "scale" and not np.all(np.isfinite(given) & (given > 0)):
            raise ValueError(f"{label} must be positive and finite.")
        if np.any(np.isnan(given) | (given == -_ABSENT[name])):
            raise ValueError(f"{label} must not be NaN or {-_ABSENT[name]}.")
    if pytrees.is_array(value):
        return given
    return _convert_to_real_array(label, _replace_none(value, _ABSENT[name]), leaf)


def _check_bounded_leaves(name: str, settings: list[tuple[Any, bool]], params: PyTree) -> None:
    """Reject a bound that is given specifically for an integer or for a module's setting."""
    names, roles = model_libraries.get_leaf_names(params), model_libraries.get_leaf_roles(params)
    leaves = jax.tree.leaves(params)
    for leaf_name, role, leaf, (value, is_own) in zip(names, roles, leaves, settings, strict=True):
        is_integer_array = pytrees.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
        is_integer = type(leaf) is int or is_integer_array
        is_setting = role is Role.SETTING and type(leaf) is float
        if is_own and value is not None and (is_integer or is_setting):
            label = _format_label(name, leaf_name)
            advice = SETTING_ADVICE if is_setting else INTEGER_ADVICE
            raise ValueError(f"{label} bounds a leaf that cannot be searched. {advice}")


def _read_setting(name: str, setting: PyTree, params: PyTree, layout: ParameterLayout) -> PerLeaf:
    if setting is None:
        return [None] * len(layout.searched)
    settings = broadcast_setting(name, setting, params)
    indices, values = (
        layout.find_leaf_indices([*map(get_initial_value, jax.tree.leaves(params))]),
        [],
    )
    has_plain_leaves = any(leaf.domain is None for leaf in layout.searched)
    for leaf, index in zip(layout.leaves, indices, strict=True):
        if leaf.searched:
            value, is_own = settings[index]
            if leaf.domain and value is not None and (is_own or not has_plain_leaves):
                raise ValueError(
                    f"{_format_label(name, leaf.name)} cannot apply to {leaf.domain}: a typed leaf "
                    "has its own bounds and scale. Give None for it."
                )
            values.append(None if leaf.domain else _read_leaf_setting(name, value, leaf))
            settings[index] = None, False
    if name != "scale":
        _check_bounded_leaves(name, settings, params)
    return values


def _round_bounds(lower: Any, upper: Any, name: str, dtype: Any) -> tuple[Any, Any]:
    """The bounds rounded inwards to `dtype`, so that no rounding takes a gene across them.

    Where `dtype` has no value between them, both are the value nearest to `lower`.
    """
    largest = float(jnp.finfo(dtype).max)
    for label, bound, sign in (("lower", lower, 1), ("upper", upper, -1)):
        if bound is not None and not validation.is_traced(bound) and np.any(sign * bound > largest):
            label = _format_label(label, name)
            raise ValueError(f"{label} excludes every finite {np.dtype(dtype)} value.")
    low = None if lower is None else round_to_dtype(lower, dtype, "up")
    high = None if upper is None else round_to_dtype(upper, dtype, "down")
    if lower is None or upper is None:
        return low, high
    xp: Any = jnp if validation.is_traced(lower, upper) else np
    if xp is np and np.any(lower > upper):
        raise ValueError(f"{_format_label('lower', name)} is above upper.")
    nearest, low, high = xp.broadcast_arrays(round_to_dtype(lower, dtype, "nearest"), low, high)
    return xp.where(low > high, nearest, low), xp.where(low > high, nearest, high)


def round_limits(layout: ParameterLayout, limits: Limits, dtype: Any = None) -> Limits:
    """`limits` with bounds that `dtype`, by default that of each leaf, holds exactly."""
    bounds = [
        _round_bounds(lower, upper, leaf.name, leaf.real.dtype if dtype is None else dtype)
        for lower, upper, leaf in zip(*limits[:2], layout.searched, strict=True)
    ]
    return [low for low, _ in bounds], [high for _, high in bounds], limits[2]


def read_limits(
    layout: ParameterLayout, params: PyTree, lower: PyTree, upper: PyTree, scale: PyTree
) -> Limits:
    """The lower bounds, upper bounds and scales of the searched leaves, checked."""
    params = convert_plain_start(params)
    lowers = _read_setting("lower", lower, params, layout)
    uppers = _read_setting("upper", upper, params, layout)
    for index, leaf in enumerate(layout.searched):
        if leaf.domain is not None:
            lowers[index], uppers[index] = leaf.domain.lower * 1.0, leaf.domain.upper * 1.0
    return round_limits(layout, (lowers, uppers, _read_setting("scale", scale, params, layout)))
