"""Distances between parents and children that differ in few genes, with fewer bytes read.

Sums over edits compare all pairs, because a floating-point scatter-add is not reproducible.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels.population import (
    Distances,
    compute_centroid,
    sum_jointly,
    sum_squared_differences,
    take_rows,
)


def edit_and_measure(
    parents: Array,
    children: Array,
    mate: Array,
    edits: tuple[Array, Array, Array],
    is_swap: bool = False,
) -> tuple[Array, tuple[Array, Distances]]:
    """Apply `edits` to `children`, and return them with the centroid and their squared distances.

    The column means are taken before the edits, so that XLA fuses them into the kernel that writes
    `children`. Few parents are read again: the distances of the others follow from their children.

    Args:
        parents: N × D.
        children: N × D. A row that is its own `mate` is a copy of its parent.
        mate: Each row's partner.
        edits: Rows, columns and values. An edit whose row is N or more is dropped.
        is_swap: Whether mates only exchanged genes, so that one parent of each pair is enough.
    """
    row_count, edit_index = len(parents), jnp.arange(edits[0].size, dtype=jnp.int32)
    centroid = compute_centroid(parents, children)
    old_values, parent_values = (x.at[edits[:2]].get(mode="clip") for x in (children, parents))
    changes = edits[2] - old_values
    value_sums = edits[2] + old_values
    step_changes = changes * (changes + 2 * (old_values - parent_values))
    unedited = children, centroid, edits, changes, value_sums, step_changes
    children, centroid, edits, changes, value_sums, step_changes = lax.optimization_barrier(
        unedited
    )

    rows, columns, values = edits
    same_column = columns[:, None] == columns[None]
    is_later = (
        same_column & (rows[:, None] == rows[None]) & (edit_index[:, None] < edit_index[None])
    )
    is_applied = ~(is_later | (rows[:, None] >= row_count)).any(1)
    targets = children.at[jnp.where(is_applied, rows, row_count), columns]
    children = targets.set(values, mode="drop", wrap_negative_indices=False)
    column_changes = jnp.where(same_column & is_applied[None], changes[None], 0).sum(1)
    edited_means = take_rows(centroid, columns) + column_changes / (2 * row_count)
    centroid = centroid.at[columns].set(edited_means, mode="drop")

    row_index = jnp.arange(row_count, dtype=mate.dtype)
    in_row = (row_index[:, None] == rows[None]) & is_applied[None]
    terms = step_changes, changes * (value_sums - 2 * edited_means)
    step_change, radius_change = sum_jointly([jnp.where(in_row, x[None], 0) for x in terms], 1)

    # The other rows read parent 0, which stays in the cache, and discard it.
    is_read = row_index < mate if is_swap else row_index != mate
    originals = take_rows(parents, jnp.where(is_read, row_index, 0))
    step, parent_radius, child_radius = sum_squared_differences(originals, children, centroid[None])

    def complete_rows(measured: Array, own_part: Array, mate_part: Array) -> Array:
        derived = own_part + jnp.where(mate == row_index, 0, take_rows(mate_part, mate))
        return jnp.where(is_read, measured, jnp.maximum(derived, 0))

    # Before the edits, mates have equal steps, and the sum of their squared radii is conserved.
    unedited_radius = child_radius - radius_change
    step = complete_rows(step, step_change, step - step_change)
    parent_radius = complete_rows(parent_radius, unedited_radius, unedited_radius - parent_radius)
    return children, (centroid, (step, parent_radius, child_radius))
