"""One batch for each generation, or for each mirrored pair, from any Python loader."""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.batches import PerPair
from jaxevo.loop.fingerprints import compute_checksum
from jaxevo.loop.signals import SignalHandler
from jaxevo.optimizers.precision import Scope

type Batch = tuple[PyTree, ...]  # the objective's arguments for a generation: one batch, or none

MAX_PAIRED_DRAW_COUNT = 64  # batches on which a mirrored search is compared with its start


class BatchQueue:
    """A queue of batches. It reads ahead for a chunk, and keeps what the chunk did not use.

    With a `pair_count`, each entry stacks that many of the loader's batches in a `PerPair`.
    """

    def __init__(
        self,
        batches: Any,
        signals: SignalHandler,
        user_scope: Scope,
        position: int,
        pair_count: int,
    ) -> None:
        self._source, self._signals, self._user_scope = batches, signals, user_scope
        with user_scope():
            self._is_indexable = is_indexable = _is_indexable(batches)
        self._pair_count = pair_count
        # A change of shapes ends a stack early, so the index of a stack's batches is not known.
        self.has_index = (is_indexable and not pair_count) or batches is None
        is_loader = is_indexable or isinstance(batches, Iterable)
        if batches is not None and (not is_loader or isinstance(batches, Mapping | str | bytes)):
            advice = "what it returns" if callable(batches) else "fixed data as args=(data,)"
            raise TypeError(
                f"batches must be a sequence or an iterable of batches, but it is a "
                f"{type(batches).__name__}. Pass {advice}."
            )
        self.position = position if self.has_index else 0  # the index of the next batch
        self._pending: collections.deque[Batch] = collections.deque()
        recent_count = pair_count and -(-MAX_PAIRED_DRAW_COUNT // pair_count)
        self._recent: collections.deque[Batch] = collections.deque(maxlen=recent_count)
        self._epoch_count = 0
        self._stream = self._read_batches(self.position)
        if not self.peek(1):
            raise ValueError("batches is empty. If it is an iterator, it may be exhausted.")
        self.first = self.latest = self.peek(1)[0]

    @property
    def is_iterator(self) -> bool:
        return isinstance(self._source, Iterator)

    def seek(self, position: int, first_checksum: int | None) -> None:
        """Continue a run that used `position` batches, and whose first had `first_checksum`.

        A loader without an index is read up to there if it starts with that batch again. One that
        does not is reshuffled or has advanced, so at most a part of an epoch is skipped.
        """
        if self.has_index:
            self._pending.clear()
            self.position, self._stream = position, self._read_batches(position)
            self.latest = self.get_batch(max(position - 1, 0))
        elif first_checksum == compute_checksum(self.first):
            self._skip_batches(position)
        elif isinstance(self._source, Sized) and not self.is_iterator:
            with contextlib.suppress(TypeError, NotImplementedError, ZeroDivisionError):
                self._skip_batches(position % len(self._source))

    def seek_after_state(self, generation: int) -> None:
        """Go to the batch after those of a given state. An iterator is there already."""
        if generation and not self.has_index and not self.is_iterator:
            first_checksum = compute_checksum(self.first)
            self._pending.clear()
            self._stream = self._read_batches(0)  # shows whether the loader repeats itself
            self.first = self.latest = next(iter(self.peek(1)), self.first)
            self.seek(generation, first_checksum)

    def get_batch(self, generation: int) -> Batch:
        """The batch of a generation, or from a loader without an index its first."""
        with self._user_scope():
            return next(self._read_batches(generation)) if self.has_index else self.first

    def peek(self, count: int) -> list[Batch]:
        """The next batches, or fewer if the loader is exhausted."""
        if self._source is None:
            return [()] * count
        if count > len(self._pending):
            with self._signals.allow_interrupt(), self._user_scope():
                self._pending.extend(itertools.islice(self._stream, count - len(self._pending)))
        return list(itertools.islice(self._pending, count))

    def peek_unstacked(self, count: int) -> list[Batch]:
        """Like `peek`, but with one of the loader's batches in each entry."""
        if self._source is None or not self._pair_count:
            return self.peek(count)
        return self._unstack_batches(self.peek(-(-count // self._pair_count)))[:count]

    def get_recent(self) -> list[Batch]:
        """The loader's last used batches, the latest first. They stand in for exhausted ones."""
        if self._source is None or not self._pair_count:
            return [self.latest]
        return self._unstack_batches(reversed(self._recent or [self.latest]))

    def _unstack_batches(self, stacks: Iterable[Batch]) -> list[Batch]:
        return [(x.get_batch(i),) for (x,) in stacks for i in range(self._pair_count)]

    def drop(self, count: int) -> None:
        self.position += count
        for _ in range(min(count, len(self._pending))):
            self.latest = self._pending.popleft()
            self._recent.append(self.latest)

    def _skip_batches(self, count: int) -> None:
        """If the second epoch starts like the first, whole epochs need not be read."""
        first_epoch, is_first_epoch = self._epoch_count, True
        while self.position < count and (upcoming := self.peek(1)):
            if is_first_epoch and self._epoch_count > first_epoch:
                is_first_epoch, epoch_length = False, self.position
                if compute_checksum(upcoming[0]) == compute_checksum(self.first):
                    self.position += (count - self.position) // epoch_length * epoch_length
                    continue
            self.drop(1)

    def _read_batches(self, position: int) -> Iterator[Batch]:
        if self._source is None:
            return itertools.repeat(())
        batches = self._read_source(position)
        return _stack_for_pairs(batches, self._pair_count) if self._pair_count else batches

    def _read_source(self, position: int) -> Iterator[Batch]:
        if self._is_indexable:
            for index in itertools.count(position) if len(self._source) else ():
                yield (jax.tree.map(_to_array, self._source[index % len(self._source)]),)
        else:
            is_empty = False
            while not is_empty:
                is_empty = True
                self._epoch_count += 1
                for batch in self._source:
                    is_empty = False
                    yield (jax.tree.map(_copy_to_array, batch),)


def get_batch_signature(batch: Batch) -> tuple[pytrees.StaticTree, Hashable]:
    """Batches with one signature share one compiled program."""
    arrays, static_tree = pytrees.partition_tree(batch)
    return static_tree, tuple((array.shape, array.dtype) for array in arrays)


def stack_arrays(batches: list[Any], length: int) -> list[Any]:
    """The arrays of batches with one signature, stacked, and repeated up to `length`."""
    leaves = itertools.islice(itertools.cycle(map(pytrees.get_arrays, batches)), length)
    return [
        (_stack_on_device if isinstance(arrays[0], jax.Array) else np.stack)(arrays)
        for arrays in zip(*leaves, strict=True)
    ]


_stack_on_device = jax.jit(jnp.stack)


def _stack_for_pairs(batches: Iterator[Batch], pair_count: int) -> Iterator[Batch]:
    """Consecutive batches with one signature share a generation, so none is left out."""
    for (static_tree, _), matching in itertools.groupby(batches, get_batch_signature):
        if isinstance(static_tree.combine_arrays(itertools.repeat(None))[0], PerPair):
            yield from matching
            continue
        for group in itertools.batched(matching, pair_count):
            yield (PerPair(*static_tree.combine_arrays(stack_arrays([*group], pair_count))),)


def _is_indexable(batches: Any) -> bool:
    has_methods = hasattr(batches, "__len__") and hasattr(batches, "__getitem__")
    if isinstance(batches, Mapping) or not has_methods:
        return False
    try:
        _ = len(batches) and batches[0]
    except (NotImplementedError, TypeError):  # a stream that inherits these methods, as in PyTorch
        return False
    return True


def _to_array(leaf: Any) -> Any:
    """Numbers and other libraries' tensors become data. As constants, each would compile again."""
    is_data = isinstance(leaf, int | float) or hasattr(leaf, "__array__")
    return np.asarray(leaf) if is_data and not isinstance(leaf, jax.Array) else leaf


def _copy_to_array(leaf: Any) -> Any:
    """A loader may reuse one buffer while its earlier batches are still queued."""
    leaf = _to_array(leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
