"""On an accelerator, problems that share their programs run in one call."""

import jax
import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import Problem, Report, programs
from jaxevo.core.sharding import MeshSharding
from jaxevo.problems import bbob_suite, zdt
from tests.benchmarking.common import COUNTER, START, distance, problem_at


@pytest.fixture
def set_platform(monkeypatch):
    return lambda name: monkeypatch.setattr(MeshSharding, "platform", name)


@pytest.fixture
def groups(monkeypatch, set_platform):
    """The problems' names and the program's size, for each job that starts."""
    started, create_job = [], programs.BatchedPrograms.create_job

    def record_job(self, settings, problems, group_size, available_bytes):
        started.append(("".join(each.name for each in problems), group_size))
        return create_job(self, settings, problems, group_size, available_bytes)

    set_platform("gpu")
    monkeypatch.setattr(programs.BatchedPrograms, "create_job", record_job)
    return started


def assert_equal_reports(actual, expected):
    for runs, expected_runs in zip(actual.runs, expected.runs, strict=True):
        assert runs.problem == expected_runs.problem
        jax.tree.map(np.testing.assert_array_equal, runs.trace, expected_runs.trace)


def score_with_noise(x, target, key):
    return distance(x, target) + jax.numpy.round(3 * jax.random.uniform(key))


def get_first_gene(x):
    return x[0]


@pytest.mark.parametrize(
    "create_problem",
    [
        problem_at,
        lambda target: problem_at(target, validate=get_first_gene, optimum=target),
        lambda target: Problem(score_with_noise, START, args=(np.float32(target),)),
    ],
    ids=["exact", "validated", "noisy"],
)
def test_a_group_gives_the_results_of_separate_problems(groups, set_platform, create_problem):
    # "a" reaches its target long before the others, and "x" has another program.
    problems = {
        name: [create_problem(target), create_problem(target + 2)]
        for name, target in zip("abc", (4, 30, 1000), strict=True)
    }
    problems = {"a": problems["a"], "x": create_problem(6)} | problems
    grouped = jaxevo.bench({"": COUNTER}, problems, evaluations=200, seeds=2)
    assert groups == [("abc", 3), ("x", 1)]
    set_platform("cpu")
    assert_equal_reports(grouped, jaxevo.bench({"": COUNTER}, problems, evaluations=200, seeds=2))
    assert groups[2:] == [(name, 1) for name in "axbc"]


def test_each_bbob_function_of_a_group_is_solved_by_its_own_runs(groups):
    suite = bbob_suite(4, [1, 2], [1, 5, 24])
    report = jaxevo.bench({"": jaxevo.adaptive(8)}, suite, evaluations=800, seeds=1)
    assert groups == [("f1f5f24", 3)]
    sphere, slope, lunacek = (runs.gaps[..., -1] for runs in report.runs)
    assert max(sphere.max(), slope.max()) < 1e-4 < 0.01 < lunacek.min()


def test_a_group_records_indicators(groups):
    problem = zdt(1, 3)
    report = jaxevo.bench(
        {"": jaxevo.pareto(["min", "min"], 8)},
        {"a": problem, "b": problem},
        evaluations=400,
        seeds=2,
    )
    first, second = (runs.fitness for runs in report.runs)
    assert groups == [("ab", 2)]
    np.testing.assert_array_equal(first, second)
    assert (first[..., -1] > first[..., 0]).all()


def test_groups_that_exceed_the_byte_limit_are_split_evenly(groups, monkeypatch):
    monkeypatch.setattr(programs, "count_value_bytes", lambda _: programs._MAX_GROUP_BYTES // 4)
    problems = {name: problem_at(1000 + index) for index, name in enumerate("abcde")}
    report = jaxevo.bench({"": COUNTER}, problems, evaluations=8, seeds=1)
    assert groups == [("abc", 3), ("de", 3)]
    np.testing.assert_array_equal(np.diff([runs.fitness[0, 0, -1] for runs in report.runs]), 1)


def test_an_objective_with_large_intermediate_values_runs_alone(groups, monkeypatch):
    def compute_loss(x, target):
        return distance(x, target) + (x[0] * jax.numpy.arange(2.0**20)).min()

    monkeypatch.setattr(programs, "_MAX_GROUP_BYTES", 2**24)
    problems = {name: Problem(compute_loss, START, args=(np.float32(3),)) for name in "ab"}
    jaxevo.bench({"": COUNTER}, problems, evaluations=8, seeds=1)
    assert groups == [("a", 1), ("b", 1)]


@pytest.mark.usefixtures("skip_plots")
def test_a_study_groups_only_the_problems_that_it_lacks(groups, tmp_path):
    problems = {name: problem_at(1000 + index) for index, name in enumerate("abc")}
    jaxevo.bench({"": COUNTER}, {"b": problems["b"]}, evaluations=8, seeds=1, out=tmp_path)
    report = jaxevo.bench({"": COUNTER}, problems, evaluations=8, seeds=1, out=tmp_path)
    assert groups == [("b", 1), ("ac", 2)]
    assert [runs.problem for runs in report.runs] == [*"abc"]
    assert {runs.problem for runs in Report.load(tmp_path).runs} == {*"abc"}
