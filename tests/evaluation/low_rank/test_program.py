import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxevo.core.low_rank import LowRankArray, materialize_array
from jaxevo.evaluation.low_rank import trace_low_rank
from tests.evaluation.low_rank.comparison import (
    MEMBER_COUNT,
    assert_matches_dense,
    sample_members,
    sample_normal,
    trace_members,
    walk_equations,
)


def describe_member(*shape):
    """The shapes of one member of rank 1."""
    shapes = shape, (*shape[:-1], 1), (1, shape[-1])
    return LowRankArray(*(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))


def test_traced_once_from_shapes_and_called_eagerly_or_mapped():
    members, x, calls = sample_members((5, 6)), sample_normal(MEMBER_COUNT, 2, 5), []
    first = LowRankArray(members.base, members.left[0], members.right[0])

    def apply_layer(arrays, args):
        calls.append(None)
        return {"y": args["x"] @ arrays[0] * arrays[1]}

    program = trace_low_rank(apply_layer, [describe_member(5, 6), np.float32(0)], {"x": x[0]})

    def evaluate_member(inputs):
        left, x = inputs
        return program([LowRankArray(first.base, left, first.right), np.float32(2)], {"x": x})["y"]

    expected = 2 * x @ (first.base + members.left @ first.right)
    np.testing.assert_allclose(evaluate_member((first.left, x[0])), expected[0], atol=1e-5)
    actual = jax.jit(lambda *x: lax.map(evaluate_member, x, batch_size=4))(members.left, x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (len(calls), program.materialized) == (1, (False, False))


def test_function_may_close_over_tracers_and_take_keys():
    def evaluate_member(member, x, key):
        def apply_layer(arrays, key):
            return (x + jax.random.uniform(key, x.shape)) @ arrays[0]

        actual = trace_low_rank(apply_layer, [member], key)([member], key)
        return actual, apply_layer([materialize_array(member)], key)

    evaluate = jax.jit(jax.vmap(evaluate_member, (LowRankArray(None, 0, 0), 0, None)))
    results = evaluate(sample_members((5, 6)), sample_normal(MEMBER_COUNT, 5), jax.random.key(0))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_callbacks_run(capsys):
    def apply_layer(arrays, x):
        y = x @ arrays[0]
        jax.debug.print("shape {}", len(y))
        return jax.pure_callback(np.sin, jax.typeof(y), y, vmap_method="expand_dims")

    assert_matches_dense(apply_layer, [sample_members((5, 6))], sample_normal(5))
    jax.effects_barrier()
    assert capsys.readouterr().out == "shape 6\n" * 2


def test_members_share_one_product_with_each_base():
    def apply_layers(arrays, x):
        return jax.vmap(lambda x: arrays[1] @ x)(jnp.tanh(x @ arrays[0])) @ arrays[2].T

    arrays = [sample_members(shape) for shape in [(5, 6), (7, 6), (4, 7)]]
    _, traced = trace_members(apply_layers, arrays, sample_normal(2, 5))
    products = [e for e in walk_equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert [e.params["dimension_numbers"][1] for e in products] == [((), ())] * 3


@pytest.mark.parametrize("is_scanned", [False, True])
def test_member_bytes_count_live_activations_and_fallbacks(is_scanned):
    def estimate_bytes(prepare, layer_count):
        def apply_layers(arrays, x):
            def apply_layer(x, w):
                return jnp.tanh(x @ prepare(w)), None

            if is_scanned:
                return lax.scan(apply_layer, x, arrays[0])[0]
            for index in range(layer_count):
                x, _ = apply_layer(x, arrays[0][index])
            return x

        arrays, x = [describe_member(layer_count, 512, 512)], np.zeros((8, 512), np.float32)
        return trace_low_rank(apply_layers, arrays, x).member_bytes

    activation_bytes, matrix_bytes = 8 * 512 * 4, 512 * 512 * 4
    assert estimate_bytes(jnp.transpose, 8) < 1.5 * estimate_bytes(jnp.transpose, 2)
    assert activation_bytes <= estimate_bytes(jnp.transpose, 4) <= 6 * activation_bytes
    assert matrix_bytes <= estimate_bytes(jnp.sin, 4) <= 3 * matrix_bytes
