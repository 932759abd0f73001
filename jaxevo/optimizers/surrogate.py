"""When `adaptive` runs the surrogate search, and with how many members."""

import math
from typing import Any

import jax

from jaxevo.core.contracts import MIN_POPULATION_SIZE, Start
from jaxevo.core.state import State
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.operators.config import format_names
from jaxevo.operators.covariance import compute_population_size
from jaxevo.optimizers.optimizer import Alternative, Optimizer, SearchTraits
from jaxevo.optimizers.row_order import replace_settings
from jaxevo.strategies.genetic import GeneticStrategy
from jaxevo.strategies.surrogate import SurrogateStrategy


def create_surrogate_alternatives(optimizer: Optimizer) -> tuple[Alternative, ...]:
    """The searches that precede the genetic one of `optimizer`, where evaluations are scarce."""
    strategy = _wrap_strategy(optimizer)
    return (
        Alternative(_prefers_small_generations, strategy, DenseEncoding(), _get_smallest_size),
        Alternative(_prefers_surrogate, strategy, DenseEncoding(), _get_genetic_size),
    )


def require_surrogate(optimizer: Optimizer, guide: Any) -> Optimizer:
    """`optimizer` with the surrogate search on any objective, for `adaptive(surrogate=True)`."""
    conflicts = {
        "guide": guide is not None,
        "rescore=True": optimizer.rescore,
        "dtype": optimizer.dtype is not None,
        "encoding": optimizer.encoding != DenseEncoding(),
        "mesh": optimizer.mesh is not None,
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), None):
        raise ValueError(f"surrogate=True cannot go with {name}. Leave one of them out.")
    size = optimizer.population_size
    return optimizer.replace(
        strategy=_wrap_strategy(optimizer),
        population_size=_get_smallest_size if callable(size) else size,
    )


def convert_to_surrogate(state: State, optimizer: Optimizer) -> State:
    """A first state of `optimizer`, of a fixed size, with the constants of a genetic `state`."""
    strategy, size = optimizer.strategy, optimizer.population_size
    assert isinstance(size, int)
    start = Start(state.strategy.best_member, size, state.best.row.dtype, fills_bounds=False)
    state = state.replace(strategy=strategy.init_state(jax.random.key(0), start, state.context))
    return replace_settings(state, strategy_names=format_names(strategy.get_config()))


def _wrap_strategy(optimizer: Optimizer) -> SurrogateStrategy:
    assert isinstance(optimizer.strategy, GeneticStrategy)
    return SurrogateStrategy(optimizer.strategy)


def _prefers_surrogate(traits: SearchTraits) -> bool:
    """`generations` has no part in it, so a run that is resumed with more equals a longer one."""
    gene_count, workload = traits.layout.size, traits.workload
    is_small = gene_count <= SURROGATE.max_default_genes
    is_small &= traits.population_size <= SURROGATE.max_default_population
    budget = workload.evaluation_limit
    if workload.is_host:
        is_scarce = budget <= SURROGATE.large_budget * gene_count or math.isinf(budget)
    else:
        is_scarce = budget <= SURROGATE.small_budget * gene_count
    return traits.is_plain and is_small and is_scarce


def _prefers_small_generations(traits: SearchTraits) -> bool:
    """They need fewer evaluations. With a large budget, their overhead would matter more."""
    limit, workload = SURROGATE.sequential_budget * traits.layout.size, traits.workload
    is_free = workload.allows_small_generations and workload.evaluation_limit <= limit
    return is_free and _prefers_surrogate(traits)


def _get_smallest_size(gene_count: int, rescore: bool) -> int:
    return MIN_POPULATION_SIZE


def _get_genetic_size(gene_count: int, rescore: bool) -> int:
    return compute_population_size(gene_count)
