"""The public optimizer, which converts between the user's models and a generation's rows."""

import dataclasses
import functools
import json
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxevo.common import validation
from jaxevo.common.pytrees import PyTree
from jaxevo.common.running_statistics import Observed
from jaxevo.core.batches import check_per_pair
from jaxevo.core.bounds import read_limits, round_limits
from jaxevo.core.contracts import MIN_POPULATION_SIZE, Encoding, Info, Scores, Strategy
from jaxevo.core.domains import has_typed_leaves
from jaxevo.core.parameter_layout import ParameterLayout, infer_layout
from jaxevo.core.sharding import MeshSharding, StackedArrays, jit_on_mesh
from jaxevo.core.state import SearchSpec, State
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.evaluation.objective import Objective, ObjectiveSpec, resolve_rescore
from jaxevo.evaluation.traced import TracedEvaluator
from jaxevo.operators.config import format_names
from jaxevo.optimizers import ask_tell, initialization
from jaxevo.optimizers.flax_serialization import register_state_with_flax
from jaxevo.optimizers.generation import run_generation
from jaxevo.optimizers.initialization import ResolvedSettings, create_initial_state
from jaxevo.optimizers.memory import check_memory
from jaxevo.optimizers.precision import enable_x64_for
from jaxevo.optimizers.search_distribution import SearchDistribution, get_search_distribution
from jaxevo.optimizers.solutions import get_solutions
from jaxevo.optimizers.told_scores import read_told_scores
from jaxevo.optimizers.typed_search import specialize_for_types
from jaxevo.optimizers.workload import Workload
from jaxevo.strategies.constrained import ConstrainedStrategy
from jaxevo.strategies.surrogate import SurrogateStrategy

_parse_config = functools.cache(json.loads)  # `ask` and `tell` need it in each call
_MAX_GENE_COUNT = 2**31 - 1  # gene indices are int32
VECTOR_DIRECTION_MESSAGE = (
    "maximize cannot go with a vector objective. Give jaxevo.pareto a direction for each entry, "
    "and call minimize."
)


class SearchTraits(NamedTuple):
    """What an optimizer knows when it chooses a search."""

    layout: ParameterLayout
    population_size: int
    is_episodic: bool
    workload: Workload
    is_plain: bool  # without rescoring, constraints, running statistics, `dtype` and `mesh`


class Alternative(NamedTuple):
    """A search that an optimizer runs in place of its own.

    One that stores no genes runs only if no setting needs them.
    """

    is_preferred: Callable[[SearchTraits], bool]
    strategy: Strategy
    encoding: Encoding
    population_size: Callable[[int, bool], int]  # unless the optimizer has a fixed one

    def matches_config(self, config: dict[str, Any]) -> bool:
        """Whether it made a state with its encoding and this strategy. Genes serve several."""
        return not self.encoding.has_genes or config["name"] == self.strategy.get_config()["name"]


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """Settings, and pure functions of a `State`. Build one with `genetic` or a preset."""

    population_size: int | Callable[[int, bool], int]
    strategy: Strategy
    lower: PyTree = None
    upper: PyTree = None
    scale: PyTree = None
    mask: PyTree = None
    maximize: bool | None = None
    rescore: bool | None = None
    budget: ArrayLike | None = None
    chunk_size: int | None = None
    dtype: DTypeLike | None = None
    encoding: Encoding = dataclasses.field(default_factory=DenseEncoding)
    mesh: Mesh | None = None
    alternatives: tuple[Alternative, ...] = ()  # in order of precedence
    # See `detect_episodes`. Where no caller has seen the objective, it is None, and running
    # statistics in the model indicate episodes.
    is_episodic: bool | None = None
    workload: Workload = dataclasses.field(default_factory=Workload)  # from `minimize`
    chooses_strategy: bool = False  # whether discrete leaves may get `DiscreteStrategy` instead
    constraint_count: int = 0  # of the states that it creates

    def replace(self, **changes: Any) -> "Optimizer":
        return dataclasses.replace(self, **changes)

    def specialize(self, model: ParameterLayout | State) -> "Optimizer":
        """This optimizer with the one search that it starts on a layout, or that made a state."""
        count = model.spec.constraint_count if isinstance(model, State) else self.constraint_count
        if isinstance(self.strategy, ConstrainedStrategy):
            return self
        chosen = self._choose_search(model)
        return chosen._add_constraints(count) if count else chosen

    def _add_constraints(self, count: int) -> "Optimizer":
        strategy = self.strategy
        if not strategy.handles_violation and strategy.has_solutions:
            raise ValueError("constraints cannot go with this optimizer, which finds a set.")
        strategy = strategy if strategy.handles_violation else ConstrainedStrategy(strategy)
        return self.replace(strategy=strategy, constraint_count=count)

    def _choose_search(self, model: ParameterLayout | State) -> "Optimizer":
        if types := (model.spec.layout if isinstance(model, State) else model).types:
            return specialize_for_types(self, types)
        if not self.alternatives:
            return self
        chosen = self.replace(alternatives=())
        if (other := self._find_alternative(model)) is None:
            return chosen
        size = other.population_size if callable(self.population_size) else self.population_size
        return chosen.replace(
            strategy=other.strategy, encoding=other.encoding, population_size=size
        )

    def get_strategy(self, state: State) -> Strategy:
        if state.spec.layout.types or state.spec.constraint_count:
            return self.specialize(state).strategy
        if other := self._find_alternative(state):
            return other.strategy
        own, stored = self.encoding, state.spec.encoding
        if type(own) is not type(stored) and not (own.has_genes and stored.has_genes):
            raise ValueError(
                f"state comes from another optimizer: it has {type(stored).__name__}, and this "
                f"one has {type(own).__name__}. Use the optimizer that made it."
            )
        return self.strategy

    def _find_alternative(self, model: ParameterLayout | State) -> Alternative | None:
        if self.encoding != DenseEncoding():
            return None
        if isinstance(model, State):
            config = _parse_config(model.spec.strategy_names)
            found = (x for x in self.alternatives if x.encoding == model.spec.encoding)
            return next((x for x in found if x.matches_config(config)), None)
        needs_genes = any(x is not None for x in (self.lower, self.upper, self.scale, self.dtype))
        is_episodic = (
            bool(model.statistics_indices) if self.is_episodic is None else self.is_episodic
        )
        is_plain = not (self._rescores or self.constraint_count or model.statistics_indices)
        is_plain &= self.dtype is None and self.mesh is None
        size = self._resolve_population_size(model.size)
        traits = SearchTraits(model, size, is_episodic, self.workload, is_plain)
        allowed = (x for x in self.alternatives if x.encoding.has_genes or not needs_genes)
        return next((x for x in allowed if x.is_preferred(traits)), None)

    @property
    def _rescores(self) -> bool:
        """A set of solutions, or a model, is made of single scores, and needs a fixed objective."""
        needs_fixed = self.strategy.has_solutions or isinstance(self.strategy, SurrogateStrategy)
        return resolve_rescore(self.rescore, not needs_fixed)

    def _resolve_population_size(self, gene_count: int) -> int:
        setting = self.population_size
        return setting(gene_count, self._rescores) if callable(setting) else setting

    def init(self, key: ArrayLike, params: PyTree, *, constraints: Any = None) -> State:
        """Sample the population around one model. Member 0 is `params`, clipped to the bounds.

        A state has a fixed shape, so it needs the `constraints` that `step` will get, or the number
        of values for each member that `tell` will get.
        """
        layout = infer_layout(params, self.mask)
        chosen = self._count_constraints(constraints, layout, params).specialize(layout)
        return self.create_state(key, chosen.resolve_settings(layout, params), params)

    def _count_constraints(
        self, given: Any, layout: ParameterLayout, params: PyTree
    ) -> "Optimizer":
        if isinstance(given, numbers.Number):
            return self.replace(constraint_count=validation.check_integer("constraints", given, 0))
        if (constraints := parse_constraints(given)) is None:
            return self
        return self.replace(constraint_count=constraints.count_values(layout, params))

    def init_population(
        self,
        key: ArrayLike,
        population: PyTree,
        fitness: ArrayLike | None = None,
        *,
        like: PyTree = None,
        constraints: Any = None,
    ) -> State:
        """Start from given members, stacked on a leading axis, and their fitness if it is known.

        Arrays that are not searched are stored once. They may come with or without the leading
        axis; `like`, one model, supplies them where that would be ambiguous. A Python number has
        no rows, so it is a constant, unless it is in `like` too: then all members start from it.
        For `constraints`, see `init`.
        """
        if self.encoding != DenseEncoding():
            raise ValueError(
                "init_population cannot start mirrored, episodic or a search with an encoding, "
                "whose members share one base model: pass it to init."
            )
        if has_typed_leaves(population):
            raise TypeError("population must hold arrays. Pass the typed leaves as like=.")
        layout = infer_layout(population if like is None else like, self.mask, like is not None)
        first = max(layout.partition_params(population)[0], key=np.ndim)
        size = _check_member_count(len(first) if first.ndim else 0, self.population_size)
        if like is None:
            like = initialization.get_first_member(layout, population, size)
            layout = infer_layout(like, self.mask, includes_numbers=False)
        chosen = self._count_constraints(constraints, layout, like)
        if chosen.constraint_count and fitness is not None:
            raise ValueError("fitness cannot go with constraints, whose values would be unknown.")
        settings = (
            chosen.replace(alternatives=()).specialize(layout).resolve_settings(layout, like, size)
        )
        scores = None if fitness is None else read_told_scores(settings.spec, size, fitness, None)
        state = self.create_state(key, settings, like, population, scores)
        if layout.types:
            arrays = initialization.get_population_arrays(layout, population, size)
            ask_tell.reject_invalid_rows(state, arrays, Scores(state.fitness, {}), "population")
        return state

    def resolve_settings(
        self,
        layout: ParameterLayout,
        params: PyTree,
        size: int | None = None,
        keep_fixed: bool = False,
    ) -> ResolvedSettings:
        """Resolve the settings for one model. With `keep_fixed`, every column is a gene."""
        dtype, fixed = _resolve_dtype(self.dtype, layout), None
        limits = read_limits(layout, params, self.lower, self.upper, self.scale)
        if self.encoding.has_genes and layout.size > _MAX_GENE_COUNT:
            raise ValueError(f"params has {layout.size:,} genes, and the limit is 2**31 - 1.")
        if not self.encoding.has_genes and self.dtype is not None:
            raise ValueError(
                "dtype is that of stored genes, and mirrored stores none. Cast params."
            )
        if not keep_fixed:
            layout, fixed = self.encoding.remove_fixed_columns(layout, limits)
        if dtype != layout.dtype:
            limits = round_limits(layout, limits, dtype)
        if (signs := self.strategy.get_objective_signs()) is not None and self.maximize:
            raise ValueError(VECTOR_DIRECTION_MESSAGE)
        spec = SearchSpec(
            layout,
            self.encoding,
            self.resolve_sharding(layout, params),
            bool(self.maximize) if signs is None else signs[0] < 0,
            self._rescores,
            self.strategy.rescores_population,
            format_names(self.strategy.get_config()),
            signs,
            self.constraint_count,
            self.strategy.reports_improvement,
        )
        size = self._resolve_population_size(spec.gene_count) if size is None else size
        budget = np.float32(np.inf) if self.budget is None else self.budget
        return ResolvedSettings(
            spec, self.strategy, check_population_size(size), limits, fixed, budget, dtype
        )

    def resolve_sharding(self, layout: ParameterLayout, params: PyTree) -> MeshSharding:
        """Genes have their own sharding. A search that stores the model keeps that of `params`."""
        if self.encoding.has_genes or self.encoding.is_dense:
            return MeshSharding(self.mesh)
        return MeshSharding.from_model(self.mesh, layout, params)

    def create_state(
        self,
        key: Any,
        settings: ResolvedSettings,
        params: PyTree,
        population: PyTree = None,
        scores: Scores | None = None,
    ) -> State:
        """The initial state, from one model or from a population of such models."""
        layout, key = settings.spec.layout, validation.parse_key(key)
        if "flax" in sys.modules:
            register_state_with_flax()
        searched, frozen = layout.partition_params(params)
        if population is not None:
            size = settings.population_size
            searched = initialization.get_population_arrays(layout, population, size)
        arguments = key, settings, searched, scores, layout.get_statistics(frozen)
        if not validation.is_traced(jax.random.key_data(key), *searched):
            shapes = jax.eval_shape(lambda: create_initial_state(*arguments))
            check_memory(shapes.replace_constants(frozen=frozen), self.chunk_size)
        initialization.check_finite(layout, searched)
        return create_initial_state(*arguments).replace_constants(
            frozen=[*map(jnp.asarray, frozen)]
        )

    def ask(self, state: State) -> tuple[PyTree, State]:
        """The candidates to score: the N parents and then their children, or without rescoring the
        children alone. Searched arrays have a leading axis, and the others do not: see `in_axes`.
        """
        return ask_tell.ask_candidates(self.get_strategy(state), state)

    def tell(
        self,
        state: State,
        candidates: PyTree,
        fitness: ArrayLike | Observed,
        *,
        constraints: ArrayLike | None = None,
        lineage: bool = False,
    ) -> tuple[State, Info]:
        """Pick survivors from the candidates as told, which may have been repaired since `ask`.

        The rows may come in any order, if `fitness` has the same one. A changed array that is not
        searched replaces the stored one; without rescoring, that discards the earlier scores.
        A search that stores no genes, such as `mirrored`, refuses a repaired row; under `jit` that
        row has failed. `fitness` may be an `Observed`, with a row for each candidate.
        `constraints` has a row of values for each candidate. For `lineage`, see `step`.
        """
        scores = read_told_scores(state.spec, state.candidate_count, fitness, constraints)
        strategy, labels = self.get_strategy(state), _create_labels(state, lineage)
        return ask_tell.tell_scores(strategy, state, candidates, scores, labels)

    def step(
        self,
        state: State,
        objective: Objective,
        *args: Any,
        has_aux: bool = False,
        batched: bool = False,
        constraints: Any = None,
        lineage: bool = False,
    ) -> tuple[State, Info]:
        """One generation. Under `jax.jit` or `jax.lax.scan` it is one XLA program.

        Args:
            state: The state, which is not modified.
            objective: `objective(params, *args)` scores one member. A parameter named `key` that
                has no default and that `args` do not fill gets a new key, one for all members.
            args: Passed on to the objective.
            has_aux: The objective returns `(fitness, auxiliaries)`.
            batched: The objective scores stacked members at once, in the form that `ask` returns.
            constraints: As for `minimize`. `init` needs them too.
            lineage: Add two vectors to the reports, with an entry for each survivor.
                `parent_indices` is the member of the earlier population that it is or descends
                from. `candidate_indices` is its row among the candidates, or -1 if it was none.
        """
        check_per_pair(args, state.pair_count > 0 and state.spec.rescore and not batched)
        spec = ObjectiveSpec(objective, args, has_aux, batched, parse_constraints(constraints))
        evaluator = TracedEvaluator(spec, self.chunk_size)
        labels = _create_labels(state, lineage)
        return run_generation(self.get_strategy(state), evaluator, state, labels=labels)[:2]

    def best(self, state: State) -> tuple[PyTree, Array]:
        """The best model and its fitness: of all time, or with rescoring of the last generation."""
        with enable_x64_for(state.fitness):
            params = state.combine_params(_decode_best(state), state.best_statistics)
            return params, state.apply_sign(state.best.fitness)

    def population(self, state: State) -> tuple[PyTree, Array]:
        """The members and their fitness. A failed or unscored one has the worst infinity."""
        with enable_x64_for(state.fitness):
            return state.combine_params(_decode_population(state)), state.apply_sign(state.fitness)

    def get_solutions(self, state: State) -> tuple[PyTree, Array]:
        """The models that `pareto` or `niching` has found, stacked, and their scores.

        Their number varies, so this cannot run under `jax.jit`.
        """
        with enable_x64_for(state.fitness):
            if (found := get_solutions(state, self.get_strategy(state))) is None:
                raise ValueError("get_solutions needs jaxevo.pareto or jaxevo.niching. Use best.")
            return found

    def get_distribution(self, state: State) -> SearchDistribution:
        """The mean and the spread of the search, or of the population if it adapts none."""
        with enable_x64_for(state.fitness):
            return get_search_distribution(state, self.get_strategy(state))

    def in_axes(self, state: State) -> PyTree:
        """The `in_axes` that maps `jax.vmap` over candidates: 0 for searched arrays, else None."""
        layout, tree = state.spec.layout, state.spec.layout.static_tree
        axes = iter(layout.merge_arrays([0] * len(layout.searched), [None] * len(layout.frozen)))
        return tree.structure.unflatten([next(axes) if x is None else None for x in tree.others])


def check_population_size(size: Any, name: str = "population_size") -> int:
    return validation.check_count(name, size, MIN_POPULATION_SIZE)


def _check_member_count(count: int, population_size: Any) -> int:
    try:
        check_population_size(count, "The size of population")
        if isinstance(population_size, int) and count != population_size:
            raise ValueError(
                f"population has {count} members, but population_size is {population_size}."
            )
    except ValueError as error:
        error.add_note("To start from any number of earlier trials, use jaxevo.TrialQueue.")
        raise
    return count


def _create_labels(state: State, lineage: bool) -> Any:
    return np.arange(state.candidate_count, dtype=np.int32) if lineage else None


def _resolve_dtype(dtype: DTypeLike | None, layout: ParameterLayout) -> np.dtype:
    dtype = layout.dtype if dtype is None else np.dtype(dtype)
    if dtype != layout.dtype and (dtype, layout.dtype) != (jnp.bfloat16, np.float32):
        raise ValueError(f"dtype {dtype} cannot hold the genes of a {layout.dtype} model.")
    return dtype


@jit_on_mesh
def _decode_best(state: State) -> list[Array]:
    return state.decode_best()


@jit_on_mesh
def _decode_population(state: State) -> StackedArrays:
    return StackedArrays(state.decode_rows(state.population.rows))
