"""Rank the scores of a Pareto search by constrained domination, and select the survivors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.contracts import Scores
from jaxevo.kernels import random, ranking
from jaxevo.kernels.contributions import truncate_front
from jaxevo.kernels.domination import compute_fronts
from jaxevo.kernels.population import take_rows


class VectorScores(NamedTuple):
    """Every field is inf in a row that has failed or has no score yet."""

    objectives: Array  # (n, M)
    violation: Array  # (n,), which is 0 in a feasible row
    constraints: Array | None  # (n, C)

    @classmethod
    def from_scores(cls, scores: Scores) -> "VectorScores":
        assert scores.objectives is not None
        violation = scores.violation
        if violation is None:
            violation = jnp.where(jnp.isinf(scores.fitness), scores.fitness, 0)
        return cls(scores.objectives, violation, scores.constraints)

    def take_rows(self, index: Array) -> "VectorScores":
        return jax.tree.map(lambda values: take_rows(values, index), self)

    def append_rows(self, other: "VectorScores") -> "VectorScores":
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)

    def discard_rows(self, is_discarded: Array) -> "VectorScores":
        def discard_values(values: Array) -> Array:
            mask = jnp.expand_dims(is_discarded, range(1, values.ndim))
            return jnp.where(mask, jnp.inf, values)

        return jax.tree.map(discard_values, self)


def rank_scores(scores: VectorScores) -> Array:
    """The front of each row, or n for one that is not feasible."""
    return compute_fronts(jnp.where(scores.violation[:, None] == 0, scores.objectives, jnp.inf))


def find_leaders(scores: VectorScores, fronts: Array) -> Array:
    """Whether a row is in the first front, or if none is feasible, has the lowest violation."""
    lowest = scores.violation.min()
    return jnp.where(lowest == 0, fronts == 0, (scores.violation == lowest) & (lowest < jnp.inf))


def select_survivors(
    key: Array, scores: VectorScores, fronts: Array, count: Array, costs: Array
) -> Array:
    """All row indices, of which the first `count` survive, from the best to the worst.

    Whole fronts come first, then the part of the next one that has the most hypervolume, then
    infeasible rows by violation, and then failed ones. Within a front, the order is that of
    `costs` plus uniform noise.
    """
    size, (key_cells, key_order) = len(fronts), random.split(key)
    is_inside = ranking.index_unselected(fronts.astype(jnp.float32), count) < 0
    last = jnp.max(fronts, where=is_inside, initial=0)
    is_last = (fronts == last) & (fronts < size)
    vacancy_count = count - jnp.sum(fronts < last, dtype=jnp.int32)
    is_kept = truncate_front(key_cells, scores.objectives, is_last, vacancy_count)
    levels = jnp.where(is_last & ~is_kept, size, fronts)
    operands = (
        levels,
        random.uniform(random.bits(key_order, (size,))) + costs,
        jnp.arange(size, dtype=jnp.int32),
    )
    return lax.sort((scores.violation, *operands), num_keys=3, is_stable=False)[-1]
