"""Pretrained models in plain JAX. Nothing here refers to the search.

`config` is a model's config.json, and `weights` has the names and shapes of its safetensors file.
Token arrays have the shape (row_count, length), and a negative token is padding.
"""
