"""When `adaptive` runs the surrogate search, and how it combines with the other features."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo.core.parameter_layout import infer_layout
from jaxevo.optimizers.workload import Workload
from jaxevo.strategies.surrogate.phases import GENETIC

START, BOUNDS = np.array([-1.5, 2.0, 0.5]), {"lower": -3.0, "upper": 3.0}


def compute_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def get_search_name(state):
    return json.loads(state.spec.strategy_names)["name"]


def run_host_search(objective=compute_rosenbrock, optimizer=None, **options):
    optimizer = optimizer or jaxevo.adaptive(**BOUNDS)
    return jaxevo.minimize(objective, START, optimizer, **{"key": 0, "map": map} | options)


@pytest.mark.parametrize(
    ("gene_count", "workload", "settings", "expected"),
    [
        (10, Workload(True, 5000, True), {}, ("surrogate", 4)),
        (10, Workload(True, 5001, True), {}, ("surrogate", 20)),
        (10, Workload(True, 100, False), BOUNDS, ("surrogate", 20)),
        (10, Workload(True, 100, True), {"population_size": 8}, ("surrogate", 8)),
        (10, Workload(False, 2000, True), {}, ("surrogate", 4)),
        (10, Workload(False, 2001, True), {}, ("genetic", 20)),
        (10, Workload(True, 10_001), {}, ("genetic", 20)),
        (10, Workload(True), {}, ("surrogate", 20)),
        (10, Workload(), {}, ("genetic", 20)),
        (10, Workload(), {"surrogate": True}, ("surrogate", 4)),
        (10, Workload(True), {"surrogate": False}, ("genetic", 20)),
        (10, Workload(True), {"rescore": True}, ("genetic", 20)),
        (10, Workload(True), {"population_size": 100}, ("genetic", 100)),
        (41, Workload(True), {}, ("genetic", 26)),
    ],
)
def test_choice_of_search_and_size(gene_count, workload, settings, expected):
    params = np.ones(gene_count, np.float32)
    optimizer = jaxevo.adaptive(**{"rescore": False} | settings).replace(workload=workload)
    resolved = optimizer.specialize(layout := infer_layout(params)).resolve_settings(layout, params)
    assert (resolved.strategy.get_config()["name"], resolved.population_size) == expected


def test_host_default_needs_few_evaluations_and_reports_true_scores():
    calls = []

    def compute_and_record(x):
        calls.append((x, compute_rosenbrock(x)))
        return calls[-1][1]

    result = run_host_search(compute_and_record, evaluations=400, target=1e-8)
    rows, scores = zip(*calls, strict=True)
    assert result.success
    assert result.evaluations == len(calls)
    assert result.fitness == min(scores) == compute_rosenbrock(result.best)
    assert np.abs(rows).max() <= 3
    np.testing.assert_array_equal(rows[0], START)
    genetic = run_host_search(compute_rosenbrock, jaxevo.adaptive(surrogate=False), evaluations=400)
    assert get_search_name(genetic.state) == "genetic"
    assert genetic.fitness > 1e-4


def test_generations_and_executors_keep_the_genetic_size():
    with ThreadPoolExecutor(2) as pool:
        parallel = run_host_search(evaluations=60, map=pool.map)
    for result in (parallel, run_host_search(generations=3)):
        assert (get_search_name(result.state), len(result.state.fitness)) == ("surrogate", 14)


def test_start_at_the_minimum_is_kept():
    result = run_host_search(lambda x: np.abs(x - START).max(), evaluations=200)
    assert result.fitness == 0
    np.testing.assert_array_equal(result.best, START)


def test_resumed_run_equals_an_uninterrupted_one_and_loads(tmp_path):
    uninterrupted = run_host_search(evaluations=160)
    first = run_host_search(evaluations=60, checkpoint_dir=tmp_path)
    like = jaxevo.adaptive(rescore=False, **BOUNDS).init(0, START.astype(np.float32))
    loaded = jaxevo.load(tmp_path, like)
    jax.tree.map(np.testing.assert_array_equal, loaded.strategy, first.state.strategy)
    resumed = run_host_search(evaluations=160, checkpoint_dir=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, resumed.state, uninterrupted.state)
    # Limits that would choose another size do not change the stored search.
    assert len(run_host_search(generations=50, checkpoint_dir=tmp_path).state.fitness) == 4


def test_checkpoint_of_the_genetic_search_resumes_with_it(tmp_path):
    genetic = jaxevo.adaptive(surrogate=False, **BOUNDS)
    run_host_search(optimizer=genetic, generations=3, checkpoint_dir=tmp_path)
    resumed = run_host_search(generations=6, checkpoint_dir=tmp_path)
    expected = run_host_search(optimizer=genetic, generations=6)
    jax.tree.map(np.testing.assert_array_equal, resumed.state, expected.state)


def test_changed_objective_discards_the_archive():
    first = run_host_search(evaluations=200)
    changed = run_host_search(
        lambda x: 50 + np.sum((x + 2) ** 2), evaluations=100, state=first.state
    )
    assert changed.fitness == pytest.approx(50)


def test_float32_host_run_stops_at_a_tolerance_and_continues_traced():
    start, optimizer = START.astype(np.float32), jaxevo.adaptive(**BOUNDS)
    options = {"evaluations": 1000, "parameter_tolerance": 1e-3}
    first = jaxevo.minimize(compute_rosenbrock, start, optimizer, key=0, map=map, **options)
    assert (first.stop_reason, first.best.dtype) == ("parameter_tolerance", np.float32)
    assert first.fitness < 1e-2
    traced = jaxevo.minimize(
        compute_rosenbrock, start, optimizer, state=first.state, target=1e-9, evaluations=400
    )
    assert (traced.success, get_search_name(traced.state)) == (True, "surrogate")


def test_noise_hands_over_to_the_genetic_search(tmp_path):
    generator = np.random.default_rng(0)

    def compute_noisy(x):
        return np.sum((x - 1) ** 2) + 0.1 * generator.normal()

    result = run_host_search(compute_noisy, evaluations=1500, checkpoint_dir=tmp_path)
    assert result.state.spec.rescore
    assert (result.history["phase"][4:] == GENETIC).all()
    assert np.sum((result.best - 1) ** 2) < 0.1
    assert abs(result.fitness - np.sum((result.best - 1) ** 2)) < 0.15
    assert run_host_search(
        compute_noisy, evaluations=1500, checkpoint_dir=tmp_path
    ).state.spec.rescore


def test_float32_step_equals_ask_and_tell_in_any_order():
    optimizer = jaxevo.adaptive(surrogate=True, **BOUNDS)
    stepped = told = optimizer.init(0, START.astype(np.float32))

    def compute_loss(x):
        return jnp.sum(jnp.cumsum(x - 1) ** 2)

    for generation in range(20):
        stepped, _ = optimizer.step(stepped, compute_loss)
        candidates, told = optimizer.ask(told)
        told, _ = optimizer.tell(told, candidates[::-1], jax.vmap(compute_loss)(candidates)[::-1])
        if generation == 2:
            np.testing.assert_allclose(told.fitness, stepped.fitness, rtol=1e-2)
    assert max(optimizer.best(told)[1], optimizer.best(stepped)[1]) < 1e-8

    members = jnp.asarray(np.random.default_rng(0).uniform(-3, 3, (4, 3)), jnp.float32)
    np.testing.assert_array_equal(optimizer.ask(optimizer.init_population(0, members))[0], members)
    state = optimizer.init_population(0, members, jax.vmap(compute_loss)(members))
    assert state.strategy.internal.archive.next_ticket >= 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("guide", {"guide": optax.sgd(0.1)}),
        ("rescore", {"rescore": True}),
        ("dtype", {"dtype": jnp.bfloat16}),
        ("encoding", {"encoding": jaxevo.low_rank(1)}),
    ],
)
def test_conflicting_settings_are_refused(name, settings):
    with pytest.raises(ValueError, match=f"surrogate=True cannot go with {name}"):
        jaxevo.adaptive(surrogate=True, **settings)


@pytest.mark.parametrize(
    ("objective", "params", "options", "message"),
    [
        (lambda x, key: x.sum(), START, {}, "fixed objective"),
        (jnp.sum, np.ones(101), {}, "at most 100 genes"),
        (jnp.sum, jaxevo.binary(4), {}, "typed leaves"),
        (jnp.sum, START, {"constraints": jnp.sum}, "constraints"),
    ],
)
def test_unsupported_problems_are_refused(objective, params, options, message):
    optimizer = jaxevo.adaptive(surrogate=True)
    with pytest.raises(ValueError, match=message):
        jaxevo.minimize(objective, params, optimizer, key=0, evaluations=100, **options)
