"""The device functions of `epilogues.BiasActivation`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record
from jax_fused._device.numerics import sigmoid, tanh


class GainAndBias(NamedTuple):
    """Each is a `View` of [N], or None."""

    gain: Any
    bias: Any


@triton.jit
def _sigmoid(x: tl.tensor, approximate: tl.constexpr) -> tl.tensor:
    if approximate:
        return 0.5 + 0.5 * tanh(0.5 * x, True)
    else:
        return sigmoid(x)


@triton.jit
def load_gain_and_bias(
    epilogue_args: GainAndBias, rows: tl.tensor, columns: tl.tensor, work: tl.tensor
) -> tl.tuple:
    gain, bias = 1.0, 0.0
    if epilogue_args.gain is not None:
        gain = load(epilogue_args.gain, (columns,), work).to(tl.float32)[None, :]
    if epilogue_args.bias is not None:
        bias = load(epilogue_args.bias, (columns,), work).to(tl.float32)[None, :]
    return gain, bias


@triton.jit
def apply_bias_activation(
    acc: tl.tensor, epilogue_args: GainAndBias, loaded: tl.tuple, epilogue: Record
) -> tl.tensor:
    if epilogue_args.gain is not None:
        acc *= loaded[0]
    if epilogue_args.bias is not None:
        acc += loaded[1]
    if epilogue.activation == "relu":
        acc = tl.where(acc < 0, 0.0, acc)  # A maximum would lose NaN.
    elif epilogue.activation == "silu":
        acc *= _sigmoid(acc, epilogue.approximate)
    elif epilogue.activation == "gelu":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
        argument = acc * (1.5957691216057308 + 0.07135481627260025 * acc * acc)
        acc *= _sigmoid(argument, epilogue.approximate)
    return acc
