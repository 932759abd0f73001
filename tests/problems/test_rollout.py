import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.problems.rollout import Environment, run_episode

KEY = jax.random.key(0)


def run_counter(end, steps=25, on_step=lambda: None, **options):
    """The observation is the time and the reward is 1. Both are NaN after the step `end`."""

    def step(key, time, action):
        jax.debug.callback(on_step)
        observation = jnp.where(time + 1 < end, time + 1, jnp.nan)
        return observation, time + 1, jnp.where(time < end, 1.0, jnp.nan), time + 1 == end

    environment = Environment(lambda key, dtype: (jnp.float32(0),) * 2, step, steps)
    return run_episode(environment, lambda x, carry, key: (x, carry), None, KEY, **options)


@pytest.mark.parametrize("record", [None, lambda observation, state: state])
def test_only_the_steps_up_to_the_end_reach_the_return_and_the_statistics(record):
    ends, lengths = np.float32([1, 3, 10, 11, 25, 99]), np.array([1, 3, 10, 11, 25, 25])
    episodes = jax.vmap(lambda end: run_counter(end, measure=jnp.asarray, record=record))(ends)
    for counts in (episodes.total, episodes.length, episodes.statistics.count):
        np.testing.assert_array_equal(counts, lengths)
    np.testing.assert_allclose(episodes.statistics.mean, (lengths - 1) / 2, rtol=1e-6)
    np.testing.assert_allclose(episodes.statistics.variance, (lengths**2 - 1) / 12, rtol=1e-5)


def test_nested_vmaps_stop_after_the_block_in_which_the_last_episode_ends():
    calls = []
    run = jax.vmap(jax.vmap(lambda end: run_counter(end, 1000, lambda: calls.append(1)).total))
    ends = np.float32([[2, 5], [14, 3]])
    np.testing.assert_array_equal(run(ends), ends)
    jax.effects_barrier()
    assert len(calls) == 20
    (loop,) = (x for x in jax.make_jaxpr(run)(ends).eqns if x.primitive.name == "while")
    assert loop.params["cond_jaxpr"].out_avals[0].shape == ()  # Else the carry is selected.


def test_a_long_return_is_exact_in_half_precision():
    episode = run_counter(512, 512, dtype=jnp.bfloat16)
    assert (episode.total.dtype, float(episode.total)) == (jnp.bfloat16, 512)


def test_the_keys_are_one_split_so_stored_runs_resume_on_the_same_episodes():
    def step(key, state, action):
        return state, state, jax.random.uniform(key) + 10 * action, jnp.array(False)

    environment = Environment(lambda key, dtype: (0.0, 0.0), step, 13)
    episode = run_episode(environment, lambda x, _, key: (jax.random.uniform(key), None), None, KEY)
    keys = jax.random.split(jax.random.split(KEY)[1], (13, 2))
    draws = np.asarray(jax.vmap(jax.vmap(jax.random.uniform))(keys))
    assert episode.total == pytest.approx((draws @ [1, 10]).sum())
