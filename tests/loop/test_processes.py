"""Two real processes share a search. One is killed, and the run resumes on other devices."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.loop.multiprocess_run import run_mirrored_search, run_search


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_killed_run_resumes_on_another_number_of_devices(tmp_path):
    command = [sys.executable, "-m", "tests.loop.multiprocess_run", str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout.splitlines()[-1])
    assert (report["killed"], report["resumed"]) == (-signal.SIGKILL, [0, 0]), process.stderr
    assert report["checkpoint_count"] > 0

    first, second = (json.loads(path.read_text()) for path in tmp_path.glob("output-*.json"))
    assert first == second
    best_fitness, weights, shard_fractions, mirrored_reports = first
    with jax.default_device(jax.devices("cpu")[0]):
        expected, mirrored = run_search(), run_mirrored_search()
    assert shard_fractions == [0.5]
    np.testing.assert_allclose(best_fitness, expected.history["best_fitness"], rtol=1e-5)
    np.testing.assert_allclose(weights, expected.best["w"], rtol=1e-5)
    assert [fraction for _, fraction in mirrored_reports] == [1, 0.5]
    for scores, _ in mirrored_reports:
        np.testing.assert_allclose(scores, mirrored.history["mean_fitness"], rtol=1e-4)
