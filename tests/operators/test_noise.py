import jax
import numpy as np
import pytest

from jaxevo.operators import Context, Outcome, noise


@jax.jit
def detect_noise(old_scores, new_scores):
    context = Context(old_scores, None, None, None)
    outcome = Outcome(None, None, new_scores, None, None, np.float32([0]), None, context)
    return noise.has_best_changed(outcome), noise.have_parents_changed(outcome)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("relative_change", "expected"), [(0, False), (3e-6, False), (1e-3, True)])
def test_float32_rounding_error_is_not_noise(dtype, relative_change, expected):
    old_scores = np.array([-3e-8, 2, 5, 7e9, np.inf], dtype)
    with jax.enable_x64(dtype == np.float64), jax.debug_nans(True):
        detected = detect_noise(old_scores, np.tile(old_scores * dtype(1 + relative_change), 2))
    assert list(detected) == [expected, expected]
