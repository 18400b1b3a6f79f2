"""Attention's portable kernels, and the heuristics that configure them for a `Call`."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Literal

from jax_fused._kernel.arguments import next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, joined, sweep
from jax_fused._kernel.layouts import Multiples
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.settings import Backend

MAX_HEAD_SIZE = 512
MAX_MLA_SIZE = 576  # Of keys that hold the values too. It is for inference alone.
MOST_COLUMNS = 256  # Of an accumulator. A forward pass splits wider values among programs.

KERNELS = "jax_fused._ops.attention.kernels"
_Pass = Literal["forward", "backward_query", "backward_key_value", "backward_bias"]


@dataclasses.dataclass(frozen=True)
class AttentionConfig(Config):
    block_q: int
    block_kv: int
    head_dim: int  # Both are padded.
    head_dim_v: int

    @property
    def widest_block(self) -> int:
        return max(self.block_q, self.block_kv)


# b is the batch, t the queries, r the padded queries and s the keys.
OF_INPUTS = {
    "bt": "query d_out",
    "bs": "key value",
    "b.t": "query_noise",
    "b.s": "key_noise",
    "B.TS": "bias mask",
    "B.**": "block_lists",
    "b": "band batch_index query_offset key_offset has_maximum",
    "b*": "doc_ranges sorted_blocks",
    "b..r": "rows",
}
_OF_RESULTS = {
    "bt": "out out_low d_query",
    "b.t": "row_max row_sum right_sums d_logit_sums",
    "*": "counter",
}
_OF_QUERIES = {"bt": "row_ids", "bs": "column_ids", "b.t": "ds_log2_scales", "B.*t": "mask_bits"}
_OF_KEYS = {"bs": "row_ids", "bt": "column_ids", "b.s": "ds_log2_scales", "B.*s": "mask_bits"}
BY_QUERY = joined(OF_INPUTS, _OF_RESULTS, _OF_QUERIES)
BY_KEY = joined(OF_INPUTS, _OF_RESULTS, _OF_KEYS)


def _whole_tiles(config: AttentionConfig, arrays: Collection[str]) -> Multiples:
    """A dense bias or mask runs along the keys, so its loads are as wide as their count allows."""
    tile = config.widest_block
    is_dense = "bias" in arrays or "mask" in arrays
    return {"t": [tile], "s": [tile, 16, 4] if is_dense else [tile], "r": [tile]}


def whole_tiles_of_scores(config: AttentionConfig, arrays: Collection[str]) -> Multiples:
    """For a kernel whose keys and values need no mask, or have one anyway."""
    reads_others = {"bias", "mask", "mask_bits", "query_noise", "row_ids"} & set(arrays)
    return _whole_tiles(config, arrays) if reads_others else {}


# Dense passes


@dataclasses.dataclass(frozen=True)
class PortableConfig(AttentionConfig):
    fuses_dk_dv: bool  # If not, each takes a launch of its own.
    masked_stages: int | None  # For dk and dv in partial blocks, if it is not `num_stages`.


# (block_q, block_kv, num_warps, num_stages), by the largest head size that they serve.
_Table = dict[_Pass, dict[int, tuple[int, int, int, int]]]
_SM90: _Table = {  # Tuned on an H200. The other tables are chosen to fit.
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
# Float32 takes twice the memory, and at full precision it runs without the tensor cores.
_FLOAT32: _Table = {
    "forward": {64: (64, 32, 4, 2), 128: (32, 32, 4, 1), 256: (16, 16, 4, 1)},
    "backward_query": {64: (32, 32, 4, 1), 128: (32, 16, 4, 1), 256: (16, 16, 4, 1)},
    "backward_key_value": {64: (32, 32, 4, 1), 128: (16, 32, 4, 1), 256: (16, 16, 4, 1)},
}
# At head size 512. The first is for 16 bits and large memory.
_WIDEST_FORWARD, _WIDEST = (64, 32, 4, 2), (16, 16, 8, 1)


def _portable(which: _Pass, backend: Backend, call: Call) -> PortableConfig:
    target, is_dense = backend.target, call.has_dense_bias
    if call.dtype.itemsize == 4:
        table = _FLOAT32
    elif target.architecture == "sm_90" and not is_dense and which != "backward_bias":
        table = _SM90
    else:
        table = _LARGE_MEMORY if target.takes_large_tiles else _SMALL_MEMORY
    head_dims = [next_power_of_2(size, at_least=16) for size in call.head_sizes]
    widest = max(*head_dims, 64)
    by_head_size = table["backward_query" if which == "backward_bias" else which]
    has_room = which == "forward" and table in (_SM90, _LARGE_MEMORY)
    block_q, block_kv, warps, stages = by_head_size.get(
        widest, _WIDEST_FORWARD if has_room else _WIDEST
    )
    fills_memory = table is _SM90 and widest == 256
    # All four of the bias's tiles change at each step. Triton would stage each of a mod's reads.
    if which == "backward_bias" or call.mods_read_tiles("query"):
        stages = 1
    elif is_dense or (fills_memory and call.has_score_args):  # They are staged too.
        stages = min(stages, 2)
    masked_stages = None
    if table is _SM90 and "query_ids" in call.arrays and not backend.settings.checks_bounds:
        masked_stages = 2 * stages - 1  # A load whose mask comes from the ids gets half of them.
    return PortableConfig(
        block_q,
        block_kv,
        head_dims[0],
        min(head_dims[1], MOST_COLUMNS) if which == "forward" else head_dims[1],
        fuses_dk_dv=not fills_memory,
        masked_stages=masked_stages,
        num_warps=warps,
        num_stages=stages,
    )


_QUERY_MAJOR = [
    *sweep(block_q=(64, 128), block_kv=(32, 64), num_warps=(4,), num_stages=(2, 3)),
    *sweep(block_q=(128,), block_kv=(32, 64, 128), num_warps=(8,), num_stages=(2, 3)),
]
FORWARD = Kernel(
    f"{KERNELS}.portable.forward:attention_forward",
    functools.partial(_portable, "forward"),
    candidates=_QUERY_MAJOR,
    axes=joined(BY_QUERY, {"*.*": "grid"}),
    multiples=_whole_tiles,
    only_kept=["out_low"],
)
BACKWARD_QUERY = Kernel(
    f"{KERNELS}.portable.backward:attention_backward_query",
    functools.partial(_portable, "backward_query"),
    candidates=_QUERY_MAJOR,
    axes=joined(BY_QUERY, {"*.*": "grid"}),
    multiples=_whole_tiles,
    zeroed=["found_bounds", "sums"],
)
BACKWARD_KEY_VALUE = Kernel(
    f"{KERNELS}.portable.backward:attention_backward_key_value",
    functools.partial(_portable, "backward_key_value"),
    candidates=[{**x, "block_q": x["block_kv"], "block_kv": x["block_q"]} for x in _QUERY_MAJOR],
    axes=joined(BY_KEY, {"bs": "d_key d_value", "*.*": "grid"}),
    multiples=_whole_tiles,
)
BACKWARD_BIAS = Kernel(
    f"{KERNELS}.portable.backward:attention_backward_bias",
    functools.partial(_portable, "backward_bias"),
    axes=joined(BY_QUERY, {"**TS": "d_bias", "****": "grid"}),
    multiples=_whole_tiles,
)


# Block lists


@dataclasses.dataclass(frozen=True)
class ListConfig(Config):
    row_cells: int  # In a tile.
    columns: int  # In a block.
    shift: int  # The rows of the first tile that lie before row 0.


MASK_CELLS = Kernel(
    f"{KERNELS}.portable.block_lists:attention_mask_cells",
    lambda _: Config(num_warps=2),
    axes={
        "b": "batch_index query_offset key_offset",
        "b.TS": "mask",
        "b.*t": "query_bits",
        "b.*s": "key_bits",
        "b.**": "cells grid",
    },
    multiples=lambda *_: {"t": [visibility.CELL], "s": [visibility.CELL, 16, 4]},
)
LIST_BLOCKS = Kernel(
    f"{KERNELS}.portable.block_lists:attention_list_blocks",
    lambda _, rows, columns, shift: ListConfig(
        rows // visibility.CELL, columns, shift, num_warps=1
    ),
    axes={
        "b": "band",
        "b*": "doc_ranges",
        "B.**": "mask_cells mod_cells",
        "b.**": "lists",
        "b.*": "grid",
    },
    scalars=["shift"],
)
