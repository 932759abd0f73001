"""Drive a run in chunks, with validation, callbacks, saves and signals between them."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from signal import SIGINT, SIGTERM
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxevo.core.members import copy_state
from jaxevo.evaluation.host_calls import DeadlineExceeded
from jaxevo.loop.budget import ClockBudget
from jaxevo.loop.progress import Progress, ProgressUpdate
from jaxevo.loop.result import Result, StopReason
from jaxevo.loop.run_state import Run
from jaxevo.loop.signals import RunInterrupted, SignalHandler
from jaxevo.loop.staleness import emit_warning
from jaxevo.loop.target import confirm_target
from jaxevo.optimizers.solutions import find_solutions

if TYPE_CHECKING:
    from jaxevo.loop.checkpointing import Checkpointer

_CHUNK_SECONDS = 0.5  # the maximum latency of Ctrl-C and `seconds`, if a generation is shorter
_SIGNAL_REASONS: dict[int, StopReason] = {SIGINT: "interrupted", SIGTERM: "terminated"}


def drive_run(
    run: Run,
    callback: Callable[[Result], Any] | None,
    every: int,
    checkpointer: "Checkpointer | None",
    signals: SignalHandler,
    update_progress: ProgressUpdate | None,
) -> Result:
    """Run until a stop criterion or a signal, and return the result."""
    periods = [every] if run.validate or callback else []
    periods += [checkpointer.every] if checkpointer and checkpointer.every else []

    def run_chunks() -> StopReason:
        chunk_length, clock, timeout = 1, ClockBudget(run), run.criteria.seconds
        is_validation_due = run.generation % every == 0 and run.generation > run.validated_at
        run.validate_start()
        while True:
            confirm_target(run)
            is_cancelled = is_validation_due and _validate_and_call_back(run, callback, signals)
            if update_progress:
                history, fraction = run.history.get_columns(), _get_completed_fraction(run)
                update_progress(Progress(history, fraction, _format_caption(run)))
            is_timed_out = run.seconds >= timeout and run.generation > run.first_generation
            is_save_due = bool(checkpointer and checkpointer.is_due())
            flags = signals.received, is_cancelled, is_timed_out, is_save_due
            maxima = _reduce_max(*flags, -chunk_length, -clock.estimate_generations())
            received, is_cancelled, is_timed_out, is_save_due = maxima[:4]
            shared_length, generations_in_time = -maxima[4], -maxima[5]
            signals.received = max(signals.received, received)
            if reason := _SIGNAL_REASONS.get(received) or run.get_stop_reason():
                return reason
            if is_cancelled or is_timed_out:
                return "callback" if is_cancelled else "seconds"
            if checkpointer and is_save_due:
                checkpointer.save()

            clock.apply_estimate(generations_in_time)
            to_next = (period - run.generation % period for period in periods)
            count = min([shared_length, *to_next])
            started = time.monotonic()
            rate = run.run_generations(count) / max(time.monotonic() - started, 1e-6)
            duration = min(_CHUNK_SECONDS, clock.update_interval, timeout - run.seconds)
            chunk_length = int(np.clip(rate * duration, 1, min(32 * chunk_length, 1 << 20)))
            is_validation_due = run.generation % every == 0

    run.runner.set_deadline(run.start_time, run.criteria.seconds)
    try:
        reason = run_chunks()
    except RunInterrupted:
        reason = _SIGNAL_REASONS[signals.received]
    except DeadlineExceeded:
        reason = "seconds"
    except Exception:
        # After an error in a loader or a callback the state is still valid, so it is saved.
        if checkpointer and jax.process_count() == 1 and not run.state.population.rows.is_deleted():
            with contextlib.suppress(Exception):
                checkpointer.save()
        raise
    if checkpointer:
        checkpointer.save()
    _warn_of_dropped_solutions(run)
    return _create_result(run, reason, signals)


def _create_result(run: Run, reason: StopReason, signals: SignalHandler) -> Result:
    """Calls of an abandoned generation count for the result, but not for its state."""
    state, is_signal = run.state, reason in _SIGNAL_REASONS.values()
    run.runner.extend_deadline()
    if is_signal or reason == "seconds":
        run.state = run.runner.include_finished_calls(state, run.batches.latest)
    try:
        result = run.get_result(reason) if is_signal else run.finalize_result(reason)
    except RunInterrupted:
        result = run.get_result(_SIGNAL_REASONS[signals.received])
    except DeadlineExceeded:
        result = run.get_result(reason)
    return dataclasses.replace(result, state=state, generations=int(state.generation))


def _warn_of_dropped_solutions(run: Run) -> None:
    solutions = find_solutions(run.state, run.optimizer.strategy)
    if solutions and solutions.dropped_count is not None and solutions.dropped_count > 0:
        emit_warning(
            f"capacity is full, so {int(solutions.dropped_count):,} more solutions were found and "
            "dropped. Pass a larger capacity."
        )


def _validate_and_call_back(
    run: Run, callback: Callable[[Result], Any] | None, signals: SignalHandler
) -> bool:
    """Validate, and call `callback`. Returns whether it requested a stop."""
    try:
        run.run_validation()
        if callback is None:
            return False
        run.runner.release_buffers()
        result = dataclasses.replace(run.get_result("running"), state=copy_state(run.state))
        response = callback(result)
    except KeyboardInterrupt:
        signals.received = signals.received or SIGINT
        return False
    # Only a boolean counts, since a lambda that logs may well return a number.
    return bool(getattr(response, "dtype", type(response)) == np.dtype(bool) and response)


def _reduce_max(*numbers: int) -> list[int]:
    """Processes have their own clocks and signals, but must take every step together."""
    if jax.process_count() == 1:
        return list(numbers)
    return np.max(multihost_utils.process_allgather(np.array(numbers, np.int32)), axis=0).tolist()


def _get_completed_fraction(run: Run) -> float | None:
    criteria, done = run.criteria, run.generation - run.first_generation
    if math.isinf(min(criteria.generations, criteria.evaluations, criteria.seconds)):
        return None
    by_clock = run.seconds / criteria.seconds if criteria.seconds else 1
    return min(1, max(done / max(done + run.get_remaining_generations(), 1), by_clock))


def _format_caption(run: Run) -> str:
    best = run.state.apply_sign(float(run.state.best.fitness))
    caption = f"generation {run.generation:,}  best {best:.6g}"
    if (violation := run.state.best.violation) is not None and violation > 0:
        caption = f"generation {run.generation:,}  infeasible  violation {float(violation):.6g}"
    if math.isfinite(run.validated_member.validation):
        caption += f"  validation {run.state.apply_sign(run.validated_member.validation):.6g}"
    return caption
