"""The phases of `covariance_mutation`: where each starts, when it ends, and which one follows."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import clip, compute_box_scale, get_bounds, interpolate_bounds
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import compute_max_step, divide_or_zero, subtract_scores
from jaxevo.kernels import random
from jaxevo.operators.base import Context

# All phases but COORDINATE_SEARCH sample their mutants from a `CmaState`.
INITIAL, COORDINATE_SEARCH, REFINEMENT, LARGE_POPULATION_RESTART, RANDOM_RESTART = range(5)
_MAX_TRAVEL = 1e30  # in scales, within the range of float32
_MIN_RELATIVE_ERROR = 1e-13  # of a float64 score


class GenerationScores(NamedTuple):
    lowest: Array  # of the mutants
    median: Array  # of the mutants
    parent: Array  # the lowest of the parents
    best: Array  # the lowest of all members
    is_flat: Array  # whether the better half of the mutants tie, or every member failed


class PhaseStatistics(NamedTuple):
    age: Array  # in generations
    stagnation_count: Array  # generations without a new record
    records: Array  # (2,), the minima of the mutants' lowest and median scores
    smoothed_median: Array
    initial_best: Array  # the best parent's score when the phase began


class RestartState(NamedTuple):
    phase: Array
    distribution: cma.CmaState
    statistics: PhaseStatistics
    normals: Array  # the latest generation's, in the first rows
    proposed: Array  # its mutants before any clipping or repair, likewise
    origin: Array  # the initial values
    next_accumulation: Array  # the accumulation factor of the next large-population restart
    balance: Array  # generations charged to those restarts, minus those charged to random ones
    restart_count: Array


def init_statistics() -> PhaseStatistics:
    worst = jnp.array(jnp.inf, float)
    return PhaseStatistics(jnp.int32(0), jnp.int32(0), jnp.stack([worst, worst]), worst, worst)


def compute_rounding_error(score: Array) -> Array:
    return max(float(jnp.finfo(score.dtype).eps), _MIN_RELATIVE_ERROR) * abs(score)


def compute_limits(context: Context, like: Array) -> tuple[Array, Array, Array]:
    """Return each gene's lower bound, upper bound and longest step."""
    lower, upper = get_bounds(context.lower, context.upper, jnp.arange(like.size), like.dtype)
    max_step = jnp.minimum(compute_max_step(context.scale), upper / 2 - lower / 2)
    return lower, upper, jnp.broadcast_to(max_step, like.shape)


def compute_unit(state: RestartState, best: Array, context: Context) -> Array:
    """Return each gene's scale, enlarged if `best` is many scales from the initial values."""
    distance = abs(best - state.origin)
    # A geometric mean, so that one gene with an understated scale does not enlarge all others.
    travel = jnp.minimum(divide_or_zero(distance, context.scale), _MAX_TRAVEL)
    shared = jnp.minimum(context.scale * jnp.expm1(jnp.log1p(travel).mean()) / 2, distance.max())
    unit = jnp.maximum(jnp.maximum(context.scale, shared), COVARIANCE.travel_fraction * distance)
    return jnp.minimum(unit, compute_limits(context, best)[2])


def start_phase(
    key: Array, state: RestartState, best: Array, unit: Array, context: Context
) -> cma.CmaState:
    """Return a phase's first distribution. Its mean is `best`, except in a random restart."""
    (lower, upper, _), scale = compute_limits(context, best), context.scale
    key_mean, key_return = random.split(key)
    bits, is_random = random.bits(key_mean, (best.size,)), state.phase == RANDOM_RESTART
    is_boxed = compute_box_scale(lower, upper) / COVARIANCE.loose_box_ratio <= unit
    normal = random.normal(bits, best.dtype)
    # A gene of about the size of its unit is as likely to belong on the other side of zero.
    mean = jnp.where(abs(best) < COVARIANCE.zero_radius * unit, 0, best)
    mean += COVARIANCE.restart_radius * unit * normal

    # The best member may be on an asymptote, and the initial values may overstate the magnitudes.
    choice, exponent = random.uniform(random.bits(key_return, (2,)), best.dtype)
    is_mixed = jnp.any((scale > 0) & (scale < COVARIANCE.small_scale_ratio * scale.max()))
    has_left_scale = jnp.any(unit > COVARIANCE.runaway_ratio * scale)
    has_left_scale |= jnp.all(abs(best) < COVARIANCE.small_scale_ratio * scale)
    is_return = is_random & ~is_boxed & (is_mixed | has_left_scale)
    is_return &= choice < COVARIANCE.return_probability
    factor = COVARIANCE.min_return_factor**exponent
    origin = jnp.where(choice < COVARIANCE.return_probability / 2, 1, factor) * state.origin
    unit = jnp.where(is_return, factor * scale, unit)
    mean = clip(jnp.where(is_return, origin + unit / 2 * normal, mean), lower, upper)

    uniform = interpolate_bounds(lower, upper, random.uniform(bits, best.dtype))
    mean = jnp.where(is_random, jnp.where(is_boxed, uniform, mean), best)
    sigma = jnp.array(COVARIANCE.initial_sigmas, unit.dtype)[state.phase]
    sigma = jnp.where((state.phase == INITIAL) & ~is_boxed, COVARIANCE.unbounded_sigma, sigma)
    accumulation = jnp.where(state.phase == LARGE_POPULATION_RESTART, state.next_accumulation, 1)
    return cma.init_distribution(mean, unit * sigma, accumulation)


def update_statistics(
    state: RestartState, scores: GenerationScores, is_paused: Array
) -> PhaseStatistics:
    age, count, records, median, initial_best = state.statistics
    initial_best = jnp.where(age == 0, scores.parent, initial_best)
    latest = jnp.stack([scores.lowest, scores.median])
    # Coordinate steps must beat the best member, and other steps only their own phase.
    target = jnp.minimum(records[0], initial_best)
    beats_best = scores.lowest + compute_rounding_error(scores.lowest) < target
    beats_phase = jnp.any(latest + compute_rounding_error(latest) < records)
    is_record = jnp.where(state.phase == COORDINATE_SEARCH, beats_best, beats_phase)
    count = jnp.where(is_record, 0, jnp.where(is_paused, count, count + 1))
    rate = COVARIANCE.median_smoothing / state.distribution.accumulation_factor.astype(median.dtype)
    median = (1 - rate) * jnp.where(jnp.isinf(median), latest[1], median) + rate * latest[1]
    return PhaseStatistics(age + 1, count, jnp.minimum(records, latest), median, initial_best)


def is_searching_coordinates(tree: object) -> Array:
    """Return whether an operator's state is in that phase, which samples from no distribution."""
    return _is_in_phase(tree, COORDINATE_SEARCH)


def _is_in_phase(tree: object, phase: int) -> Array:
    return jnp.array([x.phase == phase for x in _find_states(tree)], bool).any()


def count_restarts(tree: object) -> Array:
    """Return the number of restarts in an operator's state."""
    return sum((x.restart_count for x in _find_states(tree)), jnp.int32(0))


def _find_states(tree: object) -> list[RestartState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, RestartState))
    return [node for node in nodes if isinstance(node, RestartState)]


def shift_records[T](
    tree: T, new: tuple[Array, Array], old: tuple[Array, Array], max_age: Array
) -> T:
    """Convert the records in an operator's state to a changed objective.

    `new` and `old` each hold the scores of the same mutants, and those of the same parents. Beyond
    `max_age`, the mutants' records stay, so that a phase ends although the objective oscillates.
    """

    def summarize(mutants: Array, parents: Array) -> Array:
        return jnp.stack([mutants.min(), jnp.sort(mutants)[mutants.size // 2], parents.min()])

    def shift_statistics(old_statistics: PhaseStatistics) -> PhaseStatistics:
        age, count, records, median, initial_best = old_statistics
        change = subtract_scores(summarize(*new), summarize(*old))
        records += jnp.where(age < max_age, change[:2], 0)
        return PhaseStatistics(age, count, records, median + change[1], initial_best + change[2])

    return _map_statistics(shift_statistics, tree)


def record_improvement[T](tree: T, has_improved: Array) -> T:
    """Credit the phase in an operator's state with an improvement that its scores may not show."""

    def credit_phase(old: PhaseStatistics) -> PhaseStatistics:
        return old._replace(
            stagnation_count=jnp.where(has_improved, 0, old.stagnation_count),
            initial_best=jnp.where(has_improved, jnp.inf, old.initial_best),
        )

    return _map_statistics(credit_phase, tree)


def prevent_backtracking[T](tree: T, is_prevented: Array) -> T:
    """Keep the initial phase from shrinking its steps because no mutant has beaten the start."""
    is_cleared = is_prevented & _is_in_phase(tree, INITIAL)

    def clear_initial_best(old: PhaseStatistics) -> PhaseStatistics:
        return old._replace(initial_best=jnp.where(is_cleared, jnp.inf, old.initial_best))

    return _map_statistics(clear_initial_best, tree)


def _map_statistics[T](function: Callable[[PhaseStatistics], PhaseStatistics], tree: T) -> T:
    def is_statistics(node: object) -> bool:
        return isinstance(node, PhaseStatistics)

    return jax.tree.map(
        lambda x: function(x) if is_statistics(x) else x, tree, is_leaf=is_statistics
    )


def is_dominated(state: RestartState, scores: GenerationScores) -> Array:
    """Return whether a restart's scores vary too little for it to reach the best member's."""
    median = jnp.maximum(state.statistics.smoothed_median, scores.median)
    spread = subtract_scores(median, scores.lowest) * math.sqrt(state.origin.size)
    gap = jnp.where(jnp.isfinite(scores.lowest), subtract_scores(scores.lowest, scores.best), 0)
    return (state.phase >= LARGE_POPULATION_RESTART) & (spread < COVARIANCE.min_spread_ratio * gap)


def advance_phase(without: Collection[str], state: RestartState, improved: Array) -> RestartState:
    """Select the phase that follows. `improved` is whether this one lowered the best score."""
    phase, age = state.phase, state.statistics.age
    is_large, is_random = phase == LARGE_POPULATION_RESTART, phase == RANDOM_RESTART
    cost = jnp.where(improved, age // COVARIANCE.success_discount, age)
    balance = state.balance + jnp.where(is_large, cost, jnp.where(is_random, -cost, 0))
    restart = jnp.where(
        (balance <= 0) | ("far" in without), LARGE_POPULATION_RESTART, RANDOM_RESTART
    )
    next_phase = REFINEMENT if "restarts" in without else restart
    if "one_gene" not in without:
        local_phase = jnp.where(phase == COORDINATE_SEARCH, REFINEMENT, COORDINATE_SEARCH)
        next_phase = jnp.where(improved, local_phase, next_phase)
    # A start that nothing has beaten may only have needed shorter steps.
    next_phase = jnp.where((phase == INITIAL) & ~improved, REFINEMENT, next_phase)
    accumulation = state.next_accumulation * jnp.where(is_large, COVARIANCE.accumulation_growth, 1)
    return state._replace(
        phase=next_phase.astype(phase.dtype),
        statistics=init_statistics(),
        next_accumulation=jnp.minimum(accumulation, COVARIANCE.max_accumulation),
        balance=balance,
        restart_count=state.restart_count
        + (next_phase >= LARGE_POPULATION_RESTART).astype(jnp.int32),
    )
