"""Give each host call its score: from a call that has finished already, or else from a new one."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from jaxevo.evaluation.host_calls import Call, DeadlineExceeded, Dispatcher, Outcome, Score
from jaxevo.evaluation.staleness import are_equal_up_to_rounding

type Scope = Callable[[], AbstractContextManager[Any]]


class CallLog(Protocol):
    def append_row(self, call: Call, outcome: Outcome, score: Score) -> None: ...

    def archive(self) -> None:
        """Move the rows to another file, because they come from another objective."""


class CallScheduler:
    """A finished call, from a log or from ahead of its generation, gives its score once."""

    def __init__(
        self, dispatcher: Dispatcher, read_score: Callable[[Outcome], Score], scope: Scope
    ) -> None:
        self.dispatcher, self._read_score, self._scope = dispatcher, read_score, scope
        self.log: CallLog | None = None
        self.deadline = math.inf  # on `time.monotonic`
        self.grace_seconds = 0.0  # that waits may still take after the deadline
        self._finished: defaultdict[str, list[Score]] = defaultdict(list)
        self._unverified: list[tuple[str, Score]] | None = None

    def add_scores(self, scores: Iterable[tuple[str, Score]], is_verified: bool) -> None:
        """Add the labelled scores of an earlier process. Unless verified, one call is repeated."""
        if not is_verified:
            self._unverified = list(scores)
            return
        for label, score in scores:
            self._finished[label].append(score)

    @property
    def has_finished_calls(self) -> bool:
        return any(self._finished.values())

    def take_finished_score(self, call: Call) -> Score | None:
        scores = self._finished.pop(call.label, [])
        if len(scores) > 1:
            self._finished[call.label] = scores[1:]
        return scores[0] if scores else None

    def compute_scores(self, calls: Sequence[Call], upcoming: Sequence[Call] = ()) -> list[Score]:
        """The scores of `calls`. Those in `upcoming` start too, and a later request gets them."""
        if self._unverified is not None:
            self._verify_scores(calls)
        if missing := self._find_missing_calls([*calls, *upcoming]):
            self.dispatcher.start_calls(missing)
        for label, count in Counter(call.label for call in calls).items():
            while len(self._finished[label]) < count:
                self._wait_for_calls()
        return [score for call in calls if (score := self.take_finished_score(call))]

    def _find_missing_calls(self, calls: Sequence[Call]) -> list[Call]:
        running, needed = Counter(x.label for x in self.dispatcher.get_running_calls()), Counter()
        missing = []
        for call in calls:
            needed[call.label] += 1
            if needed[call.label] > running[call.label] + len(self._finished.get(call.label, ())):
                missing.append(call)
        return missing

    def _wait_for_calls(self) -> None:
        start_time = max(time.monotonic(), self.deadline)
        timeout = start_time + self.grace_seconds - time.monotonic()
        if timeout <= 0:
            raise DeadlineExceeded
        with self._scope():
            finished = self.dispatcher.wait_for_calls(timeout)
        self.grace_seconds -= max(0, time.monotonic() - start_time)
        for call, outcome in finished:
            self._finished[call.label].append(score := self._read_score(outcome))
            if self.log:
                self.log.append_row(call, outcome, score)

    def _verify_scores(self, calls: Sequence[Call]) -> None:
        """Repeat one call. The earlier scores hold if it gives the same one."""
        earlier, self._unverified = self._unverified or [], None
        known = {label: score for label, score in earlier if math.isfinite(score.fitness)}
        call = next((x for x in calls if x.label in known), None)
        log, self.log = self.log, None  # The log has this call already, or is about to be replaced.
        try:
            is_same = call and _are_same_scores(self.compute_scores([call])[0], known[call.label])
        finally:
            self.log = log
        if is_same:
            self.add_scores(earlier, is_verified=True)
        elif log and earlier:
            log.archive()


def _are_same_scores(new: Score, old: Score) -> bool:
    pairs = (new.fitness, old.fitness), *zip(new[3:], old[3:], strict=True)
    return all(
        x is y if x is None or y is None else are_equal_up_to_rounding(x, y) for x, y in pairs
    )
