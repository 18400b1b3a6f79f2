"""What kernels compute for each token, apart from the state: its mark, its step and its gate."""

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.numerics import LOG2_E, sigmoid
from jax_fused._device.view import View
from jax_fused._ops.scan.common import documents

PADDING = tl.constexpr(documents.PADDING)
CONTINUES = tl.constexpr(documents.CONTINUES)
RESTARTS = tl.constexpr(documents.RESTARTS)


@triton.jit
def load_or_zero(view: View, indices: tl.tuple) -> tl.tensor:
    if view is None:
        return 0.0
    else:
        return load(view, indices).to(tl.float32)


@triton.jit
def load_marks(marks: View, batch: tl.tensor, time: tl.tuple) -> tl.tensor:
    """`time` is a pair. Without documents they are a constant, and their uses compile away."""
    if marks is None:
        return tl.full(time[1].shape, CONTINUES, tl.int32)
    else:
        return load(marks, (batch, time))


@triton.jit
def without_padding(tile: tl.tensor, mark: tl.tensor) -> tl.tensor:
    return tl.where(mark == PADDING, tl.zeros_like(tile), tile)


@triton.jit
def load_real(view: View, indices: tl.tuple, mark: tl.tensor) -> tl.tensor:
    return without_padding(load(view, indices).to(tl.float32), mark)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def through_silu(gradient: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The gradient of x, from that of `silu(x)`."""
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


@triton.jit
def precise_softplus(x: tl.tensor) -> tl.tensor:
    """Typical steps are near 1e-3, where log(1 + e) would lose half its digits."""
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    # A fit of log1p on [0, 1], with a relative error under 2e-7.
    tail = -0.136717275 + e * (0.0782420039 + e * (-0.0294781085 + e * 0.00521900365))
    tail = -0.499995977 + e * (0.33320114 + e * (-0.248473048 + e * (0.191149443 + e * tail)))
    return tl.maximum(x, 0.0) + e * (1 + e * tail)


@triton.jit
def softplus_slope(y: tl.tensor) -> tl.tensor:
    """From its result, as 1 - exp(-y), so that its argument need not stay in registers."""
    # Near 0 the difference cancels, and the series takes over.
    tail = -1 / 24 + y * (1 / 120 + y * (-1 / 720 + y * (1 / 5040)))
    series = y * (1 + y * (-1 / 2 + y * (1 / 6 + y * tail)))
    return tl.where(y < 0.4, series, 1 - tl.exp2(y * -LOG2_E))


@triton.jit
def decay(exponent: tl.tensor) -> tl.tensor:
    """2 to the `exponent`.

    A slow decay's error compounds, so exp2 gets the argument that CUDA's expf would give it.
    """
    return tl.exp2(exponent + 1.0) * 0.5


@triton.jit
def decayed(value: tl.tensor, factor: tl.tensor, has_documents: tl.constexpr) -> tl.tensor:
    """Their product. A factor of 0, as between documents, also ends an infinity or a NaN."""
    product = value * factor
    return tl.where(factor == 0, 0.0, product) if has_documents else product
