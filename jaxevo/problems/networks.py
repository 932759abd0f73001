"""Small neural networks whose weights are plain lists and dicts of arrays."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxevo.common.validation import check_integer

type Layer = dict[str, jax.Array]
type Activation = Callable[[jax.Array], jax.Array]

MAX_WEIGHTS = 2**28

_KERNEL_SIZE = 4
_STRIDE = 2


def init_mlp(key: jax.Array, sizes: Sequence[int], dtype: DTypeLike = jnp.float32) -> list[Layer]:
    """Draw a multilayer perceptron. `sizes` is (inputs, *hidden, outputs)."""
    if len(sizes) < 2:
        raise ValueError(f"sizes must include the input and output sizes, got {sizes!r}")
    shapes = list(pairwise(check_integer("each layer's size", size) for size in sizes))
    _check_size(shapes)
    keys = jax.random.split(key, len(shapes))
    return [_init_layer(key, shape, dtype) for key, shape in zip(keys, shapes, strict=True)]


def mlp(params: Sequence[Layer], x: jax.Array, activation: Activation = jax.nn.relu) -> jax.Array:
    """Map (..., inputs) to (..., outputs), in the weights' dtype. The last layer is linear."""
    x = jnp.asarray(x, params[0]["weight"].dtype)
    for layer in params[:-1]:
        x = activation(_apply_dense(layer, x))
    return _apply_dense(params[-1], x)


def init_gru(
    key: jax.Array, sizes: Sequence[int], dtype: DTypeLike = jnp.float32
) -> dict[str, Any]:
    """Draw a stack of gated recurrent units and a linear layer, of (inputs, *hidden, outputs)."""
    if len(sizes) < 3:
        raise ValueError("a GRU needs at least one hidden layer, such as hidden=(16,)")
    *widths, outputs = (check_integer("each layer's size", size) for size in sizes)
    _check_size([*((a + b, 3 * b) for a, b in pairwise(widths)), (widths[-1], outputs)])
    head_key, *keys = jax.random.split(key, 2 * len(widths) - 1)
    cells = [
        {
            "gates": _init_layer(keys.pop(), (inputs + width, 2 * width), dtype),
            "candidate": _init_layer(keys.pop(), (inputs + width, width), dtype),
        }
        for inputs, width in pairwise(widths)
    ]
    return {"cells": cells, "head": init_mlp(head_key, (widths[-1], outputs), dtype)}


def gru(
    params: dict[str, Any], x: jax.Array, carry: Sequence[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """One step of Cho et al. (2014): the outputs, and the next state of each hidden layer."""
    dtype, states = params["head"][0]["weight"].dtype, []
    x = jnp.asarray(x, dtype)
    for cell, stored in zip(params["cells"], carry, strict=True):
        state = stored.astype(dtype)
        gates = jax.nn.sigmoid(_apply_dense(cell["gates"], jnp.concatenate([x, state], -1)))
        reset, update = jnp.split(gates, 2, -1)
        candidate = _apply_dense(cell["candidate"], jnp.concatenate([x, reset * state], -1))
        x = update * state + (1 - update) * jnp.tanh(candidate)
        states.append(x.astype(stored.dtype))
    return mlp(params["head"], x), states


def init_cnn(
    key: jax.Array,
    shape: Sequence[int],
    outputs: int,
    channels: Sequence[int] = (8, 16),
    dtype: DTypeLike = jnp.float32,
) -> dict[str, Any]:
    """Draw a convolutional network for images of `shape` (height, width, colours).

    Each entry of `channels` is a 4 × 4 convolution of stride 2 with no padding, and a ReLU.
    One linear layer follows.
    """
    if len(shape) != 3:
        raise ValueError(f"shape must be (height, width, colours), got {tuple(shape)}")
    height, width, depth = shape
    head_key, *keys = jax.random.split(key, len(channels) + 1)
    shapes = []
    for count in channels:
        if min(height, width) < _KERNEL_SIZE:
            raise ValueError(
                f"images of shape {tuple(shape)} are too small for {len(channels)} convolutions; "
                "put the colours last, give fewer layers or use an MLP"
            )
        count = check_integer("each layer's number of channels", count)
        shapes.append((_KERNEL_SIZE, _KERNEL_SIZE, depth, count))
        height, width = ((side - _KERNEL_SIZE) // _STRIDE + 1 for side in (height, width))
        depth = count
    _check_size([*shapes, (height * width * depth, outputs)])
    convolutions = [_init_layer(key, each, dtype) for key, each in zip(keys, shapes, strict=True)]
    head = init_mlp(head_key, (height * width * depth, outputs), dtype)
    return {"convolutions": convolutions, "head": head}


def cnn(params: dict[str, Any], x: jax.Array) -> jax.Array:
    """Map (batch, height, width, colours) to (batch, outputs), in the weights' dtype."""
    x = jnp.asarray(x, params["head"][0]["weight"].dtype)
    for layer in params["convolutions"]:
        x = jax.nn.relu(_apply_convolution(layer, x))
    return mlp(params["head"], x.reshape(len(x), -1))


def _check_size(shapes: Sequence[tuple[int, ...]]) -> None:
    if (count := sum(map(math.prod, shapes))) > MAX_WEIGHTS:
        raise ValueError(
            f"the network would have {count:,} weights, over the limit of {MAX_WEIGHTS:,}; "
            "make the hidden layers smaller"
        )


def _init_layer(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Layer:
    weight = jax.random.normal(key, shape, dtype) / math.sqrt(math.prod(shape[:-1]))
    return {"weight": weight, "bias": jnp.zeros(shape[-1], dtype)}


def _apply_dense(layer: Layer, x: jax.Array) -> jax.Array:
    y = x @ layer["weight"]
    return y + jnp.broadcast_to(layer["bias"], y.shape)


def _apply_convolution(layer: Layer, x: jax.Array) -> jax.Array:
    y = jax.lax.conv_general_dilated(
        x, layer["weight"], (_STRIDE, _STRIDE), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y + jnp.broadcast_to(layer["bias"], y.shape)
