import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.evaluation.low_rank.comparison import assert_matches_dense, sample_members, sample_normal

pytestmark = pytest.mark.usefixtures("lenient")
TOKENS = np.array([[1, 12, 3, 0, 7], [4, 4, 9, 2, 5]], np.int32)


def assert_model_is_factored(apply_model, shapes, split=-1):
    """Perturb each leaf of two or more axes. Attention's biases are added, so they fall back."""
    leaves, structure = jax.tree.flatten_with_path(shapes)
    arrays, fallbacks = [], []
    for index, (path, leaf) in enumerate(leaves):
        array, name = sample_normal(*leaf.shape, seed=index), jax.tree_util.keystr(path)
        is_matrix = sum(size > 1 for size in leaf.shape) > 1
        arrays.append(sample_members(array, 1, split, index) if is_matrix else array)
        if re.search("(query|key|value).*bias", name):
            fallbacks.append(index)

    def apply_arrays(arrays, tokens):
        return apply_model(structure.unflatten(arrays), tokens)

    assert_matches_dense(apply_arrays, arrays, TOKENS, fallbacks)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, qkv_features=6)(nn.LayerNorm()(x))
        return x + nn.Dense(8)(nn.gelu(nn.Conv(4, (3,), feature_group_count=2)(x))), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(13, 8)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(LinenBlock), length=3, **axes)()(embed(tokens), None)
        return embed.attend(nn.ConvTranspose(8, (2,), (2,))(x))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(13, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, 6, decode=False, rngs=rngs)
        self.conv = nnx.Conv(8, 4, (3,), rngs=rngs)
        self.layers = nnx.vmap(lambda rngs: nnx.Linear(4, 4, rngs=rngs))(rngs.split(3))
        self.output = nnx.Linear(4, 8, rngs=rngs)

    def __call__(self, tokens):
        x = self.conv(self.attention(self.embed(tokens)))
        apply_layers = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return self.embed.attend(self.output(apply_layers(x, self.layers)))


def test_linen():
    shapes = jax.eval_shape(LinenModel().init, jax.random.key(0), TOKENS)
    assert_model_is_factored(LinenModel().apply, shapes)


def test_nnx():
    graph, shapes = nnx.split(nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))))
    assert_model_is_factored(lambda state, tokens: nnx.merge(graph, state)(tokens), shapes)


@pytest.mark.parametrize("split", [1, -1])
def test_equinox(split):
    def create_layers(key):
        attention = eqx.nn.MultiheadAttention(2, 8, qk_size=3, vo_size=3, key=key)
        conv, linear = eqx.nn.Conv1d(8, 4, 3, key=key), eqx.nn.Linear(4, 7, key=key)
        return eqx.nn.Embedding(13, 8, key=key), attention, conv, linear

    def apply_layers(arrays, tokens):
        embed, attention, conv, linear = eqx.combine(arrays, static)
        x = jax.vmap(embed)(tokens)
        return jax.vmap(linear)(conv(attention(x, x, x).T).T)

    layers = eqx.filter_eval_shape(create_layers, jax.random.key(0))
    shapes, static = eqx.partition(layers, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    assert_model_is_factored(jax.vmap(apply_layers, (None, 0)), shapes, split)
