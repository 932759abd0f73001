"""A linear policy for CartPole-v1, which has four observations and two actions."""

import jax
import jax.numpy as jnp


def init(key):
    return {"weight": 0.1 * jax.random.normal(key, (4, 2)), "bias": jnp.zeros(2)}


def policy(params, observation):
    """A score for each action. The observation is already scaled to about [-1, 1]."""
    return observation @ params["weight"] + params["bias"]
