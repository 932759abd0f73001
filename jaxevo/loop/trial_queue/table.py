"""The trials of a queue and their results: all that a search needs to be computed again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import moocore
import numpy as np

from jaxevo.core.state import SearchSpec
from jaxevo.evaluation.objective import VECTOR_ADVICE

type Point = np.ndarray  # the columns of a model's searched arrays, as a float64 vector


class TrialResult(NamedTuple):
    id: int
    point: Point
    fitness: np.ndarray  # (M,), in the user's signs, with M = 1 for a scalar objective
    constraints: np.ndarray  # (C,). In a failure, both are NaN throughout.

    @property
    def has_failed(self) -> bool:
        return math.isnan(self.fitness[0])

    @property
    def violation(self) -> float:
        return math.inf if self.has_failed else float(np.maximum(self.constraints, 0).sum())


class AskRecord(NamedTuple):
    ids: range
    result_count: int  # of the results that had arrived


class TrialTable:
    def __init__(self, spec: SearchSpec) -> None:
        self.signs = np.array(spec.objective_signs or [-1 if spec.maximize else 1])
        self.is_vector = spec.objective_signs is not None
        self.constraint_count = spec.constraint_count
        self.points: list[Point] = []  # by id
        self.results: list[TrialResult] = []  # in order of arrival
        self.results_by_id: dict[int, TrialResult] = {}
        self.asks: list[AskRecord] = []  # since the search last started
        self.best: TrialResult | None = None

    def record_ask(self, points: Sequence[Point], is_restart: bool) -> range:
        ids = self.list_next_ids(len(points))
        self.asks = [] if is_restart else self.asks
        self.asks.append(AskRecord(ids, len(self.results)))
        self.points += points
        return ids

    def record_result(self, result: TrialResult) -> None:
        """Its id is that of a pending trial, or the next one."""
        if result.id == len(self.points):
            self.points.append(result.point)
        self.results.append(result)
        self.results_by_id[result.id] = result
        if result.violation == 0:
            rivals = [result] if self.best is None else [self.best, result]
            self.best = min(rivals, key=lambda x: (self.signs * x.fitness).tolist())

    def list_next_ids(self, count: int) -> range:
        return range(len(self.points), len(self.points) + count)

    def get_pending_point(self, trial_id: int) -> Point:
        if not 0 <= trial_id < len(self.points):
            raise ValueError(
                f"No trial has the id {trial_id}: the queue has {len(self.points)} trials, "
                "numbered from 0. Use add for a model that ask did not return."
            )
        if trial_id in self.results_by_id:
            raise ValueError(f"Trial {trial_id} already has a result.")
        return self.points[trial_id]

    def create_result(
        self, trial_id: int, point: Point, fitness: Any, constraints: Any
    ) -> TrialResult:
        """Validate a user's scores. None and any value that is not finite make a failure."""
        length, count = len(self.signs), self.constraint_count
        scores = _read_numbers("fitness", np.full(length, np.nan) if fitness is None else fitness)
        if fitness is not None and scores.shape != (shape := (length,) * self.is_vector):
            advice = VECTOR_ADVICE if scores.size > 1 and not self.is_vector else ""
            raise ValueError(f"fitness must have shape {shape}, but it has {scores.shape}.{advice}")
        has_failed = not np.isfinite(scores).all()
        values = np.atleast_1d(
            _read_numbers("constraints", [] if constraints is None else constraints)
        )
        if values.shape != (count,) and not (has_failed and constraints is None):
            raise ValueError(
                f"constraints must have shape {(count,)}, as the queue has constraints={count}, "
                f"but it has {values.shape}."
            )
        if has_failed or not np.all(values < math.inf):
            return TrialResult(trial_id, point, np.full(length, np.nan), np.full(count, np.nan))
        values = np.maximum(values, np.finfo(float).min)
        return TrialResult(trial_id, point, scores.reshape(length), values)

    def find_front(self) -> list[TrialResult]:
        """The feasible results that no other dominates, ordered by their objectives."""
        feasible = [result for result in self.results if result.violation == 0]
        if not feasible:
            return []
        costs = self.signs * np.array([result.fitness for result in feasible])
        is_kept = moocore.is_nondominated(costs)
        indices = sorted(np.flatnonzero(is_kept), key=lambda index: costs[index].tolist())
        return [feasible[index] for index in indices]


def rank_results(results: Sequence[TrialResult], signs: np.ndarray) -> list[int]:
    """Their indices from best to worst: by violation, then by fitness or non-dominated front."""
    if not results:
        return []
    costs = np.nan_to_num(signs * np.array([x.fitness for x in results]), nan=np.finfo(float).max)
    ranks = costs[:, 0] if len(signs) == 1 else moocore.pareto_rank(costs)
    return np.lexsort((ranks, [result.violation for result in results])).tolist()


def _read_numbers(name: str, value: Any) -> np.ndarray:
    """A float64 copy, with NaN for None."""
    try:
        if np.asarray(value).dtype.kind in "iufOV":  # None is an object, and bfloat16 a void.
            return np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must be real numbers, but it is {value!r:.200}.")
