"""Statistical tests of distributions, each with a false alarm rate of `SIGNIFICANCE_LEVEL`."""

import jax
import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 1e-6  # the significance level
_MIN_CATEGORY_COUNT = 20  # rarer outcomes are pooled, so that the chi-squared test is valid


def sample_over_keys(function, count, *args, seed=0):
    """`function(key, *args)` for `count` keys, as NumPy arrays."""

    def sample_all(seed, *args):
        keys = jax.random.split(jax.random.key(seed), count)
        return jax.vmap(lambda key: function(key, *args))(keys)

    return jax.device_get(jax.jit(sample_all)(seed, *args))


def assert_normal_scores(scores):
    """No z-score exceeds the Bonferroni-corrected limit."""
    limit = stats.norm.isf(SIGNIFICANCE_LEVEL / 2 / np.size(scores))
    assert np.abs(scores).max() < limit, f"{np.abs(scores).max():.1f} standard deviations"


def assert_rate(flags, probability, axis=None):
    """Independent flags are set with this probability, in every slice along `axis`."""
    counts = np.sum(flags, axis)
    binomial = stats.binom(np.size(flags) // np.size(counts), probability)
    tail = np.minimum(binomial.cdf(counts), binomial.sf(counts - 1))
    assert tail.min() > SIGNIFICANCE_LEVEL / 2 / np.size(counts), (
        f"{np.mean(flags, axis)} is not {probability}"
    )


def assert_uniform(values, size):
    counts = np.bincount(np.ravel(values), minlength=size)
    assert len(counts) == size
    assert size == 1 or stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL, counts


def assert_same_categories(actual, expected):
    """Two samples of rows, each row one outcome, have the same distribution."""
    both = np.concatenate([actual, expected]).reshape(len(actual) + len(expected), -1)
    _, label, total = np.unique(both, axis=0, return_inverse=True, return_counts=True)
    label = np.where(total[label] < _MIN_CATEGORY_COUNT, len(total), label)
    table = np.stack(
        [np.bincount(x, minlength=len(total) + 1) for x in np.split(label, [len(actual)])]
    )
    assert stats.chi2_contingency(table[:, table.any(0)]).pvalue > SIGNIFICANCE_LEVEL


def assert_same_values(actual, expected):
    assert (
        stats.ks_2samp(np.ravel(actual), np.ravel(expected), method="asymp").pvalue
        > SIGNIFICANCE_LEVEL
    )


def assert_same_means(actual, expected):
    """Column by column, for two samples with equal row counts. Rows may be paired."""
    differences = np.asarray(actual, float) - expected
    error = np.maximum(differences.std(0, ddof=1) / np.sqrt(len(differences)), 1e-12)
    limit = stats.t.isf(SIGNIFICANCE_LEVEL / 2 / error.size, len(differences) - 1)
    scores = differences.mean(0) / error
    assert np.abs(scores).max() < limit, scores.round(1)


def assert_uncorrelated(first, second):
    first, second = (np.ravel(x).astype(float) for x in (first, second))
    assert_normal_scores(np.corrcoef(first, second)[0, 1] * np.sqrt(first.size))
