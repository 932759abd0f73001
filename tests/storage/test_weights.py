import json
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxevo import load_weights, save_weights


class Pair(NamedTuple):
    left: jax.Array
    right: jax.Array


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my weights é.safetensors"


def assert_same(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        assert getattr(new, "dtype", None) == getattr(old, "dtype", None)
        assert np.shape(new) == np.shape(old)
        assert np.all(new == old)


@pytest.mark.parametrize(
    "params",
    [
        np.arange(3, dtype=np.float32),
        np.float32(2),
        [{"weight": np.ones((2, 3), np.float32), "bias": np.zeros(0, np.float32)}],
        {"t": (np.int32(1), [np.array([True])]), "none": None, "empty": {}, "name": "é", "n": 3},
        {1: np.ones(2, jnp.bfloat16), 2: np.ones(2, np.float16)},
        {"a/b": np.float32(1), "a": {"b": np.float32(2)}, "__metadata__": np.float32(3)},
        {"transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T},
        {"double": np.array([1 + 1e-12])},
    ],
)
def test_a_plain_pytree_round_trips(path, params):
    save_weights(path, params)
    assert_same(load_weights(path), params)
    assert_same(load_weights(path, like=params), params)
    assert list(path.parent.iterdir()) == [path]


def test_random_keys_keep_their_type(path):
    params = {"key": jax.random.key(3, impl="rbg")}
    save_weights(path, params)
    assert_same(load_weights(path), params)
    assert_same(load_weights(path, like=params), params)


def test_other_nodes_are_dicts_without_like(path):
    pair = Pair(jnp.ones(2), jnp.zeros(1))
    save_weights(path, {"pair": pair, "activation": jnp.tanh})
    assert_same(load_weights(path), {"pair": pair._asdict(), "activation": None})


def nnx_layer(seed):
    return nnx.Linear(2, 1, rngs=nnx.Rngs(seed))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "build",
    [
        lambda seed: eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed)),
        nnx_layer,
    ],
)
def test_like_restores_a_real_model(path, build):
    model, x = build(0), jnp.ones(2)
    save_weights(path, model)
    assert build(1)(x) != model(x)
    assert load_weights(path, like=build(1))(x) == model(x)


@pytest.mark.usefixtures("lenient")
def test_tied_variables_stay_tied(path):
    def create_model(first, second):
        return nnx.Sequential(first, second)

    layer, other = nnx_layer(0), nnx_layer(1)
    save_weights(path, create_model(layer, layer))
    first, second = load_weights(path, like=create_model(other, other)).layers
    assert first.kernel is second.kernel
    np.testing.assert_array_equal(first.kernel[...], layer.kernel[...])
    assert np.all(other.kernel[...] != layer.kernel[...])

    save_weights(path, create_model(layer, other))
    with pytest.raises(ValueError, match="'layers/1/kernel' are tied"):
        load_weights(path, like=create_model(other, other))


@pytest.mark.parametrize(
    "name", [name for name in dir(jnp) if name.startswith(("float8", "float6", "float4", "int4"))]
)
def test_narrow_dtype_round_trips_or_is_refused_on_save(path, name):
    params = {"narrow": np.array([[1, 2], [4, 2]]).astype(getattr(jnp, name)), "wide": jnp.ones(2)}
    try:
        save_weights(path, params)
    except ValueError:
        assert name not in ("float8_e4m3fn", "float8_e5m2")
        assert not path.exists()
    else:
        assert_same(jax.device_get(load_weights(path)), params)


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (np.float32([3, 4]), [0, 0.0]),
        ({"rate": np.float32(0.25), "depth": 2}, {"rate": 1.0, "depth": 2}),
        ({"rate": 0.25, "w": np.ones(2)}, {"rate": 1.0, "w": np.zeros(2)}),
    ],
)
def test_like_may_be_a_start_of_python_numbers(path, saved, like):
    save_weights(path, saved)
    assert_same(load_weights(path, like=like), saved)


def test_the_file_is_plain_safetensors(path):
    save_weights(path, {"layers": [{"kernel": jnp.ones(2)}]})
    arrays = safetensors.numpy.load_file(path)
    assert list(arrays) == ["layers/0/kernel"]
    safetensors.numpy.save_file(arrays, path)
    assert_same(load_weights(path), arrays)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a": np.ones(3)}, r"'a' it has shape \(2,\), and this one shape \(3,\)"),
        ({"b": np.ones(2)}, "'b' it has nothing"),
        ({}, "this one nothing"),
    ],
)
def test_another_model_is_refused_by_name(path, like, message):
    save_weights(path, {"a": np.ones(2)})
    with pytest.raises(ValueError, match=message):
        load_weights(path, like=like)


def test_a_path_may_start_from_the_home_directory(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    save_weights(f"~/{path.name}", np.float32(2))
    assert load_weights(f"~/{path.name}") == load_weights(path) == 2


def test_unreadable_files_are_refused_by_name(path):
    with pytest.raises(FileNotFoundError, match="my weights"):
        load_weights(path)
    save_weights(path, np.ones(100))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"my weights.*truncated"):
        load_weights(path)
    safetensors.numpy.save_file({"a": np.ones(1)}, path, {"jaxevo": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="version 2"):
        load_weights(path)


def test_a_failed_save_keeps_the_old_file(path):
    save_weights(path, np.ones(2))
    with pytest.raises(ValueError, match="cannot hold"):
        save_weights(path, np.ones(2, np.complex128))
    assert_same(load_weights(path), np.ones(2))
