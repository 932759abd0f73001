"""Evaluate a jaxpr of whose inputs some are `Factored`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from jaxevo.evaluation.low_rank.control_flow import CONTROL_FLOW_RULES
from jaxevo.evaluation.low_rank.convolution import apply_convolution
from jaxevo.evaluation.low_rank.dot import apply_dot_general
from jaxevo.evaluation.low_rank.factored import Factored, bind_equation, materialize_value
from jaxevo.evaluation.low_rank.indexing import INDEXING_RULES
from jaxevo.evaluation.low_rank.views import VIEW_RULES


def evaluate_jaxpr(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `jaxpr`, which may be `Factored` too."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*jaxpr.consts, *inputs], strict=True))

    def read_atoms(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            result = _evaluate_equation(equation, read_atoms(equation.invars))
        outputs = result if equation.primitive.multiple_results else [result]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars)


def _evaluate_equation(equation: Any, operands: list[Any]) -> Any:
    rule = _RULES.get(equation.primitive.name)
    if rule and any(isinstance(x, Factored) for x in operands):
        result = rule(equation, *operands)
        if result is not None:
            return result
    return bind_equation(equation, *map(materialize_value, operands))


# A rule takes an equation and its operands, and returns the result, or None to fall back.
_RULES: dict[str, Callable[..., Any]] = {
    **VIEW_RULES,
    **INDEXING_RULES,
    "dot_general": apply_dot_general,
    "conv_general_dilated": apply_convolution,
    **{name: functools.partial(rule, evaluate_jaxpr) for name, rule in CONTROL_FLOW_RULES.items()},
}
