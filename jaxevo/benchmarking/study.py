"""The stored runs of a study: an index, and a file for each optimizer on each problem."""

import contextlib
import itertools
import json
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxevo.benchmarking.fingerprints import compute_fingerprint
from jaxevo.benchmarking.runs import Fingerprints, Runs
from jaxevo.benchmarking.traces import Trace
from jaxevo.common.atomic_files import replace_file, write_text
from jaxevo.storage.lock import DirectoryLock

FORMAT = 1
STUDY_DIRECTORY = "study"
PLOT_FORMATS = ("png", "pdf", "svg")
# All that `Report.save` derives from the stored runs.
REPORT_FILES = (
    "results.csv",
    "hitting-times.csv",
    "running-times.csv",
    *(f"{stem}.{suffix}" for stem in ("table", "running-times") for suffix in ("md", "tex")),
    *(f"{stem}.{suffix}" for stem in ("targets", "convergence") for suffix in PLOT_FORMATS),
    "coco-data",
    "ioh-data",
)
_ARRAY_FIELDS = ("evaluations", "fitness", "optimum")


class Entry(NamedTuple):
    """One optimizer on one problem. Its runs have finished if its file exists."""

    optimizer: str
    problem: str
    problem_fingerprint: str
    fingerprint: str

    @classmethod
    def from_runs(cls, runs: Runs) -> "Entry":
        fingerprints = runs.fingerprints or ("", compute_fingerprint(*runs))
        return cls(runs.optimizer, runs.problem, *fingerprints)


class Study:
    """The subdirectory `study` of an output directory. Each of its files is written atomically."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self._directory = output_directory / STUDY_DIRECTORY
        self._index_path = self._directory / "index.json"

    @property
    def has_index(self) -> bool:
        return self._index_path.exists()

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        lock = DirectoryLock(self._directory)
        lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def read_index(self) -> tuple[list[Entry], np.ndarray]:
        """The entries that have finished, and the targets."""
        with _report_damage(self._index_path, "Restore it, or delete it and run the study again."):
            index = json.loads(self._index_path.read_bytes())
            if (version := index["format"]) == FORMAT:
                entries = [Entry(**each) for each in index["entries"]]
                finished = [each for each in entries if self.has_runs(each)]
                return finished, np.array(index["targets"], float)
        raise ValueError(
            f"{self._index_path} has format {version}, and this jaxevo reads {FORMAT}."
        )

    def write_index(self, entries: Sequence[Entry], targets: np.ndarray) -> None:
        """Define the study. If that drops any finished runs, the earlier study is archived."""
        stored = self.read_index()[0] if self.has_index else []
        if dropped := [each for each in stored if each not in entries]:
            pairs = [f"{each.optimizer!r} on {each.problem!r}" for each in dropped]
            more = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
            self._archive_report(stored, f"{', '.join(pairs[:3])}{more} changed or left the study")
        elif not self.has_index and self._find_report_files():
            self._archive_report([], "Results without stored runs cannot be continued")
        index = {"format": FORMAT, "targets": targets.tolist()}
        index["entries"] = [each._asdict() for each in entries]
        write_text(self._index_path, json.dumps(index, indent=1) + "\n")

    def extend_index(self, entries: Sequence[Entry], targets: np.ndarray) -> None:
        """`write_index`, keeping the other optimizers' runs on the same problems."""
        stored = self.read_index()[0] if self.has_index else []
        names = {each.optimizer for each in entries}
        problems = {(each.problem, each.problem_fingerprint) for each in entries}
        kept = [
            each
            for each in stored
            if each.optimizer not in names and (each.problem, each.problem_fingerprint) in problems
        ]
        # The first optimizer stays the reference of the rank tests.
        order = list(dict.fromkeys(x.optimizer for x in (*(stored if kept else ()), *entries)))
        self.write_index(sorted([*kept, *entries], key=lambda x: order.index(x.optimizer)), targets)

    def _find_report_files(self) -> list[Path]:
        return [path for name in REPORT_FILES if (path := self.output_directory / name).exists()]

    def _archive_report(self, entries: Sequence[Entry], reason: str) -> None:
        paths = (self.output_directory / f"previous-{number}" for number in itertools.count(1))
        archive = next(path for path in paths if not path.exists())
        archive.mkdir()
        if entries:  # These are copied, so that a change that is reverted needs no new runs.
            (archive / STUDY_DIRECTORY).mkdir()
            for path in (*map(self._get_path, entries), self._index_path):
                shutil.copy(path, archive / STUDY_DIRECTORY)
        for path in self._find_report_files():
            path.rename(archive / path.name)
        warnings.warn(f"{reason}. The earlier results are in {archive}.", stacklevel=1)

    def _get_path(self, entry: Entry, suffix: str = ".npz") -> Path:
        if not re.fullmatch(r"[0-9a-f]+", entry.fingerprint):
            raise ValueError(f"fingerprint must be hexadecimal, but it is {entry.fingerprint!r}")
        return self._directory / f"{entry.fingerprint}{suffix}"

    def has_runs(self, entry: Entry) -> bool:
        return self._get_path(entry).exists()

    def write_runs(self, entry: Entry, runs: Runs) -> None:
        fields = runs._asdict()
        arrays = {name: array for name in _ARRAY_FIELDS if (array := fields.pop(name)) is not None}
        if (trace := fields.pop("trace")) is not None:
            arrays |= {f"trace_{name}": array for name, array in trace._asdict().items()}
        fields = json.dumps(fields, default=lambda value: value.tolist())
        _write_arrays(self._get_path(entry), arrays | {"fields": fields})
        shutil.rmtree(self._get_path(entry, ".parts"), ignore_errors=True)

    def read_runs(self, entry: Entry) -> Runs:
        with _read_arrays(self._get_path(entry)) as arrays:
            stored = json.loads(str(arrays["fields"]))
            fields = {key: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}
            fields |= {name: arrays.get(name) for name in _ARRAY_FIELDS}
            if "trace_scores" in arrays:
                fields["trace"] = Trace(*(arrays[f"trace_{name}"] for name in Trace._fields))
            if entry.problem_fingerprint:
                fields["fingerprints"] = Fingerprints(entry.problem_fingerprint, entry.fingerprint)
            names = {"optimizer": entry.optimizer, "problem": entry.problem}
            return Runs(**dict[str, Any](fields | names))

    def write_part(self, entry: Entry, run: int, trace: Trace) -> None:
        """Store one run of an entry whose runs finish one at a time, until `write_runs`."""
        (directory := self._get_path(entry, ".parts")).mkdir(exist_ok=True)
        _write_arrays(directory / f"{run}.npz", trace._asdict())

    def read_part(self, entry: Entry, run: int) -> Trace | None:
        if not (path := self._get_path(entry, ".parts") / f"{run}.npz").exists():
            return None
        with _read_arrays(path) as arrays:
            return Trace(**arrays)


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replace_file(path) as temporary_path:
        np.savez_compressed(temporary_path, **arrays)


@contextlib.contextmanager
def _read_arrays(path: Path) -> Iterator[Any]:
    advice = "Delete it, and bench repeats its runs."
    with _report_damage(path, advice), path.open("rb") as file, np.load(file) as arrays:
        yield arrays


@contextlib.contextmanager
def _report_damage(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}). {advice}") from None
