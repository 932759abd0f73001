"""A queue's search on `SurrogateStrategy`, which learns from each result by itself."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.core.contracts import Scores
from jaxevo.core.state import State
from jaxevo.kernels import random
from jaxevo.loop.trial_queue.search import PartitionedStrategy, Search, hash_point, jit_on_state
from jaxevo.loop.trial_queue.space import (
    convert_columns_to_rows,
    convert_rows_to_columns,
    convert_to_point,
)
from jaxevo.loop.trial_queue.table import Point, TrialResult, rank_results
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.strategies.surrogate import NO_TICKET

_MAX_REPEAT_COUNT = 64  # consecutive proposals that already have a trial


class SurrogateSearch(Search):
    def __init__(self, optimizer: Optimizer, state: State, signs: np.ndarray) -> None:
        super().__init__(optimizer, state, signs)
        self._tickets: dict[bytes, list[int]] = {}  # of each pending point

    def learn_results(self, results: Sequence[TrialResult], concurrency: int) -> None:
        """From worst to best, so that the archive keeps the best if not all of them fit."""
        for index in reversed(rank_results(results, self.signs)):
            for ticket in self._tickets.pop(hash_point(results[index].point), [NO_TICKET]):
                self._learn_result(results[index], ticket)

    def propose_new_point(self) -> Point | None:
        for _ in range(_MAX_REPEAT_COUNT):
            self.state, columns, ticket = _propose_row(self.state, self.strategy)
            point = convert_to_point(columns)
            if (result := self.get_result(point)) is not None:
                self._learn_result(result, int(ticket))
                continue
            self._tickets.setdefault(hash_point(point), []).append(int(ticket))
            if self.is_new(point):
                return point
        return None

    def _learn_result(self, result: TrialResult, ticket: int) -> None:
        arguments = result.point[None], result.fitness, np.array([ticket], np.int32)
        self.state = _learn_row(self.state, self.strategy, *arguments)


@jit_on_state
def _propose_row(state: State, strategy: PartitionedStrategy) -> tuple[State, Array, Array]:
    keys = random.split(random.wrap_key(state.key), 6)
    rows, tickets, new = strategy.combine().propose_rows(keys[1:], state.strategy, state.context, 1)
    state = state.replace(key=jax.random.key_data(keys[0]), strategy=new)
    return state, convert_rows_to_columns(state, rows[0]), tickets[0]


@jit_on_state
def _learn_row(
    state: State, strategy: PartitionedStrategy, columns: Array, fitness: Array, tickets: Array
) -> State:
    key, key_update = random.split(random.wrap_key(state.key))
    rows, scores = convert_columns_to_rows(state, columns), Scores(fitness, {})
    arguments = rows, state.normalize_scores(scores), tickets, jnp.ones(1, bool)
    new = strategy.combine().learn_rows(key_update, state.strategy, state.context, *arguments)
    state = state.add_evaluations(1)
    generation = (state.evaluation_count.low // len(state.fitness)).astype(state.generation.dtype)
    return state.replace(key=jax.random.key_data(key), strategy=new, generation=generation)
