"""The step size of `covariance_mutation` grows on a slope, and does not diverge beside a wall."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import isotonic_regression

import jaxevo

pytestmark = pytest.mark.usefixtures("optimized")

GENE_COUNT = 10
TARGETS = np.random.default_rng(0).normal(size=GENE_COUNT).astype(np.float32)
OPTIMUM = np.sum((isotonic_regression(TARGETS).x - TARGETS) ** 2)


def compute_error(x):
    return jnp.sum((x - TARGETS) ** 2)


def compute_decreases(x):
    """These are all at most 0 in a narrow cone."""
    return -jnp.diff(x)


def compute_penalized_error(x):
    return compute_error(x) + 1e4 * jnp.sum(jnp.maximum(compute_decreases(x), 0) ** 2)


def compute_noisy_error(x, key):
    return compute_penalized_error(x) + 0.01 * jax.random.normal(key)


def run_search(objective, size, seed, generations=250, **options):
    optimizer, start = jaxevo.adaptive(size, scale=1.0), TARGETS[::-1]
    return jaxevo.minimize(
        objective, start, optimizer, key=seed, generations=generations, **options
    )


@pytest.mark.parametrize(
    ("objective", "constraints"),
    [
        (compute_penalized_error, None),
        (compute_noisy_error, None),
        (compute_error, compute_decreases),
    ],
    ids=["penalty", "noisy penalty", "constraints"],
)
def test_a_large_population_converges_in_a_narrow_cone(objective, constraints):
    for seed in range(3):
        result = run_search(objective, 100, seed, constraints=constraints)
        assert result.history["step_size"].max() < 1e3
        assert compute_penalized_error(result.best) == pytest.approx(OPTIMUM, 0.01)


def test_restarts_stay_near_a_narrow_cone():
    result = run_search(compute_error, None, 0, 2000, constraints=compute_decreases)
    assert result.history["restarts"][-1] > 0
    assert result.history["step_size"].max() < 1e3


def test_a_large_population_quickly_enlarges_an_understated_scale():
    result = run_search(lambda x: jnp.linalg.norm(x - 1e6), 100, 0, generations=25)
    assert result.history["step_size"].max() > 1e4
