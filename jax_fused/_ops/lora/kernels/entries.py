"""What every kernel does to single entries of a tile: dropout, and the epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import shared_with_jax
from jax_fused._device.numerics import sigmoid, tanh
from jax_fused._op import dropout

_random_bits = shared_with_jax(dropout.random_bits)


class Noise(NamedTuple):
    """Both are `View`s, or both are None."""

    token_noise: Any
    input_noise: Any


class Epilogue(NamedTuple):
    """Each is a `View` or None."""

    gain: Any
    bias: Any


@triton.jit
def dropped(
    tile: tl.tensor,
    noise: Noise,
    tokens: tl.tensor,
    inputs: tl.tensor,
    work: tl.tensor,
    problem: tl.constexpr,
) -> tl.tensor:
    """Of `tokens` and `inputs`, one is a column and one a row."""
    words = load(noise.token_noise, (tokens,), work), load(noise.input_noise, (inputs,), work)
    is_kept = _random_bits(words[0], words[1]) >= problem.dropout_threshold
    return tl.where(is_kept, tile, 0.0).to(tile.dtype)


@triton.jit
def _opening(x: tl.tensor, is_rough: tl.constexpr) -> tl.tensor:
    if is_rough:
        return 0.5 + 0.5 * tanh(0.5 * x, True)
    else:
        return sigmoid(x)


@triton.jit
def load_epilogue(epilogue: Epilogue, columns: tl.tensor, work: tl.tensor) -> tl.tuple:
    gain, bias = 1.0, 0.0
    if epilogue.gain is not None:
        gain = load(epilogue.gain, (columns,), work).to(tl.float32)[None, :]
    if epilogue.bias is not None:
        bias = load(epilogue.bias, (columns,), work).to(tl.float32)[None, :]
    return gain, bias


@triton.jit
def finished(
    total: tl.tensor, epilogue: Epilogue, loaded: tl.tuple, problem: tl.constexpr
) -> tl.tensor:
    if epilogue.gain is not None:
        total *= loaded[0]
    if epilogue.bias is not None:
        total += loaded[1]
    if problem.activation == "relu":
        total = tl.where(total < 0, 0.0, total)  # A maximum would lose NaN.
    elif problem.activation == "silu":
        total *= _opening(total, problem.has_rough_tanh)
    elif problem.activation == "gelu":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
        argument = total * (1.5957691216057308 + 0.07135481627260025 * total * total)
        total *= _opening(argument, problem.has_rough_tanh)
    return total
