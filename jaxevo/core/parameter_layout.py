"""Conversion between a model and one vector of genes, which holds only the searched leaves."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.common import model_libraries, pytrees, validation
from jaxevo.common.model_libraries import Role, VariableTies
from jaxevo.common.pytrees import PyTree
from jaxevo.common.running_statistics import RunningStatistics
from jaxevo.core.domains import Domain, TypedLeaf
from jaxevo.core.gene_types import GeneTypes, Segment
from jaxevo.kernels.segments import split_segments

INTEGER_ADVICE = (
    "A model's integers are not searched. To search integers, put jaxevo.integer(lower, upper) "
    "in params."
)
SETTING_ADVICE = "A Python number in a module is a setting: wrap it in jnp.array."


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: Any
    searched: bool
    fixed_count: int = 0  # the real elements with lower == upper, which are not genes
    domain: Domain | None = None  # of a typed leaf

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_complex(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.complexfloating)

    @property
    def real(self) -> "Leaf":
        """The leaf as real numbers. Real and imaginary parts alternate along the last axis."""
        if self.domain is not None:
            dtype = self.dtype if self.domain.kind == "real" else np.dtype(np.float32)
            return self._replace(dtype=dtype, domain=None)
        if not self.is_complex:
            return self
        *outer, last = self.shape or (1,)
        return self._replace(shape=(*outer, 2 * last), dtype=np.finfo(self.dtype).dtype)

    def convert_to_real(self, array: Any) -> Any:
        """An array of this leaf, with any leading axes, as an array of `self.real`."""
        if self.domain is not None:
            return self.domain.encode_values(array)
        if not self.is_complex:
            return array
        leading = array.shape[: array.ndim - len(self.shape)]
        return jnp.stack([array.real, array.imag], -1).reshape(leading + self.real.shape)

    def convert_from_real(self, array: Array) -> Array:
        """The inverse of `convert_to_real`, in the dtype of the leaf."""
        if self.domain is not None:
            return self.domain.decode_genes(array, self.dtype)
        array = array.astype(self.real.dtype)
        if not self.is_complex:
            return array
        leading = array.shape[: array.ndim - len(self.real.shape)]
        return lax.complex(array[..., ::2], array[..., 1::2]).reshape(leading + self.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ParameterLayout:
    """The position of each array of a model. It holds no array itself.

    The real elements of the searched leaves are the *columns*. The genes are the columns that
    the bounds do not fix: `DenseEncoding` converts those.
    """

    static_tree: pytrees.StaticTree
    leaves: tuple[Leaf, ...]  # a searched array that is tied occurs once
    ties: VariableTies = ()
    repeats: VariableTies = ()  # the ties of searched arrays
    number_names: tuple[str, ...] = ()  # the searched leaves that were Python numbers
    statistics_indices: tuple[int, ...] = ()  # in `frozen`, of each array of a `RunningStatistics`

    @classmethod
    def from_leaves(cls, leaves: Sequence[Leaf]) -> "ParameterLayout":
        """The layout of a plain list of arrays."""
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        return cls(pytrees.partition_tree(shapes)[1], tuple(leaves))

    @functools.cached_property
    def searched(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.searched]

    @functools.cached_property
    def frozen(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if not leaf.searched]

    @functools.cached_property
    def size(self) -> int:
        """The number of genes."""
        return sum(leaf.real.size - leaf.fixed_count for leaf in self.searched)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of arithmetic on genes, which holds every searched leaf exactly."""
        is_double = any(leaf.real.dtype == np.float64 for leaf in self.searched)
        return np.dtype(np.float64 if is_double else np.float32)

    @functools.cached_property
    def has_domains(self) -> bool:
        return any(leaf.domain for leaf in self.leaves)

    @functools.cached_property
    def types(self) -> GeneTypes | None:
        """The types of the genes, or None if no typed leaf is searched."""
        if not any(leaf.domain for leaf in self.searched):
            return None
        segments, start = [], 0
        for leaf in self.searched:
            segment, domain = Segment("real", start, start := start + leaf.real.size), leaf.domain
            if domain is not None:
                count = 2 if domain.kind == "binary" else len(domain.options)
                segment = segment._replace(kind=domain.kind, log=domain.log, option_count=count)
            segments.append(segment)
        return GeneTypes(tuple(segments))

    @functools.cached_property
    def real(self) -> "ParameterLayout":
        """The layout of the searched leaves as real arrays, with the same columns."""
        return ParameterLayout.from_leaves([leaf.real for leaf in self.searched])

    def convert_to_real(self, arrays: Sequence[Any]) -> list[Any]:
        """Searched arrays as arrays of `self.real`."""
        return [x.convert_to_real(array) for x, array in zip(self.searched, arrays, strict=True)]

    def convert_from_real(self, arrays: Sequence[Array]) -> list[Array]:
        """The inverse of `convert_to_real`, in the dtypes of the leaves."""
        return [x.convert_from_real(array) for x, array in zip(self.searched, arrays, strict=True)]

    def flatten_params(self, params: PyTree) -> list[Any]:
        """The pytree leaves of a model. A list of numbers may stand for a lone array."""
        if self.has_domains:
            return list(map(get_initial_value, jax.tree.leaves(params)))
        if isinstance(params, Array) and params.dtype == self.leaves[0].dtype:
            return [params]
        is_lone_array = jax.tree_util.treedef_is_leaf(self.static_tree.structure)
        return jax.tree.leaves(convert_plain_start(params) if is_lone_array else params)

    def find_array_indices(self, values: Sequence[Any]) -> list[int]:
        """The indices of the model's arrays among `values`, its pytree leaves, with the repeats.

        Under `jax.jit` constants become arrays too, and `equinox.filter` removes the constants.
        """
        own = [index for index, other in enumerate(self.static_tree.others) if other is None]
        is_aligned = len(values) == len(self.static_tree.others)
        if is_aligned and all(pytrees.is_array(values[i]) or _is_number(values[i]) for i in own):
            return own
        indices = [index for index, value in enumerate(values) if pytrees.is_array(value)]
        if len(indices) != len(own):
            raise ValueError(f"Expected a model of {len(own)} arrays, not {len(indices)}.")
        return indices

    @functools.cached_property
    def _leaf_indices(self) -> list[int]:
        """For each array of the pytree, with the repeats, its index in `leaves`."""
        originals, counter, indices = dict(self.repeats), itertools.count(), {}
        for index, other in enumerate(self.static_tree.others):
            if other is None:
                indices[index] = indices[originals[index]] if index in originals else next(counter)
        return list(indices.values())

    def find_leaf_indices(self, values: Sequence[Any]) -> list[int]:
        """The index of each of `leaves` among `values`, a model's pytree leaves."""
        first_indices: dict[int, int] = {}
        for leaf, index in zip(self._leaf_indices, self.find_array_indices(values), strict=True):
            first_indices.setdefault(leaf, index)
        return list(first_indices.values())

    def partition_params(self, params: PyTree) -> tuple[list[Array], list[Array]]:
        """The searched arrays of a model, or of several stacked, and its other arrays."""
        values, searched, frozen = self.flatten_params(params), [], []
        for leaf, index in zip(self.leaves, self.find_leaf_indices(values), strict=True):
            value = values[index]
            array = value if pytrees.is_array(value) else np.asarray(value, leaf.dtype)
            (searched if leaf.searched else frozen).append(array)
        return searched, frozen

    def check_shapes(self, arrays: Sequence[Array], leading: tuple[int, ...]) -> None:
        for leaf, array in zip(self.searched, arrays, strict=True):
            validation.check_shape(leaf.name or "The array", array, (*leading, *leaf.shape))

    def flatten_arrays(self, arrays: Sequence[Array], leading: tuple[int, ...] = ()) -> Array:
        """Join searched arrays into columns, keeping the `leading` axes."""
        self.check_shapes(arrays, leading)
        pairs = zip(self.convert_to_real(arrays), self.real.leaves, strict=True)
        parts = [jnp.asarray(x, self.dtype).reshape(*leading, leaf.size) for x, leaf in pairs]
        return jnp.concatenate(parts, -1)

    def split_columns(self, columns: Array) -> list[Array]:
        """Columns as arrays with the shapes of `self.real`, keeping the dtype and leading axes."""
        leaves = self.real.leaves
        parts = zip(split_segments(columns, [leaf.size for leaf in leaves]), leaves, strict=True)
        return [part.reshape(columns.shape[:-1] + leaf.shape) for part, leaf in parts]

    def unflatten_genes(self, columns: Array) -> list[Array]:
        """The inverse of `flatten_arrays`."""
        return self.convert_from_real(self.split_columns(columns))

    def merge_arrays(self, searched: Sequence[Any], frozen: Sequence[Any]) -> list[Any]:
        """The arrays of the pytree in order, with the repeats."""
        sources = iter(frozen), iter(searched)
        arrays = [next(sources[leaf.searched]) for leaf in self.leaves]
        return [arrays[index] for index in self._leaf_indices]

    def combine_params(self, searched: Sequence[Any], frozen: Sequence[Any]) -> PyTree:
        """The inverse of `partition_params`."""
        params = self.static_tree.combine_arrays(self.merge_arrays(searched, frozen))
        return model_libraries.tie_variables(params, self.ties)

    def combine_host_params(self, searched: Sequence[Any], frozen: Sequence[Any]) -> PyTree:
        """`combine_params` for NumPy arrays, with the options of choices for their indices."""

        def convert_arrays(leaves: list[Leaf], arrays: Sequence[Any]) -> list[Any]:
            pairs = zip(leaves, arrays, strict=True)
            return [leaf.domain.convert_to_host(x) if leaf.domain else x for leaf, x in pairs]

        searched = convert_arrays(self.searched, searched)
        return self.combine_params(searched, convert_arrays(self.frozen, frozen))

    def restore_typed_leaves(self, params: PyTree) -> PyTree:
        """`params` with this layout's typed leaves, where it has those or values of them."""
        if not self.has_domains:
            return params
        structure = self.static_tree.structure
        try:
            values = structure.flatten_up_to(params)
        except (ValueError, TypeError) as error:
            raise ValueError(f"params has another structure than the state: {error}") from None
        indices = [index for index, other in enumerate(self.static_tree.others) if other is None]
        for index, leaf in zip(indices, self.merge_arrays(self.searched, self.frozen), strict=True):
            if leaf.domain and not isinstance(values[index], TypedLeaf):
                values[index] = leaf.domain.create_leaf(values[index], leaf.name or "params")
        return model_libraries.tie_variables(structure.unflatten(values), self.ties)

    def get_statistics(self, frozen: Sequence[Any]) -> list[RunningStatistics]:
        """The `RunningStatistics` among the arrays that are not searched."""
        arrays = (frozen[index] for index in self.statistics_indices)
        return [RunningStatistics(*x) for x in zip(arrays, arrays, arrays, strict=True)]

    def replace_statistics(self, frozen: Sequence[Any], statistics: PyTree) -> list[Any]:
        """The inverse of `get_statistics`."""
        changes = dict(zip(self.statistics_indices, jax.tree.leaves(statistics), strict=True))
        return [changes.get(index, array) for index, array in enumerate(frozen)]

    def describes_params(self, params: PyTree) -> bool:
        """Whether `params` is one model with the shapes of this layout."""
        try:
            searched, frozen = self.partition_params(params)
        except ValueError:
            return False
        expected = [leaf.shape for leaf in self.searched + self.frozen]
        return [array.shape for array in searched + frozen] == expected


def get_initial_value(leaf: Any) -> Any:
    """The initial array of a typed leaf. Any other leaf is unchanged."""
    if not isinstance(leaf, TypedLeaf):
        return leaf
    return leaf.initial.astype(jax.dtypes.canonicalize_dtype(leaf.initial.dtype))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | np.number) and not isinstance(value, bool)


def _is_number_sequence(value: Any) -> bool:
    is_sequence = type(value) in (list, tuple, range)
    return is_sequence and all(_is_number(item) or _is_number_sequence(item) for item in value)


def convert_plain_start(params: PyTree) -> PyTree:
    """A start in SciPy's style as one floating-point array. Any other pytree is unchanged.

    Such a start is a number, a rectangular list or tuple of numbers, or a lone integer array.
    """
    is_leaf = jax.tree_util.all_leaves([params])
    is_array_like = is_leaf and not pytrees.is_array(params) and hasattr(params, "__array__")
    if _is_number(params) or _is_number_sequence(params) or is_array_like:
        try:
            array = np.asarray(params)
        except ValueError:  # Rows of different lengths are a pytree of numbers.
            return params
        params = array.astype(float) if array.dtype == object and not is_array_like else array
    if not (pytrees.is_array(params) and jnp.issubdtype(params.dtype, jnp.integer)):
        return params
    if isinstance(params, jax.ShapeDtypeStruct):
        return params.update(dtype=jnp.result_type(float))
    return params.astype(float)


def broadcast_setting(name: str, setting: PyTree, params: PyTree) -> list[tuple[Any, bool]]:
    """A setting's value for each leaf of `params`, and whether it was given for that leaf alone."""
    structure = jax.tree.structure(params)
    try:
        return [(value, True) for value in structure.flatten_up_to(setting)]
    except (ValueError, TypeError):
        pass  # It may still be a prefix.
    values, prefix = jax.tree.flatten(setting, is_leaf=lambda value: value is None)
    try:
        parts = prefix.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} does not match the structure of params: {error}") from None
    pairs = zip(values, parts, strict=True)
    return [(value, leaf is part) for value, part in pairs for leaf in jax.tree.leaves(part)]


def _read_mask(params: PyTree, names: list[str], roles: list[Role], mask: PyTree) -> list[bool]:
    """The mask for each leaf. Only a boolean for that specific leaf selects running statistics."""
    choices: list[tuple[Any, bool]]
    if mask is None:
        choices = [(True, False)] * len(names)
    elif callable(mask) and jax.tree_util.all_leaves([mask]):
        choices = [(mask(name), False) for name in names]
    else:
        choices = broadcast_setting("mask", mask, params)
    selected = []
    for name, role, (choice, is_own) in zip(names, roles, choices, strict=True):
        if np.shape(choice) or isinstance(choice, str | float):
            raise TypeError(f"mask must give one boolean for each leaf, including {name!r}.")
        is_eligible = role is Role.PARAMETER or (role is Role.STATISTIC and is_own)
        selected.append(bool(choice) and is_eligible)
    return selected


def _is_searchable(value: Any, includes_integers: bool) -> bool:
    if isinstance(value, TypedLeaf):
        return True
    if pytrees.is_array(value):
        return jnp.issubdtype(value.dtype, jnp.inexact) and value.size > 0
    return _is_number(value) and (includes_integers or not isinstance(value, int))


def _mark_statistics(params: PyTree) -> list[bool]:
    """For each pytree leaf, whether it belongs to a `RunningStatistics`."""
    flags = []
    for path, node in jax.tree.leaves_with_path(params, lambda x: isinstance(x, RunningStatistics)):
        is_statistics, leaves = isinstance(node, RunningStatistics), jax.tree.leaves(node)
        if is_statistics and leaves and not _are_valid_statistics(node):
            raise ValueError(
                f"The RunningStatistics at {pytrees.format_path(path)!r} must hold arrays of one "
                "dtype, float32 or float64, with a mean and a variance of one shape."
            )
        flags += [is_statistics] * len(leaves)
    return flags


def _are_valid_statistics(node: RunningStatistics) -> bool:
    if not all(map(pytrees.is_array, node.arrays)):
        return False
    dtypes = {jax.dtypes.canonicalize_dtype(array.dtype).name for array in node.arrays}
    return dtypes in ({"float32"}, {"float64"}) and node.mean.shape == node.variance.shape


def infer_layout(
    params: PyTree, mask: PyTree = None, includes_numbers: bool = True
) -> ParameterLayout:
    """Search the real and complex leaves of `params` that `mask` selects.

    Without `includes_numbers`, Python numbers in a pytree are constants.
    """
    params = convert_plain_start(params)
    model_libraries.check_evaluation_mode(params)
    names, roles = model_libraries.get_leaf_names(params), model_libraries.get_leaf_roles(params)
    values = jax.tree.leaves(params)
    # Beside arrays, a Python integer is a size or an index. Among numbers alone, it is a start.
    includes_integers = all(map(_is_number, values))
    selected = _read_mask(params, names, roles, mask)
    searched = [
        is_selected
        and not is_statistics
        and (includes_numbers or pytrees.is_array(value))
        and _is_searchable(value, includes_integers)
        for value, is_selected, is_statistics in zip(
            values, selected, _mark_statistics(params), strict=True
        )
    ]
    if not any(searched):
        raise ValueError(
            f"params has nothing to search{'' if mask is None else ' under this mask'}. "
            f"{INTEGER_ADVICE} {SETTING_ADVICE}"
        )
    return create_layout(params, searched)


def create_layout(params: PyTree, searched: Sequence[bool]) -> ParameterLayout:
    """The layout that searches the given pytree leaves of `params`."""
    names, ties = model_libraries.get_leaf_names(params), model_libraries.find_variable_ties(params)
    for index, original in ties:
        if searched[index] != searched[original]:
            pair = f"{names[original]!r} and {names[index]!r}"
            raise ValueError(f"{pair} are tied, so mask must select both or neither.")
    repeats = {index: original for index, original in ties if searched[index]}
    values, structure = jax.tree.flatten(params)
    leaves, number_names, frozen_flags, flags = [], [], [], _mark_statistics(params)
    for index, value in enumerate(values):
        domain = value.domain if isinstance(value, TypedLeaf) else None
        value = values[index] = get_initial_value(value)
        if searched[index] and not pytrees.is_array(value):
            number_type = complex if isinstance(value, complex) else float
            value = values[index] = np.asarray(value, number_type)
            number_names.append(names[index])
        if pytrees.is_array(value) and index not in repeats:
            dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
            leaves.append(Leaf(names[index], value.shape, dtype, searched[index], 0, domain))
            frozen_flags += [] if searched[index] else [flags[index]]
    tree = pytrees.StaticTree.from_leaves(values, structure)
    indices = tuple(index for index, flag in enumerate(frozen_flags) if flag)
    return ParameterLayout(tree, (*leaves,), ties, (*repeats.items(),), (*number_names,), indices)
