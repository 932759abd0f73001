import math
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.state import Counter
from jaxevo.loop import driver
from tests.loop.common import (
    BATCHES,
    CENTRE,
    OPTIMIZER,
    SIZE,
    START,
    distance,
    get_snapshot,
    record_compilations,
    run_fixed,
    run_noisy,
    validate_distance,
)


def test_the_default_optimizer_finds_a_maximum_in_the_users_sign():
    def objective(model):
        return 5 - distance(model["squash"](model["x"]), CENTRE / 2), {"first": model["x"][0]}

    model = {"x": jnp.ones(3), "squash": jnp.tanh, "steps": jnp.arange(2)}
    result = jaxevo.maximize(objective, model, key=0, generations=500, target=4.999, has_aux=True)
    assert (result.stop_reason, result.success) == ("target", True)
    assert result.fitness == pytest.approx(float(objective(result.best)[0]))
    assert result.history["best_fitness"][-2] < 4.999 <= result.history["best_fitness"][-1]
    assert result.history["first"][-1] == result.best["x"][0]
    assert result.best["squash"] is jnp.tanh
    np.testing.assert_array_equal(model["steps"], result.best["steps"])


def test_a_run_is_the_optimizers_own_steps():
    result = run_fixed(generations=12)
    optimizer = OPTIMIZER.replace(rescore=False)
    state = optimizer.init(0, START)
    for row in range(12):
        state, info = optimizer.step(state, distance, CENTRE)
        for name, value in info.items():
            assert result.history[name][row] == pytest.approx(float(value), rel=1e-5)
    np.testing.assert_allclose(result.state.population.rows, state.population.rows, rtol=1e-5)
    assert (result.generations, result.evaluations, result.state.constants.budget) == (12, 96, 96)


@pytest.mark.parametrize("run", [run_fixed, run_noisy])
@pytest.mark.parametrize(
    "options", [{}, {"patience": 6}, {"patience": 6, "validate": validate_distance}]
)
def test_nothing_depends_on_the_length_of_chunks(run, options, monkeypatch):
    long = run(generations=150, every=4, **options)
    monkeypatch.setattr(driver, "_CHUNK_SECONDS", 0)
    assert get_snapshot(run(generations=150, every=4, **options)) == get_snapshot(long)
    assert long.stop_reason == ("patience" if options else "generations")


def test_patience_counts_generations_without_improvement():
    best = run_fixed(patience=9).history["best_fitness"]
    assert best[-11] > best[-10] == best[-1]


def test_seconds_stops_a_run_after_at_least_one_generation():
    result = run_fixed(seconds=0)
    assert (result.stop_reason, result.generations, result.success) == ("seconds", 1, True)


def test_a_missed_target_is_unsuccessful():
    assert not run_fixed(generations=3, target=-1).success


def test_a_run_in_which_every_evaluation_fails_reports_failure():
    result = run_fixed(generations=5, args=(CENTRE * np.nan,), validate=validate_distance)
    assert (result.stop_reason, result.success, result.fitness) == ("failed", False, math.inf)
    assert result.history["failures"].tolist() == [SIZE] * 5


def test_a_host_callback_is_rescored_and_never_exceeds_the_evaluations():
    calls = []

    def on_host(x):
        calls.append(x)
        return distance(np.asarray(x), CENTRE)

    def objective(x):
        return jax.pure_callback(on_host, x[0], x, vmap_method="sequential")

    result = run_fixed(objective, args=(), evaluations=100)
    assert result.state.spec.rescore
    assert result.stop_reason == "evaluations"
    assert 100 - 2 * SIZE < len(calls) == result.evaluations <= 100


def test_evaluations_are_exact_beyond_32_bits():
    state = run_fixed(generations=2).state.replace(
        evaluation_count=Counter(jnp.uint32(2**32 - SIZE), jnp.uint32(1))
    )
    result = run_fixed(state=state, evaluations=3 * SIZE + 1)
    assert result.history["evaluations"].tolist() == [2**33 + i * SIZE for i in range(3)]
    assert result.evaluations == 2**33 + 2 * SIZE


def test_under_noise_the_reported_score_is_fresh_and_not_the_minimum_draw():
    result = run_noisy(generations=7, batches=BATCHES + [BATCHES[0] + 100] * 2)
    assert result.history["best_fitness"].max() < 100 < result.fitness
    assert result.evaluations == 7 * 2 * SIZE + SIZE


def test_validation_picks_the_best_member_and_decides_patience():
    seen, scores = [], iter([9, 5, 1, np.nan, 3, 2])  # the first is for the start

    def validate(x):
        seen.append(x)
        return next(scores)

    result = run_fixed(validate=validate, every=3, patience=9)
    assert (result.stop_reason, result.generations, result.validation) == ("patience", 15, 1)
    np.testing.assert_array_equal(result.best, seen[2])
    np.testing.assert_array_equal(result.history["validation"][2::3], [5, 1, np.inf, 3, 2])
    assert result.fitness == pytest.approx(validate_distance(result.best))


@pytest.mark.parametrize(
    ("run", "options"), [(run_fixed, {}), (run_noisy, {}), (run_fixed, {"map": map})]
)
def test_result_is_never_worse_than_the_start_by_validate(run, options):
    result = run(generations=12, every=4, validate=lambda x: distance(x, START)[None], **options)
    np.testing.assert_array_equal(result.best, START)
    assert result.validation == 0
    if run is run_noisy:
        assert result.fitness == pytest.approx(distance(START, np.mean(BATCHES, (0, 1))), rel=0.2)
    else:
        assert result.fitness == validate_distance(START)


def test_later_member_wins_a_validation_tie_with_the_start():
    assert run_fixed(generations=10, validate=lambda x: 1).fitness < validate_distance(START)


def test_the_last_generation_is_validated_too():
    result = run_fixed(generations=7, validate=validate_distance, every=100)
    assert result.validation == pytest.approx(result.fitness)


def test_a_callbacks_result_stays_valid_and_only_true_stops_the_run():
    seen = []

    def callback(result):
        seen.append(result)
        return result.generations == 12 or 1

    assert run_fixed(callback=callback, every=4).stop_reason == "callback"
    assert [result.generations for result in seen] == [4, 8, 12]
    assert get_snapshot(seen[0]) == get_snapshot(
        run_fixed(evaluations=None, callback=bool, every=4)
    )


@pytest.mark.parametrize("run", [run_fixed, run_noisy])
def test_a_run_continues_from_a_state_that_stays_usable(run):
    params = jnp.asarray(START)
    uninterrupted, part = run(params=params, generations=25), run(params=params, generations=10)
    for _ in range(2):
        rest = run(params=params, state=part.state, generations=15, key=None)
        np.testing.assert_array_equal(
            rest.state.population.rows, uninterrupted.state.population.rows
        )
        assert (rest.fitness, rest.generations) == (uninterrupted.fitness, 25)
    np.testing.assert_array_equal(params, START)


def test_a_state_from_another_objective_is_rescored():
    state = run_fixed(generations=50).state
    result = run_fixed(state=state, generations=2, args=(CENTRE + 9,))
    assert result.fitness == pytest.approx(distance(np.asarray(result.best), CENTRE + 9))


def test_a_second_call_compiles_nothing_and_sees_changed_arrays():
    centre = CENTRE

    @jax.jit
    def objective(x):
        return distance(x, centre)

    run_fixed(objective, args=(), generations=3)
    centre = centre + 2
    with record_compilations() as compiled:
        result = run_fixed(objective, args=(), generations=5000)
    assert not compiled
    assert result.fitness == pytest.approx(distance(np.asarray(result.best), centre))


def test_ctrl_c_returns_the_best_so_far():
    def interrupt(result):
        signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    result = run_fixed(callback=interrupt, every=6)
    assert result.stop_reason == "interrupted"
    assert get_snapshot(result) == get_snapshot(run_fixed(callback=bool, every=6))
    assert signal.getsignal(signal.SIGINT) is before


def test_ctrl_c_interrupts_a_blocked_loader():
    def loader():
        yield from BATCHES
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The loader continued.")

    result = run_noisy(batches=loader())
    assert (result.stop_reason, result.success) == ("interrupted", True)


def test_it_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_fixed, generations=3).result().success


def test_the_progress_bar_shows_only_when_enabled(capsys):
    run_fixed(generations=20)
    assert capsys.readouterr() == ("", "")
    run_fixed(generations=20, progress=True)
    assert "generation 20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generations": None}, "Say when to stop"),
        ({"generations": 0}, "generations must be at least 1"),
        ({"evaluations": 7}, "evaluations must be at least 8"),
        ({"target": math.nan}, "target must be"),
        ({"seconds": -1}, "seconds must be"),
        ({"every": 0.5}, "every must be"),
        ({"key": None}, "key must be"),
        ({"args": CENTRE}, "args must be a tuple"),
        ({"batches": {"x": CENTRE}}, "batches must be"),
        ({"batches": lambda: BATCHES}, "Pass what it returns"),
        ({"batches": []}, "batches is empty"),
        ({"validate": 3}, "validate must be a function"),
        ({"validate": lambda x: x}, "validate must return one number"),
        ({"map": map, "batched": True}, "batched"),
        ({"checkpoint_every": 5}, "needs a checkpoint_dir"),
        ({"state": START}, "state must be a State"),
        ({"optimizer": jaxevo.published}, "optimizer must be"),
        ({"optimizer": jaxevo.published(maximize=True)}, "call jaxevo.maximize"),
        ({"objective": lambda x, centre: x}, "objective must return a real scalar"),
        ({"objective": lambda x, centre: float(x[0])}, "pass map=map"),
    ],
)
def test_invalid_input_is_named_in_the_error(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_fixed(**{"generations": 3, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": jaxevo.published(9)}, "population_size is 9"),
        ({"optimizer": jaxevo.published(SIZE, rescore=True)}, "rescore"),
        ({"optimizer": jaxevo.adaptive()}, "the mutation was 'reset_mutation'"),
        ({"params": np.ones(4)}, "another model"),
        ({"optimizer": jaxevo.published(SIZE, lower=0)}, "lower was absent"),
        ({"optimizer": jaxevo.published(SIZE, scale=7)}, "scale has other values"),
        ({"optimizer": jaxevo.published(SIZE, encoding=jaxevo.low_rank(1))}, "encoding"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        run_fixed(generations=3, state=run_fixed(generations=2).state, **options)


def test_continued_state_keeps_its_bounds_and_refuses_others():
    def run(lower, upper, **options):
        optimizer = OPTIMIZER.replace(lower=np.array(lower), upper=np.array(upper))
        return run_fixed(optimizer=optimizer, generations=5, **options)

    state = run([0, 0, 1], [2, 2, 1]).state
    for result in (run([0, 0, 1], [2, 2, 1], state=state), run_fixed(state=state, generations=5)):
        assert result.best.min() >= 0
        assert result.best[2] == 1
    for lower, upper, message in [
        ([0.5, 0, 1], [2, 2, 1], "lower has other values"),
        ([0, 0, 1], [2, 3, 1], "upper has other values"),
        ([0, 0, 2], [2, 2, 2], "lower, where it equals upper"),
        ([0, 0, 0], [2, 2, 2], "lower and upper are equal for other elements"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(lower, upper, state=state)
