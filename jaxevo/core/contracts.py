"""The three contracts of a generation, and the data that crosses them.

A `Strategy` proposes rows and learns from their scores, an `Encoding` turns rows into the arrays
of a model, and an `Evaluator` scores those. To a strategy lower is better, and a failure is inf.
"""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.bounds import Limits
from jaxevo.core.observations import Statistics
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels.population import select_tree

if TYPE_CHECKING:
    from jaxevo.core.state import SearchSpec, State

type Info = dict[str, Array]
type Batch = tuple[PyTree, ...]  # the objective's leading arguments in one generation
type Arrays = list[Array]  # the searched arrays of one model, or of several stacked

AUXILIARY_SLOTS = 32  # A state has a fixed shape, so it reserves these for any objective.
MIN_POPULATION_SIZE = 4  # one crossing pair and two mutants


class Members(NamedTuple):
    rows: Array  # with a leading member axis: genes, adapters or seeds
    shared: PyTree = None  # what all rows are relative to
    statistics: Statistics | None = (
        None  # of members taken out of a state; None for its current ones
    )


class Candidates(NamedTuple):
    """The new rows of a generation, relative to the population's `shared`."""

    rows: Array
    cache: PyTree = None  # for `Strategy.update_state`. It is None after `tell`.


class Scores(NamedTuple):
    fitness: Array
    aux: dict[str, Array]  # scalar auxiliaries, with the shape of `fitness`
    evaluation_count: Any = None  # if it is not one for each score
    statistics: Statistics | None = None  # from `Observed`. An evaluator returns them merged.
    objectives: Array | None = None  # (n, M) for a vector objective. `fitness` is its first column.
    violation: Array | None = None  # (n,), the sum of the positive `constraints`, for a strategy
    constraints: Array | None = None  # (n, C), each at most 0 where it holds

    def find_best_index(self) -> Array:
        """The row with the lowest fitness, among those with the lowest violation."""
        if self.violation is None:
            return jnp.argmin(self.fitness)
        return jnp.argmin(jnp.where(self.violation == self.violation.min(), self.fitness, jnp.inf))


class Solutions(NamedTuple):
    """The answers of a search that finds several, in arrays of a fixed capacity K."""

    members: Members
    scores: Array  # (K, M) for a vector objective, and otherwise (K,)
    is_valid: Array  # (K,)
    dropped_count: Array | None = None  # of the solutions that did not fit, if that is a loss


class Injection(NamedTuple):
    """A row that another optimizer produced under `as_optax`. It competes if `is_active`."""

    row: Array
    is_active: Array


class Best(NamedTuple):
    row: Array
    fitness: Array  # inf for an infeasible row, so that nothing mistakes it for a result
    aux: Array  # (AUXILIARY_SLOTS,)
    shared: PyTree = None  # what `row` is relative to, if that is not the population's `shared`
    violation: Array | None = None  # with constraints, like the next
    raw_fitness: Array | None = None  # the score of `row`, feasible or not

    def update(
        self, row: Array, scores: Scores, index: Array, rescore: Any, shared: PyTree = None
    ) -> "Best":
        """`row`, with the scores at `index`, if it is better. Under rescoring any finite one is.

        With constraints, the violation decides first. `shared` is the population's, and is kept
        only by a best member that has its own.
        """
        shared = None if self.shared is None else shared
        aux, fitness = self.aux, scores.fitness[index]
        if scores.aux:
            aux = aux.at[: len(scores.aux)].set(jnp.stack([x[index] for x in scores.aux.values()]))
        if self.violation is None or scores.violation is None:
            is_better = fitness < (jnp.inf if rescore else self.fitness)
            new = self._replace(row=row, fitness=fitness, aux=aux, shared=shared)
            return select_tree(is_better, new, self)
        violation = scores.violation[index]
        is_lower = fitness < jnp.where(rescore, jnp.inf, self.score)
        is_better = jnp.where(violation == self.violation, is_lower, violation < self.violation)
        new = Best(row, jnp.where(violation > 0, jnp.inf, fitness), aux, shared, violation, fitness)
        return select_tree(is_better, new, self)

    @property
    def score(self) -> Array:
        """The objective's score for `row`, feasible or not."""
        return self.fitness if self.raw_fitness is None else self.raw_fitness

    def discard_scores(self, is_constrained: bool) -> "Best":
        """The same row, as if it had not been evaluated."""
        unknown = jnp.full_like(self.fitness, jnp.inf)
        extra = unknown if is_constrained else None
        return self._replace(fitness=unknown, violation=extra, raw_fitness=extra)


class StrategyState(NamedTuple):
    """The state of any strategy. Only the strategy itself reads `internal`."""

    population: Members
    fitness: Array  # (N,), inf for a failed or unevaluated member
    is_evaluated: Array
    best: Best
    internal: PyTree
    # The population's vectors, if a strategy keeps them here. `map=` then skips its known members.
    objectives: Array | None = None  # (N, M)
    constraints: Array | None = None  # (N, C)

    @classmethod
    def create(cls, population: Members, internal: PyTree = ()) -> "StrategyState":
        fitness = jnp.full(len(population.rows), jnp.inf, float)
        best = Best(population.rows[0], fitness[0], jnp.zeros(AUXILIARY_SLOTS, float))
        return cls(population, fitness, jnp.array(False), best, internal)

    @property
    def best_member(self) -> Members:
        """One row, without a member axis."""
        shared = self.population.shared if self.best.shared is None else self.best.shared
        return Members(self.best.row, shared)

    def replace_rows(self, rows: Any, best_row: Any) -> "StrategyState":
        population = self.population._replace(rows=rows)
        return self._replace(population=population, best=self.best._replace(row=best_row))

    def replace_scores(self, scores: Scores, best_scores: Scores) -> "StrategyState":
        """The state with new scores for the population, and one for the best member."""
        best, (rows, shared, _) = self.best, self.population
        best = best.discard_scores(scores.violation is not None)
        best = best.update(best.row, best_scores._replace(aux={}), jnp.int32(0), False, best.shared)
        index = scores.find_best_index()
        return self._replace(
            fitness=scores.fitness,
            best=best.update(rows[index], scores._replace(aux={}), index, False, shared),
            objectives=None if self.objectives is None else scores.objectives,
            constraints=None if self.constraints is None else scores.constraints,
        )


class Distribution(NamedTuple):
    """The distribution of a search's samples, in genes."""

    mean: Array | Arrays  # (D,), or the searched arrays of a search that has no genes
    deviation: Array  # (D,), or one for each of those arrays
    factor: Array | None = None  # (D, D), if a sample is `mean + factor @ normal`
    info: Info | None = None  # scalars that join each generation's reports


class Start(NamedTuple):
    members: Members  # one row without a member axis, or all N rows
    population_size: int
    dtype: Any  # in which to store genes
    fills_bounds: bool  # whether to sample uniformly between two finite bounds


class StrategyContext(NamedTuple):
    spec: "SearchSpec"
    space: SearchSpace
    generation: Array  # the number of completed generations
    progress: Array  # the fraction of the budget that is spent, or 0 without a budget
    # Whether `update_state` should report "survivors": for each member, its index among the N
    # earlier members and their N children. A strategy whose members have no parents does not.
    tracks_lineage: bool = False


class Strategy(Protocol):
    """A pytree of hyperparameters with pure methods. It sees no objective, mesh or file."""

    # Whether, under rescoring, the population's scores precede those of the candidates.
    rescores_population: ClassVar[bool] = False
    # Whether it reads `Scores.violation` itself. Any other is wrapped in a `ConstrainedStrategy`.
    handles_violation: ClassVar[bool] = False
    # Whether it reports "improved", a boolean that resets `patience` as a better fitness does.
    reports_improvement: ClassVar[bool] = False
    # Whether it searches typed leaves itself, by `layout.types`.
    handles_types: ClassVar[bool] = False

    @property
    def has_solutions(self) -> bool:
        return type(self).get_solutions is not Strategy.get_solutions

    def get_objective_signs(self) -> tuple[int, ...] | None:
        """For a vector objective, 1 for each entry to minimize and -1 for each to maximize."""
        return None

    def get_config(self) -> dict[str, Any]:
        """The names and settings, as JSON, that a stored state must match to be continued."""
        return {"name": type(self).__qualname__}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState: ...

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """N rows to evaluate. `keys` holds five independent keys."""
        ...

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]: ...

    def get_distribution(
        self, state: StrategyState, context: StrategyContext
    ) -> Distribution | None:
        """For `Optimizer.get_distribution` and `parameter_tolerance`, which refuse None."""
        return None

    def get_solutions(self, state: StrategyState, context: StrategyContext) -> Solutions | None:
        """For `Optimizer.get_solutions` and `Result.solutions`."""
        return None

    def replace_scores(
        self, state: StrategyState, context: StrategyContext, scores: Scores, best_scores: Scores
    ) -> StrategyState:
        """The state with these scores for the population and the best member, and no others."""
        return state.replace_scores(scores, best_scores)

    def set_lookahead(self, row_count: int) -> "Strategy":
        """This strategy, proposing `row_count` rows before they are due, if it can."""
        return self

    def get_upcoming_rows(
        self, state: StrategyState, context: StrategyContext
    ) -> tuple[Array, Array] | None:
        """After a proposal: the rows of later generations in order, and which are valid."""
        return None

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        """The state without what it learned from scores, because the objective has changed."""
        return state


class Encoding(Protocol):
    """A hashable map from rows to the searched arrays of a model."""

    # Whether rows form an N × D matrix, which a mesh shards and `encode_members` can return.
    has_genes: ClassVar[bool] = False
    # Whether a member decodes from one vector of all genes, and so has no factors to share.
    is_dense: ClassVar[bool] = False

    def get_gene_layout(self, layout: ParameterLayout) -> ParameterLayout:
        return layout

    def remove_fixed_columns(
        self, layout: ParameterLayout, limits: Limits
    ) -> tuple[ParameterLayout, PyTree]:
        """The layout without the elements with `lower == upper`, and their `fixed` values."""
        if any(bound is not None for bound in (*limits[0], *limits[1])):
            raise ValueError(
                "lower and upper cannot bound the weights that an encoding makes, as in mirrored "
                "and low_rank. Clip the weights in the objective, or use adaptive with bounds."
            )
        return layout, None

    def init_members(
        self, key: Array, layout: ParameterLayout, arrays: Arrays, limits: Limits, fixed: Any
    ) -> tuple[Members, SearchSpace]:
        """The row that decodes to `arrays`, and the space of such rows."""
        ...

    def refer_to_arrays(self, shared: PyTree, arrays: Arrays) -> PyTree:
        """The initial `shared`, but made of the `arrays` given to `init_members`, or else None."""
        return None

    def decode_members(self, layout: ParameterLayout, members: Members) -> Arrays:
        """The searched arrays of one row, or of several stacked."""
        ...

    def factor_members(self, layout: ParameterLayout, members: Members) -> list[Any]:
        """One row's searched arrays, with a `LowRankArray` for each that need not be built."""
        return self.decode_members(layout, members)

    def count_pairs(self, population_size: int) -> int:
        """The number of mirrored pairs, each of which may be scored on its own batch and key."""
        return 0

    def get_pair_indices(self, rows: Array) -> Array:
        """The pair on whose data each row is scored."""
        return jnp.zeros(len(rows), jnp.int32)

    def encode_members(self, layout: ParameterLayout, arrays: Arrays, like: Members) -> Array:
        """The inverse of `decode_members`. Without genes, the candidates are the population."""
        return like.rows

    def inject_params(
        self, layout: ParameterLayout, shared: PyTree, old: Arrays, new: Arrays, is_changed: Array
    ) -> tuple[Injection | None, PyTree]:
        """Apply an external change to the parameters: as a row, or else by a shift of `shared`."""

        def shift_base(base: Array, old: Array, new: Array) -> Array:
            change = new.astype(base.dtype) - old.astype(base.dtype)
            return jnp.where(is_changed, base + change, base)

        return None, jax.tree.map(shift_base, shared, *map(layout.convert_to_real, (old, new)))

    def rebase_members(
        self, layout: ParameterLayout, best: Members, generation: Array, is_evaluated: Array
    ) -> tuple[PyTree, Array] | None:
        """A `shared` in which `best` is the zero row, and whether that is due. None for never."""
        return None


class Evaluator(Protocol):
    def evaluate_members(
        self, key: Array, state: "State", groups: list[Members], batch: Batch
    ) -> Scores:
        """The scores of all groups in order, in the objective's own sign."""
        ...
