"""A mutation for up to a few hundred genes: CMA-ES with coordinate search and restarts."""

import math
from collections.abc import Collection
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxevo.common import validation
from jaxevo.core.contracts import Distribution
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import divide_or_zero, subtract_scores
from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import (
    compute_if,
    materialize_on_cpu,
    promote_to_float32,
    select_tree,
)
from jaxevo.operators import noise, repairs, restarts
from jaxevo.operators.base import Context, Operator, Outcome, get_best_row
from jaxevo.operators.config import record_config
from jaxevo.operators.restarts import COORDINATE_SEARCH, INITIAL, GenerationScores, RestartState

Part = Literal["shape", "mirroring", "orthogonality", "one_gene", "pooling", "far", "restarts"]

_MAX_GENE_COUNT = 4096  # A float32 covariance factor then takes 64 MiB.


def compute_population_size(gene_count: int) -> int:
    """Return the population size for one crossing pair, tuned on BBOB: 20 at 10 genes."""
    return 2 * round(4 + 2.5 * math.log(gene_count))


@record_config
def covariance_mutation(without: Collection[Part] = ()) -> Operator:
    """Sample mirrored mutants, `mean ± factor @ normal`, and update both as in CMA-ES.

    Stagnation starts a coordinate search, a refinement or a restart (Hansen, 2009), and under
    noise it lowers the learning rates instead. docs/adaptive.md has all equations.

    Args:
        without: Parts to disable, for ablations. Without "shape" only the step size adapts, and
            without "far" every restart is a large-population restart at the best member.
    """
    parts = [without] if isinstance(without, str) else without
    disabled = frozenset(validation.check_choice("without", part, get_args(Part)) for part in parts)
    apply, update = Partial(_mutate, disabled), Partial(_update, disabled)
    return Operator(apply, _init, update, get_distribution=_get_distribution)


def _init(population: Array) -> RestartState:
    if (gene_count := population.shape[1]) > _MAX_GENE_COUNT:
        raise ValueError(
            f"covariance_mutation takes at most {_MAX_GENE_COUNT:,} genes, not {gene_count:,}. "
            "Use guided_mutation."
        )
    rows, origin = jnp.zeros_like(promote_to_float32(population)), promote_to_float32(population[0])
    accumulation = jnp.asarray(COVARIANCE.initial_accumulation, rows.dtype)
    distribution = cma.init_distribution(rows[0], rows[0], accumulation)
    phase, stats, zero = jnp.int32(INITIAL), restarts.init_statistics(), jnp.int32(0)
    return RestartState(phase, distribution, stats, rows, rows, origin, accumulation, zero, zero)


def _get_distribution(rows: Array, state: RestartState, context: Context) -> Distribution:
    """Until the first phase starts, it is the start with a deviation of one scale."""
    current, scale = state.distribution, jnp.broadcast_to(context.scale, state.origin.shape)
    is_unset = (state.phase == INITIAL) & (current.deviation.max() == 0)
    deviation = jnp.where(is_unset, scale, current.deviation)
    # The exact condition number would need a decomposition in each generation.
    ratio = divide_or_zero(deviation.max(), jnp.where(deviation > 0, deviation, jnp.inf).min())
    info = {
        "step_size": divide_or_zero(deviation, scale).mean(),
        "diagonal_condition": ratio**2,
        "restarts": state.restart_count,
    }
    factor = jnp.where(is_unset, jnp.diag(scale), current.factor)
    return Distribution(current.mean, deviation, factor, info)


def _count_normals(without: frozenset[Part], context: Context) -> int:
    return context.mutants.size if "mirroring" in without else -(-context.mutants.size // 2)


def _mutate(
    without: frozenset[Part], key: Array, rows: Array, state: RestartState, context: Context
) -> tuple[Array, RestartState]:
    key_start, key_normals, key_gene = random.split(key, 3)
    rows, count = promote_to_float32(rows), context.mutants.size
    best = rows[jnp.argmin(context.fitness)]

    def start_phase() -> cma.CmaState:
        unit = restarts.compute_unit(state, best, context)
        return restarts.start_phase(key_start, state, best, unit, context)

    def sample_coordinate_steps() -> Array:
        unit = restarts.compute_unit(state, best, context)
        return _sample_coordinate_steps(key_gene, best, unit, context)

    current = compute_if(state.statistics.age == 0, start_phase, state.distribution)
    if "pooling" in without:
        current = current._replace(accumulation_factor=jnp.ones_like(current.accumulation_factor))

    is_orthogonal = "orthogonality" not in without
    normals = cma.sample_normals(key_normals, _count_normals(without, context), best, is_orthogonal)
    samples = cma.transform_normals(current, normals, count)
    proposed = compute_if(state.phase == COORDINATE_SEARCH, sample_coordinate_steps, samples)
    proposed = materialize_on_cpu(jnp.where(jnp.isfinite(proposed), proposed, best[None]))
    return rows.at[context.mutants].set(proposed), state._replace(
        distribution=current,
        normals=_replace_first_rows(state.normals, normals),
        proposed=_replace_first_rows(state.proposed, proposed),
    )


def _replace_first_rows(rows: Array, first_rows: Array) -> Array:
    """XLA:GPU makes `.at[].set` an asynchronous copy, which splits the generation's CUDA graph."""
    return jnp.concatenate([first_rows, rows[len(first_rows) :]])


def _sample_coordinate_steps(key: Array, best: Array, unit: Array, context: Context) -> Array:
    """Return copies of `best`, each with a log-uniform step in one gene."""
    gene_bits, sign_bits, length_bits, long_bits = random.bits(key, (4, context.mutants.size))
    genes = random.sample_integers(gene_bits, best.size)
    shortest, longest = (each * unit[genes] for each in COVARIANCE.coordinate_steps)
    # A gene with a small unit sometimes takes a long step, in case it started near 0 by accident.
    max_step = restarts.compute_limits(context, best)[2]
    limit = jnp.minimum(jnp.maximum(unit.max(), 1), max_step[genes])
    is_long = unit[genes] < COVARIANCE.small_scale_ratio * limit
    is_long &= random.bernoulli(long_bits, COVARIANCE.long_step_probability)
    fraction = random.uniform(length_bits, best.dtype)
    step = shortest ** (1 - fraction) * jnp.where(is_long, limit, longest) ** fraction
    step = jnp.where(random.bernoulli(sign_bits, 0.5), step, -step)
    return best[None] + jax.nn.one_hot(genes, best.size, dtype=best.dtype) * step[:, None]


def _update(without: frozenset[Part], state: RestartState, outcome: Outcome) -> RestartState:
    context, is_noisy = outcome.context, noise.have_parents_changed(outcome)
    (ranks, scores), best = materialize_on_cpu((_summarize_scores(outcome), get_best_row(outcome)))
    old, unit = state.distribution, restarts.compute_unit(state, best, context)
    accumulation, is_initial = old.accumulation_factor, state.phase == INITIAL

    is_local = 2 * jnp.sum(old.deviation <= COVARIANCE.local_sigma * unit) >= unit.size
    ranks = repairs.penalize_repairs(ranks, state, outcome, is_local)
    normals = state.normals[: _count_normals(without, context)]
    # The path grows with √λ, so with more mutants than the default, momentum would overshoot.
    has_momentum = is_local & (accumulation == 1) & ~is_noisy
    has_momentum &= ranks.size <= compute_population_size(old.mean.size)
    can_grow = _is_advancing(state, scores, outcome, is_noisy)
    new = cma.update_distribution(old, normals, ranks, has_momentum, can_grow)
    if "shape" in without:
        new = new._replace(factor=divide_or_zero(new.deviation, old.deviation).mean() * old.factor)
    is_stalled = state.statistics.stagnation_count >= COVARIANCE.clipped_delay
    is_stalled |= scores.is_flat & is_local
    is_clipped = repairs.find_clipped_genes(new, state, outcome, best, unit)
    is_clipped, is_stalled = materialize_on_cpu((is_clipped, is_stalled))
    new = repairs.shrink_genes(new, is_clipped & is_stalled, best)
    new, can_widen = _safeguard_distribution(new, scores, best, context)
    stats = restarts.update_statistics(state, scores, scores.is_flat & is_initial & can_widen)
    margin = COVARIANCE.improvement_margin * restarts.compute_rounding_error(scores.best)
    has_improved = scores.best + margin < stats.initial_best

    # Until a mutant beats the start, the steps are too long for it.
    is_too_wide = is_initial & (stats.age >= COVARIANCE.backtrack_delay) & ~is_noisy
    is_too_wide &= (scores.best >= stats.initial_best) & ~scores.is_flat
    is_too_wide &= scores.lowest > scores.best + margin
    shrunk = cma.init_distribution(best, COVARIANCE.backtrack_factor * old.deviation, accumulation)
    new, stats = materialize_on_cpu(
        (select_tree(materialize_on_cpu(is_too_wide), shrunk, new), stats)
    )

    limit = ((COVARIANCE.stagnation_limit + best.size) * accumulation).astype(jnp.int32)
    is_stagnant = stats.stagnation_count > limit
    accumulates = is_noisy & is_stagnant & (accumulation < COVARIANCE.max_accumulation)
    new = new._replace(accumulation_factor=jnp.where(accumulates, 2 * accumulation, accumulation))
    stats = select_tree(accumulates, restarts.init_statistics()._replace(age=stats.age), stats)
    is_coordinate_search = state.phase == COORDINATE_SEARCH
    state = state._replace(
        distribution=select_tree(is_coordinate_search, old, new), statistics=stats
    )

    is_converged = scores.is_flat & jnp.all(old.deviation <= COVARIANCE.converged_sigma * unit)
    is_converged &= ~is_clipped.any()
    is_degenerate = is_converged | ~jnp.isfinite(new.deviation + new.mean).all()
    is_done = (is_stagnant & ~accumulates) | restarts.is_dominated(state, scores) | is_degenerate
    trials = best.size * jnp.where(has_improved, *COVARIANCE.coordinate_trials[::-1])
    is_done = jnp.where(
        is_coordinate_search, stats.stagnation_count > trials // ranks.size, is_done
    )
    advanced = restarts.advance_phase(without, state, has_improved & ~is_noisy)
    return select_tree(materialize_on_cpu(is_done), advanced, state)


def _summarize_scores(outcome: Outcome) -> tuple[Array, GenerationScores]:
    """Return the mutants' ranks, and the statistics that control the phases."""
    parents, children = jnp.split(outcome.fitness, 2)
    mutants, best = children[outcome.context.mutants], outcome.fitness.min()
    ranks, lowest = ranking.compute_ranks(mutants), mutants.min()
    median = jnp.where(ranks == mutants.size // 2, mutants, -jnp.inf).max()
    is_tied = subtract_scores(median, lowest) <= restarts.compute_rounding_error(lowest)
    is_flat = jnp.where(jnp.isfinite(lowest), is_tied, best == lowest)
    return ranks, GenerationScores(lowest, median, parents.min(), best, is_flat)


def _is_advancing(
    state: RestartState, scores: GenerationScores, outcome: Outcome, is_noisy: Array
) -> Array:
    """Return whether the mutants score well enough for the step size to grow.

    Wider samples push the mean away from a steep wall, such as a penalty. That lengthens the path,
    which would widen the samples again, without end.
    """
    # Under noise a record is a lucky draw, so the rescored parents are the reference.
    parents = jnp.split(outcome.fitness, 2)[0]
    leading_fraction = jnp.mean(parents < scores.lowest, dtype=jnp.float32)
    is_competitive = leading_fraction <= COVARIANCE.max_leading_parents
    # Where most mutants failed, as lost jobs do, the median says nothing about the step size.
    is_record = (scores.median <= state.statistics.records[1]) | jnp.isinf(scores.median)
    return jnp.where(is_noisy, is_competitive, is_record)


def _safeguard_distribution(
    state: cma.CmaState, scores: GenerationScores, best: Array, context: Context
) -> tuple[cma.CmaState, Array]:
    """Handle plateaus, failed mutants and limits. Also return whether any step can still grow."""
    (lower, upper, max_step), deviation = restarts.compute_limits(context, best), state.deviation
    has_failed = jnp.isinf(scores.lowest) & jnp.isfinite(scores.best)
    growth = jnp.where(scores.is_flat, COVARIANCE.flat_growth, 1)
    growth = jnp.where(has_failed, COVARIANCE.failure_decay, growth)
    growth = jnp.where(growth * deviation > max_step, divide_or_zero(max_step, deviation), growth)
    margin = COVARIANCE.max_mean_violation * jnp.minimum(deviation, max_step)
    mean = jnp.where(has_failed, best, jnp.clip(state.mean, lower - margin, upper + margin))
    state = state._replace(mean=mean, factor=growth[:, None] * state.factor)
    return state, jnp.any(state.deviation < max_step)
