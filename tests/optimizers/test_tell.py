"""`tell` with rows that were reordered, repaired or otherwise changed since `ask`."""

import functools
import gc
import re
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.optimizers import row_order

MODEL = {"bias": np.ones(2, np.float16), "kernel": np.linspace(1, 2, 300, dtype=np.float32)}
PARTLY_FROZEN = {"depth": 2, "offset": np.float32([1, np.nan]), "x": np.float32([1, 2, 3])}
REPAIRS = {
    "none": lambda rows: rows,
    "round": np.round,
    "clip": lambda rows: rows.clip(-0.2, 0.3),
    "shift and scale": lambda rows: 40 + rows / 8,
    "normalize": lambda rows: rows / np.linalg.norm(rows, axis=-1, keepdims=True),
}


@functools.cache
def compile_ask_and_tell(rescore):
    optimizer = jaxevo.adaptive(8, rescore=rescore)
    return (
        jax.jit(optimizer.init)(0, MODEL),
        jax.jit(optimizer.ask),
        jax.jit(optimizer.tell),
    )


def compute_scores(candidates):
    return sum(np.sum(np.float32(leaf) ** 2, 1) for leaf in candidates.values())


@pytest.mark.parametrize("rescore", [True, False])
@pytest.mark.parametrize("repair", ["none", "round", "normalize"])
def test_row_order_does_not_change_the_search(rescore, repair):
    first, ask, tell = compile_ask_and_tell(rescore)
    rng = np.random.default_rng(0)

    def run_search(permute):
        state = first
        for _ in range(12):
            candidates, state = ask(state)
            order = permute(state.candidate_count)
            rows = jax.tree.map(
                lambda x, order=order: REPAIRS[repair](np.array(x))[order], candidates
            )
            state, _ = tell(state, rows, compute_scores(rows))
        return state

    chex.assert_trees_all_equal(run_search(np.arange), run_search(rng.permutation))


def test_a_large_population_gives_one_result_in_and_out_of_order():
    optimizer = jaxevo.published(8, rescore=False)
    rows, state = jax.jit(optimizer.ask)(optimizer.init(0, jnp.ones(600_000)))
    tell, order = jax.jit(optimizer.tell), np.array([3, 1, 0, 7, 2, 6, 5, 4])
    in_order, reordered = (tell(state, x, x[:, 0])[0] for x in (rows, rows[order]))
    chex.assert_trees_all_equal(in_order, reordered)
    assert in_order.best.fitness == rows[:, 0].min()


@jax.jit
def find_order(asked, told):
    layout = infer_layout(jax.ShapeDtypeStruct(asked.shape[1:], asked.dtype))
    fingerprints = (row_order.compute_fingerprints(layout, [x], x) for x in (asked, told))
    return row_order.find_row_order(*fingerprints, told.sum(1), layout.dtype)


@pytest.mark.parametrize("repair", REPAIRS)
def test_repaired_rows_return_to_their_own_index(repair):
    rng = np.random.default_rng(1)
    asked = rng.normal(size=(40, 12)).astype(np.float32)
    asked[7] = asked[30]
    repaired = REPAIRS[repair](asked)
    told = rng.permutation(repaired)
    np.testing.assert_array_equal(told[find_order(asked, told)], repaired)


def test_replaced_rows_take_the_remaining_indices():
    rng = np.random.default_rng(2)
    asked = rng.normal(size=(40, 12)).astype(np.float32)
    repaired = asked.copy()
    repaired[3], repaired[9] = np.nan, asked[9] + 1e-3
    told = rng.permutation(repaired)
    np.testing.assert_array_equal(told[find_order(asked, told)], repaired)


def test_float64_rows_are_located_below_float32_resolution(float64):
    rng = np.random.default_rng(3)
    asked = 1 + 1e-12 * rng.normal(size=(8, 4))
    told = rng.permutation(asked + 1e-14)
    np.testing.assert_array_equal(told[find_order(asked, told)], asked + 1e-14)


def test_wide_rows_that_differ_in_one_unsampled_column_are_distinguished():
    asked = np.ones((8, 10_001), np.float32)
    asked[np.arange(8), [1, 2, 3, 129, 5_001, 9_997, 9_998, 9_999]] = 2
    told = asked[::-1]
    np.testing.assert_array_equal(told[find_order(asked, told)], asked)


def test_many_rows_may_be_reordered_or_repaired():
    rng = np.random.default_rng(4)
    asked = rng.normal(size=(row_order.MAX_ASSIGNMENT_SIZE + 1, 2)).astype(np.float32)
    asked[::3] = asked[::3].round()
    told = rng.permutation(asked)
    np.testing.assert_array_equal(told[find_order(asked, told)], asked)
    np.testing.assert_array_equal(find_order(asked, asked.round()), np.arange(len(asked)))


def test_compiled_loop_has_no_order_check():
    optimizer = jaxevo.published(8)

    def run_generation(state, _):
        candidates, state = optimizer.ask(state)
        return optimizer.tell(state, candidates, candidates.sum(1))[0], None

    state = jax.eval_shape(optimizer.init, 0, np.ones(21, np.float32))
    shape = "x".join(map(str, state.fingerprints.shape))
    program = jax.jit(lambda state: jax.lax.scan(run_generation, state, length=3)).lower(state)
    uses = [line for line in program.as_text().splitlines() if f"{shape}xui32" in line]
    assert all(re.search(r"func\.func|return", line) for line in uses)


def create_partly_frozen_optimizer(rescore):
    """It searches the first and the last element of "x"."""
    bounds = {"depth": None, "offset": None, "x": [None, 2, None]}
    return jaxevo.published(4, mask=lambda x: x == "x", lower=bounds, upper=bounds, rescore=rescore)


# The next test compiles `tell` with rescoring.
@pytest.mark.parametrize(("rescore", "is_compiled"), [(True, False), (False, False), (False, True)])
def test_changed_frozen_array_replaces_the_stored_one(rescore, is_compiled):
    optimizer = create_partly_frozen_optimizer(rescore)
    tell = jax.jit(optimizer.tell) if is_compiled else optimizer.tell
    state = optimizer.init(0, PARTLY_FROZEN)
    for offset in (1, 1, 100):
        candidates, state = optimizer.ask(state)
        previous = optimizer.best(state)[1]
        candidates = {**candidates, "offset": np.float32([offset, np.nan])}
        state, _ = tell(state, candidates, offset + np.abs(candidates["x"]).sum(1))
        best, fitness = optimizer.best(state)
        assert best["offset"][0] == offset
        np.testing.assert_allclose(fitness, offset + np.abs(best["x"]).sum(), rtol=1e-6)
        assert offset == 100 or fitness <= previous
    assert np.min(optimizer.population(state)[1]) >= 100


def test_change_that_cannot_be_stored_is_rejected():
    optimizer = create_partly_frozen_optimizer(rescore=True)
    candidates, state = optimizer.ask(optimizer.init(0, PARTLY_FROZEN))
    fitness, changed_x = np.arange(8.0), candidates["x"].at[0, 1].set(5)
    for change, message in [
        ({"depth": 3}, "constant 'depth' from 2 to 3"),
        ({"offset": np.arange(16.0).reshape(8, 2)}, "offset is not searched.*rows differ"),
        ({"offset": np.ones(3)}, r"offset must have shape \(2,\)"),
        ({"x": changed_x}, "lower == upper"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.tell(state, candidates | change, fitness)

    stacked = jnp.tile(candidates["offset"] + 1, (8, 1))
    told = candidates | {"x": changed_x, "offset": stacked}
    state, info = jax.jit(optimizer.tell)(state, told, fitness)
    assert (info["failures"], info["best_fitness"]) == (1, 1)
    assert optimizer.best(state)[0]["offset"][0] == 2


def test_settings_are_cached_for_each_strategy_and_freed_with_it():
    state = jaxevo.published(8).init(0, np.ones(21, np.float32))
    results, fitness = [], jnp.arange(16.0)
    for p_crossover in (0.0, 1.0):
        optimizer = jaxevo.published(8, p_crossover=p_crossover)
        results.append(optimizer.ask(state)[0])
        with jax.transfer_guard_host_to_device("disallow"):
            candidates, asked = optimizer.ask(state)
            optimizer.tell(asked, candidates, fitness)
        strategy = weakref.ref(optimizer.strategy)
        del optimizer
        gc.collect()
        assert strategy() is None
    assert not np.array_equal(*results)
