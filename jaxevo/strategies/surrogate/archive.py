"""The latest rows of a surrogate search, evaluated or pending, in a ring buffer.

Each row has a ticket: its number in the order of arrival, which also gives its slot.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.distributions.trust_region import StepRecord

NO_TICKET = NO_TAG = -1


class Entries(NamedTuple):
    rows: Array
    fitness: Array  # inf for a failed or pending row
    is_pending: Array
    tags: Array  # what the phase that proposed the row needs to learn from it, or NO_TAG
    is_genetic: Array  # whether the row comes from the genetic search's queue
    steps: StepRecord  # a row of the line searches has only its `center_fitness`
    tickets: Array

    @classmethod
    def create(cls, rows: Array) -> "Entries":
        """Entries that are neither pending nor evaluated."""
        unknown = jnp.full(len(rows), jnp.inf, rows.dtype)
        absent = jnp.full(len(rows), NO_TICKET, jnp.int32)
        is_set, zeros = jnp.zeros(len(rows), bool), jnp.zeros_like(unknown)
        steps = StepRecord(zeros, zeros, unknown)
        return cls(rows, unknown, is_set, absent, is_set, steps, absent)


class Archive(NamedTuple):
    entries: Entries
    next_ticket: Array

    @classmethod
    def create(cls, like: Array, capacity: int) -> "Archive":
        return cls(Entries.create(jnp.zeros((capacity, like.size), like.dtype)), jnp.int32(0))

    def get_entries(self, tickets: Array) -> Entries:
        """The entries in the slots of `tickets`, which later ones may have overwritten."""
        return jax.tree.map(lambda x: x[tickets % len(x)], self.entries)

    def find_evaluated(self, first_ticket: Array) -> Array:
        return (self.entries.tickets >= first_ticket) & ~self.entries.is_pending

    def find_duplicates(self, rows: Array) -> Array:
        """Whether each row equals an earlier one of `rows`, or one in the archive."""
        is_stored = jnp.all(rows[:, None] == self.entries.rows[None], 2)
        is_stored &= self.entries.tickets[None] != NO_TICKET
        return is_stored.any(1) | jnp.tril(jnp.all(rows[:, None] == rows[None], 2), -1).any(1)

    def add_pending(self, entries: Entries) -> tuple["Archive", Array]:
        """The archive with `entries`, and their new tickets."""
        count = len(entries.rows)
        tickets, is_valid = (
            self.next_ticket + jnp.arange(count, dtype=jnp.int32),
            jnp.ones(count, bool),
        )
        entries = entries._replace(is_pending=is_valid, tickets=tickets)
        return self._write_entries(entries, is_valid, self.next_ticket + count), tickets

    def add_scores(
        self, rows: Array, fitness: Array, tickets: Array, is_valid: Array
    ) -> tuple["Archive", Entries]:
        """The archive with the valid rows, and their entries.

        A row whose ticket is not pending gets a new one and no tag. Of such rows the better ones
        get the later tickets, so they are overwritten last.
        """
        stored = self.get_entries(tickets)
        is_known = is_valid & stored.is_pending & (stored.tickets == tickets)
        is_new = is_valid & ~is_known
        order = jnp.lexsort((-fitness, ~is_new))
        numbers = jnp.zeros_like(tickets).at[order].set(jnp.arange(len(rows), dtype=jnp.int32))
        entries = stored._replace(
            rows=rows,
            fitness=jnp.where(is_valid, fitness, jnp.inf),
            is_pending=jnp.zeros_like(is_valid),
            tags=jnp.where(is_known, stored.tags, NO_TAG),
            is_genetic=is_known & stored.is_genetic,
            tickets=jnp.where(is_known, tickets, self.next_ticket + numbers),
        )
        next_ticket = self.next_ticket + is_new.sum(dtype=jnp.int32)
        return self._write_entries(entries, is_valid, next_ticket), entries

    def _write_entries(self, entries: Entries, is_valid: Array, next_ticket: Array) -> "Archive":
        capacity = len(self.entries.rows)
        is_kept = is_valid & (entries.tickets >= next_ticket - capacity)
        slots = jnp.where(is_kept, entries.tickets % capacity, capacity)
        written = jax.tree.map(lambda x, y: x.at[slots].set(y, mode="drop"), self.entries, entries)
        return Archive(written, next_ticket)
