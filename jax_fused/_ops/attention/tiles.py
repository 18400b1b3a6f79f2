"""Tile sizes for the portable kernels: static tables, by target, dtype and head size."""

import dataclasses
from typing import Literal

from jax_fused._kernel.arguments import padded_tile
from jax_fused._ops.attention.problem import Call

MAX_HEAD_SIZE = 256

Pass = Literal["forward", "backward_query", "backward_key_value", "backward_bias"]


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    head: int
    value_head: int
    warps: int
    stages: int
    holds_both: bool  # If not, the gradients of keys and of values take a launch each.
    masked_stages: int | None  # For the keys' gradient in partial blocks, if it is not `stages`.


# (queries, keys, warps, stages) for 16-bit dtypes, by the largest head size that they serve.
_Table = dict[Pass, dict[int, tuple[int, int, int, int]]]
_HOPPER: _Table = {  # From benchmarks/tune.py. The other tables are chosen to fit.
    "forward": {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    "backward_query": {64: (64, 64, 4, 2), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
    "backward_key_value": {64: (64, 64, 4, 3), 128: (32, 64, 4, 3), 256: (32, 128, 8, 3)},
}
_LARGE_MEMORY: _Table = {
    "forward": {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2)},
    "backward_query": {64: (64, 64, 4, 2), 128: (64, 64, 4, 2), 256: (64, 32, 4, 2)},
    "backward_key_value": {64: (64, 64, 4, 2), 128: (64, 128, 8, 2), 256: (32, 64, 8, 2)},
}
_SMALL_MEMORY: _Table = {
    "forward": {64: (128, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 32, 4, 1)},
    "backward_query": {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 16, 4, 1)},
    "backward_key_value": {64: (64, 64, 4, 2), 128: (32, 64, 4, 2), 256: (16, 32, 4, 1)},
}
# Float32 takes twice the memory, and at full precision it runs without the matrix units.
_FLOAT32: _Table = {
    "forward": {64: (64, 32, 4, 2), 128: (32, 32, 4, 1), 256: (16, 16, 4, 1)},
    "backward_query": {64: (32, 32, 4, 1), 128: (32, 16, 4, 1), 256: (16, 16, 4, 1)},
    "backward_key_value": {64: (32, 32, 4, 1), 128: (16, 32, 4, 1), 256: (16, 16, 4, 1)},
}


def portable_tiles(which: Pass, call: Call) -> Tiles:
    target = call.backend.target
    if call.dtype.itemsize == 4:
        table = _FLOAT32
    elif target.architecture == "sm_90" and not call.has_dense_terms and which != "backward_bias":
        table = _HOPPER
    else:
        table = _LARGE_MEMORY if target.takes_large_tiles else _SMALL_MEMORY
    head, value_head = (padded_tile(size, at_least=16) for size in call.head_sizes)
    widest = max(head, value_head, 64)
    by_head_size = table["backward_query" if which == "backward_bias" else which]
    queries, keys, warps, stages = by_head_size[widest]
    fills_memory = table is _HOPPER and widest == 256
    if which == "backward_bias":  # All four of its tiles change at each step.
        stages = 1
    elif call.has_dense_terms or (fills_memory and call.has_term_arrays):  # They are staged too.
        stages = min(stages, 2)
    masked_stages = None
    if table is _HOPPER and "query_ids" in call.arrays and not call.backend.settings.checks_bounds:
        masked_stages = 2 * stages - 1  # A load whose mask comes from the ids gets half of them.
    return Tiles(queries, keys, head, value_head, warps, stages, not fills_memory, masked_stages)
