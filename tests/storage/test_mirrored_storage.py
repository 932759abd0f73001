"""A search without genes is stored and resumed, and so is the one that `adaptive` ran before."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo.storage.checkpoint import name_arrays
from tests.fixtures import scenarios
from tests.fixtures.scenarios import GENERATION_COUNT, convert_to_lists, copy_fixtures
from tests.mirrored_task import (
    MODEL,
    SIZE,
    X,
    assert_trees_equal,
    compute_loss,
    create_guided,
    lower_default_threshold,
    lower_threshold,
    run_search,
    with_both_searches,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_noisy_loss(model, batch, key):
    return compute_loss(model, batch) + 0.01 * jax.random.normal(key)


def compute_host_loss(model):
    return np.mean((X @ model["kernel"] + model["bias"]) ** 2)


def read_manifest(directory):
    return json.loads(max(directory.glob("*/checkpoint.json")).read_text(encoding="utf-8"))


CALLS = {
    "bfloat16, guide and validate": {
        "model": MODEL | {"kernel": MODEL["kernel"].astype(jnp.bfloat16)},
        "optimizer": jaxevo.mirrored(SIZE, guide=optax.adam(0.02)),
        "validate": compute_loss,
        "every": 3,
    },
    "ragged batches and a key": {
        "objective": compute_noisy_loss,
        "batches": [X, X + 1, X - 1, X[:3]],
    },
    "map": {"objective": compute_host_loss, "map": map},
    "guided, batches and validate": {
        "objective": compute_noisy_loss,
        "optimizer": create_guided(),
        "batches": [X, X + 1],
        "validate": compute_loss,
        "every": 3,
    },
    "guided, map": {"objective": compute_host_loss, "optimizer": create_guided(), "map": map},
}


@pytest.mark.parametrize("name", CALLS)
def test_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    call = CALLS[name] | {"optimizer": CALLS[name].get("optimizer", jaxevo.mirrored(SIZE))}
    call["optimizer"] = call["optimizer"].replace(budget=np.float32(100))
    expected = run_search(**call)
    run_search(**call, generations=3, checkpoint_dir=tmp_path)
    actual = run_search(**call, checkpoint_dir=tmp_path)
    assert_trees_equal((actual.state, actual.best), (expected.state, expected.best))
    assert_trees_equal(dict(actual.history), dict(expected.history))


def test_loaded_state_continues(tmp_path):
    optimizer = jaxevo.mirrored(SIZE, rescore=False, budget=100)
    first = run_search(optimizer=optimizer, generations=3)
    jaxevo.save(tmp_path, first.state, optimizer)
    state = jaxevo.load(tmp_path, optimizer.init(1, MODEL), optimizer)
    assert_trees_equal(state, first.state)
    actual = run_search(optimizer=optimizer, generations=3, state=state)
    assert_trees_equal(actual.state, run_search(optimizer=optimizer).state)

    manifest = read_manifest(tmp_path)
    assert (manifest["width"], manifest["states"][0]["encoding"]) == (None, "mirrored")
    assert "mutants" not in manifest["states"][0]
    with pytest.raises(ValueError, match="encoding was mirrored"):
        jaxevo.load(tmp_path, jax.eval_shape(jaxevo.published(SIZE, rescore=False).init, 0, MODEL))
    with pytest.raises(ValueError, match="another optimizer"):
        jaxevo.published(SIZE).step(state, compute_loss)


@with_both_searches
def test_state_changes_precision_between_traced_and_host_runs(create_optimizer):
    model, optimizer = MODEL | {"kernel": MODEL["kernel"].astype(float)}, create_optimizer(SIZE)
    traced = run_search(model=model, optimizer=optimizer)
    host = run_search(compute_host_loss, model, optimizer, state=traced.state, map=map)
    assert (host.best["bias"].dtype, host.best["kernel"].dtype) == (np.float32, np.float64)
    last = run_search(model=model, optimizer=optimizer, state=host.state)
    assert jax.tree.map(jax.typeof, last.state) == jax.tree.map(jax.typeof, traced.state)
    assert last.fitness <= host.fitness <= traced.fitness
    np.testing.assert_allclose(compute_loss(last.best), last.fitness, rtol=1e-5)


@with_both_searches
def test_run_that_detected_noise_loads_and_resumes(tmp_path, create_optimizer):
    generator, optimizer = np.random.default_rng(0), create_optimizer(SIZE)

    def add_noise(model):
        return compute_host_loss(model) + generator.normal()

    result = run_search(
        add_noise, MODEL, optimizer, map=map, generations=3, checkpoint_dir=tmp_path
    )
    assert result.state.spec.rescore
    state = jaxevo.load(tmp_path, optimizer.init(0, MODEL))
    assert_trees_equal(state.strategy, result.state.strategy)
    assert (
        run_search(add_noise, MODEL, optimizer, map=map, checkpoint_dir=tmp_path).generations == 6
    )


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", scenarios.FORMAT_2_RUNS)
def test_stored_run_opens_whole_and_resumes(name, tmp_path):
    """A renamed array, or another perturbation for a seed, needs a new format and a migration."""
    scenario = scenarios.FORMAT_2_RUNS[name]
    for directory, expected in copy_fixtures(name, tmp_path):
        names = [x[0] for x in read_manifest(directory)["arrays"] if x[0].startswith("state/")]
        stored = scenario.run(directory)
        actual = scenarios.summarize_result(scenario, stored)
        np.testing.assert_equal(actual["history"], expected["history"])
        for pair in zip(*(x["population"] + x["best"] for x in (actual, expected)), strict=True):
            np.testing.assert_allclose(*pair, 1e-6, 1e-7)  # Decoding rounds as the device does.
        assert scenario.run(directory, 3 * GENERATION_COUNT).fitness < stored.fitness
    assert list(name_arrays({"state": stored.state})) == names


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("name", "search"), [("adaptive", "mirrored"), ("noisy", "mirrored"), ("noisy", "guided")]
)
def test_dense_run_of_a_large_model_resumes_with_its_own_search(name, search, tmp_path):
    scenario = scenarios.RUNS[name]
    optimizer = lower_threshold(scenario.create_optimizer(), search)
    copies = (copy_fixtures(name, tmp_path / x) for x in ("actual", "expected"))
    for (directory, _), (other_directory, _) in zip(*copies, strict=True):
        actual = scenario.run(directory, GENERATION_COUNT + 3, optimizer)
        assert_trees_equal(actual.state, scenario.run(other_directory, GENERATION_COUNT + 3).state)


@pytest.mark.usefixtures("lenient")
def test_dense_state_of_a_large_model_loads_into_a_mirrored_like(tmp_path, monkeypatch):
    lower_default_threshold(monkeypatch)
    optimizer = jaxevo.adaptive(12)
    like = optimizer.init(0, scenarios.START)
    assert like.pair_count
    for directory, expected in copy_fixtures("noisy", tmp_path):
        state = jaxevo.load(directory, like)
        np.testing.assert_equal(
            convert_to_lists(optimizer.population(state)), expected["population"]
        )
        assert_trees_equal(jaxevo.load(directory, jax.eval_shape(lambda: like), optimizer), state)
        assert optimizer.step(state, scenarios.compute_distance)[1]["generation"] == 13
        with pytest.raises(ValueError, match="encoding was None"):
            jaxevo.load(directory, like, jaxevo.mirrored(12))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("search", ["mirrored", "guided"])
def test_tree_of_dense_states_loads_into_a_like_without_genes(search, tmp_path, monkeypatch):
    def create_tree(optimizer, key):
        return {
            "optax": jaxevo.as_optax(optimizer, key).init(scenarios.START),
            "sweep": jax.vmap(optimizer.init, (0, None))(key + jnp.arange(2), scenarios.START),
        }

    lower_default_threshold(monkeypatch, search)
    optimizer = jaxevo.adaptive(12)
    saved = create_tree(optimizer.replace(alternatives=()), 1)
    jaxevo.save(tmp_path, saved, optimizer)
    assert_trees_equal(jaxevo.load(tmp_path, create_tree(optimizer, 0)), saved)
