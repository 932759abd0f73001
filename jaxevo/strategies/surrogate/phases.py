"""The phases of a surrogate search: where each starts, when it ends, and which one follows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import (
    SearchSpace,
    compute_box_scale,
    get_bounds,
    sample_population,
)
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.line_searches import LineSearches, init_lines
from jaxevo.distributions.numerics import (
    compute_max_step,
    compute_row_norms,
    divide_or_zero,
    subtract_scores,
)
from jaxevo.distributions.quadratic_model import Prior, init_prior
from jaxevo.distributions.trust_region import TrustRegion, init_region
from jaxevo.kernels.population import select_tree
from jaxevo.operators.restarts import compute_rounding_error

# The first four are trust-region searches. GENETIC is only reported: see `Search.is_handed_over`.
INITIAL, LINE_POLISH, GLOBAL_POLISH, RESTART, GLOBAL, LINES, GENETIC = range(7)
PROBE_COUNT = 4  # the start, and three rows that test whether the objective is separable
_GOLDEN_FRACTION = 0.6180339887


class Limits(NamedTuple):
    """A search space with one value for each gene, in the dtype of the model."""

    lower: Array
    upper: Array
    scale: Array
    is_boxed: Array  # whether the gene's scale is about that of its two bounds

    @classmethod
    def create(cls, space: SearchSpace, like: Array) -> "Limits":
        bounds = get_bounds(space.lower, space.upper, jnp.arange(like.size), like.dtype)
        lower, upper, scale = (
            jnp.broadcast_to(x.astype(like.dtype), like.shape) for x in (*bounds, space.scale)
        )
        return cls(lower, upper, scale, compute_box_scale(lower, upper) / 2 <= scale)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.lower, self.upper

    @property
    def max_step(self) -> Array:
        return jnp.minimum(compute_max_step(self.scale), self.upper - self.lower)

    @property
    def first_distance(self) -> Array:
        ratio = jnp.where(self.is_boxed, SURROGATE.boxed_distance, SURROGATE.unbounded_distance)
        return jnp.minimum(ratio * self.scale, self.max_step / 2)

    def limit_factor(self, factor: Array) -> Array:
        excess = divide_or_zero(compute_row_norms(factor), self.max_step)
        return factor / jnp.maximum(excess, 1)[:, None]


class Search(NamedTuple):
    """The state of all phases with a model or on lines."""

    phase: Array
    # Whether the genetic search has begun. The phases then only supply rows beyond its queue.
    is_handed_over: Array
    is_started: Array
    best_row: Array  # of this phase, like the next six. It is the center of a trust region.
    best_fitness: Array
    first_ticket: Array  # of the rows that it proposed
    proposal_count: Array
    first_unscored: Array  # `proposal_count` at the latest score
    score_count: Array
    stagnation_count: Array  # scores since the latest improvement
    new_score_count: Array  # since the latest fit
    total_score_count: Array
    first_fitted_ticket: Array
    restart_count: Array
    spread: Array  # a moving geometric mean of the scores' distance from the best; 0 if unknown
    prior: Prior
    region: TrustRegion
    distribution: cma.CmaState
    generation_credit: Array  # the fraction of a generation on the model that is due
    lines: LineSearches
    probe_rows: Array  # (PROBE_COUNT, D)
    probe_fitness: Array

    @property
    def is_local(self) -> Array:
        return self.phase <= RESTART


def init_search(start: Array) -> Search:
    """The state before the first proposal, which sets all that depends on the scales."""
    zero, zeros = jnp.int32(0), jnp.zeros_like(start)
    unknown = jnp.array(jnp.inf, start.dtype)
    return Search(
        phase=jnp.int32(INITIAL),
        is_handed_over=jnp.array(False),
        is_started=jnp.array(False),
        best_row=start,
        best_fitness=unknown,
        first_ticket=zero,
        proposal_count=zero,
        first_unscored=zero,
        score_count=zero,
        stagnation_count=zero,
        new_score_count=zero,
        total_score_count=zero,
        first_fitted_ticket=zero,
        restart_count=zero,
        spread=jnp.zeros_like(unknown),
        prior=init_prior(start),
        region=init_region(jnp.diag(zeros)),
        distribution=cma.init_distribution(start, zeros, jnp.ones_like(unknown)),
        generation_credit=jnp.zeros_like(unknown),
        lines=init_lines(start, unknown),
        probe_rows=jnp.tile(start[None], (PROBE_COUNT, 1)),
        probe_fitness=jnp.full(PROBE_COUNT, unknown),
    )


def create_probe_rows(start: Array, limits: Limits) -> Array:
    """Return `start`, with a step in its even genes, in its odd genes, and in both."""
    genes = jnp.arange(start.size)
    # Steps of unequal lengths, so that the interactions of a symmetric objective do not cancel.
    fractions = 1 - (genes + 1).astype(start.dtype) * _GOLDEN_FRACTION % 1 / 2
    step = fractions * limits.first_distance * min(1, (2 / start.size) ** 0.5)
    moved = jnp.where(limits.upper - start >= start - limits.lower, start + step, start - step)
    is_moved = (jnp.arange(PROBE_COUNT)[:, None] >> (genes % 2)[None]) % 2 == 1
    return jnp.where(is_moved, jnp.clip(moved, *limits.bounds)[None], start[None])


def start_phase(
    key: Array, state: Search, best_row: Array, best_fitness: Array, limits: Limits
) -> Search:
    """Set the distributions of `state.phase`, given the best row of all phases."""
    phase, distance = state.phase, limits.first_distance
    keeps_center = (phase == INITIAL) | (phase == GLOBAL_POLISH)
    row = jnp.where(keeps_center, state.best_row, best_row)
    fitness = jnp.where(keeps_center, state.best_fitness, best_fitness)
    space = SearchSpace(limits.scale, *limits.bounds)
    row = jnp.where(phase == RESTART, sample_population(key, row, 1, space, True)[0], row)
    fitness = jnp.where((phase == RESTART) | (phase == GLOBAL), jnp.inf, fitness)

    factor = jnp.diag(jnp.where(phase == LINE_POLISH, SURROGATE.polish_distance, 1) * distance)
    factor = jnp.where(phase == GLOBAL_POLISH, state.distribution.factor, factor)
    sigma, accumulation = SURROGATE.global_sigma * distance, jnp.ones_like(fitness)
    return state._replace(
        is_started=jnp.array(True),
        best_row=row,
        best_fitness=fitness,
        spread=jnp.zeros_like(fitness),
        prior=init_prior(row),
        region=init_region(factor),
        distribution=cma.init_distribution(row, sigma, accumulation),
        lines=init_lines(row, fitness),
    )


def record_scores(
    state: Search, rows: Array, fitness: Array, is_valid: Array, is_current: Array
) -> Search:
    """Count the valid rows. Those that an earlier phase proposed are not `is_current`."""
    is_probe = jnp.all(state.probe_rows[:, None] == rows[None], 2) & is_valid[None]
    probe_fitness = jnp.where(is_probe, fitness[None], jnp.inf).min(1)
    fitness, count = jnp.where(is_current, fitness, jnp.inf), is_current.sum(dtype=jnp.int32)
    index = jnp.argmin(fitness)
    best = jnp.minimum(fitness[index], state.best_fitness)
    spread = _update_spread(state.spread, subtract_scores(fitness, best))
    margin = 10 * compute_rounding_error(jnp.where(jnp.isfinite(best), best, 0))
    has_improved = best + margin < state.best_fitness
    return state._replace(
        best_row=jnp.where(fitness[index] < state.best_fitness, rows[index], state.best_row),
        best_fitness=best,
        spread=spread,
        first_unscored=jnp.where(count > 0, state.proposal_count, state.first_unscored),
        score_count=state.score_count + jnp.where(state.is_started, count, 0),
        stagnation_count=jnp.where(has_improved, 0, state.stagnation_count + count),
        new_score_count=state.new_score_count + count,
        total_score_count=state.total_score_count + jnp.where(state.is_started, count, 0),
        probe_fitness=jnp.minimum(state.probe_fitness, probe_fitness),
    )


def _update_spread(spread: Array, excess: Array) -> Array:
    is_used = (excess > 0) & (excess < jnp.inf)
    count = is_used.sum(dtype=excess.dtype)
    latest = jnp.exp(divide_or_zero(jnp.log(jnp.where(is_used, excess, 1)).sum(), count))
    weight = jnp.where((spread > 0) | (count == 0), (1 - SURROGATE.spread_rate) ** count, 0)
    return spread**weight * latest ** (1 - weight)


def advance_phase(
    state: Search, best_fitness: Array, limits: Limits, resolution: float, next_ticket: Array
) -> Search:
    """Select the next phase if this one has ended.

    `best_fitness` is that of all phases, and `resolution` is the genes' machine epsilon.
    """
    phase, genes = state.phase, max(state.best_row.size, SURROGATE.min_counted_genes)
    factor = jnp.where(phase == GLOBAL, state.distribution.factor, state.region.factor)
    shortest = SURROGATE.converged_distance * limits.scale + 2 * resolution * abs(state.best_row)
    is_converged = (phase != LINES) & ~jnp.any(compute_row_norms(factor) > shortest)
    limit = jnp.where(phase == LINES, SURROGATE.line_stagnation, SURROGATE.global_stagnation)
    limit = jnp.where(state.is_local, SURROGATE.local_stagnation, limit)
    is_at_start = (phase == INITIAL) & jnp.all(state.best_row == state.probe_rows[0])
    is_at_start &= state.spread > 0
    limit = jnp.where(is_at_start, SURROGATE.start_stagnation, limit) * genes
    # Pending rows delay each contraction, so a count of scores alone would miss a narrow basin.
    is_wide = jnp.all(compute_row_norms(factor) > SURROGATE.narrowest_basin * limits.scale)
    is_stagnant = (state.stagnation_count >= limit) & ~(is_at_start & is_wide)
    is_separable = (phase == INITIAL) & _is_separable(state.probe_fitness, state.best_row.size)
    length = jnp.where(is_separable, SURROGATE.separable_delay, SURROGATE.max_phase_length) * genes
    gap = subtract_scores(state.best_fitness, best_fitness)
    is_dominated = (state.spread < SURROGATE.min_spread_ratio * gap) & (state.score_count >= limit)
    is_done = is_dominated | is_converged | is_stagnant | (state.score_count >= length)
    is_done = state.is_started & (is_done | state.lines.is_full)

    has_budget = state.total_score_count < SURROGATE.restart_budget * genes
    following = jnp.where(phase <= LINE_POLISH, GLOBAL, RESTART)
    following = jnp.where(is_separable, LINES, following)
    following = jnp.where(phase == LINES, LINE_POLISH, following)
    following = jnp.where(phase == GLOBAL, GLOBAL_POLISH, following)
    is_last = (~has_budget & (following == RESTART)) | jnp.isinf(state.best_fitness)
    zero, is_restart = jnp.int32(0), ~is_last & ((following == GLOBAL) | (following == RESTART))
    advanced = state._replace(
        phase=following.astype(phase.dtype),
        is_handed_over=state.is_handed_over | is_last,
        is_started=jnp.array(False),
        first_ticket=next_ticket,
        proposal_count=zero,
        first_unscored=zero,
        score_count=zero,
        stagnation_count=zero,
        new_score_count=zero,
        first_fitted_ticket=jnp.where(phase == GLOBAL, state.first_fitted_ticket, next_ticket),
        restart_count=state.restart_count + is_restart.astype(jnp.int32),
    )
    return select_tree(is_done, advanced, state)


def _is_separable(probe_fitness: Array, gene_count: int) -> Array:
    """Whether the effects of the steps in the even genes and in the odd genes add up."""
    is_scored = jnp.isfinite(probe_fitness).all()
    start, even, odd, both = jnp.where(is_scored, probe_fitness, 0)
    effect = jnp.minimum(abs(even - start), abs(odd - start))
    rounding = 16 * jnp.finfo(start.dtype).eps * abs(jnp.stack([start, even, odd, both])).max()
    tolerance = SURROGATE.separability_tolerance * effect + rounding
    is_additive = (abs((both - odd) - (even - start)) <= tolerance) & (effect > 100 * rounding)
    return is_additive | (gene_count == 1)
