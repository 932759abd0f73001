"""A config with constraints."""

import csv
import runpy
from pathlib import Path

import jaxevo
from jaxevo.benchmarking import Report
from jaxevo.cli.shipped import CONFIG_DIR

CODE = """
from scipy.optimize import LinearConstraint

linear, nothing = [LinearConstraint([[1, 1]], lb=2)], None

def sphere(x):
    return x @ x

def compute_pair(x):
    return x[0], x[1]

def impossible(x):
    return 1 + x @ x

def needs_data(x, data):
    return x - data
"""
PROBLEM = """
kind = "function"
objective = "limits.py:sphere"
constraints = "limits.py:impossible"
dimension = 2
"""


def write_job():
    Path("limits.py").write_text(CODE)
    Path("job.toml").write_text(f"[problem]{PROBLEM}[run]\ngenerations = 3")


def test_the_knapsack_ends_feasible_and_resumes(cli, summary):
    cli("run", "knapsack", "--out", "part", "--generations", 5)
    output = cli("resume", "part", "--generations", 20).stdout
    code, best = runpy.run_path(str(CONFIG_DIR / "knapsack.py")), jaxevo.load_weights("part")
    assert code["compute_excess_weight"](best) <= 0
    expected = {"best_fitness": code["compute_value"](best), "feasible": True, "violation": 0}
    assert summary("part").items() >= (expected | {"success": True}).items()
    assert output.splitlines()[-1].split() == ["Feasible", "yes"]
    with Path("part/history.csv").open() as file:
        assert float([*csv.DictReader(file)][-1]["violation"]) == 0


def test_an_infeasible_run_saves_its_result_and_fails(cli, summary):
    write_job()
    result = cli("run", "job.toml", "--out", "run", status=1)
    assert "No feasible member was found" in result.stderr
    assert result.stdout.splitlines()[-1].split() == ["Violation", "1"]
    assert summary("run").items() >= {"feasible": False, "violation": 1, "success": False}.items()
    assert jaxevo.load_weights("run").tolist() == [0, 0]


def test_an_infeasible_front_is_empty(cli, summary):
    write_job()
    settings = "--set", "objective=limits.py:compute_pair", "--set", "directions=['min','min']"
    cli("run", "job.toml", "--out", "run", *settings, "--set", "reference_point=[1,1]", status=1)
    expected = {"solution_count": 0, "hypervolume": 0, "feasible": False}
    assert summary("run").items() >= expected.items()
    assert Path("run/solutions.csv").read_text().split() == ["f1,f2,x[0],x[1],weights_file"]


def test_bad_constraints_are_refused_by_name(cli):
    write_job()
    for name, message in {"needs_data": "must take (params)", "nothing": "one or more"}.items():
        error = cli("run", "job.toml", "--set", f"constraints=limits.py:{name}", status=1).stderr
        assert message in error


def test_a_study_takes_scipys_constraints(cli):
    write_job()
    problem = PROBLEM.replace("impossible", "linear")
    Path("study.toml").write_text(f"[optimizers.adaptive]\n[problems.p]{problem}optimum = 2")
    cli("bench", "study.toml", "--out", "study", "--set", "seeds=1", "--set", "evaluations=600")
    assert 2 - 1e-6 < Report.load("study").runs[0].fitness[0, 0, -1] < 2.1
