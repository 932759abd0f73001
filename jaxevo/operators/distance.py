"""Eq. 18: three definitions of the distance of each of the 2N merged members from the others."""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels.population import (
    compute_squared_distances,
    promote_to_float32,
    select_merged_row,
)
from jaxevo.operators.base import Outcome
from jaxevo.operators.typed_distance import measure_typed_best, measure_typed_nearest

_BLOCK_ENTRIES = 2**22  # of the pairwise matrix, at one time


def pairwise_distance(outcome: Outcome) -> Array:
    """The root-mean-square distance to all other members.

    Σⱼ‖xᵢ − xⱼ‖² = 2N‖xᵢ − μ‖² + Σⱼ‖xⱼ − μ‖², so the distances to the centre μ are enough.
    """
    squares, size = outcome.radius**2, outcome.radius.size
    return jnp.sqrt((size * squares + squares.sum()) / (size - 1))


def best_distance(outcome: Outcome) -> Array:
    """The distance to the best member."""
    if outcome.context.types:
        return measure_typed_best(outcome)
    best = select_merged_row(outcome.parents, outcome.children, jnp.argmin(outcome.fitness))
    _, (_, *squares) = compute_squared_distances(outcome.parents, outcome.children, best)
    return jnp.sqrt(jnp.concatenate(squares))


def nearest_distance(outcome: Outcome) -> Array:
    """The distance to the nearest other member, in O(N²·D) time and O(N·D) memory."""
    if outcome.context.types:
        return measure_typed_nearest(outcome)
    # Products of centred rows find the neighbour. Its distance is then measured directly, because
    # the products round a small distance away.
    halves = [
        promote_to_float32(half) - outcome.centre[None]
        for half in (outcome.parents, outcome.children)
    ]
    size = len(outcome.parents)
    squares = (outcome.radius**2).reshape(2, size)

    def measure_nearest(half: int, own_half: int) -> Array:
        def find_neighbour(member: tuple[Array, Array]) -> Array:
            index, row = member
            partial_squares = squares[half] - 2 * jnp.matmul(halves[half], row, precision="highest")
            is_self = (jnp.arange(size) == index) & (half == own_half)
            return jnp.argmin(jnp.where(is_self, jnp.inf, partial_squares))

        rows = halves[own_half]
        block_size = max(1, min(size, _BLOCK_ENTRIES // size))
        index = lax.map(find_neighbour, (jnp.arange(size), rows), batch_size=block_size)
        return compute_squared_distances(rows, halves[half][index], outcome.centre)[1][0]

    nearest = [jnp.minimum(measure_nearest(0, own), measure_nearest(1, own)) for own in (0, 1)]
    return jnp.sqrt(jnp.concatenate(nearest))


DISTANCES = {"pairwise": pairwise_distance, "nearest": nearest_distance, "best": best_distance}
