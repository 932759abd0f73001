"""Global searches along each gene of a separable objective: Brent-STEP (Baudiš and Pošík, 2015).

All lines pass through one base row. The best values of the genes are independent, so their
combination is the best row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.numerics import divide_or_zero

NO_ENTRY, COMBINATION = -1, -2
_ROUNDING_EPSILONS = 64


class LineSearches(NamedTuple):
    """Column 0 of each table is the base row."""

    positions: Array  # (D, P), inf where it is unused
    fitness: Array  # (D, P), inf where it is unused, pending or failed
    combination: Array  # (D,), the latest one that was proposed
    proposal_count: Array  # of the rows on lines

    @property
    def is_full(self) -> Array:
        return self.proposal_count >= self.positions[:, 1:].size


def init_lines(base: Array, fitness: Array) -> LineSearches:
    unused = jnp.full((base.size, SURROGATE.line_capacity), jnp.inf, base.dtype)
    return LineSearches(unused.at[:, 0].set(base), unused.at[:, 0].set(fitness), base, jnp.int32(0))


def propose_rows(
    lines: LineSearches, indices: Array, ends: tuple[Array, Array], bounds: tuple[Array, Array]
) -> tuple[LineSearches, Array, Array]:
    """Return the searches, a row for each proposal index, and each row's entry in the tables.

    A line first spans `ends`, and grows towards `bounds` while its best position is an end.
    """
    (gene_count, capacity), base = lines.positions.shape, lines.positions[:, 0]
    best = lines.positions[jnp.arange(gene_count), jnp.argmin(lines.fitness, 1)]

    def propose_row(lines: LineSearches, index: Array) -> tuple[LineSearches, tuple[Array, Array]]:
        gene, column = lines.proposal_count % gene_count, lines.proposal_count // gene_count + 1
        limits = [limit[gene] for limit in (*ends, *bounds)]
        position = _choose_position(lines.positions[gene], lines.fitness[gene], column, *limits)
        is_combined = (index % (2 * gene_count + 1) == 0) & jnp.any(best != lines.combination)
        extended = lines._replace(
            positions=lines.positions.at[gene, column].set(
                jnp.where(is_combined, jnp.inf, position), mode="drop"
            ),
            combination=jnp.where(is_combined, best, lines.combination),
            proposal_count=jnp.where(is_combined, lines.proposal_count, lines.proposal_count + 1),
        )
        row = jnp.where(is_combined, best, base.at[gene].set(position))
        entry = jnp.where(column < capacity, gene * capacity + column, NO_ENTRY)
        return extended, (row, jnp.where(is_combined, COMBINATION, entry))

    lines, (rows, entries) = lax.scan(propose_row, lines, indices)
    return lines, rows, entries


def record_scores(
    lines: LineSearches, entries: Array, fitness: Array, references: Array
) -> LineSearches:
    """`references` has the best fitness at each row's proposal, which a combination must reach.

    If one does not, the objective is not separable after all, and the searches count as full.
    """
    is_combination = (entries == COMBINATION) & jnp.isfinite(fitness)
    tolerance = _ROUNDING_EPSILONS * jnp.finfo(fitness.dtype).eps * abs(references)
    is_refuted = jnp.any(is_combination & (fitness > references + tolerance))
    size = lines.fitness.size
    table = (
        lines.fitness.ravel().at[jnp.where(entries < 0, size, entries)].set(fitness, mode="drop")
    )
    return lines._replace(
        fitness=table.reshape(lines.fitness.shape),
        proposal_count=jnp.where(is_refuted, size, lines.proposal_count),
    )


def _choose_position(
    positions: Array,
    fitness: Array,
    column: Array,
    first: Array,
    last: Array,
    lower: Array,
    upper: Array,
) -> Array:
    x, fitness = lax.sort((positions, fitness), num_keys=1)
    is_used, is_scored = x < jnp.inf, fitness < jnp.inf
    left, right = x[0], x.max(where=is_used, initial=-jnp.inf)
    # Positions and scores are normalized to [0, 1]. A pending or failed row counts as the worst.
    t = divide_or_zero(jnp.where(is_used, x, right) - left, right - left)
    lowest = jnp.where(is_scored.any(), fitness.min(), 0)
    excess = jnp.where(is_scored, fitness, lowest) / 2 - lowest / 2
    y = jnp.where(is_scored, divide_or_zero(excess, excess.max()), 1)
    rounding = divide_or_zero(4 * jnp.finfo(y.dtype).eps * abs(lowest), excess.max())

    # Brent: the minimum of the parabola through three positions, of which the middle is lowest.
    widths = jnp.diff(t)
    slopes = divide_or_zero(jnp.diff(y), widths)
    curvatures = divide_or_zero(jnp.diff(slopes), widths[:-1] + widths[1:])
    middle_slopes = slopes[:-1] + curvatures * widths[:-1]
    shifts = -divide_or_zero(middle_slopes, 2 * curvatures)
    is_bracket = (slopes[:-1] < 0) & (slopes[1:] > 0) & is_scored[:-2] & is_scored[2:]
    minima = jnp.where(is_bracket, y[1:-1] + middle_slopes * shifts / 2, jnp.inf)
    bracket = jnp.argmin(minima)
    is_promising = (minima[bracket] < -rounding) & (column % SURROGATE.bisection_period != 0)

    # STEP: bisect the interval in which the flattest parabola would beat the best score.
    roots = jnp.sqrt(y + SURROGATE.bisection_margin * y.mean(where=is_used))
    interval = jnp.argmax(divide_or_zero(widths, roots[:-1] + roots[1:] + jnp.finfo(y.dtype).eps))
    position = jnp.where(
        is_promising,
        x[bracket + 1] + shifts[bracket] * (right - left),
        x[interval] / 2 + x[interval + 1] / 2,
    )

    best = x[jnp.argmin(fitness)]
    is_outside = (excess.max() > 0) & (
        ((best == left) & (left > lower)) | ((best == right) & (right < upper))
    )
    position = jnp.where(is_outside, 3 * best - (left + right), position)
    position = jnp.where(left > first, first, jnp.where(right < last, last, position))
    return jnp.clip(position, lower, upper)
