"""Pack the leaves of a pytree into few vectors, since a GPU launches a kernel for each array."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxevo.common.pytrees import PyTree

_WORD = np.dtype(np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """Booleans and 32-bit numbers share one vector, and each other dtype has its own."""

    vectors: dict[str, Any]  # by the name of their dtype
    structure: Any = dataclasses.field(metadata={"static": True})
    leaf_types: tuple[tuple[tuple[int, ...], Any], ...] = dataclasses.field(
        metadata={"static": True}
    )


def _get_packed_dtype(dtype: Any) -> Any:
    is_word = dtype in (np.float32, np.int32, np.bool)
    return _WORD if is_word else dtype


def _convert_dtype(array: Any, dtype: Any) -> Any:
    if array.dtype == dtype:
        return array
    return array.astype(dtype) if np.bool in (array.dtype, dtype) else array.view(dtype)


def pack_tree(tree: PyTree) -> PackedTree:
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[str, list[Any]] = {}
    for leaf in leaves:
        dtype = _get_packed_dtype(leaf.dtype)
        groups.setdefault(str(dtype), []).append(_convert_dtype(leaf.ravel(), dtype))
    vectors = {name: jax.lax.concatenate(parts, 0) for name, parts in groups.items()}
    return PackedTree(vectors, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def unpack_tree(packed: PackedTree) -> PyTree:
    """The inverse of `pack_tree`. The vectors may be NumPy's, and may have leading axes."""
    offsets, leaves = dict.fromkeys(packed.vectors, 0), []
    for shape, dtype in packed.leaf_types:
        name = str(_get_packed_dtype(dtype))
        start, offsets[name] = offsets[name], offsets[name] + math.prod(shape)
        part = _convert_dtype(packed.vectors[name][..., start : offsets[name]], dtype)
        leaves.append(part.reshape(part.shape[:-1] + shape))
    return packed.structure.unflatten(leaves)
