"""What each phase before the genetic one proposes, and what it learns from the scores."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.distributions import line_searches, model_cma, trust_region
from jaxevo.distributions.bounded_step import solve_bounded_step
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.quadratic_model import Model, fit_model
from jaxevo.kernels import random
from jaxevo.strategies.surrogate.archive import NO_TAG, Archive, Entries
from jaxevo.strategies.surrogate.phases import INITIAL, LINES, PROBE_COUNT, Limits, Search

_STEP_TAG = 0


def propose_from_model(
    key: Array, state: Search, archive: Archive, limits: Limits, indices: Array
) -> tuple[Search, Entries]:
    """Fit the model, adapt the phase's distribution to it, and sample."""
    model = _fit_archive(state, archive)
    eigenvalues, eigenvectors = jnp.linalg.eigh(model.hessian)
    radius = jnp.where(state.is_local, state.region.radius, SURROGATE.global_radius)
    minimum = solve_bounded_step(model, eigenvalues, eigenvectors, radius, *limits.bounds)
    new_count = state.new_score_count.astype(radius.dtype)
    growth = jnp.where(model.is_flat & (new_count > 0), SURROGATE.flat_growth, 1)

    def propose_local() -> tuple[Search, Entries]:
        rows, is_step = trust_region.propose_rows(
            key, model, minimum, indices, state.first_unscored, limits.bounds
        )
        is_probe = (state.phase == INITIAL) & (indices < PROBE_COUNT)
        rows = jnp.where(is_probe[:, None], state.probe_rows[indices % PROBE_COUNT], rows)
        lengths = jnp.linalg.norm(model.whiten_rows(rows), axis=1) / radius
        steps = jnp.broadcast_arrays(lengths, state.region.log_radius, state.best_fitness)
        entries = Entries.create(rows)._replace(
            tags=jnp.where(is_step & ~is_probe, jnp.int32(_STEP_TAG), NO_TAG),
            steps=trust_region.StepRecord(*steps),
        )
        change = trust_region.compute_metric_change(model, eigenvalues, eigenvectors, new_count)
        region = state.region._replace(factor=limits.limit_factor(growth * model.factor @ change))
        return state._replace(region=region, prior=model.create_prior(state.prior, change)), entries

    def propose_global() -> tuple[Search, Entries]:
        key_iterations, key_samples = random.split(key)
        credit = jnp.where(model.is_ready, SURROGATE.model_generation_rate * new_count, 0)
        count, credit = jnp.divmod(state.generation_credit + credit, 1)
        new = model_cma.iterate_on_model(
            key_iterations, state.distribution, model, count.astype(jnp.int32), limits.bounds
        )
        new = new._replace(factor=limits.limit_factor(growth * new.factor))
        rows = model_cma.preselect_samples(key_samples, new, model, indices.size, limits.bounds)
        # The first step since the latest score. Any further one would repeat it.
        is_step = model.is_ready & (indices % trust_region.ROWS_PER_STEP == 0)
        is_step &= indices < state.first_unscored + trust_region.ROWS_PER_STEP
        prior = model.create_prior(state.prior, model.inverse @ new.factor)
        entries = Entries.create(jnp.where(is_step[:, None], minimum[None], rows))
        return state._replace(distribution=new, generation_credit=credit, prior=prior), entries

    state, entries = lax.cond(state.is_local, propose_local, propose_global)
    return state._replace(new_score_count=jnp.int32(0)), entries


def propose_on_lines(state: Search, limits: Limits, indices: Array) -> tuple[Search, Entries]:
    base, length = state.lines.positions[:, 0], SURROGATE.line_length * limits.scale
    first = jnp.where(limits.is_boxed, limits.lower, jnp.maximum(base - length, limits.lower))
    last = jnp.where(limits.is_boxed, limits.upper, jnp.minimum(base + length, limits.upper))
    lines, rows, tags = line_searches.propose_rows(
        state.lines, indices, (first, last), limits.bounds
    )
    entries = Entries.create(rows)
    steps = entries.steps._replace(center_fitness=jnp.full(len(rows), state.best_fitness))
    return state._replace(lines=lines), entries._replace(tags=tags, steps=steps)


def update_distributions(state: Search, entries: Entries, is_current: Array) -> Search:
    """Learn from the scored steps of a trust region, or from the scored rows on lines."""
    tags, fitness = jnp.where(is_current, entries.tags, NO_TAG), entries.fitness
    is_step, references = state.is_local & (tags == _STEP_TAG), entries.steps.center_fitness
    line_tags = jnp.where(state.phase == LINES, tags, NO_TAG)
    return state._replace(
        region=trust_region.update_radius(state.region, is_step, entries.steps, fitness),
        lines=line_searches.record_scores(state.lines, line_tags, fitness, references),
    )


def _fit_archive(state: Search, archive: Archive) -> Model:
    """A trust region ignores failed rows, since one transient failure would ruin its model."""
    is_local, (mean, factor, *_) = state.is_local, state.distribution
    rows, fitness = archive.entries.rows, archive.entries.fitness
    is_used = archive.find_evaluated(state.first_fitted_ticket)
    is_used &= ~is_local | (jnp.isfinite(fitness) & jnp.any(rows != state.best_row[None], 1))
    # The center may be older than the archive's rows.
    has_center = is_local & jnp.isfinite(state.best_fitness)
    weights = jax.tree.map(
        lambda *pair: jnp.where(is_local, *(jnp.asarray(x, rows.dtype) for x in pair)),
        SURROGATE.local_weights,
        SURROGATE.global_weights,
    )
    return fit_model(
        jnp.concatenate([rows, state.best_row[None]]),
        jnp.append(fitness, state.best_fitness),
        jnp.append(is_used, has_center),
        jnp.where(is_local, state.best_row, mean),
        jnp.where(is_local, state.region.factor, mean.size**0.5 * factor),
        state.prior,
        weights,
        state.new_score_count.astype(rows.dtype),
    )
