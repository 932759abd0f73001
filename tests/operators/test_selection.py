import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo import operators
from tests import laws, reference
from tests.operators.cases import create_generation, create_outcome

DRAWS = {5: 12_000, 64: 1_500, 3_000: 48}


@functools.cache
def create_selector(size, distance="pairwise"):
    selection = operators.tri_criterion_selection(distance)

    @jax.jit
    def select(*generation):
        outcome, keys = (
            create_outcome(*generation),
            jax.random.split(jax.random.key(0), DRAWS[size]),
        )
        return jax.vmap(lambda key: selection.apply(key, outcome, ())[0])(keys)

    return lambda *generation: jax.device_get(select(*generation))


def sample_with_reference(generation, distance="pairwise"):
    """Return the actual and the reference's survivor masks, with equal K1 and K2 in each row."""
    actual, info = create_selector(len(generation[0]), distance)(*generation)
    measures, rng = reference.measure_members(*generation, distance), np.random.default_rng(0)
    expected = np.zeros_like(actual)
    for mask, k1, k2 in zip(expected, info["k1"].tolist(), info["k2"].tolist(), strict=True):
        mask[reference.select_survivors(rng, *measures, k1, k2)] = True
    return actual, expected, measures


def compute_rates_by_bin(masks, values, bins=8):
    order = np.argsort(values, kind="stable")
    return np.stack([masks[:, indices].mean(1) for indices in np.array_split(order, bins)], 1)


@pytest.mark.parametrize(("failures", "seed"), [(0, 0), (0, 1), (4, 2)])
def test_each_set_of_survivors_is_as_likely_as_in_the_reference(failures, seed):
    actual, expected, _ = sample_with_reference(create_generation(5, 3, failures, seed))
    laws.assert_same_categories(actual, expected)
    laws.assert_same_means(actual, expected)


@pytest.mark.parametrize(("size", "failures"), [(64, 0), (64, 40), (3_000, 500)])
def test_members_of_large_populations_survive_as_in_the_reference(size, failures):
    actual, expected, measures = sample_with_reference(create_generation(size, 3, failures))
    for values in (*measures, np.arange(2 * size)):
        laws.assert_same_means(
            compute_rates_by_bin(actual, values), compute_rates_by_bin(expected, values)
        )
    if size == 64:
        laws.assert_same_means(actual, expected)


@pytest.mark.parametrize("distance", ["pairwise", "nearest", "best"])
def test_distance_decides_among_members_of_nearly_equal_fitness(distance):
    parents, children, fitness = create_generation(64, 3)
    fitness[0] = 1e4  # the range is now so wide that the first term of Eq. 19 is negligible
    actual, expected, measures = sample_with_reference((parents, children, fitness), distance)
    laws.assert_same_means(actual, expected)
    laws.assert_same_means(
        compute_rates_by_bin(actual, measures[2]), compute_rates_by_bin(expected, measures[2])
    )


@pytest.mark.parametrize("size", DRAWS)
@pytest.mark.parametrize("kind", ["distinct", "ties", "equal", "most_failed", "all_failed", "huge"])
def test_n_survive_and_the_k1_best_among_them(size, kind):
    parents, children, fitness = create_generation(size, 3)
    fitness = {
        "distinct": fitness - 1,
        "ties": np.round(2 * fitness - 2),  # with zeros of both signs
        "equal": np.zeros_like(fitness),
        "most_failed": np.where(fitness < 0.3, fitness, np.nan),
        "all_failed": np.full_like(fitness, np.nan),
        "huge": (fitness - 1) * np.float32(3e38),
    }[kind]
    chosen, info = create_selector(size)(parents, children, fitness)
    np.testing.assert_array_equal(chosen.sum(1), size)
    np.testing.assert_array_equal(info["k1"] + info["k2"] + info["k3"], size)
    scores = reference.replace_failures(fitness)
    kept = np.sort(np.where(chosen, scores, np.inf))
    assert np.all((kept == np.sort(scores)) | (np.arange(2 * size) >= info["k1"][:, None]))


@pytest.mark.parametrize("size", DRAWS)
def test_tournaments_break_ties_uniformly(size):
    """Beyond the N best, all members are alike in everything but their index in the arrays."""
    rows = np.zeros((size, 3), np.float32)
    fitness = np.full(2 * size, 1, np.float32)
    best = np.concatenate([np.arange(0, size - 1, 2), size + np.arange(0, size - 1, 2)])
    best = np.append(best, [size - 1])[:size]
    fitness[best] = -np.arange(size)
    chosen = np.delete(create_selector(size)(rows, rows, fitness)[0], best, 1)
    bins = compute_rates_by_bin(chosen, np.arange(size), min(size, 8))
    laws.assert_same_means(bins, bins.mean(1, keepdims=True))


@pytest.mark.parametrize("size", [4, 7, 3_000])
def test_quotas_have_the_distribution_of_line_11(size):
    actual = np.stack(
        laws.sample_over_keys(lambda key: operators.draw_quotas(key, size), 20_000), 1
    )
    rng = np.random.default_rng(0)
    expected = np.array([reference.sample_quotas(rng, size) for _ in actual])
    bin_size = 1 + size // 8
    laws.assert_same_categories(actual // bin_size, expected // bin_size)
    k1, k2, k3 = actual.T
    laws.assert_uniform(k1 - 1, size)
    np.testing.assert_array_equal(k2 == 0, k1 == size)
    np.testing.assert_array_equal(k1 + k2 + k3, size)
    assert actual.min() == 0


def test_the_selection_draws_its_quotas_by_line_11():
    info = create_selector(5)(*create_generation(5, 3))[1]
    rng = np.random.default_rng(0)
    actual = np.stack([info["k1"], info["k2"], info["k3"]], 1)
    laws.assert_same_categories(actual, np.array([reference.sample_quotas(rng, 5) for _ in actual]))


@pytest.mark.parametrize("size", [5, 64, 3_000])
def test_weighted_fitness_is_equation_19(size):
    rng = np.random.default_rng(0)
    fitness, distance, alpha = rng.uniform(0.8, 1, (3, 2 * size)).astype(np.float32)
    failed, weigh = np.arange(2 * size) % 3 == 1, jax.jit(operators.weighted_fitness)
    for scores, distances in [
        (fitness, distance),
        (np.where(failed, np.inf, fitness), np.where(failed, 50, distance)),
        (np.ones_like(fitness), distance),
        (fitness, np.ones_like(distance)),
        (np.full_like(fitness, np.inf), distance),
        ((fitness - 0.9) * 10 * np.float32(3e38), distance),
    ]:
        extremes = reference.compute_extrema(scores, distances)
        members = zip(alpha.tolist(), scores.tolist(), distances.tolist(), strict=True)
        expected = [reference.compute_weighted_fitness(*member, extremes) for member in members]
        np.testing.assert_allclose(weigh(scores, distances, alpha), expected, atol=1e-5)


def compile_selection(selection):
    @jax.jit
    def run(*generation):
        outcome = create_outcome(*generation)
        return operators.survive(outcome, selection.apply(jax.random.key(0), outcome, ())[0])

    return lambda *generation: jax.device_get(run(*generation))


@pytest.mark.parametrize("size", [5, 64, 3_000])
def test_truncation_keeps_the_best_half_with_their_own_genes(size):
    run = compile_selection(operators.truncation())
    for failures in (0, size // 2):
        parents, children, fitness = create_generation(size, 3, failures)
        genes, scores = run(parents, children, fitness)
        best, order = np.argsort(reference.replace_failures(fitness))[:size], np.argsort(scores)
        np.testing.assert_array_equal(scores[order], fitness[best])
        np.testing.assert_array_equal(genes[order], np.concatenate([parents, children])[best])


def test_keep_offspring_is_algorithm_3_alone():
    parents, children, fitness = create_generation(5, 3)
    genes, scores = compile_selection(operators.keep_offspring())(parents, children, fitness)
    np.testing.assert_array_equal(genes, children)
    np.testing.assert_array_equal(scores, fitness[5:])


def test_a_selection_may_return_a_member_twice():
    parents, children, fitness = create_generation(5, 3)
    index = np.array([9, 0, 9, 4, 5])
    selection = operators.selection_from(lambda key, outcome: jnp.asarray(index))
    genes, scores = compile_selection(selection)(parents, children, fitness)
    np.testing.assert_array_equal(genes, np.concatenate([parents, children])[index])
    np.testing.assert_array_equal(scores, fitness[index])
