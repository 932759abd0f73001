import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.operators import covariance_mutation, guided_mutation, scouting_mutation

GENES, SEEDS = 4, np.arange(41)


def create_optimizer(mutation):
    return jaxevo.genetic(16, mutation=mutation, crossing_share=0, rescore=True, scale=1)


PLAIN = create_optimizer(covariance_mutation())
EXPLORING = create_optimizer(scouting_mutation(covariance_mutation()))


def two_basins(x, key, noise, depth, limit):
    """A basin at 0, a deeper one far along the first gene, and NaN beyond `limit`."""
    score = jnp.minimum(x @ x, jnp.sum((x - jnp.zeros(GENES).at[0].set(8)) ** 2) / 4 - depth)
    score += noise * (1 + x) @ jax.random.normal(key, x.shape) / 10
    return jnp.where(abs(x).max() > limit, jnp.nan, score)


@functools.partial(jax.jit, static_argnums=0)
def _run_search(optimizer, noise, depth, limit):
    def step(state, noise):
        objective = functools.partial(two_basins, noise=noise, depth=depth, limit=limit)
        return optimizer.step(state, objective)[0], state.strategy.internal.operators.mutation

    def run_seed(seed):
        return jax.lax.scan(step, optimizer.init(seed, jnp.full(GENES, 0.5)), noise)

    return jax.vmap(run_seed)(SEEDS)


@functools.cache
def run_search(optimizer, noise, depth=-np.inf, limit=np.inf):
    """Return the final states, and the mutation's states before each of 300 generations."""
    return _run_search(optimizer, np.broadcast_to(np.float32(noise), 300), depth, limit)


def compute_error(state, first_gene=0):
    return np.median(np.sum((state.best.row - np.eye(GENES)[:1] * first_gene) ** 2, 1))


def test_without_noise_it_is_the_main_mutation():
    (plain, _), (exploring, history) = (
        run_search(each, 0, depth=-3.0) for each in (PLAIN, EXPLORING)
    )
    assert not np.any(history.age)
    np.testing.assert_allclose(exploring.best.row, plain.best.row, atol=1e-6)


def test_under_noise_exploration_finds_a_better_basin_and_the_main_mutation_refines_it():
    assert compute_error(run_search(PLAIN, 1, depth=3.0)[0], 8) > 30
    assert compute_error(run_search(EXPLORING, 1, depth=3.0)[0], 8) < 0.1


def test_exploration_costs_no_precision_on_a_sphere():
    assert (
        compute_error(run_search(EXPLORING, 1)[0])
        < 3 * compute_error(run_search(PLAIN, 1)[0])
        < 0.03
    )


def test_the_main_mutation_is_paused_during_warmup():
    _, history = run_search(EXPLORING, 1)
    ages, exploration_ages = history.main.statistics.age[0], history.age[0]
    warmup = 20 * GENES // 32
    assert np.all(ages[(exploration_ages > 0) & (exploration_ages <= warmup)] == 2)
    assert ages[exploration_ages == warmup + 1] == 3


def test_exploration_stops_when_the_noise_ends():
    _, history = run_search(EXPLORING, (1,) * 50 + (0,) * 250)
    assert np.all((history.age[:, -1] > 48) & (history.age[:, -1] < 65))


def test_failed_members_do_not_become_elites():
    state, history = run_search(EXPLORING, 1, limit=0.6)
    assert np.abs(history.exploration_elites[:, 2:]).max() <= 0.6
    assert compute_error(state) < 1e-2


def test_the_main_mutation_must_not_move_the_parents():
    with pytest.raises(ValueError, match="main moves the parents"):
        scouting_mutation(guided_mutation())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_state_keeps_its_dtypes_with_x64_on(dtype):
    with jax.enable_x64(True):
        state = EXPLORING.init(0, np.ones(GENES, dtype))
        after = jax.eval_shape(lambda state: EXPLORING.step(state, jnp.sum)[0], state)
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(state)]
