"""A front is cut as by moocore's exact contributions: equally, or to nearly the same volume."""

import jax
import moocore
import numpy as np
import pytest

from jaxevo.kernels.contributions import normalize_objectives, truncate_front

truncate_front = jax.jit(truncate_front)
KEY = jax.random.key(0)


def sample_sphere(count, objective_count):
    points = abs(np.random.default_rng(1).normal(size=(count, objective_count)))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return ((points - points.min(0)) / np.ptp(points, axis=0)).astype(np.float32)


def compute_volume(points):
    return moocore.hypervolume(points, ref=np.full(points.shape[1], 1.1))


def remove_one_at_a_time(points, count):
    kept = np.arange(len(points))
    while len(kept) > count:
        contributions = moocore.hv_contributions(points[kept], ref=np.full(points.shape[1], 1.1))
        contributions[points[kept].argmin(0)] = np.inf
        kept = np.delete(kept, contributions.argmin())
    return kept


@pytest.mark.parametrize("count", [2, 17, 59, 60, 70])
def test_two_objectives_equal_the_exact_greedy_removal(count):
    points = sample_sphere(60, 2)
    others = np.float32([[np.inf, np.inf], [0.5, 7], [-3, -3]])
    is_kept = truncate_front(KEY, np.concatenate([others, points]), np.arange(63) >= 3, count)
    np.testing.assert_array_equal(np.flatnonzero(is_kept) - 3, remove_one_at_a_time(points, count))


@pytest.mark.parametrize(("size", "objective_count"), [(120, 3), (80, 5), (600, 3)])
def test_rays_lose_little_more_than_the_exact_greedy_removal(size, objective_count):
    points, count = sample_sphere(size, objective_count), size // 2
    is_kept = np.asarray(truncate_front(KEY, points, np.ones(size, bool), count))
    assert is_kept.sum() == count
    assert is_kept[points.argmin(0)].all()
    exact, arbitrary = points[remove_one_at_a_time(points, count)], points[:count]
    best, own, worst = map(compute_volume, (exact, points[is_kept], arbitrary))
    assert best - own < 0.25 * (best - worst)


def test_one_outlier_does_not_set_the_range():
    points = sample_sphere(120, 3)
    points[0] = -1e-6, -1e-6, 1e6
    normalized = normalize_objectives(points, np.ones(120, bool))
    assert np.ptp(normalized[1:], axis=0).min() > 0.3


def test_the_largest_floats_do_not_overflow():
    points = np.float32([[-3e38, 3e38], [0, 0], [3e38, -3e38]])
    normalized = normalize_objectives(points, np.ones(3, bool))
    np.testing.assert_allclose(normalized, [[0, 1], [0.5, 0.5], [1, 0]], atol=1e-6)


def test_points_that_widen_a_collapsed_objective_all_remain():
    angles = np.linspace(0, np.pi / 2, 112)
    flat = np.stack([np.cos(angles), np.sin(angles), np.full(112, 1e-20)], 1)
    flat[0, 2] = 0
    angles = np.linspace(0.3, 1.5, 8)
    raised = np.stack([np.cos(angles) * 0.6, np.cos(angles) * 0.8, np.sin(angles)], 1)
    points = np.concatenate([raised, flat]).astype(np.float32)
    assert truncate_front(KEY, points, np.ones(120, bool), 60)[:8].all()
