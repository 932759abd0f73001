"""The Llama decoder with tied embeddings, as in SmolLM2. Padding is on the left.

The layers are unrolled, because on a CPU a `scan` over stacked layers copies each layer's weights.
"""

import jax
import jax.numpy as jnp

EMBEDDING = "model.embed_tokens.weight"


def apply_rotary_embedding(x, positions, theta):
    """`x` has the shape (row_count, length, head_count, head_size)."""
    first, second = jnp.split(x, 2, axis=-1)
    angles = positions[:, None, None] * theta ** -(jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def run_decoder(config, weights, tokens, is_token, cache=None, start=0):
    """Return the logits at the last position of `tokens`, and each layer's keys and values.

    `tokens` begins at position `start`, and `cache` has the keys and values before it. `is_token`
    is False for padding, and has the length of `cache`, or without one that of `tokens`.
    """
    head_size = config["hidden_size"] // config["num_attention_heads"]
    positions = start + jnp.arange(tokens.shape[1])
    mask = is_token[:, None, None] & (jnp.arange(is_token.shape[1]) <= positions[:, None])

    def project(name, x):
        return jnp.einsum("...i,oi->...o", x, weights[f"{name}.weight"])

    def normalize(name, x):
        mean_square = jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True)
        normalized = x * jax.lax.rsqrt(mean_square + config["rms_norm_eps"]).astype(x.dtype)
        return normalized * weights[f"{name}.weight"]

    def attend(name, x, layer_cache):
        q, k, v = (
            project(f"{name}.{n}_proj", x).reshape(*tokens.shape, -1, head_size) for n in "qkv"
        )
        q, k = (apply_rotary_embedding(each, positions, config["rope_theta"]) for each in (q, k))
        if layer_cache is not None:
            k = jax.lax.dynamic_update_slice_in_dim(layer_cache[0], k, start, axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(layer_cache[1], v, start, axis=1)
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape)
        return project(f"{name}.o_proj", attended), (k, v)

    def apply_mlp(name, x):
        gate = jax.nn.silu(project(f"{name}.gate_proj", x))
        return project(f"{name}.down_proj", gate * project(f"{name}.up_proj", x))

    x = weights[EMBEDDING][tokens]
    cache = list(cache or [None] * config["num_hidden_layers"])
    for index, layer_cache in enumerate(cache):
        layer = f"model.layers.{index}"
        normalized = normalize(f"{layer}.input_layernorm", x)
        attended, cache[index] = attend(f"{layer}.self_attn", normalized, layer_cache)
        x += attended
        x += apply_mlp(f"{layer}.mlp", normalize(f"{layer}.post_attention_layernorm", x))
    logits = project("model.embed_tokens", normalize("model.norm", x[:, -1]))
    return logits.astype(jnp.float32), cache


def compute_logits(config, weights, tokens):
    """The logits of the token that follows each row."""
    return run_decoder(config, weights, tokens, tokens >= 0)[0]


def generate_tokens(config, weights, prompts, token_count):
    """Greedy decoding of `token_count` tokens. The end token and those after it become -1."""

    def extend_length(x, value=0):
        widths = [(0, token_count - 1 if axis == 1 else 0) for axis in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=value)

    is_token = extend_length(prompts >= 0, True)

    def generate_token(carry, position):
        token, cache = carry
        logits, cache = run_decoder(config, weights, token[:, None], is_token, cache, position)
        token = logits.argmax(1)
        return (token, cache), token

    logits, cache = run_decoder(config, weights, prompts, prompts >= 0)
    first = logits.argmax(1)
    positions = jnp.arange(prompts.shape[1], is_token.shape[1])
    _, others = jax.lax.scan(generate_token, (first, jax.tree.map(extend_length, cache)), positions)
    tokens = jnp.column_stack([first, others.T])
    return jnp.where(jnp.cumsum(tokens == config["eos_token_id"], axis=1) > 0, -1, tokens)


def create_random_weights(config, dtype=jnp.float32):
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer_shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp_width, width),
        "mlp.up_proj": (mlp_width, width),
        "mlp.down_proj": (width, mlp_width),
    }
    shapes = {EMBEDDING: (config["vocab_size"], width), "model.norm.weight": (width,)} | {
        f"model.layers.{index}.{name}.weight": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer_shapes.items()
    }

    def create_weight(seed, shape):
        if len(shape) == 1:
            return jnp.ones(shape, dtype)
        return shape[1] ** -0.5 * jax.random.normal(jax.random.key(seed), shape, dtype)

    return {name: create_weight(seed, shapes[name]) for seed, name in enumerate(shapes)}
