"""Save a run periodically, and resume it."""

import functools
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxevo.loop import fingerprints, staleness
from jaxevo.loop.continuation import adopt_constants, find_changed_constant
from jaxevo.loop.fingerprints import RunOrigin, compute_checksum
from jaxevo.loop.host_runner import HostRunner
from jaxevo.loop.migrations import restore_format_1_run
from jaxevo.loop.run_state import Run, ValidatedMember
from jaxevo.loop.target import FitnessEstimate
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.row_order import replace_settings
from jaxevo.storage import history_log
from jaxevo.storage.checkpoint import Checkpoint, write_checkpoint
from jaxevo.storage.default_search import select_stored_search
from jaxevo.storage.directory import CheckpointDirectory, run_on_first_process
from jaxevo.storage.evaluation_log import EvaluationLog
from jaxevo.storage.format_1_checkpoint import Format1Checkpoint
from jaxevo.storage.states import open_checkpoint, peek_manifest

_SECONDS_BETWEEN_SAVES = 30
_MAX_SAVE_FRACTION = 0.02  # of the run time, for saves without `checkpoint_every`


def select_search(optimizer: Optimizer, path: str | os.PathLike[str]) -> Optimizer:
    """`optimizer` with the search of the run in the directory `path`, if there is one."""
    states = peek_manifest(path).get("states") if optimizer.alternatives else None
    return select_stored_search(optimizer, states[0]) if states else optimizer


class Checkpointer:
    """Saves a run in a directory, which the caller locks."""

    def __init__(
        self, path: str | os.PathLike[str], run: Run, origin: RunOrigin, every: int | None
    ) -> None:
        self.directory, self.every, self._run = CheckpointDirectory(path), every, run
        self._origins = [origin]  # of the calls that may resume this run
        self._history_path, self._history_size = self.directory.path / history_log.FILE_NAME, 0
        self._saved_position = self._position
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES

    @property
    def _position(self) -> tuple[int, int]:
        return self._run.generation, self._run.validated_at

    @functools.cached_property
    def _data_fingerprint(self) -> list[Any]:
        return [fingerprints.get_backend_name(), compute_checksum(self._run.runner.data)]

    def is_due(self) -> bool:
        if self.every is None:
            return time.monotonic() >= self._due_at
        return self._run.generation % self.every == 0

    def save(self) -> None:
        """Add a checkpoint, unless the run has not advanced since the last one."""
        run, started = self._run, time.monotonic()
        if self._position == self._saved_position or run.is_unavailable:
            return
        run.runner.release_buffers()
        fields, history = self._describe_run(), run.history.get_columns()

        def append_history() -> None:
            fields["history_size"] = history_log.append_record(
                self._history_path, self._history_size, run.history.saved_row_count, history
            )

        def write_files(path: Path) -> None:
            run_on_first_process(append_history)
            extras = {"champion": run.validated_member.member}
            write_checkpoint(path, run.state, run.optimizer, fields, extras)

        self.directory.add(write_files)
        self._history_size = fields["history_size"]
        run.history.saved_row_count = run.history.row_count
        self._saved_position, now = self._position, time.monotonic()
        self._due_at = now + max(_SECONDS_BETWEEN_SAVES, (now - started) / _MAX_SAVE_FRACTION)

    def resume(self) -> bool:
        """Restore the run from the newest checkpoint. Returns whether there was one.

        A host objective's calls are logged from here on, and those since the checkpoint replayed.
        """
        path, run = self.directory.find_newest(), self._run
        if not isinstance(run.runner, HostRunner) or jax.process_index():
            if path:
                self._restore_run(path)
            return path is not None
        scheduler = run.runner.evaluator.scheduler
        scheduler.log = log = EvaluationLog(self.directory.path, run.state.spec.layout)
        log.writes_labels = False
        is_same_objective = self._restore_run(path) if path else None
        log.writes_labels = True
        if is_same_objective is False:
            log.archive()
        scheduler.add_scores(log.read_scores(run.generation), is_verified=bool(is_same_objective))
        return path is not None

    def _restore_run(self, path: Path) -> bool | None:
        """Returns whether the objective is the same, or None if that is unknown."""
        run = self._run
        with open_checkpoint(path) as checkpoint:
            if (fields := checkpoint.run) is None:
                raise ValueError(
                    f"checkpoint_dir holds a state from jaxevo.save, and no run. Pass "
                    f"state=jaxevo.load({str(path.parent)!r}, like=...) and another checkpoint_dir."
                )
            if isinstance(checkpoint, Format1Checkpoint):
                fields = restore_format_1_run(run, checkpoint, fields)
            else:
                self._restore_state(checkpoint, fields["rescore"])
            self._check_origin(fields["origins"])
            self._restore_progress(checkpoint, fields)
            self._restore_history(fields["history_size"])
        self._saved_position = self._position

        has_other_batches = self._restore_batches(fields["batches"])
        saved_data, data = fields["data"], self._data_fingerprint
        # Another backend may have computed the same data with other rounding.
        has_other_data = saved_data[0] == data[0] and saved_data[1] != data[1]
        reference = fields["reference"]
        return staleness.check_checkpoint(run, reference, has_other_data, has_other_batches)

    def _describe_run(self) -> dict[str, Any]:
        run, batches = self._run, self._run.batches
        return {
            "origins": self._origins,
            "rescore": run.state.spec.rescore,
            "first_generation": run.first_generation,
            "first_evaluations": run.first_evaluations,
            "paused_at": run.validated_at,
            "seconds": run.seconds,
            "record": [float(run.stopping.lowest_fitness), int(run.stopping.improved_at)],
            "next_target_check": int(run.stopping.next_target_check),
            "estimate": run.estimate,
            "convergence": run.stopping.convergence and run.stopping.convergence.to_json(),
            "champion": list(run.validated_member[1:]),
            "history_size": 0,  # until the new rows are appended
            "batches": {
                "position": batches.position,
                "first": compute_checksum(batches.get_batch(0)),
                "latest": compute_checksum(batches.latest),
            },
            "data": self._data_fingerprint,
            "reference": staleness.compute_reference(run),
        }

    def _restore_state(self, checkpoint: Checkpoint, rescore: bool) -> None:
        run, fresh = self._run, self._run.state
        if run.detects_noise and rescore:
            fresh = replace_settings(fresh, rescore=True)
        state = checkpoint.read_state(fresh, run.optimizer)
        checkpoint.check_match(find_changed_constant(state, fresh, run.optimizer, False))
        run.state = adopt_constants(state, fresh, run.optimizer)

    def _check_origin(self, saved_origins: list[RunOrigin]) -> None:
        """Raise for a call of another run. One that passes the saved state belongs to this run."""
        (origin,) = self._origins
        differences = [fingerprints.find_origin_difference(x, origin) for x in saved_origins]
        if None in differences:
            self._origins = saved_origins
        elif not saved_origins or origin == fingerprints.describe_state(self._run.state):
            self._origins = [*saved_origins[:1], origin]
        else:
            name, path = differences[0], str(self.directory.path)
            raise ValueError(
                f"checkpoint_dir {path!r} holds a run that began with another value of `{name}`. "
                f"To resume it, pass the same {name}, or state=jaxevo.load({path!r}, like=...). "
                "For a new run, use another checkpoint_dir."
            )

    def _restore_progress(self, checkpoint: Checkpoint, fields: dict[str, Any]) -> None:
        run = self._run
        run.reset_progress()
        member = checkpoint.read_tree("champion", run.validated_member.member)
        run.validated_member = ValidatedMember(member, *fields["champion"])
        (lowest_fitness, improved_at), convergence = fields["record"], run.stopping.convergence
        run.stopping = run.stopping._replace(
            lowest_fitness=np.asarray(lowest_fitness, run.stopping.lowest_fitness.dtype),
            improved_at=np.int32(improved_at),
            next_target_check=np.int32(fields["next_target_check"]),
            convergence=convergence and convergence.restore_progress(fields.get("convergence")),
        )
        run.estimate = fields["estimate"] and FitnessEstimate(*fields["estimate"])
        run.first_generation = fields["first_generation"]
        run.first_evaluations = fields["first_evaluations"]
        run.validated_at = fields["paused_at"]
        run.start_time -= fields["seconds"]

    def _restore_history(self, size: int) -> None:
        history = self._run.history
        for start, columns, end_offset in history_log.read_records(self._history_path, size):
            history.truncate(start)
            history.extend(columns)
            self._history_size, history.saved_row_count = end_offset, history.row_count
        if self._history_size < size:
            staleness.emit_warning(
                f"{self._history_path} is corrupt or missing. The run resumes, but its history "
                f"keeps only {history.row_count} of the earlier rows."
            )

    def _restore_batches(self, saved: dict[str, Any]) -> bool:
        """Seek to the next batch. Returns whether the first or the last used one has changed."""
        run, batches = self._run, self._run.batches
        position = run.generation if batches.has_index else saved["position"]
        batches.seek(position, saved["first"])
        current = {"first": batches.get_batch(0), "latest": batches.latest}
        return any(saved[name] not in (None, compute_checksum(x)) for name, x in current.items())
