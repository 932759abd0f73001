"""Choose between two operators by what is known at compile time."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.tree_util import Partial

from jaxevo.core.contracts import Distribution
from jaxevo.operators.base import Context, Operator, Outcome, get_distribution
from jaxevo.operators.config import record_config

type Test = Callable[[int, bool], bool]
type Pair[T] = tuple[T, T]  # indexed by the test's result


@record_config
def switch_mutation(test: Test, if_true: Operator, if_false: Operator) -> Operator:
    """One of two mutations, by `test(genes, rescore)`. The other is never compiled."""
    pair = (if_false, if_true)
    functions = (Partial(each, test, pair) for each in (_apply, _init, _update, _move))
    return Operator(*functions)._replace(get_distribution=Partial(_get_distribution, test, pair))


def _init(test: Test, pair: Pair[Operator], population: Array) -> tuple[Any, ...]:
    reachable = {test(population.shape[1], rescore) for rescore in (False, True)}
    return tuple(pair[index].init(population) if index in reachable else () for index in (0, 1))


def _replace_state(states: Pair[Any], index: bool, state: Any) -> Pair[Any]:
    return (states[0], state) if index else (state, states[1])


def _apply(
    test: Test, pair: Pair[Operator], key: Array, rows: Array, states: Pair[Any], context: Context
) -> tuple[Any, Pair[Any]]:
    index = test(rows.shape[1], context.rescore)
    children, state = pair[index].apply(key, rows, states[index], context)
    return children, _replace_state(states, index, state)


def _update(test: Test, pair: Pair[Operator], states: Pair[Any], outcome: Outcome) -> Pair[Any]:
    index = test(outcome.parents.shape[1], outcome.context.rescore)
    return _replace_state(states, index, pair[index].update(states[index], outcome))


def _get_distribution(
    test: Test, pair: Pair[Operator], rows: Array, states: Pair[Any], context: Context
) -> Distribution | None:
    index = test(rows.shape[1], context.rescore)
    return get_distribution(pair[index], rows, states[index], context)


def _move(
    test: Test, pair: Pair[Operator], key: Array, rows: Array, states: Pair[Any], context: Context
) -> Array:
    index = test(rows.shape[1], context.rescore)
    move = pair[index].move
    return rows if move is None else move(key, rows, states[index], context)
