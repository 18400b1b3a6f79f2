"""The gated activations, and their gradients. `reference.gated` is the same in plain JAX."""

import triton
import triton.language as tl

from jax_fused._device.numerics import sigmoid
from jax_fused._ops.grouped.options import GPT_OSS_LIMIT, GPT_OSS_SLOPE

_LIMIT, _SLOPE = tl.constexpr(GPT_OSS_LIMIT), tl.constexpr(GPT_OSS_SLOPE)
# GELU's (1 + tanh(u)) / 2 is sigmoid(2 u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, gating: tl.constexpr) -> tl.tuple:
    """The activation in float32, and its slopes by `gate` and by `up`.

    Each is `gate * sigmoid(f(gate)) * up`, for some f. The compiler drops slopes that go unused.
    """
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    argument, growth = gate, 1.0
    if gating == "gelu":
        argument = gate * (gate * gate * _CUBIC + _LINEAR)
        growth = 3 * gate * gate * _CUBIC + _LINEAR
    elif gating == "gpt_oss":
        is_capped, is_clipped = gate > _LIMIT, tl.abs(up) > _LIMIT  # A minimum would lose NaN.
        gate = tl.where(is_capped, _LIMIT, gate)
        up = tl.where(is_clipped, tl.where(up < 0, -_LIMIT, _LIMIT), up) + 1
        argument, growth = gate * _SLOPE, _SLOPE
    share = sigmoid(argument)
    variance = share * (1 - share)  # Where it is 0, the growth may have overflowed.
    by_gate = up * (share + tl.where(variance == 0, 0.0, gate * growth * variance))
    by_up = gate * share
    hidden = by_up * up
    if gating == "gpt_oss":
        by_gate, by_up = tl.where(is_capped, 0.0, by_gate), tl.where(is_clipped, 0.0, by_up)
    return hidden, by_gate, by_up
