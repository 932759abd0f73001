"""Extend a mutation without a covariance to typed leaves, by partitioning the mutants.

Most mutants change only real genes, and the others change one discrete gene of the best member.
So the mutation's success rule never mistakes the effect of a discrete gene for that of its step.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxevo.core.gene_types import GeneTypes
from jaxevo.kernels import random
from jaxevo.operators.base import Context, Operator, Outcome
from jaxevo.operators.discrete_moves import mutate_discrete_genes

_MUTANTS_PER_DISCRETE_MUTANT = 4


def partition_mutants(main: Operator, types: GeneTypes) -> Operator:
    """`main` for the real genes of `types`, of which there must be some."""
    apply, init, update = (Partial(each, main, types) for each in (_mutate, _init, _update))
    return Operator(apply, init, update, main.move and Partial(_move, main, types), main.config)


def _encode_rows(types: GeneTypes, rows: Array) -> Array:
    return types.convert_to_latent(rows)[:, types.get_columns("real")]


def _decode_rows(types: GeneTypes, latent: Array, rows: Array, context: Context) -> Array:
    """The real genes of `latent`, with the discrete genes of the best row."""
    best = types.convert_to_latent(rows[jnp.argmin(context.fitness)])
    latent = jnp.broadcast_to(best, rows.shape).at[:, types.get_columns("real")].set(latent)
    return types.convert_from_latent(latent, rows)


def _split_mutants(types: GeneTypes, context: Context) -> tuple[Context, Array]:
    """The context of `main`, in which the discrete mutants have mates, and those mutants."""
    count = max(1, context.mutants.size // _MUTANTS_PER_DISCRETE_MUTANT)
    count *= not types.get_mask("real").all()
    if context.mutants.size - count < 2:
        raise ValueError("With discrete leaves, this mutation needs population_size of at least 5.")
    own, others = jnp.split(context.mutants, [context.mutants.size - count])
    space = types.select_latent_space(context.space, "real")
    mate = context.mate.at[others].set(own[0])
    return context._replace(mate=mate, mutants=own, **space._asdict(), types=None), others


def _init(main: Operator, types: GeneTypes, population: Array) -> Any:
    return main.init(_encode_rows(types, population))


def _mutate(
    main: Operator, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> tuple[Array, Any]:
    key_main, key_discrete = random.split(key)
    main_context, others = _split_mutants(types, context)
    latent, state = main.apply(key_main, _encode_rows(types, rows), state, main_context)
    children = _decode_rows(types, latent, rows, context)
    if not others.size:
        return children, state
    copies = jnp.tile(rows[jnp.argmin(context.fitness)], (others.size, 1))
    changed = mutate_discrete_genes(key_discrete, copies, types, context.space)
    return children.at[others].set(changed), state


def _move(
    main: Operator, types: GeneTypes, key: Array, rows: Array, state: Any, context: Context
) -> Array:
    assert main.move is not None
    latent = main.move(key, _encode_rows(types, rows), state, _split_mutants(types, context)[0])
    return _decode_rows(types, latent, rows, context)


def _update(main: Operator, types: GeneTypes, state: Any, outcome: Outcome) -> Any:
    parents, children = _encode_rows(types, outcome.parents), _encode_rows(types, outcome.children)
    centre, context = (parents + children).mean(0) / 2, _split_mutants(types, outcome.context)[0]
    changes = {"parents": parents, "children": children, "centre": centre, "context": context}
    return main.update(state, outcome._replace(**changes))
