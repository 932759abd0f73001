"""Defer Ctrl-C and SIGTERM until the state is consistent."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax


class SignalHandler:
    """A context that records signals. A chunk donates its input, so it must not be interrupted.

    A second Ctrl-C raises as usual. A SIGTERM is raised again when the context ends.
    """

    def __init__(self, *numbers: int) -> None:
        self.received = 0
        self._numbers, self._process = numbers, os.getpid()
        self._handlers: dict[int, Any] = {}
        self._is_open = self._is_interruptible = False

    def __enter__(self) -> "SignalHandler":
        self._is_open = True
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()
        if self.received == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Raise `RunInterrupted` at the first signal: for slow work that can be discarded."""
        if not self._is_open or jax.process_count() > 1:  # processes must stop together
            yield
            return
        try:
            self._is_interruptible = True
            if self.received:
                raise KeyboardInterrupt
            yield
        except KeyboardInterrupt:  # a worker may see Ctrl-C before this process does
            self.received = self.received or signal.SIGINT
            raise RunInterrupted from None
        finally:
            self._is_interruptible = False

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _record_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked worker, which inherited this handler
            self._restore_handlers()
            signal.raise_signal(number)
            return
        is_repeat = self.received == number == signal.SIGINT
        self.received = max(self.received, number)
        if is_repeat or self._is_interruptible:
            self._is_interruptible = False
            raise KeyboardInterrupt


class RunInterrupted(KeyboardInterrupt):
    """A signal interrupted some work, and the state is as it was before that work."""
