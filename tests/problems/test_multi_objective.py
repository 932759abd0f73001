"""ZDT and DTLZ have pymoo's values and fronts, and bbob-biobj has COCO's values."""

import jax
import moocore
import numpy as np
import pytest

from jaxevo import problems

CASES = [(f"zdt{k}", 2) for k in (1, 2, 3, 4, 6)] + [(f"dtlz{k}", 3) for k in range(1, 8)]


def create_pair(name, objective_count):
    get_problem = pytest.importorskip("pymoo.problems").get_problem
    if name.startswith("zdt"):
        return problems.zdt(int(name[-1])), get_problem(name)
    problem = problems.dtlz(int(name[-1]), objective_count)
    return problem, get_problem(name, n_var=problem.dimension, n_obj=objective_count)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("case", [*CASES, ("dtlz1", 2), ("dtlz5", 5), ("dtlz7", 10)])
def test_values_equal_those_of_pymoo(case):
    problem, peer = create_pair(*case)
    np.testing.assert_array_equal([problem.lower, problem.upper], [peer.xl, peer.xu])
    points = np.random.default_rng(0).uniform(problem.lower, problem.upper, (8, problem.dimension))
    points[:2] = problem.lower, problem.upper
    values = jax.jit(jax.vmap(problem))(points)
    np.testing.assert_allclose(values, peer.evaluate(points), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_the_front_matches_the_best_points_of_a_grid(case):
    problem, peer = create_pair(*case)
    name, count = case
    axes = [np.linspace(0, 1, 4001 if count == 2 else 121)] * (count - 1)
    positions = np.stack(np.meshgrid(*axes), -1).reshape(-1, count - 1)
    points = np.full((len(positions), problem.dimension), 0.5 if "dtlz1" <= name < "dtlz6" else 0.0)
    points[:, : count - 1] = positions**0.01 if name == "dtlz4" else positions
    expected, front = moocore.filter_dominated(peer.evaluate(points)), problem.sample_front(2000)
    assert front.shape == (2000, count)
    assert moocore.igd(front, ref=expected) < 0.015
    assert moocore.igd(expected, ref=front) < 0.015
    extremes = [expected.min(0), expected.max(0)]
    np.testing.assert_allclose([problem.ideal, problem.nadir], extremes, atol=0.01)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("function", "instances"), [(2, range(1, 16)), (38, [1]), (55, [3])])
def test_bbob_biobj_equals_coco_minus_its_ideal_point(function, instances):
    cocoex = pytest.importorskip("cocoex")
    points = np.random.default_rng(0).uniform(-5, 5, (3, 5))
    for instance in instances:
        options = f"dimensions:5 function_indices:{function}"
        peer = cocoex.Suite("bbob-biobj", f"instances:{instance}", options)[0]
        problem = problems.bbob_biobj(function, 5, instance)
        ideal = [each.optimum for each in problem.objective.args]
        values = np.stack([problem(x) for x in points]) + ideal
        np.testing.assert_allclose(values, [peer(x) for x in points], rtol=1e-8)
        np.testing.assert_allclose(problem.nadir + ideal, peer.largest_fvalues_of_interest)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problems.zdt(5), "function must be one of"),
        (lambda: problems.dtlz(2, 11), "objective_count"),
        (lambda: problems.dtlz(2, 5, 4), "dimension"),
        (lambda: problems.zdt(1)(np.zeros(3)), r"shape \(30,\)"),
        (lambda: problems.bbob_biobj(56, 2), "function"),
        (lambda: problems.bbob_biobj(1, 2).sample_front(), "no known closed form"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
