"""A strategy's `Distribution`, in the structure of the user's model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Arrays, Distribution, Strategy
from jaxevo.core.search_space import clip
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.encodings.fixed_columns import FixedColumns, expand_genes


class SearchDistribution(NamedTuple):
    """The distribution around which an optimizer samples its next candidates.

    Attributes:
        mean: A model.
        deviation: The standard deviation of each element, in the model's structure. A leaf has one
            number if its elements share it. None with `low_rank`, whose genes are not elements.
        factor: For `covariance_mutation`, a matrix with a row for each searched element, in the
            order of the pytree: a sample is `mean + factor @ normal`. Otherwise None.
    """

    mean: PyTree
    deviation: PyTree
    factor: Array | None

    @property
    def covariance(self) -> Array | None:
        factor = self.factor
        return None if factor is None else jnp.matmul(factor, factor.mT, precision="highest")

    @property
    def condition_number(self) -> Array | None:
        """Of `covariance`, apart from fixed elements. Each access decomposes `factor`."""
        return None if self.factor is None else jnp.linalg.cond(self.factor) ** 2


def get_search_distribution(state: State, strategy: Strategy) -> SearchDistribution:
    mean, deviation, factor = _decode_distribution(state, strategy)
    layout = state.spec.layout
    zeros = [jnp.zeros((), layout.dtype)] * len(layout.frozen)
    deviation = deviation and layout.combine_params(deviation, zeros)
    return SearchDistribution(state.combine_params(mean), deviation, factor)


@jit_on_mesh
def compute_max_deviation(state: State, strategy: Strategy) -> Array:
    """The largest standard deviation of a gene, in units of its scale."""
    ratios = divide_or_zero(_get_distribution(state, strategy).deviation, state.context.space.scale)
    return ratios.max().astype(state.fitness.dtype)


def _get_distribution(state: State, strategy: Strategy) -> Distribution:
    if (distribution := strategy.get_distribution(state.strategy, state.context)) is None:
        name = "A search of typed leaves" if state.spec.layout.types else type(strategy).__name__
        raise ValueError(
            f"{name} has no search distribution, which get_distribution and "
            "parameter_tolerance need."
        )
    return distribution


@jit_on_mesh
def _decode_distribution(
    state: State, strategy: Strategy
) -> tuple[Arrays, Arrays | None, Array | None]:
    mean, deviation, factor, _ = _get_distribution(state, strategy)
    layout, fixed = state.spec.layout, state.population.shared
    if isinstance(mean, list):
        return layout.convert_from_real(mean), list(jnp.unstack(deviation)), None
    if not state.spec.encoding.is_dense:
        return state.decode_rows(mean), None, None
    mean = layout.unflatten_genes(expand_genes(fixed, clip(mean, *state.constants.space[1:])))
    if isinstance(fixed, FixedColumns):
        fixed = fixed._replace(values=jnp.zeros_like(fixed.values))
    pairs = zip(layout.searched, layout.split_columns(expand_genes(fixed, deviation)), strict=True)
    deviations = [leaf.convert_from_real(x) if leaf.is_complex else x for leaf, x in pairs]
    return mean, deviations, jax.tree.map(lambda x: expand_genes(fixed, x.T).T, factor)
