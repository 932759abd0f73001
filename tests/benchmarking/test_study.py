import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import HostOptimizer, Problem, Report, pairs
from jaxevo.benchmarking.study import Study
from tests.benchmarking.common import COUNTER, START, Stepper, distance, problem_at

ROOT = Path(__file__).parents[2]
HOST = HostOptimizer(Stepper)
PROBLEMS = {"p": problem_at(3), "q": problem_at(99)}

pytestmark = [pytest.mark.usefixtures("skip_plots"), pytest.mark.filterwarnings("error")]


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Run a study in `tmp_path`, and return the pairs that were not read from it."""
    started, create_job = [], pairs.Pair.create_job

    def record_job(pair, group, *args):
        started.extend(each.label + each.problem.name for each in group)
        return create_job(pair, group, *args)

    def run(optimizers, problems=PROBLEMS, **changes):
        started.clear()
        jaxevo.bench(
            optimizers, problems, **{"evaluations": 12, "seeds": 2, **changes}, out=tmp_path
        )
        return started

    monkeypatch.setattr(pairs.Pair, "create_job", record_job)
    return run


def list_pairs(directory):
    return [runs.optimizer + runs.problem for runs in Report.load(directory).runs]


def test_an_interrupted_study_continues_and_equals_an_uninterrupted_one(run_study, tmp_path):
    def interrupt(runs):
        if runs.optimizer == "b":
            raise KeyboardInterrupt

    optimizers = {"a": COUNTER, "b": HOST}
    with pytest.raises(KeyboardInterrupt):
        run_study(optimizers, callback=interrupt)
    assert list_pairs(tmp_path) == ["ap", "aq", "bp"]
    assert "1 of 2" in (tmp_path / "table.md").read_text("utf-8")
    assert run_study(optimizers) == ["bq"]
    expected, loaded = (
        jaxevo.bench(optimizers, PROBLEMS, evaluations=12, seeds=2),
        Report.load(tmp_path),
    )
    assert list(loaded.rows()) == list(expected.rows())
    assert loaded.compute_running_times() == expected.compute_running_times()


def test_an_optimizer_is_added_with_or_without_naming_the_others(run_study, tmp_path):
    run_study({"a": HOST})
    assert run_study({"b": HOST}) == ["bp", "bq"]
    Report.load(tmp_path).save(tmp_path)
    assert run_study({"c": HOST, "a": HOST}) == ["cp", "cq"]
    assert list_pairs(tmp_path) == ["ap", "aq", "bp", "bq", "cp", "cq"]
    assert (tmp_path / "table.md").read_text("utf-8") == Report.load(tmp_path).table() + "\n"


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        (problem_at(4), {}),
        (problem_at(3, optimum=-1), {}),
        (problem_at(3, upper=50.0), {}),
        (problem_at(3, maximize=True), {}),
        (Problem(lambda x, t: 2 * distance(x, t), START, args=(np.float32(3),), optimum=0), {}),
        (problem_at(3), {"seeds": [0, 2]}),
        (problem_at(3), {"evaluations": 15}),
        (problem_at(3), {"targets": [2.0]}),
    ],
)
def test_a_changed_problem_is_run_again_and_never_mixed(run_study, tmp_path, problem, changes):
    run_study({"a": HOST, "b": HOST}, {"p": problem_at(3)})
    with pytest.warns(UserWarning, match="'a' on 'p', 'b' on 'p' changed.*previous-1"):
        assert run_study({"a": HOST}, {"p": problem}, **changes) == ["ap"]
    assert list_pairs(tmp_path) == ["ap"]
    assert list_pairs(tmp_path / "previous-1") == ["ap", "bp"]


def test_a_changed_optimizer_is_run_again_and_a_reverted_one_is_not(run_study):
    def create_optimizers(step, p_crossover):
        class Scaled(Stepper):
            def ask(self):
                return step * super().ask()

        compiled = jaxevo.genetic(4, mutation=lambda key, genes: genes + step)
        return {"a": compiled, "b": HostOptimizer(Scaled), "c": jaxevo.published(4, p_crossover)}

    run = functools.partial(run_study, problems={"q": problem_at(99)})
    run(create_optimizers(1, 0.5))
    with pytest.warns(UserWarning, match="previous-1"):
        assert run(create_optimizers(2, 0.5)) == ["aq", "bq"]
    with pytest.warns(UserWarning, match="previous-2"):
        assert run(create_optimizers(1, 0.25)) == ["cq"]


KILLED_SCRIPT = """
import os, signal, sys
import jaxevo
from jaxevo.benchmarking import HostOptimizer, Report
from tests.benchmarking.common import COUNTER, Stepper, problem_at

def create(setup):
    print("started", flush=True)
    os.environ["STARTS"] += "x"
    if os.environ["STARTS"] == "kxxx":
        os.kill(os.getpid(), signal.SIGKILL)
    return Stepper(setup)

Report.write_files = lambda *_: None
optimizers = {"a": COUNTER, "b": HostOptimizer(create)}
jaxevo.bench(optimizers, {"p": problem_at(9)}, evaluations=12, seeds=4, out=sys.argv[1])
"""


def test_a_killed_study_repeats_only_the_run_in_flight(tmp_path):
    def run_script(starts):
        command = sys.executable, "-c", KILLED_SCRIPT, tmp_path
        environment = os.environ | {"STARTS": starts}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout.count("started")

    assert run_script("k") == (-signal.SIGKILL, 3)
    (stored,) = Report.load(tmp_path).runs
    assert run_script("") == (0, 2)
    first, second = Report.load(tmp_path).runs
    assert first.seconds == stored.seconds
    assert second.trace.spent.tolist() == [10] * 4


def test_damage_a_later_format_and_a_second_writer_are_named(run_study, tmp_path):
    run_study({"a": HOST})
    with Study(tmp_path).acquire_lock(), pytest.raises(BlockingIOError, match="Another run"):
        run_study({"a": HOST})
    path, index = next(tmp_path.glob("study/*.npz")), tmp_path / "study/index.json"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*Delete it"):
        Report.load(tmp_path)
    path.unlink()
    assert len(run_study({"a": HOST})) == 1
    index.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="has format 2"):
        run_study({"a": HOST})
    with pytest.raises(FileNotFoundError, match="no finished runs"):
        Report.load(tmp_path / "absent")


def test_a_directory_of_the_first_release_loads_and_is_kept(run_study, tmp_path):
    source = Path(__file__).with_name("first-release")
    with pytest.raises(ValueError, match="whether 'unknown' was maximized"):
        Report.load(source)
    with pytest.raises(ValueError, match=r"line 2: a gap of .* pass them as targets="):
        Report.load(source, maximized=(), targets=[1.0])
    report = Report.load(source, maximized=["unknown"])
    stored = (source / "table.md").read_text("utf-8").strip()
    for old, new, columns in zip(
        stored.split("\n\n"), report.table().split("\n\n"), (5, 7), strict=True
    ):
        for old_row, new_row in zip(old.splitlines(), new.splitlines(), strict=True):
            assert old_row.split("|")[:columns] == new_row.split("|")[:columns]
    with pytest.raises(ValueError, match="no hitting times"):
        report.compute_hitting_times("=a", "low")

    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="previous-1"):
        run_study({"a": HOST})
    for path in source.iterdir():
        assert (tmp_path / "previous-1" / path.name).read_bytes() == path.read_bytes()
