"""The sharding of arrays on a mesh of devices. Without a mesh, every function here is the identity.

Any member may mate with or replace any other, so the population is sharded by genes over all
devices: breeding and selection then communicate only a few sums. Members are gathered only for
evaluation, a chunk at a time.

Rows that are not genes are small, and are replicated. Their model keeps any sharding that the user
gave it, and the members are split over the remaining axes for evaluation.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Candidates
from jaxevo.core.model_sharding import ShardedLeaf, find_model_mesh, find_sharded_leaves, get_axes
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.state import State

_AXES = ("members", "genes")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MeshSharding:
    mesh: Mesh | None = None
    searched: tuple[ShardedLeaf, ...] = ()
    frozen: tuple[ShardedLeaf, ...] = ()
    is_inferred: bool = False  # whether the mesh is the model's own, whose axes have any names

    @classmethod
    def from_model(
        cls, mesh: Mesh | None, layout: ParameterLayout, params: PyTree
    ) -> "MeshSharding":
        """The sharding that keeps that of `params`, on `mesh` or else on the model's own."""
        searched, frozen = layout.partition_params(params)
        if (found := find_model_mesh(searched + frozen, cls(mesh).mesh)) is None:
            return cls()
        leaves = map(find_sharded_leaves, (layout.searched, layout.frozen), (searched, frozen))
        return cls(found, *leaves, is_inferred=mesh is None)

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, but it is {self.mesh!r}.")
        if self.mesh is None:
            return
        if not self.is_inferred and len(self._axes) < max(1, len(self.mesh.axis_names)):
            raise ValueError(f"mesh must name its axes from {_AXES}, not {self.mesh.axis_names}.")
        if set(self.mesh.axis_types) not in ({AxisType.Auto}, {AxisType.Explicit}):
            raise ValueError("mesh must have axes that are all Auto or all Explicit.")

    @property
    def requested_mesh(self) -> Mesh | None:
        """The optimizer's `mesh` setting."""
        return None if self.is_inferred else self.mesh

    @property
    def device_count(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform if self.mesh else jax.default_backend()

    @property
    def _axes(self) -> tuple[str, ...]:
        mesh = self.requested_mesh
        return tuple(name for name in _AXES if mesh and name in mesh.axis_names)

    @functools.cached_property
    def _member_axes(self) -> tuple[str, ...]:
        used = {name for leaf in self.searched + self.frozen for x in leaf.axes for name in x}
        return tuple(name for name in self._axes if name not in used)

    def _count_devices(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes) if self.mesh else 1

    @property
    def _keeps_explicit_axes(self) -> bool:
        """An objective may name the axes of the model's own mesh, since no members are split."""
        return bool(self.is_inferred and self.mesh and self.mesh.explicit_axes)

    @functools.cached_property
    def _auto_mesh(self) -> Mesh:
        assert self.mesh is not None
        types = (AxisType.Auto,) * len(self.mesh.axis_names)
        return Mesh(self.mesh.devices, self.mesh.axis_names, axis_types=types)

    @contextlib.contextmanager
    def use_auto_axes(self, tree: PyTree) -> Iterator[PyTree]:
        """Let the compiler choose shardings, for `tree` too, even if the mesh's are Explicit.

        An array that is sharded after the block has the axis types of the caller's mesh again. The
        Explicit axes of a model's own mesh stay Explicit.
        """
        if self.mesh is None:
            yield tree
            return
        if self._keeps_explicit_axes:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                yield tree
            return

        def convert_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
                return leaf
            return jax.sharding.reshard(leaf, NamedSharding(abstract, PartitionSpec()))

        abstract = self._auto_mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(abstract):
            yield jax.tree.map(convert_leaf, tree)

    def _constrain(self, array: Array, *axes: tuple[str, ...], pad: bool = False) -> Array:
        if self.mesh is None:
            return array
        spec = PartitionSpec(*(each or None for each in axes))
        with self.use_auto_axes(array) as array:
            if self._keeps_explicit_axes:
                return jax.sharding.reshard(array, spec)
            if pad:
                padding = (0, -array.shape[-1] % self.device_count)
                array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])
            array = lax.with_sharding_constraint(array, NamedSharding(self._auto_mesh, spec))
        if not self.mesh.explicit_axes or jax.sharding.get_abstract_mesh().auto_axes:
            return array
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.sharding.reshard(array, spec)

    def shard_rows(self, rows: Array, pad: bool = True) -> Array:
        """Rows split by genes. Only inside a program may the split be uneven, without `pad`."""
        return self._constrain(rows, (), self._axes, pad=pad)

    def replicate_tree(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._constrain, tree)

    def shard_tree(self, tree: PyTree, is_frozen: bool = False) -> PyTree:
        """Shard each list of the model's searched arrays like the model, and replicate the rest."""
        leaves = self.frozen if is_frozen else self.searched
        return jax.tree.map_with_path(
            lambda path, array: self._constrain(array, *get_axes(leaves, path, array)), tree
        )

    def count_shard_bytes(self, tree: PyTree, is_frozen: bool = False) -> list[int]:
        """The bytes on one device of each array that `shard_tree` returns."""
        leaves = self.frozen if is_frozen else self.searched
        return [
            x.size * x.dtype.itemsize // self._count_devices(sum(get_axes(leaves, path, x), ()))
            for path, x in jax.tree.leaves_with_path(tree)
        ]

    def _shard_gene_axis(self, array: Array, gene_count: int) -> Array:
        """Shard a last axis with an entry for each gene, if the device count divides it."""
        if array.shape[-1:] != (gene_count,) or gene_count % self.device_count:
            return self._constrain(array)
        return self._constrain(array, *[()] * (array.ndim - 1), self._axes)

    def _get_evaluation_axes(self, is_flat: bool) -> tuple[str, ...]:
        """The axes that distribute members. Only a flat model may stay sharded by genes too."""
        return tuple(name for name in self._member_axes if not is_flat or name == "members")

    def count_evaluation_devices(self, is_flat: bool) -> int:
        return self._count_devices(self._get_evaluation_axes(is_flat))

    def shard_for_evaluation(self, rows: Array, is_flat: bool) -> Array:
        """Reshard stored rows, whose count is a multiple of `count_evaluation_devices`."""
        axes, rows = self._get_evaluation_axes(is_flat), self.shard_rows(rows)
        if "members" in axes and "genes" in self._axes:
            # In this order of axes, the exchange is a plain all-to-all and not a gather.
            rows = self._constrain(rows, (), ("genes", "members"))
            rows = self._constrain(rows, ("members",), ("genes",))
        return self._constrain(rows, axes, tuple(name for name in self._axes if name not in axes))

    def shard_members(self, rows: Array) -> Array:
        """Rows that are not genes, whose count is a multiple of `count_evaluation_devices`."""
        return self._constrain(rows, self._member_axes)

    def shard_stacked(self, arrays: list[Array]) -> list[Array]:
        """Stacked members for the user. The leaves of a sharded model keep their sharding."""
        own = {leaf.position: leaf.axes for leaf in self.searched}
        return [
            self._constrain(array, (), *own[index]) if index in own else self._split_evenly(array)
            for index, array in enumerate(arrays)
        ]

    def _split_evenly(self, array: Array) -> Array:
        """Split the first axis that the devices divide."""
        for axes in (self._axes, self._axes[:1], self._axes[1:]):
            for index, size in enumerate(array.shape):
                if axes and not size % self._count_devices(axes):
                    return self._constrain(array, *[()] * index, axes)
        return self._constrain(array)

    def shard_state(self, state: State) -> State:
        """The state with its genes padded, and each array sharded or replicated."""
        if self.mesh is None:
            return state
        if not state.spec.encoding.has_genes:
            frozen = self.shard_tree(state.constants.frozen, is_frozen=True)
            rest = self.shard_tree(state.replace_constants(frozen=[]))
            return rest.replace_constants(frozen=frozen)
        rows = self.shard_rows(state.population.rows)
        best_row = self._constrain(state.best.row, pad=True)
        internal, space = jax.tree.map(
            lambda array: self._shard_gene_axis(array, state.spec.gene_count),
            (state.strategy.internal, state.constants.space),
        )
        rest = state.replace_rows(None, None).replace_strategy(internal=None)
        rest = self.replicate_tree(rest.replace_constants(space=None)).replace_rows(rows, best_row)
        return rest.replace_strategy(internal=internal).replace_constants(space=space)


class StackedArrays(NamedTuple):
    """Marks a result of `jit_on_mesh` as members for the user, which `shard_stacked` shards."""

    arrays: list[Array]


class _ChangedLeaves(NamedTuple):
    leaves: list[Array | None]


def jit_on_mesh(function: Callable[..., Any], *, filters_args: bool = True) -> Callable[..., Any]:
    """`filter_jit` for `function(state, *args)`, which is independent of the mesh.

    It sees the state and any `Candidates` without padding. Among its results, a `State` and
    `Candidates` are sharded, and the rest is replicated. Only the changed leaves of a state leave
    the compiled program, since any other would be copied. Without `filters_args`, a call is faster,
    but all leaves of `args` must be arrays.
    """

    def trace_function(structure: Any, is_nested: bool, leaves: Any, args: Any) -> Any:
        state = structure.unflatten(leaves)
        sharding, width = state.spec.sharding, state.spec.gene_count
        is_sharded = sharding.mesh is not None and state.spec.encoding.has_genes

        def map_candidates(transform: Callable[[Array], Array], values: Any) -> Any:
            def convert(x: Any) -> Any:
                return x._replace(rows=transform(x.rows)) if isinstance(x, Candidates) else x

            return _map_results(convert, values) if is_sharded else values

        args = args[1].combine_arrays(args[0]) if filters_args else args
        with sharding.use_auto_axes((state, args)) as (state, args):
            if is_sharded:
                state = state.replace_rows(state.population.rows[:, :width], state.best.row[:width])
            results = function(state, *map_candidates(lambda rows: rows[:, :width], args))
            results = map_candidates(lambda rows: sharding.shard_rows(rows, pad=False), results)

        def shard_result(result: Any) -> Any:
            if isinstance(result, State):
                versions = map(jax.tree.leaves, (state, result, sharding.shard_state(result)))
                changes = zip(*versions, strict=True)
                return _ChangedLeaves([None if old is new else x for old, new, x in changes])
            if isinstance(result, StackedArrays):
                return sharding.shard_stacked(result.arrays)
            if isinstance(result, Candidates) and is_sharded:
                return result if is_nested else map_candidates(sharding.shard_rows, result)
            return sharding.shard_tree(result)

        return _map_results(shard_result, results)

    trace_function.__name__ = function.__name__  # for profiles
    run_compiled = jax.jit(trace_function, static_argnums=(0, 1))

    @functools.wraps(function)
    def call(state: State, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)

        def merge_changes(result: Any) -> Any:
            if type(result) is not _ChangedLeaves:
                return result
            pairs = zip(leaves, result.leaves, strict=True)
            return structure.unflatten([old if new is None else new for old, new in pairs])

        is_nested = validation.is_traced(state.population.rows)
        args = pytrees.partition_tree(args) if filters_args else args
        return _map_results(merge_changes, run_compiled(structure, is_nested, leaves, args))

    return call


def _map_results(function: Callable[[Any], Any], results: Any) -> Any:
    return tuple(map(function, results)) if type(results) is tuple else function(results)
