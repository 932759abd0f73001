"""Run jobs concurrently when each is too small to use all the cores."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Job[T]:
    steps: Iterator[T]  # the last one's value is the result
    is_small: bool  # whether it may run concurrently with others


@contextlib.contextmanager
def run_concurrently[T](jobs: Iterable[Job[T]]) -> Iterator[Iterator[T]]:
    """Yield an iterator of the results, in order. On exit, jobs stop at their next step."""
    cores, stop_event = os.cpu_count() or 1, threading.Event()

    def run_job(job: Job[T]) -> T:
        return deque(takewhile(lambda _: not stop_event.is_set(), job.steps), maxlen=1).pop()

    def iterate_results() -> Iterator[T]:
        pending: deque[Future[T]] = deque()
        for job in jobs:
            if job.is_small:
                pending.append(pool.submit(run_job, job))
            while len(pending) > (2 * cores if job.is_small else 0):
                yield pending.popleft().result()
            if not job.is_small:  # It runs in this thread, under the caller's settings of JAX.
                yield run_job(job)
        yield from (each.result() for each in pending)

    pool = ThreadPoolExecutor(cores)
    try:
        yield iterate_results()
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)
