"""A directory of numbered checkpoints, each of which is either complete or known to be corrupt.

The directory may hold other programs' files too, even under names like ours. An entry is ours only
if its contents say so, and no other entry is read as a checkpoint or deleted.
"""

import contextlib
import errno
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxevo.storage.lock import DirectoryLock

_CHECKSUMS_NAME, MANIFEST_NAME, ARRAYS_NAME = "checksums.json", "checkpoint.json", "arrays"
_ENTRIES = (ARRAYS_NAME, MANIFEST_NAME, _CHECKSUMS_NAME)  # in the order of deletion
_FINISHED_NAME = re.compile(r"checkpoint-([0-9]{6}|[1-9][0-9]{6,})")
_UNFINISHED_NAME = re.compile(r"checkpoint-unfinished-[0-9]+")
_PORTABLE_PATH = re.compile(r"[\w ./:=,+-]*", re.ASCII)
_REMOVAL_ATTEMPTS = 1000
_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


class CheckpointDirectory:
    """With several JAX processes, all make each call, and process 0 does the file operations."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"The checkpoint directory must be a path, but it is {path!r}.")
        if "://" in os.fspath(path):
            raise ValueError(f"The checkpoint directory must be a local path, but it is {path}.")
        self.path = Path(os.path.expanduser(path)).resolve()
        if self.path.is_file():
            raise NotADirectoryError(f"Checkpoints go in a directory, but {self.path} is a file.")
        self._lock = DirectoryLock(self.path)
        self._newest_number = 0  # of the newest checkpoint that is known to be complete

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory if necessary, and exclude other writers."""
        try:
            run_on_first_process(self._lock.acquire)
            yield
        finally:
            self._lock.release()

    def find_newest(self) -> Path | None:
        """The newest complete checkpoint, or None if there is no checkpoint."""
        self._newest_number = run_on_first_process(self._find_newest_number)
        return self._get_path(self._newest_number) if self._newest_number else None

    def add(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a new checkpoint. Of the older ones, the newest complete one stays."""
        run_on_first_process(self._lock.check_ownership)
        unfinished = None
        try:
            unfinished = self._get_unfinished_path(run_on_first_process(self._begin_save))
            with open_portable_path(unfinished) as path, warnings.catch_warnings():
                # Orbax uses a deprecated name of JAX, which our callers can do nothing about.
                warnings.filterwarnings("ignore", ".*SingleDeviceSharding", DeprecationWarning)
                write(path)
            self._newest_number = run_on_first_process(lambda: self._commit_save(unfinished))
        except (OSError, ValueError, RuntimeError) as error:  # orbax's storage raises all three
            if unfinished and not jax.process_index():
                _abort_save(unfinished)
            raise OSError(
                f"Could not save a checkpoint in {self.path}. Is the disk full? "
                f"Earlier checkpoints are intact. The cause: {str(error)[:300]}"
            ) from error

    def _get_path(self, number: int) -> Path:
        return self.path / f"checkpoint-{number:06}"

    def _get_unfinished_path(self, number: int) -> Path:
        return self.path / f"checkpoint-unfinished-{number}"

    def _list_entries(self, pattern: re.Pattern[str]) -> list[Path]:
        entries = self.path.iterdir() if self.path.is_dir() else ()
        return [path for path in entries if pattern.fullmatch(path.name)]

    def _list_unfinished(self) -> list[Path]:
        return list(filter(_is_unfinished_save, self._list_entries(_UNFINISHED_NAME)))

    def _list_numbers(self) -> list[int]:
        paths = filter(_is_checkpoint, self._list_entries(_FINISHED_NAME))
        return sorted((int(path.name.removeprefix("checkpoint-")) for path in paths), reverse=True)

    def _find_newest_number(self) -> int:
        problems = []
        for number in self._list_numbers():
            path = self._get_path(number)
            corruption = _find_corruption(path)
            if corruption is None:
                if problems:
                    message = f"{' '.join(problems)} Falling back to {path.name}."
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                return number
            problems.append(f"{path} is corrupt: {corruption}.")
        if problems:
            raise ValueError(f"{' '.join(problems)} To start again, use another directory.")
        return 0

    def _begin_save(self) -> int:
        """Free the space of killed saves, and create a directory that none of them writes to."""
        for path in self._list_unfinished():
            _abort_save(path)
        number = secrets.randbits(31)
        self._get_unfinished_path(number).mkdir()
        return number

    def _commit_save(self, unfinished: Path) -> int:
        """All data is on disk before the rename, and the rename before any deletion."""
        files = sorted(path for path in unfinished.rglob("*") if path.is_file())
        checksums = {x.relative_to(unfinished).as_posix(): _compute_checksum(x) for x in files}
        (unfinished / _CHECKSUMS_NAME).write_text(json.dumps(checksums, indent=1), encoding="utf-8")
        for path in (*unfinished.rglob("*"), unfinished):
            _sync_path(path)
        older = self._list_numbers()
        numbers = itertools.count(max(older, default=0) + 1)
        number = next(each for each in numbers if not os.path.lexists(self._get_path(each)))
        unfinished.rename(self._get_path(number))
        _sync_path(self.path)
        for obsolete in set(older) - {self._newest_number}:
            with contextlib.suppress(OSError):
                self._delete_checkpoint(self._get_path(obsolete))
        for path in self._list_unfinished():
            _remove_path(path)
        return number

    def _delete_checkpoint(self, path: Path) -> None:
        """Files that the user added stay. Without any, the rename makes the deletion atomic."""
        if path.is_symlink():
            return
        if set(os.listdir(path)) <= set(_ENTRIES):
            path.rename(self._get_unfinished_path(secrets.randbits(31)))
        else:
            for name in _ENTRIES:
                _remove_path(path / name)


@contextlib.contextmanager
def open_portable_path(checkpoint: Path) -> Iterator[Path]:
    """A path to `checkpoint` that orbax reads literally, through a temporary symlink if necessary.

    Orbax passes its path to `glob` unescaped, and tensorstore reads a backslash as a separator.
    """
    if os.name != "posix" or _PORTABLE_PATH.fullmatch(str(checkpoint.parent)):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(prefix="jaxevo-") as temporary_directory:
        link = Path(temporary_directory, "checkpoints")
        link.symlink_to(checkpoint.parent, target_is_directory=True)
        try:
            yield link / checkpoint.name
        except ValueError as error:
            if str(link) in str(error):
                error.args = (str(error).replace(str(link), str(checkpoint.parent)),)
            raise


def run_on_first_process(task: Callable[[], int | None]) -> int:
    """Run `task` once. Every process waits for it, and gets its result or an error."""
    if jax.process_count() == 1:
        return task() or 0
    result = -1
    try:
        result = 0 if jax.process_index() else task() or 0
    finally:
        result = int(multihost_utils.process_allgather(np.int32(result))[0])
    if result < 0:
        raise RuntimeError("Process 0 could not use the checkpoint directory: see its error.")
    return result


def _read_json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_checkpoint(path: Path) -> bool:
    """Any one of three signs is enough, so that a corrupt checkpoint is recognized too."""
    checksums, manifest = (_read_json_object(path / x) for x in (_CHECKSUMS_NAME, MANIFEST_NAME))
    return (
        any(x.split("/")[0] == ARRAYS_NAME and type(crc) is int for x, crc in checksums.items())
        or {"format", "states", "arrays", "run"} <= manifest.keys()
        or all(os.path.exists(path / name) for name in _ENTRIES)
    )


def _is_unfinished_save(path: Path) -> bool:
    if path.is_symlink():
        return False
    if path.is_dir():  # Orbax writes to "arrays" with a suffix, and then renames that.
        return all(name.partition(".orbax")[0] in _ENTRIES for name in os.listdir(path))
    return path.stat().st_size == 0


def _remove_path(path: Path) -> None:
    """Remove as much of a file or a directory as can be removed."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _abort_save(unfinished: Path) -> None:
    """Free the space of a failed save, and replace its directory with an empty file.

    Orbax raises the first error while its other writes continue, and has no way to wait for them.
    They would recreate a removed directory, but they fail on a file.
    """
    for _ in range(_REMOVAL_ATTEMPTS):
        if not unfinished.is_dir():
            return
        _remove_path(unfinished)
        with contextlib.suppress(OSError):
            unfinished.touch()


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _find_corruption(path: Path) -> str | None:
    """A description of the first problem with a checkpoint's files, if there is one."""
    try:
        checksums = json.loads((path / _CHECKSUMS_NAME).read_text(encoding="utf-8"))
        changed = (name for name, crc in checksums.items() if _compute_checksum(path / name) != crc)
        return next((f"{name} has changed" for name in changed), None)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, AttributeError):
        return f"{_CHECKSUMS_NAME} cannot be read"


def sync_descriptor(descriptor: int) -> None:
    """`os.fsync`, where the file system supports it. Many network file systems do only in part."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def _sync_path(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
