"""Rules that select a part of a `Factored`: slices, splits and gathers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.evaluation.low_rank.factored import (
    Factored,
    bind_equation,
    count_long_axes,
    wrap_selection,
)


def apply_slice(equation: Any, value: Factored) -> Factored | Array:
    params = equation.params
    strides = params["strides"] or (1,) * value.base.ndim
    ranges = list(zip(params["start_indices"], params["limit_indices"], strides, strict=True))

    def slice_factor(factor: Array) -> Array:
        own = [(0, 1, 1) if n == 1 else r for n, r in zip(factor.shape, ranges, strict=False)]
        return lax.slice(factor, *zip(*own, (0, factor.shape[-1], 1), strict=True))

    factors = [slice_factor(x) for x in value.factors]
    return wrap_selection(value, bind_equation(equation, value.base), factors)


def apply_dynamic_slice(equation: Any, value: Factored, *starts: Any) -> Factored | Array:
    """On an axis that a factor does not span, clamping moves the start to 0."""
    factors = [
        bind_equation(
            equation,
            factor,
            *starts,
            jnp.zeros_like(starts[0]),
            slice_sizes=_get_slice_sizes(equation, factor),
        )
        for factor in value.factors
    ]
    return wrap_selection(value, bind_equation(equation, value.base, *starts), factors)


def apply_split(equation: Any, value: Factored) -> list[Factored | Array]:
    """Also for `unstack`, which drops the axis."""
    bases, axis = bind_equation(equation, value.base), equation.params["axis"]

    def split_factor(factor: Array) -> list[Array]:
        if factor.shape[axis] == value.base.shape[axis]:
            return bind_equation(equation, factor)
        return [factor if bases[0].ndim == value.base.ndim else factor.squeeze(axis)] * len(bases)

    parts = zip(bases, *map(split_factor, value.factors), strict=True)
    return [wrap_selection(value, base, factors) for base, *factors in parts]


def apply_gather(equation: Any, value: Factored, indices: Any) -> Factored | Array | None:
    """A lookup of vectors is an activation, and is computed. Gathered matrices stay factored."""
    fill_value = equation.params["fill_value"]
    if value.scale is not None and fill_value is not None and not np.isnan(fill_value):
        return None  # The fill value would be scaled too.
    factors = [_gather_factor(equation, x, _replicate_indices(indices)) for x in value.factors]
    base = bind_equation(equation, value.base, indices)
    part = Factored(base, factors, value.origin, value.scale)
    return part if count_long_axes(equation.params["slice_sizes"]) > 1 else part.compute_dense()


def apply_add(equation: Any, *operands: Any) -> Array | None:
    """Adding `table[:n]` to an activation is a lookup, as for position embeddings."""
    if not all(x.is_table_slice for x in operands if isinstance(x, Factored)):
        return None
    dense = (x.compute_dense() if isinstance(x, Factored) else x for x in operands)
    return bind_equation(equation, *dense)


def _get_slice_sizes(equation: Any, factor: Array) -> tuple[int, ...]:
    return (*map(min, equation.params["slice_sizes"], factor.shape), factor.shape[-1])


def _replicate_indices(indices: Any) -> Array:
    """With Explicit mesh axes, JAX cannot infer the sharding of a gather by sharded indices."""
    sharding = jax.typeof(indices := jnp.asarray(indices)).sharding
    return (
        jax.sharding.reshard(indices, sharding.update(spec=())) if any(sharding.spec) else indices
    )


def _gather_factor(equation: Any, factor: Array, indices: Array) -> Array:
    """Gather along the axes that `factor` spans. Where the base is filled, the product is 0."""
    numbers, shape = equation.params["dimension_numbers"], equation.invars[0].aval.shape
    sizes, batch_axes = _get_slice_sizes(equation, factor), numbers.operand_batching_dims
    batched = [shape[axis] if axis in batch_axes else n for axis, n in enumerate(factor.shape)]
    is_spanned = np.array([batched[axis] == shape[axis] for axis in numbers.start_index_map])
    offset_axes = (*numbers.offset_dims, equation.outvars[0].aval.ndim)
    if not is_spanned.any() and not batch_axes:
        factor = lax.slice(factor, [0] * factor.ndim, sizes).squeeze(numbers.collapsed_slice_dims)
        return lax.expand_dims(factor, [i for i in range(offset_axes[-1]) if i not in offset_axes])
    if not is_spanned.all():
        indices = jnp.where(np.broadcast_to(is_spanned, indices.shape), indices, 0)
    return lax.gather(
        jnp.broadcast_to(factor, batched),
        indices,
        numbers._replace(offset_dims=offset_axes),
        sizes,
        mode=equation.params["mode"],
        fill_value=0,
    )


INDEXING_RULES = {
    "slice": apply_slice,
    "dynamic_slice": apply_dynamic_slice,
    "split": apply_split,
    "unstack": apply_split,
    "gather": apply_gather,
    "add": apply_add,
}
