"""A tiny model for the tests of the searches without genes, which share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.optimizers import presets

SIZE = 6
_generator = np.random.default_rng(0)
X = _generator.normal(size=(4, 8)).astype(np.float32)
MODEL = {
    "bias": np.full(6, 0.1, np.float32),
    "kernel": _generator.normal(size=(8, 6)).astype(np.float32),
}


def compute_loss(model, x=X):
    outputs = x.astype(model["kernel"].dtype) @ model["kernel"]
    return jnp.mean((outputs.astype(model["bias"].dtype) + model["bias"][None]) ** 2)


def lower_threshold(optimizer, name="mirrored"):
    """`adaptive`, which runs the search `name` on every model."""
    (search,) = (x for x in optimizer.alternatives if x.strategy.get_config()["name"] == name)
    return optimizer.replace(alternatives=(search._replace(is_preferred=lambda *counts: True),))


def create_guided(size=SIZE, **settings):
    return lower_threshold(jaxevo.adaptive(size, **settings), "guided")


with_both_searches = pytest.mark.parametrize("create_optimizer", [jaxevo.mirrored, create_guided])


def lower_default_threshold(monkeypatch, name="mirrored"):
    """Like `lower_threshold`, for each later call of `adaptive`."""
    monkeypatch.setattr(presets, f"_prefers_{name}", lambda *counts: True)


def run_search(objective=compute_loss, model=MODEL, optimizer=None, **options):
    options = {"key": 0, "generations": 6} | options
    return jaxevo.minimize(objective, model, optimizer or jaxevo.mirrored(SIZE), **options)


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
