"""Splits time into slices, one for each program, where its other work would leave a GPU idle.

A slice maps the state that enters it to `decay * state + sum`. A first kernel finds those two for
each slice, a second chains them, and the scan's own kernel starts each slice from its true state.
A backward pass does the same with the state's gradient, from the last slice to the first.
Where devices share time, each chains its slices into one, and they chain those between them.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.scan.common.reference import entering_shard
from jax_fused._runtime.settings import Backend

_HALF_FULL_WAVE = 0.7  # Of a full one's time, since programs then hide less of each other's waits.
_MOST_WAVES = 4  # Past it, an unfilled last wave costs less than a split.


@dataclasses.dataclass(frozen=True)
class ChainConfig(Config):
    block: int  # Entries of the state.


CHAIN = Kernel(
    "jax_fused._ops.scan.common.kernels.time_slices:scan_chain_slices",
    lambda _: ChainConfig(256, num_warps=2),
    axes={"bn": "sums decays", "b*": "entering", "*": "first grid"},
)


def slice_length(
    length: int, programs: int, *, filling: int, repeated: float, chunk: int, shortest: int
) -> int:
    """The steps in a slice, in whole chunks, that a cost model finds fastest.

    A slice has so many `programs`, and the GPU runs `filling` programs at once. The first kernel
    takes the share `repeated` of the scan's own time. A program takes about a chunk's time to
    start, and the two extra launches take that of the `shortest` slice.
    """

    def waves(count: int) -> float:
        full, rest = divmod(count * programs, filling)
        return full + (0 if rest == 0 else _HALF_FULL_WAVE if rest <= filling / 2 else 1)

    def cost(steps: int) -> float:
        count = cdiv(length, steps)
        chaining = shortest + count if count > 1 else 0
        return (steps + chunk) * (waves(count) + repeated * waves(count - 1)) + chaining

    most = max(min(length // shortest, cdiv(_MOST_WAVES * filling, programs)), 1)
    return min((cdiv(length, chunk * count) * chunk for count in range(1, most + 1)), key=cost)


def entering_states(
    backend: Backend,
    time: TimeShards,
    first: jax.Array | None,
    shape: tuple[int, ...],
    summarise: Callable[[int], Arrays],
    *,
    reverse: bool,
) -> jax.Array:
    """The state that enters each slice, of `shape` [b, slices, ...]. Zeros may have no slices.

    `summarise(n)` returns `sums` [b, n, ...] and `slice_decays`, which may lack the last axes. They
    are of the first n slices, or with `reverse` of the last.
    """
    batch, count, *state = shape
    if time.count == 1:
        if count == 1:
            return jnp.zeros((batch, 0, *state), jnp.float32) if first is None else first[:, None]
        return _chained(backend, first, reverse, **summarise(count - 1))
    summaries = summarise(count)
    added = _chained(backend, None, reverse, **summaries)[:, 0 if reverse else -1]
    first = jnp.zeros_like(added) if first is None else first
    decays = summaries["slice_decays"]
    decay = jnp.where((decays == 0).any(1), 0, decays.prod(1))  # Another document's may be NaN.
    first = entering_shard(time, first, decay, added, reverse)
    states = _chained(backend, first, reverse, **summaries)
    return states[:, 1:] if reverse else states[:, :-1]


def _chained(
    backend: Backend,
    first: jax.Array | None,
    reverse: bool,
    sums: jax.Array,
    slice_decays: jax.Array,
) -> jax.Array:
    """The states at both ends of every slice."""
    batch, count, *state = sums.shape
    rows = 1 if slice_decays.ndim == sums.ndim else math.prod(slice_decays.shape[2:])
    columns = math.prod(state) // rows
    config = CHAIN.config(backend)
    inputs = {
        "first": (jnp.zeros(0, jnp.float32) if first is None else first).reshape(-1, rows, columns),
        "sums": sums.reshape(batch, count, rows, columns),
        "decays": slice_decays.reshape(batch, count, rows, -1),
    }
    outputs = {"entering": float32(batch, count + 1, rows, columns)}
    grid = (batch, rows, cdiv(columns, config.block))
    results = launch(CHAIN, backend, config, grid, inputs, outputs, reverse=run_time(int(reverse)))
    return results["entering"].reshape(batch, count + 1, *state)
