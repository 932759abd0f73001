import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.evaluation.low_rank.comparison import (
    MEMBER_COUNT,
    assert_matches_dense,
    get_output_shapes,
    sample_members,
    sample_normal,
    walk_equations,
)

X = sample_normal(2, 5)


def apply_layer(w, x):
    return jnp.tanh(x @ w) @ w.T


@jax.custom_jvp
def apply_with_custom_jvp(w, x):
    return apply_layer(w, x)


@jax.custom_vjp
def apply_with_custom_vjp(w, x):
    return apply_layer(w, x)


apply_with_custom_jvp.defjvp(lambda primals, tangents: (apply_layer(*primals), 3 * tangents[1]))
apply_with_custom_vjp.defvjp(lambda w, x: (apply_layer(w, x), w), lambda w, g: (None, g @ w @ w.T))
CALLS = [jax.jit(apply_layer), jax.checkpoint(apply_layer)]
CALLS += [apply_with_custom_jvp, apply_with_custom_vjp]


def test_calls_and_their_gradients():
    def apply_calls(arrays, x):
        w = jax.jit(jnp.transpose)(arrays[0])
        return [jax.value_and_grad(lambda x, f=f: f(w, x).sum())(x) for f in CALLS]

    assert_matches_dense(apply_calls, [sample_members((6, 5))], X)


def test_gradient_through_a_scan_and_a_convolution():
    def compute_loss(x, stack, kernel):
        x = lax.scan(lambda x, w: (apply_layer(w, x), None), x, stack)[0]
        return jnp.sin(lax.conv(x[None], kernel, (2,), "SAME")).sum()

    arrays = [sample_members((3, 5, 6)), sample_members((7, 2, 4), split=1)]
    assert_matches_dense(lambda arrays, x: jax.grad(compute_loss)(x, *arrays), arrays, X)


def test_gradient_step_on_the_weights_through_a_scan():
    def compute_loss(stack, x):
        return lax.scan(lambda x, w: (apply_layer(w, x), None), x, stack)[0].sum()

    def adapt_weights(arrays, x):
        return compute_loss(arrays[0] - 0.1 * jax.grad(compute_loss)(arrays[0], x), x)

    assert_matches_dense(adapt_weights, [sample_members((3, 5, 6))], X, [0])


@pytest.mark.parametrize(("rank", "split", "reverse"), [(1, 2, False), (2, 1, True)])
def test_scan_over_constants_stacks_and_carried_weights(rank, split, reverse):
    def apply_layers(arrays, x):
        constant, carried, stack, biases = arrays

        def apply_step(carry, layer):
            (w, x), (weight, bias) = carry, layer
            x = apply_layer(weight, apply_layer(w, apply_layer(constant, x))) + bias.reshape(2, 5)
            return (w, x), x

        layers = stack, biases
        (w, x), outputs = lax.scan(apply_step, (carried, x), layers, reverse=reverse, unroll=2)
        return apply_layer(w, x), outputs

    arrays = [sample_members((5, 6), rank), sample_members((5, 7), rank)]
    arrays += [sample_members((3, 5, 4), rank, split), sample_members((3, 10), rank)]
    assert_matches_dense(apply_layers, arrays, X)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_weights_carried_through_a_call(wrap):
    step = wrap(lambda w, count, x: (w, count + 1, apply_layer(w, x)))

    def apply_loops(arrays, x):
        carry = lax.scan(lambda carry, _: (step(*carry), None), (arrays[0], 0, x), length=2)[0]
        w, _, x = lax.while_loop(lambda carry: carry[1] < 4, lambda carry: step(*carry), carry)
        return x @ w

    assert_matches_dense(apply_loops, [sample_members((5, 6))], X)


def test_fallbacks_in_a_scan_build_one_layer_or_precede_the_loop():
    def apply_layers(arrays, x):
        constant, stack = arrays

        def apply_step(x, w):
            return apply_layer(jnp.sin(w), apply_layer(jnp.sin(constant), x)), None

        return lax.scan(apply_step, x, stack)[0]

    arrays = [sample_members((5, 6)), sample_members((3, 5, 4))]
    jaxpr = assert_matches_dense(apply_layers, arrays, X, [0, 1])
    assert not {(MEMBER_COUNT, 3, 5, 4), (3, MEMBER_COUNT, 5, 4)} & {*get_output_shapes(jaxpr)}
    body = next(e for e in walk_equations(jaxpr) if e.primitive.name == "scan").params["jaxpr"]
    sums = [e.outvars[0].aval.shape for e in walk_equations(body) if e.primitive.name == "add"]
    assert sums == [(MEMBER_COUNT, 5, 4)]


def test_weights_that_a_loop_changes_fall_back():
    def decay_weights(arrays, x):
        scanned = lax.scan(lambda w, _: (w / 2, x @ w), arrays[0], length=2)
        return scanned, lax.while_loop(lambda w: w.max() > 0.1, lambda w: w / 2, arrays[1])

    assert_matches_dense(decay_weights, [sample_members((5, 6))] * 2, X, [0, 1])


def test_generation_loop_whose_control_flow_depends_on_the_member():
    def generate_tokens(arrays, token):
        table, w = arrays

        def is_running(carry):
            return (carry[0] < 6) & ((table[carry[1]] @ w)[0] < 0.5)

        def append_token(carry):
            count, token = carry
            x = table[token]
            x = lax.cond(x[0] > 0, apply_layer, lambda w, x: -x, w, x)
            x = lax.switch(token % 3, [lambda: x, lambda: apply_layer(w, x), lambda: x * 2])
            return count + 1, jnp.argmax(table @ x)

        return lax.while_loop(is_running, append_token, (0, token))

    arrays = [sample_members((9, 5)), sample_members((5, 6))]
    assert_matches_dense(generate_tokens, arrays, np.int32(1))


def test_only_the_taken_branch_runs_and_it_may_return_keys(capsys):
    def apply_branch(arrays, args):
        def create_branch(index):
            jax.debug.print(f"branch {index}")
            return apply_layer(arrays[0], X) * index, jax.random.key(index)

        y, key = lax.switch(args, [lambda i=i: create_branch(i) for i in range(3)])
        return y, jax.random.key_data(key)

    assert_matches_dense(apply_branch, [sample_members((5, 6))], np.int32(7))
    jax.effects_barrier()
    assert capsys.readouterr().out == "branch 2\n" * 2


def test_platform_dependent_branches():
    def apply_branch(arrays, x):
        return lax.platform_dependent(arrays[0], x, cpu=apply_layer, default=lambda w, x: x)

    assert_matches_dense(apply_branch, [sample_members((5, 6))], X)
