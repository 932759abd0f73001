import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.kernels import population, random


@pytest.mark.parametrize(
    ("shape", "dtype", "has_point"),
    [
        ((4, 1), jnp.float32, False),
        ((5, 1003), jnp.float32, False),  # stacks and a tail
        ((64, 70_001), jnp.float32, False),  # blocks and a tail
        ((64, 70_001), jnp.bfloat16, True),
    ],
)
def test_distances_are_accurate_far_from_the_origin(shape, dtype, has_point):
    rows = (50 + np.random.default_rng(0).standard_normal((2, *shape), np.float32)).astype(dtype)
    given = rows[0, 1] if has_point else None
    point, squares = jax.jit(population.compute_squared_distances)(*rows, given)
    first, second = rows.astype(float)
    centroid = first[1] if has_point else (first + second).mean(0) / 2
    expected = [(each**2).sum(1) for each in (first - second, first - centroid, second - centroid)]
    np.testing.assert_allclose(point, centroid, rtol=1e-6)
    np.testing.assert_allclose(squares, expected, rtol=1e-3)


def test_rounding_to_bfloat16_is_unbiased_and_keeps_exact_values():
    values = np.array([1 + 2**-12, -3 - 2**-10, 0.15625, np.inf, np.nan], np.float32)
    bits = random.bits(jax.random.key(0), (100_000, values.size))
    rounded = np.asarray(
        random.round_to_bfloat16(bits, jnp.broadcast_to(values, bits.shape)), float
    )
    np.testing.assert_allclose(rounded.mean(0), values, atol=4e-5)
    assert (rounded[:, 2] == values[2]).all()


@pytest.mark.parametrize("shape", [(5, 3), (37, 9001)])
def test_sum_over_rows_includes_every_row(shape):
    rows, weights = np.ones(shape, np.float32), np.arange(shape[0], dtype=np.float32)[:, None]
    np.testing.assert_array_equal(
        population.sum_over_rows(jnp.multiply, weights, rows), weights.sum()
    )


@pytest.mark.parametrize("row_count", [1200, 1201])  # eight groups of rows, and a prime number
def test_centroid_of_many_narrow_rows_includes_every_row(row_count):
    rows = np.random.default_rng(0).random((2, row_count, 3500), np.float32)
    centroid = jax.jit(population.compute_centroid)(*rows)
    np.testing.assert_allclose(centroid, rows.mean((0, 1), dtype=float), rtol=1e-5)
