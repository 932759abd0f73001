import signal
from pathlib import Path

import numpy as np

from jaxevo.cli import history_files

# It records the rows of history.csv at each validation, and kills its process at the fifth.
MONITOR = """
import os, pathlib, signal
calls = []

def validate(params):
    calls.append(None)
    if len(calls) == 5 and os.path.exists("fault"):
        os.kill(os.getpid(), signal.SIGKILL)
    path = pathlib.Path("out/history.csv")
    rows = path.read_text().splitlines()[1:] if path.exists() else []
    with open("seen", "a") as file:
        print(*(row.split(",")[0] for row in rows), file=file)
    return sphere(params)
"""


def test_history_grows_and_survives_a_kill_without_repeated_rows(cli, job, spawn):
    code = job.with_name("job.py")
    code.write_text(code.read_text() + MONITOR)
    settings = f"validation={code}:validate", "every=1", "checkpoints=true", "checkpoint_every=2"
    options = job, *(f"--set={setting}" for setting in settings)
    assert "generation 6" in cli("run", *options, "--out", "whole").stderr
    whole = Path("whole/history.csv").read_bytes()

    Path("fault").touch()
    process = spawn("run", *options, "--out", "out")
    assert "generation 1" in process.communicate()[1]
    assert process.returncode == -signal.SIGKILL
    killed = Path("out/history.csv").read_bytes()
    assert killed == b"".join(whole.splitlines(keepends=True)[:4])  # one row beyond the checkpoint

    Path("out/history.csv").write_bytes(killed + b"4,3")  # as after a power failure
    Path("fault").unlink()
    Path("seen").unlink()
    cli("resume", "out")
    assert Path("out/history.csv").read_bytes() == whole
    assert Path("seen").read_text().splitlines()[-4:] == ["1 2", "1 2 3", "1 2 3 4", "1 2 3 4 5"]


def test_a_new_column_rewrites_the_table(tmp_path):
    table = history_files.HistoryTable(tmp_path)
    table.update({"generation": np.arange(1)})
    for count in (2, 3):
        table.update({"generation": np.arange(count), "loss": np.array([np.nan, 1.5, 2])[:count]})
    assert (tmp_path / "history.csv").read_text().split() == [
        "generation,loss",
        "0,",
        "1,1.5",
        "2,2.0",
    ]


def test_a_tolerance_ends_a_run_whose_plot_shows_the_diagnostics(cli, job, summary, monkeypatch):
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda x, path, **_: (figures.append(x), path.touch())
    )
    job.write_text(job.read_text().replace("generations = 6", "fitness_tolerance = 1e-6"))
    cli("run", job, "--set=name=adaptive", "--out", "out")
    assert summary("out")["stop_reason"] == "fitness_tolerance"
    labels = [axes.get_ylabel() for axes in figures[0].axes]
    assert labels[1:] == ["step size", "diagonal\ncondition"]
    assert "parameter_tolerance" in cli("run", job, "--set=parameter_tolerance=-1", status=1).stderr


def test_the_plot_marks_each_restart():
    history = {"evaluations": np.arange(5), "restarts": np.array([0, 0, 1, 1, 2])}
    (axes,) = history_files._plot_history(history, "loss").axes
    assert [segment[0, 0] for segment in axes.collections[0].get_segments()] == [1, 3]
