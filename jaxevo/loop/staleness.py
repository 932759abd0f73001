"""Detect that the objective has changed since a state was scored, and score it again."""

import enum
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.core.contracts import Members, Scores, Strategy
from jaxevo.core.members import get_elites
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.evaluation.staleness import (
    HOST_ULP_COUNT,
    PROGRAM_ULP_COUNT,
    are_equal_up_to_rounding,
    replace_scores,
)
from jaxevo.loop import stale_vectors
from jaxevo.loop.continuation import reset_adaptation
from jaxevo.loop.fingerprints import compute_checksum
from jaxevo.loop.run_state import Run
from jaxevo.loop.runner import ScoreSource
from jaxevo.loop.stopping import MAX_ATTEMPTS, compute_failure_limit

type Reference = dict[str, Any]  # scores of the elites, with their key and batch

# Matrix products on a GPU keep about three digits. Near an optimum of 0 the error is not relative
# to the score, so a fraction of the run's total improvement is allowed too.
_DEVICE_TOLERANCE, _IMPROVEMENT_TOLERANCE = 1e-2, 1e-4
_NON_FITNESS_COLUMNS = (
    *("generation", "evaluations", "diversity", "k1", "k2", "k3", "validation"),
    *("step_size", "diagonal_condition", "restarts", "max_deviation"),
)


class _Comparison(enum.Enum):
    EQUAL = enum.auto()
    ROUNDED = enum.auto()  # as by another device
    CHANGED = enum.auto()
    NOISY = enum.auto()  # the objective does not repeat its own scores
    UNKNOWN = enum.auto()  # the reference cannot be computed again
    UNAVAILABLE = enum.auto()  # every evaluation fails


# The comparisons that find no change in the fitness. A constraint may still have one.
_REPEATED = (_Comparison.EQUAL, _Comparison.ROUNDED, _Comparison.NOISY, _Comparison.UNKNOWN)


def compute_reference(run: Run) -> Reference:
    """Scores that the same objective must give again.

    Compiled scores are recomputed, by the program that will check them: another program rounds
    differently, and a chaotic objective amplifies that.
    """
    if (source := run.runner.get_best_source()) is not None:
        scores = [float(run.state.best.score)]
        vector = stale_vectors.get_stored_vector(run.state)
    else:
        source = _get_default_source(run)
        scores = run.compute_scores(run.get_reference_members(), *source.get_inputs()).tolist()
        vector = stale_vectors.compute_vector(run, source)
    checksum = compute_checksum(source.batch)
    fields = {"key": source.key, "generation": source.generation, "batch": checksum}
    return {"scores": scores, **fields} | ({} if vector is None else {"vector": vector.tolist()})


def check_checkpoint(
    run: Run, reference: Reference, has_other_data: bool, has_other_batches: bool
) -> bool | None:
    """Drop all that a restored run learned from scores which no longer hold.

    Returns whether the objective is the same, or None if that is unknown.
    """
    comparison, source = _Comparison.UNKNOWN, _find_source(run, reference)
    if source is not None:
        comparison = _compare_scores(run, reference["scores"], source)
        run.runner.set_best_source(source)
    if comparison is _Comparison.ROUNDED and (has_other_data or has_other_batches):
        comparison = _Comparison.CHANGED
    if comparison in _REPEATED and "vector" in reference:
        vector, source = np.array(reference["vector"]), source or _get_default_source(run)
        is_changed = stale_vectors.has_vector_changed(run, vector, source)
        comparison = _Comparison.CHANGED if is_changed else comparison
    is_unverified = comparison is _Comparison.UNKNOWN and has_other_batches
    stopping = run.stopping
    if not _update_scores(run, comparison, force=is_unverified):
        return None

    if comparison is _Comparison.CHANGED:
        subject = "The objective" + " or a constraint" * (run.state.spec.constraint_count > 0)
        emit_warning(f"{subject} has changed since the checkpoint, so the members are rescored.")
        run.history.clear_columns(set(run.history.get_columns()) - set(_NON_FITNESS_COLUMNS))
        run.state = reset_adaptation(run.state, run.optimizer.strategy)
    elif comparison is _Comparison.ROUNDED:
        run.stopping = run.stopping._replace(
            improved_at=stopping.improved_at, convergence=stopping.convergence
        )
    elif has_other_batches and run.get_remaining_generations() == 0:
        emit_warning(
            "batches differs from that of the checkpoint, whose run has reached its limit. The "
            "result was fitted to the earlier batches. For a new run, use another checkpoint_dir."
        )
    _check_validation(run)
    if comparison is _Comparison.CHANGED:
        return False
    is_same = comparison in (_Comparison.EQUAL, _Comparison.NOISY) and not has_other_batches
    return is_same or None


def check_given_state(run: Run) -> None:
    """Without rescoring, a score from another objective would never be replaced."""
    state, comparison = run.state, _Comparison.UNKNOWN
    if not state.strategy.is_evaluated:
        return
    if not state.spec.rescore and not run.is_noisy:
        comparison = _compare_scores(run, [float(state.best.score)], _get_default_source(run))
    if comparison in _REPEATED and (vector := stale_vectors.get_stored_vector(state)) is not None:
        is_changed = stale_vectors.has_vector_changed(run, vector, _get_default_source(run))
        comparison = _Comparison.CHANGED if is_changed else comparison
    _update_scores(run, comparison)


def _check_validation(run: Run) -> None:
    """A `validate` that fails, or that does not repeat its own score, counts as unchanged."""
    validated = run.validated_member
    if run.validate is None:
        run.validated_member = validated._replace(validation=math.inf)
    if math.isinf(run.validated_member.validation):
        return
    new = run.compute_validation(validated.member)
    is_same = math.isinf(new) or _are_close(run, new, validated.validation, "validation")
    if not is_same and _are_equal(run, new, run.compute_validation(validated.member)):
        emit_warning("validate has changed since the checkpoint, so its old scores are dropped.")
        run.history.clear_columns({"validation"})
        run.validated_member = validated._replace(validation=new, generation=run.generation)
    else:
        run.start = None  # It has competed under this `validate` already.


def _find_source(run: Run, reference: Reference) -> ScoreSource | None:
    """None if a loader without an index cannot give the reference's batch again."""
    source = ScoreSource(reference["key"], reference["generation"], ())
    if run.batches.has_index:
        return source._replace(batch=run.batches.get_batch(source.generation))
    for batch in (run.batches.first, run.batches.latest):
        if compute_checksum(batch) == reference["batch"]:
            return source._replace(batch=batch)
    return None


def _compare_scores(run: Run, saved_scores: list[float], source: ScoreSource) -> _Comparison:
    saved = np.array(saved_scores)
    if math.isinf(saved[0]):  # They were computed during an outage.
        return _Comparison.UNKNOWN
    groups = [get_elites(run.state, 1)] if len(saved) == 1 else run.get_reference_members()
    if (evaluated := _score_with_retries(run, groups, source)) is None:
        return _Comparison.UNAVAILABLE
    scores = run.state.apply_sign(evaluated.fitness)
    if not math.isfinite(scores[0]):
        return _Comparison.CHANGED
    is_known = np.isfinite(saved) & np.isfinite(scores)
    if _are_equal(run, scores[is_known], saved[is_known]):
        return _Comparison.EQUAL
    if run.runner.calls_host:
        repeated = _score_with_retries(run, groups, source)
        if repeated is None or not _are_equal(run, evaluated.fitness[0], repeated.fitness[0]):
            return _Comparison.UNAVAILABLE if repeated is None else _Comparison.NOISY
    is_close = _are_close(run, scores[is_known], saved[is_known], "best_fitness")
    return _Comparison.ROUNDED if is_close else _Comparison.CHANGED


def _score_with_retries(run: Run, groups: list[Members], source: ScoreSource) -> Scores | None:
    """Scores, of which the first fails only if that member is infeasible. None in an outage."""
    population = [run.state.population]
    attempt_count = compute_failure_limit(run.state) if run.runner.calls_host else 1
    attempts_left = min(attempt_count, MAX_ATTEMPTS)
    for _ in range(attempt_count):
        scores = run.evaluate_groups(groups, *source.get_inputs())
        if math.isfinite(scores.fitness[0]):
            return scores
        attempts_left -= np.isfinite(run.compute_scores(population, *source.get_inputs())).any()
        if not attempts_left:
            return scores
    return None


def _update_scores(run: Run, comparison: _Comparison, force: bool = False) -> bool:
    """Replace stale scores. In an outage it marks the run as failed instead, and returns False."""
    if comparison is _Comparison.NOISY and run.detects_noise:
        run.enable_rescoring()
    is_stale = force or comparison is _Comparison.CHANGED
    # New scores would empty a set of solutions, which another device's rounding does not justify.
    is_stale |= comparison is _Comparison.ROUNDED and not run.optimizer.strategy.has_solutions
    if comparison is _Comparison.UNAVAILABLE or (is_stale and not _rescore_members(run)):
        emit_warning("The objective fails for every member, so the run stops. Its state is kept.")
        run.is_unavailable = True
    elif comparison is _Comparison.CHANGED and run.runner.has_aux:
        best = run.state.best._replace(aux=jnp.full_like(run.state.best.aux, jnp.nan))
        run.state = run.state.replace_strategy(best=best)
    return not run.is_unavailable


def _rescore_members(run: Run) -> bool:
    """Score the population, the best member and the validated one, and restart `patience`."""
    source, validated = _get_default_source(run), run.validated_member
    elites = _score_with_retries(run, run.get_reference_members(), source)
    if elites is None:
        return False
    scores = run.evaluate_groups([run.state.population], *source.get_inputs())
    best_scores = jax.tree.map(lambda array: array[:1], elites)
    run.state = _replace_scores(run.state, run.optimizer.strategy, scores, best_scores)
    run.runner.set_best_source(source)
    run.reset_progress()
    fitness = float(run.get_feasible_fitness(elites)[-1])
    if math.isfinite(validated.validation) and math.isfinite(fitness):
        run.validated_member = validated._replace(fitness=fitness)
    return True


@jit_on_mesh
def _replace_scores(state: State, strategy: Strategy, *scores: Scores) -> State:
    return replace_scores(state, strategy, *map(state.normalize_scores, scores))


def _get_default_source(run: Run) -> ScoreSource:
    return ScoreSource([0, 0], 0, run.batches.get_batch(0))


def _are_equal(run: Run, scores: Any, others: Any) -> bool:
    ulp_count = PROGRAM_ULP_COUNT if run.runner.is_compiled else HOST_ULP_COUNT
    return are_equal_up_to_rounding(scores, others, ulp_count)


def _are_close(run: Run, scores: Any, others: Any, column_name: str) -> bool:
    """Whether another device's rounding explains the difference."""
    column = run.history.get_columns().get(column_name, np.zeros(0))
    known = column[np.isfinite(column)]
    allowance = _IMPROVEMENT_TOLERANCE * float(np.ptp(known)) if known.size else 0
    return bool(np.allclose(scores, others, rtol=_DEVICE_TOLERANCE, atol=allowance))


def emit_warning(message: str) -> None:
    """Warn on process 0 only."""
    if not jax.process_index():
        warnings.warn(message, RuntimeWarning, stacklevel=2)
