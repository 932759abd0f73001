import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.kernels.packing import pack_tree, unpack_tree


def test_unpacking_restores_every_dtype_and_shape(float64):
    tree = {
        "words": [np.float32([[np.nan, -0.0], [np.inf, 1e-45]]), np.int32(-1), np.uint32([7])],
        "flags": np.array([True, False]),
        "empty": np.zeros((0, 3), np.float32),
        "others": [jnp.bfloat16(1.5), np.float64(0.1), np.int64(2**40), np.complex64(1j)],
        "key": jax.random.key(0),
    }
    packed = jax.jit(pack_tree)(tree)
    assert len(packed.vectors) == 6
    restored = jax.jit(unpack_tree)(packed)
    assert restored.pop("key") == tree.pop("key")
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, tree)
    for actual, expected in zip(*map(jax.tree.leaves, (restored, tree)), strict=True):
        assert actual.tobytes() == expected.tobytes()


def test_stacked_rows_unpack_to_columns_on_the_host():
    columns = {"a": np.float32([1, 2, 3]), "b": np.int32([[-1, 2]] * 3), "c": np.arange(3) > 0}
    restored = unpack_tree(jax.device_get(jax.vmap(pack_tree)(columns)))
    chex.assert_trees_all_equal(restored, columns, strict=True)
