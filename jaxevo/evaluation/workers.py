"""Worker processes for a host objective, which survive a crash or a timeout of any one call."""

import contextlib
import dataclasses
import functools
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import loky
import psutil

from jaxevo.common import validation

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclasses.dataclass(frozen=True)
class Workers:
    """Worker processes for `minimize(map=)`. They start with the run, and end with it.

    A call that crashes its process or exceeds `timeout` is one failed evaluation, and that process
    is replaced. The objective may be any function that cloudpickle can copy, such as a lambda.

    Attributes:
        count: The number of processes. By default, one for each CPU that is available.
        timeout: The seconds that one evaluation may take, without the start of its process.
    """

    count: int = dataclasses.field(default_factory=loky.cpu_count)
    timeout: float | None = None

    def __post_init__(self) -> None:
        validation.check_count("count", self.count)
        is_number = isinstance(self.timeout, int | float) and not isinstance(self.timeout, bool)
        if self.timeout is not None and not (is_number and 0 < self.timeout < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")


class WorkerError(Exception):
    """A call crashed its process or timed out."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class WorkerPool:
    """Runs `function(shared, *args)` in order of submission. Each process gets `shared` once."""

    def __init__(self, settings: Workers, shared: Any) -> None:
        try:
            payload = cloudpickle.dumps(shared)
        except Exception as error:
            raise TypeError(
                f"Workers cannot copy the objective, its args or the constraints: {error}. "
                "Create such an object inside the objective."
            ) from error
        thread_count = str(max(1, loky.cpu_count() // settings.count))
        environment = {name: os.environ.get(name, thread_count) for name in _THREAD_VARIABLES}
        self._timeout, self._threads = settings.timeout, ThreadPoolExecutor(settings.count)
        self._workers = [_Worker(payload, environment) for _ in range(settings.count)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """The future raises `WorkerError` if the call crashes or times out."""
        return self._threads.submit(self._run_call, function, args)

    def close(self) -> None:
        """Kill every process, and those that they started."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop(is_final=True)
        self._threads.shutdown()

    def _run_call(self, function: Callable[..., Any], args: tuple) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(function, args, self._timeout)
        finally:
            self._idle.put(worker)


class _Worker:
    """One process. It has an executor of its own, since a crash breaks a whole executor."""

    def __init__(self, payload: bytes, environment: dict[str, str]) -> None:
        self._create_executor = functools.partial(
            loky.ProcessPoolExecutor,
            max_workers=1,
            initializer=_init_process,
            initargs=(payload, os.getpid()),
            env=environment,
        )
        self._executor: loky.ProcessPoolExecutor | None = None
        self._process_id: int | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def call(self, function: Callable[..., Any], args: tuple, timeout: float | None) -> Any:
        try:
            self._prepare_process()
        except BrokenExecutor:  # An idle process may have been killed, as for lack of memory.
            self.stop()
            self._prepare_process()
        start_time = time.monotonic()
        try:
            return self._submit(_call_with_shared, function, *args).result(timeout)
        except TimeoutError:
            message = f"TimeoutError: the evaluation exceeded the timeout of {timeout:g} seconds."
        except (BrokenExecutor, SystemExit) as error:
            message = f"{type(error).__name__}: {error}"
        seconds = time.monotonic() - start_time
        self.stop()
        raise WorkerError(message, seconds)

    def stop(self, is_final: bool = False) -> None:
        with self._lock:
            self._is_closed |= is_final
            if self._executor is not None:
                self._executor.shutdown(kill_workers=True)
            # The children of a crashed process remain. An id that is in use has been reassigned.
            if self._process_id is not None and not psutil.pid_exists(self._process_id):
                _kill_process_group(self._process_id)
            self._executor = self._process_id = None

    def _prepare_process(self) -> None:
        """Before each call, since loky replaces a process whose memory has grown."""
        self._process_id = self._submit(_load_process).result()

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The worker pool is closed.")
            self._executor = self._executor or self._create_executor()
            return self._executor.submit(function, *args)


def _kill_process_group(process_id: int) -> None:
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process_id, signal.SIGKILL)


# The rest runs in a worker process.

_payload = b""


def _init_process(payload: bytes, parent_id: int) -> None:
    global _payload
    _payload = payload
    if os.name == "posix":
        os.setsid()  # A terminal's Ctrl-C would otherwise look like a failed evaluation.
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """A parent that is killed cannot stop its workers."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    _kill_process_group(os.getpid())
    os._exit(1)


@functools.cache
def _load_shared() -> Any:
    return cloudpickle.loads(_payload)


def _load_process() -> int:
    _load_shared()
    return os.getpid()


def _call_with_shared(function: Callable[..., Any], *args: Any) -> Any:
    return function(_load_shared(), *args)
