"""The sample encoding: a row is the index of a stored point, or of a uniform sample around one.

A sample's offset comes from a hash of its index, so no sample is ever stored.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.bounds import Limits
from jaxevo.core.contracts import Arrays, Encoding, Injection, Members
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.search_space import SearchSpace
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.kernels import random, uniform_offsets
from jaxevo.kernels.population import materialize_on_cpu, take_rows

# The indices of the stored points. Any index from `POINT_COUNT` is a sample around the mean.
POINT_COUNT = 5
MEAN, ELITE, FIRST_PROBE, SECOND_PROBE, INJECTED = range(POINT_COUNT)


class SampleBase(NamedTuple):
    key: Array  # two 32-bit words
    points: Array  # (POINT_COUNT, D)
    deviation: Array  # (D,), of the samples


@dataclasses.dataclass(frozen=True)
class SampleEncoding(Encoding):
    """A row holds one int32 index."""

    is_dense = True

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        (genes, *_), space = DenseEncoding().init_members(key, layout, arrays, limits, fixed)
        points, deviation = jnp.stack([genes] * POINT_COUNT), jnp.full_like(genes, space.scale)
        base = SampleBase(jax.random.key_data(key), points, deviation)
        return Members(jnp.full(1, ELITE, jnp.int32), base), space

    def decode_members(self, layout: ParameterLayout, members: Members) -> Arrays:
        # XLA:CPU would otherwise fuse the hash into a sum of the objective, and not vectorize it.
        return layout.unflatten_genes(materialize_on_cpu(decode_genes(members)))

    def inject_params(
        self, layout: ParameterLayout, shared: Any, old: Arrays, new: Arrays, is_changed: Array
    ) -> tuple[Injection | None, Any]:
        return Injection(layout.flatten_arrays(new), is_changed), shared


def decode_genes(members: Members) -> Array:
    """The genes of one row, or of several stacked."""
    (key, points, deviation), indices = members.shared, members.rows.ravel()
    is_sample = indices >= POINT_COUNT
    offsets = uniform_offsets.sample_offsets(random.wrap_key(key), indices, is_sample, deviation)
    genes = take_rows(points, materialize_on_cpu(jnp.where(is_sample, MEAN, indices))) + offsets
    return genes.reshape(*members.rows.shape[:-1], -1)
