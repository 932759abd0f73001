"""One generation through an outage of the objective, across folds, and under `jax_debug_nans`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo import operators


def compute_sphere(x):
    return jnp.sum((x - 0.25) ** 2)


@pytest.mark.parametrize(
    "optimizer", [jaxevo.published(8), jaxevo.adaptive(8, guide=optax.sgd(0.1))]
)
def test_outage_keeps_the_best_member_under_rescoring(optimizer):
    def run_generation(state, is_failure):
        candidates, state = optimizer.ask(state)
        fitness = np.where(is_failure, np.nan, np.sum((np.asarray(candidates) - 0.25) ** 2, 1))
        return optimizer.tell(state, candidates, fitness)

    state, index = optimizer.init(0, np.ones(3, np.float32)), np.arange(16)
    for _ in range(30):
        state, _ = run_generation(state, index < 0)
    best_params, best_fitness = optimizer.best(state)

    for _ in range(30):
        previous_operators = state.strategy.internal.operators
        state, info = run_generation(state, index >= 0)
        assert info["failures"] == 16
        jax.tree.map(
            np.testing.assert_array_equal, state.strategy.internal.operators, previous_operators
        )
    np.testing.assert_array_equal(optimizer.best(state)[0], best_params)

    # The objective recovers between the parents and the children.
    state, info = run_generation(state, index < 8)
    assert info["best_fitness"] <= best_fitness


@pytest.mark.usefixtures("lenient")
def test_guide_schedule_continues_across_folds_and_moments_restart():
    schedule = optax.linear_schedule(0.05, 0.0, 100)
    guide = optax.inject_hyperparams(optax.adam)(schedule)
    optimizer = jaxevo.adaptive(8, guide=guide, encoding=jaxevo.low_rank(1, fold_every=5))

    def run_generation(_, state):
        return optimizer.step(state, compute_sphere)[0]

    state = jax.lax.fori_loop(0, 53, run_generation, optimizer.init(0, jnp.ones((4, 3))))
    guide_state = state.strategy.internal.operators.mutation.guide
    # The first generation, and the first after each of the 10 folds, makes no update.
    assert guide_state.count == 53 - 11
    assert float(guide_state.hyperparams["learning_rate"]) == pytest.approx(0.05 * (1 - 41 / 100))
    assert guide_state.inner_state[0].count == 2


def test_selection_equations_make_no_nan():
    fitness, distance = jnp.array([1.0, 1.0, jnp.inf]), jnp.array([0.0, 0.0, 2.0])
    with jax.debug_nans(True):
        rates = operators.improvement_rate(fitness, fitness, distance)
        weighted = operators.weighted_fitness(fitness, distance, jnp.full(3, 0.9))
    np.testing.assert_array_equal(rates, 0)
    np.testing.assert_array_equal(weighted, [0, 0, np.inf])


def test_best_member_that_keeps_failing_alone_is_evicted():
    optimizer = jaxevo.published(8)

    def run_generation(state, infeasible):
        def compute_loss(x):
            return jnp.where(jnp.all(x == infeasible), jnp.nan, compute_sphere(x))

        return optimizer.step(state, compute_loss)[0]

    optimum = np.full(3, 0.25, np.float32)
    state = run_generation(optimizer.init(0, optimum), -optimum)
    fitness = []
    for _ in range(10):
        state = run_generation(state, optimum)
        fitness.append(float(optimizer.best(state)[1]))
    assert fitness[:9] == [0] * 9
    assert fitness[9] > 0
