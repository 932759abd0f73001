"""Keep an active bound from stalling `guided_mutation`, and release genes from inactive ones.

A gene near a bound gets shorter offsets, since its slope would otherwise decide every score. They
cannot show whether it belongs there, so probe k of K moves one such gene, of index k mod K, inward.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.search_space import get_bounds
from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, promote_to_float32, take_rows
from jaxevo.operators.base import Context, Outcome

_MAX_MEAN_DISTANCE = 1e3  # in scales, so that a huge bound does not make the steps overflow


class BoundProbes(NamedTuple):
    damping: Array  # (D,), the factor of each gene's offsets, at most 1
    inward_unit: Array  # (D,), the unit of a probe's step, signed away from the nearer bound
    members: Array  # (K,), the mutants that follow the first, which is the mean
    is_active: Array  # (N,), whether a member is one of those and has a gene to test


def _group_by_probe(values: Array, probe_count: int) -> Array:
    return jnp.pad(values, (0, -values.size % probe_count)).reshape(-1, probe_count)


def assign_probes(mean: Array, scale: Array, sigma: Array, context: Context) -> BoundProbes:
    lower, upper = get_bounds(context.lower, context.upper, jnp.arange(mean.size), mean.dtype)
    distance = divide_or_zero(jnp.minimum(mean - lower, upper - mean), scale)
    has_bound = jnp.isfinite(distance)
    bounded_count = jnp.maximum(has_bound.sum(dtype=scale.dtype), 1)
    # The mean distance exceeds 1 if the genes have moved much farther than their scales.
    mean_distance = jnp.sum(jnp.where(has_bound, distance, 0) / bounded_count)
    mean_distance = jnp.clip(mean_distance, 1, _MAX_MEAN_DISTANCE)
    on_bound = GUIDED.bound_damping * sigma / mean_distance
    damping = jnp.where(scale > 0, jnp.sqrt(jnp.clip(distance + on_bound**2, 0, 1)), 1)
    unit = scale * mean_distance
    unit = jnp.where(mean - lower < upper - mean, unit, -unit)
    damping, unit = materialize_on_cpu((damping, unit))

    count = max(1, context.mutants.size // GUIDED.mutants_per_bound_probe)
    members = context.mutants[1 : 1 + min(count, GUIDED.max_bound_probes)]
    has_gene = _group_by_probe(damping < GUIDED.near_bound_damping, members.size).any(0)
    is_active = jnp.zeros(context.mate.size, bool).at[members].set(has_gene)
    return BoundProbes(damping, unit, members, is_active)


def sample_offsets(key: Array, probes: BoundProbes, sigma: Array) -> Array:
    """Return N × D offsets, which are 0 except for one log-uniform step of each active probe."""
    (key_gene, key_step), (damping, unit, members, is_active) = random.split(key), probes
    bits, count = random.bits(key_gene, (unit.size,)), members.size
    priority = _group_by_probe(jnp.where(damping < GUIDED.near_bound_damping, bits, 0), count)
    genes = jnp.minimum(jnp.argmax(priority, 0) * count + jnp.arange(count), unit.size - 1)
    fraction = random.uniform(random.bits(key_step, (count,)), unit.dtype)
    # A step as short as the samples' offsets reaches an optimum just inside the bound.
    shortest = jnp.clip(sigma * damping.max(), *GUIDED.min_probe_step_range)
    ratio = shortest / GUIDED.max_probe_step
    steps = GUIDED.max_probe_step * ratio**fraction * unit[genes]
    steps = jnp.zeros(is_active.size, steps.dtype).at[members].set(steps)
    genes = jnp.arange(is_active.size, dtype=jnp.int32).at[members].set(genes.astype(jnp.int32))
    genes, steps = materialize_on_cpu((jnp.where(is_active, genes, -1), steps))
    is_moved = genes[:, None] == jnp.arange(unit.size, dtype=jnp.int32)[None]
    return jnp.where(is_moved, steps[:, None], 0)


def sum_successful_offsets(probes: BoundProbes, outcome: Outcome, threshold: Array) -> Array:
    """Return the total offset of the probes that scored below `threshold`."""
    scores = outcome.fitness[len(outcome.parents) + probes.members]
    has_succeeded = (scores < threshold) & probes.is_active[probes.members]
    # The mean is read as it was stored, so that its rounding is not part of the offsets.
    members = (outcome.context.mutants[0], *probes.members)
    mean, *rows = (promote_to_float32(take_rows(outcome.children, each)) for each in members)
    offsets = (jnp.where(x, row - mean, 0) for x, row in zip(has_succeeded, rows, strict=True))
    return sum(offsets, jnp.zeros_like(probes.damping))
