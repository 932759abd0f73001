"""Models of flax linen and equinox keep their types and structure through a search."""

import chex
import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models import X, compute_error, evolve_model, get_searched_names

pytestmark = pytest.mark.usefixtures("lenient")


def test_linen_model_improves_and_keeps_its_statistics():
    layers = [linen.Dense(3), linen.BatchNorm(use_running_average=True), linen.Dense(1)]
    network = linen.Sequential(layers)
    variables = jax.jit(network.init)(jax.random.key(0), X)
    best = evolve_model(variables, lambda variables: compute_error(network.apply(variables, X)))
    chex.assert_trees_all_equal(best["batch_stats"], variables["batch_stats"])


class Policy(eqx.Module):
    body: eqx.nn.MLP
    gain: jax.Array
    order: jax.Array
    key: jax.Array
    rate: float

    def __call__(self, x):
        return self.gain * self.body(x[self.order]) * self.rate


def test_equinox_model_improves_and_keeps_its_other_leaves():
    key = jax.random.key(0)
    body = eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, key=key)
    policy = Policy(body, jnp.ones((), jnp.float16), jnp.array([1, 0]), key, 0.5)
    best = evolve_model(policy, lambda policy: compute_error(jax.vmap(policy)(X)))
    assert (best.body.activation, best.rate, best.key) == (jnp.tanh, 0.5, key)
    np.testing.assert_array_equal(best.order, [1, 0])

    mask = eqx.tree_at(lambda x: x.gain, jax.tree.map(lambda _: False, policy), True)
    assert get_searched_names(policy, mask) == ["gain"]


def test_equinox_running_statistics_are_not_searched():
    layer = eqx.nn.BatchNorm(3, "batch", mode="batch")
    assert get_searched_names(layer) == ["weight", "bias"]
    with_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    assert get_searched_names(with_state) == ["0/weight", "0/bias"]
