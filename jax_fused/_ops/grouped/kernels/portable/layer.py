"""The memory-bound steps of a layer of experts. They read no row that went to no expert."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.grouped.kernels.gating import gated


@triton.jit
def moe_combine(
    grid: Record, parts: View, experts: View, weights: View, out: View, config: Record
) -> None:
    """Adds up a token's `parts`, in the order of its choices. An expert of -1 is none."""
    token, column_tile = coordinates(grid, tl.program_id(0))
    columns = column_tile * config.block_n + tl.arange(0, config.block_n)
    acc = tl.zeros([config.block_n], tl.float32)
    for choice in tl.range(experts.layout.shape[1], loop_unroll_factor=8):
        is_routed = load(experts, (token, choice)) >= 0
        part = load(parts, (token, choice, columns), when=is_routed).to(tl.float32)
        if weights is not None:
            part *= load(weights, (token, choice), when=is_routed).to(tl.float32)
        acc += part
    store(out, (token, columns), acc)


@triton.jit
def moe_gating_backward(
    grid: Record,
    edges: View,
    order: View,
    weights: View,
    total: View,
    d_hidden: View,
    d_total: View,
    weighted_hidden: View,
    d_weights: View,
    gating: tl.constexpr,
    config: Record,
) -> None:
    """`d_hidden` lacks the router's weight, so its product with the activation is `d_weights`.

    That spares saving the experts' outputs, as in SonicMoE (Guo et al., 2025).
    """
    rows = coordinates(grid, tl.program_id(0))[0] * config.block_m + tl.arange(0, config.block_m)
    choices = load(order, (rows,))
    is_routed = rows < load(edges, (edges.layout.shape[0] - 1,))
    weight = load(weights, (choices,), when=is_routed).to(tl.float32)[:, None]
    products = tl.zeros([config.block_m, config.block_n], tl.float32)
    when = is_routed[:, None]
    for start in range(0, d_hidden.layout.shape[1], config.block_n):
        columns = (start + tl.arange(0, config.block_n))[None, :]
        gate = load(total, (choices[:, None], 0, columns), when=when)
        up = load(total, (choices[:, None], 1, columns), when=when)
        cotangent = load(d_hidden, (rows[:, None], columns), when=when).to(tl.float32)
        hidden, by_gate, by_up = gated(gate, up, gating)
        products += cotangent * hidden
        cotangent *= weight
        store(d_total, (rows[:, None], 0, columns), cotangent * by_gate, when=when)
        store(d_total, (rows[:, None], 1, columns), cotangent * by_up, when=when)
        if weighted_hidden is not None:
            store(weighted_hidden, (rows[:, None], columns), hidden * weight, when=when)
    store(d_weights, (choices,), tl.sum(products, 1), when=rows < order.layout.shape[0])
