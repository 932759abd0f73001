"""Choose the search for a model with typed leaves, or refuse settings that cannot run one."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxevo.core.gene_types import GeneTypes
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.strategies.discrete import DiscreteStrategy, compute_discrete_size
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.typed import TypedGeneticStrategy

if TYPE_CHECKING:
    from jaxevo.optimizers.optimizer import Optimizer


def specialize_for_types(optimizer: "Optimizer", types: GeneTypes) -> "Optimizer":
    """`optimizer` with a strategy for `types`. Applying it again changes nothing."""
    strategy, size = optimizer.strategy, optimizer.population_size
    if optimizer.encoding != DenseEncoding():
        raise ValueError(
            "params has typed leaves, which mirrored and low_rank cannot search. Use adaptive or "
            "published, without an encoding."
        )
    if optimizer.dtype is not None and jnp.dtype(optimizer.dtype) == jnp.bfloat16:
        raise ValueError("dtype bfloat16 cannot hold the genes of typed leaves. Leave dtype out.")
    if strategy.handles_types or isinstance(strategy, DiscreteStrategy | TypedGeneticStrategy):
        return optimizer
    if type(strategy) is not GeneticStrategy:
        raise ValueError(
            "params has typed leaves, which only adaptive, published and genetic can search, "
            "without surrogate=True."
        )
    if optimizer.chooses_strategy and _prefers_discrete(types):
        strategy = DiscreteStrategy(types)
        size = compute_discrete_size if callable(size) else size
    else:
        strategy = TypedGeneticStrategy.create(strategy, types)
    return optimizer.replace(strategy=strategy, population_size=size, alternatives=())


def _prefers_discrete(types: GeneTypes) -> bool:
    """A covariance serves real genes, and integers if there is nothing else."""
    has_only_integers = len(types.get_segments("integer")) == len(types.segments)
    is_small = types.size <= COVARIANCE.max_default_genes
    return not types.get_segments("real") and not (has_only_integers and is_small)
