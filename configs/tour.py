"""The shortest round trip through 60 random cities, for tour.toml."""

import jax.numpy as jnp
import numpy as np

import jaxevo

CITIES = np.random.default_rng(0).random((60, 2))

space = jaxevo.permutation(len(CITIES))


def length(tour):
    stops = jnp.asarray(CITIES)[tour]
    return jnp.linalg.norm(stops - jnp.roll(stops, 1, axis=0), axis=1).sum()
