"""Splits time into spans, one for each program, where its other work would leave a GPU idle.

A span maps the state that enters it to `decay * state + sum`. A first kernel finds those two for
each span, a second chains them, and the scan's own kernel starts each span from its true state.
A backward pass does the same with the state's gradient, from the last span to the first.
Where devices share time, each chains its spans into one, and they chain those between them.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.scan.common.reference import entering_shard
from jax_fused._runtime.settings import Backend

_CHAINED_AT_ONCE = 256
_HALF_FULL_ROUND = 0.7  # Of a full one's time, since programs then hide less of each other's waits.
_MOST_ROUNDS = 4  # Past it, an unfilled last round costs less than a split.


def span_length(
    length: int, programs: int, *, filling: int, repeated: float, chunk: int, shortest: int
) -> int:
    """The quickest by a model, in steps and whole chunks. A span has `programs` programs.

    A large GPU runs `filling` of them at once. The first kernel takes the share `repeated` of the
    scan's own time. A program takes about a chunk's time to start, and the two launches that of the
    `shortest` span.
    """

    def rounds(count: int) -> float:
        full, rest = divmod(count * programs, filling)
        return full + (0 if rest == 0 else _HALF_FULL_ROUND if rest <= filling / 2 else 1)

    def cost(span: int) -> float:
        count = cdiv(length, span)
        chaining = shortest + count if count > 1 else 0
        return (span + chunk) * (rounds(count) + repeated * rounds(count - 1)) + chaining

    most = max(min(length // shortest, cdiv(_MOST_ROUNDS * filling, programs)), 1)
    return min((cdiv(length, chunk * count) * chunk for count in range(1, most + 1)), key=cost)


def entering_states(
    backend: Backend,
    time: TimeShards,
    first: jax.Array | None,
    count: int,
    summarise: Callable[[int], Arrays],
    *,
    reverse: bool,
) -> jax.Array | None:
    """The state [b, count, ...] that enters each span. None stands for zeros.

    `summarise(n)` returns `sums` [b, n, ...] and `span_decays`, which may lack the last axes. They
    are of the first n spans, or with `reverse` of the last.
    """
    if time.count == 1:
        if count == 1:
            return None if first is None else first[:, None]
        return _chained(backend, first, reverse, **summarise(count - 1))
    summaries = summarise(count)
    added = _chained(backend, None, reverse, **summaries)[:, 0 if reverse else -1]
    first = jnp.zeros_like(added) if first is None else first
    decays = summaries["span_decays"]
    decay = jnp.where((decays == 0).any(1), 0, decays.prod(1))  # Another document's may be NaN.
    first = entering_shard(time, first, decay, added, reverse)
    states = _chained(backend, first, reverse, **summaries)
    return states[:, 1:] if reverse else states[:, :-1]


def _chained(
    backend: Backend,
    first: jax.Array | None,
    reverse: bool,
    sums: jax.Array,
    span_decays: jax.Array,
) -> jax.Array:
    """The states at both ends of every span."""
    batch, count, *state = sums.shape
    rows = 1 if span_decays.ndim == sums.ndim else math.prod(span_decays.shape[2:])
    columns = math.prod(state) // rows
    results = launch(
        "jax_fused._ops.scan.common.kernels.time_slices:scan_chain_spans",
        backend,
        grid=(batch, rows, cdiv(columns, _CHAINED_AT_ONCE)),
        inputs={
            "first": None if first is None else first.reshape(batch, rows, columns),
            "sums": sums.reshape(batch, count, rows, columns),
            "decays": span_decays.reshape(batch, count, rows, -1),
        },
        outputs={"entering": float32(batch, count + 1, rows, columns)},
        constants={"reverse": reverse, "tile": _CHAINED_AT_ONCE},
        warps=2,
    )
    return results["entering"].reshape(batch, count + 1, *state)
