import csv
from pathlib import Path

import pytest

from jaxevo.benchmarking import Report
from jaxevo.cli.bench_schema import BenchConfig
from jaxevo.cli.comparison import _build_suite
from jaxevo.cli.config import read_config
from jaxevo.cli.shipped import CONFIG_DIR


def test_a_users_mutation_runs_on_a_users_objective(cli):
    cli("configs", "bench-own")
    fewer = ("--set", "optimizers.adaptive=", "--set", "optimizers.published=")
    table = cli("bench", "bench-own.toml", *fewer, "--set", "seeds=2", "--out", "out").stdout
    assert table == Path("out/table.md").read_text(encoding="utf-8")
    with Path("out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    runs = {(row["optimizer"], row["problem"], row["seed"]) for row in rows}
    assert runs == {("cauchy", "ackley", "0"), ("cauchy", "ackley", "1")}
    assert float(rows[-1]["gap"]) < float(rows[0]["gap"]) / 2
    assert read_config(BenchConfig, Path("out/config.toml")).seeds == 2


def test_the_default_suite_is_bbob_and_takes_a_budget():
    suite = _build_suite(read_config(BenchConfig, CONFIG_DIR / "bench.toml"))
    assert [len(instances) for instances in suite.values()] == [3] * 24
    assert suite["bbob f24"][0].evaluations == 20_000
    settings = ["functions=[8]", "dimension=2", "evaluations=500"]
    (instances,) = _build_suite(
        read_config(BenchConfig, CONFIG_DIR / "bench.toml", settings)
    ).values()
    assert {(each.dimension, each.evaluations) for each in instances} == {(2, 500)}


def test_only_the_command_line_overrides_a_problems_own_budget(cli):
    cli("configs", "bench-own")
    with Path("bench-own.toml").open("a") as file:
        file.write("evaluations = 700\n")
    for settings, expected in (([], 700), (["evaluations=300"], 300)):
        suite = _build_suite(read_config(BenchConfig, Path("bench-own.toml"), settings))
        assert suite["ackley"].evaluations == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizers.publishd.scale=1", "but it is 'publishd'"),
        ("problems.bbob.dimensions=3", "Did you mean problems.bbob.dimension?"),
        ("optimizers.published.p_mutaton=0", "Did you mean optimizers.published.p_mutation?"),
        ("optimizers.published.kind=evosx", "Did you mean evosax?"),
        ('optimizers.a={kind="pycma", sigam=1}', "Did you mean optimizers.a.sigma?"),
        ("functions=[25]", "function must be an integer from 1 to 24"),
    ],
)
def test_invalid_input_is_named(cli, setting, message):
    assert message in cli("bench", "--set", setting, "--out", "out", status=1).stderr
    assert not Path("out").exists()


PEERS_CONFIG = """
seeds = 2
evaluations = 60

[optimizers.SimpleES]
kind = "evosax"
population_size = 6
params = { std_init = 0.5 }

[optimizers.own]
name = "own.py:optimizer"

[problems.sphere]
kind = "function"
objective = "own.py:sphere"
dimension = 2
lower = -1.0
upper = 1.0
optimum = 0.0
"""
PEERS_CODE = """
from jaxevo.benchmarking import pycma

optimizer = pycma(population_size=6)

def sphere(x):
    return x @ x
"""


def test_peers_run_from_a_config_and_one_is_added_to_the_study(cli):
    pytest.importorskip("evosax")
    pytest.importorskip("cma")
    Path("peers.toml").write_text(PEERS_CONFIG)
    Path("own.py").write_text(PEERS_CODE)
    cli("bench", "peers.toml", "--out", "out")
    before, config = Report.load("out"), Path("out/config.toml").read_text("utf-8")

    error = cli("bench", "peers.toml", "--out", "out", "--set", "algorithm=cma_es", status=1).stderr
    assert "Did you mean CMA_ES?" in error
    assert Path("out/config.toml").read_text("utf-8") == config

    added = "--set", 'optimizers.new={kind="pycma", population_size=6, options={tolx=1e-9}}'
    result = cli("bench", "out/config.toml", "--out", "out", *added)
    *old, new = Report.load("out").runs
    assert "warning" not in result.stderr
    assert [runs.seconds for runs in old] == [runs.seconds for runs in before.runs]
    assert (new.optimizer, new.fitness.tolist()) == ("new", old[1].fitness.tolist())
    assert Path("out/config-1.toml").read_text("utf-8") == config
