from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.problems.hypergraph import from_hyperedges
from jaxevo.problems.influence import init_network, objective, pick_seeds, seeding_problem
from jaxevo.problems.spread import degree_seeds, greedy_seeds, threshold_model
from tests.problems.influence_reference import Reference, generate_hyperedges, sample_networks

HYPEREDGES = generate_hyperedges()
K = 6
score_all = jax.jit(jax.vmap(objective, (0, None)))


def build_problem(hyperedges, k=K, **fractions):
    return seeding_problem(threshold_model(from_hyperedges(hyperedges), **fractions), k)


@pytest.fixture
def network():
    return init_network(jax.random.key(0))


@pytest.mark.parametrize("size", [5, 131])
def test_a_generation_agrees_with_the_plain_loop(network, size):
    population = sample_networks(network, size)
    expected = Reference(HYPEREDGES).score_population(population, K)
    assert len(set(expected)) > 2
    np.testing.assert_array_equal(score_all(population, build_problem(HYPEREDGES)), expected)


def test_the_same_networks_pick_the_reference_seeds_on_any_hypergraph(network):
    population = sample_networks(network, 6)
    named = [[f"node {node}" for node in edge] for edge in generate_hyperedges(nodes=200)]
    for hyperedges in (HYPEREDGES, named):
        problem, reference = build_problem(hyperedges), Reference(hyperedges)
        for member in range(6):
            params = {name: weights[member] for name, weights in population.items()}
            seeds, spread = pick_seeds(params, problem)
            assert (seeds, spread) == reference.select_seeds(params, K)
            assert objective(params, problem) == spread


def test_nested_maps_over_members_and_thresholds(network):
    population = sample_networks(network, 6)
    fractions = (0.5, 0.25)
    problems = [build_problem(HYPEREDGES, node_fraction=fraction) for fraction in fractions]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *problems)
    expected = [Reference(HYPEREDGES, 0.5, f).score_population(population, K) for f in fractions]
    np.testing.assert_array_equal(jax.vmap(partial(score_all, population))(stacked), expected)
    grid = jax.tree.map(lambda weights: weights.reshape(2, 3, *weights.shape[1:]), population)
    scores = jax.vmap(score_all, (0, None))(grid, problems[0])
    np.testing.assert_array_equal(scores.ravel(), expected[0])


def test_weights_that_are_not_searched_need_no_member_axis(network):
    population = jax.tree.map(lambda weights: np.stack([weights] * 5), network)
    population["linear"] = sample_networks(network, 5)["linear"]
    problem = build_problem(HYPEREDGES)
    scores = jax.vmap(lambda w: objective(network | {"linear": w}, problem))(population["linear"])
    np.testing.assert_array_equal(scores, Reference(HYPEREDGES).score_population(population, K))


def test_members_can_be_sharded_over_devices(network):
    population, split = sample_networks(network, 6), jax.P("members")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("members",))
    sharded = jax.shard_map(score_all, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    expected = Reference(HYPEREDGES).score_population(population, K)
    np.testing.assert_array_equal(jax.jit(sharded)(population, build_problem(HYPEREDGES)), expected)


def test_float64_weights_score_the_same(network, float64):
    population = sample_networks(network, 5)
    wide = jax.tree.map(lambda weights: weights.astype(np.float64), population)
    expected = Reference(HYPEREDGES).score_population(population, K)
    np.testing.assert_array_equal(score_all(wide, build_problem(HYPEREDGES)), expected)


def test_networks_near_the_first_beat_both_baselines(network):
    problem = build_problem(HYPEREDGES)
    baselines = [pick(problem.model, K).spread for pick in (degree_seeds, greedy_seeds)]
    assert score_all(sample_networks(network, 131), problem).max() > max(baselines)


@pytest.mark.parametrize("weight", [0.0, np.nan, np.inf])
def test_seeds_stay_distinct_once_all_is_active_whatever_the_weights(network, weight):
    params = jax.tree.map(lambda weights: jnp.full_like(weights, weight), network)
    problem = build_problem([["a", "b"], ["c", "d"]], k=4)
    assert pick_seeds(params, problem) == (["a", "c", "b", "d"], 4)
    assert objective(params, problem) == 4


def test_bad_arguments_are_named(network):
    with pytest.raises(ValueError, match="k must be"):
        build_problem([[1, 2]], k=3)
    with pytest.raises(ValueError, match="hidden must be"):
        init_network(jax.random.key(0), hidden=0)
    for params in (jnp.zeros(3), {}, network | {"linear": jnp.zeros(2)}):
        with pytest.raises(ValueError, match="params must be one influence network"):
            pick_seeds(params, build_problem([[1, 2]], k=1))
