"""Crossovers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, promote_to_float32, take_rows
from jaxevo.operators.base import Context, Operator
from jaxevo.operators.config import record_config


@record_config
def uniform_crossover(p_crossover: ArrayLike = 0.8) -> Operator:
    """Algorithm 3, lines 5 to 14: with `p_crossover`, a pair swaps each gene with chance 0.5."""
    return Operator(Partial(_swap_genes, validation.check_number("p_crossover", p_crossover, 0, 1)))


def is_gene_swap(crossover: Operator) -> bool:
    """Whether mates are known to do nothing but exchange genes."""
    return isinstance(crossover.apply, Partial) and crossover.apply.func is _swap_genes


def _get_pair_indices(mate: Array) -> Array:
    """Return an index that two mates share, so that they draw the same random numbers."""
    return jnp.minimum(jnp.arange(mate.size, dtype=mate.dtype), mate)


def sample_crossings(p_crossover: Array, key: Array, mate: Array) -> Array:
    """Line 6: a column that says whether each member's pair crosses."""
    return random.bernoulli(
        random.sample_bits_at(key, _get_pair_indices(mate)[:, None]), p_crossover
    )


def _swap_genes(
    p_crossover: Array, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    member = jnp.arange(len(rows), dtype=context.mate.dtype)
    pair = _get_pair_indices(context.mate)[:, None]
    is_crossing = sample_crossings(p_crossover, key, context.mate)
    swap_bits = random.sample_bits_at(key, pair, jnp.arange(rows.shape[1])[None, :])  # line 7
    donors = take_rows(rows, materialize_on_cpu(jnp.where(is_crossing[:, 0], context.mate, member)))
    return jnp.where(swap_bits.astype(jnp.int32) < 0, donors, rows), state  # lines 8 to 12


@record_config
def crossover_from(function: Callable[[Array, Array, Array], tuple[Array, Array]]) -> Operator:
    """A crossover from `function(key, better, worse)`, which returns one pair's two children."""
    return Operator(Partial(_cross_each_pair, function))


def _cross_each_pair(
    function: Callable[..., Any], key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    fitness, mate = context.fitness, context.mate
    pair = _get_pair_indices(mate)
    is_better = jnp.where(fitness == fitness[mate], pair != mate, fitness < fitness[mate])[:, None]
    own, other = promote_to_float32(rows), promote_to_float32(take_rows(rows, mate))
    better, worse = jnp.where(is_better, own, other), jnp.where(is_better, other, own)
    first, second = jax.vmap(function)(random.split(key, len(rows))[pair], better, worse)
    return jnp.where(is_better, first, second), state
