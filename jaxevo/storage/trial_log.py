"""The file of a `TrialQueue`: one JSON object on each line. docs/job-queue.md has the format."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxevo.common import atomic_files
from jaxevo.storage.directory import sync_descriptor
from jaxevo.storage.lock import DirectoryLock
from jaxevo.storage.manifest import find_differences

FILE_NAME = "trials.jsonl"
FORMAT_VERSION = 1

type Record = dict[str, Any]


class TrialLog:
    """It holds no open file and no lock between calls, and detects another writer on appending."""

    def __init__(self, directory: str | os.PathLike[str], header: Record) -> None:
        self.path = Path(directory).absolute() / FILE_NAME
        self._header = {"format": FORMAT_VERSION, **header}
        self._lock = DirectoryLock(self.path.parent)
        self._size = 0  # in bytes, up to the end of the last record, without its line ending
        self._tail = b""  # the rest of the file: line endings, and any write that did not finish

    def read_records(self) -> Iterator[tuple[int, Record]]:
        """Each record after the header, with its line number. An absent file is created."""
        if self._is_empty():
            with self._hold_lock():
                if self._is_empty():
                    atomic_files.write_text(self.path, json.dumps(self._header) + "\n")
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                record = _parse_record(line)
                if number == 1:
                    self._check_header(record or {})
                elif record is not None:
                    yield number, record
                elif line.strip() and line.endswith(b"\n"):
                    raise ValueError(f"Line {number} of {self.path} is not a JSON object.")
                if record is None:
                    self._tail += line
                else:
                    self._tail = line[len(line.rstrip()) :]
                    self._size = file.tell() - len(self._tail)

    def append_record(self, record: Record, apply_record: Callable[[], Any]) -> None:
        """Call `apply_record` once the record is on disk. A failed write leaves no part of it.

        After a Ctrl-C between the two, every later write is refused, so the file stays valid.
        """
        data = b"\n" + json.dumps(record, allow_nan=False).encode()
        with self._hold_lock(), self.path.open("r+b", buffering=0) as file:
            file.seek(self._size - 1)
            if file.readall() != b"}" + self._tail:
                raise RuntimeError(
                    f"{self.path} has changed since this queue read it. Create the queue again, "
                    "and write to a directory from one queue at a time."
                )
            try:
                file.seek(self._size)
                remainder = data + b"\n"
                while remainder:
                    remainder = remainder[file.write(remainder) :]
                file.truncate()
                sync_descriptor(file.fileno())
            except BaseException:
                file.truncate(self._size)
                self._tail = b""
                raise
            apply_record()
            self._size, self._tail = self._size + len(data), b"\n"

    def _is_empty(self) -> bool:
        return not (self.path.exists() and self.path.stat().st_size)

    @contextlib.contextmanager
    def _hold_lock(self) -> Iterator[None]:
        self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _check_header(self, stored: Record) -> None:
        if type(version := stored.get("format")) is not int:
            raise ValueError(f"{self.path} is not the file of a TrialQueue: it has no header.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format {version}, but this jaxevo reads up to {FORMAT_VERSION}. "
                "Upgrade jaxevo to open it."
            )
        if difference := next(find_differences(*map(_label_fields, (stored, self._header))), None):
            raise ValueError(
                f"{self.path} holds trials of another problem: {difference}. Use the arguments "
                "that made it, or another directory."
            )


def _label_fields(header: Record) -> Record:
    """The leaves come first, so that an error names the one that differs."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return {f"the leaf {name!r}": text for name, text in header["leaves"]} | header
    return header


def _parse_record(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line.decode("utf-8-sig"))
        return record if isinstance(record, dict) else None
    return None
