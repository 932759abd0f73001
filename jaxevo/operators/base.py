"""The one contract that crossovers, mutations and selections satisfy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxevo.core.contracts import Distribution
from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels.population import promote_to_float32, select_merged_row


class Context(NamedTuple):
    """An operator's inputs. Lower fitness is better, and a failed or unscored one is inf."""

    fitness: Array  # (N,), of the parents
    mate: Array  # (N,), each member's partner in crossover; a mutant is its own
    mutants: Array  # (M,), the members that mutate
    scale: Array  # () or (D,), the unit of a step in each gene
    lower: Array | None = None  # () or (D,), or None when no gene has one
    upper: Array | None = None
    progress: ArrayLike = 0.0  # the fraction of the budget that is spent, or 0 without a budget
    rescore: bool = False  # whether the parents are scored again beside their children
    types: GeneTypes | None = None  # of the genes, if the model has typed leaves

    @property
    def space(self) -> SearchSpace:
        return SearchSpace(self.scale, self.lower, self.upper)


class Outcome(NamedTuple):
    """Parents and their children, once scored: Eq. 17's merged population, in two halves."""

    parents: Array  # (N, D)
    children: Array  # (N, D), child i from parent i
    fitness: Array  # (2N,), parents first
    step: Array  # (N,), the distance from each parent to its child
    improvement: Array  # (N,), Eq. 16 for each child
    centre: Array  # (D,), the mean of all 2N
    radius: Array  # (2N,), the distance to the centre
    context: Context


class Edits(NamedTuple):
    """A few changed genes, which a mutation may return in place of all the rows."""

    members: Array  # an edit to member N or beyond is dropped
    genes: Array
    values: Array


def get_best_row(outcome: Outcome) -> Array:
    row = select_merged_row(outcome.parents, outcome.children, jnp.argmin(outcome.fitness))
    return promote_to_float32(row)


def mark_best_parent(context: Context) -> Array:
    return jnp.arange(context.fitness.size) == jnp.argmin(context.fitness)


def _init_empty_state(population: Array) -> tuple[()]:
    return ()


def _keep_state(state: Any, outcome: Outcome) -> Any:
    return state


class Operator(NamedTuple):
    """A crossover, a mutation or a selection, with any pytree of arrays as its state.

    Attributes:
        apply: For a crossover or a mutation, `(key, rows, state, context) -> (rows, state)`. It
            gets all N parents and proposes a child for each; the generation takes the proposals for
            the operator's own group, and clips them to the bounds. For a selection,
            `(key, outcome, state) -> (survivors, state)`: see `Survivors`.
        init: `(population) -> state`.
        update: `(state, outcome) -> state`, called once the children are scored.
        move: `(key, rows, state, context) -> rows`. A mutation may move the parents themselves
            before they breed. It is called only with rescoring, since scores belong to points.
        config: The name and the arguments of the built-in factory that made it, for checkpoints.
        get_distribution: `(rows, state, context) -> Distribution`, of a mutation's samples.
    """

    apply: Callable[..., tuple[Any, Any]]
    init: Callable[[Array], Any] = _init_empty_state
    update: Callable[[Any, Outcome], Any] = _keep_state
    move: Callable[[Array, Array, Any, Context], Array] | None = None
    config: Any = None
    get_distribution: Callable[[Array, Any, Context], Distribution | None] | None = None


def get_distribution(
    operator: Operator, rows: Array, state: Any, context: Context
) -> Distribution | None:
    return operator.get_distribution(rows, state, context) if operator.get_distribution else None


def get_restart_count(distribution: Distribution | None) -> Array:
    """The count that a distribution reports in its `info`, or else 0."""
    info = distribution.info if distribution and distribution.info else {}
    return jnp.asarray(info.get("restarts", 0), jnp.int32)


class Survivors(NamedTuple):
    """A selection's result with its metrics. Without metrics, it may return `chosen` alone."""

    chosen: Array  # a mask over the 2N merged members with N set, or N indices, which may repeat
    info: dict[str, Array]
