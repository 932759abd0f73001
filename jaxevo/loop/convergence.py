"""The tests of `fitness_tolerance` and `parameter_tolerance`, and the reports that they read."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.core.contracts import Info, Scores, Strategy
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.distributions.numerics import subtract_scores
from jaxevo.evaluation.staleness import HOST_ULP_COUNT
from jaxevo.optimizers.search_distribution import compute_max_deviation

_SPREAD, _DEVIATION = "fitness_spread", "max_deviation"

# The generations over which the best fitness must be stable are 10 + 30 D / N, as for pycma's
# tolfun, but limited for large models.
_MIN_WINDOW, _EVALUATIONS_PER_GENE, _MAX_WINDOW = 10, 30, 200


class Tolerances(NamedTuple):
    """Each is negative if it is not set."""

    fitness: Any
    parameter: Any

    def add_reports(self, state: State, strategy: Strategy, scores: Scores, info: Info) -> Info:
        """`info` with what each tolerance measures. A run without one computes nothing."""
        reports = {}
        if self.fitness >= 0:
            reports[_SPREAD] = _compute_fitness_spread(state, scores.fitness)
        if self.parameter >= 0:
            reports[_DEVIATION] = compute_max_deviation(state, strategy)
        return {f"aux/{x}" if x in reports else x: value for x, value in info.items()} | reports


@jit_on_mesh
def _compute_fitness_spread(state: State, fitness: Array) -> Array:
    """From the best fitness to the median of the new candidates.

    The survivors would not do: they fill with copies of the best member while the steps are long.
    """
    size = len(state.fitness)
    median = jnp.sort(state.normalize_fitness(fitness[-size:]))[size // 2]
    return abs(subtract_scores(median, state.best.fitness))


class ConvergenceState(NamedTuple):
    """A compiled chunk carries it, so a run stops in the generation in which it converges."""

    fitness_tolerance: Any
    parameter_tolerance: Any
    reference_fitness: Any
    stable_count: Any  # generations with a best fitness within tolerance of `reference_fitness`
    fitness_spread: Any  # inf after a generation without a finite score, like the next
    max_deviation: Any

    @classmethod
    def create(cls, state: State, tolerances: Tolerances) -> "ConvergenceState | None":
        if max(tolerances) < 0:
            return None
        with np.errstate(over="ignore"):
            fitness, parameter, infinity = np.array([*tolerances, np.inf], state.fitness.dtype)
        return cls(fitness, parameter, infinity, np.int32(0), infinity, infinity)

    def update(self, state: State, is_outage: Array, info: Info) -> "ConvergenceState":
        """Account for one generation. Failures shrink the steps too, but are no convergence."""
        best = state.best.fitness
        is_valid = jnp.isfinite(best) & (info["failures"] < state.candidate_count) & ~is_outage
        is_stable = self._is_within_tolerance(subtract_scores(best, self.reference_fitness), best)

        def read_report(name: str, tolerance: Array) -> Array:
            value = jnp.asarray(info.get(name, jnp.inf), best.dtype)
            return jnp.where(is_valid & (tolerance >= 0), value, jnp.inf)

        return self._replace(
            reference_fitness=jnp.where(is_stable, self.reference_fitness, best),
            stable_count=jnp.where(is_stable, self.stable_count + is_valid.astype(jnp.int32), 0),
            fitness_spread=read_report(_SPREAD, self.fitness_tolerance),
            max_deviation=read_report(_DEVIATION, self.parameter_tolerance),
        )

    def has_fitness_converged(self, state: State) -> Any:
        extra = math.ceil(_EVALUATIONS_PER_GENE * state.spec.gene_count / len(state.fitness))
        is_stable = self.stable_count >= min(_MIN_WINDOW + extra, _MAX_WINDOW)
        return is_stable & self._is_within_tolerance(self.fitness_spread, self.reference_fitness)

    def have_parameters_converged(self) -> Any:
        return self.max_deviation <= self.parameter_tolerance

    def _is_within_tolerance(self, difference: Any, fitness: Any) -> Any:
        """A tolerance below the resolution of `fitness` is met at that resolution."""
        rounding = HOST_ULP_COUNT * float(np.finfo(fitness.dtype).eps) * abs(fitness)
        is_close = (abs(difference) <= self.fitness_tolerance) | (abs(difference) <= rounding)
        return is_close & (abs(difference) < math.inf)

    def to_json(self) -> list[Any]:
        return [value.item() for value in self]

    def restore_progress(self, saved: list[Any] | None) -> "ConvergenceState":
        """With the progress from `to_json`. That of the fitness holds only for its tolerance."""
        if saved is None:
            return self
        old = ConvergenceState(*(np.asarray(x, y.dtype) for x, y in zip(saved, self, strict=True)))
        kept = old if old.fitness_tolerance == self.fitness_tolerance else self
        tolerance = self.parameter_tolerance
        return kept._replace(parameter_tolerance=tolerance, max_deviation=old.max_deviation)
