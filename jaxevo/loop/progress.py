"""A run's progress: as a bar on a terminal, as lines in a log, or for the user's own function."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxevo.loop.history import Columns

# The seconds between two lines: a fraction of the time so far, within these limits.
_MIN_INTERVAL, _INTERVAL_FRACTION, _MAX_INTERVAL = 5, 0.25, 60


class Progress(NamedTuple):
    """What a `progress` function of `minimize` gets."""

    history: Columns  # all rows so far, those before a checkpoint included
    fraction: float | None  # of the run that is complete, if a limit determines it
    caption: str  # the generation and the best scores


type ProgressUpdate = Callable[[Progress], Any]


def open_progress_display(
    setting: bool | ProgressUpdate | None,
) -> contextlib.AbstractContextManager[ProgressUpdate | None]:
    """A function that shows progress on standard error. None shows it only on a terminal."""
    if callable(setting):
        return contextlib.nullcontext(setting)
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (is_terminal if setting is None else setting) or jax.process_index():
        return contextlib.nullcontext()
    return _open_bar() if is_terminal else _open_log()


@contextlib.contextmanager
def _open_log() -> Iterator[ProgressUpdate]:
    """The first update with a history and the last one always get a line."""
    started, due, unprinted = time.monotonic(), -math.inf, ""

    def log_progress(progress: Progress) -> None:
        nonlocal due, unprinted
        if not progress.history:
            return
        seconds = time.monotonic() - started
        percent = "" if progress.fraction is None else f"{progress.fraction:4.0%}  "
        unprinted = f"{seconds:6.0f} s  {percent}{progress.caption}\n"
        if seconds >= due:
            due = seconds + min(max(_MIN_INTERVAL, _INTERVAL_FRACTION * seconds), _MAX_INTERVAL)
            print(unprinted, end="", file=sys.stderr, flush=True)
            unprinted = ""

    yield log_progress
    print(unprinted, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _open_bar() -> Iterator[ProgressUpdate]:
    from rich import console, progress

    columns = (
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda x: bar.update(
            task,
            total=None if x.fraction is None else 1,
            completed=x.fraction,
            description=x.caption,
        )
