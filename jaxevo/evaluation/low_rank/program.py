"""Trace a function once, and rewrite its jaxpr to take bases and factors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxevo.core.low_rank import LowRankArray
from jaxevo.evaluation.low_rank.factored import Factored, Origin, materialize_value
from jaxevo.evaluation.low_rank.interpreter import evaluate_jaxpr
from jaxevo.evaluation.low_rank.memory import estimate_peak_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class LowRankProgram:
    """A function of one member's `(arrays, args)`, with the shapes that it was traced for."""

    jaxpr: Any
    output_structure: Any
    materialized: tuple[bool, ...]  # for each of `arrays`, whether each member has to build it
    member_bytes: int  # the estimated peak of the intermediate values that one member adds

    def __call__(self, arrays: Sequence[Any], args: Any) -> Any:
        outputs = core.jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves((list(arrays), args)))
        return self.output_structure.unflatten(outputs)


def trace_low_rank(
    function: Callable[[list[Any], Any], Any], arrays: Sequence[Any], args: Any
) -> LowRankProgram:
    """The program of `function(arrays, args)`, where any of `arrays` may be a `LowRankArray`.

    `arrays` and `args` are those of one member, and only their shapes and dtypes are read.
    """
    arrays = list(arrays)
    bases = [x.base if isinstance(x, LowRankArray) else x for x in arrays]
    # A new function object, or JAX would reuse an earlier trace with stale global variables.
    original, output = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(bases, args)
    origins = [Origin() for _ in arrays]

    def evaluate_factored(arrays: list[Any], args: Any) -> list[Any]:
        values = [
            Factored.from_low_rank(x, origin) if isinstance(x, LowRankArray) else x
            for x, origin in zip(arrays, origins, strict=True)
        ]
        outputs = evaluate_jaxpr(original, [*values, *jax.tree.leaves(args)])
        return [materialize_value(x) for x in outputs]

    jaxpr = jax.make_jaxpr(evaluate_factored)(arrays, args)
    is_per_member = [flag for x in arrays for flag in _mark_member_leaves(x)]
    is_per_member += [True] * len(jax.tree.leaves(args))
    materialized = tuple(origin.is_materialized for origin in origins)
    member_bytes = estimate_peak_bytes(jaxpr, is_per_member)
    return LowRankProgram(jaxpr, jax.tree.structure(output), materialized, member_bytes)


def _mark_member_leaves(array: Any) -> list[bool]:
    """For each pytree leaf of `array`, whether it differs between members."""
    return [False, True, True] if isinstance(array, LowRankArray) else [True]
