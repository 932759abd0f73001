"""Both forms of each routine agree with NumPy: the pairwise one, and the general one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

from jaxevo.kernels import ranking

pytestmark = pytest.mark.parametrize(
    ("size", "branch"), [(7, "cpu"), (1001, "cpu"), (1001, "default"), (8195, "default")]
)


@pytest.fixture(autouse=True)
def select_branch(monkeypatch, branch):
    """An accelerator's branch is ordinary JAX, so a CPU can run it."""
    monkeypatch.setattr(
        lax, "platform_dependent", lambda *args, **branches: branches[branch](*args)
    )


def jit_uncached(function):
    return jax.jit(lambda *args: function(*args))


def sample_edge_cases(rng, size):
    values = np.round(rng.normal(size=size), 1).astype(np.float32)  # with ties, and both zeros
    values[rng.random(size) < 0.2] = np.inf
    return values


def test_rank_is_that_of_a_stable_sort(size):
    values = sample_edge_cases(np.random.default_rng(0), size)
    expected = np.argsort(np.argsort(values, kind="stable"))
    np.testing.assert_array_equal(jit_uncached(ranking.compute_ranks)(values), expected)


def test_centered_ranks_average_ties_and_ignore_infinite_values(size):
    values = sample_edge_cases(np.random.default_rng(0), size)
    is_finite, expected = np.isfinite(values), np.zeros(size)
    expected[is_finite] = 2 * stats.rankdata(values[is_finite]) - is_finite.sum() - 1
    np.testing.assert_array_equal(jit_uncached(ranking.compute_centered_ranks)(values), expected)


def test_the_lowest_are_negative_and_the_others_are_indexed(size):
    values = sample_edge_cases(np.random.default_rng(1), size)
    index_unselected = jit_uncached(ranking.index_unselected)
    order = np.argsort(values, kind="stable")
    for count in (1, size // 3, size - 1):
        pool_indices = np.asarray(index_unselected(values, jnp.int32(count)))
        assert (pool_indices[order[:count]] < 0).all()
        np.testing.assert_array_equal(np.sort(pool_indices[order[count:]]), np.arange(size - count))


def test_running_counts_are_cumulative_sums(size):
    flags = np.stack([np.random.default_rng(2).random(size) < 0.3, np.ones(size, bool)])
    np.testing.assert_array_equal(
        jit_uncached(ranking.compute_running_counts)(*flags), flags.cumsum(1)
    )


def test_each_group_has_one_maximum(size):
    rng = np.random.default_rng(3)
    values, group = sample_edge_cases(rng, size), rng.integers(-1, size // 3, size, np.int32)
    ties, expected = rng.permutation(size).astype(np.int32), np.zeros(size, bool)
    expected[list({group[i]: i for i in np.lexsort((ties, values))}.values())] = True
    expected[group < 0] = False
    np.testing.assert_array_equal(
        jit_uncached(ranking.find_group_maxima)(values, group, ties), expected
    )


def test_look_up_is_a_dictionary(size):
    rng = np.random.default_rng(4)
    labels = np.where(rng.random(size) < 0.5, rng.permutation(size), -1).astype(np.int32)
    queries, values = rng.integers(0, size, (2, size), np.int32)
    table = dict(zip(labels, values, strict=True))
    actual = jit_uncached(ranking.look_up_values)(queries, labels, values)
    np.testing.assert_array_equal(actual, [table.get(label, 0) for label in queries])
