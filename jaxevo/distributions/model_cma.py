"""CMA-ES on a model of the fitness, which smooths a rugged objective, after lq-CMA-ES."""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.search_space import reflect
from jaxevo.distributions import cma
from jaxevo.distributions.hyperparameters import SURROGATE
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.distributions.quadratic_model import Model
from jaxevo.kernels import random, ranking


def iterate_on_model(
    key: Array, state: cma.CmaState, model: Model, count: Array, bounds: tuple[Array, Array]
) -> cma.CmaState:
    """Run `count` generations, in which `model` ranks the samples and nothing is evaluated."""
    size, (lower, upper) = SURROGATE.model_population_size, bounds

    def run_generation(index: Array, state: cma.CmaState) -> cma.CmaState:
        own_key = random.wrap_key(random.sample_bits_at(key, index, jnp.arange(2)))
        normals = cma.sample_normals(own_key, size // 2, state.mean, is_orthogonal=True)
        samples = cma.transform_normals(state, normals, size)
        clipped = jnp.clip(samples, lower[None], upper[None])
        ranks = ranking.compute_ranks(model.predict_scores(clipped)).astype(samples.dtype)
        shifts = divide_or_zero(samples - clipped, state.deviation[None])
        ranks = ranking.compute_ranks(ranks + size * jnp.mean(shifts**2, 1))
        state = cma.update_distribution(state, normals, ranks, is_local=jnp.array(True))
        return state._replace(mean=jnp.clip(state.mean, lower, upper))

    return lax.fori_loop(jnp.int32(0), count, run_generation, state)


def preselect_samples(
    key: Array, state: cma.CmaState, model: Model, count: int, bounds: tuple[Array, Array]
) -> Array:
    """Return `count` samples, each the best of several by `model`."""
    choice_count, gene_count = SURROGATE.preselection_size, state.mean.size
    normals = random.normal(random.bits(key, (count * choice_count, gene_count)), state.mean.dtype)
    samples = reflect(state.mean[None] + normals @ state.factor.T, *(x[None] for x in bounds))
    chosen = jnp.argmin(model.predict_scores(samples).reshape(count, choice_count), 1)
    return samples.reshape(count, choice_count, gene_count)[jnp.arange(count), chosen]
