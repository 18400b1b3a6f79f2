"""What a GEMM does to its float32 accumulator before it stores y. An op may supply its own."""

import dataclasses

from jax_fused._gemm.options import Activation
from jax_fused._kernel.arguments import DeviceFunction

_LOAD = DeviceFunction("jax_fused._gemm.kernels.epilogues:load_gain_and_bias")
_APPLY = DeviceFunction("jax_fused._gemm.kernels.epilogues:apply_bias_activation")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue:
    """Two Triton functions, which serve every GEMM kernel. A subclass adds constants for them.

    Attributes:
      load: `(epilogue_args, rows, columns, work)` to a tuple of what it has read for a tile. It is
        apart from `apply` so that a kernel can start its loads early. The named tuple that
        annotates `epilogue_args` names the arrays, each of which is a `View` or None.
      apply: `(acc, epilogue_args, loaded, epilogue)` to the tile of y, in float32.
      approximate: set by a kernel for NVIDIA that stores 16 bits, where `tanh.approx` will do.
    """

    load: DeviceFunction
    apply: DeviceFunction
    approximate: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiasActivation(Epilogue):
    """`activation(gain * acc + bias)`. `reference.epilogue` is the same in plain JAX."""

    activation: Activation | None = None
    load: DeviceFunction = _LOAD
    apply: DeviceFunction = _APPLY
