import functools

import jax
import numpy as np
import pytest

from jaxevo import operators
from tests import laws, reference

DRAWS = {5: 6_000, 9: 12_000, 64: 2_000, 3_000: 40}


@functools.cache
def create_pair_sampler(size):
    @jax.jit
    def pair(fitness):
        keys, crossing = jax.random.split(jax.random.key(0), DRAWS[size]), size // 4 * 2
        return jax.vmap(lambda key: operators.split_and_pair(key, fitness, crossing))(keys)

    return lambda fitness: jax.device_get(pair(fitness.astype(np.float32)))


def sample_reference_mates(fitness, count):
    rng, mates = np.random.default_rng(0), np.tile(np.arange(len(fitness)), (count, 1))
    for mate in mates:
        for better, worse in reference.split_and_pair(rng, fitness)[0]:
            mate[better], mate[worse] = worse, better
    return mates


def test_the_crossing_group_is_the_largest_even_number_within_half():
    for size in range(4, 200):
        assert operators.crossing_count(size) == max(range(0, size // 2 + 1, 2))


@pytest.mark.parametrize("size", DRAWS)
def test_the_better_half_of_the_group_pairs_with_the_worse_half_in_order(size):
    fitness = np.random.default_rng(0).permutation(size) - size / 2
    fitness[1] = np.inf
    mates, mutants = create_pair_sampler(size)(fitness)
    for mate, indices in zip(mates[:200], mutants, strict=False):
        mutates = mate == np.arange(size)
        np.testing.assert_array_equal(np.sort(indices), np.flatnonzero(mutates))
        better, worse = np.split(
            np.array(sorted(np.flatnonzero(~mutates), key=fitness.__getitem__)), 2
        )
        assert 2 * len(better) == operators.crossing_count(size)
        np.testing.assert_array_equal(mate[better], worse)
        np.testing.assert_array_equal(mate[worse], better)


@pytest.mark.parametrize("size", [5, 9])
@pytest.mark.parametrize("kind", ["distinct", "ties", "unscored"])
def test_each_pairing_is_as_likely_as_in_the_reference(size, kind):
    member = np.arange(size)
    fitness = {"distinct": -member, "ties": member % 2, "unscored": member + np.inf}[kind]
    mates = create_pair_sampler(size)(fitness)[0]
    laws.assert_same_categories(mates, sample_reference_mates(fitness, len(mates)))


@pytest.mark.parametrize("size", [64, 3_000])
def test_an_unscored_population_splits_and_pairs_at_random(size):
    mates, member = create_pair_sampler(size)(np.full(size, np.inf))[0], np.arange(size)
    crosses = mates != member
    laws.assert_rate(crosses, 0.5, axis=0)
    for offset in (1, 2, size // 2):
        both = (crosses & np.roll(crosses, offset, 1)).mean(1)
        laws.assert_same_means(both, 0.5 * (size / 2 - 1) / (size - 1))
    gaps = ((mates - member) % size)[crosses]
    laws.assert_uniform(np.minimum(gaps, size - gaps)[(2 * gaps < size)] - 1, size // 2 - 1)
