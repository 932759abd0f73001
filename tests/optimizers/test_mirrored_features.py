"""Each feature works with `mirrored`, or is refused by name. Some tests cover guided search too."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxevo
from jaxevo.benchmarking import Problem
from jaxevo.optimizers import memory
from tests.mirrored_task import (
    MODEL,
    SIZE,
    X,
    assert_trees_equal,
    compute_loss,
    create_guided,
    lower_threshold,
    run_search,
    with_both_searches,
)

FIXED = jaxevo.mirrored(SIZE, rescore=False)


def check_result(result, objective, start):
    np.testing.assert_allclose(objective(result.best), result.fitness, rtol=1e-5)
    assert result.fitness < objective(start)


@with_both_searches
def test_mask_aux_callback_and_target(create_optimizer):
    def compute_with_aux(model):
        return compute_loss(model), {"double": 2 * compute_loss(model)}

    seen, target = [], 0.9 * float(compute_loss(MODEL))
    optimizer = create_optimizer(SIZE, mask=lambda name: name == "kernel")
    options = {"has_aux": True, "target": target, "generations": 500, "every": 1}
    result = run_search(compute_with_aux, MODEL, optimizer, callback=seen.append, **options)
    assert result.stop_reason == "target"
    np.testing.assert_array_equal(result.best["bias"], MODEL["bias"])
    np.testing.assert_allclose(result.history["double"], 2 * result.history["best_fitness"], 1e-6)
    # A later generation does not overwrite an earlier result.
    np.testing.assert_allclose(compute_loss(seen[0].best), seen[0].fitness, rtol=1e-5)
    check_result(result, compute_loss, MODEL)


def test_batched_objective_gives_the_same_search():
    expected, actual = run_search(), run_search(jax.vmap(compute_loss), batched=True)
    np.testing.assert_allclose(*(x.history["best_fitness"] for x in (actual, expected)), rtol=1e-4)


def test_constant_objective_stops_early_at_the_start():
    result = run_search(lambda model: 0 * compute_loss(model), patience=3, generations=50)
    assert result.stop_reason == "patience"
    assert_trees_equal(result.best, MODEL)


@with_both_searches
def test_complex_and_float64_leaves(float64, create_optimizer):
    def compute_norm(model):
        return jnp.sum(abs(model["z"]) ** 2).astype(float) + jnp.sum(model["w"] ** 2)

    model = {"z": np.full((4, 3), 1 + 2j, np.complex64), "w": np.ones((8, 6))}
    result = run_search(compute_norm, model, create_optimizer(SIZE))
    assert (result.best["z"].dtype, result.best["w"].dtype) == (np.complex64, np.float64)
    check_result(result, compute_norm, model)


@pytest.mark.usefixtures("lenient")
def test_tied_nnx_weights_stay_tied():
    def compute_output(model):
        return jnp.mean(model(X) ** 2)

    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    result = run_search(compute_output, model)
    assert result.best.layers[0].kernel is result.best.layers[1].kernel
    check_result(result, compute_output, model)


@pytest.mark.usefixtures("lenient")
def test_shared_equinox_weights_stay_shared():
    def compute_output(shared):
        first, second = shared()
        return jnp.mean(jax.vmap(lambda x: second(first(x)))(X) ** 2)

    layers = tuple(eqx.nn.Linear(8, 8, key=jax.random.key(seed)) for seed in range(2))
    model = eqx.nn.Shared(layers, lambda x: x[1].weight, lambda x: x[0].weight)
    check_result(run_search(compute_output, model), compute_output, model)
    assert jaxevo.find_materialized_leaves(FIXED, model, compute_output) == []


def test_vmap_over_seeds():
    def run_steps(seed):
        state = FIXED.init(seed, MODEL)
        state, _ = jax.lax.scan(lambda x, _: FIXED.step(x, compute_loss), state, length=5)
        return FIXED.best(state)

    models, fitness = jax.jit(jax.vmap(run_steps))(jnp.arange(3))
    assert len(set(fitness.tolist())) == 3
    np.testing.assert_allclose(jax.vmap(compute_loss)(models), fitness, rtol=1e-5)


def ask_and_score(state):
    candidates, state = FIXED.ask(state)
    return state, candidates, jax.vmap(compute_loss)(candidates)


def test_tell_takes_reordered_rows():
    state, order = FIXED.init(0, MODEL), np.array([4, 0, 5, 3, 1, 2])
    for _ in range(3):
        stepped, _ = FIXED.step(state, compute_loss)
        asked, *told = ask_and_score(state)
        state, _ = FIXED.tell(asked, *told)
        np.testing.assert_allclose(state.fitness, stepped.fitness, rtol=1e-5)
        reordered = jax.tree.map(lambda x: np.asarray(x, float)[order], told)
        assert_trees_equal(FIXED.tell(asked, *reordered)[0], state)


def test_tell_refuses_a_repaired_row():
    state, candidates, fitness = ask_and_score(FIXED.init(0, MODEL))
    repaired = candidates | {"kernel": candidates["kernel"].at[3, 7, 5].set(0)}
    with pytest.raises(ValueError, match=r"mirrored.*repaired.*crossing_share"):
        FIXED.tell(state, repaired, fitness)
    state, info = jax.jit(FIXED.tell)(state, repaired, fitness)
    assert info["failures"] == 1
    np.testing.assert_array_equal(state.fitness, fitness.at[3].set(np.inf))


@pytest.mark.parametrize("rescore", [False, True])
def test_as_optax_keeps_an_external_change(rescore):
    """`optax.partition` trains the bias by gradient descent, and evolves a bfloat16 kernel."""
    evolution = jaxevo.as_optax(jaxevo.mirrored(SIZE, rescore=rescore), 0)
    transforms = {"kernel": evolution, "bias": optax.sgd(0.1)}
    transformation = optax.partition(transforms, {name: name for name in MODEL})

    @jax.jit
    def run_step(params, state):
        grads, extra = jax.grad(compute_loss)(params), {"value_fn": compute_loss}
        updates, state = transformation.update(grads, state, params, all_params=params, **extra)
        return optax.apply_updates(params, updates), state

    start = MODEL | {"kernel": jnp.asarray(MODEL["kernel"], jnp.bfloat16)}
    params, state = start, transformation.init(start)
    for _ in range(20):
        params, state = run_step(params, state)
    assert compute_loss(start | {"kernel": params["kernel"]}) < compute_loss(start)
    changed = params | {"kernel": params["kernel"] + 8}
    kernel = run_step(changed, state)[0]["kernel"]
    assert kernel.dtype == jnp.bfloat16
    assert abs(kernel - changed["kernel"]).mean() < 2


def test_bench():
    problem = Problem(compute_loss, MODEL)
    optimizers = {"mirrored": FIXED, "default": lower_threshold(jaxevo.adaptive(SIZE))}
    optimizers["guided"] = create_guided()
    report = jaxevo.bench(optimizers, {"linear": problem}, seeds=2, evaluations=60)
    last = [row["fitness"] for row in report.rows() if row["evaluations"] == 60]
    assert last[:2] == last[2:4]
    assert max(last) < compute_loss(MODEL)


def test_settings_that_need_genes_are_refused():
    with pytest.raises(ValueError, match="init_population cannot start mirrored"):
        FIXED.init_population(0, np.ones((SIZE, 3)))
    with pytest.raises(TypeError, match=r"mirrored.*lower"):
        jaxevo.mirrored(lower=0)
    for name, value in (("lower", 0), ("dtype", jnp.bfloat16)):
        with pytest.raises(ValueError, match=f"{name}.*mirrored"):
            FIXED.replace(**{name: value}).init(0, MODEL)


def test_per_pair_is_refused_where_it_would_be_one_batch():
    batch, transformation = jaxevo.PerPair(np.stack([X, X])), jaxevo.as_optax(FIXED, 0)
    for options in (
        {"args": (batch,)},
        {"batches": [batch], "map": map},
        {"batches": [batch], "batched": True},
        {"batches": [batch], "optimizer": jaxevo.published(SIZE)},
    ):
        with pytest.raises(ValueError, match="PerPair needs"):
            run_search(**options)
    with pytest.raises(ValueError, match="PerPair needs"):
        transformation.update(None, None, MODEL, value_fn=compute_loss, x=batch)


LARGE_MODEL = [jax.ShapeDtypeStruct((2**15, 2**15), jnp.bfloat16)] * 7


def test_memory_of_billions_of_weights_does_not_depend_on_the_population():
    model_bytes = memory.count_bytes(LARGE_MODEL)
    for optimizer, copy_count in (
        (jaxevo.adaptive(), 2),
        (jaxevo.mirrored(4096, rescore=False), 3),
    ):
        estimate = jaxevo.estimate_memory(optimizer, LARGE_MODEL)
        assert estimate.state == pytest.approx(copy_count * model_bytes, rel=1e-3)
        assert estimate.working < 2.1 * model_bytes


def test_ask_and_tell_take_billions_of_weights():
    def run_generation(model):
        candidates, state = FIXED.ask(FIXED.init(0, model))
        return FIXED.tell(state, [x + 0 for x in candidates], jnp.zeros(SIZE))[0]

    assert jax.eval_shape(run_generation, LARGE_MODEL).fingerprints.shape == (SIZE, 1)


def test_memory_error_advises_what_helps(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_bytes", lambda state: 1000)
    with pytest.raises(MemoryError, match=r"use rescore=True, .*, params sharded over \d+ such"):
        FIXED.init(0, MODEL)


@pytest.mark.parametrize("optimizer", [FIXED, jaxevo.published(4, encoding=jaxevo.low_rank(1))])
def test_find_materialized_leaves(optimizer):
    def apply_layers(model, x):
        return (x @ model["shared"] @ jnp.tanh(model["built"]) + model["bias"][None]).sum()

    shapes = {"shared": (2**12, 2**12), "built": (2**12, 8), "bias": (8,)}
    model = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((2, 2**12), jnp.float32)
    assert jaxevo.find_materialized_leaves(optimizer, model, apply_layers, x) == ["built"]
    assert len(jaxevo.find_materialized_leaves(jaxevo.published(4), model, apply_layers, x)) == 3
