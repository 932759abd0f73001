"""Estimate the memory that one member adds to a vectorized jaxpr, by liveness analysis."""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxevo.evaluation.low_rank.control_flow import count_scan_operands

# XLA fuses a chain of these into one pass, and stores only its result.
_FUSIBLE_PRIMITIVES = frozenset(
    {"add", "sub", "mul", "div", "neg", "max", "min", "select_n", "square", "integer_pow"}
    | {"exp", "log", "tanh", "logistic", "erf", "erfc", "sqrt", "rsqrt"}
    | {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
)


def estimate_peak_bytes(jaxpr: Any, is_per_member: Sequence[bool]) -> int:
    """The peak bytes of the live values that depend on an input marked in `is_per_member`.

    The inputs themselves are not counted.
    """
    dependent = {var for var, flag in zip(jaxpr.invars, is_per_member, strict=True) if flag}
    last_uses, fused = _analyze_uses(jaxpr)
    freed_bytes = [0] * (len(jaxpr.eqns) + 1)  # after each equation
    live_bytes = peak_bytes = 0
    for index, equation in enumerate(jaxpr.eqns):
        flags = [isinstance(atom, core.Var) and atom in dependent for atom in equation.invars]
        if any(flags):
            dependent.update(equation.outvars)
        if any(flags) and index not in fused:
            peak_bytes = max(peak_bytes, live_bytes + _estimate_equation_bytes(equation, flags))
            for var in equation.outvars:
                live_bytes += _count_bytes(var)
                freed_bytes[last_uses.get(var, index)] += _count_bytes(var)
        live_bytes -= freed_bytes[index]
    return peak_bytes


def _analyze_uses(jaxpr: Any) -> tuple[dict[Any, int], set[int]]:
    """The index of the last equation that reads each variable, and the fused equations' indices.

    An equation is fused if its output has one reader and both are fusible. It runs in that reader.
    """
    end, fused = len(jaxpr.eqns), set()
    readers = collections.defaultdict(set, {var: {end} for var in _get_variables(jaxpr.outvars)})
    fusible = {i for i, each in enumerate(jaxpr.eqns) if each.primitive.name in _FUSIBLE_PRIMITIVES}
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        own = readers[equation.outvars[0]] if index in fusible else set()
        if len(own) == 1 and own <= fusible:
            fused.add(index)
        for var in _get_variables(equation.invars):
            readers[var] |= own if index in fused else {index}
    return {var: max(indices) for var, indices in readers.items() if indices}, fused


def _estimate_equation_bytes(equation: Any, flags: list[bool]) -> int:
    """The peak bytes of the outputs of `equation`, and of the values in its own jaxprs."""
    params, name = equation.params, equation.primitive.name
    output_bytes = sum(map(_count_bytes, equation.outvars))
    if name == "scan":  # After one iteration, any carried value may depend on the member.
        start, count = count_scan_operands(equation)
        flags = [*flags[:start], *[True] * count, *flags[start + count :]]
        return output_bytes + estimate_peak_bytes(params["jaxpr"], flags)
    if name == "while":
        start, count = params["cond_nconsts"], params["body_nconsts"]
        carry = [True] * len(equation.outvars)
        return output_bytes + max(
            estimate_peak_bytes(params["cond_jaxpr"], flags[:start] + carry),
            estimate_peak_bytes(params["body_jaxpr"], flags[start : start + count] + carry),
        )
    flags = flags[1:] if name == "cond" else flags
    inner_bytes = (
        estimate_peak_bytes(x, flags if len(x.invars) == len(flags) else [True] * len(x.invars))
        for x in core.jaxprs_in_params(params)
    )
    return max([output_bytes, *inner_bytes])


def _get_variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _count_bytes(var: Any) -> int:
    """A token has no dtype."""
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0
