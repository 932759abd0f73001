"""A benchmark problem, and the stacking of its instances into the arguments of one program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.benchmarking.runs import ErrorBound, compute_gaps
from jaxevo.benchmarking.set_measures import Indicator, check_indicator, create_indicators
from jaxevo.benchmarking.traces import TraceRecorder
from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.observations import has_running_statistics
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.evaluation.objective import Objective, find_key_position
from jaxevo.optimizers.pareto import Direction

# The terms of an `ErrorBound` on `bbob_gap` in float32: several times the largest that were seen
# along runs of CMA-ES. The second is for functions in which terms cancel near an optimum.
_BBOB_RELATIVE_ERROR, _BBOB_ROOT_ERRORS = 5e-3, {13: 3e-5, 14: 2e-6, 16: 1e-3, 20: 2e-5}


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """One instance of a problem.

    Attributes:
        objective: `objective(params, *args)`, with a `key` parameter if it is noisy.
        params: The initial parameters of every run.
        dimension: In place of `params`: each run starts at its own uniform point in the bounds.
        args: Passed on to the objective. Instances may differ in any array here.
        lower: With `upper`, replaces the optimizer's own bound unless it is None.
        upper: Likewise.
        optimum: The best value, if it is known. Targets are gaps to it.
        maximize: Whether higher is better.
        validate: `validate(params)` scores the best member for the record, in place of the
            objective. Use it for a noisy objective, whose best score is biased.
        evaluations: This problem's budget where `bench` is given no `evaluations`.
        instance: The number that reports give this instance. By default, its index in the list.
        bbob_function: COCO's number of the objective, if it is a BBOB function. Such a problem
            is exported for `cocopp`.
        constraints: As for `minimize`. Only a feasible point has a score, or reaches a target.
        directions: "min" or "max" for each entry of a vector objective. They replace those that
            `pareto` was built with.
        indicator: Scores a run's set of solutions for the record, such as a `Hypervolume`. It has
            its own direction and optimum.
    """

    objective: Objective
    params: PyTree = None
    _: dataclasses.KW_ONLY
    dimension: int | None = None
    args: Sequence[Any] = ()
    lower: PyTree = None
    upper: PyTree = None
    optimum: float | None = None
    maximize: bool = False
    validate: Callable[[PyTree], Any] | None = None
    evaluations: int | None = None
    instance: int | None = None
    bbob_function: int | None = None
    constraints: Any = None
    directions: Sequence[Direction] | None = None
    indicator: Indicator | None = None

    def __post_init__(self) -> None:
        if not callable(self.objective):
            raise TypeError(f"objective must be a function, but it is {self.objective!r}.")
        if not isinstance(self.args, tuple | list):
            raise TypeError("args must be a tuple: write args=(data,).")
        validation.check_choice("maximize", self.maximize, (True, False))
        if self.optimum is not None and not np.isfinite(self.optimum):
            raise ValueError(f"optimum must be a finite number or None, but it is {self.optimum}.")
        if self.instance is not None:
            validation.check_count("instance", self.instance, 0)
        if self.bbob_function is not None:
            validation.check_integer("bbob_function", self.bbob_function, 1, 24)
            if self.optimum is None or self.maximize:
                raise ValueError("A problem with bbob_function needs an optimum, and is minimized.")
        if self.params is None:
            bounds = (self.lower, self.upper)
            if self.dimension is None or any(b is None or np.isinf(b).any() for b in bounds):
                raise ValueError("A problem needs params, or a dimension and two finite bounds.")
            validation.check_count("dimension", self.dimension)
        parse_constraints(self.constraints)
        check_indicator(self.indicator, self.directions)
        if self.directions is not None and self.maximize:
            raise ValueError('maximize cannot go with directions. Write "max" in directions.')
        for name in ("optimum", "validate") if self.has_indicator else ():
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is for one best score, so it cannot go with indicator.")

    @classmethod
    def from_attributes(cls, value: Any, indicator: str | None = None) -> Self:
        """The problem that `bench` makes of a built-in one, or of any object with these fields.

        Args:
            value: Such as `jaxevo.problems.zdt(1)`.
            indicator: Selects "hypervolume", "IGD+" or "peak ratio", if `value` defines it.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        if not isinstance(fields.get("instance"), int | np.integer):
            fields.pop("instance", None)  # Another library may use this name for data.
        known = create_indicators(value)
        if indicator is not None and indicator not in known:
            raise ValueError(f"indicator is {indicator!r}, but the problem has only {[*known]}.")
        if known and (indicator or fields.get("indicator") is None):
            fields |= {"indicator": known[indicator or next(iter(known))], "optimum": None}
        if "objective" in fields and fields.keys() & {"maximize", "directions"}:
            return cls(**fields)
        if callable(value) and "dimension" in fields:
            return cls(value, **fields)
        raise TypeError(
            "A problem must define a start and a direction: "
            "wrap it as jaxevo.benchmarking.Problem(objective, params, maximize=...)."
        )

    @property
    def has_indicator(self) -> bool:
        return self.indicator is not None

    @property
    def recorded_optimum(self) -> float | None:
        """The best value of the score that a run records."""
        return self.optimum if self.indicator is None else self.indicator.optimum


class ProblemInstance(NamedTuple):
    """The part of a problem that goes into the compiled program."""

    objective: Objective
    params: PyTree
    dimension: int | None
    args: Sequence[Any]
    lower: PyTree
    upper: PyTree
    maximize: bool
    validate: Callable[[PyTree], Any] | None
    constraints: Any
    directions: Sequence[Direction] | None
    has_indicator: bool

    @classmethod
    def create(cls, problem: Problem) -> Self:
        return cls(*(getattr(problem, name) for name in cls._fields))

    @property
    def is_noisy(self) -> bool:
        """Whether a point's score varies, with a key or with the model's running statistics."""
        has_key = find_key_position(self.objective, len(self.args)) is not None
        return has_key or has_running_statistics(self.params)

    @property
    def has_exact_scores(self) -> bool:
        """Whether each evaluation gives its point's final score, so that it can reach a target."""
        return self.validate is None and not self.is_noisy and not self.has_indicator

    def sample_start(self, key: Array) -> PyTree:
        if self.params is not None:
            return self.params
        lower, upper = (jnp.asarray(bound, float) for bound in (self.lower, self.upper))
        unit = jax.random.uniform(key, (self.dimension or 0,), float)
        return lower * (1 - unit) + upper * unit


class StackLayout(NamedTuple):
    """The static part of stacked instances: with the shapes, it identifies the program."""

    static_tree: pytrees.StaticTree
    axes: tuple[int | None, ...]  # for each array: 0 if it is stacked, None if it is shared


def read_instances(name: str, value: Any) -> list[Problem]:
    """The instances of a problem, from one or a list of them."""
    is_list = isinstance(value, list | tuple) and not hasattr(value, "objective")
    instances = [_to_problem(name, each) for each in (value if is_list else [value])]
    if not instances:
        raise ValueError(f"Problem {name!r} has no instances.")
    if len({(each.evaluations, each.recorded_optimum is None) for each in instances}) > 1:
        raise ValueError(
            f"The instances of {name!r} must have the same evaluations, and all an optimum or none."
        )
    if len({each.bbob_function for each in instances}) > 1:
        raise ValueError(f"The instances of {name!r} must have the same bbob_function.")
    if len({x.indicator and (x.indicator.name, x.indicator.maximize) for x in instances}) > 1:
        raise ValueError(f"The instances of {name!r} must have the same kind of indicator.")
    return instances


def _to_problem(name: str, value: Any) -> Problem:
    if isinstance(value, Problem):
        return value
    if hasattr(value, "batches"):
        raise TypeError(
            f"Problem {name!r} has batches, which bench does not load. "
            "Give a Problem whose objective draws its own from args, with a key."
        )
    try:
        return Problem.from_attributes(value)
    except (TypeError, ValueError) as error:
        error.add_note(f"This is problem {name!r}.")
        raise


def stack_instances(name: str, instances: Sequence[Problem]) -> tuple[list[Array], StackLayout]:
    """The instances' arrays on a leading axis. One that they all share is kept once, without it."""
    parts = (pytrees.partition_tree(ProblemInstance.create(each)) for each in instances)
    arrays, static_trees = zip(*parts, strict=True)
    if len(set(static_trees)) > 1 or len({tuple(a.shape for a in each) for each in arrays}) > 1:
        raise ValueError(
            f"The instances of {name!r} may differ only in the values of arrays. "
            "Give them one objective and put what differs in args, or make them separate problems."
        )
    columns = list(zip(*arrays, strict=True))
    axes = tuple(None if all(a is column[0] for a in column) else 0 for column in columns)
    pairs = zip(columns, axes, strict=True)
    stacked = [column[0] if axis is None else _stack_arrays(column) for column, axis in pairs]
    return jax.device_put(stacked), StackLayout(static_trees[0], axes)


def _stack_arrays(arrays: Sequence[Any]) -> Any:
    """NumPy stacks its own arrays, which saves compiling a program for each shape."""
    return (jnp if any(isinstance(each, jax.Array) for each in arrays) else np).stack(arrays)


class StackedProblem(NamedTuple):
    """All that the runs on one problem have in common, whichever optimizer makes them."""

    name: str
    instances: list[Problem]
    arrays: list[Array]
    layout: StackLayout
    seeds: tuple[int, ...]
    budget: int
    last_target: float
    float32_error: ErrorBound | None  # keeps a run from a target that COCO would not credit

    @classmethod
    def create(
        cls,
        name: str,
        instances: list[Problem],
        seeds: tuple[int, ...],
        budget: int,
        last_target: float,
    ) -> Self:
        dtypes = [array.dtype for array in pytrees.get_arrays(instances[0].params)]
        is_double = jax.dtypes.canonicalize_dtype(float) == np.float64 and np.float32 not in dtypes
        function, error = instances[0].bbob_function, None
        if function is not None and not is_double:
            error = _BBOB_RELATIVE_ERROR, _BBOB_ROOT_ERRORS.get(function, 0.0)
        arrays, layout = stack_instances(name, instances)
        return cls(name, instances, arrays, layout, seeds, budget, last_target, error)

    @property
    def first(self) -> ProblemInstance:
        return ProblemInstance.create(self.instances[0])

    @property
    def optima(self) -> np.ndarray | None:
        if self.instances[0].recorded_optimum is None:
            return None
        return np.array([each.recorded_optimum for each in self.instances], float)

    @property
    def maximize(self) -> bool:
        """The direction of the score that a run records."""
        return bool((self.instances[0].indicator or self.instances[0]).maximize)

    @property
    def instance_numbers(self) -> tuple[int, ...]:
        numbers = (each.instance for each in self.instances)
        return tuple(index if x is None else int(x) for index, x in enumerate(numbers))

    @property
    def run_count(self) -> int:
        return len(self.instances) * len(self.seeds)

    def get_instance_arrays(self, index: int) -> list[Array]:
        pairs = zip(self.arrays, self.layout.axes, strict=True)
        return [array if axis is None else array[index] for array, axis in pairs]

    def create_recorder(self, runs: range) -> TraceRecorder:
        """A recorder for these indices among instances × seeds."""
        optima, maximize, error = self.optima, self.maximize, self.float32_error

        def reaches_last_target(indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
            if optima is None:
                return np.zeros(scores.shape, bool)
            optimum = optima[(runs.start + indices) // len(self.seeds)]
            return compute_gaps(optimum, maximize, scores, error) <= self.last_target

        return TraceRecorder(len(runs), self.budget, maximize, reaches_last_target)
