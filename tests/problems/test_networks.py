import jax
import numpy as np
import pytest

from jaxevo.problems import cnn, init_cnn, init_mlp, mlp


def randomize_params(initialise):
    """Weights of the right shapes, with biases that are not zero."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(initialise, jax.random.key(0))
    return jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(leaf.dtype), shapes)


def test_mlp_matches_numpy():
    first, last = params = randomize_params(lambda key: init_mlp(key, (3, 5, 2)))
    x = np.random.default_rng(1).normal(size=(4, 3))
    expected = np.maximum(x @ first["weight"] + first["bias"], 0) @ last["weight"] + last["bias"]
    np.testing.assert_allclose(jax.jit(mlp)(params, x), expected, atol=1e-5)


def test_cnn_matches_numpy():
    params = randomize_params(lambda key: init_cnn(key, (7, 8, 3), 2, channels=(4,)))
    (layer,), (head,) = params["convolutions"], params["head"]
    x = np.random.default_rng(1).normal(size=(5, 7, 8, 3))
    windows = np.lib.stride_tricks.sliding_window_view(x, (4, 4), axis=(1, 2))[:, ::2, ::2]
    hidden = np.maximum(np.einsum("nhwcij,ijco->nhwo", windows, layer["weight"]) + layer["bias"], 0)
    expected = hidden.reshape(5, -1) @ head["weight"] + head["bias"]
    np.testing.assert_allclose(jax.jit(cnn)(params, x), expected, atol=1e-4)


def test_starting_weights_preserve_the_input_variance():
    (layer,) = init_mlp(jax.random.key(0), (400, 50))
    assert float(layer["weight"].std()) == pytest.approx(1 / 20, rel=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_weights_decide_the_dtype(dtype, float64):
    def run(key):
        return cnn(init_cnn(key, (12, 12, 1), 3, dtype=dtype), np.ones((2, 12, 12, 1), np.float32))

    assert jax.eval_shape(run, jax.random.key(0)).dtype == dtype


def test_impossible_networks_are_refused():
    with pytest.raises(ValueError, match="size"):
        init_mlp(jax.random.key(0), (3, 0, 2))
    with pytest.raises(ValueError, match="colours last"):
        init_cnn(jax.random.key(0), (3, 28, 28), 10)
