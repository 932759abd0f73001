"""A trust-region search on a quadratic model, in a metric that follows the model's Hessian.

One row in four is a step to the model's minimum. The others are samples along the metric's axes,
which keep the model determined. docs/surrogate.md has all equations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import reflect
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.distributions.quadratic_model import Model
from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree

ROWS_PER_STEP = 4


class TrustRegion(NamedTuple):
    factor: Array  # (D, D). A sample is one of its columns away from the step.
    radius: Array  # whitened, for steps
    log_size: Array  # the sum of the logarithmic changes of `factor` by `update_radius`

    @property
    def log_radius(self) -> Array:
        """The radius in a unit that does not change."""
        return jnp.log(self.radius) + self.log_size


class StepRecord(NamedTuple):
    """What held when a step was proposed. Other scores may arrive before its own."""

    length: Array  # in radii
    log_radius: Array
    center_fitness: Array


def init_region(factor: Array) -> TrustRegion:
    radius = jnp.asarray(SURROGATE.initial_radius, factor.dtype)
    return TrustRegion(factor, radius, jnp.zeros_like(radius))


def propose_rows(
    key: Array,
    model: Model,
    minimum: Array,
    indices: Array,
    first_index: Array,
    bounds: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return a row for each of the phase's proposal `indices`, and which of them are steps.

    `first_index` is that of the first proposal since the latest score. Later steps are multiples of
    the step to `minimum`, and later samples take random directions once the axes are used up.
    """
    gene_count, dtype = minimum.size, minimum.dtype
    is_step = model.is_ready & (indices % ROWS_PER_STEP == 0)
    multipliers = jnp.array(SURROGATE.step_multipliers, dtype)
    step_number = (indices - first_index) // ROWS_PER_STEP
    is_step &= step_number < len(multipliers)
    step = jnp.where(model.is_ready, minimum - model.center, 0)
    multiples = model.center[None] + multipliers[step_number % len(multipliers), None] * step[None]
    lower, upper = (bound[None] for bound in bounds)
    steps = jnp.where(step_number[:, None] == 0, minimum[None], jnp.clip(multiples, lower, upper))

    def count_samples(index: Array) -> Array:
        return jnp.where(
            model.is_ready, index - (index + ROWS_PER_STEP - 1) // ROWS_PER_STEP, index
        )

    numbers = count_samples(indices)
    normals = random.normal(random.bits(key, (indices.size, gene_count)), dtype)
    axes = jax.nn.one_hot(numbers % gene_count, gene_count, dtype=dtype) * jnp.sign(normals)
    has_axis = numbers - count_samples(first_index) < gene_count
    directions = divide_or_zero(normals, jnp.linalg.norm(normals, axis=1, keepdims=True))
    base = (model.center + SURROGATE.sample_shift * step)[None]
    samples = base + jnp.where(has_axis[:, None], axes, directions) @ model.factor.T
    # A reflection leaves a narrow valley, so the reflected offset is shortened to its old length.
    offsets = reflect(samples, lower, upper) - base
    lengths = jnp.linalg.norm(offsets @ model.inverse.T, axis=1, keepdims=True)
    return jnp.where(is_step[:, None], steps, base + offsets / jnp.maximum(lengths, 1)), is_step


def compute_metric_change(
    model: Model, eigenvalues: Array, eigenvectors: Array, new_row_count: Array
) -> Array:
    """Return a matrix with the determinant 1 that moves the whitened Hessian towards the identity.

    A curvature that is small beside the gradient is not measurable, and changes nothing.
    """
    curvature = abs(eigenvalues) + SURROGATE.curvature_floor * jnp.linalg.norm(model.gradient)
    logarithms = jnp.log(jnp.maximum(curvature, jnp.finfo(curvature.dtype).tiny))
    limit = SURROGATE.max_log_curvature
    logarithms = jnp.clip(logarithms - logarithms.mean(), -limit, limit)
    rate = jnp.minimum(SURROGATE.metric_rate * new_row_count, SURROGATE.max_metric_rate)
    scales = jnp.exp(jnp.where(model.is_ready, -rate / 2 * (logarithms - logarithms.mean()), 0))
    return (eigenvectors * scales[None]) @ eigenvectors.T


def update_radius(
    region: TrustRegion, is_step: Array, steps: StepRecord, fitness: Array
) -> TrustRegion:
    """Update from scored steps. The new radius is relative to that of the best one."""
    lengths, log_radii, references = steps
    best = jnp.argmin(
        jnp.where(is_step, jnp.minimum(fitness, jnp.finfo(fitness.dtype).max), jnp.inf)
    )
    shortest = lengths.min(where=is_step, initial=1)
    has_score = jnp.any(is_step & jnp.isfinite(fitness))
    decay = jnp.where(has_score, SURROGATE.radius_decay * shortest, 0)
    change = jnp.where(
        is_step[best] & (fitness[best] < references[best]),
        jnp.clip(
            SURROGATE.radius_growth * lengths[best],
            SURROGATE.min_success_change,
            SURROGATE.max_success_change,
        ),
        jnp.maximum(decay, SURROGATE.min_failure_change),
    )
    radius = change * jnp.exp(jnp.where(is_step[best], log_radii[best] - region.log_size, 0))
    # The samples' distance follows a fraction of the radius.
    change = (SURROGATE.sample_distance * radius) ** SURROGATE.sample_distance_rate
    radius = jnp.clip(radius / change, *SURROGATE.radius_range)
    updated = TrustRegion(change * region.factor, radius, region.log_size + jnp.log(change))
    return select_tree(is_step.any(), updated, region)
