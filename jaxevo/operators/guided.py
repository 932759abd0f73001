"""A mutation for many genes: an evolution strategy that moves one mean along a rank gradient."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from jaxevo.core.contracts import Distribution
from jaxevo.core.search_space import SearchSpace
from jaxevo.distributions import gradient_estimation as gradients
from jaxevo.distributions import guided_search, magnitudes
from jaxevo.distributions.guided_search import Guide, GuidedState, ScoredSamples
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, promote_to_float32
from jaxevo.operators import bound_probes, noise
from jaxevo.operators.base import Context, Operator, Outcome, get_best_row, mark_best_parent
from jaxevo.operators.config import record_config

# Among the mutants, the mean is first, the bound probes follow, and the scale probes are last.
_MEAN_INDEX, _SCALE_PROBE_INDICES = 0, slice(-2, None)


class SampleGeometry(NamedTuple):
    scale: Array  # (D,), after all corrections
    deviation: Array  # (D,), of the samples: lower near a bound
    bound_probes: bound_probes.BoundProbes | None  # None without bounds
    scale_probe_multiple: Array  # (N,), of the scale probes' offset: 1 or 2 for them, and else 0
    is_probe: Array  # (N,), of either kind


@record_config
def guided_mutation(guide: Guide = None) -> Operator:
    """Sample the mutants around one mean, and move the mean along the gradient of their ranks.

    With standardized ranks w, `g = Σ wᵢ (xᵢ − mean)` estimates the gradient (Salimans et al.,
    2017), and sigma follows Rechenberg's success rule. docs/adaptive.md has all equations.

    Args:
        guide: An optax optimizer that moves the mean, in the genes' own units. It gets the
            gradient's direction with a root mean square of 1, and the mean's score as `value`.
            The default is momentum, with steps proportional to sigma that decay under noise.
    """
    check_guide(guide)
    init, update = Partial(_init, guide), Partial(_update, guide)
    return Operator(_mutate, init, update, _resample_parents, get_distribution=_get_distribution)


def check_guide(guide: Guide) -> Guide:
    if guide is not None and not isinstance(guide, optax.GradientTransformation):
        raise TypeError(
            f"guide must be an optax optimizer, such as optax.adam(0.01), but it is {guide!r}."
        )
    return guide


def _init(guide: Guide, population: Array) -> GuidedState:
    return guided_search.init_distribution(promote_to_float32(population[0]), guide)


def _get_distribution(rows: Array, state: GuidedState, context: Context) -> Distribution:
    return guided_search.get_distribution(state, context.scale)


def _has_scale_probes(context: Context) -> bool:
    return guided_search.has_scale_probes(context.scale, context.mutants.size)


def _compute_geometry(state: GuidedState, context: Context) -> SampleGeometry:
    scale = guided_search.compute_scale(state, context.scale)
    multiple = jnp.zeros_like(context.mate)
    if _has_scale_probes(context):
        member = jnp.arange(multiple.size, dtype=context.mutants.dtype)
        first, second = context.mutants[_SCALE_PROBE_INDICES]
        multiple = jnp.where(member == first, 1, jnp.where(member == second, 2, multiple))
        multiple = jnp.where(state.magnitudes.probed_class > 0, multiple, 0)
    deviation, probes, is_probe = state.sigma * scale, None, multiple > 0
    if context.lower is not None or context.upper is not None:
        probes = bound_probes.assign_probes(state.mean, scale, state.sigma, context)
        deviation, is_probe = deviation * probes.damping, probes.is_active | is_probe
    return SampleGeometry(scale, deviation, probes, multiple, is_probe)


def _mutate(
    key: Array, rows: Array, state: GuidedState, context: Context
) -> tuple[Array, GuidedState]:
    (key_bound, key_scale), geometry = random.split(key), _compute_geometry(state, context)
    member = jnp.arange(len(rows), dtype=jnp.int32)
    is_sample = ~geometry.is_probe & (member != context.mutants[_MEAN_INDEX])
    samples = gradients.sample_uniform(key, is_sample, state.mean, geometry.deviation)
    if geometry.bound_probes is not None:
        samples += bound_probes.sample_offsets(key_bound, geometry.bound_probes, state.sigma)
    if _has_scale_probes(context):
        space = SearchSpace(context.scale, context.lower, context.upper)
        offset = magnitudes.sample_probe_offset(
            key_scale, state.magnitudes, state.mean, geometry.deviation, space
        )
        multiple = materialize_on_cpu(geometry.scale_probe_multiple.astype(samples.dtype))
        samples += multiple[:, None] * offset[None]
    return samples, state


def _resample_parents(key: Array, rows: Array, state: GuidedState, context: Context) -> Array:
    """Replace every parent but the best by a sample, so that rescoring informs the gradient."""
    is_kept = mark_best_parent(context) | (state.stagnation_count < 0)
    deviation = _compute_geometry(state, context).deviation
    samples = gradients.sample_uniform(key, jnp.ones(len(rows), bool), state.mean, deviation)
    return jnp.where(materialize_on_cpu(is_kept)[:, None], promote_to_float32(rows), samples)


def _update(guide: Guide, state: GuidedState, outcome: Outcome) -> GuidedState:
    context, fitness, dtype = outcome.context, outcome.fitness, state.mean.dtype
    geometry, size = _compute_geometry(state, context), len(context.mate)
    member, elite = jnp.arange(size, dtype=jnp.int32), jnp.argmin(context.fitness)
    is_sample, groups = (context.mate == member) & ~geometry.is_probe, [outcome.children]
    if context.rescore:
        is_sample = jnp.concatenate([member != elite.astype(jnp.int32), is_sample])
        groups = [outcome.parents, *groups]
    scores = jnp.where(is_sample, fitness[-is_sample.size :], jnp.inf)
    mean_score = fitness[size + context.mutants[_MEAN_INDEX]]
    is_noisy = noise.has_best_changed(outcome)
    probe_scores = bound_offset = None
    if _has_scale_probes(context):
        probe_scores = fitness[size + context.mutants[_SCALE_PROBE_INDICES]]
    if geometry.bound_probes is not None:
        threshold = jnp.where(is_noisy, scores.min(), mean_score)
        bound_offset = bound_probes.sum_successful_offsets(
            geometry.bound_probes, outcome, threshold
        )
    sampled = ScoredSamples(
        scores=scores,
        direction=gradients.estimate_descent_direction(scores, state.mean, groups),
        deviation=geometry.deviation,
        undamped_deviation=state.sigma * geometry.scale,
        mean_score=mean_score,
        elite_score=fitness[elite],
        lowest_score=fitness.min(),
        best=get_best_row(outcome),
        is_noisy=is_noisy,
        probe_scores=probe_scores,
        bound_offset=bound_offset,
    )
    space = SearchSpace(context.scale, context.lower, context.upper)
    remaining = noise.get_remaining_fraction(context, dtype)
    return guided_search.update_distribution(state, sampled, space, remaining, guide)
