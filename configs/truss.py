"""The cross-sections of a truss of four bars, for pareto.toml."""

import jax.numpy as jnp

import jaxevo

LENGTH, FORCE, MODULUS = 200.0, 10.0, 2e5  # cm, kN, kN/cm²
ROOT = 2**0.5

space = {"area": jaxevo.real([1, ROOT, ROOT, 1], 3)}  # cm²


def compute_scores(params):
    area = params["area"]
    volume = LENGTH * jnp.array([2, ROOT, ROOT, 1]) @ area
    deflection = FORCE * LENGTH / MODULUS * jnp.sum(jnp.array([2, 2 * ROOT, -2 * ROOT, 2]) / area)
    return volume, deflection
