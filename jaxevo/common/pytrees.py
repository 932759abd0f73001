"""Pass pytrees that mix arrays with static leaves, such as functions, through `jax.jit`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

import jax
import numpy as np

type PyTree = Any

_NUMPY_TYPES = (np.ndarray, np.generic)
_JAX_TYPES = (jax.Array, jax.ShapeDtypeStruct)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, _NUMPY_TYPES):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, _JAX_TYPES)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is an array of typed random keys, which NumPy cannot hold."""
    return is_array(leaf) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def get_arrays(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]


def format_path(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as users see it, such as `layers/0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def name_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by their paths. A duplicate path gets an apostrophe as a suffix."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = format_path(path)
        while name in leaves:
            name += "'"
        leaves[name] = leaf
    return leaves


def get_hash_key(leaf: object) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticTree:
    """The structure of a pytree and its leaves that are not arrays."""

    structure: Any
    others: tuple[Any, ...] = dataclasses.field(compare=False)  # None for each array
    identity: tuple[Hashable, ...] = dataclasses.field(repr=False)

    @classmethod
    def from_leaves(cls, leaves: Iterable[Any], structure: Any) -> "StaticTree":
        others = tuple([None if is_array(leaf) else leaf for leaf in leaves])
        identity = tuple([other if other is None else get_hash_key(other) for other in others])
        return cls(structure, others, identity)

    def combine_arrays(self, arrays: Iterable[Any]) -> PyTree:
        arrays = iter(arrays)
        leaves = [next(arrays) if other is None else other for other in self.others]
        return self.structure.unflatten(leaves)


def partition_tree(tree: PyTree) -> tuple[list[Any], StaticTree]:
    """The arrays of `tree`, and the hashable remainder that recombines them."""
    leaves, structure = jax.tree.flatten(tree)
    static_tree = StaticTree.from_leaves(leaves, structure)
    arrays = [leaf for leaf, other in zip(leaves, static_tree.others, strict=True) if other is None]
    return arrays, static_tree


def filter_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` that traces the arrays among the arguments and holds everything else static."""

    @jax.jit
    @functools.wraps(function)
    def run_compiled(arrays: list[Any], static_tree: StaticTree) -> T:
        args, kwargs = static_tree.combine_arrays(arrays)
        return cast("Callable[..., T]", function)(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_compiled(*partition_tree((args, kwargs)))

    return call
