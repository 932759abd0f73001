"""The state that an optimizer passes from one generation to the next."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Best, Encoding, Members, Scores, StrategyContext, StrategyState
from jaxevo.core.observations import ObservationState, Statistics
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.search_space import SearchSpace

if TYPE_CHECKING:
    from jaxevo.core.sharding import MeshSharding


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SearchSpec:
    """The static part of a state."""

    layout: ParameterLayout
    encoding: Encoding
    sharding: "MeshSharding"
    maximize: bool
    rescore: bool
    rescores_population: bool  # see `Strategy`
    strategy_names: str  # its config as JSON, without the numbers, which may be traced
    objective_signs: tuple[int, ...] | None = None  # `maximize` is then that of the first entry
    constraint_count: int = 0
    reports_improvement: bool = False  # see `Strategy`

    @property
    def objective_count(self) -> int | None:
        """The length of a vector objective, or None for a scalar one."""
        return None if self.objective_signs is None else len(self.objective_signs)

    @functools.cached_property
    def gene_count(self) -> int:
        return self.encoding.get_gene_layout(self.layout).size

    @property
    def group_count(self) -> int:
        """2 if a generation evaluates the population beside the candidates, and otherwise 1."""
        return 1 + (self.rescore and self.rescores_population)


class Counter(NamedTuple):
    """An exact count without 64-bit mode. On a GPU, two scalars take one kernel and a pair two."""

    low: Array  # uint32
    high: Array


class Constants(NamedTuple):
    """The arrays that no generation changes."""

    space: SearchSpace
    frozen: list[Array]  # the model's arrays that are not searched, with the initial statistics
    budget: Array  # inf without one


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A pytree of arrays. Read it with `Optimizer.best` and `Optimizer.population`."""

    generation: Array
    key: Array  # two 32-bit words
    evaluation_count: Counter
    strategy: StrategyState  # On a mesh, its genes are padded to an even split.
    fingerprints: Array  # of the candidates, from `ask` until `tell`; otherwise zeros
    constants: Constants
    spec: SearchSpec
    observations: ObservationState | None = None  # if the model has `RunningStatistics`

    def replace(self, **changes: Any) -> "State":
        return dataclasses.replace(self, **changes)

    def replace_strategy(self, **changes: Any) -> "State":
        return self.replace(strategy=self.strategy._replace(**changes))

    def replace_rows(self, rows: Any, best_row: Any) -> "State":
        return self.replace(strategy=self.strategy.replace_rows(rows, best_row))

    def replace_constants(self, **changes: Any) -> "State":
        return self.replace(constants=self.constants._replace(**changes))

    def replace_spec(self, **changes: Any) -> "State":
        return self.replace(spec=dataclasses.replace(self.spec, **changes))

    @property
    def population(self) -> Members:
        return self.strategy.population

    @property
    def fitness(self) -> Array:
        return self.strategy.fitness

    @property
    def best(self) -> Best:
        return self.strategy.best

    @property
    def candidate_count(self) -> int:
        """How many evaluations a generation takes."""
        return self.fitness.shape[-1] * self.spec.group_count

    @property
    def context(self) -> StrategyContext:
        low, high = (word.astype(jnp.float32) for word in self.evaluation_count)
        progress = (low + high * 2.0**32) / self.constants.budget
        return StrategyContext(self.spec, self.constants.space, self.generation, progress)

    @property
    def pair_count(self) -> int:
        return self.spec.encoding.count_pairs(self.fitness.shape[-1])

    def decode_rows(self, rows: Array) -> list[Array]:
        """The searched arrays of one row, or of several stacked."""
        members = self.population._replace(rows=rows)
        return self.spec.encoding.decode_members(self.spec.layout, members)

    def decode_best(self) -> list[Array]:
        return self.spec.encoding.decode_members(self.spec.layout, self.strategy.best_member)

    @property
    def best_statistics(self) -> Statistics | None:
        return self.observations.best if self.observations else None

    def get_frozen_arrays(self, statistics: Statistics | None = None) -> list[Array]:
        """The arrays that are not searched, with `statistics` or else with the current ones."""
        if self.observations is None:
            return self.constants.frozen
        statistics = statistics or self.observations.current
        return self.spec.layout.replace_statistics(self.constants.frozen, statistics)

    def replace_frozen_arrays(self, frozen: list[Array]) -> "State":
        """The inverse of `get_frozen_arrays`."""
        if self.observations is None:
            return self.replace_constants(frozen=frozen)
        layout = self.spec.layout
        observations = self.observations._replace(current=layout.get_statistics(frozen))
        frozen = layout.replace_statistics(frozen, layout.get_statistics(self.constants.frozen))
        return self.replace(observations=observations).replace_constants(frozen=frozen)

    def combine_params(self, searched: list[Any], statistics: Statistics | None = None) -> PyTree:
        """The model with these searched arrays."""
        return self.spec.layout.combine_params(searched, self.get_frozen_arrays(statistics))

    def apply_sign(self, fitness: Any) -> Any:
        """Turn the user's fitness into the one that is minimized, or back."""
        return -fitness if self.spec.maximize else fitness

    def normalize_fitness(self, fitness: Array) -> Array:
        """The user's fitness as a strategy takes it: lower is better, and a failure is inf."""
        fitness = self.apply_sign(fitness).astype(self.fitness.dtype)
        return jnp.where(jnp.isfinite(fitness), fitness, jnp.inf)

    def apply_signs(self, scores: Any) -> Any:
        """`apply_sign` for the scores of solutions, which are vectors if the objective is one."""
        if self.spec.objective_signs is None:
            return self.apply_sign(scores)
        return scores * np.array(self.spec.objective_signs, scores.dtype)[None]

    def normalize_scores(self, scores: Scores) -> Scores:
        """The user's scores as a strategy takes them. A failed row is inf in every field."""
        fitness = self.normalize_fitness(scores.fitness)
        objectives, constraints = scores.objectives, scores.constraints
        if objectives is None and constraints is None:
            return Scores(fitness, scores.aux)
        is_valid, violation = jnp.isfinite(fitness), None
        if objectives is not None:
            objectives = self.apply_signs(objectives.astype(fitness.dtype))
            is_valid &= jnp.isfinite(objectives).all(-1)
        if constraints is not None:
            constraints = jnp.maximum(constraints.astype(fitness.dtype), jnp.finfo(fitness).min)
            violation = jnp.maximum(constraints, 0).sum(-1)
            is_valid &= jnp.isfinite(violation)
        fitness, *fields = jax.tree.map(
            lambda x: jnp.where(is_valid.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.inf),
            (fitness, objectives, violation, constraints),
        )
        return Scores(fitness, scores.aux, None, None, *fields)

    def create_failed_scores(self, count: int) -> Scores:
        """The scores of `count` failed rows, as a strategy takes them."""

        def create_column(length: int | None) -> Array | None:
            return jnp.zeros((count, length)) if length else None

        objectives, constraints = map(
            create_column, (self.spec.objective_count, self.spec.constraint_count)
        )
        scores = Scores(
            jnp.full(count, jnp.inf), {}, objectives=objectives, constraints=constraints
        )
        return self.normalize_scores(scores)

    def add_evaluations(self, count: Any) -> "State":
        (low, high), count = self.evaluation_count, jnp.asarray(count).astype(jnp.uint32)
        carry = (low > ~count).astype(jnp.uint32)
        return self.replace(evaluation_count=Counter(low + count, high + carry))

    def read_evaluation_count(self) -> int:
        """The exact count, on the host."""
        return int(self.evaluation_count.low) + (int(self.evaluation_count.high) << 32)
