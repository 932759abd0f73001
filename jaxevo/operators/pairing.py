"""Algorithm 3, lines 1 to 4: split the population into mutants and pairs of mates."""

import jax.numpy as jnp
from jax import Array

from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import take_rows


def crossing_count(population_size: int, share: float = 0.5) -> int:
    """The largest even number that is at most `share` of the population, and at least 2."""
    return max(2, 2 * int(population_size * share / 2))


def split_and_pair(key: Array, fitness: Array, crossing: int) -> tuple[Array, Array]:
    """Return each member's mate, which for a mutant is itself, and the mutants' indices.

    Members of equal fitness, and so those of an unscored population, pair at random.
    """
    member = jnp.arange(fitness.size, dtype=jnp.int32)
    order = random.shuffle(key, member, fitness.size)  # line 1
    group, mutants = order[:crossing], order[crossing:]
    mate = ranking.match_halves(take_rows(fitness, group), group, fitness.size)  # lines 2 to 4
    return mate, mutants
