import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib
import pytest
from jax.experimental.compilation_cache import compilation_cache
from typer.testing import CliRunner

from jaxevo.cli import app, devices

ROOT = Path(__file__).parents[2]

SPHERE = """
import jax.numpy as jnp

start = {"x": jnp.ones(3)}

def sphere(params):
    return params["x"] @ params["x"]
"""

CONFIG = """
[problem]
kind = "function"
objective = "job.py:sphere"
params = "job.py:start"

[optimizer]
name = "published"
population_size = 8

[run]
generations = 6
checkpoints = false
"""


@pytest.fixture
def shared_compilation_cache(tmp_path_factory):
    """Each command executes the user's file anew, so only a persistent cache avoids recompiling."""
    directory = jax.config.jax_compilation_cache_dir or tmp_path_factory.getbasetemp() / "compiled"
    settings = {
        "jax_compilation_cache_dir": str(directory),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    previous = {name: jax.config.values[name] for name in settings}

    def apply_settings(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply_settings(settings)
    yield
    apply_settings(previous)


@pytest.fixture
def cli(request, tmp_path, monkeypatch, lenient, shared_compilation_cache):
    """Call the command line in this process, in an empty directory, and check its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAXEVO_TRACEBACK", raising=False)
    monkeypatch.setattr(devices, "_enable_compilation_cache", lambda: None)
    monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: False)
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())

    def call(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    return call


@pytest.fixture
def plots():
    """Makes `cli` render its plots, which other tests skip to save time."""


@pytest.fixture
def spawn(tmp_path, tmp_path_factory):
    """Start the command line as a process of its own. None outlives the test."""
    started = []
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    environment |= {
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # These runs are tiny, so compilation dominates.
    }
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # Each process would recompile all of JAX.
        environment["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.getbasetemp() / "bytecode")

    def start(*arguments, flags=()):
        command = [sys.executable, *flags, "-m", "jaxevo", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def job(tmp_path):
    """The config of a tiny run, in a directory whose name has a space and an accent."""
    directory = tmp_path / "my café"
    directory.mkdir()
    (directory / "job.py").write_text(SPHERE)
    (directory / "job.toml").write_text(CONFIG)
    return directory / "job.toml"


@pytest.fixture
def summary():
    def reject(constant):
        raise AssertionError(f"{constant} is not JSON")

    def read(directory):
        return json.loads(Path(directory, "summary.json").read_bytes(), parse_constant=reject)

    return read
