"""Single calls of a host objective, through the user's `map` or through `Workers`."""

import contextlib
import functools
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Batch
from jaxevo.core.observations import Statistics
from jaxevo.evaluation.objective import ObjectiveSpec, call_objective
from jaxevo.evaluation.workers import WorkerError, WorkerPool, Workers

type Map = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]


class Call(NamedTuple):
    label: str  # a digest of everything that the objective gets, apart from its fixed arguments
    generation: int  # the number of generations before the one that needs it
    arrays: tuple[np.ndarray, ...]  # the searched arrays
    model: PyTree  # with copies of them, which the objective may change
    key: np.ndarray | None
    batch: Batch


class Outcome(NamedTuple):
    output: Any
    seconds: float
    error: str | None = None  # as text, since not every exception can be pickled


class Score(NamedTuple):
    fitness: float  # in the user's sign
    aux: dict[str, float]
    statistics: Statistics | None = None
    objectives: np.ndarray | None = None  # in the user's signs; None for a failure, like the next
    constraints: np.ndarray | None = None


class DeadlineExceeded(BaseException):
    """The run's time ended during a call. An objective's `except Exception` does not catch it."""


class Dispatcher(Protocol):
    def start_calls(self, calls: list[Call]) -> None:
        """Start calls that have one key and one batch, after those that were started earlier."""

    def wait_for_calls(self, timeout: float) -> list[tuple[Call, Outcome]]:
        """At least one call that has finished. It raises `DeadlineExceeded` after `timeout`."""
        ...

    def get_running_calls(self) -> list[Call]: ...

    def close(self) -> None:
        """Abandon the calls that have not finished."""


def create_dispatcher(map: Map | Workers, spec: ObjectiveSpec) -> Dispatcher:
    return _PoolDispatcher(map, spec) if isinstance(map, Workers) else _MapDispatcher(map, spec)


class _MapDispatcher:
    def __init__(self, map: Map, spec: ObjectiveSpec) -> None:
        self._map, self._spec = map, spec
        self._results: Iterator[tuple[Call, Outcome]] = iter(())

    def start_calls(self, calls: list[Call]) -> None:
        self._results = self._iterate_results(calls)

    def _iterate_results(self, calls: list[Call]) -> Iterator[tuple[Call, Outcome]]:
        function = functools.partial(call_in_worker, self._spec, calls[0].key, calls[0].batch)
        outcomes = iter(self._map(function, [call.model for call in calls]))
        for index, call in enumerate(calls, 1):
            outcome = next(outcomes, None)
            count = index - 1 if outcome is None else len(calls)
            count += sum(1 for _ in outcomes) if index == len(calls) else 0
            if outcome is None or count != len(calls):
                raise ValueError(f"map gave {count} results for {len(calls)} members.")
            yield call, outcome

    def wait_for_calls(self, timeout: float) -> list[tuple[Call, Outcome]]:
        with _raise_after(timeout):
            return [next(self._results)]

    def get_running_calls(self) -> list[Call]:
        """None: the calls of `map` do not outlast the wait for them."""
        return []

    def close(self) -> None:
        self._results = iter(())


class _PoolDispatcher:
    def __init__(self, settings: Workers, spec: ObjectiveSpec) -> None:
        self._create_pool = functools.partial(WorkerPool, settings, spec)
        self._pool: WorkerPool | None = None
        self._running: dict[futures.Future[Outcome], Call] = {}

    def start_calls(self, calls: list[Call]) -> None:
        pool = self._pool = self._pool or self._create_pool()
        for call in calls:
            self._running[pool.submit(call_in_worker, call.key, call.batch, call.model)] = call

    def wait_for_calls(self, timeout: float) -> list[tuple[Call, Outcome]]:
        limit = None if math.isinf(timeout) else timeout
        done = futures.wait(self._running, limit, futures.FIRST_COMPLETED).done
        if not done:
            raise DeadlineExceeded
        return [(self._running.pop(future), _read_future(future)) for future in done]

    def get_running_calls(self) -> list[Call]:
        return list(self._running.values())

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool, self._running = None, {}


def _read_future(future: futures.Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except WorkerError as error:
        return Outcome(None, error.seconds, str(error))


def call_in_worker(
    spec: ObjectiveSpec, key: np.ndarray | None, batch: Batch, model: PyTree
) -> Outcome:
    """It starts no JAX backend."""
    start_time = time.perf_counter()
    try:
        # The objective may change its arrays, so the constraints come first.
        values = spec.constraints and spec.constraints(model)
        output = call_objective(spec.objective, model, (*batch, *spec.args), key)
        return Outcome((output, values) if spec.constraints else output, _since(start_time))
    except Exception as error:
        frames = traceback.format_tb(error.__traceback__)[2:]  # from the objective on
        report = "".join([*frames, *traceback.format_exception_only(error)])
        return Outcome(None, _since(start_time), report)


def _since(start_time: float) -> float:
    return time.perf_counter() - start_time


@contextlib.contextmanager
def _raise_after(seconds: float) -> Iterator[None]:
    """Interrupt the body with SIGALRM, if this is the main thread and the signal is not in use."""
    can_interrupt = math.isfinite(seconds) and hasattr(signal, "setitimer")
    can_interrupt &= threading.current_thread() is threading.main_thread()
    if not can_interrupt or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return

    def raise_error(*_: object) -> None:
        raise DeadlineExceeded

    signal.signal(signal.SIGALRM, raise_error)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
