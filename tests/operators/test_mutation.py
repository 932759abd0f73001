import jax
import numpy as np
import pytest
from scipy import stats

from jaxevo import operators
from tests import laws, reference
from tests.operators.cases import create_context, sample_mutation

INITIAL_VALUE = np.float32(0.123456)


@pytest.mark.parametrize(
    ("size", "genes", "count", "p_mutation"),
    [
        (4, 1, 20_000, None),
        (5, 37, 4_000, None),
        (64, 131, 200, None),
        (3_000, 67, 10, None),
        (5, 10_007, 200, None),
        (64, 131, 200, 0.3),
        (5, 10_007, 200, 0.0005),
    ],
)
def test_each_gene_of_a_mutant_is_reset_independently(size, genes, count, p_mutation):
    crossing = operators.crossing_count(size)
    rows, context = np.full((size, genes), INITIAL_VALUE), create_context(np.zeros(size), crossing)
    children = sample_mutation(operators.reset_mutation(p_mutation), rows, context, count)
    assert np.all(children[:, :crossing] == INITIAL_VALUE)

    probability, mutants = p_mutation or min(0.2, 8 / genes), children[:, crossing:]
    resets = mutants != INITIAL_VALUE
    for axis in (None, (0, 1), (0, 2), (1, 2)):
        laws.assert_rate(resets, probability, axis)
    laws.assert_rate(resets[:, 0] & resets[:, 1], probability**2)
    if genes > 1:
        laws.assert_rate(resets[..., :-1:2] & resets[..., 1::2], probability**2)
    rng = np.random.default_rng(0)
    for counts, cells in ((resets.sum(2).ravel(), genes), (resets.sum((1, 2)), resets[0].size)):
        laws.assert_same_values(counts, rng.binomial(cells, probability, 100_000))

    assert stats.kstest(mutants[resets], stats.norm(-1, 1).cdf).pvalue > laws.SIGNIFICANCE_LEVEL
    both = resets[:, 0] & resets[:, 1]
    assert np.mean(mutants[:, 0][both] == mutants[:, 1][both]) < 0.01 if both.any() else genes > 999


@pytest.mark.parametrize(("p_mutation", "changed"), [(0, False), (1, True)])
def test_p_mutation_of_0_and_1(p_mutation, changed):
    rows, context = np.full((5, 33), INITIAL_VALUE), create_context(np.zeros(5), 2)
    children = sample_mutation(operators.reset_mutation(p_mutation), rows, context, 100)
    assert np.all((children[:, 2:] != INITIAL_VALUE) == changed)


@pytest.mark.parametrize("p_mutation", [None, 0.2], ids=["sparse", "dense"])
@pytest.mark.parametrize("reset", [None, "normal", "uniform"])
def test_reset_genes_have_the_distribution_of_line_19_under_each_kind_of_bound(reset, p_mutation):
    lower = np.array([-np.inf, -0.5, -np.inf, -3, 0.1, -0.25, INITIAL_VALUE])
    upper = np.array([np.inf, np.inf, 0.25, 5, 0.4, 2, INITIAL_VALUE])
    rows, context = np.full((8, 7), INITIAL_VALUE), create_context(np.zeros(8), 0, 1, lower, upper)
    children = sample_mutation(operators.reset_mutation(p_mutation, reset), rows, context, 2_500)
    assert np.all((children >= context.lower) & (children <= context.upper))
    rng = np.random.default_rng(0)
    for gene in range(6):
        values = children[..., gene][children[..., gene] != INITIAL_VALUE]
        expected = [reference.sample_gene(rng, reset, lower[gene], upper[gene]) for _ in values]
        laws.assert_same_values(values, expected)


def test_gaussian_steps_follow_each_genes_scale():
    scale = np.array([0.01, 1, 30])
    rows, context = np.ones((5, 3), np.float32), create_context(np.zeros(5), 2, scale)
    children = sample_mutation(operators.gaussian_mutation(0.5), rows, context, 5_000)
    assert np.all(children[:, :2] == 1)
    noise = ((children[:, 2:] - 1) / (0.5 * scale)).reshape(len(children), -1)
    assert stats.kstest(noise.ravel(), "norm").pvalue > laws.SIGNIFICANCE_LEVEL
    laws.assert_normal_scores(np.corrcoef(noise.T)[np.triu_indices(9, 1)] * np.sqrt(len(noise)))


def test_a_function_gets_a_key_for_each_member_and_is_clipped():
    mutation = operators.mutation_from(lambda key, genes: genes + jax.random.normal(key, (2,)))
    context = create_context(np.zeros(8), 4, upper=[np.inf, -0.0])
    children = sample_mutation(mutation, np.zeros((8, 2), np.float32), context, 10)
    assert len(np.unique(children[:, 4:, 0])) == 40
    assert children[..., 1].max() == 0
