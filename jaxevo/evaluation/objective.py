"""How a user's objective is called, and what it may return."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common import pytrees
from jaxevo.common.model_libraries import forbid_state_updates
from jaxevo.common.pytrees import PyTree
from jaxevo.common.running_statistics import Observed
from jaxevo.core.contracts import Scores
from jaxevo.core.observations import Statistics, list_statistics
from jaxevo.evaluation.constraints import Constraints

type Objective = Callable[..., Any]

VECTOR_ADVICE = " For several objectives, use the optimizer jaxevo.pareto."


def find_key_position(objective: Objective, argument_count: int) -> int | str | None:
    """Where the objective takes a key that its arguments do not supply: an index, "key" or None."""
    if not callable(objective):
        raise TypeError(f"objective must be a function, but it is {objective!r}.")
    try:
        parameters = list(inspect.signature(objective).parameters.values())[1:]
    except ValueError:  # a built-in function without a signature
        return None
    required = [p for p in parameters if p.default is p.empty]
    if any(p.name == "key" and p.kind is p.KEYWORD_ONLY for p in required):
        return "key"
    positional = [p.name for p in required if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if "key" in positional and positional.index("key") <= argument_count < len(positional):
        return positional.index("key")
    return None


def call_objective(objective: Objective, params: PyTree, args: Sequence[Any], key: Any) -> Any:
    """`objective(params, *args)`, with `key` as well if it has such a parameter."""
    with forbid_state_updates(params):
        match find_key_position(objective, len(args)):
            case int(index):
                return objective(params, *args[:index], key, *args[index:])
            case "key":
                return objective(params, *args, key=key)
            case _:
                return objective(params, *args)


def resolve_rescore(setting: bool | None, is_stochastic: bool = True) -> bool:
    """Unless it is set, rescoring is for an objective that is, or may be, stochastic."""
    return is_stochastic if setting is None else setting


def _is_real(value: Any) -> bool:
    if not pytrees.is_array(value):
        return isinstance(value, int | float)
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))


def _is_score(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether `value` is real and has `shape`, followed by any number of axes of length 1."""
    actual = jnp.shape(value)
    return _is_real(value) and actual == shape + (1,) * (len(actual) - len(shape))


def split_observed(fitness: Any) -> tuple[Any, Statistics | None]:
    if isinstance(fitness, Observed):
        return fitness.fitness, list_statistics(fitness.statistics)
    return fitness, None


def read_vectors(
    name: str, given: Any, shape: tuple[int, ...], length: int, xp: Any = jnp
) -> Array:
    """An array of `shape` and a last axis of `length`, from that or from a tuple of its columns."""
    if isinstance(given, tuple | list) and given and all(_is_score(x, shape) for x in given):
        given = xp.stack([xp.asarray(x, float).reshape(shape) for x in given], -1)
    actual_shape = getattr(given, "shape", ())
    if not _is_real(given) or actual_shape != (*shape, length):
        actual = f"shape {actual_shape}" if _is_real(given) else f"a {type(given).__name__}"
        raise ValueError(
            f"{name} must be real with shape {(*shape, length)}, since the optimizer has {length} "
            f"objectives, but it is {actual}."
        )
    return xp.asarray(given, float)


def create_vector_scores(objectives: Array, xp: Any = jnp) -> Scores:
    """Their fitness is the first entry, or NaN if any entry has failed."""
    fitness = xp.where(xp.isfinite(objectives).all(-1), objectives[..., 0], jnp.nan)
    return Scores(fitness, {}, objectives=objectives)


def add_constraints(scores: Scores, values: Any, count: int) -> Scores:
    """`scores` with the `count` constraint values of each row. NaN or inf is a failure."""
    check_constraint_count(0 if values is None else values.shape[-1], count)
    if values is None or not count:
        return scores
    fitness = jnp.where((values < jnp.inf).all(-1), scores.fitness, jnp.nan)
    return scores._replace(fitness=fitness, constraints=jnp.asarray(values, float))


def check_constraint_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(
            f"constraints gives {actual} values for each member, but the state was made for "
            f"{expected}. Pass the same constraints to init and to each generation."
        )


def read_scores(
    output: Any,
    has_aux: bool,
    shape: tuple[int, ...] = (),
    objective_count: int | None = None,
    xp: Any = jnp,
) -> Scores:
    """The fitness in an objective's output, its scalar auxiliaries, and any statistics.

    With NumPy as `xp`, a host objective's output is read without a dispatch to the device.
    """
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and (not is_pair or isinstance(output, Observed)):
        raise TypeError("With has_aux=True, objective must return a pair: (fitness, auxiliaries).")
    fitness: Any
    fitness, aux = output if has_aux else (output, None)
    fitness, statistics = split_observed(fitness)
    if objective_count is None:
        scores = Scores(_read_fitness(fitness, shape, xp), {})
    else:
        name = "The output of objective"
        scores = create_vector_scores(read_vectors(name, fitness, shape, objective_count, xp), xp)
    scalars = {
        pytrees.format_path(path) or "aux": xp.asarray(value, float)
        for path, value in jax.tree.leaves_with_path(aux)
        if _is_real(value) and jnp.shape(value) == shape
    }
    return scores._replace(aux=scalars, statistics=statistics)


def _read_fitness(fitness: Any, shape: tuple[int, ...], xp: Any) -> Array:
    if not (pytrees.is_array(fitness) or isinstance(fitness, int | float)):
        advice = " For auxiliaries, pass has_aux=True." if isinstance(fitness, tuple) else ""
        advice += VECTOR_ADVICE if isinstance(fitness, tuple | list) else ""
        raise TypeError(f"objective must return a scalar, not {type(fitness).__name__}.{advice}")
    if not _is_score(fitness, shape):
        expected = f"one real score for each member, {shape}" if shape else "a real scalar"
        actual = f"{jnp.result_type(fitness)} of shape {jnp.shape(fitness)}"
        advice = VECTOR_ADVICE if jnp.ndim(fitness) == len(shape) + 1 else ""
        raise ValueError(f"objective must return {expected}, but it returned {actual}.{advice}")
    return xp.asarray(fitness, float).reshape(shape)


class ObjectiveSpec(NamedTuple):
    """An objective with its arguments and its calling convention."""

    objective: Objective
    args: Sequence[Any] = ()
    has_aux: bool = False
    batched: bool = False
    constraints: Constraints | None = None
