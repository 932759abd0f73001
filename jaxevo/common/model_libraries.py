"""The conventions of flax and equinox models, recognized without importing either library."""

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree

# The flax linen collections that are not trained, recognized beside a "params" collection.
LINEN_STATE_COLLECTIONS = frozenset(
    {
        "_overwrite_with_gradient",
        "aux_loss",
        "cache",
        "constants",
        "consts",
        "counter",
        "intermediates",
        "losses",
        "perturbations",
    }
)

_STATE_ADVICE = (
    "A search cannot keep the state that a model updates: every evaluation would use the same "
    "random numbers, or leave the running statistics untrained. Call model.eval() before the "
    "search, or draw random numbers from the objective's key."
)

type VariableTies = tuple[tuple[int, int], ...]  # the leaf index of a repeat, and of its original


class Role(enum.Enum):
    """What the enclosing nodes declare a leaf to be."""

    PARAMETER = enum.auto()
    STATISTIC = enum.auto()  # running statistics, caches and recorded intermediates
    SETTING = enum.auto()  # a module's Python number, such as a dropout rate


def is_instance_of(node: object, library: str, *class_names: str) -> bool:
    """`isinstance` for the classes of a library that need not be installed."""
    return any(
        base.__name__ in class_names and base.__module__.split(".")[0] == library
        for base in type(node).__mro__
    )


def _is_variable(node: object) -> bool:
    return is_instance_of(node, "flax", "Variable") and len(jax.tree.leaves(node)) == 1


def _is_module(node: object) -> bool:
    libraries = "equinox", "flax"
    return callable(node) or any(is_instance_of(node, library, "Module") for library in libraries)


def _get_children(node: PyTree) -> list[tuple[str, PyTree]]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(pytrees.format_path(path), child) for path, child in children if path]


def _is_statistic(parent: PyTree, name: str, node: PyTree) -> bool:
    is_collection = isinstance(parent, Mapping) and "params" in parent and isinstance(node, Mapping)
    return (
        "batch_stats" in name.split("/")
        or (is_collection and name in LINEN_STATE_COLLECTIONS)
        or is_instance_of(node, "flax", "BatchStat", "Cache", "Intermediate")
        or is_instance_of(node, "equinox", "State", "StateIndex")
    )


def _is_converted_setting(module: PyTree, name: str, leaf: Any) -> bool:
    """Whether `leaf` is a module's Python float that `jax.jit` has converted to an array."""
    if not dataclasses.is_dataclass(module) or getattr(leaf, "shape", None) != ():
        return False
    if not any(x.name == name and x.type in (float, "float") for x in dataclasses.fields(module)):
        return False
    is_library_module = type(module).__module__.startswith("equinox.")
    return is_library_module or (validation.is_traced(leaf) and jax.typeof(leaf).weak_type)


def get_leaf_roles(params: PyTree) -> list[Role]:
    """The role of each leaf, in the order of `jax.tree.leaves`."""

    def visit_node(parent: PyTree, name: str, node: PyTree, in_module: bool) -> Iterator[Role]:
        if _is_statistic(parent, name, node):
            yield from [Role.STATISTIC] * len(jax.tree.leaves(node))
        elif _is_variable(node):
            yield Role.PARAMETER
        elif jax.tree_util.all_leaves([node]):
            is_setting = not pytrees.is_array(node) or _is_converted_setting(parent, name, node)
            is_setting &= not is_instance_of(node, "jaxevo", "TypedLeaf")
            yield Role.SETTING if in_module and is_setting else Role.PARAMETER
        else:
            in_module = in_module or _is_module(node)
            for child_name, child in _get_children(node):
                yield from visit_node(node, child_name, child, in_module)

    return list(visit_node(None, "", params, False))


def get_leaf_names(params: PyTree) -> list[str]:
    """The name of each leaf. An NNX Variable gives its own name to its array."""
    nodes = jax.tree.leaves_with_path(params, _is_variable)
    return [pytrees.format_path(path) for path, _ in nodes]


def find_variable_ties(params: PyTree) -> VariableTies:
    """The NNX Variables that occur more than once. A pytree has a leaf for each occurrence."""
    first_indices: dict[int, int] = {}
    nodes = enumerate(jax.tree.leaves(params, _is_variable))
    pairs = ((i, first_indices.setdefault(id(node), i)) for i, node in nodes if _is_variable(node))
    return tuple((index, original) for index, original in pairs if index != original)


def tie_variables(params: PyTree, ties: VariableTies) -> PyTree:
    """Share the Variables again that unflattening has duplicated."""
    if not ties:
        return params
    nodes, structure = jax.tree.flatten(params, _is_variable)
    for index, original in ties:
        nodes[index] = nodes[original]
    return structure.unflatten(nodes)


def _updates_own_state(module: object) -> bool:
    """Whether each call of an NNX layer advances its random stream or its running statistics."""
    attributes = vars(module)
    if attributes.get("use_running_average") is False:
        return True
    rate = attributes.get("rate", attributes.get("dropout_rate"))
    is_zero_rate = isinstance(rate, int | float) and rate == 0
    has_dropout = attributes.get("deterministic") is False and not is_zero_rate
    return has_dropout and attributes.get("rngs") is not None


def check_evaluation_mode(node: PyTree, name: str = "params") -> None:
    """Reject an NNX model in training mode, because members' state updates are discarded."""
    if is_instance_of(node, "flax", "Module") and _updates_own_state(node):
        raise ValueError(f"{name} is a {type(node).__name__} in training mode. {_STATE_ADVICE}")
    for child_name, child in _get_children(node):
        check_evaluation_mode(child, f"{name}/{child_name}")


def _get_state_values(model: PyTree, class_name: str) -> dict[str, Any]:
    """The array of each NNX Variable of one class, by name."""
    return {
        pytrees.format_path(path): jax.tree.leaves(node)[0]
        for path, node in jax.tree.leaves_with_path(model, _is_variable)
        if is_instance_of(node, "flax", class_name) and _is_variable(node)
    }


@contextlib.contextmanager
def forbid_state_updates(model: PyTree) -> Iterator[None]:
    """Raise `ValueError` if the block updates NNX running statistics or advances a random stream.

    It finds what `check_evaluation_mode` cannot: custom layers, and a state from `nnx.split`.
    """
    if "flax.nnx" not in sys.modules:
        yield
        return
    before = {kind: _get_state_values(model, kind) for kind in ("BatchStat", "RngCount", "RngKey")}
    yield
    if not any(before.values()):
        return

    def find_updated(kind: str) -> list[str]:
        after = _get_state_values(model, kind)
        return [name for name, value in before[kind].items() if after.get(name) is not value]

    def is_recurrent(name: str) -> bool:
        """`nnx.RNN` draws a key for the initial carry of its cell, in evaluation mode too."""
        cell = name.removesuffix("rngs/count") + "cell/"
        return any(other.startswith(cell) for other in get_leaf_names(model))

    updated = find_updated("BatchStat")
    if not find_updated("RngKey"):  # An objective that reseeds the model supplies its own keys.
        updated += [name for name in find_updated("RngCount") if not is_recurrent(name)]
    if updated:
        raise ValueError(f"The objective updated {updated[0]!r} in params. {_STATE_ADVICE}")
