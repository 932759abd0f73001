"""Replace an output file atomically."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. A crash or a full disk leaves the old file intact."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
