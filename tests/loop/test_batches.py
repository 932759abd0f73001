import contextlib
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.loop.batches import BatchQueue
from jaxevo.loop.fingerprints import compute_checksum
from jaxevo.loop.signals import SignalHandler
from tests.loop.common import BATCHES, SIZE, get_snapshot, run_fixed, run_noisy


class Loader:
    """Like many real loaders, it has no index and fills one buffer repeatedly."""

    def __iter__(self):
        buffer = np.empty_like(BATCHES[0])
        for batch in BATCHES:
            buffer[:] = batch
            yield buffer


class Stream(Loader):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        raise NotImplementedError


class Endless:
    def __len__(self):
        return 10**15

    def __getitem__(self, index):
        return BATCHES[index % len(BATCHES)]


@pytest.mark.parametrize(
    "batches", [Loader(), Stream(), Endless(), np.stack(BATCHES), list(map(jnp.asarray, BATCHES))]
)
def test_every_kind_of_loader_gives_the_same_run(batches):
    assert get_snapshot(run_noisy(generations=40, batches=batches)) == get_snapshot(
        run_noisy(generations=40)
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("create_batches", [Loader, lambda: itertools.cycle(BATCHES)])
def test_loader_without_an_index_continues_on_resume(create_batches, tmp_path):
    for generations in (17, 30):
        resumed = run_noisy(
            batches=create_batches(), generations=generations, checkpoint_dir=tmp_path
        )
    assert get_snapshot(resumed) == get_snapshot(run_noisy(generations=30))


def test_loader_without_an_index_continues_after_a_given_state():
    continued = run_noisy(batches=Loader(), generations=5, state=run_noisy(generations=10).state)
    np.testing.assert_array_equal(
        continued.state.population.rows, run_noisy(generations=15).state.population.rows
    )


def test_seeking_skips_repeated_epochs_without_reading_them():
    queue = BatchQueue(Loader(), SignalHandler(), contextlib.nullcontext, 0, 0)
    queue.seek(10**12, compute_checksum(queue.first))
    np.testing.assert_array_equal(queue.peek(1)[0][0], BATCHES[10**12 % len(BATCHES)])


def test_an_iterator_that_is_exhausted_ends_the_run():
    result = run_noisy(batches=iter(BATCHES))
    assert (result.stop_reason, result.generations, result.success) == ("batches", 7, True)


def test_each_generation_gets_its_batch_even_a_short_one():
    def objective(members, batch):
        scores = (members**2).sum(1)
        return scores, {"validation": 0 * scores + batch["x"].sum() + batch["weight"]}

    batches = [{"x": np.full(size, 1.0), "weight": 10.0 * i} for i, size in enumerate([3, 3, 1])]
    options = {"batches": batches, "has_aux": True, "batched": True, "validate": np.sum}
    result = run_fixed(objective, args=(), generations=7, **options)
    assert result.history["aux/validation"].tolist() == [3, 13, 21, 3, 13, 21, 3]
    assert result.history["evaluations"][-1] == 7 * 2 * SIZE


@pytest.mark.parametrize("convert", [list, iter])
def test_pairs_get_consecutive_batches_and_none_is_left_out(convert):
    batches = [np.full(1 if index == 4 else 2, index) for index in range(8)]
    queue = BatchQueue(convert(batches), SignalHandler(), contextlib.nullcontext, 0, 3)
    stacks = [stack.batches[:, 0].tolist() for (stack,) in queue.peek(4)]
    assert stacks == [[0, 1, 2], [3, 3, 3], [4, 4, 4], [5, 6, 7]]
    assert [batch[0] for (batch,) in queue.peek_unstacked(4)] == [0, 1, 2, 3]
    queue.drop(4)
    assert {batch[0] for (batch,) in queue.get_recent()} == set(range(8))
