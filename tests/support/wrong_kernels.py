"""Kernels with planted faults, each in the place of one of the package's."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import MaskInfo
from jax_fused._ops.attention.kernels.scores import ScoreArgs
from jax_fused._ops.scan.conv.kernels.forward import causal_conv1d_forward


@triton.jit
def convolution_that_drops_a_token(
    grid: Record,
    x: View,
    weight: View,
    bias: View,
    initial_state: View,
    earlier: View,
    y: View,
    final_state: View,
    has_silu: tl.constexpr,
    config: Record,
):
    causal_conv1d_forward(
        grid, x, weight, bias, initial_state, earlier, y, final_state, has_silu, config
    )
    tl.debug_barrier()
    batch, channels = coordinates(grid, tl.program_id(0))[0], tl.arange(0, config.block_d)
    store(y, (batch, 1, channels), tl.zeros([config.block_d], tl.float32))


@triton.jit
def query_gradient_that_is_never_stored(
    grid: Record,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    ds_log2_scales: View,
    d_query: View,
    unit: tl.tensor,
    problem: Record,
    config: Record,
):
    pass
