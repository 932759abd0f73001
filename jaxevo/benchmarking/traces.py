"""The scores that runs reach, each with the exact number of evaluations that it took."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

type StopTest = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of run indices and their scores


class Trace(NamedTuple):
    """The entries of several runs, concatenated. A run's score holds until its next entry."""

    evaluations: np.ndarray  # (entries,), increasing within a run
    scores: np.ndarray  # (entries,), in the objective's sign. A failure is the worst infinity.
    lengths: np.ndarray  # (runs,), the number of entries
    spent: np.ndarray  # (runs,), the budget, or the evaluations until the last target

    @classmethod
    def concatenate(cls, traces: Sequence["Trace"]) -> "Trace":
        return cls(*map(np.concatenate, zip(*traces, strict=True)))

    def split_runs(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each run, its evaluation counts and its part of `values`, one for each entry."""
        ends = np.cumsum(self.lengths)[:-1]
        return zip(np.split(self.evaluations, ends), np.split(values, ends), strict=True)

    def sample_scores(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those `counts` at which every run has a score, and the scores: (runs, counts)."""
        runs = list(self.split_runs(self.scores))
        counts = counts[counts >= max(evaluations[0] for evaluations, _ in runs)]
        rows = [scores[np.searchsorted(each, counts, "right") - 1] for each, scores in runs]
        return counts, np.stack(rows)


class TraceRecorder:
    """Keeps the first score and each improvement of runs that advance together.

    Every optimizer's scores pass through it, so all are counted alike: a score after the budget,
    or after the first one that passes `should_stop`, is discarded.
    """

    def __init__(self, run_count: int, budget: int, maximize: bool, should_stop: StopTest) -> None:
        self._sign, self._should_stop = -1 if maximize else 1, should_stop
        self._spent = np.full(run_count, budget, np.int64)
        self._lowest: np.ndarray | None = None  # (runs, 1), of the scores as costs
        self._entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.is_finished = False

    def add_scores(self, evaluations: np.ndarray, scores: np.ndarray, keeps_last: bool) -> None:
        """Add `scores`, (runs, n), obtained at the n counts in `evaluations`.

        With `keeps_last` the last column is kept even if it is worse, as a validation may be.
        """
        costs = np.where(np.isfinite(scores), self._sign * scores, np.inf)
        previous = np.full_like(costs[:, :1], np.inf) if self._lowest is None else self._lowest
        lowest = np.minimum.accumulate(np.concatenate([previous, costs], 1), 1)
        is_kept = costs < lowest[:, :-1]
        is_kept[:, 0] |= self._lowest is None
        is_kept[:, -1] |= keeps_last
        self._lowest = lowest[:, -1:]
        if is_kept.any():
            runs, columns = np.nonzero(is_kept)
            counts, kept = evaluations[columns], self._sign * costs[runs, columns]
            stops = self._should_stop(runs, kept)
            np.minimum.at(self._spent, runs[stops], counts[stops])
            is_counted = counts <= self._spent[runs]
            self._entries.append((runs[is_counted], counts[is_counted], kept[is_counted]))
        self.is_finished = bool(evaluations[-1] >= self._spent.max())

    def build_trace(self) -> Trace:
        runs, evaluations, scores = map(np.concatenate, zip(*self._entries, strict=True))
        order, lengths = np.argsort(runs, stable=True), np.bincount(runs)
        return Trace(evaluations[order], scores[order], lengths, self._spent)
