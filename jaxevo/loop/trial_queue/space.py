"""Convert between a user's models and points, and check that a point is in the search space."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common import model_libraries, pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import Leaf, ParameterLayout, convert_plain_start
from jaxevo.core.search_space import clip
from jaxevo.core.state import State
from jaxevo.encodings.fixed_columns import expand_genes, select_genes
from jaxevo.loop.trial_queue.table import Point


class TrialSpace:
    """Its methods need 64-bit mode."""

    def __init__(self, state: State, params: PyTree) -> None:
        self._names = model_libraries.get_leaf_names(convert_plain_start(params))
        self._layout = layout = state.spec.layout
        self._frozen = [x if pytrees.is_key(x) else np.array(x) for x in state.constants.frozen]
        self._lower, self._upper = np.array(_get_column_bounds(state), float)
        self._stops = np.cumsum([leaf.real.size for leaf in layout.searched])
        # For each pytree leaf: the index of a searched leaf, or else None and the constant value.
        searched = [(index, None) for index in range(len(layout.searched))]
        frozen = [
            (None, leaf.domain.convert_to_host(np.asarray(x)) if leaf.domain else x)
            for leaf, x in zip(layout.frozen, self._frozen, strict=True)
        ]
        arrays = iter(layout.merge_arrays(searched, frozen))
        self._roles = [next(arrays) if x is None else (None, x) for x in layout.static_tree.others]
        self.constants = [constant for index, constant in self._roles if index is None]

    def create_model(self, point: Point) -> PyTree:
        """A NumPy model, as a `map=` objective gets it. Its searched arrays are copies."""
        arrays = [*map(np.array, _decode_point(self._layout, point))]
        return self._layout.combine_host_params(arrays, self._frozen)

    def split_models(self, stacked: PyTree, count: int) -> list[PyTree]:
        """The `count` models of a pytree whose searched leaves have a leading axis."""
        columns = []
        for (index, constant), value in zip(self._roles, self._flatten(stacked), strict=True):
            if index is None and np.ndim(value) <= np.ndim(constant):
                columns.append([value] * count)
                continue
            column = value if isinstance(value, list | tuple) else np.asarray(value)
            if getattr(column, "ndim", 1) == 0 or len(column) != count:
                raise ValueError(
                    f"models must be a list of {count} models, one for each fitness, or have "
                    f"{count} rows in each searched leaf."
                )
            columns.append(column)
        unflatten = self._layout.static_tree.structure.unflatten
        return [unflatten(values) for values in zip(*columns, strict=True)]

    def read_model(self, model: PyTree) -> Point:
        """The point of a model whose values are all in the search space."""
        arrays: dict[int, np.ndarray] = {}
        items = zip(self._roles, self._names, self._flatten(model), strict=True)
        for (index, constant), name, value in items:
            if index is not None:
                arrays[index] = _read_leaf(self._layout.searched[index], value)
            elif not _equals_constant(value, constant):
                raise ValueError(f"{name} is not searched, so it must have its value in params.")
        ordered = [arrays[index] for index in range(len(arrays))]
        return self.read_point(_encode_arrays(self._layout, ordered))

    def read_point(self, values: Any) -> Point:
        point = convert_to_point(values)
        if point.shape != self._lower.shape:
            raise ValueError(f"A model has {self._lower.size} searched values, not {point.size}.")
        is_valid = np.isfinite(point) & (self._lower <= point) & (point <= self._upper)
        if (types := self._layout.types) is not None:
            is_valid &= types.get_mask("real") | (point == np.round(point))
            for segment in types.get_segments("permutation"):
                is_valid[segment.columns] &= np.unique(point[segment.columns]).size == segment.size
        if is_valid.all():
            return point
        column = np.argmin(is_valid)
        leaf = self._layout.searched[np.searchsorted(self._stops, column, "right")]
        raise ValueError(
            f"{leaf.name or 'The array'} has the value {point[column]}, outside the search space, "
            f"whose bounds there are {self._lower[column]} and {self._upper[column]}."
        )

    def _flatten(self, model: PyTree) -> list[Any]:
        try:
            return self._layout.static_tree.structure.flatten_up_to(model)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The structure differs from that of params: {error}") from None


def convert_to_point(columns: Any) -> Point:
    """Also for stacked columns. The sum turns -0.0 into 0.0, so equal points have equal bytes."""
    return np.asarray(columns, float) + 0.0


def convert_rows_to_columns(state: State, rows: Array) -> Array:
    """Decoding rounds each gene to the dtype of its leaf."""
    return state.spec.layout.flatten_arrays(state.decode_rows(rows), rows.shape[:-1])


def convert_columns_to_rows(state: State, columns: Array) -> Array:
    rows = select_genes(state.population.shared, columns).astype(state.population.rows.dtype)
    return clip(rows, *state.constants.space[1:])


def _read_leaf(leaf: Leaf, value: Any) -> np.ndarray:
    name = leaf.name or "The array"
    array = np.asarray(
        value if leaf.domain is None else leaf.domain.create_leaf(value, name).initial
    )
    if array.dtype.kind not in ("biufVc" if leaf.is_complex else "biufV"):
        raise TypeError(f"{name} must be numbers, but it is {value!r:.200}.")
    if array.shape != leaf.shape:
        raise ValueError(f"{name} must have shape {leaf.shape}, but it has {array.shape}.")
    if leaf.domain and leaf.domain.kind == "real":  # It accepts a bound rounded to float32.
        array = np.clip(array, leaf.domain.lower, leaf.domain.upper)
    with np.errstate(over="ignore"):
        return np.asarray(array, leaf.dtype)


def _equals_constant(value: Any, constant: Any) -> bool:
    if value is constant:
        return True
    if pytrees.is_key(constant):
        return pytrees.is_key(value) and bool(jnp.array_equal(value, constant))
    if pytrees.is_array(constant) and jnp.issubdtype(constant.dtype, jnp.inexact):
        return np.array_equal(np.asarray(value, constant.dtype), constant, equal_nan=True)
    return np.array_equal(value, constant)


@jax.jit
def _get_column_bounds(state: State) -> Array:
    _, lower, upper = state.constants.space
    limits = jnp.full((2, state.spec.gene_count), jnp.inf, state.best.row.dtype)
    limits = clip(limits.at[0].set(-jnp.inf), lower, upper)
    return expand_genes(state.population.shared, limits)


_decode_point = jax.jit(ParameterLayout.unflatten_genes)
_encode_arrays = jax.jit(ParameterLayout.flatten_arrays)
