"""Decide whether `target` is reached. A score that may be due to noise is confirmed first."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxevo.core.members import derive_keys, get_elites
from jaxevo.evaluation.staleness import are_equal_up_to_rounding
from jaxevo.loop.stopping import MAX_GENERATIONS

if TYPE_CHECKING:
    from jaxevo.loop.run_state import Run

_REPEAT_COUNT = 3  # equal scores that show a host objective to be deterministic
_TEST_SIZES = (16, 32, 64)  # the numbers of draws at which the confidence bound is tested
_FALSE_ACCEPTANCE_RATE = 1e-4  # of one test
_MIN_DRAW_COUNT = 4  # where `evaluations` or an iterator does not allow the first test size
# After a rejection, the next test waits until the search has spent this many evaluations for each
# draw, and until the run is older by this fraction. That limits the cost and false positives.
_EVALUATIONS_PER_DRAW, _BACKOFF_FRACTION = 10, 0.05


class FitnessEstimate(NamedTuple):
    """The true fitness of the best member of one generation, to be minimised."""

    mean: float
    upper_bound: float
    generation: int


def is_target_reached(run: "Run") -> bool:
    if not run.is_noisy:
        return _is_best_on_target(run)
    if run.estimate is None or run.estimate.generation != run.generation:
        return False
    return run.estimate.upper_bound <= float(run.stopping.target)


def confirm_target(run: "Run") -> None:
    """If the best score is on target, test it on new draws. A rejection delays the next test."""
    if run.is_unavailable:
        return
    is_confirmed = run.estimate is not None and run.estimate.generation == run.generation
    if run.detects_noise and _is_best_on_target(run) and not is_confirmed:
        _check_determinism(run)
    if not run.is_noisy or not _is_best_on_target(run) or is_target_reached(run):
        return
    draws, evaluation_count = _draw_scores(run)
    run.count_evaluations(evaluation_count)
    if len(draws) >= _MIN_DRAW_COUNT:
        mean = float(np.mean(draws))
        run.estimate = FitnessEstimate(mean, _compute_upper_bound(draws), run.generation)
    if not is_target_reached(run):
        by_cost = _EVALUATIONS_PER_DRAW * evaluation_count / run.state.candidate_count
        delay = math.ceil(max(1, by_cost, _BACKOFF_FRACTION * run.generation))
        next_check = np.int32(min(run.generation + delay, MAX_GENERATIONS))
        run.stopping = run.stopping._replace(next_target_check=next_check)


def _is_best_on_target(run: "Run") -> bool:
    return bool(run.stopping.is_on_target(np.asarray(run.state.best.fitness), run.generation))


def _check_determinism(run: "Run") -> None:
    fitness = float(run.state.best.fitness)
    if (count := int(min(_REPEAT_COUNT, run.available_evaluations))) <= 0:
        return
    groups = [get_elites(run.state, 1)] * count
    scores = run.compute_scores(groups, derive_keys(run.state, 1)[0], ())
    run.count_evaluations(count)
    if are_equal_up_to_rounding(scores[np.isfinite(scores)], fitness):
        run.estimate = FitnessEstimate(fitness, fitness, run.generation)
    else:
        run.enable_rescoring()


def _draw_scores(run: "Run") -> tuple[list[float], int]:
    """The best member's finite scores until the outcome is clear, and the evaluations spent."""
    best, target = get_elites(run.state, 1), float(run.stopping.target)
    draws, evaluation_count = [], 0
    keys = derive_keys(run.state, _TEST_SIZES[-1])
    for index in range(int(min(len(keys), run.available_evaluations))):
        batches = run.batches.peek_unstacked(index + 1)
        if len(batches) <= index:
            break
        score = float(run.compute_scores([best], keys[index], batches[index])[0])
        evaluation_count += 1
        draws += [score] if math.isfinite(score) else []
        if evaluation_count >= _MIN_DRAW_COUNT and (not draws or np.mean(draws) > target):
            break
        if len(draws) in _TEST_SIZES and _compute_upper_bound(draws) <= target:
            break
    return draws, evaluation_count


def _compute_upper_bound(draws: list[float]) -> float:
    """A one-sided confidence bound on the mean, by Student's t distribution."""
    from scipy import special  # is slow to import

    quantile = special.stdtrit(len(draws) - 1, 1 - _FALSE_ACCEPTANCE_RATE)
    return float(np.mean(draws) + quantile * np.std(draws, ddof=1) / math.sqrt(len(draws)))
