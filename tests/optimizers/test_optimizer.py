import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo import operators
from tests import laws, reference

START = np.ones(3, np.float32)
parametrize_rescore = pytest.mark.parametrize("rescore", [True, False])


def compute_sphere(x):
    return jnp.sum(x * x)


def compute_scores(rows):
    return np.sum(np.asarray(rows) ** 2, 1)


def test_runs_have_the_distribution_of_the_reference():
    """Three generations from one population: the members' fitness, from best to worst."""
    population = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    optimizer, rng = jaxevo.published(8, rescore=False), np.random.default_rng(1)

    def run_optimizer(key):
        state = optimizer.init_population(key, population, compute_scores(population))
        state, _ = jax.lax.scan(
            lambda state, _: optimizer.step(state, compute_sphere), state, length=3
        )
        return optimizer.population(state)[1]

    def run_reference(parents):
        for _ in range(3):
            children = reference.create_offspring(rng, parents, compute_scores(parents))
            merged = np.concatenate([parents, children])
            measures = reference.measure_members(parents, children, compute_scores(merged))
            parents = merged[
                reference.select_survivors(rng, *measures, *reference.sample_quotas(rng, 8)[:2])
            ]
        return compute_scores(parents)

    expected = [run_reference(population) for _ in range(2_000)]
    laws.assert_same_means(np.sort(laws.sample_over_keys(run_optimizer, 2_000)), np.sort(expected))


@parametrize_rescore
def test_step_is_ask_and_tell(rescore):
    optimizer = jaxevo.published(8, rescore=rescore)
    stepped = told = optimizer.init(0, START)
    for _ in range(4):
        candidates, told = optimizer.ask(told)
        assert candidates.shape == (16 if rescore else 8, 3)
        told, told_info = optimizer.tell(
            told, np.asarray(candidates), compute_scores(candidates).tolist()
        )
        stepped, info = optimizer.step(stepped, compute_sphere)
        chex.assert_trees_all_close((stepped, info), (told, told_info), rtol=1e-5, atol=1e-6)


def test_with_rescoring_parents_come_first_and_old_scores_are_replaced():
    optimizer = jaxevo.published(8)
    candidates, state = optimizer.ask(first := optimizer.init(0, START))
    np.testing.assert_array_equal(candidates[:8], optimizer.population(first)[0])
    np.testing.assert_array_equal(candidates[0], START)
    state, _ = optimizer.tell(state, candidates, compute_scores(candidates) - 100)
    candidates, state = optimizer.ask(state)
    state, info = optimizer.tell(state, candidates, compute_scores(candidates))
    assert optimizer.best(state)[1] == compute_scores(candidates).min()
    assert np.min(optimizer.population(state)[1]) >= 0
    diversity = np.sum((candidates[:, None] - candidates[None]) ** 2) / (16 * 15)
    np.testing.assert_allclose(info["diversity"] ** 2, diversity, rtol=1e-5)


def test_without_rescoring_the_first_generation_only_scores_the_members():
    optimizer = jaxevo.published(8, rescore=False)
    state = optimizer.init(0, START)
    members, unscored = optimizer.population(state)
    assert np.all(unscored == np.inf)
    candidates, state = optimizer.ask(state)
    np.testing.assert_array_equal(candidates, members)
    fitness = np.float32([5, np.nan, 3, 2, 1, 7, 8, 9])
    state, info = optimizer.tell(state, candidates, fitness)
    chex.assert_trees_all_equal(
        optimizer.population(state), (members, np.where(np.isnan(fitness), np.inf, fitness))
    )
    assert (info["best_fitness"], info["failures"]) == (1, 1)


@parametrize_rescore
def test_tell_takes_repaired_candidates(rescore):
    optimizer = jaxevo.published(8, rescore=rescore)
    state = optimizer.init(0, START)
    for _ in range(4):
        candidates, state = optimizer.ask(state)
        repaired = np.round(candidates)
        state, _ = optimizer.tell(state, repaired, compute_scores(repaired))
        members, fitness = optimizer.population(state)
        np.testing.assert_array_equal(members, np.round(members))
        np.testing.assert_array_equal(fitness, compute_scores(members))


def test_a_given_population_keeps_its_scores_unless_it_is_clipped():
    population, fitness = np.arange(24, dtype=np.float32).reshape(8, 3), np.arange(8.0)
    for upper, expected in ((50, fitness), (10, np.full(8, -np.inf))):
        optimizer = jaxevo.published(8, upper=upper, maximize=True, rescore=False)
        state = optimizer.init_population(0, population, fitness)
        np.testing.assert_array_equal(optimizer.population(state)[0], population.clip(max=upper))
        np.testing.assert_array_equal(optimizer.population(state)[1], expected)
        assert optimizer.best(state)[1] == expected.max()


def test_a_given_population_stores_what_is_not_searched_once():
    optimizer, rows = jaxevo.published(8), np.ones((8, 3), np.float32)
    for steps in (np.int32([4, 2]), np.tile(np.int32([4, 2]), (8, 1))):
        state = optimizer.init_population(0, {"steps": steps, "x": rows})
        np.testing.assert_array_equal(optimizer.population(state)[0]["steps"], [4, 2], strict=False)
    with pytest.raises(ValueError, match="steps is not searched"):
        optimizer.init_population(0, {"steps": np.arange(8), "x": rows})


def test_generation_of_failures_keeps_the_best_member():
    optimizer = jaxevo.published(8, rescore=False)
    state, _ = optimizer.step(optimizer.init(0, START), compute_sphere)
    after, info = optimizer.step(state, lambda x: -jnp.inf)
    assert info["failures"] == 8
    chex.assert_trees_all_equal(optimizer.best(after), optimizer.best(state))


def test_the_state_that_was_stepped_stays_valid_and_gives_the_same_step():
    optimizer = jaxevo.published(8)
    state = optimizer.init(0, START)
    chex.assert_trees_all_equal(
        optimizer.step(state, compute_sphere), optimizer.step(state, compute_sphere)
    )


@parametrize_rescore
@pytest.mark.parametrize("preset", [jaxevo.published, jaxevo.adaptive])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_state_keeps_its_dtypes_with_x64_on(float64, preset, dtype, rescore):
    optimizer = preset(lower=-1, rescore=rescore)
    state = jax.eval_shape(optimizer.init, 0, np.ones(300, dtype))
    after, _ = jax.eval_shape(lambda state: optimizer.step(state, compute_sphere), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)
    assert jax.eval_shape(optimizer.best, after)[0].dtype == dtype


def test_users_operators_keep_state_and_report():
    def shift_rows(key, rows, calls, context):
        return rows - context.scale, calls + 1

    def count_gains(gains, outcome):
        return gains + jnp.sum(outcome.improvement > 0)

    def keep_children(key, outcome, gains):
        return operators.Survivors(jnp.arange(8) + 8, {"gains": gains}), gains

    def init_counter(population):
        return jnp.int32(0)

    optimizer = jaxevo.genetic(
        8,
        jaxevo.Operator(shift_rows, init_counter),
        jaxevo.Operator(shift_rows, init_counter, lambda calls, outcome: calls + 10),
        jaxevo.Operator(keep_children, init_counter, count_gains),
        scale=0.5,
        rescore=False,
    )
    state = optimizer.init_population(0, np.zeros((8, 3), np.float32))
    state, info = jax.lax.scan(lambda state, _: optimizer.step(state, jnp.sum), state, length=4)
    # The first generation only scores the members, so operators have taken part in three.
    assert jax.device_get(state.strategy.internal.operators) == (3, 33, 24)
    np.testing.assert_array_equal(info["gains"], [0, 0, 8, 16])
    np.testing.assert_array_equal(optimizer.population(state)[0], -1.5)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"population_size": 3}, ValueError, "population_size must be at least 4"),
        ({"population_size": 4.5}, TypeError, "population_size"),
        ({"population_size": "8"}, TypeError, "population_size"),
        ({"p_crossover": 1.1}, ValueError, "p_crossover"),
        ({"p_crossover": None}, TypeError, "p_crossover"),
        ({"p_mutation": -0.1}, ValueError, "p_mutation"),
        ({"p_mutation": np.nan}, ValueError, "p_mutation"),
        ({"p_mutation": [0.1, 0.2]}, TypeError, "p_mutation"),
        ({"reset": "gaussian"}, ValueError, "reset"),
        ({"distance": "far"}, ValueError, "distance"),
        ({"maximize": "no"}, ValueError, "maximize"),
        ({"rescore": 0}, ValueError, "rescore"),
        ({"budget": 0}, ValueError, "budget"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"crossing_share": 0.9}, ValueError, "crossing_share"),
        ({"lowre": 0}, TypeError, "lowre"),
    ],
)
def test_invalid_setting_is_rejected_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        jaxevo.published(**settings)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o, s: o.init(0.5, START), TypeError, "key"),
        (lambda o, s: o.init(START, 0), TypeError, "key"),
        (lambda o, s: o.init(np.zeros(3, np.uint32), START), TypeError, "key"),
        (lambda o, s: o.init(0, {"w": START * np.nan}), ValueError, "finite, but w"),
        (lambda o, s: o.init_population(0, np.ones((5, 3))), ValueError, "population_size is 8"),
        (lambda o, s: o.init_population(0, np.ones((8, 3)), [1]), ValueError, "fitness"),
        (lambda o, s: o.init_population(0, np.ones(8), like=np.ones(8)), ValueError, r"\(8, 8\)"),
        (lambda o, s: o.tell(s, np.ones((16, 3)), np.ones(8)), ValueError, "fitness.*16"),
        (lambda o, s: o.tell(s, np.ones((16, 3)), np.ones((16, 1))), ValueError, "fitness"),
        (lambda o, s: o.tell(s, np.ones((8, 3)), np.ones(16)), ValueError, r"shape \(16, 3\)"),
        (lambda o, s: o.step(s, lambda x: x), ValueError, "objective must return a real scalar"),
        (lambda o, s: o.step(s, None), TypeError, "objective"),
        (lambda o, s: jaxevo.genetic(8, mutation="gaussian"), TypeError, "mutation"),
        (
            lambda o, s: jaxevo.genetic(8, mutation=lambda key, genes: genes[:2]).ask(s),
            ValueError,
            "mutation gave genes of shape",
        ),
        (
            lambda o, s: jaxevo.genetic(8, selection=lambda *_: jnp.arange(7)).step(
                s, compute_sphere
            ),
            ValueError,
            "selection must give 8 indices",
        ),
    ],
)
def test_invalid_calls_are_rejected(call, error, message):
    optimizer = jaxevo.published(8)
    with pytest.raises(error, match=message):
        call(optimizer, optimizer.init(0, START))
