"""The three passes that join operators into a generation: breed, compare, survive."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxevo.core.search_space import clip
from jaxevo.kernels import random
from jaxevo.kernels.population import (
    Distances,
    compute_squared_distances,
    materialize_on_cpu,
    take_rows,
)
from jaxevo.kernels.replacement import replace_rows
from jaxevo.kernels.sparse import edit_and_measure
from jaxevo.operators.base import Context, Edits, Outcome
from jaxevo.operators.selection import improvement_rate

type Geometry = tuple[Array, Distances]  # the centroid of all 2N members, and squared distances

_MIN_SPARSE_ENTRIES = 2**23  # a smaller population stays in an accelerator's cache


def repair_rows(
    key: Array | None,
    proposed: Array,
    like: Array,
    context: Context,
    at: tuple[Array, Array] | None = None,
) -> Array:
    """Clip rows, or the genes `at` (member, gene) indices, and cast them to the dtype of `like`."""
    genes = clip(proposed.astype(context.scale.dtype), context.lower, context.upper, at and at[1])
    if key is None or like.dtype != jnp.bfloat16 or proposed.dtype == jnp.bfloat16:
        return genes.astype(like.dtype)
    bits = random.sample_bits_at(key, *(at or jnp.indices(like.shape, sparse=True)))
    return random.round_to_bfloat16(bits, genes)


def breed(
    parents: Array,
    crossed: Array,
    mutated: Array | Edits,
    context: Context,
    active: ArrayLike = True,
    key: Array | None = None,
) -> Array:
    """Algorithm 3, line 23: each member's child, from its own group's operator, inside the bounds.

    Where `active` is false, the children are their parents. With a key, bfloat16 rounds at random.
    """
    children = _apply_proposal("crossover", parents, crossed, context, active, key)
    return _apply_proposal("mutation", children, mutated, context, active, key)


def _apply_proposal(
    role: Literal["crossover", "mutation"],
    rows: Array,
    proposal: Array | Edits,
    context: Context,
    active: ArrayLike,
    key: Array | None,
) -> Array:
    """`rows`, with an operator's `proposal` for the members of its own group."""
    if isinstance(proposal, Edits):
        members, genes, values = _repair_edits(key, proposal, rows, context, active)
        return rows.at[members, genes].set(values, mode="drop", wrap_negative_indices=False)
    if jnp.shape(proposal) != rows.shape:
        raise ValueError(f"{role} gave genes of shape {jnp.shape(proposal)}, not {rows.shape}.")
    is_mutant = context.mate == jnp.arange(len(rows), dtype=context.mate.dtype)
    is_changed = materialize_on_cpu(active & (is_mutant if role == "mutation" else ~is_mutant))
    return jnp.where(is_changed[:, None], repair_rows(key, proposal, rows, context), rows)


def breed_and_measure(
    parents: Array,
    crossed: Array,
    mutated: Array | Edits,
    context: Context,
    active: ArrayLike = True,
    key: Array | None = None,
    is_swap: bool = False,
) -> tuple[Array, Geometry | None]:
    """`breed`, and the geometry for `compare` if sparse edits make it cheaper to compute here.

    `is_swap` says that in `crossed`, mates have only exchanged genes.
    """
    if (
        not isinstance(mutated, Edits)
        or isinstance(crossed, Edits)
        or parents.size < max(_MIN_SPARSE_ENTRIES, 2 * mutated.values.size**2 // 3)
        or parents.dtype.itemsize < 4
        or jax.sharding.get_abstract_mesh().size > 1
    ):
        return breed(parents, crossed, mutated, context, active, key), None

    def measure_densely() -> tuple[Array, Geometry]:
        children = breed(parents, crossed, mutated, context, active, key)
        return children, compute_squared_distances(parents, children)

    def measure_sparsely() -> tuple[Array, Geometry]:
        children = _apply_proposal("crossover", parents, crossed, context, active, key)
        edits = _repair_edits(key, mutated, parents, context, active)
        return edit_and_measure(parents, children, context.mate, edits, is_swap)

    return lax.platform_dependent(cpu=measure_densely, default=measure_sparsely)


def _repair_edits(
    key: Array | None, edits: Edits, parents: Array, context: Context, active: ArrayLike
) -> Edits:
    """Clip the edits to the bounds. They are all dropped unless `active`."""
    values = repair_rows(key, edits.values, parents, context, (edits.members, edits.genes))
    members, values = materialize_on_cpu((jnp.where(active, edits.members, len(parents)), values))
    return Edits(members, edits.genes, values)


def compare(
    parents: Array,
    children: Array,
    fitness: Array,
    context: Context,
    geometry: Geometry | None = None,
) -> Outcome:
    """Measure parents against children. `fitness` has the parents' scores, then the children's."""
    size = len(parents)
    fitness = jnp.where(jnp.isfinite(fitness), fitness, jnp.inf)
    centre, squares = geometry or compute_squared_distances(parents, children)
    # Without the barrier, a GPU copies the old scores before it overwrites them, and may postpone
    # the centroid to a pass that needs the scores, so that scores and distances take two passes.
    fitness, centre = lax.optimization_barrier((fitness, centre))
    step, *radii = map(jnp.sqrt, materialize_on_cpu(squares))
    improvement = improvement_rate(fitness[:size], fitness[size:], step)
    radius = jnp.concatenate(radii)
    return Outcome(parents, children, fitness, step, improvement, centre, radius, context)


def find_survivors(chosen: Array, size: int) -> Array:
    """The index among the 2N merged members of each row that `survive` returns."""
    if chosen.dtype != bool:
        return (chosen % (2 * size)).astype(jnp.int32)
    parents, children = (
        (x[:, None], x) for x in jnp.arange(2 * size, dtype=jnp.int32).reshape(2, -1)
    )
    return replace_rows(parents, ~chosen[:size], children, chosen[size:])[1]


def survive(outcome: Outcome, chosen: Array) -> tuple[Array, Array]:
    """Return the survivors' genes and fitness. `chosen` is a mask of 2N members, or N indices."""
    size = len(outcome.parents)
    if chosen.dtype == bool and chosen.shape == (2 * size,):
        scores = jnp.split(outcome.fitness, 2)
        parents, children = (outcome.parents, scores[0]), (outcome.children, scores[1])
        return replace_rows(parents, ~chosen[:size], children, chosen[size:])
    if jnp.issubdtype(chosen.dtype, jnp.integer) and chosen.shape == (size,):
        index = chosen % (2 * size)
        rows = (take_rows(half, index % size) for half in (outcome.children, outcome.parents))
        return jnp.where(index[:, None] >= size, *rows), take_rows(outcome.fitness, index)
    raise ValueError(
        f"selection must give {size} indices or a mask of {2 * size} booleans, "
        f"but it gave {chosen.dtype} of shape {chosen.shape}."
    )
