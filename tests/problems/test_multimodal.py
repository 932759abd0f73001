"""The CEC 2013 niching suite, against the implementation in `ioh`."""

import jax
import numpy as np
import pytest

from jaxevo.problems.multimodal import cec2013_niching, compute_peak_ratio, count_peaks

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("function", range(1, 21))
def test_values_equal_the_reference(function):
    ioh, generator = pytest.importorskip("ioh"), np.random.default_rng(function)
    problem = cec2013_niching(function)
    reference = ioh.problem.CEC2013.create(1100 + function, 1, problem.dimension)
    points = generator.uniform(problem.lower, problem.upper, (24, problem.dimension))
    if problem.shifts is not None:
        offsets = points[:12] * 10 ** generator.uniform(-13, -2, (12, 1))
        points[:12] = np.tile(problem.shifts, (2, 1))[:12] + offsets
    values = jax.jit(jax.vmap(problem))(points)
    np.testing.assert_allclose(values, [reference(x) for x in points], atol=1e-7)
    assert problem.optimum_count == len(reference.optima)
    assert problem.optimum == pytest.approx(reference.optimum.y, abs=1e-6)


def test_another_instance_needs_no_data_and_has_its_optima_at_its_shifts():
    problem = cec2013_niching(15, instance=3)
    scores = jax.jit(jax.vmap(problem))(problem.shifts)
    assert compute_peak_ratio(problem, problem.shifts, scores) == 1
    assert not np.allclose(problem.shifts, cec2013_niching(15, instance=4).shifts)


def test_a_peak_counts_once_and_only_at_the_levels_that_it_reaches():
    problem = cec2013_niching(2)
    solutions = [[0.1], [0.105], [0.3], [0.5], [0.7]]
    scores = [1 - 5e-4, 1, 1 - 5e-3, 0.5, np.nan]
    assert count_peaks(problem, solutions, scores).tolist() == [2, 2, 1, 1, 1]
    assert compute_peak_ratio(problem, solutions, scores) == pytest.approx(7 / 25)
    assert compute_peak_ratio(problem, np.zeros((0, 1)), []) == 0
    with pytest.raises(ValueError, match="shapes"):
        count_peaks(problem, solutions, scores[1:])


@pytest.mark.parametrize("text", ["1 2\n" * 5, "1\n" * 6, "1 x\n" * 6, "1 nan\n" * 6])
def test_a_bad_data_file_is_named(text, tmp_path):
    (tmp_path / "optima.dat").write_text(text)
    with pytest.raises(ValueError, match=r"optima\.dat must have at least 6 rows of 2"):
        cec2013_niching(11, data_directory=tmp_path)
