"""Outages of the objective."""

import math

import numpy as np
import pytest

from tests.loop.common import (
    BATCHES,
    CENTRE,
    OPTIMIZER,
    SIZE,
    START,
    distance,
    run_fixed,
    run_noisy,
)

pytestmark = pytest.mark.filterwarnings("ignore:The objective raised")
NAN_BATCH = BATCHES[0] * np.nan


class Simulator:
    """A deterministic objective that raises during a range of calls."""

    def __init__(self, first_failure, last_failure=math.inf):
        self.first_failure, self.last_failure = first_failure, last_failure
        self.call_count, self.scores = 0, []

    def __call__(self, x, centre):
        self.call_count += 1
        if self.first_failure <= self.call_count <= self.last_failure:
            raise ConnectionError
        self.scores.append(distance(x, centre))
        return self.scores[-1]


@pytest.mark.parametrize("rescore", [None, True])
def test_transient_outage_keeps_the_best_member_and_does_not_exhaust_patience(rescore):
    simulator, optimizer = Simulator(40, 240), OPTIMIZER.replace(rescore=rescore)
    result = run_fixed(simulator, optimizer=optimizer, map=map, evaluations=300, patience=10)
    assert (result.success, result.fitness) == (True, min(simulator.scores))
    assert 240 < simulator.call_count == result.evaluations <= 300
    assert np.isfinite(result.history["best_fitness"]).all()


@pytest.mark.parametrize("limit", [{"target": -1}, {"evaluations": 100}])
def test_permanent_outage_on_the_host_fails_and_keeps_the_best_member(limit):
    simulator = Simulator(30)
    result = run_fixed(simulator, map=map, **limit)
    assert (result.stop_reason, result.success) == ("failed", False)
    assert result.fitness == min(simulator.scores) == distance(result.best, CENTRE)
    assert simulator.call_count < 700


@pytest.mark.parametrize(("limit", "expected"), [(10, 10), (1000, 7 + 50)])
def test_permanent_outage_of_a_traced_objective_fails(limit, expected):
    result = run_noisy(batches=BATCHES + [NAN_BATCH] * 1000, generations=limit)
    assert (result.stop_reason, result.success, result.generations) == ("failed", False, expected)
    assert result.fitness == result.history["best_fitness"][len(BATCHES) - 1]
    assert result.history["failures"][-1] == 2 * SIZE


@pytest.mark.parametrize("rescore", [None, True])
@pytest.mark.parametrize("failure_count", [1, 3 * SIZE])
def test_start_whose_first_evaluations_fail_is_retried(failure_count, rescore):
    simulator, optimizer = Simulator(1, failure_count), OPTIMIZER.replace(rescore=rescore)
    result = run_fixed(simulator, START, optimizer, args=(START,), map=map, evaluations=80)
    np.testing.assert_array_equal(result.best, START)
    assert result.fitness == 0 == min(result.state.fitness.tolist())
    assert set(result.history["best_fitness"]) <= {0, math.inf}
    assert result.history["failures"].sum() == failure_count
    assert simulator.call_count == result.evaluations <= 80


@pytest.mark.parametrize(
    ("failure_count", "rescore"), [(1, None), (2 * SIZE, None), (4 * SIZE, True)]
)
def test_start_whose_first_evaluations_fail_is_still_validated(failure_count, rescore):
    options = {"validate": lambda x: distance(x, START), "map": map, "generations": 5}
    optimizer = OPTIMIZER.replace(rescore=rescore)
    result = run_fixed(Simulator(1, failure_count), START, optimizer, **options)
    np.testing.assert_array_equal(result.best, START)
    assert result.fitness == distance(START, CENTRE)


def test_failed_final_draws_are_left_out_of_the_mean():
    result = run_noisy(batches=[*BATCHES, NAN_BATCH, BATCHES[0] + 100], generations=len(BATCHES))
    assert result.success
    assert 100 < result.fitness < math.inf


def test_objective_that_never_succeeds_stops_without_a_limit():
    assert run_fixed(args=(CENTRE * np.nan,), target=0).stop_reason == "failed"


@pytest.mark.filterwarnings("error:The objective has changed")
def test_resume_survives_a_transient_outage(tmp_path):
    first = run_fixed(map=map, generations=5, checkpoint_dir=tmp_path)
    resumed = run_fixed(Simulator(1, 30), map=map, generations=8, checkpoint_dir=tmp_path)
    assert (resumed.success, resumed.generations) == (True, 8)
    np.testing.assert_array_equal(
        resumed.history["best_fitness"][:5], first.history["best_fitness"]
    )


def test_outage_does_not_change_a_given_state():
    first = run_fixed(generations=5)
    with pytest.warns(RuntimeWarning, match="fails for every member"):
        result = run_fixed(state=first.state, args=(CENTRE * np.nan,), generations=5)
    assert (result.stop_reason, result.fitness) == ("failed", first.fitness)
