"""Save a state, and load it in a later process. docs/formats.md describes the format."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import State
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.precision import enable_x64_for
from jaxevo.storage.checkpoint import Checkpoint, write_checkpoint
from jaxevo.storage.default_search import adapt_to_stored_search
from jaxevo.storage.directory import MANIFEST_NAME, CheckpointDirectory, open_portable_path
from jaxevo.storage.format_1_checkpoint import Format1Checkpoint
from jaxevo.storage.manifest import Manifest


def save(path: str | os.PathLike[str], state: PyTree, optimizer: Optimizer | None = None) -> None:
    """Add a checkpoint to a directory, which keeps the latest two. A crash corrupts neither.

    Args:
        path: The directory, which is created if necessary.
        state: A `State`, or any pytree of arrays and numbers that holds one.
        optimizer: Record its operators and their settings, for `load` to compare.
    """
    directory = CheckpointDirectory(path)
    with directory.lock():
        if newest := directory.find_newest():
            with open_checkpoint(newest) as checkpoint:
                if checkpoint.run is not None:
                    raise FileExistsError(f"{path} holds a run of minimize. Use another directory.")
        with enable_x64_for(state):
            directory.add(lambda new_path: write_checkpoint(new_path, state, optimizer))


def load(path: str | os.PathLike[str], like: PyTree, optimizer: Optimizer | None = None) -> PyTree:
    """The newest complete checkpoint in a directory that `save` or `minimize` wrote.

    Args:
        path: The directory.
        like: A state of the same model and optimizer, such as a fresh one from `init`. It gives
            the structure and the devices, and a checkpoint that does not fit it is refused.
        optimizer: Also refuse a checkpoint that was saved with other operators or settings.
    """
    newest = CheckpointDirectory(path).find_newest()
    if newest is None:
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    with open_checkpoint(newest) as checkpoint:
        with enable_x64_for(like):
            like = adapt_to_stored_search(like, checkpoint.states, optimizer)
        if isinstance(like, State) and checkpoint.run:
            like = checkpoint.widen_state(like)
        with enable_x64_for(like):
            return checkpoint.read_state(like, optimizer)


def peek_manifest(path: str | os.PathLike[str]) -> Manifest:
    """The newest readable manifest in a directory, or an empty one. No checksum is verified."""
    for manifest_path in sorted(Path(path).glob(f"checkpoint-[0-9]*/{MANIFEST_NAME}"))[::-1]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(manifest_path.read_text(encoding="utf-8"))
    return {}


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """A reader for the format of the checkpoint at `path`."""
    fields = json.loads((path / MANIFEST_NAME).read_text(encoding="utf-8"))
    with open_portable_path(path) as portable_path:
        yield (Format1Checkpoint if fields["format"] == 1 else Checkpoint)(portable_path, fields)
