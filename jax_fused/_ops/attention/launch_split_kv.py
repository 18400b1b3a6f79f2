"""Launches the kernels that read a cache, dense or in pages, for one shard.

Where the lengths are traced, a first kernel plans the work. A last one combines the KV splits.
Hopper's kernels take all sequences of a ragged batch at once. The portable one needs a short tile
for decodes and a tall one for prefills, so it makes a pass for each, over the same results.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import block_lists
from jax_fused._ops.attention import configs_split_kv as configs
from jax_fused._ops.attention.configs_split_kv import MMA_M, SplitKvConfig
from jax_fused._ops.attention.problem import Call, Exponent, Problem
from jax_fused._ops.attention.visibility import CELL, DECODING_QUERIES

_PARTS_BYTES = 2**26  # In a ragged batch, it limits the queries of a sequence that is split.
_MOST_PLANNED = 4096  # Of equal sequences. Planning takes time as the square of their number.
_PLANNED_PER_PROGRAM = 128
_COMBINING_PER_SM = 16


@dataclasses.dataclass(frozen=True)
class SplitKvProblem(Problem):
    is_ragged: bool
    has_fp8: bool


@dataclasses.dataclass(frozen=True)
class PlanProblem:
    is_ragged: bool
    gqa_group: int
    head_parts: int
    block_m: int
    block_kv: int
    min_blocks_per_split: int
    kv_splits: int
    queries: int  # Of one sequence, or of a whole ragged batch.
    split_queries: int  # A sequence with more has one KV split.
    fewest_queries: int  # Of a sequence in this pass.
    most_queries: int
    pages: int
    page_size: int


@dataclasses.dataclass(frozen=True)
class CombineProblem:
    is_ragged: bool
    exponent: Exponent
    has_ptx: bool


def forward(call: Call, outputs: dict) -> Arrays:
    results: Arrays = {}
    for kernel, queries in _passes(call):
        results = _launch_pass(kernel, call, queries, outputs, results)
    return results


def _passes(call: Call) -> list[tuple[Kernel, range]]:
    """Each kernel, and how many queries the sequences have that it takes."""
    backend, (_, tokens, heads, _) = call.backend, call.arrays["query"].shape
    short = max(MMA_M * call.arrays["key"].shape[2] // heads, 1)  # They fit in the smallest tile.
    supporting = (x for x in (configs.MLA_SM90, configs.PAGED_SM90) if x.supports(backend, call))
    tall = next(supporting, configs.DECODE)
    # The portable kernel widens fp8 faster, and for one sequence it needs no plan.
    is_cheaper = call.is_fp8 or (tall is configs.PAGED_SM90 and not configs.may_be_ragged(call))
    flat = configs.DECODE if is_cheaper else tall
    if not call.options.is_ragged:
        kernel = configs.DECODE if call.batch > _MOST_PLANNED else flat if tokens <= short else tall
        return [(kernel, range(tokens, tokens + 1))]
    if flat is not configs.DECODE:
        return [(tall, range(1, tokens + 1))]
    passes = [(flat, range(1, min(short, tokens) + 1)), (tall, range(short + 1, tokens + 1))]
    return [(kernel, queries) for kernel, queries in passes if queries]


def _launch_pass(
    kernel: Kernel, call: Call, queries: range, outputs: dict, earlier: Arrays
) -> Arrays:
    backend, arrays = call.backend, call.arrays
    config: SplitKvConfig = kernel.config(backend, call, queries)
    inputs, problem = _arguments(call, config)
    split_queries = _split_queries(call, config, queries)
    parts = _parts(call, config, split_queries, outputs)
    head_parts = arrays["key"].shape[2] * config.value_splits
    has_gaps = configs.may_be_ragged(call) and config.kv_splits > 1 and call.batch <= _MOST_PLANNED
    if is_planned := kernel.persistent or call.options.is_ragged or has_gaps:
        inputs |= _plan(call, config, queries, split_queries, inputs["band"], kernel.persistent)
        grid: tuple[int, ...] = (len(inputs["items"]),)
    else:
        tiles = cdiv(queries[-1] * problem.gqa_group, config.block_m)
        grid = (call.batch, config.kv_splits, tiles, head_parts)
    sequences = inputs.pop("sequences", None)
    written = outputs if is_planned or not parts else {}
    if kernel.persistent:
        written = written | {"counter": jax.ShapeDtypeStruct((1,), jnp.int32)}
    found = launch(
        configs.for_call(kernel, call, is_planned),
        backend,
        config,
        grid,
        inputs | _as_earlier(earlier),
        written | parts,
        problem=problem,
    )
    results = {name: found[name] for name in outputs if name in found}
    if not parts:
        return results
    inputs = {name: found[name] for name in parts} | {"sequences": sequences}
    return _combine(call, problem, inputs | _as_earlier(results), outputs)


def _as_earlier(results: Arrays) -> Arrays:
    return {f"earlier_{name}": x for name, x in results.items()}


def _arguments(call: Call, config: SplitKvConfig) -> tuple[dict[str, Any], SplitKvProblem]:
    inputs, problem = call.arguments(DECODING_QUERIES)
    inputs |= {x: call.arrays.get(x) for x in ("page_table", "sinks", "key_scale", "value_scale")}
    if call.options.mask_mod and "page_table" not in call.arrays:
        # A dense mask is read as quickly as it would be classified.
        others = {name: x for name, x in call.arrays.items() if name != "mask"}
        by_mod = dataclasses.replace(call, arrays=others)
        inputs |= block_lists.listed(by_mod, CELL, config.block_kv, packs_gqa=True)
    if call.options.is_ragged:  # One more sequence, which sees nothing, has the unused rows.
        unused = jnp.array([[call.arrays["query"].shape[1], 0, 0, 0]], jnp.int32)
        inputs["band"] = jnp.concatenate([jnp.asarray(inputs["band"]), unused])
    has_fp8 = call.backend.target.has_fp8
    return inputs, SplitKvProblem(
        **vars(problem), is_ragged=call.options.is_ragged, has_fp8=has_fp8
    )


def _split_queries(call: Call, config: SplitKvConfig, queries: range) -> int:
    """The most that a sequence may have, and still get several KV splits."""
    each = 4 * call.batch * config.kv_splits * call.arrays["query"].shape[2] * call.head_sizes[1]
    return min(max(_PARTS_BYTES // each, queries.start), queries[-1])


def _parts(call: Call, config: SplitKvConfig, queries: int, outputs: dict) -> dict:
    heads, splits = call.arrays["query"].shape[2], config.kv_splits
    by_feature = float32(call.batch, queries, heads, splits, call.head_sizes[1])
    by_row = float32(call.batch, heads, queries, splits)
    wanted = (name for name, x in outputs.items() if x is not None and splits > 1)
    return {f"{name}_parts": by_row if name.startswith("row") else by_feature for name in wanted}


def _plan(
    call: Call,
    config: SplitKvConfig,
    queries: range,
    split_queries: int,
    band: jax.Array,
    has_counter: bool,
) -> Arrays:
    (_, tokens, heads, _), key = call.arrays["query"].shape, call.arrays["key"]
    group, head_parts = heads // key.shape[2], key.shape[2] * config.value_splits

    def most_tiles(each: int) -> int:
        """Of all the sequences that have up to so many queries."""
        by_sequences = len(band) * cdiv(each * group, config.block_m)
        packed = tokens * group // config.block_m + min(len(band), tokens // queries.start)
        return min(by_sequences, packed) if call.options.is_ragged else by_sequences

    items = most_tiles(queries[-1]) + most_tiles(split_queries) * (config.kv_splits - 1)
    of_one = head_parts * max(cdiv(queries[-1] * group, config.block_m), config.kv_splits)
    shapes = {"item_count": (1,), "items": (items * head_parts, 11), "sequences": (len(band), 3)}
    shapes |= {"zero": (1,)} if has_counter else {}
    table = call.arrays.get("page_table") if has_counter else None
    numbers = (config.kv_splits, tokens, split_queries, queries.start, queries[-1], *key.shape[:2])
    tile = config.block_m, config.block_kv, config.min_blocks_per_split
    return launch(
        configs.PLAN,
        call.backend,
        configs.PLAN.config(call.backend),
        (
            len(band),
            min(cdiv(of_one, _PLANNED_PER_PROGRAM), cdiv(call.backend.target.sms, len(band))),
        ),
        {"band": band, "page_table": table},
        {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()},
        problem=PlanProblem(
            call.options.is_ragged, group, head_parts, *tile, *map(run_time, numbers)
        ),
    )


def _combine(call: Call, problem: Problem, inputs: dict, outputs: dict) -> Arrays:
    batch, queries, heads, splits, features = inputs["out_parts"].shape
    config = configs.COMBINE.config(call.backend, splits, features)
    others = (heads, cdiv(features, config.block_v))
    if call.options.is_ragged:  # Most sequences have far fewer queries than they may.
        filling = _COMBINING_PER_SM * call.backend.target.sms
        queries = min(queries, cdiv(filling, batch * math.prod(others)))
    return launch(
        configs.COMBINE,
        call.backend,
        config,
        (batch, queries, *others),
        inputs,
        outputs,
        problem=CombineProblem(call.options.is_ragged, problem.exponent, problem.has_ptx),
    )
