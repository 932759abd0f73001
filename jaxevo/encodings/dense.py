"""The default encoding: a row holds the model's own values."""

import dataclasses
from typing import Any

from jax import Array

from jaxevo.core.bounds import Limits
from jaxevo.core.contracts import Arrays, Encoding, Injection, Members
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.scales import create_search_space
from jaxevo.core.search_space import SearchSpace
from jaxevo.encodings import fixed_columns


@dataclasses.dataclass(frozen=True)
class DenseEncoding(Encoding):
    """Its `shared` is the `FixedColumns`, or None."""

    has_genes = is_dense = True

    def remove_fixed_columns(
        self, layout: ParameterLayout, limits: Limits
    ) -> tuple[ParameterLayout, Any]:
        if layout.types:  # Its segments are whole leaves.
            return layout, None
        return fixed_columns.find_fixed_columns(layout, limits)

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        rows, arrays = _encode_arrays(layout, arrays, fixed), layout.convert_to_real(arrays)
        layout, arrays, limits = fixed_columns.select_free_elements(layout, fixed, arrays, limits)
        return Members(rows, fixed), create_search_space(layout, arrays, *limits)

    def decode_members(self, layout: ParameterLayout, members: Members) -> Arrays:
        return layout.unflatten_genes(fixed_columns.expand_genes(members.shared, members.rows))

    def encode_members(self, layout: ParameterLayout, arrays: Arrays, like: Members) -> Array:
        return _encode_arrays(layout, arrays, like.shared).astype(like.rows.dtype)

    def inject_params(
        self, layout: ParameterLayout, shared: Any, old: Arrays, new: Arrays, is_changed: Array
    ) -> tuple[Injection | None, Any]:
        return Injection(_encode_arrays(layout, new, shared), is_changed), shared


def _encode_arrays(layout: ParameterLayout, arrays: Arrays, fixed: Any) -> Array:
    leading = arrays[0].shape[: arrays[0].ndim - len(layout.searched[0].shape)]
    return fixed_columns.select_genes(fixed, layout.flatten_arrays(arrays, leading))
