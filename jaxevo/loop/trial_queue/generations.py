"""A queue's search on any strategy, which proposes and learns whole generations.

Generations overlap. While one is open, the next is proposed from a provisional update, in which
the pending rows have failed. When the first closes, the next is proposed again from the true state,
with the same key. So its rows have the same random steps, and its trials count as their repairs.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxevo.core.contracts import Candidates, Injection, Scores
from jaxevo.core.state import State
from jaxevo.loop.trial_queue.search import (
    PartitionedStrategy,
    Search,
    hash_point,
    jit_on_state,
    stack_results,
)
from jaxevo.loop.trial_queue.space import (
    convert_columns_to_rows,
    convert_rows_to_columns,
    convert_to_point,
)
from jaxevo.loop.trial_queue.table import Point, TrialResult, rank_results
from jaxevo.optimizers.generation import propose_candidates, update_state
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.strategies.genetic import GeneticStrategy

_MAX_REPEATED_GENERATIONS = 4  # without a new point, before a random sample is taken
# A generation's missing rows fail after this many later results for each pending trial,
_TIMEOUT_PER_PENDING_TRIAL = 2
_TIMEOUT_RANGE = (1, 8)  # within these multiples of N.


@dataclasses.dataclass
class Generation:
    injected: list[Point]  # of the spare results that compete in it
    points: list[Point] = dataclasses.field(default_factory=list)  # of its first rows
    hashes: list[bytes] = dataclasses.field(default_factory=list)
    later_id: float = math.inf  # of the first trial after its last row


class GenerationSearch(Search):
    """`state` follows the closed generations. A *spare* result belongs to no open one."""

    def __init__(self, optimizer: Optimizer, state: State, signs: np.ndarray) -> None:
        super().__init__(optimizer, state, signs)
        self._size, self._is_seeded = len(self.initial_points), False
        self._spares: dict[bytes, TrialResult] = {}
        self._open: list[Generation] = []  # Only the last can have rows without a trial.
        self._finished_ids: list[int] = []  # ascending
        self._timeout = self._size  # results
        self._provisional_state = state  # from which the last open generation is proposed
        self._proposal: np.ndarray | None = None  # its N points
        self._change_count = 0  # of the results and closures that `_provisional_state` lacks
        strategy = getattr(optimizer.strategy, "inner", optimizer.strategy)
        self._takes_injection = isinstance(strategy, GeneticStrategy)
        # A row of `niching` may test one specific point, for which no other can stand.
        self._needs_exact_rows = strategy.has_solutions and len(signs) == 1

    def learn_results(self, results: Sequence[TrialResult], concurrency: int) -> None:
        earlier = {label for generation in self._open[:-1] for label in generation.hashes}
        latest = {label for generation in self._open[-1:] for label in generation.hashes}
        for result in results:
            bisect.insort(self._finished_ids, result.id)
            if (label := hash_point(result.point)) in earlier:
                self._change_count += 1
            elif label not in latest:
                self._spares[label] = result
        shortest, longest = (factor * self._size for factor in _TIMEOUT_RANGE)
        self._timeout = min(max(shortest, _TIMEOUT_PER_PENDING_TRIAL * concurrency), longest)
        if not self._is_seeded and len(self._spares) >= self._size:
            self._seed_population()
        self._close_generations()

    def propose_new_point(self) -> Point | None:
        if not self._is_seeded:
            return next(filter(self.is_new, self.initial_points), None)
        repeat_count = 0
        while repeat_count < _MAX_REPEATED_GENERATIONS * self._size:
            if not self._open or len(self._open[-1].points) == self._size:
                self._open_generation()
            generation = self._open[-1]
            point = self._get_proposal()[len(generation.points)].copy()
            generation.points.append(point)
            generation.hashes.append(hash_point(point))
            is_new = generation.hashes[-1] not in self.known
            if len(generation.points) == self._size:
                generation.later_id = self.next_id + is_new
            if is_new:
                return point
            repeat_count += not self._spares
        return None

    def _seed_population(self) -> None:
        """The best N results, in order of arrival, are the population and the first generation."""
        results = [*self._spares.values()]
        best = sorted(rank_results(results, self.signs)[: self._size])
        points = [results[index].point for index in best]
        generation = Generation([], points, [*map(hash_point, points)])
        state = _replace_population(self.state, np.stack(points))
        self.state, self._is_seeded = self._apply_generation(state, generation), True
        # With a vector objective, the other results may be on the front too.
        for label in generation.hashes if len(self.signs) > 1 else [*self._spares]:
            del self._spares[label]

    def _open_generation(self) -> None:
        self._close_generations()
        if self._open:
            arguments = self._provisional_state, self._open[-1]
            self._provisional_state = self._apply_generation(*arguments)
        else:
            self._provisional_state, self._change_count = self.state, 0
        self._open.append(Generation(self._take_spares()))
        self._proposal = None

    def _take_spares(self) -> list[Point]:
        """The best one, or with a vector objective the best N, while the others wait."""
        spares = [result for result in self._spares.values() if not result.has_failed]
        spares = [spares[index] for index in rank_results(spares, self.signs)]
        if len(self.signs) > 1:
            self._spares = {hash_point(x.point): x for x in spares[self._size :]}
            return [result.point for result in spares[: self._size]]
        self._spares = {}
        return [] if self._needs_exact_rows else [result.point for result in spares[:1]]

    def _get_proposal(self) -> np.ndarray:
        """With many open generations, several changes share the cost of one recomputation."""
        if self._change_count and self._change_count >= len(self._open) // 2:
            earlier, self._change_count, self._proposal = self._open[:-1], 0, None
            self._provisional_state = functools.reduce(self._apply_generation, earlier, self.state)
        if self._proposal is None:
            generation = self._open[-1]
            self._proposal = convert_to_point(self._propose(self._provisional_state, generation)[1])
            if generation.injected and not self._takes_injection:
                self._proposal[-len(generation.injected) :] = generation.injected
        return self._proposal

    def _close_generations(self) -> None:
        while self._open and self._is_due(self._open[0]):
            self.state = self._apply_generation(self.state, self._open.pop(0))
            self._change_count += 1
            if self._needs_exact_rows:  # A row that is proposed again keeps its trial.
                self._open.clear()

    def _is_due(self, generation: Generation) -> bool:
        is_complete = len(generation.hashes) == self._size and all(
            self.known.get(label) is not None for label in generation.hashes
        )
        earlier_count = bisect.bisect_left(self._finished_ids, generation.later_id)
        return is_complete or len(self._finished_ids) - earlier_count >= self._timeout

    def _propose(self, state: State, generation: Generation) -> tuple[State, Array]:
        is_active = bool(generation.injected)
        injected = (generation.injected if is_active else self.initial_points)[0]
        return _propose_columns(state, self.strategy, injected, np.bool_(is_active))

    def _apply_generation(self, before: State, generation: Generation) -> State:
        """The state after `generation`, in which a row without a result has failed."""
        results = [self.known.get(label) for label in generation.hashes]
        scores, (state, _) = stack_results(before, results), self._propose(before, generation)
        state = _update_state(state, self.strategy, np.stack(generation.points), scores)
        has_failed = all(result is None or result.has_failed for result in results)
        is_outage = has_failed and math.isfinite(before.best.fitness)
        if is_outage or not any(results):  # A strategy must not adapt to either.
            return state.replace(strategy=before.strategy)
        return state


@jax.jit
def _replace_population(state: State, columns: Array) -> State:
    return state.replace_rows(convert_columns_to_rows(state, columns), state.best.row)


@jit_on_state
def _propose_columns(
    state: State, strategy: PartitionedStrategy, injected: Array, is_active: Array
) -> tuple[State, Array]:
    injection = Injection(convert_columns_to_rows(state, injected), is_active)
    state, candidates, _ = propose_candidates(state, strategy.combine(), injection)
    return state, convert_rows_to_columns(state, candidates.rows)


@jit_on_state
def _update_state(
    state: State, strategy: PartitionedStrategy, columns: Array, scores: Scores
) -> State:
    candidates = Candidates(convert_columns_to_rows(state, columns))
    return update_state(state, strategy.combine(), candidates, scores)[0]
