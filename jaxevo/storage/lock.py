"""One writer at a time in a checkpoint directory, on file systems with and without `flock`."""

import contextlib
import errno
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import filelock
import psutil

_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


class DirectoryLock:
    """An `flock`, which ends with its process. Without `flock`, a file that names the owner.

    An owner on another host may have crashed, which cannot be detected here. So a new writer takes
    over, and a previous owner that is still running fails at its next `check_ownership`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._flock = filelock.FileLock(directory / "lock", blocking=False, fallback_to_soft=False)
        self._owner_path = directory / "lock-owner.jaxevo"
        self._owner: dict[str, Any] | None = None  # set only without flock

    def acquire(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            self._flock.acquire()
        except filelock.Timeout:
            raise self._create_conflict_error() from None
        except OSError as error:
            if error.errno not in _NO_FLOCK_ERRNOS:
                raise
            self._take_ownership()

    def check_ownership(self) -> None:
        if self._owner is not None and self._read_owner() != self._owner:
            raise self._create_conflict_error()

    def release(self) -> None:
        self._flock.release()
        if self._owner is not None and self._read_owner() == self._owner:
            self._owner_path.unlink()
        self._owner = None

    def _take_ownership(self) -> None:
        previous, host = self._read_owner(), socket.gethostname()
        if previous.get("host") == host and _is_running(previous["pid"], previous["started"]):
            raise self._create_conflict_error()
        started, token = psutil.Process().create_time(), secrets.token_hex(8)
        self._owner = {"host": host, "pid": os.getpid(), "started": started, "token": token}
        self._owner_path.write_text(json.dumps(self._owner), encoding="utf-8")

    def _read_owner(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads(self._owner_path.read_text(encoding="utf-8"))
        return {}

    def _create_conflict_error(self) -> BlockingIOError:
        return BlockingIOError(
            f"Another run is using {self._directory}. Let it end, or choose another directory."
        )


def _is_running(pid: int, started: float) -> bool:
    """The start time distinguishes a process from a later one with the same `pid`."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - started) < 1
    except psutil.Error:
        return False
