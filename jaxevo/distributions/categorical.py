"""Independent categorical distributions, with a margin that keeps every option possible.

The update is the natural gradient step of CatCMA (Hamano et al., 2024) at a fixed rate, and the
margin is that of CatCMA with Margin (Hamano et al., 2025).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.kernels import random

_UNCHANGED_PROBABILITY = 0.73  # that a sample has the most likely value of every discrete gene


def compute_margin(gene_count: int) -> float:
    """The lowest probability with which a discrete gene takes another than its likeliest value."""
    return 1 - _UNCHANGED_PROBABILITY ** (1 / gene_count)


def init_probabilities(gene_count: int, option_count: int) -> Array:
    return jnp.full((gene_count, option_count), 1 / option_count, jnp.float32)


def sample_options(key: Array, probabilities: Array, count: int) -> Array:
    """`count` rows with an option's index for each gene."""
    draws = random.uniform(random.bits(key, (count, len(probabilities))))
    return jnp.sum(draws[..., None] > jnp.cumsum(probabilities, 1)[None, :, :-1], -1, jnp.int32)


def update_probabilities(
    probabilities: Array, options: Array, ranks: Array, rate: float, margin: float
) -> Array:
    """Move towards the frequencies of the options in the better half of the samples."""
    if (option_count := probabilities.shape[1]) == 1:
        return probabilities
    weights = np.maximum(np.log((ranks.size + 1) / 2 / np.arange(1, ranks.size + 1)), 0)
    weights = jnp.asarray(rate * weights / weights.sum(), jnp.float32)[ranks]
    genes = jnp.arange(len(probabilities))[None]
    probabilities = ((1 - rate) * probabilities).at[genes, options].add(weights[:, None])
    floor = margin / (option_count - 1)
    excess = jnp.maximum(probabilities - floor, 0)
    return floor + excess * (1 - option_count * floor) / excess.sum(1, keepdims=True)
