"""Dropout on a tile of a low-rank update, or of its input."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record, shared_with_jax
from jax_fused._op import dropout

_random_bits = shared_with_jax(dropout.random_bits)


class Noise(NamedTuple):
    """Both are `View`s, or both are None."""

    token_noise: Any
    input_noise: Any


@triton.jit
def apply_dropout(
    tile: tl.tensor,
    noise: Noise,
    tokens: tl.tensor,
    inputs: tl.tensor,
    work: tl.tensor,
    problem: Record,
) -> tl.tensor:
    """Of `tokens` and `inputs`, one is a column and one a row."""
    words = load(noise.token_noise, (tokens,), work), load(noise.input_noise, (inputs,), work)
    is_kept = _random_bits(words[0], words[1]) >= problem.dropout_threshold
    return tl.where(is_kept, tile, 0.0).to(tile.dtype)
