"""Device code for states in a pool. ../slots.py has the rules, and lays the documents out."""

import triton
import triton.language as tl

from jax_fused._device.addressing import load, store
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import load_entering, slice_bounds


@triton.jit
def slot_of(slots: View, batch: tl.tensor) -> tl.tuple:
    """Where a step's row has its state, and whether it is live."""
    if slots is None:
        return batch, batch >= 0
    else:
        slot = load(slots, (batch,))
        return slot, slot >= 0


@triton.jit
def open_slice(
    documents: View,
    entering: View,
    at: tl.tuple,
    in_state: tl.tuple,
    size: tl.tensor,
    total: tl.tensor,
) -> tl.tuple:
    """A time slice's start and end, its row of the final states, and the state that enters it.

    `at` is the batch and the slice. With `documents`, each is one slice, and `entering` the pool.
    """
    if documents is None:
        first, end = slice_bounds(at[1], size, total)
        return first, end, at[0], load_entering(entering, at + in_state)
    else:
        first, end = load(documents, (at[1], 0)), load(documents, (at[1], 1))
        slot = load(documents, (at[1], 2))
        state = load(entering, (slot, slot * 0) + in_state, when=first < end)
        return first, end, slot, state


@triton.jit
def close_slice(
    documents: View,
    final_state: View,
    at: tl.tuple,
    state: tl.tensor,
    has_steps: tl.tensor,
    is_last: tl.tensor,
) -> None:
    """Stores the state after a sequence's last slice, or after any document that has steps."""
    if documents is None:
        store(final_state, at, state, when=is_last)
    else:
        tl.debug_barrier()  # Several threads may read one entry, and this takes its place.
        store(final_state, at, state, when=has_steps)
