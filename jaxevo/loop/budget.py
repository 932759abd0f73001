"""Keep `Constants.budget`, by which operators shrink their steps, at the planned evaluations."""

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxevo.loop.stopping import MAX_GENERATIONS

if TYPE_CHECKING:
    from jaxevo.loop.run_state import Run

_UPDATE_COUNT = 32  # at least, in a run that `seconds` limits
# With a limit on evaluations too, the rate is measured over this fraction of `seconds` first. So a
# run that ends long before `seconds` does not depend on timing.
_MEASUREMENT_FRACTION = 0.1


def update_budget(run: "Run", may_shrink: bool) -> None:
    """Set the budget from the stop criteria. A given state with a larger one keeps that."""
    planned, current = _get_planned_evaluations(run), float(run.state.constants.budget)
    if run.optimizer.budget is not None:
        _set_budget(run, float(np.asarray(run.optimizer.budget)))
    elif math.isfinite(planned) and (may_shrink or math.isinf(current) or planned > current):
        _set_budget(run, planned)


class ClockBudget:
    """Under `seconds`, the budget is the evaluations that the measured rate will reach in time."""

    def __init__(self, run: "Run") -> None:
        self._run, self._first_generation = run, run.generation
        self._is_active = math.isfinite(run.criteria.seconds) and run.optimizer.budget is None
        self._reference: tuple[float, int] | None = None  # seconds and generation after compiling
        self.update_interval = run.criteria.seconds / _UPDATE_COUNT if self._is_active else math.inf

    def estimate_generations(self) -> int:
        """The generations that fit in the remaining time, or `MAX_GENERATIONS` if unknown."""
        run, now = self._run, self._run.seconds
        if not self._is_active or run.generation == self._first_generation:
            return MAX_GENERATIONS
        self._reference = self._reference or (now, run.generation)
        elapsed, generation_count = now - self._reference[0], run.generation - self._reference[1]
        has_count_limit = math.isfinite(_get_planned_evaluations(run))
        if elapsed <= has_count_limit * _MEASUREMENT_FRACTION * run.criteria.seconds:
            return MAX_GENERATIONS
        remaining = generation_count * (run.criteria.seconds - now) / elapsed
        return int(np.clip(remaining, 1, MAX_GENERATIONS))

    def apply_estimate(self, generations_in_time: int) -> None:
        run = self._run
        if generations_in_time < MAX_GENERATIONS:
            reachable = run.evaluations + generations_in_time * run.state.candidate_count
            _set_budget(run, min(reachable, _get_planned_evaluations(run)))


def _get_planned_evaluations(run: "Run") -> float:
    by_generations = run.criteria.generations * run.state.candidate_count
    return run.first_evaluations + min(run.criteria.evaluations, by_generations)


def _set_budget(run: "Run", budget: float) -> None:
    array = jnp.full_like(run.state.constants.budget, np.float32(budget))
    run.state = run.state.replace_constants(budget=array)
