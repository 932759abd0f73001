"""Worker processes, the deadline of `seconds`, and the log of evaluations, through `minimize`."""

import json
import os
import signal
import time

import numpy as np
import pandas as pd
import psutil
import pytest

import jaxevo
from jaxevo.storage.evaluation_log import FILE_NAME

OPTIMIZER = jaxevo.published(8, lower=-1, upper=1, rescore=False)
START = np.full(3, 0.5)
NEVER = 10_000  # seconds

pytestmark = pytest.mark.filterwarnings("ignore:The objective raised an error")


class Killed(BaseException):
    """It ends a run as SIGKILL would: without a checkpoint."""


class Objective:
    """It records its calls, and runs `fault` in the call with the number `fault_at`."""

    def __init__(self, fault=None, fault_at=None, shift=0.0):
        self.calls, self.fault, self.fault_at, self.shift = [], fault, fault_at, shift

    def __call__(self, x):
        if len(self.calls) + 1 == self.fault_at:
            self.fault_at = None
            self.fault()
        self.calls.append(tuple(x))
        if x[0] > 0.8:
            raise OverflowError("first line\nsecond line")
        return float(x @ x) + self.shift, {"first": x[0]}


def kill_run():
    raise Killed


def run_search(objective, optimizer=OPTIMIZER, **options):
    options = {"map": map, "has_aux": True, "key": 0} | options
    return jaxevo.minimize(objective, START, optimizer, **options)


def read_log(directory):
    return pd.read_json(directory / FILE_NAME, lines=True, precise_float=True)


def list_workers():
    children = psutil.Process().children(recursive=True)
    return [x for x in children if x.is_running() and "popen_loky" in " ".join(x.cmdline())]


def test_workers_give_the_search_of_map_and_a_crash_is_one_failure(tmp_path):
    def create_objective(fault):
        return lambda x: fault() if x[0] > 0.9 else (float(x @ x), {})

    expected = run_search(create_objective(lambda: 1 / 0), generations=3)
    options = {"map": jaxevo.Workers(2), "generations": 3, "checkpoint_dir": tmp_path}
    actual = run_search(create_objective(lambda: os._exit(7)), **options)
    np.testing.assert_equal(actual.history, expected.history)
    errors = read_log(tmp_path)["error"].dropna()
    assert len(errors) == actual.history["failures"].sum() > 0
    assert errors.str.contains("EXIT(7)", regex=False).all()
    assert list_workers() == []


def test_calls_that_start_ahead_stay_within_the_limit_and_are_replayed(tmp_path):
    def score_slowly(x):
        time.sleep(0.05 * np.random.default_rng().random())
        return float(np.abs(x).sum()), {}

    def kill_halfway(result):
        if result.generations == 5:
            kill_run()

    options = {"optimizer": None, "map": jaxevo.Workers(2), "evaluations": 50, "every": 1}
    expected = run_search(score_slowly, checkpoint_dir=tmp_path / "whole", **options)
    assert len(read_log(tmp_path / "whole")) == expected.evaluations <= 50
    options |= {"checkpoint_dir": tmp_path, "checkpoint_every": 3}
    with pytest.raises(Killed):
        run_search(score_slowly, callback=kill_halfway, **options)
    actual = run_search(score_slowly, **options)
    np.testing.assert_equal(actual.history, expected.history)
    assert len(read_log(tmp_path)) == expected.evaluations + 1


def test_seconds_ends_a_hung_worker():
    result = run_search(lambda x: time.sleep(NEVER), map=jaxevo.Workers(2), seconds=1)
    assert (result.stop_reason, result.success, result.evaluations) == ("seconds", False, 0)
    assert list_workers() == []


def test_ctrl_c_ends_a_hung_worker():
    parent_id = os.getpid()

    def interrupt_and_hang(x):
        os.kill(parent_id, signal.SIGINT)
        time.sleep(NEVER)

    result = run_search(interrupt_and_hang, map=jaxevo.Workers(1), generations=5)
    assert result.stop_reason == "interrupted"
    assert list_workers() == []


@pytest.mark.parametrize("reason", ["seconds", "interrupted"])
def test_the_finished_calls_of_an_abandoned_generation_count_for_the_result(reason):
    is_timed = reason == "seconds"
    fault = (lambda: time.sleep(NEVER)) if is_timed else lambda: signal.raise_signal(signal.SIGINT)
    objective = Objective(fault, fault_at=7)
    result = run_search(objective, **({"seconds": 0.01} if is_timed else {"generations": 5}))
    assert (result.stop_reason, result.evaluations, result.generations) == (reason, 6, 0)
    assert result.fitness == min(np.dot(x, x) for x in objective.calls if x[0] <= 0.8)
    assert result.fitness == result.best @ result.best
    assert result.state.read_evaluation_count() == 0
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL


def test_the_log_has_every_call(tmp_path):
    objective = Objective()
    result = run_search(objective, generations=4, checkpoint_dir=tmp_path)
    log = read_log(tmp_path)
    values = log[["params[0]", "params[1]", "params[2]"]].to_numpy()
    np.testing.assert_array_equal(values, objective.calls)
    assert log["fitness"].min() == result.fitness
    assert (log["duration"] >= 0).all()
    assert set(log["generation"]) == {1, 2, 3, 4}
    is_failed = values[:, 0] > 0.8
    assert is_failed.any()
    np.testing.assert_array_equal([log["fitness"].isna(), log["error"].notna()], [is_failed] * 2)
    assert log["error"][is_failed].str.endswith("first line\nsecond line\n").all()
    np.testing.assert_array_equal(log["aux/first"][~is_failed], values[~is_failed, 0])


def test_the_log_names_typed_leaves_and_keeps_their_options(tmp_path):
    space = {"kind": jaxevo.choice(["=1+1", "é"]), "depth": jaxevo.integer(1, 9)}
    options = {"key": 0, "generations": 1, "map": map, "checkpoint_dir": tmp_path}
    jaxevo.minimize(lambda x: x["depth"], space, jaxevo.published(8), **options)
    log = read_log(tmp_path)
    assert set(log["params/kind"]) == {"=1+1", "é"}
    np.testing.assert_array_equal(log["params/depth"], log["fitness"])


@pytest.mark.parametrize(("fault_at", "checkpoint_every"), [(5, 1), (25, 2), (25, None)])
def test_a_resumed_run_repeats_only_one_call_to_check_the_objective(
    fault_at, checkpoint_every, tmp_path
):
    whole, first, second = Objective(), Objective(kill_run, fault_at), Objective()
    expected = run_search(whole, generations=16)
    options = {"generations": 16, "checkpoint_dir": tmp_path, "checkpoint_every": checkpoint_every}
    with pytest.raises(Killed):
        run_search(first, **options)
    with (tmp_path / FILE_NAME).open("a") as file:
        file.write('{"generation": 3, "fitn')
    actual = run_search(second, **options)
    assert first.calls + second.calls[1:] == whole.calls
    assert second.calls[0] in first.calls
    np.testing.assert_equal(actual.history, expected.history)
    assert len(whole.calls) <= len(read_log(tmp_path)) <= len(whole.calls) + 1


def test_a_noisy_run_replays_each_draw_once(tmp_path):
    def run_noisy(fault_at=None, **options):
        def compute_score(x, key):
            return objective(x)[0] + np.random.default_rng(key).normal(), {}

        objective, optimizer = Objective(kill_run, fault_at), OPTIMIZER.replace(rescore=None)
        return run_search(compute_score, optimizer, generations=4, **options), objective.calls

    expected, calls = run_noisy()
    with pytest.raises(Killed):
        run_noisy(41, checkpoint_dir=tmp_path)
    actual, remaining = run_noisy(checkpoint_dir=tmp_path)
    assert (actual.fitness, remaining[1:]) == (expected.fitness, calls[40:])


@pytest.mark.filterwarnings("ignore:The objective has changed")
@pytest.mark.parametrize("checkpoint_every", [2, None])
def test_no_score_of_another_objective_is_replayed(checkpoint_every, tmp_path):
    options = {"generations": 16, "checkpoint_dir": tmp_path, "checkpoint_every": checkpoint_every}
    with pytest.raises(Killed):
        run_search(Objective(kill_run, 25), **options)
    result = run_search(Objective(shift=100), **options)
    assert result.fitness >= 100
    assert read_log(tmp_path)["fitness"].min() >= 100
    lines = (tmp_path / f"previous-1-{FILE_NAME}").read_text().splitlines()
    assert len([json.loads(line) for line in lines]) >= 24


def test_the_class_in_place_of_an_instance_is_refused():
    with pytest.raises(TypeError, match=r"jaxevo.Workers\(\)"):
        run_search(Objective(), map=jaxevo.Workers, generations=1)
