import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo import operators
from tests import laws
from tests.operators.cases import create_context, sample_crossover


@pytest.mark.parametrize(
    ("size", "genes", "count", "p_crossover"),
    [(5, 33, 4_000, 0.8), (64, 131, 200, 0.3), (3_000, 37, 10, 0.8), (5, 10_007, 100, 1.0)],
)
def test_a_pair_swaps_each_gene_with_probability_one_half(size, genes, count, p_crossover):
    rows = np.arange(size * genes, dtype=np.float32).reshape(size, genes)
    crossing = operators.crossing_count(size)
    context = create_context(np.zeros(size), crossing)
    children = sample_crossover(operators.uniform_crossover(p_crossover), rows, context, count)

    swaps = children != rows
    np.testing.assert_array_equal(children, np.where(swaps, rows[context.mate], rows))
    np.testing.assert_array_equal(swaps, swaps[:, context.mate])  # so no gene is lost
    assert not swaps[:, crossing:].any()

    masks = swaps[:, :crossing:2]
    laws.assert_rate(masks.any(2), p_crossover)
    laws.assert_rate(masks.any(2), p_crossover, axis=0)
    decisions = masks[masks.any(2)]
    for axis in (None, 0, 1):
        laws.assert_rate(decisions, 0.5, axis)
    for lag in (1, 2, 8, 32):
        laws.assert_rate(decisions[:, lag:] == decisions[:, :-lag], 0.5)
        laws.assert_rate(decisions[lag:] == decisions[:-lag], 0.5)


def test_one_gene_is_swapped_half_of_the_times_that_a_pair_crosses():
    rows = np.arange(4, dtype=np.float32)[:, None]
    children = sample_crossover(
        operators.uniform_crossover(), rows, create_context(np.zeros(4), 2), 10_000
    )
    laws.assert_rate(children[:, 0] == 1, 0.4)


def test_without_crossover_children_are_copies():
    rows = np.arange(40, dtype=np.float32).reshape(8, 5)
    children = sample_crossover(
        operators.uniform_crossover(0), rows, create_context(np.zeros(8), 4), 100
    )
    assert np.all(children == rows)


def test_a_function_gets_the_better_mate_first_and_one_key_for_the_pair():
    def tag_children(key, better, worse):
        draw = jax.random.uniform(key)
        return jnp.stack([better[0], 1.0, draw]), jnp.stack([worse[0], 2.0, draw])

    rows = np.arange(24, dtype=np.float32).reshape(8, 3)
    context = create_context([1, 0, 0, np.inf, 3, 3, 0, 0], 6)
    children = sample_crossover(operators.crossover_from(tag_children), rows, context, 1)[0]
    np.testing.assert_array_equal(children[:, 0], rows[:, 0])
    np.testing.assert_array_equal(children[:4, 1], [2, 1, 1, 2])
    assert sorted(children[4:6, 1]) == [1, 2]
    np.testing.assert_array_equal(children[:6:2, 2], children[1:6:2, 2])
    assert len(set(children[:6, 2])) == 3
