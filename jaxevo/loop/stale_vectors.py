"""Detect a change that the fitness does not show: in another objective, or in a constraint.

A vector is the objectives and then the constraints of the member with the lowest stored fitness.
"""

import numpy as np

from jaxevo.core.members import select_member
from jaxevo.core.state import State
from jaxevo.evaluation.staleness import PROGRAM_ULP_COUNT, are_equal_up_to_rounding
from jaxevo.loop.run_state import Run
from jaxevo.loop.runner import ScoreSource


def _get_stored_rows(state: State) -> np.ndarray | None:
    fields = [x for x in (state.strategy.objectives, state.strategy.constraints) if x is not None]
    return np.concatenate(fields, 1, dtype=float) if fields else None


def _find_member(state: State) -> np.intp:
    return np.argmin(np.asarray(state.fitness))


def get_stored_vector(state: State) -> np.ndarray | None:
    rows = _get_stored_rows(state)
    return None if rows is None else rows[_find_member(state)]


def compute_vector(run: Run, source: ScoreSource) -> np.ndarray | None:
    """`get_stored_vector`, but by a new evaluation."""
    state, stored = run.state, run.state.strategy
    if stored.objectives is None and stored.constraints is None:
        return None
    member = select_member(state, state.population, _find_member(state))
    scores = run.evaluate_groups([member], *source.get_inputs())
    fields = [] if stored.objectives is None else [state.apply_signs(scores.objectives)]
    fields += [] if stored.constraints is None else [scores.constraints]
    return np.concatenate(fields, 1, dtype=float)[0]


def has_vector_changed(run: Run, saved: np.ndarray, source: ScoreSource) -> bool:
    new, rows = compute_vector(run, source), _get_stored_rows(run.state)
    if new is None or rows is None:
        return False
    is_known = np.isfinite(saved) & np.isfinite(new)
    saved, new = saved[is_known], new[is_known]
    if not run.runner.is_compiled:
        return not are_equal_up_to_rounding(new, saved)
    # Another program rounds differently. An active constraint is a difference near 0, so its own
    # magnitude says nothing about its error.
    magnitudes = np.max(abs(rows), 0, where=np.isfinite(rows), initial=0)
    is_constraint = np.arange(len(magnitudes)) >= len(magnitudes) - run.state.spec.constraint_count
    magnitudes = np.maximum(magnitudes, is_constraint)[is_known]
    tolerance = PROGRAM_ULP_COUNT * float(np.finfo(run.state.fitness.dtype).eps)
    return bool(np.any(abs(new - saved) > tolerance * magnitudes))
