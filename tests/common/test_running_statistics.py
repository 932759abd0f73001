import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxevo import RunningStatistics

from_samples = jax.jit(RunningStatistics.from_samples)


def assert_describes(statistics, samples):
    assert statistics.count == len(samples)
    np.testing.assert_allclose(statistics.mean, samples.mean(0), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(statistics.variance, samples.var(0), rtol=2e-3, atol=1e-6)


@given(st.integers(0, 1000), st.integers(0, 12), st.sampled_from([0.0, 1000.0]))
def test_merging_any_split_gives_the_statistics_of_all_samples(seed, split, offset):
    samples = offset + np.random.default_rng(seed).normal(size=(12, 3))
    is_first = np.arange(12) < split
    merge = jax.jit(RunningStatistics.merge)
    merged = merge(from_samples(samples, is_first), from_samples(samples, ~is_first))
    assert_describes(merged, samples)


def test_masked_and_non_finite_samples_are_left_out():
    samples = np.random.default_rng(0).normal(size=(4, 5, 2))
    where = np.arange(20).reshape(4, 5) % 3 > 0
    samples[0, 0], samples[0, 1, 1], samples[2, 1, 0] = np.nan, np.inf, np.nan
    assert_describes(from_samples(samples, where), samples[where & np.isfinite(samples).all(-1)])
    with pytest.raises(ValueError, match="where must have the leading shape"):
        RunningStatistics.from_samples(samples, where.T)


def test_normalize_standardizes_clips_and_only_shifts_a_constant_entry():
    statistics = from_samples(jnp.array([[1.0, 0.1], [5.0, 0.1], [1.0, 0.1], [5.0, 0.1]]))
    assert statistics.variance.tolist() == [4, 0]
    normalized = statistics.normalize(jnp.array([[7.0, 1.1], [-1e6, 0.1]]))
    np.testing.assert_allclose(normalized, [[2, 1], [-5, 0]], atol=1e-6)


def test_statistics_of_no_sample_normalize_nothing():
    values = jnp.array([100.0, -7.0])
    for empty in (RunningStatistics.create(2), from_samples(values[None], np.array([False]))):
        np.testing.assert_array_equal(empty.merge(empty).normalize(values), values)
