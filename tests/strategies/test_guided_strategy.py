"""The guided search without a stored population: its update, its members and its features."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from scipy import stats

import jaxevo
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.kernels import random, uniform_offsets
from jaxevo.operators import guided_mutation
from tests.core.test_sharding import create_mesh
from tests.mirrored_task import MODEL, compute_loss, create_guided, run_search

SIZE, GENE_COUNT = 16, 64
START = np.where(np.arange(GENE_COUNT) % 8, 1, 1e-6).astype(np.float32)  # for the scale probes
OPTIMIZERS = {rescore: create_guided(SIZE, rescore=rescore) for rescore in (False, True)}
with_rescore = pytest.mark.parametrize("rescore", [False, True])


def compute_distance(x, shift=0.0):
    return jnp.sum((x - 0.5) ** 2) + shift


@functools.partial(jax.jit, static_argnums=0)
def run_step(optimizer, state, shift=0.0):
    return optimizer.step(state, compute_distance, shift)


def run_steps(optimizer, count, start=START):
    state = optimizer.init(0, start)
    for _ in range(count):
        state, _ = run_step(optimizer, state, 0.0)
    return state


@pytest.mark.parametrize(
    ("size", "gene_count", "settings", "expected"),
    [
        (None, 2**17, {}, "guided"),
        (None, 2**17 - 1, {}, "genetic"),
        (2**14, 257, {"rescore": False, "chunk_size": 8}, "guided"),
        (2**14, 256, {}, "genetic"),
        (None, 10**6, {}, "mirrored"),
        (None, 2**17, {"crossing_share": 0}, "genetic"),
        (None, 2**17, {"lower": -1}, "genetic"),
    ],
)
def test_adaptive_selects_the_search_by_size(size, gene_count, settings, expected):
    layout = infer_layout(np.zeros(gene_count, np.float32))
    optimizer = jaxevo.adaptive(size, **settings).specialize(layout)
    assert optimizer.strategy.get_config()["name"] == expected


@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_sum_of_offsets_is_that_of_the_samples(branch, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **x: x[branch](*args))
    key, indices = random.wrap_key(jnp.uint32([1, 2])), jnp.arange(5, 24)
    weights, deviation = jnp.linspace(-1, 2, 19), jnp.linspace(0, 3, 50)
    offsets = uniform_offsets.sample_offsets(key, indices, jnp.ones(19, bool), deviation)
    actual = uniform_offsets.sum_offsets(key, indices, weights, deviation)
    np.testing.assert_allclose(actual, weights @ offsets, atol=1e-5)
    assert np.std(offsets[:, 1:] / deviation[None, 1:]) == pytest.approx(1, abs=0.05)


@with_rescore
def test_scores_belong_to_members_and_the_start_is_first(rescore):
    optimizer = OPTIMIZERS[rescore]
    state = optimizer.init(0, START)
    np.testing.assert_array_equal(optimizer.population(state)[0][0], START)
    np.testing.assert_array_equal(optimizer.ask(state)[0][0], START)
    previous = compute_distance(START) * (1 + 1e-6)
    for generation in range(1, 9):
        state, info = run_step(optimizer, state, 0.0)
        (members, fitness), (best, lowest) = optimizer.population(state), optimizer.best(state)
        np.testing.assert_allclose(np.sum((members - 0.5) ** 2, 1), fitness, rtol=1e-5)
        np.testing.assert_allclose(compute_distance(best), lowest, rtol=1e-5)
        assert lowest <= min(previous, fitness.min())
        assert info["evaluations"] == generation * SIZE * (1 + rescore)
        previous = lowest


@with_rescore
def test_step_follows_the_ranks_of_the_asked_samples(rescore):
    optimizer = OPTIMIZERS[rescore]
    state = run_steps(optimizer, 2 - rescore, START / 10)  # The next step is the first.
    candidates, asked = optimizer.ask(state)
    fitness = np.sum((np.asarray(candidates) - 0.5) ** 2, 1)
    order = np.random.default_rng(0).permutation(len(fitness))
    told, _ = optimizer.tell(asked, np.asarray(candidates)[order], fitness[order])
    old, new, stepped = (
        x.strategy.internal.distribution for x in (state, told, run_step(optimizer, state, 0.0)[0])
    )
    np.testing.assert_allclose(new.mean, stepped.mean, atol=1e-6)
    weights = stats.zscore(stats.rankdata(fitness[rescore:]))  # without the elite
    expected = weights @ (np.asarray(candidates[rescore:]) - np.asarray(old.mean))
    assert np.corrcoef(expected, old.mean - new.mean)[0, 1] > 0.9999
    with pytest.raises(ValueError, match="repaired"):
        optimizer.tell(asked, candidates.at[3, 0].set(7), fitness)


def test_it_converges_like_the_operator_from_mixed_magnitudes():
    operator = jaxevo.genetic(SIZE, mutation=guided_mutation(), crossing_share=0, rescore=False)
    actual, expected = (run_steps(x, 150).best.fitness for x in (OPTIMIZERS[False], operator))
    assert actual < min(2 * expected, 1)  # Without scale probes, the smallest genes would leave 2.


def test_outage_changes_neither_the_best_member_nor_the_distribution():
    optimizer = OPTIMIZERS[True]
    state = before = run_steps(optimizer, 5)
    for _ in range(12):
        state, info = run_step(optimizer, state, float("nan"))
    assert info["failures"] == 2 * SIZE
    np.testing.assert_allclose(optimizer.best(state)[0], optimizer.best(before)[0], atol=1e-6)
    assert state.best.fitness == before.best.fitness
    jax.tree.map(np.testing.assert_array_equal, state.strategy.internal, before.strategy.internal)


@with_rescore
def test_as_optax_lets_an_external_change_compete(rescore):
    transformation = jaxevo.as_optax(OPTIMIZERS[rescore], 0)
    update = jax.jit(functools.partial(transformation.update, None, value_fn=compute_distance))
    state, optimum = transformation.init(START), jnp.full(GENE_COUNT, 0.5, jnp.float32)
    for params in (jnp.asarray(START), optimum, optimum + 9):
        updates, state = update(state, params)
    np.testing.assert_array_equal(optax.apply_updates(params, updates), optimum)


def test_run_resumes_on_a_mesh(tmp_path):
    expected = run_search(optimizer=create_guided(budget=100))
    run_search(optimizer=create_guided(budget=100), generations=3, checkpoint_dir=tmp_path)
    optimizer = create_guided(budget=100, mesh=create_mesh(AxisType.Explicit, members=2, genes=2))
    actual = run_search(optimizer=optimizer, checkpoint_dir=tmp_path)
    np.testing.assert_allclose(*(x.history["mean_fitness"] for x in (actual, expected)), rtol=1e-4)
    np.testing.assert_allclose(compute_loss(actual.best), actual.fitness, rtol=1e-5)


@pytest.mark.usefixtures("optimized")
def test_memory_does_not_grow_with_the_population():
    params = jax.ShapeDtypeStruct((2**17,), jnp.float32)
    memory = jaxevo.estimate_memory(jaxevo.adaptive(1024), params, compute_distance)
    assert memory.total < 1024 * 2**17 * 4 / 16


def test_state_is_refused_by_another_optimizer():
    state = jax.eval_shape(create_guided().init, 0, MODEL)
    for optimizer in (jaxevo.mirrored(), jaxevo.adaptive(crossing_share=0)):
        with pytest.raises(ValueError, match="another optimizer"):
            optimizer.step(state, compute_loss)
