"""Which inputs a token's window holds, where documents restart and padding is skipped.

Inputs are numbered by slot. Slot 0 is nothing, and reads as 0. Then come the rows of the initial
state, from slot `width` the tokens, and last one more token, whose window is the final state.
"""

import jax
import jax.numpy as jnp

from jax_fused._ops.scan.common.documents import CONTINUES, PADDING, RESTARTS, last_before


def earlier(marks: jax.Array, width: int) -> jax.Array:
    """[b, width, slots]: at [:, j], each slot's j-th predecessor in its document."""
    marks = _by_slot(marks, width)
    links = jnp.maximum(last_before(marks != PADDING), 0)
    return _followed(jnp.where(marks == RESTARTS, 0, links), marks, width)


def later(marks: jax.Array, width: int) -> jax.Array:
    """Like `earlier`, with successors."""
    marks = _by_slot(marks, width)
    from_end = last_before(marks[:, ::-1] != PADDING)[:, ::-1]
    links = jnp.where(from_end < 0, 0, marks.shape[1] - 1 - from_end)
    goes_on = (at_slots(marks, links) == CONTINUES) & (marks != PADDING)
    return _followed(jnp.where(goes_on, links, 0), marks, width)


def _by_slot(marks: jax.Array, width: int) -> jax.Array:
    marks = jnp.pad(marks, [(0, 0), (width - 1, 1)], constant_values=CONTINUES)
    return jnp.pad(marks, [(0, 0), (1, 0)], constant_values=PADDING)


def _followed(links: jax.Array, marks: jax.Array, width: int) -> jax.Array:
    found = [jnp.where(marks == PADDING, 0, jax.lax.broadcasted_iota(jnp.int32, marks.shape, 1))]
    for _ in range(width - 1):
        found.append(at_slots(links, found[-1]))
    return jnp.stack(found, 1)


def at_slots(array: jax.Array, slots: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, slots, 1, mode="promise_in_bounds")
