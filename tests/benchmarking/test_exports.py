import importlib
import importlib.util
import json
import urllib.request
import warnings

import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import HostOptimizer, Problem, exports, pycma
from jaxevo.problems import bbob
from tests.benchmarking.common import START, Stepper, problem_at

ioh = pytest.importorskip("ioh")
pytest.importorskip("cma")


@pytest.fixture
def cocopp(monkeypatch, tmp_path):
    """On its first import cocopp downloads lists of archives, or else writes empty ones."""

    def refuse_download(url, *_):
        raise OSError(f"Tests do not download {url}.")

    if importlib.util.find_spec("cocopp") is None:
        pytest.skip("cocopp is not installed")
    monkeypatch.setattr(urllib.request, "urlretrieve", refuse_download)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_, **__: str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        module = importlib.import_module("cocopp")
    assert module.archiving._urlretrieve.__name__ == "refuse_download"
    return module


@pytest.mark.filterwarnings("ignore:.*(instance|not consistent)")  # COCO expects its 15 instances.
def test_cocopp_computes_the_same_expected_running_times(cocopp, tmp_path):
    problems = {f"f{f}": [bbob(f, 2, instance) for instance in (1, 2, 3)] for f in (1, 3)}
    names = ["../it's, a=b", "it s a B"]
    optimizers = dict(zip(names, (pycma(), pycma(0.1)), strict=True))
    report = jaxevo.bench(optimizers, problems, evaluations=200, seeds=2)
    exports.write_coco(tmp_path / "coco", report.runs)

    targets, partial_count = np.power(10, np.arange(10, -41, -1) / 5), 0
    rows = report.compute_running_times(targets)
    for name, directory in zip(names, ("it-s-a-b", "it-s-a-B-2"), strict=True):
        data_sets = cocopp.pproc.DataSetList(str(tmp_path / "coco" / directory))
        assert [(each.funcId, each.dim) for each in data_sets] == [(1, 2), (3, 2)]
        for data in data_sets:
            own = [x for x in rows if (x.optimizer, x.problem) == (name, f"f{data.funcId}")]
            np.testing.assert_allclose(data.detERT(targets), [x.ert for x in own], rtol=1e-12)
            assert data.instancenumbers == [1, 1, 2, 2, 3, 3]
            partial_count += sum(0 < x.successes < 6 for x in own)
    assert partial_count > 10


@pytest.mark.parametrize("function", [13, 16, 20])
@pytest.mark.parametrize("adds_optimum", [False, True])
def test_float32_credits_no_target_before_ioh_does(function, adds_optimum):
    points, problem = [], bbob(function, 2)

    def create_logged(setup):
        search = pycma().create(setup._replace(start=problem.solution + 0.01, restart_count=0))
        tell = search.tell
        search.tell = lambda x, y: (points.extend(np.float32(x)), tell(x, y))
        return search

    settings = {"dimension": 2, "lower": -5, "upper": 5, "optimum": 0, "bbob_function": function}
    problems = {"p": problem if adds_optimum else Problem(problem.gap, **settings)}
    report = jaxevo.bench({"a": HostOptimizer(create_logged)}, problems, evaluations=900, seeds=1)
    reference = ioh.get_problem(function, 1, 2)
    gaps = np.array(reference(np.array(points, float))) - reference.optimum.y
    times = report.compute_hitting_times("a", "p")[0, 0]
    is_hit = np.isfinite(times)
    assert np.all(gaps[times[is_hit].astype(int) - 1] <= report.targets[is_hit])
    reached = report.targets >= max(gaps[:900].min(), 2e-4 if adds_optimum else 0)
    assert is_hit.sum() >= reached.sum() - 1


def test_ioh_files_have_each_improvement_and_the_last_evaluation(tmp_path):
    validated = Problem(lambda x: x[0], START, maximize=True, validate=lambda x: x[0])
    problems = {"gap": problem_at(2.5), 'é "b"': validated}
    report = jaxevo.bench({"a/b": HostOptimizer(Stepper)}, problems, evaluations=8, seeds=2)
    exports.write_ioh(tmp_path, report.runs)
    expected = {101: "1 2.5\n2 1.5\n3 0.5\n8 0.5\n", 102: "1 -inf\n6 5.0\n8 5.0\n"}
    for (number, lines), name in zip(expected.items(), problems, strict=True):
        index = json.loads((tmp_path / f"a-b/IOHprofiler_f{number}.json").read_bytes())
        (scenario,) = index["scenarios"]
        assert (index["function_name"], index["algorithm"]["name"]) == (name, "a/b")
        assert index["maximization"] == (name != "gap")
        assert [run["evals"] for run in scenario["runs"]] == [8, 8]
        text = (tmp_path / "a-b" / scenario["path"]).read_text("utf-8")
        assert text == 2 * f"evaluations raw_y\n{lines}"
