import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo import operators
from jaxevo.loop import checkpointing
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

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TRUNCATION = operators.truncation()  # compiles faster than the tournaments


def on_host(**options):
    def objective(x, batch, key):
        return distance(x, batch.mean(0)) + options.get("args", (0,))[0] + key[0] / 2**32

    return run_fixed(objective, **{**options, "args": (), "batches": BATCHES, "map": map})


def list_checkpoints(directory):
    return sorted(directory.glob("checkpoint-*"))


@pytest.fixture(autouse=True)
def disable_timed_saves(monkeypatch):
    """On a slow machine, such a save would delete a checkpoint that a test expects."""
    monkeypatch.setattr(checkpointing, "_SECONDS_BETWEEN_SAVES", np.inf)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    run_fixed(generations=30, checkpoint_dir=directory, checkpoint_every=20)
    return directory


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("run", [run_fixed, run_noisy, on_host])
def test_an_extended_run_is_the_uninterrupted_one(run, tmp_path):
    options = {"validate": validate_distance, "every": 4}
    uninterrupted = get_snapshot(run(generations=23, **options))
    run(generations=10, checkpoint_dir=tmp_path, **options)
    assert get_snapshot(run(generations=23, checkpoint_dir=tmp_path, **options)) == uninterrupted
    before = list_checkpoints(tmp_path)
    assert get_snapshot(run(generations=23, checkpoint_dir=tmp_path, **options)) == uninterrupted
    assert list_checkpoints(tmp_path) == before


def test_patience_continues_counting(tmp_path):
    uninterrupted = run_fixed(generations=500, patience=9)
    run_fixed(generations=uninterrupted.generations - 3, checkpoint_dir=tmp_path)
    with record_compilations() as compiled:
        resumed = run_fixed(generations=500, patience=9, checkpoint_dir=tmp_path)
    assert get_snapshot(resumed) == get_snapshot(uninterrupted)
    assert len(compiled) <= 1  # the comparison of constants, if no other test has needed it


def test_iterator_that_has_advanced_is_not_skipped(tmp_path):
    run_noisy(batches=iter(BATCHES), generations=4, checkpoint_dir=tmp_path)
    result = run_noisy(batches=iter(BATCHES[::-1]), checkpoint_dir=tmp_path)
    assert (result.generations, result.stop_reason) == (4 + len(BATCHES), "batches")


def test_timed_saves_keep_two_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpointing, "_MAX_SAVE_FRACTION", np.inf)
    run_fixed(generations=4, checkpoint_dir=tmp_path, callback=lambda _: None, every=1)
    assert [path.name[-1] for path in list_checkpoints(tmp_path)] == ["3", "4"]


def test_an_error_in_a_callback_saves_a_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_fixed(callback=lambda _: 1 / 0, every=13, checkpoint_dir=tmp_path)
    assert jaxevo.load(tmp_path, like=run_fixed(generations=1).state).generation == 13


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: bytes(len(data)), None])
def test_a_corrupt_checkpoint_falls_back_to_the_one_before(directory, corrupt):
    before, newest = list_checkpoints(directory)
    largest = max((newest / "arrays").rglob("d/*"), key=lambda path: path.stat().st_size)
    if corrupt:
        largest.write_bytes(corrupt(largest.read_bytes()))
    else:
        largest.unlink()
    with pytest.warns(RuntimeWarning, match=f"corrupt.*Falling back to {before.name}"):
        result = run_fixed(generations=30, checkpoint_dir=directory)
    assert get_snapshot(result) == get_snapshot(run_fixed(generations=30))
    assert before in list_checkpoints(directory)


def test_a_directory_with_only_corrupt_checkpoints_is_refused_and_not_modified(directory):
    for path in list_checkpoints(directory):
        (path / "checksums.json").write_text("")
    with pytest.raises(ValueError, match="corrupt"):
        run_fixed(generations=30, checkpoint_dir=directory)
    assert len(list_checkpoints(directory)) == 2


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (
            jaxevo.published(SIZE, p_crossover=0.5),
            "crossover's p_crossover was 0.8, and is now 0.5",
        ),
        (jaxevo.published(SIZE, reset="uniform"), "mutation's reset was None"),
        (jaxevo.published(SIZE, distance="best"), "distance was 'pairwise', and is now 'best'"),
        (jaxevo.genetic(SIZE, selection=TRUNCATION), "the selection was 'tri_criterion_selection'"),
        (jaxevo.published(SIZE, rescore=True), "rescore was False, and is now True"),
        (jaxevo.published(SIZE, scale=3), "scale (was|has other values)"),
    ],
)
def test_another_optimizer_is_refused_by_name(directory, optimizer, message):
    with pytest.raises(ValueError, match=message):
        run_fixed(optimizer=optimizer, generations=40, checkpoint_dir=directory)


def test_a_guide_resumes_at_a_new_learning_rate_and_keeps_its_moments(tmp_path):
    def run(rule, generations, name):
        guide = optax.chain(rule, optax.trace(0.0))  # whose state is the last step
        optimizer = jaxevo.genetic(SIZE, None, operators.guided_mutation(guide), TRUNCATION)
        options = {"optimizer": optimizer, "generations": generations}
        result = run_fixed(checkpoint_dir=tmp_path / name, **options)
        return result.state.strategy.internal.operators.mutation.guide

    rate = np.full(3, 0.01, np.float32)  # As an array, a new value does not compile again.
    run(optax.adam(rate), 4, "same")
    shutil.copytree(tmp_path / "same", tmp_path / "faster")
    (adam, _), same = run(optax.adam(rate), 5, "same")
    (faster_adam, _), faster = run(optax.adam(10 * rate), 5, "faster")
    assert faster_adam.count == adam.count > 1
    assert same.trace.any()
    np.testing.assert_allclose(faster.trace, 10 * same.trace, rtol=1e-4)
    with pytest.raises(ValueError, match=r"another model or optimizer.*guide"):
        run(optax.sgd(0.01), 6, "same")


def test_changed_frozen_weights_are_refused(tmp_path):
    def run(centre):
        model = {"x": START, "centre": centre}
        optimizer = OPTIMIZER.replace(mask={"x": True, "centre": False}, rescore=False)
        options = {"args": (), "map": map, "generations": 1, "checkpoint_dir": tmp_path}
        run_fixed(lambda model: distance(**model), model, optimizer, **options)

    run(CENTRE)
    with pytest.raises(ValueError, match="'centre', which is not searched, has other values"):
        run(CENTRE + 1)


@pytest.mark.parametrize("generations", [30, 35])
def test_old_scores_are_dropped_when_the_objective_has_changed(directory, generations):
    with pytest.warns(RuntimeWarning, match="objective has changed"):
        result = run_fixed(generations=generations, args=(CENTRE + 9,), checkpoint_dir=directory)
    assert result.fitness == pytest.approx(distance(np.asarray(result.best), CENTRE + 9))
    assert jnp.all(result.state.fitness >= result.fitness)
    assert np.isnan(result.history["best_fitness"][:30]).all()
    assert result.generations == generations


def test_a_change_within_rounding_is_ignored(directory):
    result = run_fixed(generations=30, args=(CENTRE + np.float32(1e-7),), checkpoint_dir=directory)
    assert get_snapshot(result) == get_snapshot(run_fixed(generations=30))


@pytest.mark.parametrize("run", [run_noisy, on_host])
def test_a_change_is_detected_under_noise(run, tmp_path):
    run(generations=5, checkpoint_dir=tmp_path)
    with pytest.warns(RuntimeWarning, match="objective has changed"):
        run(generations=6, args=(np.float32(2),), checkpoint_dir=tmp_path)


def test_another_devices_rounding_keeps_the_history_and_updates_the_scores(directory):
    result = run_fixed(
        lambda x, c: distance(x, c) * 1.002, generations=30, checkpoint_dir=directory
    )
    expected = run_fixed(generations=30)
    np.testing.assert_equal(result.history, expected.history)
    assert result.fitness == pytest.approx(1.002 * expected.fitness, rel=1e-5)


def test_other_data_is_detected_even_if_its_scores_are_close(directory):
    with pytest.warns(RuntimeWarning, match="objective has changed"):
        run_fixed(generations=30, args=(CENTRE + np.float32(3e-4),), checkpoint_dir=directory)


def test_finished_run_on_other_batches_warns(tmp_path):
    run_noisy(generations=5, checkpoint_dir=tmp_path)
    with pytest.warns(RuntimeWarning, match="batches differs"):
        run_noisy(generations=5, batches=BATCHES[:1] + BATCHES[:0:-1], checkpoint_dir=tmp_path)


def test_another_key_start_or_state_is_refused_by_name(directory):
    other_state = run_fixed(generations=2).state
    for name, value in [("key", 1), ("params", START * 1.001), ("state", other_state)]:
        with pytest.raises(ValueError, match=f"another value of `{name}`"):
            run_fixed(generations=30, checkpoint_dir=directory, **{name: value})
    rounded = np.nextafter(START, 2)
    same = run_fixed(
        params=rounded, key=jax.random.key(0), generations=30, checkpoint_dir=directory
    )
    assert get_snapshot(same) == get_snapshot(run_fixed(generations=30))
    assert run_fixed(state=same.state, generations=32, checkpoint_dir=directory).generations == 32
    assert run_fixed(generations=32, checkpoint_dir=directory).generations == 32


def test_outage_on_resume_changes_nothing(directory):
    with pytest.warns(RuntimeWarning, match="fails for every member"):
        failed = run_fixed(generations=40, args=(CENTRE * np.nan,), checkpoint_dir=directory)
    expected = run_fixed(generations=30)
    assert (failed.stop_reason, failed.success) == ("failed", False)
    assert failed.fitness == expected.fitness
    assert get_snapshot(run_fixed(generations=30, checkpoint_dir=directory)) == get_snapshot(
        expected
    )


def test_save_writes_only_the_new_history_rows(tmp_path):
    def measure_sizes(generations):
        run_fixed(generations=generations, checkpoint_dir=tmp_path)
        files = (path for path in list_checkpoints(tmp_path)[-1].rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files), (
            tmp_path / "history.jaxevo"
        ).read_bytes()

    (size, log), (later_size, later_log) = measure_sizes(5000), measure_sizes(5001)
    assert max(size, later_size) < len(log) / 4
    assert later_log.startswith(log)
    assert len(later_log) < len(log) + 1000


def test_corrupt_history_does_not_lose_the_search(directory):
    log = directory / "history.jaxevo"
    log.write_bytes(log.read_bytes()[:-4] + b"junk")
    with pytest.warns(RuntimeWarning, match="keeps only 20 of the earlier rows"):
        run_fixed(generations=32, checkpoint_dir=directory)
    result = run_fixed(generations=32, checkpoint_dir=directory)
    assert result.history["generation"].tolist() == [*range(1, 21), 31, 32]
    assert result.fitness == run_fixed(generations=32).fitness


def test_a_changed_validation_is_recomputed(tmp_path):
    run_fixed(generations=10, validate=validate_distance, checkpoint_dir=tmp_path)
    with pytest.warns(RuntimeWarning, match="validate has changed"):
        result = run_fixed(
            generations=20, validate=lambda x: validate_distance(x) + 50, checkpoint_dir=tmp_path
        )
    assert result.validation == pytest.approx(result.fitness + 50)


def test_a_run_and_a_saved_state_do_not_share_a_directory(directory, tmp_path):
    state = run_fixed(generations=1).state
    with pytest.raises(FileExistsError, match="holds a run"):
        jaxevo.save(directory, state)
    jaxevo.save(tmp_path / "own", state)
    with pytest.raises(ValueError, match="and no run"):
        run_fixed(generations=5, checkpoint_dir=tmp_path / "own")


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and limits the size of files.")
def test_a_run_survives_kills_signals_a_full_disk_and_a_concurrent_run(tmp_path):
    command = [sys.executable, "-m", "tests.loop.fault_injection", str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)

    assert [attempt["exit"] for attempt in report["kills"]] == [-9] * 7
    assert 2 <= sum(attempt["was_saving"] for attempt in report["kills"]) < 7
    terminated, interrupted = report["terminated"], report["interrupted"]
    assert (terminated["exit"], terminated["saved"]) == (-15, terminated["signalled_at"])
    assert interrupted["stop_reason"] == "interrupted"
    assert interrupted["saved"] == interrupted["signalled_at"]
    assert "Is the disk full?" in report["full"]["error"]
    assert (report["full"]["saved"], report["full"]["was_saving"]) == (interrupted["saved"], False)
    assert "Another run is using" in report["concurrent"]["error"]
    assert report["resumed"]["digest"] == report["uninterrupted"]["digest"]
    assert len(report["left"]) == 2
