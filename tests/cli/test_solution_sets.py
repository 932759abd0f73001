"""Runs and studies whose answer is a set."""

import csv
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import Report, compute_hypervolume
from jaxevo.benchmarking.problem import read_instances, stack_instances
from jaxevo.cli import comparison, user_code
from jaxevo.cli.bench_schema import BenchConfig
from jaxevo.cli.config import read_config
from jaxevo.cli.solution_plots import plot_solutions
from jaxevo.cli.solution_sets import SolutionSet
from jaxevo.core.parameter_layout import infer_layout

CODE = """
import jax.numpy as jnp
import numpy as np
import jaxevo.benchmarking

space = {"cost": jaxevo.real(0, 1), "@mode": jaxevo.choice(["=SUM(A1)", 'a,"b"'])}
network = {"kernel": jnp.zeros((40, 30)), "count": jnp.arange(3)}
front = np.array([[0.0, 0.0], [1.0, 1.0]])
own = jaxevo.benchmarking.IgdPlus(front, scale=2)

def score_space(x):
    return x["cost"], x["cost"]

def score_constants(x):
    return 1.0, 2.0

def score_network(x):
    return x["kernel"].mean(), x["kernel"].mean()
"""
CONFIG = """
[problem]
kind = "function"
objective = "problem.py:score_space"
params = "problem.py:space"
directions = ["min", "max"]
objective_names = ["cost", "=gain$"]
reference_point = [2, -1]
front = "problem.py:front"
[optimizer]
population_size = 8
archive_size = 12
[run]
generations = 6
"""


@pytest.fixture(autouse=True)
def config(cli):
    Path("problem.py").write_text(CODE)
    Path("job.toml").write_text(CONFIG)
    yield
    jax.config.update("jax_enable_x64", False)


def read_table(directory):
    with Path(directory, "solutions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("traced", ["true", "false"])
def test_a_front_is_written_as_text_and_weights_and_resumes(cli, summary, traced):
    output = cli("run", "job.toml", "--out", "whole", "--set", f"traced={traced}").stdout
    rows = read_table("whole")
    assert [*rows[0]] == ["cost", "'=gain$", "'@mode", "cost'", "weights_file"]
    assert {row["'@mode"] for row in rows} == {"'=SUM(A1)", 'a,"b"'}
    for row in rows:
        weights = jaxevo.load_weights(Path("whole", row["weights_file"]))
        assert float(weights["cost"]) == pytest.approx(float(row["cost"]))
        assert row["cost"] == row["cost'"]
    scores = np.array([[row["cost"], row["'=gain$"]] for row in rows], float)
    result = summary("whole")
    assert result["solution_count"] == len(rows) == 12
    assert result["objectives"][1]["best"] == pytest.approx(scores[:, 1].max())
    assert result["hypervolume"] == pytest.approx(
        compute_hypervolume(scores, [2, -1], ["min", "max"])
    )
    assert 0 <= result["igd_plus"] < 0.1
    labels = [line.split()[0] for line in output.splitlines()]
    assert labels == ["Search", "Solutions", "cost", "=gain$", "Hypervolume", "IGD+"]

    cli("run", "job.toml", "--out", "part", "--set", f"traced={traced}", "--generations", 3)
    Path("part/solutions/99.safetensors").touch()
    Path("part/solutions/mine.txt").touch()
    cli("resume", "part", "--generations", 6)
    assert read_table("part") == rows
    assert len([*Path("part/solutions").iterdir()]) == 12 + 1


def test_a_large_model_has_only_scores_in_the_table_and_weights_that_load(cli):
    settings = "--set", "objective=problem.py:score_network", "--set", "params=problem.py:network"
    cli("run", "job.toml", "--out", "large", *settings, "--generations", 2)
    last = read_table("large")[-1]
    assert [*last] == ["cost", "'=gain$", "weights_file"]
    like = {"kernel": np.zeros((40, 30)), "count": np.zeros(3)}
    model = jaxevo.load_weights(Path("large", last["weights_file"]), like)
    assert float(model["kernel"].mean()) == pytest.approx(float(last["cost"]), abs=1e-6)
    assert model["count"].tolist() == [0, 1, 2]


def test_a_builtin_front_is_within_its_bounds_and_plotted(cli, plots, summary):
    cli("run", "zdt", "--out", "zdt", "--set", "dimension=2", "--evaluations", 640)
    assert all(0 <= float(row["x[1]"]) <= 1 for row in read_table("zdt"))
    assert 0.5 < summary("zdt")["hypervolume"] < 1.21
    assert Path("zdt/solutions.png").read_bytes().startswith(b"\x89PNG")


def test_niching_reports_each_optimum_once(cli, summary):
    cli("run", "cec2013-niching", "--out", "cec", "--set", "function=2", "--evaluations", 10_000)
    found = sorted(float(row["x[0]"]) for row in read_table("cec"))
    assert found == pytest.approx([0.1, 0.3, 0.5, 0.7, 0.9], abs=1e-3)
    assert summary("cec")["peak_ratio"] == 1


@pytest.mark.parametrize(
    ("objective_count", "dimension", "labels"),
    [
        (2, 1, ["f0 (minimized)"]),
        (3, 1, ["f0 (minimized)", "f0 (minimized)", "f1 (minimized)"]),
        (5, 1, [""]),
        (1, 1, ["x[0]"]),
        (1, 2, ["x[0]"]),
        (1, 6, [""]),
        (1, 30, ["solution"]),
    ],
)
def test_a_plot_shows_every_solution_and_may_be_empty(objective_count, dimension, labels):
    generator, names = np.random.default_rng(0), [f"f{i}" for i in range(objective_count)]
    models, scores = generator.random((7, dimension)), generator.random((7, objective_count))
    layout = infer_layout(models[0])
    solutions = SolutionSet(models, scores, names, ["min"] * objective_count, layout, 0)
    figure = plot_solutions(solutions)
    assert [axes.get_xlabel() for axes in figure.axes] == labels
    drawn = figure.axes[0].collections[-1]
    assert max(len(drawn.get_offsets()), len(drawn.get_paths())) == 7
    empty = plot_solutions(dataclasses.replace(solutions, models=models[:0], scores=scores[:0]))
    assert empty.get_suptitle() == "0 solutions"


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("zdt", "name=adaptive", 'Set optimizer.name = "pareto"'),
        ("zdt", "function=5", "function must be"),
        ("zdt", "tolerance=0.1", 'has tolerance, which needs name = "niching"'),
        ("zdt", "target=0", "target needs one best score"),
        ("niching", "name=pareto", "set problem.directions"),
        ("niching", "reference_point=[1,1]", "reference_point, which needs directions"),
        ("function", "objective=problem.py:score_constants", "give the problem directions"),
        ("job.toml", "directions=['min','up']", "should be 'min' or 'max'"),
        ("job.toml", "objective_names=['a']", "objective_names needs 2 entries"),
        ("job.toml", "maximize=true", "both maximize and directions"),
        ("job.toml", "front=problem.py:space", "front"),
    ],
)
def test_a_bad_config_is_refused_and_leaves_no_directory(cli, name, setting, message):
    assert message in cli("run", name, "--out", "bad", "--set", setting, status=1).stderr
    assert not Path("bad").exists()


STUDY = """
seeds = 2
evaluations = 48
targets = [0.5, 1e-9]
[optimizers.pareto]
population_size = 8
[problems.dtlz]
kind = "dtlz"
functions = [2]
dimension = 3
indicator = "IGD+"
[problems.mine]
kind = "function"
objective = "problem.py:score_space"
params = "problem.py:space"
directions = ["min", "max"]
reference_point = [1, 0]
optimum = 0.5
"""


def test_one_optimizer_of_a_study_takes_the_directions_of_each_problem(cli):
    Path("study.toml").write_text(STUDY)
    cli("bench", "study.toml", "--out", "study")
    report = Report.load("study")
    assert [(x.problem, x.indicator) for x in report.runs] == [
        ("dtlz f2", "IGD+"),
        ("mine", "hypervolume"),
    ]
    assert report.targets.tolist() == [0.5, 1e-9]
    assert np.all((report.runs[1].gaps[..., -1] > 0) & (report.runs[1].gaps[..., -1] < 0.1))
    error = cli("bench", "study.toml", "--set", "problems.mine.reference_point=", status=1).stderr
    assert "needs reference_point, front or indicator" in error


FUNCTION = 'kind = "function"\nobjective = "problem.py:score_space"\ndimension = 2\n'
VECTOR = f'{FUNCTION}directions = ["min", "max"]\n'


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (f'{VECTOR}front = "problem.py:front"', {"name": "IGD+", "scale": 1}),
        (f'{VECTOR}indicator = "problem.py:own"', {"name": "IGD+", "scale": 2}),
        (
            f"{FUNCTION}optimum = 3\noptimum_count = 4\nradius = 0.5",
            {"best_fitness": 3, "radius": 0.5},
        ),
        ('kind = "bbob-biobj"\nfunctions = [1]\ndimension = 2', {"name": "hypervolume"}),
        ('kind = "cec2013-niching"\nfunctions = [11]\ninstances = [1, 2]', {"optimum_count": 6}),
    ],
)
def test_the_keys_of_a_study_define_its_indicator(table, expected):
    Path("study.toml").write_text(f"[optimizers.pareto]\n[problems.p]\n{table}")
    with user_code.isolate_modules():
        (value,) = comparison._build_suite(read_config(BenchConfig, Path("study.toml"))).values()
    instances = read_instances("p", value)
    stack_instances("p", instances)
    assert {key: getattr(instances[-1].indicator, key) for key in expected} == expected
