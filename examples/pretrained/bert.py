"""The BERT encoder with mean pooling, as in the MiniLM sentence models. Padding is on the right."""

import jax
import jax.numpy as jnp


def embed_sentences(config, weights, tokens):
    """A unit vector for each row of `tokens`."""
    is_token = tokens >= 0

    def project(name, x):
        return jnp.einsum("...i,oi->...o", x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def normalize(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(name, x):
        shape = *tokens.shape, config["num_attention_heads"], -1
        q, k, v = (project(f"{name}.{n}", x).reshape(shape) for n in ("query", "key", "value"))
        return jax.nn.dot_product_attention(q, k, v, mask=is_token[:, None, None]).reshape(x.shape)

    def add_residual(name, x, hidden):
        return normalize(name, x + project(f"{name}.dense", hidden))

    indices = {
        "word": tokens,
        "position": jnp.arange(tokens.shape[1]),
        "token_type": jnp.array([0]),
    }
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][i] for name, i in indices.items())
    x = normalize("embeddings", x)
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        x = add_residual(f"{layer}.attention.output", x, attend(f"{layer}.attention.self", x))
        hidden = jax.nn.gelu(project(f"{layer}.intermediate.dense", x), approximate=False)
        x = add_residual(f"{layer}.output", x, hidden)
    pooled = x.sum(1, where=is_token[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)
