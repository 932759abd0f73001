"""Run the generations of an objective that JAX cannot trace, one at a time."""

import contextlib
import math
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Info, Members, Scores, Strategy
from jaxevo.core.members import get_elites, get_host_arrays, get_host_models
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import SearchSpec, State
from jaxevo.evaluation.host import HostArrays, HostEvaluator, stack_scores
from jaxevo.evaluation.host_calls import Map
from jaxevo.evaluation.objective import ObjectiveSpec
from jaxevo.evaluation.workers import Workers
from jaxevo.loop.batches import Batch, BatchQueue
from jaxevo.loop.convergence import Tolerances
from jaxevo.loop.history import Columns
from jaxevo.loop.runner import Runner, ScoreSource
from jaxevo.loop.signals import SignalHandler
from jaxevo.loop.stopping import MAX_ATTEMPTS, EarlyStoppingState
from jaxevo.optimizers.generation import run_generation
from jaxevo.optimizers.precision import Scope

# With 8 workers and durations that vary tenfold, this keeps them busy for about 95% of the time.
_LOOKAHEAD_PER_WORKER = 2

# How long calls may still take after `seconds`, so that a short generation is never abandoned.
_MIN_GRACE_SECONDS, _GRACE_FRACTION = 1.0, 0.05

_update_stopping = jax.jit(EarlyStoppingState.update)


class HostRunner(Runner):
    """Runs generations, and scores single members, through the user's `map`."""

    calls_host, is_compiled = True, False

    def __init__(
        self,
        strategy: Strategy,
        objective_spec: ObjectiveSpec,
        search: SearchSpec,
        map: Map | Workers,
        signals: SignalHandler,
        user_scope: Scope,
        tolerances: Tolerances,
    ) -> None:
        @contextlib.contextmanager
        def enter_objective_scope() -> Iterator[None]:
            with signals.allow_interrupt(), user_scope():
                yield

        is_parallel = isinstance(map, Workers) and map.count > 1
        self._lookahead = _LOOKAHEAD_PER_WORKER * map.count if is_parallel else 0  # pyright: ignore
        self._strategy = strategy.set_lookahead(self._lookahead)
        self._tolerances, self.user_scope = tolerances, user_scope
        self.evaluator = HostEvaluator(objective_spec, search, map, enter_objective_scope)
        self.evaluator.get_upcoming = self._get_upcoming_arrays
        self._generation_limit = math.inf
        self._generation_seconds = 0.0
        self.data, self.has_aux = objective_spec.args, objective_spec.has_aux
        self._best_source = ScoreSource([0, 0], 0, ())
        self._start_fitness = math.inf  # to be minimised, once any evaluation has succeeded

    def run_generations(
        self, before: State, stopping: EarlyStoppingState, batches: BatchQueue, count: int
    ) -> tuple[State, EarlyStoppingState, Columns]:
        """Run one generation, whatever `count` is."""
        batch, old_fitness = batches.peek(1)[0], float(before.best.score)
        start_time = time.monotonic()
        state, info, _, scores = run_generation(self._strategy, self.evaluator, before, batch)
        self._generation_seconds = time.monotonic() - start_time
        batches.drop(1)
        results, key = self.evaluator.latest_fitness, self.evaluator.latest_key
        source = ScoreSource(key, int(before.generation), batch)
        # Another strategy has scores in its own state, which an inserted member would contradict.
        may_insert = not (self._strategy.has_solutions or state.spec.constraint_count)
        if may_insert and math.isinf(old_fitness) and math.isfinite(state.best.fitness):
            state = self._retry_start(before, state, source, info, results)
        is_failure = ~np.isfinite(results)
        if is_failure.all() and old_fitness < math.inf:  # A strategy must not adapt to an outage.
            state = state.replace(strategy=before.strategy, observations=before.observations)
        fitness = float(state.best.score)
        if fitness != old_fitness or (state.spec.rescore and state.apply_sign(fitness) in results):
            self._best_source = source

        info = self._tolerances.add_reports(state, self._strategy, scores, info)
        rows = {name: np.asarray(value)[None] for name, value in info.items()}
        rows["failures"] = is_failure.sum(dtype=np.int32, keepdims=True)
        stopping = _update_stopping(stopping, state, is_failure.all(), info)
        return state, jax.device_get(stopping), rows

    def _get_upcoming_arrays(self, state: State) -> list[list[HostArrays]]:
        """Only of generations that the limits allow, even if each also checks the best member."""
        if not self._lookahead or (upcoming := _get_upcoming_rows(state, self._strategy)) is None:
            return []
        (rows, is_valid), size = upcoming, state.candidate_count
        arrays = get_host_arrays(state, state.population._replace(rows=rows))
        limit = min(self._generation_limit, self.evaluator.evaluation_limit / (size + 1)) - 1
        count = int(min(limit, np.count_nonzero(np.asarray(is_valid)) // size))
        return [arrays[index * size : (index + 1) * size] for index in range(count)]

    def get_start_fitness(self, state: State) -> float | None:
        return self._start_fitness if math.isfinite(state.best.fitness) else None

    def get_best_source(self) -> ScoreSource:
        return self._best_source

    def set_best_source(self, source: ScoreSource) -> None:
        self._best_source = source

    def set_limits(self, generation_limit: int, evaluation_limit: float) -> None:
        self._generation_limit, self.evaluator.evaluation_limit = generation_limit, evaluation_limit

    def set_noise_detection(self, is_enabled: bool) -> None:
        self.evaluator.detects_noise = is_enabled

    def has_seen_noise(self) -> bool:
        return self.evaluator.has_seen_noise

    def set_deadline(self, start_time: float, seconds: float) -> None:
        if jax.process_count() == 1:  # Processes must stop together.
            scheduler = self.evaluator.scheduler
            scheduler.deadline = start_time + seconds
            scheduler.grace_seconds = max(_MIN_GRACE_SECONDS, _GRACE_FRACTION * seconds)

    def extend_deadline(self) -> None:
        scheduler = self.evaluator.scheduler
        if scheduler.dispatcher.get_running_calls():
            scheduler.dispatcher.close()
        scheduler.grace_seconds = _MIN_GRACE_SECONDS + 4 * self._generation_seconds

    def include_finished_calls(self, state: State, batch: Batch) -> State:
        """Under rescoring the best member needs a whole generation, so `state` stays as it is."""
        evaluator = self.evaluator
        evaluator.starts_calls = False
        for _ in range(2 + self._lookahead // state.candidate_count):
            if evaluator.scheduler.has_finished_calls and not state.spec.rescore:
                state = run_generation(self._strategy, evaluator, state, batch)[0]
        evaluator.starts_calls = True
        return state

    def _retry_start(
        self, before: State, state: State, source: ScoreSource, info: Info, results: list[float]
    ) -> State:
        """After the first finite score, evaluate a start that has failed, and insert it.

        Until then the start is `before.best`. It updates `info`, and appends to `results`.
        """
        if source.generation == 0 and math.isfinite(results[0]):
            self._start_fitness = state.apply_sign(results[0])
            return state
        start = get_elites(before, 1)._replace(shared=state.population.shared)
        key, batch = source.get_inputs()
        for _ in range(int(min(MAX_ATTEMPTS, self.evaluator.evaluation_limit - len(results)))):
            scores = self.evaluator.evaluate_members(key, before, [start], batch)
            state = state.add_evaluations(1)
            results += self.evaluator.latest_fitness
            if math.isfinite(results[-1]):
                self._start_fitness = state.apply_sign(results[-1])
                state = _replace_worst_member(state, start, scores)
                info["best_fitness"] = state.apply_sign(state.best.fitness)
                for name, value in zip(scores.aux, state.best.aux, strict=False):
                    info[f"aux/{name}" if f"aux/{name}" in info else name] = value
                break
        return state

    def compute_scores(self, state: State, members: Members, key: Array, batch: Batch) -> Scores:
        return stack_scores(state.spec, self.evaluator.compute_scores(state, members, key, batch))

    def get_model(self, state: State, members: Members) -> PyTree:
        """A NumPy model, since JAX would truncate float64 outside the run."""
        return get_host_models(state, members)[0]


@jit_on_mesh
def _get_upcoming_rows(state: State, strategy: Strategy) -> tuple[Array, Array] | None:
    return strategy.get_upcoming_rows(state.strategy, state.context)


@jit_on_mesh
def _replace_worst_member(state: State, member: Members, scores: Scores) -> State:
    fitness = state.apply_sign(scores.fitness).astype(state.fitness.dtype)
    index, row, scores = jnp.argmax(state.fitness), member.rows[0], Scores(fitness, scores.aux)
    best = state.best.update(row, scores, jnp.int32(0), False, member.shared)
    state = state.replace_strategy(fitness=state.fitness.at[index].set(fitness[0]), best=best)
    rows = state.population.rows.at[index].set(row)
    return state.replace(strategy=state.strategy.replace_rows(rows, best.row))
