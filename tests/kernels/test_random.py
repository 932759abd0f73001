import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxevo.kernels import random
from tests import laws

sample_bits_at = jax.jit(random.sample_bits_at)
INDICES = np.arange(256, dtype=np.uint32)


def sample_block(key, rows=INDICES, columns=INDICES):
    return np.asarray(sample_bits_at(key, rows[:, None], columns[None, :]))


def assert_uniform_bits(words):
    """Each of the 32 bits is set with probability 1/2, and the top byte is uniform."""
    laws.assert_rate(np.unpackbits(np.ravel(words).view(np.uint8)).reshape(-1, 32), 0.5, axis=0)
    laws.assert_uniform(words >> 24, 256)


def assert_independent(first, second):
    assert_uniform_bits(first ^ second)
    assert_uniform_bits(first - second)
    laws.assert_uniform((first >> 28) * 16 + (second >> 28), 256)


@pytest.mark.parametrize("seed", [0, 1, 2**31 - 1])
@pytest.mark.parametrize("start", [0, 2**16, 2**31 - 256], ids=["origin", "2**32", "far"])
def test_bits_are_uniform_and_independent_across_rows_and_columns(seed, start):
    words = sample_block(jax.random.key(seed), INDICES + start, INDICES + start)
    assert_uniform_bits(words)
    for lag in (1, 2, 16, 128):
        assert_independent(words[lag:], words[:-lag])
        assert_independent(words[:, lag:], words[:, :-lag])
    assert_independent(words[1:, 1:], words[:-1, :-1])
    above = np.triu_indices(256, 1)
    assert_independent(words[above], words.T[above])
    corners = words[::2, ::2] ^ words[1::2, ::2] ^ words[::2, 1::2] ^ words[1::2, 1::2]
    assert_uniform_bits(corners)


def test_no_two_rows_and_no_two_columns_are_correlated():
    values = sample_block(jax.random.key(0), np.arange(1_024), np.arange(1_024)).astype(float)
    for each in (values, values.T):
        laws.assert_normal_scores(np.corrcoef(each)[np.triu_indices(1_024, 1)] * 32)


@pytest.mark.parametrize(("row", "column"), [(2**12, 0), (2**16, 0), (0, 2**20), (2**16, 2**16)])
def test_nothing_repeats_where_a_flat_index_would_overflow(row, column):
    key = jax.random.key(0)
    assert_independent(sample_block(key), sample_block(key, INDICES + row, INDICES + column))


def test_adjacent_seeds_give_independent_bits():
    blocks = [sample_block(jax.random.key(seed)) for seed in range(3)]
    for first, second in itertools.combinations(blocks, 2):
        assert_independent(first, second)
        assert len(np.intersect1d(first, second)) < 12  # one is expected


def test_generations_and_sibling_keys_give_independent_bits():
    def run_generation(key, _):
        key, *siblings = random.split(key, 3)
        return key, ([random.bits(each, (2, 2)) for each in siblings], jax.random.key_data(key))

    run_generations = jax.jit(lambda key: jax.lax.scan(run_generation, key, length=50_000)[1])
    (first, second), keys = jax.device_get(run_generations(jax.random.key(0)))
    assert len(np.unique(keys, axis=0)) == len(keys)
    assert_uniform_bits(first)
    assert_independent(first, second)
    assert_independent(first[:, 0], first[:, 1])
    for lag in (1, 2):
        assert_independent(first[lag:], first[:-lag])


def test_uniform_normal_and_integer_distributions():
    words, extremes = sample_block(jax.random.key(0)).ravel(), np.array([0, 2**32 - 1], np.uint32)

    @jax.jit
    def sample_all(words):
        return random.uniform(words), random.normal(words), random.sample_integers(words, 7)

    uniform, normal, integers = jax.device_get(sample_all(np.concatenate([extremes, words])))
    assert stats.kstest(uniform, "uniform").pvalue > laws.SIGNIFICANCE_LEVEL
    assert stats.kstest(normal, "norm").pvalue > laws.SIGNIFICANCE_LEVEL
    laws.assert_rate(np.abs(normal) > 3, 2 * stats.norm.sf(3))
    laws.assert_uniform(integers, 7)
    assert 0 < uniform.min() < uniform.max() < 1
    assert np.isfinite(normal).all()


def test_bernoulli_is_exact_at_the_extremes():
    words = np.append(sample_block(jax.random.key(0)), np.array([0, 2**32 - 1], np.uint32))
    for probability in (0.0, 1e-3, 0.5, 1.0):
        laws.assert_rate(np.asarray(jax.jit(random.bernoulli)(words, probability)), probability)


@functools.partial(jax.jit, static_argnums=(1, 2))
def shuffle_first_indices(size, length, count):
    """Where many shuffles of `range(size)`, inside a longer vector, send the first five indices."""
    keys = jax.random.split(jax.random.key(0), count)
    shuffle = functools.partial(random.shuffle, index=jnp.arange(length), size=size)
    return jax.lax.map(lambda key: shuffle(key)[:5], keys)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_all_short_permutations_are_equally_likely(size):
    targets = np.asarray(shuffle_first_indices(size, 8, 60_000))[:, :size]
    seen, label = np.unique(targets, axis=0, return_inverse=True)
    np.testing.assert_array_equal(seen, list(itertools.permutations(range(size))))
    laws.assert_uniform(label, len(seen))


@pytest.mark.parametrize(
    ("size", "length"),
    [(33, 64), (64, 64), (151, 300), (256, 300), (1_501, 3_000), (2_048, 3_000), (3_000, 3_000)],
)
def test_adjacent_indices_are_shuffled_independently(optimized, size, length):
    targets = np.asarray(shuffle_first_indices(size, length, 20_000))
    for first, second in [(0, 1), (0, 2), (3, 4)]:
        laws.assert_uniform(targets[:, first], size)
        offsets = (targets[:, first] - targets[:, second]) % size
        laws.assert_rate(np.isin(offsets, [second - first, size + first - second]), 2 / (size - 1))
        laws.assert_uniform(offsets - 1, size - 1)
    laws.assert_uniform(np.argsort(targets[:, :4]).argsort()[:, 0], 4)


def test_a_long_shuffle_is_a_permutation_uncorrelated_with_the_input():
    size = 30_011
    orders = laws.sample_over_keys(lambda key: random.shuffle(key, jnp.arange(size), size), 8)
    assert np.all(np.sort(orders) == np.arange(size))
    for order, other in itertools.pairwise(orders):
        laws.assert_uncorrelated(order, np.arange(size))
        laws.assert_uncorrelated(order[1:], order[:-1])
        laws.assert_uncorrelated(order, other)
