"""Evaluate members with an objective that JAX cannot trace, one member to a Python call."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Batch, Members, Scores
from jaxevo.core.members import combine_host_params, get_elites, get_host_arrays
from jaxevo.core.observations import Statistics, check_observed, reduce_observed
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import SearchSpec, State
from jaxevo.evaluation.call_scheduler import CallScheduler, Scope
from jaxevo.evaluation.constraints import Constraints
from jaxevo.evaluation.host_calls import Call, Map, Outcome, Score, create_dispatcher
from jaxevo.evaluation.objective import (
    ObjectiveSpec,
    check_constraint_count,
    find_key_position,
    read_scores,
)
from jaxevo.evaluation.staleness import are_equal_up_to_rounding
from jaxevo.evaluation.workers import Workers

type HostArrays = tuple[np.ndarray, ...]  # the searched arrays of one member

_reduce_on_mesh = jit_on_mesh(reduce_observed)
_UNFINISHED = Score(math.inf, {})


class HostEvaluator:
    """Calls the objective through the user's `map` or `Workers`, inside `scope`."""

    def __init__(
        self, objective_spec: ObjectiveSpec, search: SearchSpec, map: Map | Workers, scope: Scope
    ) -> None:
        self._objective_spec, self._search = objective_spec, search
        dispatcher = create_dispatcher(map, objective_spec)
        self.scheduler = CallScheduler(dispatcher, self._read_outcome, scope)
        self.evaluation_limit = math.inf  # for the next generation, at least its candidate count
        self.detects_noise = False  # by scoring the best member after 1, 2, 4, ... generations
        self.starts_calls = True  # Otherwise a call that has not finished counts as failed.
        # The members of each later generation, whose calls may start with those of this one.
        self.get_upcoming: Callable[[State], list[list[HostArrays]]] = lambda _: []
        self.has_seen_noise = self._has_warned = False
        self.latest_key: list[int] = []
        self.latest_fitness: list[float] = []  # of each call in the latest generation
        self._aux_names: dict[str, None] = {}
        self._key_shape = jax.random.PRNGKey(0).shape  # of the default generator
        argument_count = len(objective_spec.args)
        self._has_key = find_key_position(objective_spec.objective, argument_count) is not None

    def evaluate_members(
        self, key: Array, state: State, groups: list[Members], batch: Batch
    ) -> Scores:
        """Without rescoring, a member whose score is known is not evaluated again."""
        candidates = [arrays for members in groups for arrays in get_host_arrays(state, members)]
        labels, scores = _label_candidates(state, candidates)
        new = {label: x for label, x in zip(labels, candidates, strict=True) if label not in scores}
        new = new or {labels[0]: candidates[0]}  # so that a limit on evaluations is always reached
        calls = self._create_calls(state, new.values(), groups[0].statistics, key, batch)

        best_fitness = state.apply_sign(float(state.best.score))
        can_check = not state.spec.rescore and math.isfinite(best_fitness) and self.starts_calls
        can_check &= len(new) < self.evaluation_limit
        checks_noise = can_check and self.detects_noise and int(state.generation).bit_count() == 1
        if checks_noise:
            calls += self._create_member_calls(state, get_elites(state, 1), key, batch)
        if self.starts_calls:
            upcoming = self._create_upcoming_calls(state, {*scores, *new}, key, batch)
            results = self.scheduler.compute_scores(calls, upcoming)
        else:
            results = [self.scheduler.take_finished_score(x) or _UNFINISHED for x in calls]
        if can_check and not checks_noise and not any(math.isfinite(x[0]) for x in results):
            # The best member's score distinguishes an outage from an infeasible region.
            results += self.compute_scores(state, get_elites(state, 1), key, batch)
        if checks_noise and math.isfinite(results[-1][0]):
            self.has_seen_noise |= not are_equal_up_to_rounding(results[-1][0], best_fitness)
        self.latest_key = jax.random.key_data(key).tolist()
        self.latest_fitness = [result.fitness for result in results if result is not _UNFINISHED]

        scores.update(zip(new, results, strict=False))
        rows = [scores[label] for label in labels]
        auxiliaries = [row.aux for row in rows]
        self._aux_names |= {name: None for aux in auxiliaries for name in aux}
        aux: Any = {k: np.array([x.get(k, np.nan) for x in auxiliaries]) for k in self._aux_names}
        count, statistics = len(self.latest_fitness), _merge_results(state, results)
        stacked = stack_scores(state.spec, rows)._replace(aux=aux, evaluation_count=count)
        return jax.device_put(stacked._replace(statistics=statistics))

    def compute_scores(
        self, state: State, members: Members, key: Array, batch: Batch
    ) -> list[Score]:
        return self.scheduler.compute_scores(self._create_member_calls(state, members, key, batch))

    def _create_member_calls(
        self, state: State, members: Members, key: Array, batch: Batch
    ) -> list[Call]:
        rows = get_host_arrays(state, members)
        return self._create_calls(state, rows, members.statistics, key, batch)

    def _create_calls(
        self,
        state: State,
        rows: Iterable[HostArrays],
        statistics: Statistics | None,
        key: Array,
        batch: Batch,
    ) -> list[Call]:
        raw_key = np.resize(np.asarray(jax.random.key_data(key)), self._key_shape)
        generation, inputs = int(state.generation), (raw_key,) * self._is_random(state, batch)

        def create_call(arrays: HostArrays) -> Call:
            model = combine_host_params(state, arrays, statistics)
            return Call(_hash_arrays(arrays + inputs), generation, arrays, model, raw_key, batch)

        return list(map(create_call, rows))

    def _create_upcoming_calls(
        self, state: State, known: set[Any], key: Array, batch: Batch
    ) -> list[Call]:
        """None if a score depends on its generation, whose key and batch are not known yet."""
        calls: dict[str, Call] = {}
        generations = [] if self._is_random(state, batch) else self.get_upcoming(state)
        for offset, rows in enumerate(generations, 1):
            for call in self._create_calls(state, rows, None, key, batch):
                calls.setdefault(call.label, call._replace(generation=call.generation + offset))
        return [call for label, call in calls.items() if label not in known]

    def _is_random(self, state: State, batch: Batch) -> bool:
        return bool(state.spec.rescore or self._has_key or batch or state.observations)

    def _read_outcome(self, outcome: Outcome) -> Score:
        if outcome.error is None:
            spec, search = self._objective_spec, self._search
            output, values = outcome.output if spec.constraints else (outcome.output, None)
            check_constraint_count(0 if values is None else len(values), search.constraint_count)
            scores = read_scores(output, spec.has_aux, (), search.objective_count, np)
            aux = {name: float(value) for name, value in scores.aux.items()}
            is_valid = values is None or np.all(values < math.inf)
            fitness = float(scores.fitness) if is_valid else math.nan
            objectives = None if scores.objectives is None else np.array(scores.objectives)
            return Score(fitness, aux, scores.statistics, objectives, values)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The objective raised an error. Each member for which it does so counts as "
                f"failed, and only this first error is shown.\n{outcome.error}",
                RuntimeWarning,
                stacklevel=2,
            )
        return Score(math.inf, {})


def stack_scores(search: SearchSpec, rows: list[Score]) -> Scores:
    """The scores as NumPy arrays, without auxiliaries and statistics."""

    def stack_vectors(vectors: list[np.ndarray | None], length: int | None) -> Any:
        if not length:
            return None
        return np.array([np.full(length, np.nan) if x is None else x for x in vectors])

    fitness: Any = np.array([row.fitness for row in rows])
    objectives = stack_vectors([row.objectives for row in rows], search.objective_count)
    constraints = stack_vectors([row.constraints for row in rows], search.constraint_count)
    return Scores(fitness, {}, objectives=objectives, constraints=constraints)


def count_host_constraints(
    constraints: Constraints, map: Map | Workers, models: list[PyTree]
) -> int:
    """The number of constraint values of the first model for which `constraints` does not raise."""
    errors = []
    with contextlib.closing(create_dispatcher(map, ObjectiveSpec(constraints))) as dispatcher:
        for model in models:
            dispatcher.start_calls([Call("", 0, (), model, None, ())])
            ((_, outcome),) = dispatcher.wait_for_calls(math.inf)
            if outcome.error is None:
                return len(outcome.output)
            errors.append(outcome.error)
    raise ValueError(f"constraints raised an error for every initial member.\n{errors[0]}")


def _merge_results(state: State, results: list[Score]) -> Statistics | None:
    observed = [x.statistics for x in results if x.statistics is not None]
    if not observed:
        return None
    for statistics in observed:
        check_observed(state, statistics, ())
    # A result without statistics gets an unused row, so that one program serves every generation.
    rows = (x.statistics or observed[0] for x in results)
    is_used = [x.statistics is not None and math.isfinite(x.fitness) for x in results]
    return _reduce_on_mesh(state, jax.tree.map(lambda *x: np.stack(x), *rows), np.array(is_used))


def _label_candidates(state: State, candidates: list[Any]) -> tuple[list[Any], dict[Any, Score]]:
    """A label for each candidate, and the scores that are known by label.

    Without rescoring, equal models have equal labels. A failure may be transient, so it is unknown.
    """
    if state.spec.rescore:
        return list(range(len(candidates))), {}
    return list(map(_hash_arrays, candidates)), _get_known_scores(state)


def _get_known_scores(state: State) -> dict[Any, Score]:
    """Those of the population, unless its strategy does not keep all of their fields."""
    objectives, constraints = jax.device_get(
        (state.strategy.objectives, state.strategy.constraints)
    )
    lacks_objectives = state.spec.objective_count and objectives is None
    if lacks_objectives or (state.spec.constraint_count and constraints is None):
        return {}
    objectives = None if objectives is None else state.apply_signs(objectives)
    parents = get_host_arrays(state, state.population)
    vectors = ([None] * len(parents) if x is None else x for x in (objectives, constraints))
    rows = zip(parents, state.apply_sign(state.fitness).tolist(), *vectors, strict=True)
    return {
        _hash_arrays(arrays): Score(fitness, {}, None, *others)
        for arrays, fitness, *others in rows
        if math.isfinite(fitness)
    }


def _hash_arrays(arrays: HostArrays) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]
