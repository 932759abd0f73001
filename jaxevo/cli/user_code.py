"""Load what a config names as `path.py:name`."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

_PREFIX = "_jaxevo_user_"


class Source(NamedTuple):
    path: Path
    text: bytes


_modules: dict[Source, ModuleType] = {}


@contextmanager
def isolate_modules() -> Iterator[None]:
    """Within one command a file runs once, however many names are taken from it."""
    search_path = list(sys.path)
    try:
        yield
    finally:
        _modules.clear()
        sys.path[:] = search_path


def split_reference(reference: str) -> tuple[str, str]:
    """The file and the name in `path.py:name`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"must be written as path.py:name, but it is {reference!r}")
    return file, name


def load_value(reference: str) -> Any:
    """The value of `name` once `path.py` has run. The file may import sibling modules."""
    file, name = split_reference(reference)
    values = vars(_load_module(Path(file)))
    if name not in values:
        public = (key for key in values if key[0] != "_" and type(values[key]) is not ModuleType)
        defined = ", ".join(public) or "nothing"
        raise ValueError(f"{file} does not define {name}. It has: {defined}.")
    return values[name]


def load_function(reference: str | None, *arguments: str, keywords: Sequence[str] = ()) -> Any:
    """Load a function that must accept `arguments`, or return None without a reference."""
    if reference is None:
        return None
    if not callable(value := load_value(reference)):
        raise TypeError(f"{reference} must be a function, but it is {type(value).__name__}.")
    if arguments and inspect.isfunction(value):
        signature = inspect.signature(value, follow_wrapped=False)
        try:
            signature.bind(*arguments, **dict.fromkeys(keywords))
        except TypeError:
            expected, actual = ", ".join([*arguments, *keywords]), ", ".join(signature.parameters)
            raise TypeError(f"{reference} must take ({expected}), not ({actual}).") from None
    return value


def is_user_frame(frame: FrameType) -> bool:
    """Whether a frame of a traceback is in a user's file."""
    return frame.f_globals.get("__name__", "").startswith(_PREFIX)


def get_sources() -> dict[str, Source]:
    """The files that have run, by the names of their modules."""
    return {module.__name__: source for source, module in _modules.items()}


def execute_source(module: ModuleType, source: Source) -> None:
    path = source.path
    try:
        code = compile(source.text, path, "exec")
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: SyntaxError: {error.msg}") from None
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    try:
        exec(code, vars(module))
    except SystemExit:
        raise ValueError(
            f'{path} exits when it is loaded. Put its script under if __name__ == "__main__".'
        ) from None


def _load_module(path: Path) -> ModuleType:
    source = next((each for each in _modules if each.path == path), None)
    if source is None:
        source, module = Source(path, path.read_bytes()), ModuleType(f"{_PREFIX}{len(_modules)}")
        _modules[source] = sys.modules[module.__name__] = module
        execute_source(module, source)
    return _modules[source]
