"""Plans and launches the kernels that attend over a cache, for one shard. op.py has the shapes."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.problem import KERNELS, Call
from jax_fused._ops.attention.tiles import portable_tiles

# Equal spans are fastest as one wave, of two programs on each of an H200's processors. Several
# waves cost a full batch about 3%, but spread a long sequence among short ones.
_ONE_WAVE = 256
_SEVERAL_WAVES = 768  # Whole ones, whether a processor holds two programs or three.
_LONG_SPAN, _MOST_LONG_SPANS = 2048, 3  # So many keys are worth a program in any ragged batch.
_MOST_SPANS = 64
_SHORTEST_SPAN = 256  # Keys, for a tile of 16 rows. Taller tiles have more results to merge.
_MERGED_PER_PROGRAM = 2048  # It has one warp, which needs no barrier.
_REGISTERS = 255  # To save some, the assembler would make one load wait for another.


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int  # They hold `queries` times `members` of a group of heads.
    queries: int
    members: int
    keys: int
    head: int
    value_head: int
    warps: int
    stages: int
    spans: int
    fewest_blocks: int  # In each span but the last.
    merged_features: int


def _wanted_spans(call: Call, programs: int) -> int:
    """To fill the GPU, where one span would take so many programs."""
    batch, queries = call.arrays["query"].shape[:2]
    may_be_ragged = batch > 1 and not visibility.band_of(call.options, call.arrays).is_static()
    if may_be_ragged and queries <= visibility.DECODING_QUERIES:
        long_spans = cdiv(visibility.key_count(call.arrays), _LONG_SPAN)
        return max(_SEVERAL_WAVES // programs, min(long_spans, _MOST_LONG_SPANS), 1)
    if may_be_ragged or programs > _ONE_WAVE:
        return cdiv(_SEVERAL_WAVES, programs)
    return _ONE_WAVE // programs


def _stages(call: Call, usual: int, rows: int) -> int:
    """Triton shares the stages out between the page table and the loads that wait for it."""
    if "page_table" not in call.arrays or call.backend.target.platform != "cuda":
        return usual
    # Tall tiles are bound by their products, and gain more from room for another program.
    return 2 * (usual if rows < 64 else min(usual, 2)) - 1


def _tiles(call: Call) -> Tiles:
    batch, queries, heads, _ = call.arrays["query"].shape
    key_heads, usual = call.arrays["key"].shape[2], portable_tiles("forward", call)
    group = heads // key_heads
    rows = min(padded_tile(queries * group, at_least=16), usual.queries)
    members = min(group, rows)
    own_queries = min(rows // members, queries)
    programs = batch * key_heads * cdiv(group, members) * cdiv(queries, own_queries)
    shortest = _SHORTEST_SPAN * rows // 16
    fitting = max(visibility.key_count(call.arrays) // shortest, 1)
    spans = min(_wanted_spans(call, programs), fitting, _MOST_SPANS)
    return Tiles(
        rows,
        own_queries,
        members,
        usual.keys,
        usual.head,
        usual.value_head,
        warps=usual.warps if rows == usual.queries else 4,
        stages=_stages(call, usual.stages, rows),
        spans=spans,
        fewest_blocks=shortest // usual.keys,
        merged_features=min(_MERGED_PER_PROGRAM // padded_tile(spans), usual.value_head),
    )


def decode(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, features = outputs["out"].shape
    tiles = _tiles(call)
    inputs, problem = call.arguments(tiles.queries)
    constants = {"problem": problem, "tiles": tiles}
    teams = cdiv(problem.group, tiles.members)
    dtype = None if tiles.spans == 1 else jnp.float32
    types = {
        name: None if x is None else jax.ShapeDtypeStruct((tiles.spans, *x.shape), dtype or x.dtype)
        for name, x in outputs.items()
    }
    parts = launch(
        f"{KERNELS}.decode:attention_decode",
        call.backend,
        # Heads vary fastest, since their keys lie side by side in memory.
        grid=(batch, tiles.spans, cdiv(queries, tiles.queries), heads // problem.group, teams),
        inputs=inputs | {name: call.arrays.get(name) for name in ("page_table", "sinks")},
        outputs=types,
        constants=constants,
        warps=tiles.warps,
        stages=tiles.stages,
        registers=_REGISTERS if "page_table" in call.arrays else None,
    )
    if tiles.spans == 1:
        return {name: x[0] for name, x in parts.items()}
    return launch(
        f"{KERNELS}.decode:attention_merge",
        call.backend,
        grid=(batch, queries, heads, cdiv(features, tiles.merged_features)),
        inputs={f"{name}_parts": parts.get(name) for name in outputs},
        outputs=outputs,
        constants=constants,
        warps=1,
        registers=_REGISTERS,
    )
