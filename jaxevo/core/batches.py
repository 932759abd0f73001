"""Data that differs between the mirrored pairs of one generation."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerPair:
    """An argument of the objective whose arrays stack several batches on a leading axis.

    Pair i of a mirrored search gets batch i, modulo their number. Any other search compares all
    members with each other, on the same data, so it refuses this.
    """

    batches: PyTree

    def count_batches(self) -> int:
        lengths = {array.shape[:1] for array in pytrees.get_arrays(self.batches)} or {(1,)}
        if len(lengths) > 1 or lengths & {(), (0,)}:
            raise ValueError(
                f"PerPair needs arrays with leading axes of one length, not {sorted(lengths)}."
            )
        return lengths.pop()[0]

    def get_batch(self, index: Any) -> PyTree:
        index = index % self.count_batches()
        arrays, static_tree = pytrees.partition_tree(self.batches)
        is_traced = isinstance(index, jax.Array)
        return static_tree.combine_arrays(
            (jnp.asarray(x) if is_traced else x)[index] for x in arrays
        )


def check_per_pair(args: Iterable[Any], is_paired: bool) -> None:
    """Refuse a `PerPair` of which all but one batch would be ignored."""
    if not is_paired and any(isinstance(arg, PerPair) for arg in args):
        raise ValueError(
            "PerPair needs a mirrored search with rescoring, and without map or batched=True. Pass "
            "it to step or in the batches of minimize; args and as_optax do not take it. "
            "Elsewhere, pass one batch."
        )
