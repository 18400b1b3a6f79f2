"""Attention's portable kernels, and the heuristics that configure them for a `Call`."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Literal

from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, joined, sweep
from jax_fused._kernel.layouts import Multiples
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.settings import Backend

MAX_HEAD_SIZE = 512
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
_OF_INPUTS = {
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
BY_QUERY = joined(_OF_INPUTS, _OF_RESULTS, _OF_QUERIES)
BY_KEY = joined(_OF_INPUTS, _OF_RESULTS, _OF_KEYS)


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


# Split-KV decoding

_LONG_SPLIT, _MOST_LONG_SPLITS = 2048, 3  # So many keys are worth a program in any ragged batch.
_MOST_SPLITS = 64
_SHORTEST_SPLIT = 256  # Keys, for a tile of 16 rows. Taller tiles have more results to combine.
_COMBINED_PER_PROGRAM = 2048  # It has one warp, which needs no barrier.
_MAXNREG = 255  # With fewer, ptxas would make one load wait for another.


@dataclasses.dataclass(frozen=True)
class DecodeConfig(AttentionConfig):
    block_m: int  # A tile's rows. They hold `block_q` queries of `block_h` heads of a GQA group.
    block_h: int
    kv_splits: int
    min_blocks_per_split: int  # In each split but the last.


@dataclasses.dataclass(frozen=True)
class CombineConfig(Config):
    block_splits: int  # All of them.
    block_v: int  # Features.


def _wanted_kv_splits(backend: Backend, call: Call, programs: int) -> int:
    """Enough to fill the GPU, where one split would take so many `programs`.

    Equal splits are fastest as one wave of two programs on each SM. Several waves cost a full batch
    about 3%, but spread a long sequence among short ones. Six programs for each SM are whole waves,
    whether an SM holds two or three.
    """
    one_wave, several_waves = 2 * backend.target.even_sms, 6 * backend.target.even_sms
    batch, queries = call.arrays["query"].shape[:2]
    may_be_ragged = batch > 1 and not visibility.band_of(call.options, call.arrays).is_static()
    if may_be_ragged and queries <= visibility.DECODING_QUERIES:
        long_splits = cdiv(visibility.key_count(call.arrays), _LONG_SPLIT)
        return max(several_waves // programs, min(long_splits, _MOST_LONG_SPLITS), 1)
    if may_be_ragged or programs > one_wave:
        return cdiv(several_waves, programs)
    return one_wave // programs


def _decode(backend: Backend, call: Call) -> DecodeConfig:
    batch, queries, heads, _ = call.arrays["query"].shape
    kv_heads, dense = call.arrays["key"].shape[2], _portable("forward", backend, call)
    group, is_paged = heads // kv_heads, "page_table" in call.arrays
    block_m = min(next_power_of_2(queries * group, at_least=16), dense.block_q)
    block_h = min(group, block_m)
    block_q = 1 if queries == 1 else block_m // block_h
    programs = batch * kv_heads * cdiv(group, block_h) * cdiv(queries, block_q)
    programs *= cdiv(call.head_sizes[1], dense.head_dim_v)
    shortest = _SHORTEST_SPLIT * block_m // 16
    fitting = max(visibility.key_count(call.arrays) // shortest, 1)
    splits = min(_wanted_kv_splits(backend, call, programs), fitting, _MOST_SPLITS)
    stages = dense.num_stages
    if is_paged and backend.target.platform == "cuda":
        # Triton divides the stages between the page table and the loads that wait for it. Tall
        # tiles are compute-bound, and gain more from room for another program.
        stages = 2 * (stages if block_m < 64 else min(stages, 2)) - 1
    if call.mods_read_tiles("query", "head"):
        stages = 1
    return DecodeConfig(
        block_q,
        dense.block_kv,
        dense.head_dim,
        dense.head_dim_v,
        block_m=block_m,
        block_h=block_h,
        kv_splits=splits,
        min_blocks_per_split=shortest // dense.block_kv,
        num_warps=dense.num_warps if block_m == dense.block_q else 4,
        num_stages=stages,
        maxnreg=_MAXNREG,
    )


def _combine(backend: Backend, splits: int, features: int) -> CombineConfig:
    block_splits = next_power_of_2(splits)
    block_v = min(_COMBINED_PER_PROGRAM // block_splits, next_power_of_2(features, at_least=16))
    return CombineConfig(block_splits, block_v, num_warps=1, maxnreg=_MAXNREG)


_OF_DECODING = {
    "bT": "query row_ids",
    "bs": "column_ids",
    "b.T": "query_noise",
    "bT.k": "out out_low",
    "b.Tk": "row_max row_sum",
    "b*": "page_table",
    "**Q": "grid",
}
DECODE = Kernel(
    f"{KERNELS}.portable.decode:attention_decode",
    _decode,
    supports=lambda _, call: visibility.is_decoding(call.arrays),
    candidates=[
        *sweep(block_kv=(32, 64, 128), num_warps=(2, 4), num_stages=(3, 5)),
        *sweep(kv_splits=(2, 4, 8, 16, 32)),
    ],
    axes=joined(_OF_INPUTS, _OF_DECODING),
    multiples=whole_tiles_of_scores,
    scalars=["kv_splits"],
)
PAGED_DECODE = dataclasses.replace(DECODE, axes=joined(DECODE.axes, {"p": "key value"}))
COMBINE = Kernel(
    f"{KERNELS}.portable.decode:attention_combine",
    _combine,
    axes={
        "bT.k": "out_parts out_low_parts",
        "b.Tk": "row_max_parts row_sum_parts",
        "bT": "out out_low",
        "b.T": "row_max row_sum",
        "*T": "grid",
    },
)
