"""A mutation with heavy tails, and an objective with many local minima to try it on."""

import jax
import jax.numpy as jnp


def mutation(key, genes):
    """Return one parent's genes plus Cauchy noise."""
    return genes + 0.05 * jax.random.cauchy(key, genes.shape, genes.dtype)


def ackley(x):
    exponential_term = 20 * (1 - jnp.exp(-0.2 * jnp.sqrt(jnp.mean(x**2))))
    cosine_term = jnp.e - jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x)))
    return exponential_term + cosine_term
