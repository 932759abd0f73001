"""How well each kind of search does through a `TrialQueue`."""

import itertools

import numpy as np
import pytest

import jaxevo
from tests.loop.trial_queue.common import (
    BOX,
    OPTIMUM,
    SPACE,
    START,
    compute_loss,
    compute_sphere,
    count_distinct,
    create_queue,
    run_jobs,
)


def test_one_job_at_a_time_equals_minimize():
    result = jaxevo.minimize(compute_loss, SPACE, key=0, generations=12, map=map)
    queue, models = create_queue("typed")[0], []
    while result.best not in models and len(models) < result.evaluations:
        models.append(run_jobs(queue, compute_loss, 1).trials[-1].params)
    assert (queue.best.params, queue.best.fitness) == (result.best, result.fitness)


@pytest.mark.parametrize(
    ("kind", "count", "worker_count", "loss_rate", "expected"),
    [
        ("surrogate", 40, 1, 0, 1e-8),
        ("surrogate", 100, 8, 0.2, 1e-8),
        ("typed", 400, 8, 0, 1e-3),
        ("typed", 500, 8, 0.2, 1e-2),
        ("typed", 600, 40, 0, 1e-2),
        ("published", 600, 8, 0.1, 0.3),
    ],
)
def test_converges_with_unordered_and_lost_jobs(kind, count, worker_count, loss_rate, expected):
    queue, objective = create_queue(kind)
    trials = run_jobs(queue, objective, count, worker_count, loss_rate).trials
    assert queue.best.fitness == objective(queue.best.params) < expected
    assert count_distinct(trials) == len(trials) == count


@pytest.mark.parametrize("kind", ["surrogate", "typed"])
def test_continues_after_a_lost_batch_and_an_outage(kind):
    queue, objective = create_queue(kind, maximize=True)
    run_jobs(queue, lambda _: None, 30, 4)
    assert queue.best is None
    run_jobs(queue, lambda x: -objective(x), 20, 4).ask(100)
    run_jobs(queue, lambda _: None, 40, 4)
    assert run_jobs(queue, lambda x: -objective(x), 400, 4).best.fitness > -1e-2


@pytest.mark.parametrize(("trial_count", "count"), [(3, 40), (200, 10), (600, 10)])
def test_the_surrogate_starts_from_any_number_of_trials(trial_count, count):
    queue, _ = create_queue("surrogate")
    models = np.random.default_rng(0).uniform(-5, 5, (trial_count, 3))
    queue.add(models, [*map(compute_sphere, models)])
    assert run_jobs(queue, compute_sphere, count).best.fitness < 1e-8
    np.testing.assert_array_equal(queue.trials[trial_count].params, START)


@pytest.mark.parametrize("trial_count", [3, 200])
def test_earlier_trials_help_a_typed_search(trial_count):
    earlier = sorted(
        run_jobs(*create_queue("typed", key=1), 200, 200).trials, key=lambda x: x.fitness
    )
    queue, scores = create_queue("typed")[0], [x.fitness for x in earlier[:trial_count]]
    queue.add([x.params for x in earlier[:trial_count]], scores)
    assert run_jobs(queue, compute_loss, 200, 4).best.fitness < scores[0] / 2
    assert count_distinct(queue.trials) == trial_count + 200


def test_a_good_trial_that_is_added_later_joins_the_population():
    start, generator = jaxevo.binary(40), np.random.default_rng(0)
    needle = generator.random(40) < 0.5

    def compute_distance(bits):
        return min(np.sum(bits != needle), 4)

    queue = run_jobs(jaxevo.TrialQueue(start), compute_distance, 100, 4)
    assert queue.best.fitness == 4
    queue.add([needle ^ (np.arange(40) < 2)], [2])
    assert run_jobs(queue, compute_distance, 400, 4).best.fitness == 0


@pytest.mark.parametrize("worker_count", [1, 60])
def test_repeats_a_point_only_when_none_is_left(worker_count):
    queue = jaxevo.TrialQueue({"a": jaxevo.choice([*"vwxyz"]), "b": jaxevo.integer(1, 12)})
    trials = run_jobs(queue, lambda x: x["b"], 60, worker_count).trials
    assert {(x.params["a"], x.params["b"]) for x in trials} == {
        *itertools.product("vwxyz", range(1, 13))
    }
    with pytest.warns(RuntimeWarning, match="Every point"):
        assert len(queue.ask(3)) == 3


def test_solutions_of_pareto_are_all_non_dominated_trials():
    def compute_scores(x):
        return compute_sphere(x), -float(x @ x)

    queue = jaxevo.TrialQueue(START, jaxevo.pareto(["min", "max"], 8, archive_size=8, **BOX))
    models = np.random.default_rng(0).uniform(-5, 5, (50, 3))
    queue.add(models, [*map(compute_scores, models)])
    with pytest.raises(ValueError, match=r"fitness must have shape \(2,\)"):
        queue.tell(trial := queue.ask()[0], 1.0)
    queue.tell(trial, (-1.0, np.nan))
    trials = [x for x in run_jobs(queue, compute_scores, 400, 8).trials if x.id != trial.id]
    costs = np.array([x.fitness for x in trials]) * [[1, -1]]
    is_dominated = ((costs[:, None] <= costs).all(2) & (costs[:, None] < costs).any(2)).any(0)
    expected = [x for x, flag in zip(trials, is_dominated, strict=True) if not flag]
    assert [x.id for x in queue.solutions] == [
        x.id for x in sorted(expected, key=lambda x: x.fitness[0])
    ]
    assert queue.best.id == queue.solutions[0].id
    # The front is the segment from 0 to OPTIMUM.
    lengths = np.sqrt(abs(np.array([x.fitness for x in queue.solutions]))).sum(1)
    assert np.median(lengths) < 1.05 * np.linalg.norm(OPTIMUM)


def compute_wells(x):
    return (x[0] ** 2 - 1) ** 2 + x[1] ** 2


def test_niching_finds_all_optima_and_keeps_a_better_earlier_trial():
    queue = jaxevo.TrialQueue(np.full(2, 0.3), jaxevo.niching(16, lower=-3, upper=3))
    assert queue.solutions == []
    run_jobs(queue, compute_wells, 2500, 4, loss_rate=0.01)
    found = sorted(x.params.tolist() for x in queue.solutions)
    np.testing.assert_allclose(found, [[-1, 0], [1, 0]], atol=1e-3)
    queue.add([[2.0, 2.0]], [-1.0])
    assert [x.params.tolist() for x in queue.solutions] == [[2.0, 2.0]]


def test_niching_warns_of_a_full_capacity():
    optimizer = jaxevo.niching(16, capacity=1, lower=-3, upper=3, maximize=True)
    queue = run_jobs(
        jaxevo.TrialQueue(np.full(2, 0.3), optimizer), lambda x: 1 - compute_wells(x), 2500, 4
    )
    with pytest.warns(RuntimeWarning, match="larger capacity"):
        (solution,) = queue.solutions
    assert solution.fitness == pytest.approx(1)


def test_finds_the_best_feasible_trial():
    queue, _ = create_queue("adaptive", constraints=1)
    queue.add([OPTIMUM], [0.0], constraints=[1.0])
    assert queue.best is None
    first, second = queue.ask(2)
    queue.tell(first, None)
    with pytest.raises(ValueError, match=r"constraints must have shape \(1,\)"):
        queue.tell(second, 1.0)
    running = [second]
    for index in range(700):
        running += queue.ask(4 - len(running))
        trial = running.pop(index % 3)
        queue.tell(trial, compute_sphere(trial.params), constraints=trial.params[0])
    assert queue.best.constraints.tolist() == [queue.best.params[0]] <= [0]
    assert queue.best.fitness == pytest.approx(1, abs=1e-2)
