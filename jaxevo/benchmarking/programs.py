"""The compiled programs that run all the instances and seeds of one problem."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.benchmarking.cores import Job
from jaxevo.benchmarking.problem import ProblemInstance, StackedProblem, StackLayout
from jaxevo.benchmarking.runs import checkpoints, list_measurement_counts
from jaxevo.benchmarking.searches import (
    SolutionArrays,
    advance_run,
    bind_optimizer,
    collect_solutions,
    init_run,
    measure_solutions,
    score_best,
)
from jaxevo.benchmarking.traces import Trace, TraceRecorder
from jaxevo.common import pytrees
from jaxevo.common.jaxprs import Program, count_value_bytes, jit_program, trace_program
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.state import State
from jaxevo.optimizers.memory import Memory
from jaxevo.optimizers.optimizer import Optimizer

_SMALL_BYTES = 2**24
_MAX_GROUP_BYTES = 2**31  # of a generation's values before fusion, which removes most of them
# One call runs at most this many generations, and returns about this many scores at most.
_MAX_CALL_GENERATIONS, _MAX_CALL_SCORES = 64, 2**20
# `init` runs once for each problem, so optimising it would take longer than it saves.
_INIT_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}

type Arrays = tuple[list[Array], list[Array]]  # traced: the optimizer's, and the problem's


class BenchmarkSpec(NamedTuple):
    """The static arguments of the programs of one optimizer on one problem."""

    optimizer: pytrees.StaticTree
    problem: StackLayout
    array_types: tuple[Any, ...]
    instance_count: int
    seed_count: int
    budget: int
    candidate_count: int
    has_exact_scores: bool
    has_optimum: bool
    has_indicator: bool

    @property
    def run_shape(self) -> tuple[int, ...]:
        """The leading axes of a state. An axis for one seed would cost a copy of each array."""
        return (self.instance_count, self.seed_count)[: 1 + (self.seed_count > 1)]

    @property
    def call_length(self) -> int:
        """The most generations in one call."""
        score_count = self.instance_count * self.seed_count * self.candidate_count
        return max(1, min(_MAX_CALL_GENERATIONS, _MAX_CALL_SCORES // score_count))

    @property
    def scores_every_generation(self) -> bool:
        """An indicator, and a validation without targets, are computed only between calls."""
        return self.has_exact_scores or (self.has_optimum and not self.has_indicator)


class _Call(NamedTuple):
    start: int  # the generation count before the call
    end: int  # and after it
    is_checkpoint: bool


def create_spec(
    optimizer: Optimizer, problem: StackedProblem, candidate_count: int
) -> tuple[BenchmarkSpec, Arrays]:
    settings, static_tree = pytrees.partition_tree(vars(optimizer))
    arrays = jax.device_put(settings), problem.arrays
    types = tuple(map(jax.typeof, jax.tree.leaves(arrays)))
    sizes = len(problem.instances), len(problem.seeds), problem.budget, candidate_count
    flags = problem.first.has_exact_scores, problem.optima is not None, problem.first.has_indicator
    return BenchmarkSpec(static_tree, problem.layout, types, *sizes, *flags), arrays


class BatchedPrograms:
    """The programs of all pairs of an optimizer and a problem that have one spec."""

    def __init__(self, spec: BenchmarkSpec, arrays: Arrays) -> None:
        self._spec, self._seeds = spec, np.zeros(spec.seed_count, np.uint32)
        init = trace_program(functools.partial(_init_runs, spec), arrays, self._seeds)
        traced = jit_program(init.code, _call_program, ()).trace(init, arrays, self._seeds)
        self._states: State = traced.out_info
        arguments = arrays, self._states, np.int32(0), np.False_
        self.programs = init, trace_program(functools.partial(_advance_runs, spec), *arguments)
        self._compiled: dict[int, tuple[jax.stages.Compiled, ...]] = {}

    def compute_group_size(self, problem_count: int, available_bytes: int | None) -> int:
        """How many of these problems to run in one program, in groups of equal size.

        On an accelerator, a small generation takes the time of its kernel launches, so many
        problems take as long as one.
        """
        sharding, advance = self._states.spec.sharding, self.programs[1]
        if sharding.platform == "cpu" or sharding.mesh is not None or advance.calls_host:
            return 1
        max_bytes = min(_MAX_GROUP_BYTES, (available_bytes or math.inf) / 2)
        max_size = max(1, int(max_bytes // count_value_bytes(advance.code.jaxpr)))
        return math.ceil(problem_count / math.ceil(problem_count / max_size))

    def _compile(self, arrays: Arrays, size: int) -> tuple[jax.stages.Compiled, ...]:
        calls = (_call_program,) * 2 if size == 1 else (_init_group, _advance_group)
        init, advance = (
            jit_program(x.code, y, ()) for x, y in zip(self.programs, calls, strict=True)
        )
        init = init.trace(self.programs[0], arrays, self._seeds)
        advance = advance.trace(self.programs[1], arrays, init.out_info, np.int32(0), np.False_)
        # They are lowered here, because JAX's settings, such as float64, are local to a thread.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(advance.lower().compile)
            return init.lower().compile(_INIT_OPTIONS), future.result()

    def create_job(
        self,
        settings: list[Array],
        problems: Sequence[StackedProblem],
        group_size: int,
        available_bytes: int | None,
    ) -> Job[list[Trace] | None]:
        """A job that ends with each problem's trace. A short group is padded to `group_size`."""
        spec, first, sharding = self._spec, problems[0], self._states.spec.sharding
        padded = [each.arrays for each in problems] + [first.arrays] * (group_size - len(problems))
        arrays = settings, first.arrays if group_size == 1 else _stack_problems(padded)
        if group_size not in self._compiled:
            self._compiled[group_size] = self._compile(arrays, group_size)
        init, advance = self._compiled[group_size]
        is_small = sharding.platform == "cpu" and not self.programs[1].calls_host
        if (usage := advance.memory_analysis()) is not None:  # This counts the objective's too.
            working = usage.output_size_in_bytes + usage.temp_size_in_bytes
            memory = Memory(usage.argument_size_in_bytes, working, available_bytes)
            check_runs_fit(memory, first)
            is_small &= memory.total < _SMALL_BYTES  # XLA spreads a larger one over the cores.
        recorders = {i: x.create_recorder(range(x.run_count)) for i, x in enumerate(problems)}

        def iterate_steps(states: State) -> Iterator[list[Trace] | None]:
            active = dict(recorders)
            for call in _plan_calls(spec):
                count, flag = np.int32(call.end - call.start), np.bool(call.is_checkpoint)
                if sharding.mesh is not None:  # The compiler chose these shardings.
                    states = jax.device_put(states, advance.input_shardings[0][2])
                states, scores = advance(self.programs[1], arrays, states, count, flag)
                if spec.scores_every_generation or call.is_checkpoint:
                    scores = jax.device_get(scores)
                    for index, recorder in active.items():
                        select = operator.itemgetter(... if group_size == 1 else index)
                        own_scores = jax.tree.map(select, scores)
                        self._record_scores(recorder, problems[index], call, own_scores)
                else:
                    jax.block_until_ready(scores)  # Queued calls would delay an interrupt.
                if not (active := {i: x for i, x in active.items() if not x.is_finished}):
                    break
                yield None
            yield [recorder.build_trace() for recorder in recorders.values()]

        states = init(self.programs[0], arrays, np.array(first.seeds, np.uint32))
        return Job(iterate_steps(states), is_small)

    def _record_scores(
        self, recorder: TraceRecorder, problem: StackedProblem, call: _Call, scores: Any
    ) -> None:
        spec, (start, end, is_checkpoint) = self._spec, call
        counts = np.arange(start + 1, end + 1) * spec.candidate_count
        if spec.has_exact_scores:
            counts = np.arange(start * spec.candidate_count, counts[-1]) + 1
        if spec.scores_every_generation:
            scores = np.moveaxis(scores[: end - start], 0, -2).reshape(problem.run_count, -1)
            recorder.add_scores(counts, scores, is_checkpoint and not spec.has_exact_scores)
            return
        if spec.has_indicator:
            scores = _measure_runs(problem, self._states.spec.layout, scores)
        recorder.add_scores(counts[-1:], np.reshape(scores, (-1, 1)), keeps_last=True)


def _measure_runs(
    problem: StackedProblem, layout: ParameterLayout, arrays: SolutionArrays
) -> list[float]:
    """The indicator of each instance and seed."""
    return [
        measure_solutions(
            problem.instances[x[0]], layout, jax.tree.map(operator.itemgetter(x), arrays)
        )
        for x in np.ndindex(arrays.is_valid.shape[:-1])
    ]


def check_runs_fit(memory: Memory, problem: StackedProblem) -> None:
    """Raise `MemoryError` unless the memory of all the runs of one problem fits the device."""
    if not memory.fits:
        raise MemoryError(
            f"{len(problem.instances):,} instances × {len(problem.seeds):,} seeds run at once and "
            f"need {memory}. Use fewer seeds or instances in each call, or a smaller "
            "population_size."
        )


def _plan_calls(spec: BenchmarkSpec) -> Iterator[_Call]:
    """Exact scores count one by one, so the budget may end inside the last generation."""
    list_counts = (
        list_measurement_counts if spec.has_indicator and spec.has_optimum else checkpoints
    )
    ends = np.unique(list_counts(spec.budget) // spec.candidate_count).tolist()
    if spec.has_exact_scores:
        ends = [-(-spec.budget // spec.candidate_count)]
    start = 0
    for end in ends:
        while start < end:
            # The first calls are short, in case that generations are slow or targets are near.
            stop = min(end, start + min(spec.call_length, max(1, start)))
            yield _Call(start, stop, stop == end)
            start = stop


def _call_program(program: Program, *args: Any) -> Any:
    return program(*args)


def _init_group(program: Program, arrays: Arrays, seeds: Array) -> State:
    return jax.vmap(program, ((None, 0), None))(arrays, seeds)


def _advance_group(program: Program, *args: Any) -> Any:
    return jax.vmap(program, ((None, 0), 0, None, None))(*args)


@jax.jit
def _stack_problems(arrays: list[list[Array]]) -> list[Array]:
    return [jnp.stack(column) for column in zip(*arrays, strict=True)]


def _map_runs(spec: BenchmarkSpec, function: Callable[..., Any], arrays: Arrays, *each: Any) -> Any:
    """`function(optimizer, problem, *each)` for each run, on the axes of `run_shape`."""
    optimizer = Optimizer(**spec.optimizer.combine_arrays(arrays[0]))

    def map_seeds(arrays: list[Array], *each: Any) -> Any:
        problem = spec.problem.static_tree.combine_arrays(arrays)
        bound = bind_optimizer(optimizer, problem, spec.budget)
        if spec.seed_count > 1:
            return jax.vmap(functools.partial(function, bound, problem))(*each)
        # A second `vmap` takes half as long again to trace.
        return function(bound, problem, *each)

    return jax.vmap(map_seeds, (list(spec.problem.axes), *[0] * len(each)))(arrays[1], *each)


def _init_runs(spec: BenchmarkSpec, arrays: Arrays, seeds: Array) -> State:
    grid = jnp.meshgrid(jnp.arange(spec.instance_count, dtype=seeds.dtype), seeds, indexing="ij")
    return _map_runs(spec, init_run, arrays, *(x.reshape(spec.run_shape) for x in grid))


def _advance_runs(
    spec: BenchmarkSpec, arrays: Arrays, states: State, count: Array, is_checkpoint: Array
) -> tuple[State, Array | SolutionArrays]:
    """The states after `count` generations, and scores: of each generation, or of the last one.

    For an indicator, the last generation's solutions replace the scores.
    """

    def advance(optimizer: Optimizer, problem: ProblemInstance, state: State) -> Any:
        strategy = optimizer.get_strategy(state)
        state, scores = advance_run(strategy, problem, state, optimizer.chunk_size)
        if spec.has_exact_scores or not spec.scores_every_generation:
            return state, scores
        return state, score_best(optimizer, problem, state)[None]

    def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        states, scores = _map_runs(spec, advance, arrays, carry[0])
        if not spec.scores_every_generation:
            return states, carry[1]
        return states, lax.dynamic_update_index_in_dim(carry[1], scores, index, 0)

    shape = spec.run_shape
    if spec.scores_every_generation:
        shape = spec.call_length, *shape, spec.candidate_count if spec.has_exact_scores else 1
    states, scores = lax.fori_loop(0, count, step, (states, jnp.zeros(shape, float)))
    if spec.scores_every_generation:
        return states, scores
    if spec.has_indicator:
        return states, _map_runs(spec, collect_solutions, arrays, states)
    score_runs = functools.partial(_map_runs, spec, score_best, arrays, states)
    return states, lax.cond(is_checkpoint, score_runs, lambda: scores)
