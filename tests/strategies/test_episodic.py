import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxevo
from jaxevo.distributions.hyperparameters import EPISODIC
from jaxevo.strategies import rank_rule
from tests.mirrored_task import assert_trees_equal

START = {"w": np.full((8, 8), 0.1, np.float32), "b": np.zeros(8, np.float32)}


def compute_cost(model, key):
    """A regulator of eight states that grow unless the policy damps them."""

    def run_step(state, _):
        state = 1.1 * state + jnp.tanh(state @ model["w"] + model["b"])
        return state, state @ state

    return jax.lax.scan(run_step, jax.random.normal(key, (8,), jnp.float32), length=5)[1].sum()


def compute_loss(model, key):
    return jnp.sum((jax.random.normal(key, (8,)) @ model["w"] + model["b"]) ** 2)


def get_search_name(objective, params=START, optimizer=None, **options):
    result = jaxevo.minimize(objective, params, optimizer, key=0, generations=1, **options)
    return (optimizer or jaxevo.adaptive()).get_strategy(result.state).get_config()["name"]


def run_steps(objective, params=START, count=20, optimizer=None):
    optimizer = optimizer or jaxevo.episodic()

    def run_step(state, _):
        return optimizer.step(state, objective)

    state, info = jax.lax.scan(run_step, optimizer.init(0, params), length=count)
    return optimizer.best(state)[0], info


def test_the_default_learns_a_policy_and_resumes_exactly(tmp_path):
    options = {"key": 0, "checkpoint_dir": tmp_path}
    optimizer = jaxevo.adaptive(budget=6400)
    whole = jaxevo.minimize(compute_cost, START, optimizer, key=0, generations=200)
    assert optimizer.get_strategy(whole.state).get_config()["name"] == "episodic"
    assert len(whole.state.fitness) == EPISODIC.population_size
    keys = jax.random.split(jax.random.key(1), 64)
    costs = [jax.vmap(compute_cost, (None, 0))(x, keys).mean() for x in (whole.best, START)]
    assert costs[0] < 0.1 * costs[1]

    jaxevo.minimize(compute_cost, START, optimizer, generations=50, **options)
    resumed = jaxevo.minimize(compute_cost, START, optimizer, generations=200, **options)
    assert_trees_equal(resumed.best, whole.best)
    # `init` has not seen the objective, so it starts another search.
    loaded = jaxevo.load(tmp_path, optimizer.init(0, START))
    assert_trees_equal(loaded.strategy, whole.state.strategy)


def test_a_stored_genetic_search_of_a_policy_continues_as_it_was(tmp_path):
    options = {"key": 0, "checkpoint_dir": tmp_path}
    jaxevo.minimize(
        compute_cost, START, jaxevo.adaptive(crossing_share=0), generations=2, **options
    )
    assert "k1" in jaxevo.minimize(compute_cost, START, generations=3, **options).history


def test_a_loss_that_only_draws_its_data_from_the_key_is_not_an_episode():
    assert get_search_name(compute_loss) != "episodic"


def test_an_objective_with_batches_is_not_an_episode():
    def compute_batch_cost(model, batch, key):
        return compute_cost(model, key) + batch

    assert get_search_name(compute_batch_cost, batches=jnp.zeros(2)) != "episodic"


def test_a_vector_of_settings_keeps_a_scale_for_each_gene():
    def compute_flat_cost(vector, key):
        return compute_cost({"w": vector.reshape(8, 8), "b": START["b"]}, key)

    assert get_search_name(compute_flat_cost, START["w"].ravel()) != "episodic"


def test_a_host_objective_with_a_key_is_taken_for_a_simulator():
    assert get_search_name(lambda model, key: model["w"].sum(), map=map) == "episodic"


def test_init_takes_running_statistics_for_episodes():
    optimizer = jaxevo.adaptive()
    state = optimizer.init(0, START | {"statistics": jaxevo.RunningStatistics.create(8)})
    assert optimizer.get_strategy(state).get_config()["name"] == "episodic"


def test_only_ranks_and_relative_sizes_matter():
    def compute_scaled_cost(model, key):
        return 2.0**30 * compute_cost(jax.tree.map(lambda x: x * 2.0**20, model), key)

    scaled = run_steps(compute_scaled_cost, jax.tree.map(lambda x: x * 2.0**-20, START), 5)[0]
    expected = run_steps(compute_cost, count=5)[0]
    np.testing.assert_allclose(scaled["w"] * 2.0**20, expected["w"], atol=1e-5)


def test_a_plateau_widens_sigma_and_leaves_the_mean():
    best, info = run_steps(lambda model: jnp.zeros(()))
    assert_trees_equal(best, START)
    assert info["sigma"][-1] == EPISODIC.sigma_range[1]


@pytest.mark.parametrize(("age", "exponent"), [(0, 0), (32, 0.125), (64, 0.25), (1000, 0.25)])
def test_more_pairs_shorten_only_the_later_steps(age, exponent):
    arguments = 1000, jnp.float32(0.3), jnp.float32(age), jnp.float32(0)
    few, default, many = (rank_rule._compute_step_length(x, *arguments) for x in (5, 15, 240))
    np.testing.assert_allclose([few / default, many / default], [3**-0.5, 16**-exponent], 1e-5)


def test_an_outage_changes_nothing():
    best, info = run_steps(lambda model: jnp.full((), jnp.nan))
    assert_trees_equal(best, START)
    assert np.ptp(info["sigma"]) == 0


def test_a_good_start_is_returned():
    optimum = {"w": np.eye(8, dtype=np.float32), "b": START["b"]}

    def compute_distance(model, key):
        return jnp.sum((model["w"] - optimum["w"]) ** 2) + 0.01 * jax.random.normal(key)

    result = jaxevo.minimize(compute_distance, optimum, jaxevo.episodic(), key=0, generations=10)
    np.testing.assert_array_equal(result.best["w"], optimum["w"])


@pytest.mark.parametrize(
    ("gain", "scale", "expected"), [(0.01, None, 1), (2, None, 2), (0.01, 3, 3)]
)
def test_a_last_layer_near_zero_gets_the_scale_of_the_other_layers(gain, scale, expected):
    params = [jnp.full((4, 16), 4**-0.5), jnp.full((16, 2), gain * 16**-0.5)]
    state = jaxevo.episodic(scale=scale and [None, scale * 16**-0.5]).init(0, params)
    np.testing.assert_allclose(state.constants.space.scale, [0.5, expected / 4], rtol=1e-5)


@given(st.lists(st.sampled_from([-1.0, 0.0, 2.0, 3.0, np.inf]), min_size=6, max_size=6))
def test_a_utility_is_a_power_of_the_rank(scores):
    expected = ((6 - stats.rankdata(scores)) / 5) ** EPISODIC.rank_exponent * np.isfinite(scores)
    actual = rank_rule._compute_utilities(jnp.array(scores), jnp.float32)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_other_searches_refuse_its_state_and_it_refuses_a_guide():
    with pytest.raises(ValueError, match="another optimizer"):
        jaxevo.mirrored().step(jaxevo.episodic().init(0, START), compute_cost)
    with pytest.raises(TypeError, match="no guide"):
        jaxevo.episodic(guide=None)
