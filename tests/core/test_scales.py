import jax
import numpy as np
import pytest

import jaxevo

SAMPLES = np.array([0.5, -1.5, 0.1, 1.0, -0.8, 2.0])
RMS = np.sqrt(np.mean(SAMPLES**2))


@jax.jit
def compute_scale(start, lower, upper):
    return jaxevo.published(4, lower=lower, upper=upper).init(0, start).constants.space.scale


@pytest.mark.parametrize(
    ("start", "lower", "upper", "expected"),
    [
        (SAMPLES, -np.inf, np.inf, RMS),
        (1e-30 * SAMPLES, -np.inf, np.inf, 1e-30 * RMS),
        (1e30 * SAMPLES, -np.inf, np.inf, 1e30 * RMS),
        ([1e9, -1e3, 1e-2, 1e-5, 0, 1], -np.inf, np.inf, [1e9, 1e3, 1e-2, 1e-5, 10, 1]),
        ([6, 6, 6, 6, 6, 1e-3], -np.inf, np.inf, [30**0.5] * 5 + [1e-3]),
        (SAMPLES, -10, 10, 4),
        (SAMPLES, -1e12, 1e12, RMS),
        (0, 1e12, np.inf, 1e12),
        (0, 1e-12, np.inf, 1),
        (SAMPLES, 2, 2, 0),
    ],
)
def test_default_scale(start, lower, upper, expected):
    arguments = (np.broadcast_to(np.float32(each), 6) for each in (start, lower, upper))
    np.testing.assert_allclose(compute_scale(*arguments), expected, rtol=1e-4)


def test_program_for_default_scales_does_not_reduce_each_leaf():
    def count_reductions(leaf_count):
        params = [np.ones(1 + index, np.float32) for index in range(leaf_count)]
        program = jax.jit(jaxevo.published(4).init).trace(0, params)
        return str(program.jaxpr).count("reduce_")

    assert count_reductions(30) == count_reductions(3)
