"""The sharding that a user gave the arrays of a model, which their copies in a state keep."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxevo.common import validation
from jaxevo.core.parameter_layout import Leaf

type Axes = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh axes that split it


class ShardedLeaf(NamedTuple):
    position: int  # among the searched leaves, or among the frozen ones
    shapes: tuple[tuple[int, ...], ...]  # its own, and as real numbers
    axes: Axes


def read_sharding(array: Any) -> NamedSharding | None:
    """None if the array is not split. A tracer shows only Explicit axes, and no devices."""
    sharding = jax.typeof(array).sharding if validation.is_traced(array) else None
    sharding = sharding or getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None


def find_model_mesh(arrays: Sequence[Any], requested: Mesh | None) -> Mesh | None:
    """The mesh over which `arrays` are split, which must be the `requested` one if there is one."""
    meshes = [sharding.mesh for sharding in map(read_sharding, arrays) if sharding]
    concrete = (mesh for mesh in (requested, *meshes) if isinstance(mesh, Mesh))
    if (found := next(concrete, None)) is None:
        return None
    for mesh in meshes:
        if mesh not in (found, found.abstract_mesh):
            raise ValueError(
                f"params is sharded over {mesh}, but the search runs on {found}. Shard all arrays "
                "over one mesh, and pass that as mesh, or pass no mesh."
            )
    return found


def find_sharded_leaves(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> tuple[ShardedLeaf, ...]:
    def convert_entry(entry: Any) -> tuple[str, ...]:
        return (entry,) if isinstance(entry, str) else tuple(entry or ())

    return tuple(
        ShardedLeaf(index, (leaf.shape, leaf.real.shape), (*map(convert_entry, sharding.spec),))
        for index, (leaf, sharding) in enumerate(
            zip(leaves, map(read_sharding, arrays), strict=True)
        )
        if sharding
    )


def get_axes(leaves: Sequence[ShardedLeaf], path: Any, array: Any) -> Axes:
    """The axes of the array at `path` of a tree. It is a leaf's copy if index and shape match."""
    position = getattr(path[-1], "idx", None) if path else None
    return next((x.axes for x in leaves if x.position == position and array.shape in x.shapes), ())
