"""Overwrite some rows of the population in place."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels import ranking
from jaxevo.kernels.population import materialize_on_cpu, take_rows

_MIN_SCATTER_ENTRIES = 2**22  # from this size an accelerator is faster if it skips kept rows

type Rows = tuple[Array, Array]  # genes and fitness


def replace_rows(old: Rows, is_dropped: Array, new: Rows, is_kept: Array) -> Rows:
    """`old`, with its k-th dropped row replaced by the k-th kept row of `new`."""
    row_count = len(is_dropped)
    row = jnp.arange(row_count, dtype=jnp.int32)
    dropped_rank, kept_rank = (x - 1 for x in ranking.compute_running_counts(is_dropped, is_kept))

    def gather_rows() -> Rows:
        labels = jnp.where(is_kept, kept_rank, -1)
        source = ranking.look_up_values(jnp.maximum(dropped_rank, 0), labels, row)
        is_new, source = materialize_on_cpu((is_dropped, source))
        genes = jnp.where(is_new[:, None], take_rows(new[0], source), old[0])
        return genes, jnp.where(is_new, take_rows(new[1], source), old[1])

    def scatter_rows() -> Rows:
        labels = jnp.where(is_dropped, dropped_rank, -1)
        destination = ranking.look_up_values(jnp.maximum(kept_rank, 0), labels, row)
        # The barrier keeps the index arithmetic out of the kernel that moves the rows.
        destination = jnp.where(is_kept, lax.optimization_barrier(destination), row_count + row)
        options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
        genes = old[0].at[destination].set(new[0], **options)
        return genes, old[1].at[destination].set(new[1], **options)

    if old[0].size < _MIN_SCATTER_ENTRIES:
        return gather_rows()
    return lax.platform_dependent(cpu=gather_rows, default=scatter_rows)
