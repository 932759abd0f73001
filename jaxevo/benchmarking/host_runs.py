"""Run a host optimizer's runs one after another, with each generation evaluated in one call."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.benchmarking.host_optimizers import AskTell, HostOptimizer, RunSetup
from jaxevo.benchmarking.problem import ProblemInstance, StackedProblem
from jaxevo.benchmarking.runs import checkpoints
from jaxevo.benchmarking.searches import (
    advance_run,
    bind_optimizer,
    collect_solutions,
    init_run,
    measure_solutions,
    score_best,
)
from jaxevo.benchmarking.traces import Trace
from jaxevo.common.pytrees import StaticTree
from jaxevo.core.contracts import (
    MIN_POPULATION_SIZE,
    Candidates,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.search_space import clip, get_bounds
from jaxevo.core.state import State
from jaxevo.optimizers.optimizer import Optimizer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _GivenRowsStrategy(Strategy):
    """Proposes the rows that a host optimizer asked for, and keeps only the best."""

    rows: Any = None

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        row = clip(start.members.rows, *context.space[1:])
        return StrategyState.create(Members(row[None], start.members.shared))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        return Candidates(clip(self.rows, *context.space[1:])), state

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        index = jnp.argmin(scores.fitness)
        best = state.best.update(candidates.rows[index], scores, index, context.spec.rescore)
        return state._replace(best=best), {}


HOST_EVALUATOR = Optimizer(MIN_POPULATION_SIZE, _GivenRowsStrategy())


class HostPrograms:
    """The compiled side of host runs on problems of one structure. Each takes their arrays."""

    def __init__(self, static_tree: StaticTree, budget: int) -> None:
        def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(arrays: list[Array], *args: Any) -> Any:
                problem = static_tree.combine_arrays(arrays)
                return function(bind_optimizer(HOST_EVALUATOR, problem, budget), problem, *args)

            return jax.jit(call)

        self.init_run = compile_function(init_run)
        self.evaluate_rows = compile_function(_evaluate_rows)
        self.score_best = compile_function(_score_best)
        self.collect_solutions = compile_function(collect_solutions)


def _evaluate_rows(_: Optimizer, problem: ProblemInstance, state: State, rows: Array) -> Any:
    return advance_run(_GivenRowsStrategy(rows), problem, state)


def _score_best(optimizer: Optimizer, problem: ProblemInstance, state: State, row: Any) -> Array:
    if row is not None:
        state = state.replace_rows(state.population.rows, clip(row, *state.constants.space[1:]))
    return score_best(optimizer, problem, state)


def run_on_host(
    optimizer: HostOptimizer, programs: HostPrograms, problem: StackedProblem, run: int
) -> Trace:
    """Make the run with this index among instances × seeds."""
    index, seed = run // len(problem.seeds), problem.seeds[run % len(problem.seeds)]
    arrays, recorder = (
        problem.get_instance_arrays(index),
        problem.create_recorder(range(run, run + 1)),
    )
    state = programs.init_run(arrays, np.uint32(index), np.uint32(seed))
    is_exact, marks = problem.first.has_exact_scores, checkpoints(problem.budget)
    setups = _generate_setups(state, problem.first, np.random.default_rng([seed, index]))
    search, count, recommended = optimizer.create(next(setups)(problem.budget)), 0, None

    def record_best() -> None:
        if (instance := problem.instances[index]).has_indicator:
            solutions = programs.collect_solutions(arrays, state)
            score = measure_solutions(instance, state.spec.layout, solutions)
        else:
            score = programs.score_best(arrays, state, recommended)
        recorder.add_scores(np.array([count]), np.reshape(score, (1, 1)), keeps_last=True)

    while not recorder.is_finished:
        points = search.ask()
        rows = _read_rows("ask", points, state)
        end = count + len(rows)
        if not count and end > problem.budget:
            raise ValueError(f"ask returned {end} points, and the budget is {problem.budget}.")
        if not is_exact and count:
            if problem.optima is not None or np.any((count <= marks) & (marks < end)):
                record_best()
            if recorder.is_finished or end > problem.budget:
                break
        state, scores = programs.evaluate_rows(arrays, state, rows)
        scores = np.asarray(scores)
        if is_exact:
            recorder.add_scores(np.arange(count, end) + 1, scores[None], keeps_last=False)
        costs = state.apply_sign(scores)
        search.tell(points, np.where(np.isfinite(costs), costs, np.inf).tolist())
        count, recommended = end, _get_recommendation(search, state)
        if count < problem.budget and getattr(search, "stop", bool)():
            search = optimizer.create(next(setups)(problem.budget - count))
    return recorder.build_trace()


def _generate_setups(
    state: State, problem: ProblemInstance, generator: np.random.Generator
) -> Iterator[Callable[[int], RunSetup]]:
    """The setup of each restart, as a function of the evaluations that remain."""
    row, space = state.population.rows[0], state.constants.space
    bounds = get_bounds(space.lower, space.upper, jnp.arange(row.size), row.dtype)
    start, lower, upper = (np.broadcast_to(x, row.shape).astype(float) for x in (row, *bounds))
    for restart_count in range(2**31):
        if restart_count and problem.params is None:
            start = generator.uniform(lower, upper)
        arrays, seed = map(np.copy, (start, lower, upper)), int(generator.integers(1, 2**31))
        yield functools.partial(RunSetup, *arrays, seed, restart_count=restart_count)


def _get_recommendation(search: AskTell, state: State) -> np.ndarray | None:
    recommend = getattr(search, "recommend", None)
    if recommend is None or not state.spec.rescore:
        return None
    return _read_rows("recommend", [recommend()], state)[0]


def _read_rows(method: str, points: Any, state: State) -> np.ndarray:
    rows, width = np.array(points, state.best.row.dtype), state.spec.gene_count
    if rows.ndim != 2 or rows.shape[1] != width or not len(rows):
        raise ValueError(
            f"{method} must give one or more points of {width} values, not shape {rows.shape}."
        )
    return rows
