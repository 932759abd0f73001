import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.distributions.hyperparameters import MIRRORED
from jaxevo.distributions.pair_statistics import compute_pair_statistics, update_sigma

INF = np.inf


def compute_statistics(positive, negative, centre):
    return compute_pair_statistics(*map(jnp.float32, (positive, negative, centre)), jnp.float32)


@pytest.mark.parametrize("unit", [1, 1e-30, 3e37])
def test_statistics_are_in_units_of_the_slopes(unit):
    stats = compute_statistics(*(unit * np.array(x) for x in ([7, -1], [-7, 1], [-1.25])))
    np.testing.assert_allclose(stats.slopes, [1.4, -0.2], rtol=1e-5)
    np.testing.assert_allclose(stats.curvatures, [0.5], rtol=1e-5)


def test_a_failure_is_a_slope_away_from_it_and_two_are_none():
    stats = compute_statistics([INF, 1, INF, 3], [1, INF, INF, 1], [1, 1])
    assert stats.slopes.tolist() == [1, -1, 0, 2]
    assert stats.curvatures.tolist() == [MIRRORED.max_curvature] * 2
    assert stats.tie_fraction == 0


@pytest.mark.parametrize(
    ("positive", "negative", "sign"),
    [([1, 1], [1, 1], 1), ([2, 0], [0, 2], 1), ([9, 8], [8, 9], -1), ([INF] * 2, [INF] * 2, -1)],
    ids=["ties", "linear", "curved", "failed"],
)
def test_sigma_moves_towards_the_target_curvature(positive, negative, sign):
    stats = compute_statistics(positive, negative, [1])
    assert np.sign(update_sigma(jnp.float32(0.1), stats, jnp.float32(50), True) - 0.1) == sign
