import jax
import numpy as np
from scipy import stats

from jaxevo.distributions import gradient_estimation


def test_direction_weights_offsets_by_standardized_ranks_and_ignores_failures():
    mean, *rows = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
    rows, scores = np.array(rows), np.float32([3, np.inf, -1, 3, 100, 0, np.inf, 2])
    estimate = jax.jit(gradient_estimation.estimate_descent_direction)
    direction = estimate(scores, mean, [rows[:4], rows[4:]])
    is_valid = np.isfinite(scores)
    weights = stats.zscore(stats.rankdata(scores[is_valid]))  # Ties get their average rank.
    np.testing.assert_allclose(direction, weights @ (rows - mean)[is_valid], atol=1e-5)


def test_block_scales_match_the_documented_equations():
    direction = np.random.default_rng(0).normal(size=300) * np.repeat([1, 1, 2], [128, 128, 44])
    energy = np.array([np.sum(x**2) for x in np.split(direction, [128, 256])])
    count, scales = np.array([128, 128, 44]), np.float32([0.5, 1, 0.5])
    excess = (300 * energy / energy.sum() - count) / np.sqrt(2 * count)
    sums = jax.jit(gradient_estimation.sum_blocks)(
        np.float32(direction), np.zeros(300, np.float32), np.ones(300, np.float32)
    )
    actual = jax.jit(gradient_estimation.update_block_scales)(scales, sums, 0.0)
    expected = np.clip(scales * np.exp(0.05 * (0.1 - excess)), 0.1, 1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_agreement_and_trend_match_the_documented_equations():
    direction, velocity = np.random.default_rng(0).normal(1, 1, (2, 300)).astype(np.float32)
    sums = jax.jit(gradient_estimation.sum_blocks)(
        direction, 3 * velocity, np.ones(300, np.float32)
    )
    agreement, trend = gradient_estimation.compare_with_velocity(sums, 300)
    norms = np.linalg.norm([direction, 3 * velocity], axis=1)
    expected_agreement = 300**0.5 * (direction @ (3 * velocity)) / norms.prod()
    np.testing.assert_allclose(agreement, expected_agreement, rtol=1e-5)
    np.testing.assert_allclose(trend, 0.75 * norms[0] / norms[1], rtol=1e-5)
