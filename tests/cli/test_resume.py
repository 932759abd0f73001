import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

import jaxevo
from jaxevo.cli import directories, runs

WITH_CHECKPOINTS = ("--set", "checkpoints=true")

# A crash or Ctrl-C at the third validation, while the file "fault" exists.
FAULT_INJECTION = """
import os, signal
calls = []

def validate(params):
    calls.append(None)
    if len(calls) == 3 and os.path.exists("fault"):
        {fault}
    return sphere(params)
"""


def read_files(directory, names=("history.csv", "weights.safetensors")):
    return [Path(directory, name).read_bytes() for name in names]


@pytest.mark.parametrize(
    ("fault", "status"), [("raise OSError('gone')", 1), ("signal.raise_signal(2)", 130)]
)
def test_an_interrupted_run_resumes_to_the_same_result(cli, job, summary, fault, status):
    code = job.with_name("job.py")
    code.write_text(code.read_text() + FAULT_INJECTION.format(fault=fault))
    options = (*WITH_CHECKPOINTS, f"--set=validation={code}:validate", "--set=every=2")
    cli("run", job, *options, "--out", "whole")
    Path("fault").touch()
    interrupted = cli(
        "run", job, *options, "--set=checkpoint_every=3", "--out", "my run", status=status
    )
    if status == 130:
        assert "jaxevo resume 'my run'" in interrupted.stderr
        assert summary("my run")["generations"] == 4
    Path("fault").unlink()
    Path("my run").rename("moved")
    cli("resume", "moved")
    assert read_files("moved") == read_files("whole")


def test_an_extended_run_gets_the_budget_of_its_new_limit(cli, job, summary):
    def read_budget():
        like = jaxevo.published(8, rescore=False).init(0, {"x": np.ones(3, np.float32)})
        return jaxevo.load("run/checkpoints", like).constants.budget

    cli("run", job, *WITH_CHECKPOINTS, "--out", "run")
    before = read_files("run")
    cli("resume", "run")
    assert read_files("run") == before
    cli("resume", "run", "--evaluations", 80)
    assert (summary("run")["generations"], read_budget()) == (10, 80)
    assert "budget" not in Path("run/config.toml").read_text(encoding="utf-8")
    cli("resume", "run", "--evaluations", 96, "--set=budget=48")
    assert read_budget() == 48


def test_a_refused_resume_changes_nothing(cli, job):
    cli("run", job, *WITH_CHECKPOINTS, "--out", "run")
    names = ("config.toml", "summary.json", "history.csv", "weights.safetensors")
    before = read_files("run", names)
    refusal = cli("resume", "run", "--set", "population_size=10", status=1).stderr
    assert "population_size was 8, and is now 10" in refusal
    assert "keeps its seed" in cli("resume", "run", "--set", "seed=1", status=1).stderr
    with filelock.FileLock("run/.lock"):
        assert "in use" in cli("resume", "run", "--generations", 9, status=1).stderr
    assert read_files("run", names) == before


def test_only_a_run_with_checkpoints_resumes(cli, job):
    assert "no directory gone" in cli("resume", "gone", status=1).stderr
    assert "not a run directory" in cli("resume", job.parent, status=1).stderr
    cli("run", job, "--out", "run")
    assert "no checkpoints" in cli("resume", "run", *WITH_CHECKPOINTS, status=1).stderr


def test_a_users_own_directory_is_not_mistaken_for_a_run(cli, job):
    config = job.with_name("config.toml")
    config.write_text(text := job.read_text().replace("checkpoints = false", "# my notes"))
    assert "no checkpoints" in cli("resume", job.parent, status=1).stderr
    assert config.read_text() == text


def test_a_changed_config_applies_only_from_its_first_checkpoint(cli, job, summary, monkeypatch):
    cli("run", job, *WITH_CHECKPOINTS, "--out", "run")
    search = runs._run_search

    def interrupt_before_validation(*arguments):
        shutil.copytree("run", "killed early")
        raise KeyboardInterrupt

    def interrupt_after_checkpoint(*arguments):
        search(*arguments)
        shutil.copytree("run", "killed late")
        raise KeyboardInterrupt

    for replacement, setting in (
        (interrupt_before_validation, "population_size=12"),
        (interrupt_after_checkpoint, "generations=9"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(runs, "_run_search", replacement)
            cli("resume", "run", "--set", setting, status=130)
    assert "generations = 9" in Path("run/config.toml").read_text()
    for directory, generation_count in (("killed early", 6), ("killed late", 9)):
        cli("resume", directory)
        assert summary(directory)["generations"] == generation_count
        assert f"generations = {generation_count}" in Path(directory, "config.toml").read_text()


def test_a_run_resumes_after_its_starting_weights_are_removed(cli, job, summary):
    jaxevo.save_weights("first.safetensors", {"x": np.full(3, 2, np.float32)})
    cli("run", job, *WITH_CHECKPOINTS, "--set=weights=first.safetensors", "--out", "run")
    Path("first.safetensors").unlink()
    cli("resume", "run", "--generations=7")
    assert summary("run")["generations"] == 7


@pytest.fixture
def run_classifier(cli):
    def run(*options, status=0):
        settings = ("data=data.npz", "name=published", "population_size=4", "hidden=[]")
        arguments = (*(f"--set={each}" for each in settings), "--generations=1", *options)
        return cli("run", "npz", *arguments, status=status)

    return run


IMAGES, LABELS = np.random.default_rng(0).random((41, 2, 5, 5)), np.arange(41) % 2


def test_test_rows_are_never_an_earlier_runs_training_rows(cli, run_classifier):
    np.savez("data.npz", x=IMAGES[:40], y=LABELS[:40])
    run_classifier("--set=channel_axis=-1", "--out=run")
    before = read_files("run", ("config.toml", "summary.json"))
    assert "split_seed has changed" in cli("resume", "run", "--set=split_seed=1", status=1).stderr
    Path("data.npz").rename("moved.npz")
    np.savez("data.npz", x=IMAGES, y=LABELS)
    assert "has changed since run" in cli("resume", "run", status=1).stderr
    assert "another split" in run_classifier("--set=weights=run", status=1).stderr
    assert read_files("run", ("config.toml", "summary.json")) == before
    cli("resume", "run", "--set=data=moved.npz")


def test_a_run_without_a_data_record_resumes_on_its_own_split(cli, run_classifier, summary):
    """Format 1 took the last axis for the colours, and did not read Xtest."""
    np.savez("data.npz", X=IMAGES[:40], y=LABELS[:40], Xtest=IMAGES[:7], ytest=LABELS[:7])
    settings = ("channel_axis=-1", "arrays.x=X", "arrays.y=y")
    run_classifier(*(f"--set={each}" for each in settings), "--out=run")
    config = Path("run/config.toml")
    text = config.read_text().replace("channel_axis = -1\n", "")
    config.write_text(text.replace('[problem.arrays]\nx = "X"\ny = "y"\n', ""))
    assert "arrays" not in config.read_text()
    Path("run", directories.DATA_RECORD).unlink()
    np.savez("longer.npz", X=IMAGES, y=LABELS)
    assert "has changed" in cli("resume", "run", "--set=data=longer.npz", status=1).stderr
    assert "warning" not in cli("resume", "run").stderr
    assert "[problem.arrays]" in config.read_text()
    assert summary("run")["test_examples"] == 4
    assert json.loads(Path("run/classifier.json").read_bytes())["input_shape"] == [2, 5, 5]


def test_another_start_is_refused(cli, job):
    cli("run", job, *WITH_CHECKPOINTS, "--out", "run")
    before = read_files("run", ("config.toml", "weights.safetensors"))
    jaxevo.save_weights("other.safetensors", {"x": np.full(3, 2, np.float32)})
    assert "start" in cli("resume", "run", "--set=weights=other.safetensors", status=1).stderr
    assert read_files("run", ("config.toml", "weights.safetensors")) == before
