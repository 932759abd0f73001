import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo

INPUTS = jax.random.normal(jax.random.key(1), (512, 12))
TEACHER = jax.random.normal(jax.random.key(2), (12, 8))
START = {"w": jnp.full((12, 8), 0.5), "b": jnp.zeros(8)}


def compute_loss(model, x):
    return jnp.mean((x @ model["w"] + model["b"][None] - x @ TEACHER) ** 2)


def run_steps(optimizer, params, objective, count, *args):
    def run_step(state, _):
        return optimizer.step(state, objective, *args)

    return jax.jit(functools.partial(jax.lax.scan, run_step, length=count))(
        optimizer.init(0, params)
    )


def test_a_fixed_objective_converges_and_the_best_is_the_best_ever_scored():
    result = jaxevo.minimize(
        compute_loss, START, jaxevo.mirrored(), key=0, args=(INPUTS,), generations=150
    )
    assert result.fitness < 1e-3 * compute_loss(START, INPUTS)
    assert (np.diff(result.history["best_fitness"]) <= 0).all()
    np.testing.assert_allclose(compute_loss(result.best, INPUTS), result.fitness, rtol=1e-3)


def test_a_fixed_objective_keeps_an_optimal_start():
    start = {"w": TEACHER, "b": jnp.zeros(8)}
    result = jaxevo.minimize(
        compute_loss, start, jaxevo.mirrored(), key=0, args=(INPUTS,), generations=20
    )
    np.testing.assert_array_equal(result.best["w"], TEACHER)


def test_minibatches_train_the_model():
    batches = INPUTS.reshape(-1, 4, 12)
    result = jaxevo.minimize(
        compute_loss, START, jaxevo.mirrored(), key=0, batches=batches, evaluations=6000
    )
    assert compute_loss(result.best, INPUTS) < 0.25 * compute_loss(START, INPUTS)
    assert 6000 - 32 < result.evaluations <= 6000


def test_the_search_does_not_depend_on_the_units_of_weights_or_fitness():
    def run_scaled(weight_unit, fitness_unit):
        def compute_scaled_loss(w):
            return fitness_unit * jnp.sum((w / weight_unit - TEACHER) ** 2)

        optimizer = jaxevo.mirrored(8)
        state = run_steps(optimizer, weight_unit * START["w"], compute_scaled_loss, 20)[0]
        return optimizer.best(state)[0] / weight_unit

    np.testing.assert_allclose(run_scaled(2.0**-20, 2.0**30), run_scaled(1, 1), atol=1e-4)


def test_each_pair_has_its_own_batch_and_key():
    def get_inputs(_, batch, key):
        return batch + jax.random.uniform(key)

    def get_scores(optimizer):
        batches = jaxevo.PerPair(10 * jnp.arange(3.0))
        return np.asarray(optimizer.step(optimizer.init(0, START), get_inputs, batches)[0].fitness)

    scores = get_scores(jaxevo.mirrored(8))
    assert (scores // 10).tolist() == [0, 1, 0, 0, 1, 1, 2, 2]
    assert len(set(scores)) == len(set((scores % 10).round(4))) == 3
    # Without rescoring, and without pairs, all members are compared with each other.
    for optimizer in (jaxevo.mirrored(8, rescore=False), jaxevo.published(8)):
        with pytest.raises(ValueError, match="PerPair"):
            get_scores(optimizer)


def test_the_learning_rate_follows_the_signal():
    def compute_noisy_loss(w, noise, key):
        return jnp.sum((w - 2) ** 2) + noise * jnp.sum(w * jax.random.normal(key, w.shape))

    def get_rate(noise):
        info = run_steps(jaxevo.mirrored(), jnp.ones(4000), compute_noisy_loss, 60, noise)[1]
        return info["learning_rate"][-10:].mean()

    assert get_rate(0.0) > 0.25
    assert get_rate(1000.0) < 0.03


def test_the_leaf_that_matters_gets_the_largest_share():
    def compute_distance(leaves):
        return sum(jnp.sum((x - (3 if i == 2 else 1)) ** 2) for i, x in enumerate(leaves))

    state = run_steps(jaxevo.mirrored(rescore=False), [jnp.ones(500)] * 4, compute_distance, 60)[0]
    deviations = np.asarray(state.population.shared.deviations)
    assert deviations[2] > 1.5 * np.delete(deviations, 2).max()


def test_sigma_grows_until_a_step_function_has_slopes():
    def count_errors(w):
        return jnp.sum(jnp.round(w) != 2)

    optimizer = jaxevo.mirrored(rescore=False)
    assert optimizer.best(run_steps(optimizer, jnp.ones(20), count_errors, 100)[0])[1] < 10


def test_a_step_to_where_the_objective_fails_is_reverted():
    optimizer, step = jaxevo.mirrored(8), jax.jit(jaxevo.mirrored(8).step, static_argnums=1)

    def compute_offset_loss(w, offset):
        return jnp.sum(w**2) + offset

    state, means = optimizer.init(0, START["w"]), []
    for offset in (0.0, np.nan, np.nan, np.nan):
        state = step(state, compute_offset_loss, offset)[0]
        means.append(state.population.shared.mean[0])
    assert abs(means[1] - means[0]).max() > 1e-4
    np.testing.assert_allclose(means[2:], [means[0]] * 2, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_updates_below_the_resolution_of_a_leaf_accumulate(dtype):
    def compute_sum(w):
        return w.astype(jnp.float32).sum()

    def shift_weights(updates, state, params):
        return [jnp.full_like(x, -1e-4) for x in updates], state

    guide = optax.GradientTransformation(optax.init_empty_state, shift_weights)
    optimizer = jaxevo.mirrored(guide=guide)
    best = optimizer.best(run_steps(optimizer, jnp.ones((12, 8), dtype), compute_sum, 626)[0])[0]
    assert best.dtype == dtype
    np.testing.assert_allclose(np.float32(best), 1 - 625e-4, atol=1e-3)


def test_a_guide_moves_the_mean():
    optimizer = jaxevo.mirrored(guide=optax.adam(0.05))
    state, info = run_steps(optimizer, START, compute_loss, 150, INPUTS)
    assert info["best_fitness"][-1] < 0.05 * info["best_fitness"][0]
    assert optax.tree.get(state.strategy.internal.optimizer, "count") == 149


@pytest.mark.parametrize(
    "optimizer", [jaxevo.mirrored(22), jaxevo.published(22, encoding=jaxevo.low_rank(1))]
)
def test_no_member_has_a_matrix_of_its_own(optimizer):
    def compute_activation(w):
        return jnp.tanh(jnp.ones((5, 301)) @ w).sum()

    state = optimizer.init(0, jnp.ones((301, 203)))
    text = jax.jit(lambda state: optimizer.step(state, compute_activation)).lower(state).as_text()
    assert "<301x203x" in text
    assert not re.search(r"\dx301x203x", text)


def test_adaptive_is_mirrored_for_a_large_model_unless_a_setting_needs_genes():
    def is_mirrored(size, **settings):
        weights = jax.ShapeDtypeStruct((size, 1000), jnp.bfloat16)
        return bool(
            jax.eval_shape(lambda x: jaxevo.adaptive(**settings).init(0, x), weights).pair_count
        )

    assert is_mirrored(1000)
    assert is_mirrored(7_000_000)  # more than 2**31 weights
    assert not is_mirrored(999)
    settings = {"lower": 0, "scale": 1, "crossing_share": 0, "encoding": jaxevo.low_rank(1)}
    for name, value in (settings | {"guide": optax.adam(1), "p_crossover": 0.5}).items():
        assert not is_mirrored(1000, **{name: value})
