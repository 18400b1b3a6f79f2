"""Where a tile of scores lies: in its shard, and as `score_mod` and `mask_mod` see it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record


class TileCoords(NamedTuple):
    """Where a tile of scores lies. Of `query` and `key`, one is a column and one a row.

    `head` is a scalar, or is shaped like `query`.
    """

    batch: Any
    head: Any
    query: Any
    key: Any
    first_column: Any
    work: Any


@triton.jit
def _opaque(index: tl.tensor) -> tl.tensor:
    """Hides from Triton that indices are consecutive. LLVM folds it away.

    Triton's axis analysis takes no dividend for negative, so it gets `(key - 128) % 64` wrong.
    """
    return (index & -2) | (index & 1)


@triton.jit
def global_indices(arrays: tl.tuple, coords: TileCoords, problem: Record) -> tl.tuple:
    """The batch, head, query and key, counted over all shards. `arrays` has what says how."""
    batch, head, key = coords.batch, coords.head, coords.key
    query = coords.query + problem.query_offset
    if arrays.batch_index is not None:
        batch = load(arrays.batch_index, (coords.batch,), coords.work)
    if arrays.head_index is not None:
        head = load(arrays.head_index, (coords.head,), coords.work)
    if arrays.query_offset is not None:
        query += load(arrays.query_offset, (coords.batch,), coords.work)
    if arrays.key_offset is not None:
        key += load(arrays.key_offset, (coords.batch,), coords.work)
    return batch, _opaque(head), _opaque(query), _opaque(key)
