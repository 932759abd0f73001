import csv
import json
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.image import imread

import jaxevo
from jaxevo import problems
from jaxevo.cli import devices

OUTPUTS = {"config.toml", "history.csv", "weights.safetensors", "summary.json", "convergence.png"}
NO_CHECKPOINTS = ("--set", "checkpoints=false", "--out", "out")


def read_history(directory):
    with Path(directory, "history.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def add_code(job, code):
    with job.with_name("job.py").open("a") as file:
        file.write(code)


def test_with_no_config_the_pole_ends_up_balanced(cli, summary, optimized):
    output = cli("run").stdout
    (directory,) = Path("runs").iterdir()
    weights = jaxevo.load_weights(directory / "weights.safetensors")
    problem = problems.swing_up(validation_episodes=256)
    assert problem.balanced(weights, jax.random.key(99)) > 0.95
    assert problem.validate(weights) > 140
    assert f"{summary(directory)['balanced']:.1%} of 256 unseen starts" in output
    assert any(row["validation"] for row in read_history(directory))
    assert any(not row["validation"] for row in read_history(directory))


def test_the_directory_contains_the_whole_run(cli, job, summary, plots):
    result = cli("run", job, "--out", "a/b c")
    directory, fields = Path("a/b c"), summary("a/b c")
    assert {path.name for path in directory.iterdir()} >= OUTPUTS
    assert (fields["generations"], fields["evaluations"]) == (6, 48)
    assert fields["seconds"] > 0
    assert f"Device: {fields['device']}" in result.stderr
    x = jaxevo.load_weights(directory / "weights.safetensors")["x"]
    assert fields["best_fitness"] == pytest.approx(float(x @ x))
    assert [row["generation"] for row in read_history(directory)] == list("123456")
    assert float(read_history(directory)[-1]["best_fitness"]) == pytest.approx(
        fields["best_fitness"]
    )
    assert imread(directory / "convergence.png").std() > 0


def test_the_resolved_config_reruns_from_anywhere_and_the_seed_matters(cli, job, monkeypatch):
    cli("run", os.path.relpath(job), "--seed", 5, "--generations", 4, "--out", "first")
    assert len(read_history("first")) == 4
    monkeypatch.chdir(job.parent)
    cli("run", "../first/config.toml", "--out", "again")
    cli("run", "../first/config.toml", "--seed", 6, "--out", "other")
    assert read_history("../first") == read_history("again") != read_history("other")


def test_an_earlier_run_is_never_overwritten(cli, job, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    cli("run", job)
    before = {path: path.read_bytes() for path in Path("runs/job-now").iterdir()}
    cli("run", job, "--seed", 1)
    assert "is not empty" in cli("run", job, "--out", "runs/job-now", status=1).stderr
    assert "is a file" in cli("run", job, "--out", job, status=1).stderr
    assert before == {path: path.read_bytes() for path in Path("runs/job-now").iterdir()}
    assert Path("runs/job-now-2/summary.json").exists()


def test_a_run_starts_from_saved_weights_in_its_own_dtype(cli, job, summary):
    jaxevo.save_weights("zeros.safetensors", {"x": np.zeros(3, np.float16)})
    cli("run", job, "--set", "weights=zeros.safetensors", "--out", "out")
    assert summary("out")["best_fitness"] == 0
    assert jaxevo.load_weights("out")["x"].dtype == np.float32


def test_a_run_whose_evaluations_all_fail_is_unsuccessful(cli, job, summary):
    add_code(job, "def sphere(params): return jnp.nan * params['x'][0]")
    assert "Every evaluation failed" in cli("run", job, "--out", "out", status=1).stderr
    assert (summary("out")["best_fitness"], summary("out")["success"]) == (None, False)


def test_a_run_that_ends_in_an_outage_fails_and_saves_its_best_member(cli, job, summary):
    add_code(
        job,
        "import itertools\ncalls = itertools.count()\n"
        "def sphere(params): return (params['x'] ** 2).sum() if next(calls) < 12 else jnp.nan",
    )
    assert "outage" in cli("run", job, "--set=traced=false", "--out=out", status=1).stderr
    fields, x = summary("out"), jaxevo.load_weights("out")["x"]
    assert (fields["stop_reason"], fields["success"]) == ("failed", False)
    assert fields["best_fitness"] == pytest.approx(float(x @ x))


def test_a_users_data_validation_and_auxiliaries_reach_the_search(cli, job, summary):
    add_code(
        job,
        "from neighbour import batches\noffset = jnp.array(100.0)\n"
        "def score(params, batch, offset): return offset + batch - sphere(params), {'=é': batch}\n",
    )
    job.with_name("neighbour.py").write_text("batches = [10.0, 20.0]")
    keys = {"objective": "score", "args": "offset", "batches": "batches", "validation": "sphere"}
    settings = [f"--set={key}={job.with_name('job.py')}:{name}" for key, name in keys.items()]
    cli("run", job, *settings, "--set=has_aux=true", "--set=maximize=true", "--out", "out")
    assert [float(row["'=é"]) for row in read_history("out")] == [10, 20] * 3
    assert 110 < float(read_history("out")[-1]["best_fitness"]) <= 120
    assert summary("out")["validation"] >= 0


def test_an_objective_that_jax_cannot_trace(cli, job, summary):
    add_code(job, "def sphere(params): return sum(float(x) ** 2 for x in params['x'])")
    assert "set problem.traced = false" in cli("run", job, status=1).stderr
    cli("run", job, "--set", "traced=false", "--set", "threads=2", "--out", "out")
    assert summary("out")["best_fitness"] < 3


@pytest.mark.parametrize(
    ("code", "setting", "message"),
    [
        ("def sphere(:", "seed=0", "job.py, line 8: SyntaxError"),
        ("import not_installed", "seed=0", "job.py, line 8: ModuleNotFoundError"),
        ("def sphere(p):\n  return p['y']", "seed=0", "job.py, line 9: KeyError: 'y'"),
        ("def sphere(p): return p['x']", "seed=0", "must return a real scalar"),
        ("raise SystemExit(2)", "seed=0", "job.py exits when it is loaded"),
        ("sphere = 3", "seed=0", "job.py:sphere must be a function"),
        ("def start(): pass", "seed=0", "job.py:start must take (key), not ()."),
        ("del sphere", "seed=0", "does not define sphere. It has: start."),
        ("", "objective=gone.py:f", "gone.py: No such file"),
        ("", "population_size=3", "population_size must be at least 4"),
        ("start = jnp.ones(10**6)", "population_size=1e7", "To make it fit"),
        ("", "p_crossover=1.5", "p_crossover must be"),
        ("", "lower=[0, 0]", "does not broadcast"),
        ("", "mesh.members=1000", "takes 1000 devices"),
        ("", "weights=gone.safetensors", "no weights file"),
    ],
)
def test_invalid_input_gets_one_message_and_leaves_no_directory(cli, job, code, setting, message):
    add_code(job, code)
    error = cli("run", job, "--set", setting, "--out", "out", status=1).stderr
    assert message in error
    assert "traceback" not in error
    assert not Path("out").exists()


def test_a_huge_network_is_refused_before_it_is_drawn(cli):
    assert "over the limit" in cli("run", "--set", "hidden=[100000, 100000]", status=1).stderr


def test_a_gpu_that_jax_does_not_use_causes_a_warning(cli, monkeypatch):
    monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert "warning: This machine has an NVIDIA GPU" in cli("resume", "gone", status=1).stderr


def test_a_classifier_can_be_used_from_its_directory_alone(cli, summary):
    x = np.random.default_rng(0).normal(50, 10, size=(400, 3))
    y = np.where(x[:, 0] > 50, "thé", "café")
    np.savez("my data.npz", x=x[:300], y=y[:300], x_test=x[300:], y_test=y[300:])
    settings = ("--set", "data=my data.npz", "--set", "hidden=[]", "--set", "generations=40")
    output = cli("run", "npz", *settings, *NO_CHECKPOINTS).stdout

    saved = json.loads(Path("out/classifier.json").read_bytes())
    inputs = (x[300:] - saved["mean"]) / saved["deviation"]
    logits = problems.mlp(jaxevo.load_weights("out/weights.safetensors"), inputs)
    accuracy = np.mean(np.array(saved["classes"])[logits.argmax(axis=1)] == y[300:])
    assert summary("out")["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.9
    assert f"{accuracy:.2%}" in output


def test_a_bad_dataset_is_refused_by_name(cli):
    np.savez("bad.npz", x=np.ones((30, 2)), y=np.arange(29))
    assert "has 30 examples" in cli("run", "npz", "--set", "data=bad.npz", status=1).stderr


def test_the_shipped_function_finds_its_wave(cli):
    cli("run", "function", *NO_CHECKPOINTS)
    found = jaxevo.load_weights("out/weights.safetensors")
    assert (found["amplitude"], found["decay"]) == pytest.approx((2, 0.3), abs=0.02)


@pytest.mark.skipif(not find_spec("gymnax"), reason="needs the extra rl")
def test_a_users_own_policy_learns_cart_pole(cli, summary):
    cli("run", "gymnax-policy", *NO_CHECKPOINTS)
    assert summary("out")["test_return"] > 400


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_options_of_large_runs_reach_the_optimizer(cli, job, summary):
    add_code(job, "start = {'x': jnp.ones((12, 10))}\ndef sphere(p): return jnp.sum(p['x'] ** 2)")
    keys = ("chunk_size=2", "dtype=bfloat16", "rank=1", "mesh.members=2", "mesh.genes=2")
    cli("run", job, *(f"--set={key}" for key in keys), "--set=checkpoints=true", "--out", "out")
    x = jaxevo.load_weights("out")["x"]
    assert summary("out")["device"].startswith("4 × ")
    assert summary("out")["best_fitness"] == pytest.approx(float(np.sum(x**2)), rel=1e-4)
    assert np.linalg.matrix_rank(x - 1, tol=1e-3) <= 1
    assert "bfloat16" in next(Path("out").glob("checkpoints/*/checkpoint.json")).read_text()


def test_a_users_own_optimizer_gets_the_other_keys(cli, job, summary):
    add_code(
        job, "import jaxevo\ndef mine(population_size): return jaxevo.published(population_size)"
    )
    cli("run", job, f"--set=name={job.with_name('job.py')}:mine", "--out", "out")
    assert summary("out")["population_size"] == 8


def test_a_tilde_is_the_home_directory_in_every_path(cli, job, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(job.parent))
    settings = ("--set=objective=~/job.py:sphere", "--set=checkpoints=true")
    cli("run", "~/job.toml", *settings, "--out=~/a[1]")
    assert {path.name for path in (job.parent / "a[1]").iterdir()} >= {*OUTPUTS, "checkpoints"}
    assert "is not empty" in cli("run", job, "--out=~/a[1]", status=1).stderr
    assert "is not empty" in cli("bench", "--out=~/a[1]", status=1).stderr
    cli("resume", "~/a[1]")
    cli("configs", "influence", "--out=~/copy")
    error = cli("influence", "~/copy/groups.txt", "-k", 999, "--out=~/b", status=1).stderr
    assert "from 1 to the node count" in error
    assert list(tmp_path.iterdir()) == [job.parent]


def test_a_failed_run_deletes_only_its_own_files(cli, job):
    add_code(job, "import os\nos.makedirs('out/checkpoints/mine')\nraise OSError")
    cli("run", job, "--out", "out", status=1)
    assert Path("out/checkpoints/mine").is_dir()
