"""Rules for primitives that hold jaxprs. The new bodies close over the `Factored` values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import core

from jaxevo.evaluation.low_rank.factored import Factored, Origin, materialize_value, wrap_selection

type Evaluate = Callable[[Any, Sequence[Any]], list[Any]]

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLED_JAXPRS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def apply_call(evaluate: Evaluate, equation: Any, *operands: Any) -> list[Any]:
    """Inline the call. Any derivative that the function takes is already in its jaxpr."""
    return evaluate(equation.params[_CALLED_JAXPRS[equation.primitive.name]], operands)


def apply_cond(evaluate: Evaluate, equation: Any, index: Any, *operands: Any) -> list[Any]:
    def create_branch(jaxpr: Any) -> Callable[[], list[Any]]:
        return lambda: _materialize_all(evaluate(jaxpr, operands))

    branches = [create_branch(jaxpr) for jaxpr in equation.params["branches"]]
    if platforms := equation.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(**named)
    outputs = [lax.full(var.aval.shape, 0, var.aval.dtype) for var in equation.outvars]
    for branch_index, branch in enumerate(branches):
        outputs = _replace_if(index == branch_index, branch, outputs)
    return outputs


def apply_while(evaluate: Evaluate, equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    counts = params["cond_nconsts"], params["body_nconsts"]
    cond_constants, body_constants, initial = _split_operands(operands, *counts)
    packer = _CarryPacker.create(params["body_jaxpr"], len(body_constants), initial)

    def is_running(carry: list[Any]) -> Any:
        return evaluate(params["cond_jaxpr"], [*cond_constants, *packer.unpack(carry)])[0]

    def apply_body(carry: list[Any]) -> list[Any]:
        return packer.pack(evaluate(params["body_jaxpr"], [*body_constants, *packer.unpack(carry)]))

    return packer.unpack(lax.while_loop(is_running, apply_body, packer.pack(initial)))


def apply_scan(evaluate: Evaluate, equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    constants, initial, stacks = _split_operands(operands, *count_scan_operands(equation))
    packer = _CarryPacker.create(params["jaxpr"], len(constants), initial)

    def apply_body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        layers = map(_join_layer, stacks, slices)
        outputs = evaluate(params["jaxpr"], [*constants, *packer.unpack(carry), *layers])
        return packer.pack(outputs[: len(carry)]), [*map(_pack_output, outputs[len(carry) :])]

    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    scanned = [_get_scanned_arrays(stack) for stack in stacks]
    final, stacked = lax.scan(apply_body, packer.pack(initial), scanned, **settings)
    return [*packer.unpack(final), *map(_unpack_output, stacked)]


def count_scan_operands(equation: Any) -> tuple[int, int]:
    """The numbers of constants and of carried values. The other operands are scanned."""
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


class _CarryPacker(NamedTuple):
    """Keeps out of a loop's carry each `Factored` that the body returns unchanged."""

    invariants: dict[int, Factored]  # by index in the carry

    @classmethod
    def create(cls, body: Any, constant_count: int, initial: Sequence[Any]) -> "_CarryPacker":
        sources = _find_forwarded_inputs(body)
        factored = ((i, x) for i, x in enumerate(initial) if isinstance(x, Factored))
        return cls({i: x for i, x in factored if sources[i] == constant_count + i})

    def pack(self, values: Sequence[Any]) -> list[Any]:
        return _materialize_all([None if i in self.invariants else x for i, x in enumerate(values)])

    def unpack(self, carry: Sequence[Any]) -> list[Any]:
        return [self.invariants.get(index, x) for index, x in enumerate(carry)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FactoredOutput:
    """A `Factored` as a pytree that `scan` stacks, such as a `w.T` that `jax.grad` saves."""

    base: Array
    factors: Sequence[Array]
    origin: Origin = dataclasses.field(metadata={"static": True})


def _pack_output(value: Any) -> Any:
    if isinstance(value, Factored) and value.scale is None:
        return _FactoredOutput(value.base, value.factors, value.origin)
    return materialize_value(value)


def _unpack_output(stack: Any) -> Any:
    is_factored = isinstance(stack, _FactoredOutput)
    return Factored(stack.base, stack.factors, stack.origin) if is_factored else stack


def _find_forwarded_inputs(jaxpr: Any) -> list[int | None]:
    """For each output, the index of the input that it is, also through calls, or else None."""
    indices: dict[Any, int | None] = {var: index for index, var in enumerate(jaxpr.invars)}

    def get_index(atom: Any) -> int | None:
        return indices.get(atom) if isinstance(atom, core.Var) else None

    for equation in jaxpr.eqns:
        if name := _CALLED_JAXPRS.get(equation.primitive.name):
            sources = _find_forwarded_inputs(equation.params[name])
            for var, source in zip(equation.outvars, sources, strict=True):
                indices[var] = None if source is None else get_index(equation.invars[source])
    return [get_index(atom) for atom in jaxpr.outvars]


def _replace_if(is_taken: Any, branch: Callable[[], list[Any]], outputs: list[Any]) -> list[Any]:
    """A loop of at most one iteration: `vmap` of a `cond` would copy each base for each member."""
    initial = is_taken, outputs
    return lax.while_loop(lambda carry: carry[0], lambda _: (False, branch()), initial)[1]


def _split_operands(operands: Sequence[Any], first: int, second: int) -> tuple[Sequence[Any], ...]:
    return operands[:first], operands[first : first + second], operands[first + second :]


def _materialize_all(values: Sequence[Any]) -> list[Any]:
    return [materialize_value(x) for x in values]


def _get_scanned_arrays(stack: Any) -> Any:
    """Of a `Factored`: the base, and each factor that spans the leading axis, or else None."""
    if not isinstance(stack, Factored):
        return stack
    return [x if len(x) == len(stack.base) else None for x in (stack.base, *stack.factors)]


def _join_layer(stack: Any, sliced: Any) -> Any:
    """One layer of `stack`, from a slice of its `_get_scanned_arrays`."""
    if not isinstance(stack, Factored):
        return sliced
    pairs = zip(stack.factors, sliced[1:], strict=True)
    factors = [whole.squeeze(0) if part is None else part for whole, part in pairs]
    return wrap_selection(stack, sliced[0], factors)


CONTROL_FLOW_RULES = {
    **dict.fromkeys(_CALLED_JAXPRS, apply_call),
    "cond": apply_cond,
    "while": apply_while,
    "scan": apply_scan,
}
