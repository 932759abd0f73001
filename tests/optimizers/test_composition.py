"""The optimizer under `jit`, `scan`, `vmap` and `export`."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo

START = np.ones(3, np.float32)


def compute_sphere(x):
    return jnp.sum(x * x)


@pytest.mark.parametrize("preset", [jaxevo.published, jaxevo.adaptive])
@pytest.mark.parametrize("rescore", [True, False])
def test_each_entry_point_traces_once(preset, rescore):
    """A state keeps its dtypes, weak types included, so the cache of `jit` hits."""
    chex.clear_trace_counter()
    optimizer = preset(rescore=rescore)

    def limit_to_one_trace(function):
        return jax.jit(chex.assert_max_traces(function, n=1)).eval_shape

    init, ask, tell = (
        limit_to_one_trace(optimizer.init),
        limit_to_one_trace(optimizer.ask),
        limit_to_one_trace(optimizer.tell),
    )
    step, best = (
        limit_to_one_trace(lambda state: optimizer.step(state, compute_sphere)),
        limit_to_one_trace(optimizer.best),
    )
    for seed in range(2):
        state = init(seed, START)
        for _ in range(2):
            candidates, state = ask(state)
            state, _ = tell(state, candidates, np.zeros(len(candidates), np.float32))
            state, _ = step(state)
            assert best(state)[0].shape == (3,)


def test_a_new_optimizer_with_other_numbers_compiles_nothing(caplog):
    def run_search(p_crossover, seed):
        optimizer = jaxevo.published(8, p_crossover, rescore=False)
        state, _ = optimizer.step(optimizer.init(seed, START), compute_sphere)
        candidates, state = optimizer.ask(state)
        return optimizer.best(optimizer.tell(state, candidates, np.zeros(8))[0])

    run_search(0.8, 0)
    with jax.log_compiles():
        run_search(0.3, 1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(START)
    assert "Compiling" in caplog.text


def test_a_seed_a_typed_key_and_a_legacy_key_are_equivalent():
    keys = 7, np.int64(7), jnp.array(7), jax.random.key(7), jax.random.PRNGKey(7)
    chex.assert_trees_all_equal(*(jaxevo.published(8).init(key, START) for key in keys))


def test_every_bit_of_a_seed_changes_the_key():
    seeds = [5, -5, 5 + 2**32, 5 - 2**32, 5 + 2**63, 5 + 2**64, 5 + 2**100, np.uint64(5 + 2**33)]
    keys = {tuple(jaxevo.published(8).init(seed, START).key.tolist()) for seed in seeds}
    assert len(keys) == len(seeds)


def test_debug_nans_and_the_rbg_generator():
    """Outside `jit`, so that every intermediate result is checked."""
    optimizer = jaxevo.published(8, lower=[None, 1, 0], upper=[2, 1, None], rescore=False)
    with jax.debug_nans(True), jax.default_prng_impl("rbg"):
        for key in (7, 2**40, jax.random.key(7), jax.random.PRNGKey(7)):
            state = optimizer.init(key, START)
        state, _ = optimizer.step(state, lambda x, key: compute_sphere(x) + jax.random.uniform(key))
        candidates, state = optimizer.ask(state)
        state, _ = optimizer.tell(state, candidates[::-1], np.arange(8))
        tx = jaxevo.as_optax(optimizer, 7)
        _, tx_state = tx.update(None, tx.init(START), START, value_fn=compute_sphere)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((state, tx_state)))


def test_a_sweep_is_one_program_and_equals_the_single_runs():
    chex.clear_trace_counter()

    def run_search(key, p_crossover, p_mutation, upper, scale):
        optimizer = jaxevo.published(
            8, p_crossover, p_mutation, lower=-1, upper=upper, scale=scale, rescore=False
        )
        state = optimizer.init(key, START)
        state, _ = jax.lax.scan(
            lambda state, _: optimizer.step(state, compute_sphere), state, length=5
        )
        return optimizer.population(state)[0]

    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    settings = np.float32([[0.8, 0.2, 2, 1], [0.5, 0.5, 0.5, 0.1], [0, 0, 3, 1e-4]])
    swept = jax.jit(jax.vmap(chex.assert_max_traces(run_search, n=1)))(keys, *settings.T)
    single = jax.jit(lambda key: run_search(key, *settings[1].tolist()))(keys[1])
    np.testing.assert_allclose(swept[1], single, atol=1e-5)
    assert swept[1].max() <= 0.5
    np.testing.assert_allclose(swept[2], 1, atol=1e-3)


def test_adaptive_maps_over_seeds_starts_and_budgets_at_float64_resolution(float64):
    target = 1e-10 * np.arange(3) + 1

    def run_search(key, start, budget):
        def run_step(state, _):
            return optimizer.step(state, lambda x: compute_sphere(x - target))

        optimizer = jaxevo.adaptive(budget=budget, rescore=False)
        state, info = jax.lax.scan(run_step, optimizer.init(key, start), length=400)
        return optimizer.best(state), info["best_fitness"][79]

    keys, starts = jax.random.split(jax.random.key(0)), np.array([[0.0] * 3, [2.0] * 3])
    budgets = np.array([6_000, 12_500])
    (best, fitness), early_fitness = jax.jit(jax.vmap(run_search))(keys, starts, budgets)
    assert 0 <= early_fitness.min() < early_fitness.max() < 1e-3
    assert best.dtype == fitness.dtype == np.float64
    np.testing.assert_allclose(best, [target] * 2, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["population_size", "chunk_size"])
def test_a_size_cannot_be_swept(name):
    with pytest.raises(TypeError, match=f"{name} sets the size of arrays"):
        jax.vmap(lambda size: jaxevo.published(**{name: size}))(np.arange(8, 10))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("optimizer", "genes"),
    [
        (jaxevo.published(1_024), 131_072),
        (jaxevo.published(16_384, p_mutation=0.1, distance="best", rescore=False), 64),
        (jaxevo.adaptive(lower=-5, upper=5, rescore=False), 10),
        (jaxevo.adaptive(), 25_450),
    ],
    ids=["wide", "tall", "adaptive, few genes", "adaptive, many genes"],
)
def test_a_generation_lowers_for_accelerators_with_no_loop_and_no_callback(
    optimizer, genes, platform
):
    state = jax.eval_shape(optimizer.init, 0, jax.ShapeDtypeStruct((genes,), np.float32))
    leaves, structure = jax.tree.flatten(state)
    step = jax.jit(
        lambda *x: jax.tree.leaves(optimizer.step(structure.unflatten(x), compute_sphere))
    )
    program = jax.export.export(step, platforms=[platform])(*leaves).mlir_module()
    assert f"x{genes}xf32" in program
    assert not re.findall(r"stablehlo\.(?:while|send|recv|infeed|outfeed)|@\w*callback", program)
