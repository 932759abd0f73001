"""One optimizer on one problem: its validation, its fingerprints, and the job that runs it."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.benchmarking.cores import Job
from jaxevo.benchmarking.evosax_adapter import EvosaxOptimizer, EvosaxStrategy, is_evosax_class
from jaxevo.benchmarking.fingerprints import compute_fingerprint
from jaxevo.benchmarking.host_optimizers import HostOptimizer
from jaxevo.benchmarking.host_runs import HOST_EVALUATOR, HostPrograms, run_on_host
from jaxevo.benchmarking.problem import ProblemInstance, StackedProblem
from jaxevo.benchmarking.programs import (
    Arrays,
    BatchedPrograms,
    BenchmarkSpec,
    check_runs_fit,
    create_spec,
)
from jaxevo.benchmarking.runs import Fingerprints, Runs, checkpoints
from jaxevo.benchmarking.searches import bind_optimizer
from jaxevo.benchmarking.study import Entry, Study
from jaxevo.benchmarking.traces import Trace
from jaxevo.common.jaxprs import trace_program
from jaxevo.common.pytrees import StaticTree
from jaxevo.core.domains import TypedLeaf, has_typed_leaves
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.core.state import State
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.evaluation.objective import call_objective
from jaxevo.optimizers.memory import Memory, compute_memory
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.pareto import parse_directions
from jaxevo.strategies.pareto import ParetoStrategy
from jaxevo.strategies.surrogate import SurrogateStrategy


def read_optimizer(label: str, value: Any) -> Optimizer | HostOptimizer:
    if is_evosax_class(value):
        value = EvosaxOptimizer(value)
    if isinstance(value, EvosaxOptimizer):
        return value.create_optimizer()
    if not isinstance(value, Optimizer | HostOptimizer):
        raise TypeError(
            f"Optimizer {label!r} must be built, as in jaxevo.adaptive(), or be the class of an "
            "evosax algorithm, a partial of one, or a jaxevo.benchmarking.HostOptimizer."
        )
    return value


class Cache(dict[Any, Any]):
    """What the pairs of one call of `bench` share. The next call may see changed globals."""

    def get_or_create(self, key: Any, create: Any, *args: Any) -> Any:
        if key not in self:
            self[key] = create(*args)
        return self[key]


@dataclasses.dataclass(eq=False)
class Pair:
    """It validates on construction, which traces only the optimizer's `init`."""

    label: str
    optimizer: Optimizer | HostOptimizer
    problem: StackedProblem
    cache: Cache
    _entry: Entry | None = None

    def __post_init__(self) -> None:
        label, name, problem = self.label, self.problem.name, self.problem
        optimizer = self.optimizer if isinstance(self.optimizer, Optimizer) else HOST_EVALUATOR
        if optimizer.maximize not in (None, problem.first.maximize):
            raise ValueError(f"Optimizer {label!r} and problem {name!r} disagree on maximize.")
        if reason := _explain_mismatch(optimizer, problem.first):
            raise ValueError(f"Optimizer {label!r} cannot run on problem {name!r}: {reason}.")
        instances = map(ProblemInstance.create, problem.instances)
        self._state, *_ = [self._check_init(optimizer, each) for each in instances]
        if (size := self._state.candidate_count) > problem.budget:
            raise ValueError(
                f"One generation of {label!r} takes {size} evaluations, and {name!r} allows "
                f"{problem.budget}."
            )
        # The frozen arrays of the model are in each run's state, so they count for each.
        state, working, self._available_bytes = compute_memory(self._state, optimizer.chunk_size)
        if optimizer is not HOST_EVALUATOR:
            totals = problem.run_count * state, problem.run_count * working
            check_runs_fit(Memory(*totals, self._available_bytes), problem)

    def _check_init(self, optimizer: Optimizer, problem: ProblemInstance) -> State:
        """The shapes of a run's state. Instances with the same start and bounds share the check."""

        def init_state() -> State:
            key, bound = jax.random.key(0), bind_optimizer(optimizer, problem, self.problem.budget)
            return bound.init(key, problem.sample_start(key), constraints=problem.constraints)

        objects = optimizer, problem.params, problem.lower, problem.upper, problem.constraints
        key = *map(id, objects), problem.dimension, problem.is_noisy, problem.maximize
        key += tuple(problem.directions or ())
        return self.cache.get_or_create(key, jax.eval_shape, init_state)

    @functools.cached_property
    def _spec_and_arrays(self) -> tuple[BenchmarkSpec, Arrays]:
        assert isinstance(self.optimizer, Optimizer)
        return create_spec(self.optimizer, self.problem, self._state.candidate_count)

    def _get_programs(self) -> tuple[BatchedPrograms, list[Array]]:
        """The programs, and the optimizer's arrays."""
        spec, arrays = self._spec_and_arrays
        return self.cache.get_or_create(spec, BatchedPrograms, spec, arrays), arrays[0]

    @property
    def group_key(self) -> Hashable:
        """Equal for the pairs of one optimizer that may run in one program."""
        return self._spec_and_arrays[0] if isinstance(self.optimizer, Optimizer) else self

    def compute_group_size(self, pair_count: int) -> int:
        """The size of the groups in which `pair_count` pairs with this one's key run."""
        if pair_count == 1:
            return 1
        return self._get_programs()[0].compute_group_size(pair_count, self._available_bytes)

    def compute_entry(self) -> Entry:
        """Its fingerprints cover the traced programs and all arrays. They are computed once."""
        if self._entry is not None:
            return self._entry
        name, get_or_create = self.problem.name, self.cache.get_or_create
        problem = get_or_create(("problem", name), self._compute_problem_fingerprint)
        if isinstance(self.optimizer, Optimizer):
            programs, settings = self._get_programs()
            optimizer = get_or_create(programs, compute_fingerprint, *programs.programs), settings
        else:
            optimizer = get_or_create(self.optimizer, compute_fingerprint, self.optimizer.create)
        fingerprint = compute_fingerprint(self.label, name, problem, optimizer)
        self._entry = Entry(self.label, name, problem, fingerprint)
        return self._entry

    def _compute_problem_fingerprint(self) -> str:
        problem, first = self.problem, self.problem.first
        tree, arrays = problem.layout.static_tree, problem.get_instance_arrays(0)
        key = "start", tree, *map(jax.typeof, arrays)
        program = self.cache.get_or_create(
            key, trace_program, functools.partial(_score_start, tree), arrays
        )
        # Bounds and a start that are Python numbers are in neither the program nor the arrays.
        values = [jax.tree.leaves(x) for x in (first.lower, first.upper, first.params)]
        numbers = [[*map(_describe_static_leaf, leaves)] for leaves in values]
        labels = problem.optima, problem.instance_numbers, problem.instances[0].bbob_function
        if first.has_indicator:
            labels += first.directions, [each.indicator for each in problem.instances]
        limits = problem.seeds, problem.budget, problem.last_target
        return compute_fingerprint(program, problem.arrays, numbers, first.maximize, labels, limits)

    def create_job(
        self, group: Sequence["Pair"], group_size: int, study: Study | None
    ) -> Job[list[Trace] | None]:
        """A job that ends with a trace for each pair in `group`, of which this is the first."""
        if isinstance(self.optimizer, HostOptimizer):
            return Job(self._iterate_host_runs(self.optimizer, study), is_small=False)
        (programs, settings), problems = self._get_programs(), [each.problem for each in group]
        return programs.create_job(settings, problems, group_size, self._available_bytes)

    def _iterate_host_runs(
        self, optimizer: HostOptimizer, study: Study | None
    ) -> Iterator[list[Trace] | None]:
        key = self.problem.layout.static_tree, self.problem.budget
        programs, traces = self.cache.get_or_create(key, HostPrograms, *key), []
        for run in range(self.problem.run_count):
            if (trace := study and study.read_part(self.compute_entry(), run)) is None:
                trace = run_on_host(optimizer, programs, self.problem, run)
                if study is not None:
                    study.write_part(self.compute_entry(), run, trace)
            traces.append(trace)
        yield [Trace.concatenate(traces)]

    def create_runs(self, trace: Trace, seconds: float) -> Runs:
        problem, first, entry = self.problem, self.problem.instances[0], self._entry
        counts, scores = trace.sample_scores(checkpoints(problem.budget))
        return Runs(
            self.label,
            problem.name,
            problem.seeds,
            counts,
            scores.reshape(len(problem.instances), len(problem.seeds), -1),
            problem.optima,
            problem.maximize,
            seconds,
            problem.instance_numbers,
            trace,
            sum(leaf.real.size for leaf in self._state.spec.layout.searched),
            first.bbob_function,
            problem.float32_error,
            entry and Fingerprints(entry.problem_fingerprint, entry.fingerprint),
            None if first.indicator is None else str(first.indicator.name),
        )


def _explain_mismatch(optimizer: Optimizer, problem: ProblemInstance) -> str | None:
    """Why the optimizer cannot run on the problem, if it cannot."""
    strategy, signs = optimizer.strategy, optimizer.strategy.get_objective_signs()
    if problem.directions is None and signs is not None:
        return "pareto needs a vector objective, and the problem has no directions"
    if problem.directions is not None:
        if signs is None:
            return "the problem has several objectives, which only jaxevo.pareto searches"
        if not isinstance(strategy, ParetoStrategy) and signs != parse_directions(
            problem.directions
        ):
            return "they disagree on directions"
    if optimizer is HOST_EVALUATOR or isinstance(strategy, EvosaxStrategy):
        if parse_constraints(problem.constraints) is not None:
            return "the problem has constraints, and evosax and host optimizers get only a fitness"
        if has_typed_leaves(problem.params):
            return "params has typed leaves, and evosax and host optimizers search only floats"
    if problem.is_noisy and (problem.has_indicator or strategy.has_solutions):
        return "the objective is noisy, so a set of solutions would keep its luckiest draws"
    if problem.is_noisy and isinstance(strategy, SurrogateStrategy):
        return "the objective is noisy, and surrogate=True needs a fixed one"
    return None


def _describe_static_leaf(leaf: Any) -> Any:
    if isinstance(leaf, TypedLeaf):
        return [repr(leaf), leaf.initial.tolist()]
    return leaf if isinstance(leaf, int | float | complex) else None


def _score_start(static_tree: StaticTree, arrays: list[Any]) -> Any:
    """Call every function of a problem instance, so that one trace identifies them all."""
    instance, key = static_tree.combine_arrays(arrays), jax.random.key(0)
    params = instance.sample_start(key)
    layout = infer_layout(params)  # It converts a start of Python numbers as `init` does.
    params = layout.combine_params(*jax.tree.map(jnp.asarray, layout.partition_params(params)))
    validation = instance.validate and instance.validate(params)
    constraints = parse_constraints(instance.constraints)
    score = call_objective(instance.objective, params, instance.args, key)
    return score, validation, constraints and constraints(params)
