"""The commands take a search without genes, whose history has none of the genetic columns."""

import numpy as np
import pytest

from tests.mirrored_task import lower_default_threshold

MIRRORED = "--set=optimizer.name=mirrored"


@pytest.mark.parametrize("name", ["mirrored", "adaptive"])
def test_run_resumes(name, cli, job, summary, plots, tmp_path, monkeypatch):
    lower_default_threshold(monkeypatch, "guided")
    directory, search = tmp_path / "run", f"--set=optimizer.name={name}"
    cli("run", job, search, "--set=run.checkpoints=true", "--out", directory)
    cli("resume", directory, "--generations=12")
    history = np.genfromtxt(directory / "history.csv", delimiter=",", names=True)
    assert (len(history), summary(directory)["generations"]) == (12, 12)
    assert {"sigma", "learning_rate"} <= set(history.dtype.names)
    assert summary(directory)["best_fitness"] < 3


def test_dense_run_of_a_large_model_resumes_with_its_own_search(cli, job, tmp_path, monkeypatch):
    directory = tmp_path / "run"
    settings = "--set=optimizer.name=adaptive", "--set=run.checkpoints=true"
    cli("run", job, *settings, "--out", directory)
    lower_default_threshold(monkeypatch)
    cli("resume", directory, "--generations=12")
    history = np.genfromtxt(directory / "history.csv", delimiter=",", names=True)
    assert np.isfinite(history["diversity"]).sum() == 12


def test_keys_that_need_genes_are_refused(cli, job):
    for key in ("lower", "rank", "p_crossover"):
        result = cli("run", job, MIRRORED, f"--set=optimizer.{key}=1", status=1)
        assert f"has {key}" in result.output
