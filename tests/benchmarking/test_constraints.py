"""Problems with constraints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxevo
from jaxevo.benchmarking import Problem
from tests.benchmarking.common import COUNTER, START, problem_at

pytestmark = pytest.mark.usefixtures("lenient")


def require_minimum(minimum, x):
    return minimum - x[0]


def create_problem(minimum, **changes):
    return problem_at(0, constraints=Partial(require_minimum, np.float32(minimum)), **changes)


def test_only_feasible_points_are_recorded_or_reach_a_target():
    points = []

    def score_on_host(x):
        points.append(float(x[0]))
        return np.float32(x[0])

    def objective(x):
        output = jax.ShapeDtypeStruct((), jnp.float32)
        return jax.pure_callback(score_on_host, output, x, vmap_method="sequential")

    problem = Problem(objective, START, optimum=1, constraints=lambda x: 1 - x[0])
    options = {"evaluations": 400, "seeds": 1, "targets": [0.3, 0.03, 1e-30]}
    report = jaxevo.bench({"default": jaxevo.adaptive(8)}, {"p": problem}, **options)
    gaps = np.array(points) - 1
    assert gaps[0] < 0
    expected = [np.flatnonzero((gaps >= 0) & (gaps <= target))[0] + 1 for target in (0.3, 0.03)]
    assert report.compute_hitting_times("default", "p")[0, 0, :2].tolist() == expected


@pytest.mark.parametrize("changes", [{}, {"validate": jnp.sum}])
def test_instances_have_their_own_constraints_and_an_infeasible_run_has_no_score(changes):
    instances = [create_problem(minimum, **changes) for minimum in (3, 1000)]
    report = jaxevo.bench({"counter": COUNTER}, {"p": instances}, evaluations=40, seeds=1)
    assert report.runs[0].fitness[:, 0, -1].tolist() == [3, np.inf]


def test_a_study_detects_a_changed_constraint(tmp_path, skip_plots):
    def run_study(minimum):
        problem = problem_at(0, constraints=lambda x: minimum - x[0])
        return jaxevo.bench({"c": COUNTER}, {"p": problem}, evaluations=40, seeds=1, out=tmp_path)

    assert run_study(1000).runs[0].fitness[0, 0, -1] == np.inf
    with pytest.warns(UserWarning, match="changed or left the study"):
        assert run_study(2).runs[0].fitness[0, 0, -1] == 2
