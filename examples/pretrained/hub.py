"""Load a model and its tokenizer from the Hugging Face Hub, or from a directory."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from safetensors import safe_open

UNUSED_TENSORS = ("pooler.", "embeddings.position_ids")


class Model(NamedTuple):
    config: dict
    weights: dict[str, jax.Array]
    tokenizer: "tokenizers.CompiledTokenizer"


def get_path(name, filename):
    return Path(name, filename) if Path(name).is_dir() else Path(hf_hub_download(name, filename))


def load_config(name):
    return json.loads(get_path(name, "config.json").read_bytes())


def load_weights(name):
    """The weights are cast to float32, which a CPU multiplies fastest."""
    with safe_open(get_path(name, "model.safetensors"), "flax") as file:
        keys = [key for key in file.keys() if not key.startswith(UNUSED_TENSORS)]  # noqa: SIM118
        return {key: file.get_tensor(key).astype(jnp.float32) for key in keys}


def load_model(name):
    tokenizer = tokenizers.Tokenizer.from_file(get_path(name, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return Model(load_config(name), load_weights(name), tokenizer.compile())


def encode_texts(tokenizer, texts, pad_left=False):
    """One row of tokens for each text, padded with -1 to the length of the longest."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    length = max(map(len, rows))

    def pad_row(row):
        padding = [-1] * (length - len(row))
        return padding + row if pad_left else row + padding

    return np.array([pad_row(row) for row in rows], np.int32)
