"""Rules that keep all the elements of a `Factored`: transposes, reshapes, casts and scaling."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.evaluation.low_rank.contraction import get_accumulator_dtype
from jaxevo.evaluation.low_rank.factored import Factored, bind_equation


def apply_identity(equation: Any, value: Factored) -> Factored:
    """For a primitive that changes no value, such as a sharding constraint."""
    return _create_view(equation, value, value.factors)


def apply_reshard(equation: Any, value: Factored) -> Factored | None:
    """`jax.sharding.auto_axes` changes the mesh's axis types, which the factors must follow."""
    old, new = (atoms[0].aval.sharding for atoms in (equation.invars, equation.outvars))
    if old.mesh == new.mesh:
        return apply_identity(equation, value)
    if value.scale is not None:
        return None
    return _create_view(equation, value, jax.sharding.reshard(value.factors, new.update(spec=())))


def apply_cast(equation: Any, value: Factored) -> Factored | None:
    """A cast to an integer or to 8 bits or fewer is a quantization, which is not linear."""
    dtype = equation.params["new_dtype"]
    is_linear = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    return apply_identity(equation, value) if is_linear else None


def apply_reverse(equation: Any, value: Factored) -> Factored:
    return _create_view(equation, value, [bind_equation(equation, x) for x in value.factors])


def apply_transpose(equation: Any, value: Factored) -> Factored:
    order = (*equation.params["permutation"], value.base.ndim)
    return _create_view(equation, value, [lax.transpose(x, order) for x in value.factors])


def apply_reshape(equation: Any, value: Factored) -> Factored | None:
    """Also for squeezes, and for broadcasts that only add axes of size 1."""
    shape = equation.outvars[0].aval.shape
    is_permuted = equation.primitive.name == "reshape" and equation.params["dimensions"]
    if is_permuted or not value.base.size or math.prod(shape) != value.base.size:
        return None
    factors = []
    for factor in value.factors:
        factor_shape = [1] * len(shape)
        for old, new in _match_axis_groups(value.base.shape, shape):
            if factor.shape[old] == value.base.shape[old]:
                factor_shape[new] = shape[new]
            elif math.prod(factor.shape[old]) != 1:
                return None  # It merges axes of different factors.
        factors.append(factor.reshape(*factor_shape, factor.shape[-1]))
    return _create_view(equation, value, factors)


def apply_scaling(equation: Any, *operands: Any) -> Factored | None:
    """For a negation, and a product with or a quotient by a scalar."""
    value, *others = sorted(operands, key=lambda x: not isinstance(x, Factored))
    if any(isinstance(x, Factored) or jnp.size(x) != 1 for x in others):
        return None
    if equation.primitive.name == "div" and value is not operands[0]:
        return None
    if equation.outvars[0].aval.dtype != value.base.dtype:
        return None
    dtype = get_accumulator_dtype(value.base.dtype)
    old_scale = 1 if value.scale is None else value.scale
    scalars = (jnp.asarray(old_scale if x is value else x, dtype).reshape(()) for x in operands)

    def derive_dense() -> Array:
        dense = (value.compute_dense() if x is value else x for x in operands)
        return bind_equation(equation, *dense)

    scale = bind_equation(equation, *scalars)
    return dataclasses.replace(value, scale=scale, derive_dense=derive_dense)


def _create_view(equation: Any, value: Factored, factors: Sequence[Array]) -> Factored:
    """The result of `equation`, whose only operand is `value`."""
    return dataclasses.replace(
        value,
        base=bind_equation(equation, value.base),
        factors=factors,
        derive_dense=lambda: bind_equation(equation, value.compute_dense()),
    )


def _match_axis_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have the same number of elements in both shapes."""
    old_start = new_start = 0
    for old_end in range(1, len(old) + 1):
        size = math.prod(old[:old_end])
        ends = (end for end in range(new_start, len(new) + 1) if math.prod(new[:end]) == size)
        if (new_end := next(ends, None)) is not None:
            yield slice(old_start, old_end), slice(new_start, new_end)
            old_start, new_start = old_end, new_end


VIEW_RULES = {
    **dict.fromkeys(("copy", "name", "stop_gradient", "sharding_constraint"), apply_identity),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), apply_reshape),
    **dict.fromkeys(("mul", "div", "neg"), apply_scaling),
    "convert_element_type": apply_cast,
    "layout_constraint": apply_identity,
    "reshard": apply_reshard,
    "rev": apply_reverse,
    "transpose": apply_transpose,
}
