"""A normal distribution that learns its mean, step size and covariance from ranked samples.

The updates follow CMA-ES (Hansen, "The CMA Evolution Strategy: A Tutorial", 2016), with negative
weights. They act on a factor of the covariance, so no matrix is decomposed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.distributions.numerics import compute_row_norms, divide_or_zero
from jaxevo.kernels import random

_NEWTON_SCHULZ_ITERATIONS = 4


class CmaState(NamedTuple):
    """A sample is `mean + factor @ normal`."""

    mean: Array  # (D,)
    factor: Array  # (D, D), including the step size
    path: Array  # (D,), the evolution path: standard normal if the ranks are random
    accumulation_factor: Array  # this many generations act as one with a larger population

    @property
    def deviation(self) -> Array:
        """Each gene's standard deviation."""
        return compute_row_norms(self.factor)


def init_distribution(mean: Array, deviation: Array, accumulation_factor: Array) -> CmaState:
    return CmaState(mean, jnp.diag(deviation), jnp.zeros_like(mean), accumulation_factor)


def _multiply(*matrices: Array) -> Array:
    return jnp.linalg.multi_dot(matrices, precision="highest")


def sample_normals(key: Array, count: int, like: Array, is_orthogonal: bool) -> Array:
    """Return `count` standard normal vectors `like` this one, optionally nearly orthogonal."""
    normals = random.normal(random.bits(key, (count, like.size)), like.dtype)
    if not is_orthogonal:
        return normals
    # Newton-Schulz iterations need only products, and favour no direction.
    frame = normals / (math.sqrt(count) + math.sqrt(like.size) + 0.5)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        frame = 1.5 * frame - 0.5 * _multiply(frame, frame.T, frame)
    lengths = [jnp.linalg.norm(each, axis=1, keepdims=True) for each in (normals, frame)]
    return jnp.where(lengths[1] > 0, frame * divide_or_zero(*lengths), normals)


def transform_normals(state: CmaState, normals: Array, count: int) -> Array:
    """Return `count` samples: one for each normal, followed by their mirror images."""
    steps = _multiply(normals, state.factor.T)
    return state.mean[None] + jnp.concatenate([steps, -steps])[:count]


def update_distribution(
    state: CmaState, normals: Array, ranks: Array, is_local: Array, can_grow: ArrayLike = True
) -> CmaState:
    """Update from the `ranks` of the samples that `transform_normals` made from `normals`.

    With `is_local`, the mean has momentum, which is faster in one basin and worse across many.
    Without `can_grow`, a long evolution path does not enlarge the step size.
    """
    mean, factor, path, accumulation = state
    log_weights = np.log((ranks.size + 1) / 2 / np.arange(1, ranks.size + 1))
    positive, negative = (x / x.sum() for x in np.maximum([log_weights, -log_weights], 0))
    mean_weights = positive - COVARIANCE.negative_weight * negative

    def sum_pairs(weights: np.ndarray, mirror_sign: int) -> Array:
        own, mirrored = jnp.split(jnp.asarray(weights, mean.dtype)[ranks], [len(normals)])
        return own + mirror_sign * jnp.pad(mirrored, (0, own.size - mirrored.size))

    sample_size = 1 / float(np.sum(mean_weights**2))  # the effective one, of this generation
    mu_eff = accumulation * sample_size
    cumulation_rate = (mu_eff + 2) / (mean.size + mu_eff + 5) / accumulation
    rank_one = 1 / ((mean.size + 2) ** 2 + mu_eff) / accumulation
    rank_mu = jnp.minimum(rank_one * mu_eff, 0.5 / accumulation)

    weights = sum_pairs(mean_weights, -1)
    direction = _multiply(weights, normals)
    momentum = jnp.where(is_local, COVARIANCE.local_momentum * path, 0)
    mean += _multiply(factor, direction + momentum) / accumulation
    limit = jnp.where(can_grow, _compute_growth_limit(path, direction, sample_size), 0)
    path_gain = jnp.sqrt(cumulation_rate * (2 - cumulation_rate) / jnp.sum(weights**2))
    path = (1 - cumulation_rate) * path + path_gain * direction

    # factor ← factor · (I + Σ rateᵢ vᵢ vᵢᵀ − rank_one · I), over the normals and the path.
    vectors = jnp.concatenate([normals, path[None]])
    rates = jnp.append(rank_mu * sum_pairs(positive - negative, 1), rank_one)
    factor = (1 - rank_one) * factor + _multiply(factor, vectors.T, rates[:, None] * vectors)
    excess = jnp.mean(path**2) - jnp.where(is_local, COVARIANCE.local_path_target, 1)
    rate = jnp.where(is_local, COVARIANCE.local_step_size_rate, 1) * cumulation_rate / 2
    return CmaState(mean, jnp.exp(jnp.minimum(limit, rate * excess)) * factor, path, accumulation)


def _compute_growth_limit(path: Array, direction: Array, sample_size: float) -> Array:
    """The highest log(factor) of the step size in one generation.

    With more samples than genes, steps that overshoot an optimum lengthen the path too. So then
    the step size grows quickly only while the steps keep their direction.
    """
    if sample_size <= max(path.size, COVARIANCE.large_sample_size):
        return jnp.ones((), path.dtype)
    lengths = jnp.linalg.norm(path) * jnp.linalg.norm(direction)
    is_aligned = jnp.sum(path * direction) > COVARIANCE.aligned_cosine * lengths
    return jnp.where(is_aligned, 1, COVARIANCE.unaligned_growth).astype(path.dtype)
