"""Turn the Python scalars in `args` into arrays, so that a new value compiles nothing."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MAX_SCALAR_COUNT = 64  # more are data, and each would be an argument of the program
_MAX_SUBSET_COUNT = 16  # for each search for the static scalars
_MAX_MAGNITUDE = 2**15  # a product of two such integers fits int32
_MIN_MAGNITUDE = 1e-15  # a product of two such floats does not underflow in float32


def convert_scalars(args: Any, trace: Callable[[Any], Any], is_jitted: bool) -> Any:
    """`args` with weakly typed arrays for as many scalars as `trace(args)` accepts.

    The others stay static: the objective needs their values, as in `range`, a shape or an `if`.
    """
    leaves, structure = jax.tree.flatten(args)
    is_convertible = _is_scalar if is_jitted else _is_safe_as_array
    indices = [index for index, leaf in enumerate(leaves) if is_convertible(leaf)]
    if len(indices) > _MAX_SCALAR_COUNT and not is_jitted:
        return args
    integer_indices = [index for index in indices if isinstance(leaves[index], int)]
    for static in _generate_static_sets(indices, integer_indices):
        dynamic = set(indices) - static
        if not dynamic:
            continue
        try:
            converted = structure.unflatten(
                jnp.asarray(leaf) if index in dynamic else leaf for index, leaf in enumerate(leaves)
            )
            trace(converted)
        except Exception:  # An error that has another cause is raised by the trace with `args`.
            continue
        return converted
    return args


def _generate_static_sets(indices: list[int], integer_indices: list[int]) -> Iterator[set[int]]:
    """The smallest sets first, and then those that hold every integer."""

    def generate_subsets(items: list[int]) -> Iterator[set[int]]:
        subsets = (itertools.combinations(items, size) for size in range(len(items) + 1))
        return map(set, itertools.islice(itertools.chain.from_iterable(subsets), _MAX_SUBSET_COUNT))

    smallest = list(generate_subsets(indices))
    yield from smallest
    for floats in generate_subsets([index for index in indices if index not in integer_indices]):
        if (static := floats.union(integer_indices)) not in smallest:
            yield static


def _is_scalar(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex)


def _is_safe_as_array(leaf: Any) -> bool:
    """Whether 32-bit arithmetic can replace Python's. A timestamp or Planck's constant is not."""
    if type(leaf) not in (int, float):
        return False
    if type(leaf) is float and (jax.enable_x64.value or np.isinf(leaf)):
        return True
    return leaf == 0 or _MIN_MAGNITUDE <= abs(leaf) <= _MAX_MAGNITUDE
