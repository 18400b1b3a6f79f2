"""Takes a state in registers through a solved chunk, as ../portable/scan.py does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.sm90.wgmma import accumulator_layout, as_operand
from jax_fused._ops.scan.common.kernels.sm90 import TILE, field
from jax_fused._ops.scan.common.kernels.tokens import decayed
from jax_fused._ops.scan.delta.kernels.formulas import LARGEST, Gains


@gluon.jit
def _gains(box: gl.shared_memory_descriptor, layout: gl.constexpr) -> Gains:
    query, key = field(box, 0, 1, layout), field(box, 1, 1, layout)
    return Gains(query, key, field(box, 2, 1, layout))


@gluon.jit
def advance(
    state: gl.tensor,
    narrow: gl.tensor,
    tiles: gl.tuple,
    gain_box: gl.shared_memory_descriptor,
    kept: gl.tensor,
    keeps: gl.tensor,
    is_mixed: gl.tensor,
    reverse: gl.constexpr,
) -> gl.tuple:
    """Returns the state after a chunk, its y, and its errors. `narrow` is the state, rounded.

    Padding is zeros in every tile. Unless it `keeps` the state, the product drops that, and with
    it another document's NaN. `is_mixed` is None without documents.
    """
    is_packed: gl.constexpr = is_mixed is not None
    layout: gl.constexpr = accumulator_layout(gl.num_warps(), TILE)
    unused = gl.zeros([state.shape[0], TILE], gl.float32, layout)
    value_tile, queries, keys, writers, weights = tiles
    narrow = as_operand(narrow, unused, gl.bfloat16)
    read = (writers if reverse else keys).permute((1, 0))
    first = warpgroup_mma(narrow, read, unused, use_acc=False, is_async=True)
    if not reverse:
        y = warpgroup_mma(narrow, queries.permute((1, 0)), unused, use_acc=False, is_async=True)
    gains = _gains(gain_box, layout)
    values = value_tile.permute((1, 0)).load(layout).to(gl.float32)
    state *= kept
    if reverse:
        y, _ = warpgroup_mma_wait(0, deps=[first, narrow])
        if is_packed and is_mixed:
            y = gl.where(gains.until_end == 0, 0.0, y)
        given = as_operand(values, y, gl.bfloat16)
        gained = as_operand(values * gains.query, state, gl.bfloat16)
        y = warpgroup_mma(given, weights.permute((1, 0)), y, is_async=True)
        state = warpgroup_mma(gained, queries, state, use_acc=keeps, is_async=True)
        y, _ = warpgroup_mma_wait(1, deps=[y, given])
        erased = decayed(y, -gains.key, is_packed).to(gl.bfloat16)
        erased = gl.convert_layout(erased, gained.type.layout)
        state = warpgroup_mma(erased, keys, state, is_async=True)
        state, _, _ = warpgroup_mma_wait(0, deps=[state, gained, erased])
        return state, y.to(gl.bfloat16), y.to(gl.bfloat16)
    else:
        erased, y, _ = warpgroup_mma_wait(0, deps=[first, y, narrow])
        if is_packed and is_mixed:
            erased = gl.where(gl.abs(erased * gains.key) < LARGEST, erased, 0.0)
            y = gl.where(gains.query == 0, 0.0, y)
        errors = (values - erased * gains.key).to(gl.bfloat16)
        for_state = as_operand(errors, state, gl.bfloat16)
        state = warpgroup_mma(for_state, writers, state, use_acc=keeps, is_async=True)
        for_y = as_operand(errors, y, gl.bfloat16)
        y = warpgroup_mma(for_y, weights, y * gains.query, is_async=True)
        state, y, _, _ = warpgroup_mma_wait(0, deps=[state, y, for_state, for_y])
        return state, y.to(gl.bfloat16), errors
