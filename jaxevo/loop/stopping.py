"""The criteria that end a run."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common import validation
from jaxevo.core.contracts import Info
from jaxevo.core.state import State
from jaxevo.loop.convergence import ConvergenceState, Tolerances

MAX_GENERATIONS = 2**31 - 1  # the state counts them in 32 bits
MAX_ATTEMPTS = 8  # A member that fails this often, beside successes of others, is infeasible.

_OUTAGE_GENERATIONS, _OUTAGE_EVALUATIONS = 50, 500  # a permanent outage lasts at least both
_INFEASIBLE_START_FACTOR = 4  # before any finite score, the search may yet find a feasible region


class StopCriteria(NamedTuple):
    """The user's criteria, each infinite if omitted. `target` is to be minimised."""

    generations: float
    evaluations: float
    target: float
    patience: float
    seconds: float
    fitness_tolerance: float
    parameter_tolerance: float

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.fitness_tolerance, self.parameter_tolerance)

    @property
    def are_absent(self) -> bool:
        return all(map(math.isinf, self))


def parse_stop_criteria(arguments: dict[str, Any], maximize: bool) -> StopCriteria:
    def parse_count(name: str) -> float:
        value = arguments[name]
        return math.inf if value is None else validation.check_count(name, value, 1)

    def parse_number(name: str, minimum: float, sign: int, default: float) -> float:
        if arguments[name] is None:
            return default
        validation.check_number(name, arguments[name], minimum)
        return sign * float(arguments[name])

    generations, evaluations = parse_count("generations"), parse_count("evaluations")
    target = parse_number("target", -math.inf, -1 if maximize else 1, -math.inf)
    seconds = parse_number("seconds", 0, 1, math.inf)
    tolerances = (parse_number(name, 0, 1, -math.inf) for name in StopCriteria._fields[-2:])
    return StopCriteria(
        generations, evaluations, target, parse_count("patience"), seconds, *tolerances
    )


class EarlyStoppingState(NamedTuple):
    """The criteria that depend on scores. A compiled chunk carries them, so that it stops early."""

    target: Any
    next_target_check: Any  # the first generation whose best fitness is compared with `target`
    patience: Any
    lowest_fitness: Any  # the lowest best fitness so far
    improved_at: Any
    failure_streak: Any  # consecutive generations without a finite score
    failure_limit: Any
    convergence: ConvergenceState | None  # None without a tolerance
    violation: Any = None  # of the best member, if there are constraints

    @classmethod
    def create(cls, state: State, criteria: StopCriteria) -> "EarlyStoppingState":
        lowest_fitness, generation = np.array(state.best.fitness), int(state.generation)
        if state.spec.rescore:  # then the next generation replaces that score
            lowest_fitness[...] = np.inf
        with np.errstate(over="ignore"):
            rounded_target = np.asarray(criteria.target, lowest_fitness.dtype)
        return cls(
            target=rounded_target,
            next_target_check=np.int32(min(generation + state.spec.rescore, MAX_GENERATIONS)),
            patience=np.int32(min(criteria.patience, MAX_GENERATIONS)),
            lowest_fitness=lowest_fitness,
            improved_at=np.int32(generation),
            failure_streak=np.int32(0),
            failure_limit=np.int32(compute_failure_limit(state)),
            convergence=ConvergenceState.create(state, criteria.tolerances),
            violation=jax.tree.map(np.array, state.best.violation),
        )

    def update(self, state: State, is_outage: Array, info: Info) -> "EarlyStoppingState":
        """Account for one generation. One that failed entirely does not count for `patience`."""
        has_improved = state.best.fitness < self.lowest_fitness
        improved_at = self.improved_at + is_outage.astype(jnp.int32)
        if state.spec.reports_improvement:
            improved_at = jnp.where(info["improved"], state.generation, improved_at)
        if self.violation is not None:
            is_closer = state.best.violation < self.violation
            improved_at = jnp.where(is_closer, state.generation, improved_at)
        return self._replace(
            violation=state.best.violation,
            lowest_fitness=jnp.where(has_improved, state.best.fitness, self.lowest_fitness),
            improved_at=jnp.where(has_improved, state.generation, improved_at),
            failure_streak=jnp.where(is_outage, self.failure_streak + 1, 0),
            convergence=self.convergence and self.convergence.update(state, is_outage, info),
        )

    def is_on_target(self, best_fitness: Any, generation: Any) -> Any:
        return (best_fitness <= self.target) & (generation >= self.next_target_check)

    def is_patience_exceeded(self, generation: Any) -> Any:
        return generation - self.improved_at >= self.patience

    def has_failed(self, best_fitness: Any) -> Any:
        is_outage = (self.failure_streak >= self.failure_limit) & (best_fitness < math.inf)
        return is_outage | (self.failure_streak >= _INFEASIBLE_START_FACTOR * self.failure_limit)

    def should_stop(self, state: State) -> Array:
        convergence = self.convergence
        has_converged = convergence is not None and (
            convergence.has_fitness_converged(state) | convergence.have_parameters_converged()
        )
        return (
            self.is_on_target(state.best.fitness, state.generation)
            | has_converged
            | self.is_patience_exceeded(state.generation)
            | self.has_failed(state.best.score)
        )


def compute_failure_limit(state: State) -> int:
    """The number of consecutive failed generations after which an outage counts as permanent."""
    return max(_OUTAGE_GENERATIONS, math.ceil(_OUTAGE_EVALUATIONS / state.candidate_count))
