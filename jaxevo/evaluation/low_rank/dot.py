"""The rule for a matrix product with a `Factored` operand."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxevo.evaluation.low_rank.contraction import (
    add_product,
    contract_arrays,
    count_product_elements,
    label_axes,
)
from jaxevo.evaluation.low_rank.factored import Factored, bind_equation, materialize_value


def apply_dot_general(equation: Any, lhs: Any, rhs: Any) -> Array | None:
    """`x · base + (x · factor) · other factor`, in the order with the smaller intermediate."""
    if not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        return None
    if isinstance(lhs, Factored) and isinstance(rhs, Factored):
        if lhs.base.size < rhs.base.size:
            lhs = materialize_value(lhs)
        else:
            rhs = materialize_value(rhs)
    lhs_labels, rhs_labels, labels = _label_dot_axes(equation)
    if isinstance(lhs, Factored):
        weight, output = lhs, bind_equation(equation, lhs.base, rhs)
        x, factors = label_axes(jnp.asarray(rhs), rhs_labels), lhs.label_factors(lhs_labels)
    else:
        weight, output = rhs, bind_equation(equation, lhs, rhs.base)
        x, factors = label_axes(jnp.asarray(lhs), lhs_labels), rhs.label_factors(rhs_labels)
    first, second = min(
        (factors, factors[::-1]),
        key=lambda pair: count_product_elements(x, pair[0], (*labels, *pair[1].labels)),
    )
    dtype, precision = weight.base.dtype, equation.params["precision"]
    projected = contract_arrays(x, first, (*labels, *second.labels), dtype, precision)
    return weight.apply_scale(add_product(output, labels, projected, second, dtype, precision))


def _label_dot_axes(equation: Any) -> tuple[list[int], list[int], list[int]]:
    """The labels of the axes of the two operands, and of the output."""
    contracted, batch = equation.params["dimension_numbers"]
    lhs_ndim, rhs_ndim = (atom.aval.ndim for atom in equation.invars)
    paired = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0]), strict=True))
    lhs = list(range(lhs_ndim))
    rhs = [paired.get(axis, lhs_ndim + axis) for axis in range(rhs_ndim)]
    return lhs, rhs, [*batch[0], *(label for label in lhs + rhs if label not in paired.values())]
