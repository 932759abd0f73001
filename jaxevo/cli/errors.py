"""Errors and warnings as one message each, with no traceback."""

import difflib
import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Collection
from typing import Any

import typer

from jaxevo.cli import user_code

INTERRUPTED = 130

_EXPECTED = (ValueError, TypeError, OSError, ImportError, MemoryError)
_DEBUG = "JAXEVO_TRACEBACK"
# The library's advice on an objective that returns a vector, and its equivalent in a config.
_VECTOR_ADVICE = "use the optimizer jaxevo.pareto", 'give the problem directions = ["min", "max"]'


def print_status(message: str) -> None:
    """Print a message that is not the result, to standard error."""
    print(message, file=sys.stderr, flush=True)


def find_closest(word: str, known: Collection[str]) -> str | None:
    """Return the known word that `word` most likely misspells or abbreviates."""
    longer = [each for each in known if word and each.startswith(word.lower())]
    return next(iter(difflib.get_close_matches(word.lower(), known, n=1) + longer), None)


def suggest_name(word: str, known: Collection[str]) -> str:
    """Suggest the closest known word, or else list them all."""
    match = find_closest(word, known)
    return f"Did you mean {match}?" if match else f"Choose from: {', '.join(known)}."


def report_errors[**P](command: Callable[P, int]) -> Callable[P, None]:
    """Exit with the status that `command` returns, or with its error as a message."""

    @functools.wraps(command)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with warnings.catch_warnings(), user_code.isolate_modules():
                warnings.showwarning = _show_warning
                status = command(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            for note in _get_notes(interrupt):
                print_status(note)
            status = INTERRUPTED
        except Exception as error:
            if os.environ.get(_DEBUG):
                raise
            print_status(f"error: {_format_error(error)}")
            status = 1
        raise typer.Exit(status)

    return call


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_status(f"warning: {message}")


def _get_notes(error: BaseException) -> list[str]:
    return [x for x in getattr(error, "__notes__", ()) if "JAX_TRACEBACK_FILTERING" not in x]


def _format_error(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.filename}: {error.strerror}."
    if type(error).__module__ == "jax.errors" and isinstance(error, TypeError | IndexError):
        text = (
            f"{text.splitlines()[0]}\nWrite the function with jax.numpy, and jnp.where for an if. "
            'Or, to run a problem of kind "function" in plain Python, set problem.traced = false.'
        )
    else:
        text = "\n".join([text, *_get_notes(error)])
    text = text.replace(*_VECTOR_ADVICE)
    frames = traceback.walk_tb(error.__traceback__)
    if user_frames := [(frame, line) for frame, line in frames if user_code.is_user_frame(frame)]:
        frame, line = user_frames[-1]
        return f"{frame.f_code.co_filename}, line {line}: {type(error).__name__}: {text}"
    if isinstance(error, _EXPECTED):
        return text
    return f"{type(error).__name__}: {text}\nSet {_DEBUG}=1 to see where."
