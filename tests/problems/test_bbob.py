import chex
import jax
import numpy as np
import pytest

from jaxevo.problems import bbob, bbob_gap

FUNCTIONS = range(1, 25)
gaps = jax.jit(jax.vmap(bbob_gap, (0, None, None)))


def sample_points(problem):
    """Eight each: inside the box, outside it, and at three distances from the solution."""
    noise = np.random.default_rng(0).uniform(-1, 1, (5, 8, problem.dimension))
    near = [problem.solution + size * noise[2 + i] for i, size in enumerate((1e-1, 1e-3, 1e-6))]
    return np.concatenate([5 * noise[0], 9 * noise[1], *near])


@pytest.mark.parametrize("dimension", [2, 10, 40])
def test_values_agree_with_ioh(dimension, float64):
    ioh = pytest.importorskip("ioh")
    for function in FUNCTIONS:
        for instance in (1, 2, 15, 113):
            problem = bbob(function, dimension, instance)
            reference = ioh.get_problem(function, instance, dimension)
            x = sample_points(problem)
            expected, gap = np.array(reference(x)), np.asarray(gaps(x, function, problem.arrays))
            if function == 7:
                # ioh is flat on the lowest plateau, where COCO and the definition keep a slope.
                slope = 1e-5 * abs((x - problem.solution) @ problem.arrays.q[0])
                expected += np.where(expected == reference.optimum.y, slope, 0)
            name = f"f{function}, instance {instance}"
            assert problem.optimum == pytest.approx(reference.optimum.y, abs=1e-12), name
            np.testing.assert_allclose(gap + problem.optimum, expected, rtol=1e-8, err_msg=name)
            # The offset must not hide an error in a small gap.
            np.testing.assert_allclose(
                gap, expected - problem.optimum, rtol=1e-6, atol=1e-10, err_msg=name
            )


def test_float32_keeps_small_gaps():
    for function in FUNCTIONS:
        problem = bbob(function, 10, 3)
        solution = problem.solution.astype(np.float32)
        x = sample_points(problem).astype(np.float32)[16:32]
        x[0] = solution
        single = gaps(x, function, problem.arrays)
        with jax.enable_x64(True):
            double = np.asarray(gaps(x.astype(float), function, problem.arrays))
        assert single.dtype == np.float32
        np.testing.assert_allclose(single, double, rtol=2e-3, atol=1e-9, err_msg=f"f{function}")


def test_the_nearest_float32_point_has_its_true_gap_even_with_constant_arrays(optimized):
    ioh = pytest.importorskip("ioh")
    problem, reference = bbob(13, 10), ioh.get_problem(13, 1, 10)
    x = problem.solution.astype(np.float32)
    expected = reference(x.astype(float)) - reference.optimum.y
    assert expected > 1e-5
    assert jax.jit(problem.gap)(x) == pytest.approx(expected, rel=1e-4)


def test_instances_stack_and_vmap():
    problems = [bbob(21, 5, instance) for instance in (1, 2, 3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    x = np.ones(5, np.float32)
    values = jax.jit(jax.vmap(lambda problem: problem(x)))(stacked)
    np.testing.assert_allclose(values, [jax.jit(problem)(x) for problem in problems], rtol=1e-5)
    assert (stacked.function, stacked.dimension, stacked.optimum.shape) == (21, 5, (3,))


def test_one_trace_serves_every_function():
    chex.clear_trace_counter()
    shape = jax.jit(chex.assert_max_traces(lambda *arguments: bbob_gap(*arguments), n=1))
    for function in FUNCTIONS:
        shape.trace(np.zeros(3, np.float32), function, bbob(function, 3).arrays)


def test_a_traced_number_matches_a_static_one_and_an_unknown_one_gives_nan():
    problem = bbob(8, 10)
    x = sample_points(problem).astype(np.float32)[16:32]
    np.testing.assert_allclose(gaps(x, 8, problem.arrays), jax.vmap(problem.gap)(x), rtol=1e-5)
    assert np.isnan(gaps(x, 25, problem.arrays)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_input_decides_the_dtype(dtype, float64):
    assert jax.eval_shape(bbob(23, 4), jax.ShapeDtypeStruct((4,), dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((0, 2, 1), "function"),
        ((25, 2, 1), "function"),
        (("sphere", 2, 1), "function"),
        ((1, 1, 1), "dimension"),
        ((1, 10**6, 1), "dimension"),
        ((1, 2.5, 1), "dimension"),
        ((1, 2, 0), "instance"),
    ],
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        bbob(*arguments)


def test_a_point_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"x has shape \(1,\)"):
        bbob(1, 3)(np.zeros(1))
