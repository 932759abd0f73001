"""What the searches of a queue share: distinct points, from a deterministic function of a table."""

import abc
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxevo.common import pytrees
from jaxevo.core.contracts import Scores
from jaxevo.core.search_space import sample_population
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.kernels import random
from jaxevo.loop.trial_queue.space import (
    convert_rows_to_columns,
    convert_to_point,
)
from jaxevo.loop.trial_queue.table import Point, TrialResult
from jaxevo.optimizers.optimizer import Optimizer

_SAMPLE_BATCH_SIZE = 64
# Uniform samples miss the last point of a finite space with a probability of about exp(-20).
_SAMPLES_PER_KNOWN_POINT = 20


class PartitionedStrategy(NamedTuple):
    """A strategy as an argument of `jax.jit`. Partitioning it in each call is slow."""

    arrays: list[Any]
    static_tree: pytrees.StaticTree

    def combine(self) -> Any:
        return self.static_tree.combine_arrays(self.arrays)


jit_on_state = functools.partial(jit_on_mesh, filters_args=False)


class Search(abc.ABC):
    """Its methods need 64-bit mode. After an exception in one, it must be discarded."""

    def __init__(self, optimizer: Optimizer, state: State, signs: np.ndarray) -> None:
        self.optimizer, self.state, self.signs = optimizer, state, signs
        self.strategy = PartitionedStrategy(*pytrees.partition_tree(optimizer.strategy))
        self.is_exhausted = False  # whether every point of the space has a trial
        # The result of each point that has a trial, or None while it is pending.
        self.known: dict[bytes, TrialResult | None] = {}
        self.next_id = 0  # of the trial that the next proposed point becomes
        self._initial_state, self._result_count = state, 0
        self._samples: list[Point] = []
        self._sample_batch_count = 0
        self.initial_points = convert_to_point(_get_population_columns(state))

    def propose_points(
        self, points: Sequence[Point], results: Sequence[TrialResult], count: int
    ) -> list[Point]:
        """`count` points, given all trials and results so far. Both lists only ever grow."""
        for point in points[self.next_id :]:
            self.known.setdefault(hash_point(point), None)
        new_results = results[self._result_count :]
        for result in new_results:
            if self.get_result(result.point) is None or not result.has_failed:
                self.known[hash_point(result.point)] = result
        self.next_id, self._result_count = len(points), len(results)
        self.learn_results(new_results, len(points) - len(results) + count)

        proposed = []
        for _ in range(count):
            if points and self.is_new(self.initial_points[0]):
                point = self.initial_points[0]  # Earlier trials do not replace the start.
            else:
                point = None if self.is_exhausted else self.propose_new_point()
            proposed.append(self._sample_new_point() if point is None else point.copy())
            self.known.setdefault(hash_point(proposed[-1]), None)
            self.next_id += 1
        return proposed

    @abc.abstractmethod
    def learn_results(self, results: Sequence[TrialResult], concurrency: int) -> None:
        """`concurrency` is the number of trials that will be pending after this request."""

    @abc.abstractmethod
    def propose_new_point(self) -> Point | None:
        """A point without a trial, or None to leave it to a random sample."""

    def is_new(self, point: Point) -> bool:
        return hash_point(point) not in self.known

    def get_result(self, point: Point) -> TrialResult | None:
        return self.known.get(hash_point(point))

    def _sample_new_point(self) -> Point:
        limit = _SAMPLE_BATCH_SIZE + _SAMPLES_PER_KNOWN_POINT * len(self.known)
        for _ in range(0 if self.is_exhausted else limit):
            if self.is_new(point := self._sample_point()):
                return point
        self.is_exhausted = True
        return self._sample_point()

    def _sample_point(self) -> Point:
        """From the distribution of the initial population."""
        if not self._samples:
            self._sample_batch_count += 1
            index, fills_bounds = np.uint32(self._sample_batch_count), self.optimizer.scale is None
            columns = _sample_columns(self._initial_state, index, fills_bounds)
            self._samples = [*convert_to_point(columns)]
        return self._samples.pop().copy()


def hash_point(point: Point) -> bytes:
    return hashlib.sha256(point.tobytes()).digest()


def stack_results(state: State, results: Sequence[TrialResult | None]) -> Scores:
    """The scores in the user's signs, with a failure for each None."""
    spec = state.spec
    fitness = np.full((len(results), spec.objective_count or 1), np.nan)
    constraints = np.full((len(results), spec.constraint_count), np.nan)
    for index, result in enumerate(results):
        if result is not None:
            fitness[index], constraints[index] = result.fitness, result.constraints
    return Scores(
        fitness[:, 0],  # pyright: ignore
        {},
        objectives=fitness if spec.objective_count else None,  # pyright: ignore
        constraints=constraints if spec.constraint_count else None,  # pyright: ignore
    )


@jax.jit
def _get_population_columns(state: State) -> Array:
    return convert_rows_to_columns(state, state.population.rows)


@pytrees.filter_jit
def _sample_columns(state: State, index: np.uint32, fills_bounds: bool) -> Array:
    key = random.wrap_key(state.key.at[0].set(~state.key[0]).at[1].add(index))
    sample = types.sample_rows if (types := state.spec.layout.types) else sample_population
    start, space = state.population.rows[0], state.constants.space
    return convert_rows_to_columns(
        state, sample(key, start, _SAMPLE_BATCH_SIZE, space, fills_bounds)
    )
