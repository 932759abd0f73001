"""An evosax algorithm as a strategy, so that it runs in the same generation as any optimizer."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import (
    Candidates,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.search_space import clip, get_bounds, reflect, sample_population
from jaxevo.kernels.population import select_tree
from jaxevo.optimizers.optimizer import Optimizer, check_population_size


@dataclasses.dataclass(frozen=True, eq=False)
class EvosaxOptimizer:
    """An evosax algorithm with settings, for `bench`. A class or a `partial` needs no wrapper.

    Attributes:
        algorithm: Its class, a `functools.partial` of it, or `function(population_size, solution)`
            that builds it. `solution` is one vector of all D searched values.
        population_size: By default the partial's, or else 4 + ⌊3 ln D⌋, rounded up to be even.
        params: Replaces fields of the algorithm's `default_params`, as in `{"std_init": 2.0}`.
    """

    algorithm: Callable[..., Any]
    population_size: int | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.algorithm):
            raise TypeError(f"algorithm must be a class of evosax, but it is {self.algorithm!r}.")
        if self.population_size is not None:
            check_population_size(self.population_size)

    def create_optimizer(self) -> Optimizer:
        strategy = EvosaxStrategy(functools.cache(self._build_algorithm))
        return Optimizer(strategy.count_candidates, strategy)

    def _build_algorithm(self, gene_count: int) -> tuple[Any, Any]:
        """The algorithm and its `Params`. It holds arrays, which must not belong to one trace."""
        default_size = 2 * math.ceil((4 + int(3 * math.log(gene_count))) / 2)
        keywords = {"population_size": self.population_size or default_size}
        if isinstance(given := self.algorithm, functools.partial) and not self.population_size:
            keywords = {} if given.args or "population_size" in given.keywords else keywords
        with jax.ensure_compile_time_eval():
            algorithm = self.algorithm(solution=jnp.zeros(gene_count), **keywords)
            params = algorithm.default_params
        names = [field.name for field in dataclasses.fields(params)]
        if unknown := [name for name in self.params if name not in names]:
            raise ValueError(
                f"params has {unknown[0]!r}, but those of {type(algorithm).__name__} are: "
                f"{', '.join(names)}."
            )
        return algorithm, params.replace(**self.params)


def is_evosax_class(value: Any) -> bool:
    """Whether `value` is an evosax algorithm's class or a partial of one. It imports nothing."""
    value = value.func if isinstance(value, functools.partial) else value
    base = sys.modules.get("evosax.algorithms.base")
    return bool(base) and isinstance(value, type) and issubclass(value, base.EvolutionaryAlgorithm)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class EvosaxStrategy(Strategy):
    """evosax has no bounds, so they are kept here.

    A population-based algorithm is told its points clipped, and its first generation evaluates its
    initial population. A distribution is told its own samples, with the scores of their reflections
    at the bounds: clipped samples would bias its update, and clipped scores would form a plateau.
    """

    get_algorithm: Callable[[int], tuple[Any, Any]]  # of the number of genes

    def count_candidates(self, gene_count: int, rescore: bool) -> int:
        algorithm = self.get_algorithm(gene_count)[0]
        return getattr(algorithm, "total_population_size", algorithm.population_size)

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        algorithm, params = self.get_algorithm(context.spec.gene_count)
        size, space = start.population_size, context.space
        mean = clip(start.members.rows, *space[1:])
        rows = sample_population(key, mean, size, space, start.fills_bounds).at[0].set(mean)
        points, fitness = rows.astype(float), jnp.zeros(size)
        if _is_population_based(algorithm):
            arguments = points, fitness
        else:  # A Stein variational algorithm has several means.
            count = getattr(algorithm, "num_populations", None)
            arguments = (points[0] if count is None else points[:count],)
        state = algorithm.init(key, *arguments, params)
        # evosax starts some fields as Python numbers, and a loop needs their final types.
        types = jax.eval_shape(lambda: algorithm.tell(key, points, fitness, state, params)[0])
        return StrategyState.create(Members(rows, start.members.shared), _cast_like(state, types))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        algorithm, params = self.get_algorithm(context.spec.gene_count)
        points, internal = algorithm.ask(keys[0], state.internal, params)
        initial = state.population.rows
        if _is_population_based(algorithm):
            rows = clip(points.astype(initial.dtype), *context.space[1:])
            rows = jnp.where(state.is_evaluated, rows, initial)
            points = rows.astype(float)
        else:
            rows = _reflect_points(points.astype(initial.dtype), context)
        internal = _cast_like(internal, state.internal)
        return Candidates(rows, points), state._replace(internal=internal)

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        algorithm, params = self.get_algorithm(context.spec.gene_count)
        (rows, points), old = candidates, state.internal
        internal = _cast_like(algorithm.tell(key, points, scores.fitness, old, params)[0], old)
        if _is_population_based(algorithm):
            initial = _cast_like(algorithm.init(key, points, scores.fitness, params), old)
            internal = select_tree(state.is_evaluated, internal, initial)
        index, is_noisy = jnp.argmin(scores.fitness), context.spec.rescore
        row, mean = rows[index], getattr(internal, "mean", None)
        if is_noisy and mean is not None and mean.shape == row.shape:  # Its users take the mean.
            row = _reflect_points(mean.astype(row.dtype)[None], context)[0]
        best = state.best.update(row, scores, index, is_noisy)
        return state._replace(fitness=scores.fitness, best=best, internal=internal), {}


def _is_population_based(algorithm: Any) -> bool:
    from evosax.algorithms.population_based.base import PopulationBasedAlgorithm

    return isinstance(algorithm, PopulationBasedAlgorithm)


def _reflect_points(points: Array, context: StrategyContext) -> Array:
    _, lower, upper = context.space
    if lower is None and upper is None:
        return points
    bounds = get_bounds(lower, upper, jnp.arange(points.shape[1])[None], points.dtype)
    return clip(reflect(points, *bounds), lower, upper)


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast_leaf(leaf: Any, other: Any) -> Array:
        return leaf if pytrees.is_key(leaf) else jnp.full(other.shape, leaf, other.dtype)

    return jax.tree.map(cast_leaf, tree, like)
