"""Make the operators of a genetic optimizer valid for a model with typed leaves."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxevo.core.gene_types import GeneTypes
from jaxevo.distributions.hyperparameters import COVARIANCE
from jaxevo.kernels import random
from jaxevo.operators.base import Context, Edits, Operator
from jaxevo.operators.config import describe_operator
from jaxevo.operators.crossover import is_gene_swap, sample_crossings
from jaxevo.operators.discrete_moves import mutate_discrete_genes
from jaxevo.operators.mixed import ORDERED_KINDS, extend_mutation
from jaxevo.operators.mutation import get_reset_rate
from jaxevo.operators.partitioned import partition_mutants
from jaxevo.operators.permutation_moves import cross_orders

_REAL_MUTATIONS = ("covariance", "gaussian", "guided", "scouting", "switch")


def adapt_crossover(crossover: Operator, types: GeneTypes) -> Operator:
    """`uniform_crossover` crosses permutations by order. Any other crossover is repaired."""
    apply = _swap_typed_genes if is_gene_swap(crossover) else _apply_and_repair
    return crossover._replace(apply=Partial(apply, crossover.apply, types))


def adapt_mutation(mutation: Operator, types: GeneTypes) -> Operator:
    """The built-in mutations get moves for the discrete genes. Any other one is repaired."""
    name = describe_operator(mutation)["name"]
    if name == "reset_mutation":
        return mutation._replace(apply=Partial(_reset_typed_genes, mutation.apply, types))
    if name.removesuffix("_mutation") not in _REAL_MUTATIONS:
        move = mutation.move and Partial(_move_and_repair, mutation.move, types)
        return mutation._replace(apply=Partial(_apply_and_repair, mutation.apply, types), move=move)
    ordered_count = types.get_columns(*ORDERED_KINDS).size
    has_covariance = name in ("covariance_mutation", "scouting_mutation")
    has_covariance |= name == "switch_mutation" and ordered_count <= COVARIANCE.max_default_genes
    if has_covariance and ordered_count:
        return extend_mutation(mutation, types)
    if not types.get_segments("real"):
        raise ValueError(
            "This optimizer's mutation needs a real gene, and params has only discrete leaves. Use "
            "published, or adaptive without guide, p_crossover, distance and crossing_share."
        )
    return partition_mutants(mutation, types)


def _expand_edits(proposal: Array | Edits, rows: Array) -> Array:
    if isinstance(proposal, Edits):
        entries = rows.at[proposal.members, proposal.genes]
        return entries.set(
            proposal.values.astype(rows.dtype), mode="drop", wrap_negative_indices=False
        )
    if jnp.shape(proposal) != rows.shape:
        raise ValueError(
            f"An operator gave genes of shape {jnp.shape(proposal)}, not {rows.shape}."
        )
    return proposal.astype(rows.dtype)


def _apply_and_repair(
    apply: Any, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    proposal, state = apply(key, rows, state, context)
    return types.repair_rows(_expand_edits(proposal, rows), context.space), state


def _move_and_repair(
    move: Any, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> Array:
    moved = _expand_edits(move(key, rows, state, context), rows)
    return types.repair_rows(moved, context.space)


def _swap_typed_genes(
    swap: Any, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    children, state = swap(key, rows, state, context)
    segments = types.get_segments("permutation")
    is_crossing = sample_crossings(swap.args[0], key, context.mate)
    for segment, own_key in zip(segments, random.split(key, len(segments)), strict=True):
        items = rows[:, segment.columns].astype(jnp.int32)
        items = jnp.where(is_crossing, cross_orders(own_key, items, context.mate), items)
        children = children.at[:, segment.columns].set(items.astype(rows.dtype))
    return children, state


def _reset_typed_genes(
    reset: Any, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    """Real genes are reset, and discrete ones are changed at the same rate if one was given."""
    (key_reset, key_discrete), space = random.split(key), context.space
    if types.get_segments("real"):
        latent, (scale, lower, upper) = types.convert_to_latent(rows), types.get_latent_space(space)
        latent_context = context._replace(scale=scale, lower=lower, upper=upper)
        latent = _expand_edits(reset(key_reset, latent, state, latent_context)[0], latent)
        rows = jnp.where(
            types.get_mask("real")[None], types.convert_from_latent(latent, rows), rows
        )
    rate = get_reset_rate(reset)
    return mutate_discrete_genes(key_discrete, rows, types, space, rate), state
