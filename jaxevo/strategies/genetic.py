"""The genetic strategy: Algorithm 3 creates offspring, and Algorithm 6 selects the survivors."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.contracts import (
    Best,
    Candidates,
    Distribution,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.search_space import clip, sample_population
from jaxevo.kernels import random
from jaxevo.kernels.population import promote_to_float32, select_merged_row, select_tree, take_rows
from jaxevo.operators import Context, Operator, Outcome, Survivors, crossing_count, split_and_pair
from jaxevo.operators.base import get_distribution
from jaxevo.operators.config import describe_operator
from jaxevo.operators.crossover import is_gene_swap
from jaxevo.operators.replacement import (
    breed_and_measure,
    compare,
    find_survivors,
    repair_rows,
    survive,
)
from jaxevo.strategies.outages import has_information, restore_best_score
from jaxevo.strategies.schedules import keep_schedules

type CrossingShare = float | Callable[[int, bool], float]  # or function(gene_count, rescore)


class PerOperator[T](NamedTuple):
    crossover: T
    mutation: T
    selection: T


class GeneticState(NamedTuple):
    mate: Array  # (N,), the latest pairing
    mutants: Array  # (M,)
    operators: PerOperator[Any]
    best_failure_count: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GeneticStrategy(Strategy):
    operators: PerOperator[Operator]
    crossing_share: CrossingShare = dataclasses.field(metadata={"static": True})
    rescores_population = True

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """Algorithm 3. Without rescoring, the first children are the members themselves."""
        key_pair, key_move, key_cross, key_mutate, key_round = keys
        crossover, mutation, _ = self.operators
        state = self._rebase_population(state, context)
        old, is_breeding = state.internal.operators, context.spec.rescore or state.is_evaluated

        # Lines 1 to 4: split the population, and pair better with worse members.
        crossing_size = len(state.fitness) - state.internal.mutants.size
        mate, mutants = split_and_pair(key_pair, state.fitness, crossing_size)
        state = _replace_internal(state, mate=mate, mutants=mutants)
        operands = create_operator_context(state, context)
        parents = self._move_parents(key_move, state, operands)
        # Lines 5 to 14 cross the pairs, 16 to 22 mutate the others, and 23 joins the two groups.
        crossed, crossover_state = crossover.apply(key_cross, parents, old.crossover, operands)
        mutated, mutation_state = mutation.apply(key_mutate, parents, old.mutation, operands)
        crossed = _inject_row(crossed, injection, operands)
        is_swap = is_gene_swap(crossover) and injection is None
        offspring = breed_and_measure(
            parents, crossed, mutated, operands, is_breeding, key_round, is_swap
        )

        new = old._replace(crossover=crossover_state, mutation=mutation_state)
        state = _replace_internal(state, operators=select_tree(is_breeding, new, old))
        return Candidates(*offspring), state.replace_rows(parents, state.best.row)

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        """Algorithm 6. Under rescoring, `scores` has the parents' and then the children's."""
        old, rescore = state.internal.operators, context.spec.rescore
        is_informative = has_information(state.best, scores) if rescore else state.is_evaluated
        state, scores = restore_best_member_score(state, scores) if rescore else (state, scores)

        # Lines 2 to 10: merge parents and children, and measure improvement and distance.
        fitness = scores.fitness if rescore else jnp.concatenate([state.fitness, scores.fitness])
        parents, operands = state.population.rows, create_operator_context(state, context)
        outcome = compare(parents, candidates.rows, fitness, operands, candidates.cache)
        # Lines 11 to 37: select N of the 2N by fitness, diversity and improvement rate.
        choice, selection_state = self.operators.selection.apply(key, outcome, old.selection)
        chosen, info = _read_selection(choice, state, rescore)

        new = self._update_operators(old._replace(selection=selection_state), outcome)
        new, best = select_tree(is_informative, new, old), _update_best(state, outcome, scores)
        # Survivors overwrite the parents in place only if all else that reads them comes first.
        chosen, best, new = lax.optimization_barrier((chosen, best, new))
        rows, fitness = survive(outcome, chosen)
        if context.tracks_lineage:
            info = info | {"survivors": find_survivors(chosen, len(rows))}
        state = _replace_internal(state, operators=new)._replace(fitness=fitness, best=best)
        return state.replace_rows(rows, best.row), _report_diversity(outcome) | info

    def get_config(self) -> dict[str, Any]:
        operators = self.operators._asdict().items()
        return {"name": "genetic"} | {role: describe_operator(each) for role, each in operators}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        size, space, share = start.population_size, context.space, self.crossing_share
        member, rows = jnp.arange(size, dtype=jnp.int32), clip(start.members.rows, *space[1:])
        if rows.ndim == 1:
            samples = sample_population(key, rows, size, space, start.fills_bounds)
            rows = jnp.where(member[:, None] == 0, rows[None], samples)
        share = share(context.spec.gene_count, context.spec.rescore) if callable(share) else share
        mutants = member[crossing_count(size, share) :]
        internal = GeneticState(member, mutants, PerOperator((), (), ()), jnp.int32(0))
        population = Members(rows.astype(start.dtype), start.members.shared)
        return self.reset_adaptation(StrategyState.create(population, internal))

    def get_distribution(self, state: StrategyState, context: StrategyContext) -> Distribution:
        """The mutation's, or else the mean and the deviation of the population."""
        rows, operands = state.population.rows, create_operator_context(state, context)
        mutation_state = state.internal.operators.mutation
        if distribution := get_distribution(
            self.operators.mutation, rows, mutation_state, operands
        ):
            return distribution
        rows = promote_to_float32(rows)
        return Distribution(rows.mean(0), rows.std(0))

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        operators = PerOperator(*(each.init(state.population.rows) for each in self.operators))
        return _replace_internal(state, operators=operators)

    def _move_parents(self, key: Array, state: StrategyState, operands: Context) -> Array:
        """The parents after the mutation's `move`, which needs rescoring."""
        parents, move = state.population.rows, self.operators.mutation.move
        if move is None or not operands.rescore:
            return parents
        key_move, key_repair = random.split(key)
        moved = move(key_move, parents, state.internal.operators.mutation, operands)
        moved = repair_rows(key_repair, moved, parents, operands)
        return jnp.where(state.is_evaluated, moved, parents)

    def _update_operators(self, states: PerOperator[Any], outcome: Outcome) -> PerOperator[Any]:
        pairs = zip(self.operators, states, strict=True)
        return PerOperator(*(operator.update(state, outcome) for operator, state in pairs))

    def _rebase_population(self, state: StrategyState, context: StrategyContext) -> StrategyState:
        """When the encoding moves its base to the best member, the others keep their offsets."""
        spec, generation, rows = context.spec, context.generation, state.population.rows
        best = state.population._replace(rows=promote_to_float32(state.best.row))
        rebase = spec.encoding.rebase_members(spec.layout, best, generation, state.is_evaluated)
        if rebase is None:
            return state
        rows = (promote_to_float32(rows) - best.rows[None]).astype(rows.dtype)
        rebased = self.reset_adaptation(state.replace_rows(rows, jnp.zeros_like(rows[0])))
        rebased = rebased._replace(internal=keep_schedules(state.internal, rebased.internal))
        if not spec.rescore:
            fitness = jnp.full_like(state.fitness, jnp.inf)
            rebased = rebased._replace(is_evaluated=jnp.array(False), fitness=fitness)
        shared, is_due = rebase
        state = select_tree(is_due, rebased, state)
        return state._replace(population=state.population._replace(shared=shared))


def _replace_internal(state: StrategyState, **changes: Any) -> StrategyState:
    return state._replace(internal=state.internal._replace(**changes))


def create_operator_context(state: StrategyState, context: StrategyContext) -> Context:
    members = state.fitness, state.internal.mate, state.internal.mutants
    return Context(
        *members, *context.space, context.progress, context.spec.rescore, context.spec.layout.types
    )


def _inject_row(crossed: Any, injection: Injection | None, context: Context) -> Any:
    """It replaces the child of the worst crossing member, from which no mutation learns."""
    if injection is None:
        return crossed
    member = jnp.arange(len(crossed), dtype=context.mate.dtype)
    worst = jnp.argmax(jnp.where(context.mate != member, context.fitness, -jnp.inf))
    is_replaced = injection.is_active & (member == worst.astype(member.dtype))
    return jnp.where(is_replaced[:, None], injection.row.astype(crossed.dtype)[None], crossed)


def restore_best_member_score(state: StrategyState, scores: Scores) -> tuple[StrategyState, Scores]:
    index, count = jnp.argmin(state.fitness), state.internal.best_failure_count
    is_best = jnp.all(state.population.rows[index] == state.best.row)
    scores, count = restore_best_score(state.best, scores, index, count, is_best)
    return _replace_internal(state, best_failure_count=count), scores


def _read_selection(choice: Any, state: StrategyState, rescore: bool) -> tuple[Array, Info]:
    """The survivors and reports. All copies of unevaluated parents survive."""
    chosen, info = choice if isinstance(choice, Survivors) else (choice, {})
    chosen, size = jnp.asarray(chosen), len(state.fitness)
    if rescore or chosen.shape not in ((size,), (2 * size,)):  # `survive` rejects another shape.
        return chosen, info
    index = jnp.arange(chosen.size)
    children = index >= size if chosen.dtype == bool else (index + size).astype(chosen.dtype)
    return jnp.where(state.is_evaluated, chosen, children), info


def _update_best(state: StrategyState, outcome: Outcome, scores: Scores) -> Best:
    """The best member, given that `scores` belongs to the last of the merged members."""
    scores = scores._replace(fitness=outcome.fitness[-scores.fitness.size :])
    index, rescore = jnp.argmin(scores.fitness), outcome.context.rescore
    parents, children = outcome.parents, outcome.children
    row = select_merged_row(parents, children, index) if rescore else take_rows(children, index)
    return state.best.update(row, scores, index, rescore)


def _report_diversity(outcome: Outcome) -> Info:
    """The root-mean-square distance between two of the merged members."""
    return {"diversity": jnp.sqrt(2 * jnp.sum(outcome.radius**2) / (outcome.radius.size - 1))}
