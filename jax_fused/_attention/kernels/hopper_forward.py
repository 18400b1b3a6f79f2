"""Attention forward for Hopper: persistent, with one warp that loads and two groups that compute.

Each math warp group owns 64 queries. It multiplies the next block of scores and the previous block
of weights on the tensor cores while it takes the softmax of the present one. Keys are visited from
the last block to the first, so that the masked blocks come first.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._attention.kernels.scores import LOWEST, key_blocks, masked, softmax_step
from jax_fused._triton.addressing import coordinates, store
from jax_fused._triton.arguments import View
from jax_fused._triton.hopper import (
    Ring,
    accumulator_layout,
    acquire,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    fill,
    release,
    write,
)

_GROUPS = gl.constexpr(2)
_ROWS = gl.constexpr(64)  # Of one warp group.


@gluon.jit
def _rounds(grid: gl.constexpr) -> gl.tensor:
    full = grid.total // gl.num_programs(0)
    return full + (_work(full) < grid.total).to(gl.int32)


@gluon.jit
def _work(round_: gl.tensor) -> gl.tensor:
    """Deals work out back and forth, which evens out a cost that changes steadily."""
    programs = gl.num_programs(0)
    seat = gl.where(round_ % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    return round_ * programs + seat


@gluon.jit
def _place(grid: gl.constexpr, work: gl.tensor, problem: gl.constexpr) -> gl.tuple:
    """The batch, head and query block of a work item.

    A section is as many heads as keep their keys in L2. Sections take their blocks in alternate
    directions, so that cost changes steadily, and the last one ends on its cheapest.
    """
    section, rank, member = coordinates(grid, work)
    descends = (grid.shape[0] - section) % 2 == 1
    head = section * grid.shape[2] + member
    block = gl.where(descends, grid.shape[1] - 1 - rank, rank)
    return head // problem.heads, head % problem.heads, block


@gluon.jit
def _load(
    grid: gl.constexpr,
    query: View,
    key: View,
    value: View,
    rings: gl.tuple,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    queries, keys, values = rings
    turn = 0
    for round_ in range(_rounds(grid)):
        work = _work(round_)
        batch, head, block = _place(grid, work, problem)
        key_head = head // problem.group
        _, seen = key_blocks(block, problem, tiles)
        fill(keys, turn, key, (batch, key_head, (seen - 1) * tiles.keys, 0), work)
        for group in gl.static_range(_GROUPS):
            row = block * tiles.queries + group * _ROWS
            fill(queries, round_ * _GROUPS + group, query, (batch, head, row, 0), work)
        # Keys run one block ahead of values, in the order in which they are consumed.
        for done in range(seen):
            row = (seen - 1 - done) * tiles.keys
            if row > 0:
                fill(keys, turn + 1, key, (batch, key_head, row - tiles.keys, 0), work)
            fill(values, turn, value, (batch, key_head, row, 0), work)
            turn += 1


@gluon.jit
def _start_scores(
    queries: gl.shared_memory_descriptor, keys: Ring, turn: gl.tensor, tiles: gl.constexpr
) -> Any:
    unused = gl.zeros([_ROWS, tiles.keys], gl.float32, accumulator_layout(4, tiles.keys))
    transposed = acquire(keys, turn).permute((1, 0))
    return warpgroup_mma(queries, transposed, unused, use_acc=False, is_async=True)


@gluon.jit
def _mask_block(
    scores: gl.tensor, query_at: gl.tensor, block: gl.tensor, problem: gl.constexpr
) -> gl.tensor:
    width: gl.constexpr = scores.shape[1]
    key_at = block * width + gl.arange(0, width, gl.SliceLayout(0, scores.type.layout))
    return masked(scores, query_at[:, None], key_at[None, :], problem)


@gluon.jit
def _as_operand(weights: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def _scale_rows(total: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(factor, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def _attend(
    state: gl.tuple,
    queries: gl.shared_memory_descriptor,
    query_at: gl.tensor,
    rings: gl.tuple,
    blocks: gl.tuple,
    group: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    needs_mask: gl.constexpr,
) -> gl.tuple:
    """Visits the key blocks in [blocks[0], blocks[1]). `pending` awaits its product with values."""
    total, pending, row_max, row_sum, turn, step = state
    keys, values, my_turn = rings
    for done in range(blocks[1] - blocks[0]):
        if tiles.take_turns:
            mbarrier.wait(my_turn.index(group), (step & 1) ^ (group == 0))
        scores = _start_scores(queries, keys, turn + 1, tiles)
        product = warpgroup_mma(pending, acquire(values, turn), total, is_async=True)
        if tiles.take_turns:
            mbarrier.arrive(my_turn.index(1 - group))
        scores = warpgroup_mma_wait(1, deps=[scores])
        release(keys, turn + 1)
        if needs_mask:
            scores = _mask_block(scores, query_at, blocks[1] - 1 - done, problem)
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, problem)
        total, pending = warpgroup_mma_wait(0, deps=[product, pending])
        release(values, turn)
        pending = _as_operand(weights, total, queries.dtype)
        total = _scale_rows(total, rescale)
        turn += 1
        step += 1
    return total, pending, row_max, row_sum, turn, step


@gluon.jit
def _compute(
    grid: gl.constexpr,
    outputs: gl.tuple,
    rings: gl.tuple,
    staging: gl.shared_memory_descriptor,
    my_turn: gl.shared_memory_descriptor,
    group: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    out, row_max, log2_sum = outputs
    query_ring, keys, values = rings
    rows: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, tiles.keys))
    turn = 0
    step = 0
    for round_ in range(_rounds(grid)):
        work = _work(round_)
        batch, head, block = _place(grid, work, problem)
        unmasked, seen = key_blocks(block, problem, tiles)
        first_row = block * tiles.queries + group * _ROWS
        query_at = first_row + gl.arange(0, _ROWS, rows)
        query_turn = round_ * _GROUPS + group
        queries = acquire(query_ring, query_turn)

        scores = warpgroup_mma_wait(0, deps=[_start_scores(queries, keys, turn, tiles)])
        release(keys, turn)
        if unmasked < seen:
            scores = _mask_block(scores, query_at, seen - 1, problem)
        maximum = gl.full([_ROWS], LOWEST, gl.float32, rows)
        weight = gl.zeros([_ROWS], gl.float32, rows)
        weights, _, maximum, weight = softmax_step(scores, maximum, weight, problem)
        total = gl.zeros([_ROWS, tiles.head], gl.float32, accumulator_layout(4, tiles.head))
        state = (total, _as_operand(weights, total, queries.dtype), maximum, weight, turn, step)

        operands = (queries, query_at, (keys, values, my_turn))
        rest = seen - 1
        if problem.is_causal and tiles.keys % tiles.queries != 0:  # The diagonal spans two blocks.
            state = _attend(state, *operands, (unmasked, rest), group, problem, tiles, True)
            rest = gl.minimum(unmasked, rest)
        state = _attend(state, *operands, (0, rest), group, problem, tiles, False)
        total, pending, maximum, weight, turn, step = state
        if tiles.stages_output:
            release(query_ring, query_turn)
        total = warpgroup_mma(pending, acquire(values, turn), total)
        release(values, turn)
        turn += 1

        total = _scale_rows(total, 1.0 / weight)
        tma.store_wait(0)
        write(out, (batch, head, first_row, 0), work, staging.index(group), total)
        if not tiles.stages_output:
            tma.store_wait(0)
            release(query_ring, query_turn)
        has_rows = first_row < problem.queries
        store(row_max, (batch, head, query_at), maximum, work, has_rows)
        store(log2_sum, (batch, head, query_at), gl.log2(weight), work, has_rows)
    tma.store_wait(0)


@gluon.jit
def attention_forward_hopper(
    grid: gl.constexpr,
    query: View,
    key: View,
    value: View,
    out: View,
    row_max: View,
    log2_sum: View,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    gl.static_assert(tiles.queries == _GROUPS * _ROWS)
    queries = allocate_ring(query, _GROUPS, 1)  # Each group has its own slot.
    keys = allocate_ring(key, tiles.stages, _GROUPS)
    values = allocate_ring(value, tiles.stages, _GROUPS)
    if tiles.stages_output:
        staging = allocate_tiles(out, _GROUPS)
    else:
        staging = queries.tiles
    rings, outputs = (queries, keys, values), (out, row_max, log2_sum)
    my_turn = allocate_barriers(_GROUPS, 1)
    spare: gl.constexpr = 0 if key.layout.checked_as is None else 8  # An assert needs 32 registers.
    gl.warp_specialize(
        [
            (_compute, (grid, outputs, rings, staging, my_turn, gl.constexpr(0), problem, tiles)),
            (_compute, (grid, outputs, rings, staging, my_turn, gl.constexpr(1), problem, tiles)),
            (_load, (grid, query, key, value, rings, problem, tiles)),
        ],
        [4, 1],  # Warps, then registers for each thread, of all but the first.
        [240 - spare, 24 + 2 * spare],
    )
