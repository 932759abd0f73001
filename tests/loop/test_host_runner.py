import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest

import jaxevo
from tests.loop.common import (
    CENTRE,
    OPTIMIZER,
    SIZE,
    distance,
    get_snapshot,
    run_fixed,
    validate_distance,
)

WITHOUT_RESCORING = OPTIMIZER.replace(rescore=False)


def test_members_are_numpy_and_unchanged_children_are_not_scored_again():
    calls = []

    def objective(x, centre):
        assert type(x) is np.ndarray
        calls.append(x.copy())
        x -= centre  # a member is the objective's own to change
        return float(x @ x)

    result = run_fixed(objective, optimizer=WITHOUT_RESCORING, map=map, generations=20)
    assert len(calls) == result.evaluations == result.history["evaluations"][-1] < 0.9 * 20 * SIZE
    np.testing.assert_allclose(
        result.state.population.rows, run_fixed(generations=20).state.population.rows, rtol=1e-5
    )

    calls.clear()
    result = run_fixed(objective, optimizer=WITHOUT_RESCORING, map=map, evaluations=100)
    assert 100 - SIZE < len(calls) == result.evaluations <= 100


def test_a_member_that_raises_fails_and_the_first_error_is_shown():
    errors = []

    def objective(x, centre):
        if x[0] > 0.9:
            errors.append(x)
            raise OverflowError(f"crash number {len(errors)}")
        return distance(x, centre), {"first": x[0]}

    with pytest.warns(RuntimeWarning, match="OverflowError: crash number 1\n") as shown:
        result = run_fixed(
            objective, optimizer=WITHOUT_RESCORING, map=map, generations=9, has_aux=True
        )
    assert str(shown[0].message).splitlines()[1].endswith("in objective")
    assert len(shown) == 1 < len(errors) == result.history["failures"].sum()
    assert result.history["first"][-1] == result.best[0] <= 0.9


def test_objective_with_a_key_is_rescored_with_one_key_for_each_generation():
    draws = []

    def objective(x, centre, key):
        draws.append(np.random.default_rng(key).normal())
        return distance(x, centre) + draws[-1]

    result = run_fixed(objective, map=map, generations=3)
    assert len(draws) == result.evaluations == 3 * 2 * SIZE + SIZE
    assert len(set(draws[: 2 * SIZE])) == 1
    assert len(set(draws)) == 3 + 2


def test_a_process_pool_gives_the_same_run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = run_fixed(map=pool.map, generations=4)
    assert get_snapshot(result) == get_snapshot(run_fixed(map=map, generations=4))


def test_ctrl_c_drops_the_unfinished_generation():
    calls = []

    def objective(x, centre):
        calls.append(x)
        if len(calls) == 2 * 2 * SIZE + 3:
            signal.raise_signal(signal.SIGINT)
        return distance(x, centre)

    result = run_fixed(objective, optimizer=OPTIMIZER.replace(rescore=True), map=map, generations=9)
    assert (result.stop_reason, result.generations, len(calls)) == ("interrupted", 2, 4 * SIZE + 3)
    assert result.fitness == pytest.approx(validate_distance(result.best))


def test_a_non_numeric_score_raises_instead_of_failing_the_member():
    with pytest.raises(TypeError, match="must return a scalar, not NoneType"):
        run_fixed(lambda x, centre: None, map=map, generations=2)


def test_deterministic_objective_is_rarely_evaluated_twice():
    calls = []

    def objective(x, centre):
        calls.append(x.tobytes())
        return distance(x, centre) * np.float32(1 + len(calls) % 2 * 2e-7)  # rounding, not noise

    result = run_fixed(objective, map=map, evaluations=200)
    assert not result.state.spec.rescore
    assert 200 - SIZE < len(calls) == result.evaluations <= 200
    assert len(set(calls)) > 0.9 * len(calls)


@pytest.mark.parametrize("first_noisy_call", [0, 60])
def test_objective_with_its_own_noise_is_rescored(first_noisy_call, tmp_path):
    calls, rng = [], np.random.default_rng(0)

    def objective(x, centre):
        calls.append(x)
        return distance(x, centre) + (len(calls) > first_noisy_call) * rng.normal(0, 0.1)

    result = run_fixed(objective, map=map, evaluations=300, checkpoint_dir=tmp_path)
    assert result.state.spec.rescore
    assert len(calls) == result.evaluations == result.history["evaluations"][-1] + SIZE <= 300
    assert np.all(np.diff(result.history["evaluations"]) > 0)
    resumed = run_fixed(objective, map=map, evaluations=400, checkpoint_dir=tmp_path)
    assert resumed.state.spec.rescore
    assert np.isfinite(resumed.history["best_fitness"]).all()


def test_key_matches_the_default_generator():
    def objective(x, centre, key):
        return distance(x, centre) + float(jax.random.uniform(key))

    with jax.default_prng_impl("rbg"):
        assert run_fixed(objective, map=map, generations=1).success


def test_float64_is_kept_without_changing_the_callers_settings(tmp_path):
    epoch, settings = 1.7e9, set()  # Near it, float32 has steps of 128.
    optimizer = OPTIMIZER.replace(lower=epoch, upper=epoch + 1)

    def record_setting(_):
        settings.add(jax.enable_x64.value)

    def objective(times):
        record_setting(times)
        return 1e9 + np.abs(times - (epoch + 0.3)).sum(keepdims=True)

    def run(generations, **options):
        options |= {"validate": objective, "callback": record_setting, "generations": generations}
        return jaxevo.minimize(objective, [epoch, epoch + 1], optimizer, key=0, map=map, **options)

    uninterrupted, first = run(40), run(20, checkpoint_dir=tmp_path)
    assert (type(uninterrupted.best), uninterrupted.best.dtype) == (np.ndarray, np.float64)
    assert (
        uninterrupted.fitness
        == objective(uninterrupted.best)
        == uninterrupted.history["best_fitness"][-1]
        < 1e9 + 0.5
    )
    assert settings == {False}

    like = optimizer.replace(lower=0, upper=1, rescore=False).init(0, np.ones(2))
    jaxevo.save(tmp_path / "own", jaxevo.load(tmp_path, like))
    loaded = jaxevo.load(tmp_path / "own", first.state)
    for result in (run(20, state=loaded), run(40, checkpoint_dir=tmp_path)):
        np.testing.assert_array_equal(
            result.state.population.rows, uninterrupted.state.population.rows
        )
        assert result.fitness == uninterrupted.fitness


def test_state_moves_between_a_host_and_a_traced_objective_inside_its_bounds():
    bounded = OPTIMIZER.replace(lower=0.7)  # The nearest float32 is below it.
    options = {"params": np.zeros(3), "optimizer": bounded, "generations": 3}
    on_host = run_fixed(map=map, **options)
    traced = run_fixed(state=on_host.state, **options)
    again = run_fixed(state=traced.state, map=map, **options)
    assert (traced.best.dtype, again.best.dtype) == (np.float32, np.float64)
    assert 0.7 <= float(traced.best.min()) < 0.7001
    assert again.fitness == pytest.approx(distance(again.best, CENTRE))
    assert again.fitness <= on_host.fitness * (1 + 1e-6)


def test_a_requested_surrogate_takes_a_host_callback_to_be_deterministic():
    def objective(x):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x: x @ x, shape, x, vmap_method="sequential")

    start, optimizer = np.ones(2, np.float32), jaxevo.adaptive(surrogate=True)
    result = jaxevo.minimize(objective, start, optimizer, key=0, evaluations=40)
    assert not result.state.spec.rescore
    assert result.fitness < 1e-6


def test_a_set_of_solutions_refuses_detected_noise():
    generator, optimizer = np.random.default_rng(0), jaxevo.pareto(("min", "min"), 8)
    options = {"objective": lambda x, _: x[:2] + generator.random(2), "map": map, "generations": 3}
    with pytest.raises(ValueError, match=r"two scores for the same member.*rescore=False"):
        run_fixed(optimizer=optimizer, **options)
    assert run_fixed(optimizer=optimizer.replace(rescore=False), **options).success
