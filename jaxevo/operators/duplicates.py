"""Keep the children of a discrete search distinct from the points that it has already scored."""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random
from jaxevo.operators.discrete_moves import mutate_discrete_genes

TABLE_SIZE = 2**14  # hashes, and the number of evaluations during which the table is used
_MAX_ROUND_COUNT = 32  # mutations of one duplicate


def create_table() -> Array:
    """A direct-mapped table of hashes. A collision forgets the earlier point."""
    return jnp.zeros(TABLE_SIZE, jnp.uint32)


def _hash_rows(rows: Array) -> Array:
    key, column = random.wrap_key(jnp.ones(2, jnp.uint32)), jnp.arange(rows.shape[1])[None]
    return random.sample_bits_at(key, column, rows.astype(jnp.int32)).sum(1, dtype=jnp.uint32)


def replace_duplicates(
    key: Array, rows: Array, table: Array, generation: Array, types: GeneTypes, space: SearchSpace
) -> tuple[Array, Array]:
    """Mutate each row until it is in neither `table` nor an earlier row, and add all to `table`.

    It does nothing after `TABLE_SIZE` evaluations: a run that long has a cheap objective.
    """
    member = jnp.arange(len(rows), dtype=jnp.int32)

    def find_duplicates(rows: Array) -> Array:
        hashes = _hash_rows(rows)
        slots = hashes % TABLE_SIZE
        first = jnp.full(TABLE_SIZE, len(rows), jnp.int32).at[slots].min(member)[slots]
        return (table[slots] == hashes) | ((first != member) & (hashes[first] == hashes))

    def mutate_duplicates(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, rows, is_duplicate = carry
        mutated = mutate_discrete_genes(
            random.split(key, _MAX_ROUND_COUNT)[index], rows, types, space
        )
        rows = jnp.where(is_duplicate[:, None], mutated, rows)
        return index + 1, rows, find_duplicates(rows)

    def make_distinct() -> tuple[Array, Array]:
        _, distinct, _ = lax.while_loop(
            lambda carry: (carry[0] < _MAX_ROUND_COUNT) & carry[2].any(),
            mutate_duplicates,
            (jnp.int32(0), rows, find_duplicates(rows)),
        )
        return distinct, _hash_rows(distinct)

    is_active = generation < TABLE_SIZE // len(rows)
    rows, hashes = lax.cond(is_active, make_distinct, lambda: (rows, jnp.zeros_like(table[member])))
    # Among rows that share a slot, a scatter may keep any. The maximum is the same on all devices.
    slots = jnp.where(is_active, hashes % TABLE_SIZE, TABLE_SIZE)
    return rows, table.at[slots].set(0, mode="drop").at[slots].max(hashes, mode="drop")
