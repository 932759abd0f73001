"""Mutations with fixed settings."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.core.search_space import get_bounds, reflect
from jaxevo.kernels import random
from jaxevo.kernels.population import promote_to_float32, take_rows
from jaxevo.operators.base import Context, Edits, Operator
from jaxevo.operators.config import record_config

type Reset = Literal["normal", "uniform"] | None


@record_config
def reset_mutation(p_mutation: ArrayLike | None = None, reset: Reset = None) -> Operator:
    """Algorithm 3, lines 16 to 22: with `p_mutation`, a gene is replaced by a random value.

    Args:
        p_mutation: The probability for each gene. By default `min(0.2, 8 / genes)`.
        reset: "normal" draws from N(-1, 1) and reflects into any bounds. "uniform" draws between a
            gene's two finite bounds, or else from U(-1, 1). By default a gene with two finite
            bounds is uniform and any other is normal.
    """
    validation.check_choice("reset", reset, ("normal", "uniform", None))
    if p_mutation is None:
        return Operator(Partial(_reset_sparse, reset))
    p_mutation = validation.check_number("p_mutation", p_mutation, 0, 1)
    return Operator(Partial(_reset_dense, reset, p_mutation))


def get_reset_rate(apply: Any) -> Array | None:
    """The `p_mutation` that was given to `reset_mutation`, from its `apply`."""
    return apply.args[1] if apply.func is _reset_dense else None


def _sample_genes(reset: Reset, key: Array, member: Array, gene: Array, context: Context) -> Array:
    """Line 19. The value depends only on the indices, so two resets of one gene agree."""
    bits, dtype = random.sample_bits_at(key, member, gene), context.scale.dtype
    fraction = random.uniform(bits, dtype)
    value = 2 * fraction - 1 if reset == "uniform" else random.normal(bits, dtype) - 1
    if context.lower is None and context.upper is None:
        return value
    lower, upper = get_bounds(context.lower, context.upper, gene, dtype)
    is_boxed = jnp.isfinite(lower) & jnp.isfinite(upper) & (reset != "normal")
    uniform = lower * (1 - fraction) + upper * fraction
    return jnp.where(is_boxed, uniform, reflect(value, lower, upper))


def _reset_dense(
    reset: Reset, p_mutation: Array, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    key_mask, key_value = random.split(key)
    member, gene = jnp.indices(rows.shape, sparse=True)
    is_reset = random.bernoulli(
        random.sample_bits_at(key_mask, member, gene), p_mutation
    )  # line 18
    values = _sample_genes(reset, key_value, member, gene, context)
    return jnp.where(is_reset, values, promote_to_float32(rows)), state


def _reset_sparse(
    reset: Reset, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Edits, Any]:
    """Equal in distribution to `_reset_dense`, at a cost that does not grow with D."""
    key_mask, key_value = random.split(key)
    shape, p_mutation = (context.mutants.size, rows.shape[1]), min(0.2, 8 / rows.shape[1])
    mutant, gene, is_reset = random.sample_sparse_indices(key_mask, shape, p_mutation)  # line 18
    member = jnp.where(is_reset, take_rows(context.mutants, mutant), len(rows))
    return Edits(member, gene, _sample_genes(reset, key_value, mutant, gene, context)), state


@record_config
def gaussian_mutation(sigma: ArrayLike = 0.1) -> Operator:
    """Add normal noise to every gene, with a deviation of `sigma` times the gene's scale."""
    return Operator(Partial(_add_noise, validation.check_number("sigma", sigma, 0)))


def _add_noise(
    sigma: Array, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    rows = promote_to_float32(rows)
    noise = random.normal(random.bits(key, (len(rows), rows.shape[1])), rows.dtype)
    deviation = jnp.asarray(sigma, rows.dtype) * context.scale
    return rows + deviation.reshape(1, -1) * noise, state


@record_config
def mutation_from(function: Callable[[Array, Array], Array]) -> Operator:
    """A mutation from `function(key, genes)`, which returns one member's child."""
    return Operator(Partial(_mutate_each_row, function))


def _mutate_each_row(
    function: Callable[..., Array], key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    return jax.vmap(function)(random.split(key, len(rows)), promote_to_float32(rows)), state
