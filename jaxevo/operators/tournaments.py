"""Algorithm 6, lines 18 to 37: two runs of binary tournaments, computed in parallel.

A tournament removes its winner from the pool, so it merges two groups, which the loser represents.
Merging random pairs is Kingman's coalescent: after K merges, the groups are distributed like those
of a random permutation with K random gaps closed. All but the worst of each group have then won.
"""

import jax.numpy as jnp
from jax import Array

from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import take_rows


def tournaments(
    key: Array,
    pool_index: Array,
    pool_size: Array,
    costs: tuple[Array, Array],
    counts: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return a mask of the winners of the first run of tournaments, and one of the second.

    Args:
        key: A random key.
        pool_index: Numbers the pool's members from 0 in any order, and is negative for the others.
        pool_size: The number of members in the pool.
        costs: What each run compares. The lower cost wins, and ties are broken at random.
        counts: The number of tournaments in each run.
    """
    key_order, key_gaps = random.split(key)
    in_pool = pool_index >= 0
    position = random.shuffle(key_order, pool_index, pool_size)
    gap = jnp.arange(pool_index.size, dtype=jnp.int32)  # the gap just before each position
    closes_at = random.shuffle(key_gaps, gap - 1, pool_size - 1)
    is_open = ((gap == 0) | (closes_at >= n) for n in (counts[0], counts[0] + counts[1]))
    groups = ranking.compute_running_counts(*is_open)

    def find_losers(run: int, is_entrant: Array) -> Array:
        group = jnp.where(is_entrant, take_rows(groups[run], position) - 1, -1)
        return ranking.find_group_maxima(costs[run], group, position)

    after_first = find_losers(0, in_pool)
    return in_pool & ~after_first, after_first & ~find_losers(1, after_first)
