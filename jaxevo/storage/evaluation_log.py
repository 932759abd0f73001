"""The log of a host objective's calls: one JSON object on each line, written as each call ends."""

import collections
import itertools
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxevo.common.running_statistics import RunningStatistics
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.evaluation.host_calls import Call, Outcome, Score
from jaxevo.storage.directory import sync_descriptor

FILE_NAME = "evaluations.jaxevo.jsonl"
MAX_LOGGED_PARAMETERS = 1000  # A larger model has no columns.

_SECONDS_BETWEEN_SYNCS = 1
_VECTOR_FIELDS = ("objectives", "constraints")


class EvaluationLog:
    """The caller locks the directory."""

    def __init__(self, directory: Path, layout: ParameterLayout) -> None:
        self._path, self._synced_at = directory / FILE_NAME, -math.inf
        is_small = sum(math.prod(leaf.shape) for leaf in layout.searched) <= MAX_LOGGED_PARAMETERS
        self._leaves = layout.searched if is_small else []
        self._column_names = [
            f"params{'/' if leaf.name else ''}{leaf.name}{list(index) if index else ''}"
            for leaf in self._leaves
            for index in np.ndindex(leaf.shape)
        ]
        self.writes_labels = True  # A row without a label is never replayed.
        self._remove_partial_line()

    def _remove_partial_line(self) -> None:
        """A process that is killed may leave one, and pandas would refuse the file."""
        if not self._path.exists():
            return
        with self._path.open("r+b") as file:
            last = next(iter(collections.deque(file, maxlen=1)), b"\n")
            if last.endswith(b"\n"):
                return
            if _parse_line(last) is None:
                file.truncate(file.tell() - len(last))
            else:
                file.write(b"\n")

    def append_row(self, call: Call, outcome: Outcome, score: Score) -> None:
        row = {
            "generation": call.generation + 1,
            "fitness": score.fitness if math.isfinite(score.fitness) else None,
            "duration": round(outcome.seconds, 6),
            "error": outcome.error,
            **dict(zip(self._column_names, self._list_values(call), strict=True)),
            **{f"aux/{name}": value for name, value in score.aux.items()},
            **{
                name: x.tolist()
                for name in _VECTOR_FIELDS
                if (x := getattr(score, name)) is not None
            },
            "label": call.label if self.writes_labels else None,
        }
        if score.statistics is not None:
            arrays = (statistics.arrays for statistics in score.statistics)
            row["statistics"] = [[[x.dtype.name, x.tolist()] for x in each] for each in arrays]
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, default=str) + "\n")
            if time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
                file.flush()
                sync_descriptor(file.fileno())
                self._synced_at = time.monotonic()

    def _list_values(self, call: Call) -> Iterator[Any]:
        for leaf, array in zip(self._leaves, call.arrays, strict=False):
            values = array.ravel()
            yield from (leaf.domain.convert_to_host(values) if leaf.domain else values).tolist()

    def read_scores(self, generation: int) -> Iterator[tuple[str, Score]]:
        """The labelled scores after `generation` generations. An unreadable line gives none."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for parsed in filter(None, map(_parse_line, file)):
                if parsed[0] > generation:
                    yield parsed[1:]

    def archive(self) -> None:
        paths = (self._path.with_name(f"previous-{n}-{FILE_NAME}") for n in itertools.count(1))
        if self._path.exists():
            self._path.rename(next(path for path in paths if not os.path.lexists(path)))


def _parse_statistics(fields: list[tuple[str, Any]]) -> RunningStatistics:
    arrays: list[Any] = [np.array(values, dtype) for dtype, values in fields]
    return RunningStatistics(*arrays)


def _parse_line(line: bytes) -> tuple[int, str, Score] | None:
    try:
        row = json.loads(line)
        aux = {name[4:]: float(value) for name, value in row.items() if name.startswith("aux/")}
        vectors = (np.array(row[name], float) if name in row else None for name in _VECTOR_FIELDS)
        statistics = [*map(_parse_statistics, row.get("statistics", ()))]
        fitness = math.inf if row["fitness"] is None else float(row["fitness"])
        score = Score(fitness, aux, statistics or None, *vectors)
        return int(row["generation"]), str(row["label"]), score
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
