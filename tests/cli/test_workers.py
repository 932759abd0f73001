"""A plain Python objective in worker processes."""

import json
import os
from pathlib import Path

import pytest

import jaxevo

CODE = """
import os
import signal
import threading
import time
from typing import NamedTuple

import numpy as np
from worker_sibling import OFFSET

LOCK = threading.Lock()  # which pickle cannot copy

class Model(NamedTuple):
    x: np.ndarray

start = Model(np.zeros(2))

def score(model):
    with LOCK:
        return float(((model.x - OFFSET) ** 2).sum()), {"process": os.getpid()}

calls = []

def interrupt_third_call(model):
    calls.append(model)
    if len(calls) == 3 and not os.path.exists("interrupted"):
        os.mkdir("interrupted")
        signal.raise_signal(signal.SIGINT)
    return score(model)

def hang_at_start(model):
    time.sleep(0 if model.x.any() else 600)
    return score(model)
"""
CONFIG = """
[problem]
kind = "function"
objective = "job.py:score"
params = "job.py:start"
has_aux = true
[optimizer]
name = "published"
population_size = 4
[run]
generations = 4
"""


@pytest.fixture
def config(job):
    job.write_text(CONFIG)
    job.with_name("job.py").write_text(CODE)
    job.with_name("worker_sibling.py").write_text("OFFSET = 1")
    return job


def read_log(directory):
    lines = Path(directory, "checkpoints/evaluations.jaxevo.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_workers_load_the_file_and_may_change_on_resume(cli, config):
    cli("run", config, "--out", "serial", "--set", "traced=false")
    result = cli("run", config, "--out", "pool", "--workers", 2, "--generations", 2)
    assert f"Evaluation log: {Path('pool/checkpoints/evaluations.jaxevo.jsonl')}" in result.stderr
    cli("resume", "pool", "--workers", 1, "--timeout", 30, "--generations", 4)
    assert jaxevo.load_weights("pool")["x"].tolist() == jaxevo.load_weights("serial")["x"].tolist()
    assert os.getpid() not in {row["aux/process"] for row in read_log("pool")}
    assert "workers = 1\ntimeout = 30.0" in Path("pool/config.toml").read_text()


def test_a_call_past_the_timeout_is_a_logged_failure(cli, config, summary):
    settings = "--set", f"objective={config.with_name('job.py')}:hang_at_start"
    cli("run", config, "--out", "run", "--timeout", 0.5, "--generations", 1, *settings)
    errors = [row["error"] for row in read_log("run") if row["fitness"] is None]
    assert errors
    assert all("timeout of 0.5 seconds" in error for error in errors)
    assert summary("run")["success"]


def test_a_run_that_is_interrupted_in_its_first_generation_resumes_from_the_log(
    cli, config, summary
):
    objective = f"--set=objective={config.with_name('job.py')}:interrupt_third_call"
    result = cli("run", config, "--out", "run", "--set=traced=false", objective, status=130)
    assert "To resume" in result.stderr
    assert (summary("run")["generations"], len(read_log("run"))) == (0, 2)
    cli("resume", "run")
    assert summary("run")["generations"] == 4
    assert len(read_log("run")) == summary("run")["evaluations"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workers", 0], "problem.workers should be greater than or equal to 1"),
        (["--timeout", -1], "problem.timeout should be greater than 0"),
        (["--workers", 2, "--set", "threads=2"], "has both threads and workers"),
        (["--timeout", 2, "--set", "traced=true"], "has timeout, which needs traced = false"),
    ],
)
def test_bad_settings_are_refused_by_name(cli, config, arguments, message):
    assert message in cli("run", config, *arguments, status=1).stderr
