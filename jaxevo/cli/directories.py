"""The directory of a run, which no other run may overwrite."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxevo.common.atomic_files import write_text
from jaxevo.storage import evaluation_log, weights

CONFIG = "config.toml"
CHECKPOINTS = "checkpoints"
EVALUATION_LOG = f"{CHECKPOINTS}/{evaluation_log.FILE_NAME}"
WEIGHTS = weights.FILE_NAME
SUMMARY = "summary.json"
DATA_RECORD = "data.json"
START_WEIGHTS = "start.safetensors"

_LOCK = ".lock"
_PENDING_CONFIG = ".pending-config.json"


def _check_empty(out: Path | None) -> None:
    if out is None or not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} is a file. Name a new or empty directory with --out.")
    if any(out.iterdir()):
        advice = ", or use `jaxevo resume`" if (out / CHECKPOINTS).exists() else ""
        raise FileExistsError(f"{out} is not empty. Name another directory with --out{advice}.")


@contextlib.contextmanager
def create_directory(out: Path | None, name: str, config: str) -> Iterator[Path]:
    """Claim a directory by writing the config. An error before any result reverts that."""
    _check_empty(out)
    existed = out is not None and out.exists()
    directory = _create_unique_directory(name) if out is None else out
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / CONFIG).open("x", encoding="utf-8") as file:
        file.write(config)
    try:
        with _acquire_lock(directory):
            yield directory
    except Exception:
        setup_files = (CONFIG, DATA_RECORD, START_WEIGHTS, _LOCK)
        has_results = {path.name for path in directory.iterdir()} - {*setup_files, CHECKPOINTS}
        if not (has_results or has_progress(directory)):
            for name in (*setup_files, f"{CHECKPOINTS}/lock", EVALUATION_LOG):
                (directory / name).unlink(missing_ok=True)
            for path in [directory / CHECKPOINTS] + ([] if existed else [directory]):
                with contextlib.suppress(OSError):  # Another program may have written files in it.
                    path.rmdir()
        raise


@contextlib.contextmanager
def reopen_directory(directory: Path) -> Iterator[Path]:
    """Lock an earlier run's directory, and resolve a config that `stage_config` left pending."""
    with _acquire_lock(directory):
        _resolve_pending_config(directory)
        try:
            yield directory
        finally:
            _resolve_pending_config(directory)


def open_study_directory(
    out: Path | None, name: str, config: str
) -> contextlib.AbstractContextManager[Path]:
    """Continue the study in `out`, if there is one, and otherwise `create_directory`."""
    from jaxevo.benchmarking.study import Study  # Other commands do not load this package.

    if out is not None and out.is_dir():
        # A study that was killed while it compiled has only its config.
        is_same = (out / CONFIG).is_file() and (out / CONFIG).read_text("utf-8") == config
        if is_same or Study(out).has_index:
            return reopen_directory(out)
    return create_directory(out, name, config)


def update_config(directory: Path, config: str) -> None:
    """Replace a study's config. An earlier one that differs is kept, with a number."""
    if (path := directory / CONFIG).exists():
        if path.read_text("utf-8") == config:
            return
        numbered = (directory / f"config-{number}.toml" for number in itertools.count(1))
        path.rename(next(each for each in numbered if not each.exists()))
    write_text(path, config)


def stage_config(directory: Path, config: str) -> None:
    """Record a changed config, which replaces config.toml only once it has saved a checkpoint.

    Until then `minimize` may still refuse it, and the process may be killed at any point.
    """
    pending = {"config": config, "checkpoints": _list_checkpoints(directory)}
    write_json(directory / _PENDING_CONFIG, pending)


def commit_config(directory: Path, config: str) -> None:
    write_text(directory / CONFIG, config)
    (directory / _PENDING_CONFIG).unlink(missing_ok=True)


def _resolve_pending_config(directory: Path) -> None:
    if (path := directory / _PENDING_CONFIG).exists():
        pending = json.loads(path.read_bytes())
        if set(_list_checkpoints(directory)) - set(pending["checkpoints"]):
            commit_config(directory, pending["config"])
        path.unlink(missing_ok=True)


def has_checkpoint(directory: Path) -> bool:
    return bool(_list_checkpoints(directory))


def has_progress(directory: Path) -> bool:
    """Whether it has a checkpoint or logged evaluations, which `resume` would not repeat."""
    log = directory / EVALUATION_LOG
    return has_checkpoint(directory) or (log.is_file() and log.stat().st_size > 0)


def has_finished_generation(directory: Path) -> bool:
    """By its summary. A run that stops inside its first generation has one, but no checkpoint."""
    path = directory / SUMMARY
    return path.exists() and json.loads(path.read_bytes()).get("generations") != 0


def _list_checkpoints(directory: Path) -> list[str]:
    return [path.name for path in directory.glob(f"{CHECKPOINTS}/checkpoint-[0-9]*")]


def write_json(path: Path, content: Any) -> None:
    write_text(path, to_json(content))


def to_json(content: Any) -> str:
    """Strict JSON, with null for a number that is not finite."""
    return json.dumps(_replace_non_finite(content), indent=2, allow_nan=False) + "\n"


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _create_unique_directory(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    directory, numbers = Path("runs", stem), itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            return directory
        directory = Path("runs", f"{stem}-{next(numbers)}")


def _acquire_lock(directory: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(directory / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"{directory} is in use by another run.") from None
