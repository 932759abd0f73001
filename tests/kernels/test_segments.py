import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.kernels.segments import expand_segments, reduce_segments, split_segments


@pytest.mark.parametrize("sizes", [[7], [1, 1], [1, 100, 9, 10, 11, 1], [3] * 16 + [5, 3]])
def test_segment_operations_match_numpy(sizes):
    values = np.random.default_rng(0).integers(1, 100, sum(sizes)).astype(np.float32)
    expected = np.split(values, np.cumsum(sizes)[:-1])

    @jax.jit
    def compute_results(values):
        sums, maxima = (reduce_segments(each, values, sizes) for each in (jnp.sum, jnp.max))
        return sums, expand_segments(maxima, sizes), split_segments(values[None], sizes)

    sums, maxima, segments = compute_results(values)
    np.testing.assert_array_equal(sums, [*map(np.sum, expected)])
    np.testing.assert_array_equal(maxima, np.repeat([*map(np.max, expected)], sizes))
    assert [segment.tolist() for segment in segments] == [[each.tolist()] for each in expected]
