"""Correct the scales that initial values understate, as for a gate that starts at 1e-8.

Genes are grouped into classes by the ratio of their scale to the largest scale. In each generation
two probes measure the objective's curvature along one class. A class that has less than its share
of the curvature gets a larger scale, up to the largest scale. The state does not grow with D.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxevo.core.search_space import SearchSpace, clip
from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.distributions.numerics import divide_or_zero, subtract_scores
from jaxevo.kernels import random
from jaxevo.kernels.population import compute_if, sum_and_minimize, take_rows

_CLASS_COUNT = 64  # class c has ratios from 4**-c down to 4**-(c + 1): the range of float32
_CLASS_SHIFT = 24  # the bits of a float32 below a factor of 4


class MagnitudeState(NamedTuple):
    multipliers: Array  # (_CLASS_COUNT,), of the scale of each class
    probed_class: Array  # the class of the next probes, 0 for none, or -1 before the first update


def init_magnitudes(dtype: DTypeLike) -> MagnitudeState:
    return MagnitudeState(jnp.ones(_CLASS_COUNT, dtype), jnp.int32(-1))


def _classify_genes(scale: Array) -> Array:
    """Return each gene's class, or 0 for a scale of 0. The exponent bits replace a logarithm."""
    ratio = divide_or_zero(scale, scale.max()).astype(jnp.float32)
    distance = np.float32(1).view(np.int32) - lax.bitcast_convert_type(ratio, jnp.int32)
    return jnp.where(scale > 0, distance >> _CLASS_SHIFT, 0)


def _survey_classes(state: MagnitudeState, scale: Array) -> tuple[Array, Array]:
    """Return the size of the probed class, and how many classes lie between it and the next one.

    The barrier keeps both results for both callers, so that XLA merges their reductions into one.
    """
    classes = _classify_genes(scale)
    distance = (classes - state.probed_class - 1) & (_CLASS_COUNT - 1)
    distance = jnp.where(classes >= GUIDED.first_probed_class, distance, _CLASS_COUNT)
    is_probed = (classes == state.probed_class).astype(jnp.int32)
    count, nearest = lax.optimization_barrier(sum_and_minimize([is_probed], distance))
    return count, nearest


def correct_scale(state: MagnitudeState, scale: Array) -> Array:
    def compute_corrected() -> Array:
        return scale * take_rows(state.multipliers, _classify_genes(scale))

    return compute_if(state.probed_class > 0, compute_corrected, scale) if scale.ndim else scale


def sample_probe_offset(
    key: Array, state: MagnitudeState, mean: Array, deviation: Array, space: SearchSpace
) -> Array:
    """Return an offset from `mean` in the probed class. `deviation` is that of a sample."""

    def sample_offset() -> Array:
        is_probed = _classify_genes(space.scale) == state.probed_class
        count = jnp.maximum(_survey_classes(state, space.scale)[0], 1).astype(mean.dtype)
        length = GUIDED.scale_probe_length * jnp.sqrt(mean.size / count)
        is_positive = random.bernoulli(random.bits(key, (mean.size,)), 0.5)
        offset = jnp.where(is_probed, jnp.where(is_positive, length, -length) * deviation, 0)
        farthest = mean + 2 * offset
        return jnp.where(clip(farthest, space.lower, space.upper) == farthest, offset, -offset)

    return compute_if(state.probed_class > 0, sample_offset, jnp.zeros_like(mean))


def update_magnitudes(
    state: MagnitudeState, scale: Array, scores: Array, score_deviation: Array
) -> MagnitudeState:
    """Adapt the probed class's multiplier, and select the next class in cyclic order.

    `scale` is uncorrected, `scores` are those at 0, 1 and 2 times the probe offset from the mean,
    and `score_deviation` is the standard deviation of the samples' scores.
    """
    slopes = subtract_scores(scores[1:], scores[:-1])
    curvature = abs(subtract_scores(slopes[1], slopes[0])) / 2
    ratio = jnp.where(curvature > 0, divide_or_zero(score_deviation, curvature), jnp.inf)
    ratio = jnp.where(jnp.isfinite(scores).all(), ratio, 0)
    change = jnp.clip(ratio**GUIDED.class_exponent, *GUIDED.class_change_range)
    # Equal scores of all samples carry no information about one class.
    change = jnp.where(score_deviation > 0, change, 1).astype(scale.dtype)
    index = np.arange(_CLASS_COUNT, dtype=np.int32)
    multipliers = state.multipliers * jnp.where(index == state.probed_class, change, 1)
    multipliers = jnp.clip(multipliers, 1, (4.0**index).astype(scale.dtype))

    def find_next_class() -> Array:
        _, nearest = _survey_classes(state, scale)
        next_class = (state.probed_class + 1 + nearest) & (_CLASS_COUNT - 1)
        return jnp.where(nearest < _CLASS_COUNT, next_class, 0)

    next_class = compute_if(state.probed_class != 0, find_next_class, jnp.int32(0))
    return MagnitudeState(multipliers, next_class)
