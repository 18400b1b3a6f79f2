"""Plans and launches the kernels that attend over a cache, for one shard. op.py has the shapes."""

import dataclasses

import jax

from jax_fused._attention import visibility
from jax_fused._attention.problem import KERNELS, Call
from jax_fused._attention.tiles import portable_tiles
from jax_fused._op.rule import Arrays
from jax_fused._triton.arguments import cdiv, padded_tile
from jax_fused._triton.launch import float32, launch

# Several for each processor of the largest GPUs, so that a long sequence among short ones spreads.
_ENOUGH_PROGRAMS = 1024
_SHORTEST_SPAN = 256  # Keys, for a tile of 16 rows. Taller tiles have more results to merge.
_MOST_SPANS = 64
_MERGED_PER_WARP = 2048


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


def _tiles(call: Call) -> Tiles:
    batch, queries, heads, _ = call.arrays["query"].shape
    key_heads, usual = call.arrays["key"].shape[2], portable_tiles("forward", call)
    group = heads // key_heads
    rows = min(padded_tile(queries * group, at_least=16), usual.queries)
    members = min(group, rows)
    own_queries = min(rows // members, queries)
    programs = batch * key_heads * cdiv(group, members) * cdiv(queries, own_queries)
    shortest = _SHORTEST_SPAN * rows // 16
    spans = min(_ENOUGH_PROGRAMS // programs, visibility.key_count(call.arrays) // shortest)
    # Triton shares the stages out between the page table and the loads that wait for it.
    is_indirect = "page_table" in call.arrays and call.backend.target.platform == "cuda"
    return Tiles(
        rows,
        own_queries,
        members,
        usual.keys,
        usual.head,
        usual.value_head,
        warps=usual.warps if rows == usual.queries else 4,
        stages=2 * usual.stages - 1 if is_indirect else usual.stages,
        spans=min(max(spans, 1), _MOST_SPANS),
        fewest_blocks=shortest // usual.keys,
    )


def decode(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, _ = outputs["out"].shape
    tiles = _tiles(call)
    inputs, problem = call.arguments(tiles.queries)
    constants = {"problem": problem, "tiles": tiles}
    teams = cdiv(problem.group, tiles.members)
    if tiles.spans == 1:
        types = {name: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for name, x in outputs.items()}
    else:
        types = {name: float32(tiles.spans, *x.shape) for name, x in outputs.items()}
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
    )
    if tiles.spans == 1:
        return {name: x[0] for name, x in parts.items()}
    return launch(
        f"{KERNELS}.decode:attention_merge",
        call.backend,
        grid=(batch, queries, heads),
        inputs={f"{name}_parts": x for name, x in parts.items()},
        outputs=outputs,
        constants=constants,
        warps=cdiv(padded_tile(tiles.spans) * tiles.value_head, _MERGED_PER_WARP),
    )
