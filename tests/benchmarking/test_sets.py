"""Problems that an indicator scores by a set of solutions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo import problems
from jaxevo.benchmarking import (
    INDICATOR_TARGETS,
    HostOptimizer,
    Hypervolume,
    IgdPlus,
    PeakRatio,
    Problem,
    Report,
    compute_hypervolume,
)
from jaxevo.benchmarking.runs import checkpoints, list_measurement_counts
from tests.benchmarking.common import COUNTER, START, Stepper

pytestmark = pytest.mark.usefixtures("lenient")

PARETO = jaxevo.pareto(["min", "min"], 8, archive_size=16)


def compute_pair(x):
    """Every point from 0 to 1 is optimal, if the first is minimized and the second maximized."""
    return x[0] ** 2, -((x[0] - 1) ** 2)


def compute_two_peaks(x):
    return 5 - abs((x[0] - 2) * (x[0] - 7))


def create_vector_problem(**changes):
    fields = {"directions": ["min", "max"], "indicator": Hypervolume([1, -1])} | changes
    return Problem(compute_pair, dimension=1, lower=-3, upper=3, **fields)


@dataclasses.dataclass
class RecordingIndicator:
    calls: list = dataclasses.field(default_factory=list)
    name, maximize, optimum = "my volume", True, 5 / 6

    def compute_value(self, solutions, scores, directions):
        self.calls.append((solutions, scores))
        return compute_hypervolume(scores, [1, -1], directions)


def test_a_run_records_the_indicator_of_its_feasible_set_in_the_problems_directions():
    indicator = RecordingIndicator()
    problem = create_vector_problem(indicator=indicator, constraints=lambda x: x[0] - 0.9)
    report = jaxevo.bench({"pareto": PARETO}, {"p": problem}, evaluations=400, seeds=2)

    for solutions, scores in indicator.calls:
        assert np.all(solutions <= 0.9)
        np.testing.assert_allclose(scores, np.transpose(compute_pair(solutions.T)), 1e-5)
    finals = [compute_hypervolume(x, [1, -1], ["min", "max"]) for _, x in indicator.calls[-2:]]
    (runs,) = report.runs
    assert runs.fitness[0, :, -1].tolist() == finals
    assert 0.75 < min(finals) <= max(finals) < 5 / 6
    assert report.summary("p")[0].median == pytest.approx(np.mean(finals))
    assert "| my volume |" in report.table()
    np.testing.assert_array_equal(report.targets, INDICATOR_TARGETS)
    is_hit = np.isfinite(report.compute_hitting_times("pareto", "p"))
    np.testing.assert_array_equal(is_hit[0], runs.gaps[0].min(1, keepdims=True) <= report.targets)


def test_a_study_of_a_builtin_problem_loads_resumes_and_detects_another_indicator(
    tmp_path, skip_plots
):
    def run_study(problem):
        return jaxevo.bench({"a": PARETO}, {"p": problem}, evaluations=80, seeds=1, out=tmp_path)

    zdt = problems.zdt(1, 2)
    (first,) = run_study(zdt).runs
    assert first.optimum[0] == pytest.approx(1.1**2 - 1 / 3, abs=1e-4)
    assert Report.load(tmp_path).runs[0].indicator == "hypervolume"
    assert run_study(zdt).runs[0].seconds == first.seconds
    with pytest.warns(UserWarning, match="changed or left the study"):
        report = run_study(Problem.from_attributes(zdt, "IGD+"))
    assert not report.runs[0].maximize
    axes = report.plot_convergence().axes[0]
    assert (axes.get_ylabel(), axes.get_yscale()) == ("IGD+", "log")


def test_an_optimizer_that_returns_one_model_finds_one_peak_and_niching_ranks_higher():
    optimizers = {"counter": COUNTER, "host": HostOptimizer(Stepper), "niching": jaxevo.niching()}
    indicator = PeakRatio(5, 2, accuracy_levels=[0.01])
    problem = Problem(
        compute_two_peaks, START, lower=0, upper=9, maximize=True, indicator=indicator
    )
    report = jaxevo.bench(optimizers, {"p": problem}, evaluations=4000, seeds=1)
    assert [x.median for x in report.summary("p")] == [0.5, 0.5, 1]
    assert [x.is_better for x in report.summary("p")] == [False, False, True]
    assert report.runs[2].trace.spent[0] < 4000


def test_a_mesh_that_pads_the_genes_changes_no_result():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("genes",))
    optimizers = {"plain": PARETO, "mesh": PARETO.replace(mesh=mesh)}
    report = jaxevo.bench(optimizers, {"p": create_vector_problem()}, evaluations=40, seeds=1)
    np.testing.assert_allclose(*(runs.fitness for runs in report.runs), 1e-5)


def test_builtin_problems_define_their_indicators():
    himmelblau = Problem.from_attributes(problems.cec2013_niching(4))
    assert (himmelblau.maximize, himmelblau.evaluations) == (True, 50_000)
    points = np.array([[3, 2], [3, 2.001], [-2.805, 3.131]])
    scores = np.array([200, 200, 199.995])
    assert himmelblau.indicator.compute_value(points, scores, ["max"]) == pytest.approx(7 / 20)
    assert Problem.from_attributes(problems.dtlz(2, 5)).recorded_optimum is None
    assert Problem.from_attributes(problems.dtlz(2, 8)).indicator.name == "IGD+"
    with pytest.raises(ValueError, match=r"has only \['hypervolume'\]"):
        Problem.from_attributes(problems.bbob_biobj(1, 2), "IGD+")


def test_scale_removes_the_units_of_the_objectives():
    scores, units = np.array([[1.0, 2], [2, 1]]), np.array([10, 1000])
    arguments = None, scores * units[None], ["min", "min"]
    assert Hypervolume(3 * units, units).compute_value(*arguments) == pytest.approx(3)
    assert IgdPlus([units], units).compute_value(*arguments) == pytest.approx(1)


@pytest.mark.parametrize("budget", [1, 7, 1000, 2**31 - 1])
def test_measurements_include_the_checkpoints_and_are_at_most_5_percent_apart(budget):
    counts = list_measurement_counts(budget)
    assert set(checkpoints(budget)) <= set(counts)
    assert counts[-1] == budget
    assert np.all(counts[1:] <= 1.05 * (counts[:-1] + 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indicator": None}, "needs an indicator"),
        ({"indicator": len}, "indicator must be a Hypervolume"),
        ({"indicator": Hypervolume([1, 1, 1])}, r"reference must have shape \(2,\)"),
        ({"indicator": Hypervolume([1, 1], 0)}, "scale must be 1 or 2 positive"),
        ({"indicator": IgdPlus(np.zeros((4, 3)))}, r"front must have shape \(K, 2\)"),
        ({"indicator": PeakRatio(0, 2)}, "PeakRatio is for one objective"),
        ({"directions": None}, "needs the problem's directions"),
        ({"maximize": True}, "maximize cannot go with directions"),
        ({"optimum": 0}, "optimum is for one best score"),
        ({"validate": jnp.sum}, "validate is for one best score"),
    ],
)
def test_a_bad_problem_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_vector_problem(**changes)


@pytest.mark.parametrize(
    ("optimizer", "problem", "message"),
    [
        (COUNTER, create_vector_problem(), "only jaxevo.pareto"),
        (HostOptimizer(Stepper), create_vector_problem(), "only jaxevo.pareto"),
        (PARETO, Problem(jnp.sum, START), "has no directions"),
        (jaxevo.adaptive(surrogate=True), Problem(lambda x, key: x[0], START), "is noisy"),
        (jaxevo.niching(), Problem(lambda x, key: x[0], START), "is noisy"),
        (COUNTER, Problem(lambda x, key: x[0], START, indicator=PeakRatio(0, 1)), "is noisy"),
    ],
)
def test_a_mismatched_pair_is_refused_by_name(optimizer, problem, message):
    with pytest.raises(ValueError, match=f"'mine' cannot run on problem 'p': .*{message}"):
        jaxevo.bench({"mine": optimizer}, {"p": problem}, evaluations=1000)
