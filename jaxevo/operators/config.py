"""Describe an operator by the public factory and the arguments that made it."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxevo.common import pytrees, validation
from jaxevo.operators.base import Operator

ANY_NUMBER = "a number"  # replaces a number that is traced or omitted


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OperatorConfig:
    """All are equal to `jax.jit`, so that operators that differ in numbers share a program."""

    description: dict[str, Any] = dataclasses.field(compare=False)


def record_config[**P](factory: Callable[P, Operator]) -> Callable[P, Operator]:
    """Make a factory set `Operator.config` to its name and arguments."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def create_operator(*args: P.args, **kwargs: P.kwargs) -> Operator:
        operator, bound = factory(*args, **kwargs), signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {name: _describe_value(value) for name, value in bound.arguments.items()}
        return operator._replace(config=OperatorConfig({"name": factory.__name__, **arguments}))

    return create_operator


def describe_operator(operator: Operator) -> dict[str, Any]:
    """Return a JSON value. A user's `Operator` is described by its `apply`."""
    if operator.config is not None:
        return operator.config.description
    return {"name": "Operator", "apply": _describe_value(operator.apply)}


def _describe_value(value: Any) -> Any:
    if isinstance(value, Operator):
        return describe_operator(value)
    if isinstance(value, optax.GradientTransformation):
        return "optax"
    if isinstance(value, functools.partial):
        return [*map(_describe_value, (value.func, *value.args, *value.keywords.values()))]
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float) or pytrees.is_array(value):
        is_known = not validation.is_traced(value) and np.ndim(value) == 0 and np.isrealobj(value)
        is_known = is_known and not pytrees.is_key(value) and np.isfinite(value)
        return float(str(np.asarray(value) + 0)) if is_known else ANY_NUMBER
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if not jax.tree_util.all_leaves([value]):
        return [*map(_describe_value, jax.tree.leaves(value, lambda node: node is not value))]
    # The module is omitted: a script is `__main__` in one process and imported in the next.
    named = value if hasattr(value, "__qualname__") else type(value)
    return "built-in" if (named.__module__ or "").startswith("jaxevo.") else named.__qualname__


def format_names(config: dict[str, Any]) -> str:
    """A strategy's config as JSON text, with `ANY_NUMBER` for each number."""
    return json.dumps(json.loads(json.dumps(config), parse_float=lambda _: ANY_NUMBER))


def find_config_difference(old: Any, new: Any, path: tuple[str, ...] = ()) -> str | None:
    """Describe the first setting in which two configs differ, or return None."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"the {"'s ".join(path)} was {old!r}, and is now {new!r}"
    if old["name"] != new["name"]:
        return find_config_difference(old["name"], new["name"], path or ("strategy",))
    differences = (find_config_difference(old[x], new.get(x), (*path, x)) for x in old)
    return next(filter(None, differences), None)
