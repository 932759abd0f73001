"""The loop of an accelerator, run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxevo
from jaxevo.common.jaxprs import trace_program
from jaxevo.core.sharding import MeshSharding
from jaxevo.loop import chunks, driver
from jaxevo.loop.blocks import MAX_BLOCK_LENGTH, BlockedLoop, choose_loop
from tests.loop.common import get_snapshot, record_compilations, run_fixed, run_noisy


def use_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "choose_loop", lambda *_: BlockedLoop(MAX_BLOCK_LENGTH))


def test_loop_stops_exactly_at_any_index_of_a_block():
    @jax.jit
    def count_until(stop):
        def increment(index, call_count):
            return index + 1, call_count + 1

        # The condition is true again after `stop`.
        return BlockedLoop(4).run(lambda index: index != stop, increment, *jnp.zeros(2, jnp.int32))

    results = [tuple(map(int, count_until(stop))) for stop in range(6)]
    assert results == [(0, 0), (1, 4), (2, 4), (3, 4), (4, 4), (5, 8)]


@pytest.mark.parametrize(
    ("run", "options", "reason"),
    [
        (run_fixed, {"generations": 23}, "generations"),
        (run_fixed, {"target": 0.01}, "target"),
        (run_fixed, {"patience": 4}, "patience"),
        (run_noisy, {"generations": 23}, "generations"),
    ],
)
def test_blocks_do_not_change_the_result(run, options, reason, monkeypatch):
    expected = run(**options)
    use_blocks(monkeypatch)
    assert expected.stop_reason == reason
    assert get_snapshot(run(**options)) == get_snapshot(expected)


def test_one_program_gives_the_same_bits_for_any_chunk_length(optimized, monkeypatch):
    use_blocks(monkeypatch)
    expected = get_snapshot(run_fixed(generations=37))
    monkeypatch.setattr(driver, "_CHUNK_SECONDS", 0)
    with record_compilations() as compilations:
        assert get_snapshot(run_fixed(generations=37)) == expected
    assert not compilations


def test_last_block_does_not_overwrite_the_history_of_a_full_chunk(monkeypatch):
    use_blocks(monkeypatch)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_LENGTH", 3)
    result = run_fixed(lambda x, centre: jnp.abs(x - centre).max(), generations=8)
    np.testing.assert_array_equal(result.history["generation"], np.arange(1, 9))


def print_value(x):
    jax.debug.print("{}", x)
    return x


def multiply_large_matrices(x):
    matrix = jnp.broadcast_to(x[0], (2000, 2000))
    return matrix @ matrix


@pytest.mark.parametrize(
    ("platform", "gene_count", "function", "max_count", "expected"),
    [
        ("gpu", 3, abs, 128, MAX_BLOCK_LENGTH),
        ("gpu", 3, abs, 2, 2),
        ("cpu", 3, abs, 128, 1),
        ("gpu", 10**6, abs, 128, 1),
        ("gpu", 3, print_value, 128, 1),
        ("gpu", 3, lambda x: jax.pure_callback(np.abs, x, x), 128, 1),
        ("gpu", 3, multiply_large_matrices, 128, 1),
        ("gpu", 3, lambda x: lax.fori_loop(0, 1000, lambda _, x: x + 1, x), 128, 1),
        ("gpu", 3, lambda x: lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x), 128, 1),
    ],
)
def test_only_cheap_pure_generations_on_an_accelerator_run_in_blocks(
    platform, gene_count, function, max_count, expected, monkeypatch
):
    params = jax.ShapeDtypeStruct((gene_count,), np.float32)
    state = jax.eval_shape(jaxevo.published(4).init, 0, params)
    program = trace_program(function, np.ones(3, np.float32))
    monkeypatch.setattr(MeshSharding, "platform", platform)
    assert choose_loop(state, program, max_count).block_length == expected
