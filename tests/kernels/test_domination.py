"""Non-dominated sorting agrees with moocore's, in all three of its forms."""

import jax
import moocore
import numpy as np
import pytest

from jaxevo.kernels.domination import compute_fronts

compute_fronts = jax.jit(compute_fronts)


@pytest.mark.parametrize("shape", [(50, 2), (50, 10), (700, 2), (1100, 3)])
def test_fronts_equal_those_of_moocore(shape):
    generator = np.random.default_rng(0)
    for correlation in (-0.4, 0, 5):
        points = generator.normal(size=shape)
        points = (points + correlation * points.sum(1, keepdims=True)).astype(np.float32)
        points = np.unique(points.round(1) + 0, axis=0)  # distinct rows, with ties in each column
        failed = np.full((shape[0] - len(points), shape[1]), np.inf, np.float32)
        failed[::2, 0] = -1e9
        ranks = moocore.pareto_rank(points)
        expected = np.concatenate([ranks - ranks.min(), np.full(len(failed), shape[0])])
        order = generator.permutation(shape[0])
        fronts = compute_fronts(np.concatenate([points, failed])[order])
        np.testing.assert_array_equal(fronts, expected[order])


@pytest.mark.parametrize("shape", [(50, 2), (700, 2), (1100, 3)])
def test_each_later_copy_of_a_row_is_in_a_later_front(shape):
    points = np.zeros(shape, np.float32)
    points[::2] = -0.0
    np.testing.assert_array_equal(compute_fronts(points), np.arange(shape[0]))
