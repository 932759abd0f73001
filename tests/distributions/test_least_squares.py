"""The multipliers' solver converges to the solution of scipy's."""

import jax
import numpy as np
import pytest
from scipy.optimize import nnls

from jaxevo.distributions.least_squares import improve_solution


@pytest.mark.parametrize("spread", [1, 0.01], ids=["independent", "nearly parallel"])
@pytest.mark.parametrize("seed", range(3))
def test_repeated_calls_reach_the_optimum(seed, spread):
    generator = np.random.default_rng(seed)
    matrix = generator.normal(size=(20, 1)) * [1, -1, 1, -1] + spread * generator.normal(
        size=(20, 4)
    )
    matrix, target = matrix / np.linalg.norm(matrix, axis=0), generator.normal(size=20)
    solution = costs = np.zeros(4)
    for _ in range(10):
        solution = jax.jit(improve_solution)(matrix, target, costs, solution)
    assert solution.min() >= 0
    residual = np.linalg.norm(target + matrix @ np.asarray(solution))
    assert residual == pytest.approx(nnls(matrix, -target)[1], 1e-4)
