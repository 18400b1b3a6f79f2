"""Ragged batches in plain JAX: sequences that lie back to back, cut into pieces of one length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._op.gather import rows_or_zeros


def ends_of(lengths: jax.Array, total: int) -> jax.Array:
    """Where each sequence stops, if there is room for `total` rows."""
    room = jnp.asarray(total, jnp.int32)
    sums = lengths.clip(0, room).cumsum(dtype=jnp.int32)
    return jax.lax.cummax(jnp.minimum(sums, room))  # A sum passes the room before it can wrap.


def owners(ends: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each of so many rows' sequence, which may be one past the last, and its place there."""
    rows = jnp.arange(count, dtype=jnp.int32)
    owner = (ends[None] <= rows[:, None]).sum(1, dtype=jnp.int32)
    return owner, rows - jnp.pad(ends, (1, 0))[owner]


class Pieces(NamedTuple):
    """No piece has rows of two sequences. Their number does not depend on the lengths."""

    owner: jax.Array  # [pieces]. A spare piece has the number of sequences.
    offset: jax.Array  # [pieces]. Of its first row, in its sequence.
    rows: jax.Array  # [pieces, size]. -1 past a sequence's end.
    ends: jax.Array  # [sequences]. Where each one's pieces stop.

    @classmethod
    def of(cls, ends: jax.Array, total: int, size: int) -> "Pieces":
        edges = jnp.pad(ends, (1, 0))
        piece_ends = (-(-jnp.diff(edges) // size)).cumsum(dtype=jnp.int32)
        owner, place = owners(piece_ends, total // size + ends.shape[0])
        rows = (edges[owner] + place * size)[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        is_own = rows < rows_or_zeros(ends, owner)[:, None]
        return cls(owner, place * size, jnp.where(is_own, rows, -1), piece_ends)

    def cut(self, array: jax.Array) -> jax.Array:
        """From [total, ...] to [pieces, size, ...], with zeros between."""
        return rows_or_zeros(array, self.rows)

    def joined(self, array: jax.Array, total: int) -> jax.Array:
        """Undoes `cut`. A row that no sequence has is 0."""
        places = jnp.arange(self.rows.size, dtype=jnp.int32)
        at = jnp.full(total, -1, jnp.int32).at[self.rows.ravel()]
        sources = at.set(places, mode="drop", wrap_negative_indices=False)
        return rows_or_zeros(jax.lax.collapse(array, 0, 2), sources)
