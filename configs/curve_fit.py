"""Recover the three parameters of a damped oscillation from its samples."""

import jax.numpy as jnp

TIMES = jnp.linspace(0, 10, 200)


def compute_wave(amplitude, decay, frequency):
    return amplitude * jnp.exp(-decay * TIMES) * jnp.cos(frequency * TIMES)


SAMPLES = compute_wave(amplitude=2.0, decay=0.3, frequency=3.0)

start = {"amplitude": jnp.array(1.0), "decay": jnp.array(0.0), "frequency": jnp.array(1.0)}


def error(params):
    """Score one member. A parameter named `key` would get a new random key in each generation."""
    return jnp.mean((compute_wave(**params) - SAMPLES) ** 2)
