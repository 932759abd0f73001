import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxevo
from jaxevo.common.rounding import round_to_dtype
from jaxevo.core.bounds import read_limits
from jaxevo.core.parameter_layout import infer_layout
from tests import laws

PARAMS = {"count": np.int32(3), "layer": {"b": np.zeros(2, np.float32), "w": np.ones((3, 2))}}


def sample_members(params, **settings):
    optimizer = jaxevo.published(2_000, **settings)
    return jax.device_get(jax.jit(lambda: optimizer.population(optimizer.init(0, params))[0])())


def has_distribution(values, distribution):
    return stats.kstest(np.ravel(values), distribution.cdf).pvalue > laws.SIGNIFICANCE_LEVEL


def test_initial_samples_have_the_scale_of_each_leaf_or_fill_its_bounds():
    params = {"big": np.full(2, 30.0), "bounded": np.full(2, 9.0), "small": np.full(2, -0.01)}
    lower, upper = ({"big": None, "bounded": end, "small": None} for end in ([-1, 2], 4))
    members = sample_members(params, lower=lower, upper=upper)
    np.testing.assert_array_equal(members["big"][0], 30)
    np.testing.assert_array_equal(members["bounded"][0], 4)  # the start is clipped
    assert has_distribution(members["big"][1:], stats.norm(30, 30))
    assert has_distribution(members["small"][1:], stats.norm(-0.01, 0.01))
    assert has_distribution(members["bounded"][1:, 0], stats.uniform(-1, 5))
    assert has_distribution(members["bounded"][1:, 1], stats.uniform(2, 2))


def test_given_scale_is_the_initial_deviation_even_with_bounds():
    scale = {"count": None, "layer": {"b": 0.5, "w": np.array([0.01, 0.1])}}
    layer = sample_members(PARAMS, scale=scale, lower=0, upper=50)["layer"]
    assert has_distribution(layer["b"][1:], stats.halfnorm(0, 0.5))
    assert has_distribution((layer["w"][1:] - 1) / [0.01, 0.1], stats.norm())


def test_model_of_zeros_gets_a_positive_scale():
    assert sample_members(np.zeros(3)).std(0).min() > 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("traced", [False, True])
def test_bounds_round_inwards_to_the_dtype_of_the_leaf(dtype, traced):
    params = np.zeros(4, dtype)
    lower, upper = np.array([-0.1, 0.7, -np.inf, 0.1]), np.array([0.1, 1e6, -0.3, 0.1])

    def read_bounds(lower, upper):
        return read_limits(infer_layout(params), params, lower, upper, None)[:2]

    if traced:
        lower, upper, read_bounds = (
            lower.astype(np.float32),
            upper.astype(np.float32),
            jax.jit(read_bounds),
        )
    low, high = (
        np.asarray(each[0]).astype(dtype).astype(float) for each in read_bounds(lower, upper)
    )
    assert np.all(((lower <= low) & (high <= upper))[:3])
    np.testing.assert_allclose(
        [low[:3], high[:3]],
        np.clip([lower[:3], upper[:3]], None, float(jnp.finfo(dtype).max)),
        rtol=0.01,
    )
    assert low[3] == high[3] == float(dtype(0.1))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, jnp.float8_e5m2])
@pytest.mark.parametrize("traced", [False, True])
def test_directed_rounding_gives_the_adjacent_values(dtype, traced):
    integer = np.dtype(f"uint{jnp.finfo(dtype).bits}")
    with np.errstate(invalid="ignore"):
        grid = np.arange(np.iinfo(integer).max + 1).astype(integer).view(dtype).astype(float)
    is_normal = np.isfinite(grid) & (np.abs(grid) >= np.finfo(np.float32).tiny)
    grid = np.unique(grid[is_normal | (grid == 0)])
    between = np.concatenate([grid[:-1] + fraction * np.diff(grid) for fraction in (0, 0.25, 0.75)])
    values = between.astype(np.float32)

    def round_all(values):
        return [round_to_dtype(values, dtype, each) for each in ("down", "nearest", "up")]

    down, nearest, up = jax.jit(round_all)(values) if traced else round_all(between)
    below, above = (
        grid[np.searchsorted(grid, between, "right") - 1],
        grid[grid.searchsorted(between)],
    )
    np.testing.assert_array_equal(down, below)
    np.testing.assert_array_equal(up, above)
    np.testing.assert_array_equal(
        nearest, np.where(between - below < above - between, below, above)
    )


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_members_respect_traced_bounds_in_half_precision(dtype):
    @jax.jit
    def create_members(lower, upper):
        optimizer = jaxevo.published(8, lower=lower, upper=upper, scale=1e-9)
        return optimizer.population(optimizer.init(0, np.array([-9, 9, -9], dtype)))[0]

    lower, upper = np.float32([0.1001, -1, 1e-8]), np.float32([1, 0.3001, 1])
    members = np.asarray(create_members(lower, upper)).astype(float)
    assert np.all((lower <= members) & (members <= upper))


def test_tiny_positive_bound_is_not_flushed_to_zero():
    optimizer = jaxevo.published(8, lower=1e-300)
    assert np.all(np.asarray(optimizer.init(0, -np.ones(3, np.float32)).population.rows) > 0)


@pytest.mark.parametrize("convert", [list, tuple, np.array])
def test_none_among_bounds_is_no_bound(convert):
    optimizer = jaxevo.published(8, lower=convert([None, 2, None]), upper=convert([0, None, None]))
    space = optimizer.init(0, [1, 1, 1]).constants.space
    np.testing.assert_array_equal(space.lower, [-np.inf, 2, -np.inf])
    np.testing.assert_array_equal(space.upper, [0, np.inf, np.inf])


def test_none_among_scales_is_the_default_scale():
    default = jaxevo.published(8).init(0, [1, 1, 1]).constants.space.scale
    scale = jaxevo.published(8, scale=[None, 7, None]).init(0, [1, 1, 1]).constants.space.scale
    np.testing.assert_array_equal(scale, np.where([True, False, True], default, 7))


def test_fixed_elements_do_not_change_the_search():
    free = np.array([3, 150, 499])
    lower, upper = np.full(500, 0.3), np.full(500, 0.3)
    lower[free], upper[free] = [-1, -np.inf, 0], [2, np.inf, np.inf]
    padded = jaxevo.adaptive(lower={"a": 7, "x": lower}, upper={"a": 7, "x": upper})
    unpadded = jaxevo.adaptive(lower=lower[free], upper=upper[free])
    state = padded.init(0, {"a": np.zeros((2, 2), np.float16), "x": np.ones(500, np.float32)})
    expected = unpadded.init(0, np.ones(3, np.float32))
    chex.assert_trees_all_close(
        (state.population.rows, state.constants.space, state.strategy.internal.operators),
        (expected.population.rows, expected.constants.space, expected.strategy.internal.operators),
        rtol=1e-6,
    )
    members = jax.device_get(padded.population(state)[0])
    np.testing.assert_array_equal(members["x"][:, free], state.population.rows)
    np.testing.assert_array_equal(np.delete(members["x"], free, 1), np.float32(0.3))
    np.testing.assert_array_equal(members["a"], 7)


def test_given_scores_are_dropped_if_a_fixed_element_is_clipped():
    optimizer = jaxevo.published(4, lower=[None, 1], upper=[None, 1], rescore=False)
    for value, expected in ((1, 5), (2, np.inf)):
        state = optimizer.init_population(0, [[0, value]] * 4, [5] * 4)
        np.testing.assert_array_equal(optimizer.population(state)[1], expected)


def test_a_model_whose_elements_are_all_fixed_is_its_own_optimum():
    optimizer = jaxevo.published(8, lower=2, upper=2)
    np.testing.assert_array_equal(optimizer.population(optimizer.init(0, [1, 1, 1]))[0], 2)


def test_a_setting_may_be_a_prefix_of_the_model():
    lowers, _, _ = read_limits(
        infer_layout(PARAMS), PARAMS, {"count": None, "layer": -2}, None, None
    )
    assert lowers == [-2, -2]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lower": 1, "upper": np.array([2, 0])}, ValueError, "lower for 'layer/b' is above upper"),
        ({"lower": np.zeros(3)}, ValueError, r"lower for 'layer/b' has shape \(3,\)"),
        ({"upper": np.zeros((3, 2))}, ValueError, "upper for 'layer/b' has shape"),
        ({"upper": np.nan}, ValueError, "upper.*NaN"),
        ({"lower": np.inf}, ValueError, "lower.*inf"),
        ({"upper": -1e300}, ValueError, "upper.*excludes every finite float32"),
        ({"lower": "low"}, TypeError, "lower"),
        ({"lower": {"layre": 0}}, ValueError, "lower does not match"),
        ({"lower": {"count": 0, "layer": 0}}, ValueError, "lower for 'count'.*jaxevo.integer"),
        ({"scale": 0}, ValueError, "scale.*positive"),
        ({"scale": np.inf}, ValueError, "scale.*finite"),
    ],
)
def test_invalid_bound_or_scale_is_rejected_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        jaxevo.published(8, **settings).init(0, PARAMS)
