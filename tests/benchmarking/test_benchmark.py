import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import HostOptimizer, Problem, checkpoints
from jaxevo.benchmarking.problem import read_instances, stack_instances
from jaxevo.problems import bbob, bbob_suite
from tests.benchmarking.common import COUNTER, START, Stepper, distance, problem_at


def test_scores_are_recorded_within_their_evaluations_and_one_program_serves_all():
    traces, seen = [], []

    def objective(x, target):
        traces.append(None)
        return distance(x, target)

    def instances(*targets):
        return [dataclasses.replace(problem_at(target), objective=objective) for target in targets]

    problems = {"far": instances(100, 200), "near": instances(3.25, 100)}
    settings = {"evaluations": 43, "seeds": [7, 2], "targets": [10, 2], "callback": seen.append}
    report = jaxevo.bench({"counter": COUNTER}, problems, **settings)
    far, near = report.runs

    # The first generation scores the start, and each later one moves by 1.
    moved = (far.evaluations - 1) // 4
    assert far.evaluations[-1] == 43
    assert far.seeds == (7, 2)
    np.testing.assert_allclose(far.fitness[:, 0], [100 - moved, 200 - moved])
    np.testing.assert_allclose(near.fitness[:, :, -1], [[1.25, 1.25], [90, 90]])  # finished early
    assert len(traces) == 1
    assert [runs.problem for runs in seen] == ["far", "near"]
    times = report.compute_hitting_times("counter", "near")
    np.testing.assert_array_equal(times[:, 0], [[1, 9], [np.inf, np.inf]])
    np.testing.assert_array_equal(near.trace.spent, [9, 9, 43, 43])


def test_a_noisy_problem_is_rescored_bounded_maximised_and_recorded_by_validate():
    def noisy(x, key):
        return x[0] + jax.random.normal(key)

    problem = Problem(noisy, START, upper=12.0, maximize=True, validate=jnp.sum, evaluations=160)
    (runs,) = jaxevo.bench({"counter": COUNTER}, {"noisy": problem}, seeds=2).runs
    np.testing.assert_allclose(runs.fitness[0, 1], np.minimum(runs.evaluations // 8, 12))
    assert runs.gaps is None


def test_a_seed_has_its_own_start_and_does_not_depend_on_the_other_seeds():
    problems = {"sum": [Problem(jnp.sum, dimension=2, lower=3, upper=4)] * 2}
    first, second = (
        jaxevo.bench({"counter": COUNTER}, problems, evaluations=4, seeds=seeds).runs[0].fitness
        for seeds in ([0, 1], [1, 5])
    )
    assert len(np.unique(first)) == 4
    assert np.all((first > 6) & (first < 8))
    np.testing.assert_array_equal(first[:, 1], second[:, 0])


def test_arrays_that_instances_share_stay_out_of_vmap():
    arrays, layout = stack_instances("p", [problem_at(1), problem_at(2)])
    assert layout.axes == (None, 0)
    assert [array.shape for array in arrays] == [(1,), (2,)]


def test_problems_are_read_by_their_attributes():
    sphere = bbob(1, 3)
    task = SimpleNamespace(objective=distance, params=START, maximize=True, other=1)
    (first,), (second,) = read_instances("sphere", sphere), read_instances("task", task)
    assert (first.objective, first.dimension, first.optimum) == (sphere, 3, sphere.optimum)
    assert second.maximize


@pytest.mark.parametrize("budget", [1, 7, 20_000, 2**31 - 1])
def test_checkpoints_increase_to_the_budget(budget):
    counts = checkpoints(budget)
    assert counts[-1] == budget
    assert np.all(np.diff(counts) > 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizers": [COUNTER]}, "optimizers must be a dict"),
        ({"optimizers": {}}, "optimizers is empty"),
        ({"optimizers": {"a": jaxevo.published}}, "'a' must be built"),
        ({"optimizers": {"a": COUNTER.replace(maximize=True)}}, "disagree on maximize"),
        ({"problems": {"p": []}}, "no instances"),
        ({"problems": {"p": distance}}, "wrap it as"),
        ({"problems": {"p": SimpleNamespace(objective=distance, params=START)}}, "a direction"),
        ({"problems": {"p": SimpleNamespace(batches=[])}}, "has batches"),
        (
            {"problems": {"p": [problem_at(1), problem_at(1, lower=0)]}},
            "only in the values of arrays",
        ),
        ({"problems": {"p": [problem_at(1), problem_at(1, optimum=None)]}}, "an optimum or none"),
        ({"problems": {"p": problem_at(1), "q": problem_at(1, lower=2, upper=1)}}, "above upper"),
        ({"evaluations": None}, "no budget"),
        ({"evaluations": 3}, "takes 4 evaluations"),
        ({"evaluations": 2**31}, "below 2"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 10**12}, "at most"),
        ({"seeds": [1, 1]}, "must all differ"),
        ({"targets": [0]}, "positive"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(changes, message):
    good = {"optimizers": {"a": COUNTER}, "problems": {"p": problem_at(1)}, "evaluations": 8}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxevo.bench(**(good | changes), callback=pytest.fail)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dimension": 2, "lower": 0}, "two finite bounds"),
        ({"params": START, "args": START}, "args must be a tuple"),
        ({"params": START, "optimum": np.nan}, "optimum must be"),
    ],
)
def test_a_bad_problem_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Problem(distance, **settings)


def test_the_callers_float64_setting_reaches_the_runs():
    with jax.enable_x64(True):
        problem = Problem(distance, np.zeros(1), args=(np.float64(100 + 1e-9),))
        (runs,) = jaxevo.bench({"counter": COUNTER}, {"fine": problem}, evaluations=8, seeds=1).runs
    assert runs.fitness[0, 0, -1] == pytest.approx(99 + 1e-9, abs=1e-12)


def test_explicit_evaluations_override_a_suites_and_instances_keep_their_numbers():
    # The objective is replaced, since the program for all 24 functions is slow to compile.
    suite = [
        dataclasses.replace(each, objective=distance, args=(np.float32(9),))
        for each in bbob_suite(2, (71, 7), (1,))["f1"]
    ]
    report = jaxevo.bench({"counter": COUNTER}, {"f1": suite}, evaluations=12, seeds=1)
    rows = list(report.rows())
    assert max(row["evaluations"] for row in rows) == 12
    assert list(dict.fromkeys(row["instance"] for row in rows)) == [71, 7]
    for table in report.table().split("\n\n"):
        header, _, row = ([x.strip() for x in line.split("|")] for line in table.splitlines())
        cells = dict(zip(header, row, strict=True))
        assert (cells["Evaluations"], cells["Instances"]) == ("12", "7, 71")
    assert read_instances("sphere", bbob(1, 3, 71))[0].instance == 71


def test_a_validated_problem_with_an_optimum_hits_targets_at_the_ends_of_generations():
    problem = problem_at(100, validate=lambda x: abs(x[0] - 20.5))
    optimizers = {"counter": COUNTER, "host": HostOptimizer(Stepper)}
    settings = {"evaluations": 200, "seeds": 1, "targets": [15, 2, 0.1]}
    report = jaxevo.bench(optimizers, {"p": problem}, **settings)
    assert report.compute_hitting_times("counter", "p").ravel().tolist() == [28, 80, np.inf]
    assert report.compute_hitting_times("host", "p").ravel().tolist() == [9, 21, np.inf]
    # The records follow the validation when it gets worse again.
    assert [runs.fitness[0, 0, -1] for runs in report.runs] == [49 - 20.5, 100 - 20.5]


def test_a_changed_global_reaches_the_next_call():
    settings = {"offset": 1.0}
    problem = Problem(lambda x: x[0] + settings["offset"], START)
    for settings["offset"] in (1.0, 2.0):
        report = jaxevo.bench({"counter": COUNTER}, {"p": problem}, evaluations=4, seeds=1)
        assert report.runs[0].fitness.item() == settings["offset"]


def test_the_memory_check_counts_seeds_and_the_objectives_arrays(monkeypatch):
    wide = Problem(jnp.sum, dimension=10**7, lower=-1, upper=1)
    with pytest.raises(MemoryError, match="2 instances × 50,000 seeds"):
        jaxevo.bench({"counter": COUNTER}, {"p": [wide] * 2}, evaluations=8, seeds=50_000)

    monkeypatch.setattr("jaxevo.optimizers.memory._get_available_bytes", lambda state: 10**6)
    sorting = Problem(lambda x: jnp.sort(jnp.sin(x[0] * jnp.arange(1e6, dtype=x.dtype)))[9], START)
    with pytest.raises(MemoryError, match="3 seeds"):
        jaxevo.bench({"counter": COUNTER}, {"p": sorting}, evaluations=8, seeds=3)


def test_a_mesh_changes_no_result():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("members",))
    optimizers = {"plain": COUNTER, "mesh": COUNTER.replace(mesh=mesh)}
    plain, sharded = jaxevo.bench(optimizers, {"p": problem_at(99)}, evaluations=40, seeds=2).runs
    np.testing.assert_array_equal(plain.fitness, sharded.fitness)
