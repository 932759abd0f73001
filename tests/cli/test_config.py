import math
from pathlib import Path

import pytest

from jaxevo.cli.bench_schema import BenchConfig
from jaxevo.cli.config import read_config, to_toml
from jaxevo.cli.schema import RunConfig
from jaxevo.cli.shipped import CONFIG_DIR

SHIPPED = sorted(CONFIG_DIR.glob("*.toml"))


def get_schema(path):
    return BenchConfig if path.stem.startswith("bench") else RunConfig


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_resolved_config_reads_back_the_same_from_elsewhere(path, tmp_path):
    config = read_config(get_schema(path), path)
    (tmp_path / "resolved.toml").write_text(to_toml(config), encoding="utf-8")
    assert read_config(get_schema(path), tmp_path / "resolved.toml") == config
    assert to_toml(config).startswith("version = 1\n")


def test_special_values_round_trip(job):
    settings = ["lower=[-inf, 1e-30]", "mesh.genes=2", 'weights=a "b"\\ é😀.safetensors']
    config = read_config(RunConfig, job, settings)
    assert config.optimizer.lower == [-math.inf, 1e-30]
    job.write_text(to_toml(config), encoding="utf-8")
    assert read_config(RunConfig, job) == config


def test_a_config_of_version_1_still_reads():
    config = read_config(RunConfig, Path(__file__).with_name("version-1.toml"))
    assert (config.seed, config.problem.hidden, config.optimizer.mesh.members) == (3, [16], 2)


def test_crlf_and_a_byte_order_mark_change_nothing(job):
    clean = read_config(RunConfig, job)
    job.write_text("# résumé\n" + job.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_config(RunConfig, job) == clean


def test_paths_are_relative_to_the_config_or_the_working_directory(job, monkeypatch):
    monkeypatch.chdir(job.parents[1])
    config = read_config(RunConfig, Path("my café/job.toml"), ["params=other.py:start"])
    assert config.problem.objective == f"{job.parent / 'job.py'}:sphere"
    assert config.problem.params == f"{job.parents[1] / 'other.py'}:start"


def test_set_takes_toml_values_bare_text_and_short_keys(job):
    settings = ["run.seconds=2", "distance=best", "maximize=True", "population_size="]
    config = read_config(RunConfig, job, settings)
    assert (config.run.seconds, config.run.generations) == (2, 6)
    assert config.optimizer.get_values() == {"name": "published", "distance": "best"}
    assert config.problem.maximize


def test_setting_one_length_replaces_the_other(job):
    run = read_config(RunConfig, job, ["evaluations=1e4"]).run
    assert (run.generations, run.evaluations) == (None, 10_000)
    run = read_config(RunConfig, job, ["evaluations=50", "generations=2"]).run
    assert (run.generations, run.evaluations) == (2, 50)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.populaton_size=9", "Did you mean optimizer.population_size?"),
        ("optimizer.generations=9", "Did you mean run.generations?"),
        ("optimiser.name=adaptive", "Did you mean optimizer?"),
        ("optimizer.mesh.member=2", "Did you mean optimizer.mesh.members?"),
        ("run.seed=1", "Did you mean seed, above the first table?"),
        ("obj=1", "Did you mean problem.objective?"),
        ('weights="runs\\new"', "put a Windows path in single quotes"),
        ("run.zzz=1", "Choose from: generations, evaluations"),
        ("kind=swingup", "Did you mean swing-up?"),
        ("kind=", "problem.kind is missing"),
        ("objective=", "problem.objective is missing"),
        ("objective=job.py", "must be written as path.py:name"),
        ("threads=4", "needs traced = false"),
        ("dimension=3", "needs one of params and dimension"),
        ("generations=many", "run.generations should be a valid integer, but it is 'many'"),
        ("generations=true", "run.generations should be a valid integer"),
        ("generations=2.5", "run.generations should be a valid integer"),
        ("generations=", "run needs a limit"),
        ("lower=low", "optimizer.lower should be a valid number"),
        ("reset=gauss", "'normal' or 'uniform'"),
        ("name=cma", "published, genetic, mirrored, episodic, pareto, niching or path.py:name"),
        ("mutation=a.py:b", 'has mutation, which needs name = "genetic"'),
        ("optimizer=published", "optimizer should be a table"),
        ("seed=-1", "seed should be greater than or equal to 0"),
        ("generations", "--set takes KEY=VALUE"),
        ("run.generations.more=1", "generations is not a table"),
    ],
)
def test_invalid_input_is_named(cli, job, setting, message):
    assert message in cli("run", job, "--set", setting, status=1).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("gymnax", "hidden=64,64", r"such as \[64\] or \[64, 64\]"),
        ("gymnax-policy", "hidden=[64]", "has its own policy"),
    ],
)
def test_layers_that_cannot_be_used_are_named(name, setting, message):
    with pytest.raises(ValueError, match=message):
        read_config(RunConfig, CONFIG_DIR / f"{name}.toml", [setting])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "problem is missing"),
        (b"version = 2", "has version 2"),
        (b"seed = \n", "not valid TOML"),
        (b"seed = 0\r\nmaximize = False\r\n", "'maximize = False'\nWrite values as in"),
        ("seed =\u00a01".encode(), r"'seed =\xa01'"),
        (b'data = "C:\\Users"', "Windows path in single quotes"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
        (b"[problems.a]", "config for `jaxevo bench`"),
    ],
    ids=range(9),
)
def test_an_unreadable_config_is_named(cli, job, content, message):
    job.write_bytes(content)
    error = cli("run", job, status=1).stderr
    assert message in error
    assert str(job) in error
