"""Configs that make small problems take the paths of large ones."""

import contextlib

from jax_fused._ops.attention import configs as attention
from jax_fused._ops.scan.delta import configs as delta
from jax_fused._ops.scan.delta import configs_sm90 as delta_sm90
from jax_fused._ops.scan.selective import configs as selective
from jax_fused._ops.scan.ssd import configs as ssd


@contextlib.contextmanager
def small_attention_tiles():
    """Short sequences then have full, partial and hidden blocks."""
    tiles = {"block_q": 16, "block_kv": 32}
    with (
        attention.FORWARD.override(**tiles),
        attention.BACKWARD_QUERY.override(**tiles),
        attention.BACKWARD_KEY_VALUE.override(**tiles),
        attention.BACKWARD_BIAS.override(**tiles),
    ):
        yield


@contextlib.contextmanager
def short_time_slices():
    """Of 32 steps in Mamba, and one chunk in the others: 64 steps in 16 bits, and 32 in float32."""
    with (
        selective.FORWARD.override(slice_len=32),
        selective.BACKWARD.override(slice_len=32),
        ssd.SCAN.override(slice_chunks=1),
        delta.SCAN.override(slice_chunks=1),
        delta_sm90.SCAN.override(slice_chunks=1),
    ):
        yield


def one_cta_for_each_head():
    """As where the heads fill a Hopper GPU. Values above 64 then take the fused delta kernel."""
    return delta_sm90.SCAN.override(block_v=128, num_warps=8, slice_chunks=2**20)
