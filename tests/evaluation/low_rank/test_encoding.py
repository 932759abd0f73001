import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from jaxevo.core.low_rank import LowRankArray, materialize_array
from tests.evaluation.low_rank.comparison import sample_normal


def test_factored_members_equal_decoded_members():
    shapes = {"tall": (12, 7), "wide": (2, 3, 9), "square": (5, 5), "narrow": (6, 2), "bias": (7,)}
    start = {name: sample_normal(*shape) for name, shape in shapes.items()}
    start["half"] = sample_normal(4, 5, dtype=jnp.bfloat16)
    start["complex"] = sample_normal(4, 5, dtype=np.complex64)
    encoding = jaxevo.low_rank(2)
    state = jaxevo.published(4, encoding=encoding).init(0, start)
    layout, member = state.spec.layout, state.population._replace(rows=state.population.rows[1])
    factored = jax.jit(encoding.factor_members, static_argnums=0)(layout, member)
    decoded = jax.jit(encoding.decode_members, static_argnums=0)(layout, member)
    for name, array, expected in zip(sorted(start), factored, decoded, strict=True):
        assert isinstance(array, LowRankArray) == (name in ("half", "square", "tall", "wide"))
        with jax.numpy_dtype_promotion("standard"):
            actual = jax.jit(materialize_array)(array)
        assert actual.dtype == expected.dtype
        actual, expected = np.asarray(actual, complex), np.asarray(expected, complex)
        np.testing.assert_allclose(actual, expected, atol=0.01 if name == "half" else 1e-6)
