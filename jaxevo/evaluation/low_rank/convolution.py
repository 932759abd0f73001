"""The rule for a convolution whose kernel is `Factored`.

The low-rank term is a separable convolution. The *inner* factor is applied first, with `rank`
output features for each group. The *outer* factor is the one that spans the output features.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.evaluation.low_rank.contraction import RANK, add_product, label_axes
from jaxevo.evaluation.low_rank.factored import Factored, bind_equation


def apply_convolution(equation: Any, x: Any, kernel: Any) -> Array | None:
    params = equation.params
    if isinstance(x, Factored) or params["batch_group_count"] != 1:
        return None
    numbers, group_count = params["dimension_numbers"], params["feature_group_count"]
    # Each factor as (output features, input features, *window, rank).
    factors = (lax.transpose(f, (*numbers.rhs_spec, kernel.base.ndim)) for f in kernel.factors)
    inner, outer = sorted(factors, key=len)
    if any(min(sizes) > 1 for sizes in zip(inner.shape[:-1], outer.shape[:-1], strict=True)):
        return None
    output = bind_equation(equation, x, kernel.base)
    is_outer = [size > 1 for size in outer.shape[2:-1]]
    inner_group_count = group_count * outer.shape[1]
    inner = lax.collapse(lax.broadcast(jnp.moveaxis(inner[0], -1, 0), [inner_group_count]), 0, 2)
    is_inner = [not flag for flag in is_outer]
    projected = _convolve_axes(params, x, numbers.lhs_spec, inner, is_inner, inner_group_count)
    if outer.size == len(outer) * outer.shape[-1]:
        return kernel.apply_scale(_add_pointwise(params, output, projected, outer))
    outer = lax.collapse(jnp.moveaxis(outer, -1, 2), 1, 3)
    change = _convolve_axes(params, projected, numbers.out_spec, outer, is_outer, group_count)
    return kernel.apply_scale(output + change.astype(output.dtype))


def _convolve_axes(
    params: Any, x: Array, spec: Any, kernel: Array, is_active: list[bool], group_count: int
) -> Array:
    """Convolve with the strides, padding and dilations of `params` on the active axes only.

    `spec` is the layout of `x`, and `kernel` is (output features, input features, *window).
    """

    def select_active(name: str, neutral: Any) -> list[Any]:
        return [x if flag else neutral for x, flag in zip(params[name], is_active, strict=True)]

    out_spec = params["dimension_numbers"].out_spec
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        select_active("window_strides", 1),
        select_active("padding", (0, 0)),
        select_active("lhs_dilation", 1),
        select_active("rhs_dilation", 1),
        lax.ConvDimensionNumbers(spec, tuple(range(kernel.ndim)), out_spec),
        group_count,
        precision=params["precision"],
    )


def _add_pointwise(params: Any, output: Array, projected: Array, outer: Array) -> Array:
    """Add the product with an outer factor that spans the output features alone."""
    axis, group_count = params["dimension_numbers"].out_spec[1], params["feature_group_count"]
    grouped_shape = (*output.shape[:axis], group_count, -1, *output.shape[axis + 1 :])
    before, after = range(axis), range(axis + 1, output.ndim)
    total = add_product(
        output.reshape(grouped_shape),
        (*before, "group", "feature", *after),
        label_axes(projected.reshape(grouped_shape), (*before, "group", RANK, *after)),
        label_axes(outer.reshape(group_count, -1, outer.shape[-1]), ("group", "feature", RANK)),
        projected.dtype,
        params["precision"],
    )
    return total.reshape(output.shape)
