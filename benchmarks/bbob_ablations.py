"""The variants that benchmarks.bbob compares with `adaptive` and `published`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxevo
from benchmarks.timing import replace_operators
from jaxevo import operators
from jaxevo.operators.covariance import compute_population_size, covariance_mutation

DISTANCES = (operators.pairwise_distance, operators.nearest_distance, operators.best_distance)
# Which criterion fills each of the quotas K1, K2 and K3, and which distance Eq. 18 is.
FITNESS, DIVERSITY, IMPROVEMENT = range(3)
SELECTIONS = {
    "Algorithm 6": ((FITNESS, DIVERSITY, IMPROVEMENT), 0),
    "without fitness": ((DIVERSITY, DIVERSITY, IMPROVEMENT), 0),
    "without diversity": ((FITNESS, FITNESS, IMPROVEMENT), 0),
    "without improvement rate": ((FITNESS, DIVERSITY, FITNESS), 0),
    "fitness alone (truncation)": ((FITNESS, FITNESS, FITNESS), 0),
    "distance to the nearest": ((FITNESS, DIVERSITY, IMPROVEMENT), 1),
    "distance to the best": ((FITNESS, DIVERSITY, IMPROVEMENT), 2),
}
PARTS = {
    "shape": "without the covariance",
    "mirroring": "without mirrored pairs",
    "orthogonality": "without orthogonal steps",
    "one_gene": "without coordinate search",
    "pooling": "without accumulated generations",
    "far": "without random restarts",
    "restarts": "without any restarts",
}


def _select(criteria, distance, key, outcome, state):
    """Algorithm 6. Its variants are arrays, so they all share one compiled program."""
    key_quotas, key_alpha, key_pairs = jax.random.split(key, 3)
    fitness, size = outcome.fitness, len(outcome.parents)
    quotas = jnp.stack(operators.draw_quotas(key_quotas, size))
    k1, k2, k3 = jnp.zeros_like(quotas).at[criteria].add(quotas)
    pool_index = jnp.argsort(jnp.argsort(fitness)).astype(k1.dtype) - k1
    alpha = jnp.clip(0.9 + 0.05 * jax.random.normal(key_alpha, fitness.shape), 0.8, 1)
    costs = (
        operators.weighted_fitness(fitness, jax.lax.switch(distance, DISTANCES, outcome), alpha),
        jnp.where(jnp.isfinite(fitness), -jnp.pad(outcome.improvement, (size, 0)), jnp.inf),
    )
    diverse, improving = operators.tournaments(
        key_pairs, pool_index, 2 * size - k1, costs, (k2, k3)
    )
    return (pool_index < 0) | diverse | improving, state


def create_selection_variants(optimizer):
    """The optimizer with each variant of Algorithm 6."""

    def create_variant(criteria, distance):
        selection = jaxevo.Operator(Partial(_select, np.array(criteria), np.int32(distance)))
        return replace_operators(optimizer, selection=selection)

    return {name: create_variant(*settings) for name, settings in SELECTIONS.items()}


def create_part_variants(dimension):
    """`adaptive` with each of its parts changed or disabled."""
    size = compute_population_size(dimension)
    variants = {
        name: jaxevo.genetic(size, mutation=covariance_mutation([part]), crossing_share=0.0)
        for part, name in PARTS.items()
    }
    return variants | {
        "the pair copies instead of crossing": jaxevo.adaptive(p_crossover=0.0),
        "half of the members cross": jaxevo.adaptive(crossing_share=0.5),
    }
