"""What segment ids mean for a recurrence. Every path of every op starts from these marks.

Padding is skipped, so a document goes on after it, and the first token continues the initial state.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch, like
from jax_fused._op.time_shards import TimeShards, selected
from jax_fused._runtime.settings import Backend

PADDING, CONTINUES, RESTARTS = 0, 1, 2  # A kernel reads 0 past the end.


@dataclasses.dataclass(frozen=True)
class MarksConfig(Config):
    block: int


MARKS = Kernel(
    "jax_fused._ops.scan.common.kernels.marks:scan_marks",
    lambda _: MarksConfig(64),
    axes={"bt": "ids marks", "**": "grid"},
)


def marks_by_kernel(backend: Backend, ids: jax.Array | None, time: TimeShards) -> jax.Array | None:
    """`marks_of` in one launch. XLA takes three, which a short scan would feel."""
    if ids is None or ids.dtype != jnp.int32 or time.count > 1:
        return marks_of(ids, time)
    config = MARKS.config(backend)
    grid = (len(ids), cdiv(ids.shape[1], config.block))
    return launch(MARKS, backend, config, grid, {"ids": ids}, {"marks": like(ids)})["marks"]


def marks_of(segment_ids: jax.Array | None, time: TimeShards) -> jax.Array | None:
    """One of the three marks for each token, as int32 [b, t]."""
    if segment_ids is None:
        return None
    is_real = segment_ids >= 0
    if time.count == 1:
        return _marks(is_real, segment_ids)
    earlier = _last_on_earlier_shards(time, is_real, segment_ids)
    joined = (jnp.concatenate(x, 1) for x in zip(earlier, (is_real, segment_ids), strict=True))
    return _marks(*joined)[:, 1:]


def _last_on_earlier_shards(time: TimeShards, is_real: jax.Array, ids: jax.Array) -> tuple:
    """Whether they have a real token, and the id of their last. Both are [b, 1]."""
    from_end = is_real[:, ::-1].argmax(1, keepdims=True)
    own = is_real.any(1, keepdims=True), jnp.take_along_axis(ids[:, ::-1], from_end, 1, mode="clip")
    nothing = jax.tree.map(jnp.zeros_like, own)
    return time.preceding(lambda early, late: selected(late[0], late, early), nothing, own)


def _marks(is_real: jax.Array, segment_ids: jax.Array) -> jax.Array:
    previous = last_before(is_real)
    previous_ids = jnp.take_along_axis(segment_ids, jnp.maximum(previous, 0), 1, mode="clip")
    restarts = (previous >= 0) & (previous_ids != segment_ids)
    return jnp.where(is_real, jnp.where(restarts, RESTARTS, CONTINUES), PADDING).astype(jnp.int32)


def last_before(is_real: jax.Array) -> jax.Array:
    """For each position of [b, t], the last real one before it, or -1."""
    positions = jax.lax.broadcasted_iota(jnp.int32, is_real.shape, 1)
    latest = jax.lax.cummax(jnp.where(is_real, positions, -1), 1)
    return jax.lax.pad(latest, jnp.int32(-1), [(0, 0, 0), (1, -1, 0)])


def replaced(array: jax.Array, marks: jax.Array | None, mark: int, value: float) -> jax.Array:
    """`array` [b, t, ...] with `value` at each token that has `mark`."""
    if marks is None:
        return array
    return jnp.where(jnp.expand_dims(marks == mark, range(2, array.ndim)), value, array)


def without_padding(array: jax.Array, marks: jax.Array | None) -> jax.Array:
    """Padding may hold anything, NaN included."""
    return replaced(array, marks, PADDING, 0)
