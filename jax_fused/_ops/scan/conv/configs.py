"""The convolution's kernels, and their heuristics. A problem is x's shape."""

import dataclasses
import functools

from jax_fused._kernel.arguments import next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, sweep
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.scan.conv.kernels"
_SLICE_LEN = 128


@dataclasses.dataclass(frozen=True)
class ConvConfig(Config):
    block_t: int
    block_d: int
    slice_len: int = _SLICE_LEN  # The steps over which one program sums the weights' gradients.

    def __post_init__(self) -> None:
        if self.slice_len % self.block_t:
            raise ValueError(f"slice_len must be a multiple of block_t, but is not in {self}.")


def _tile(entries: int, backend: Backend, shape: tuple[int, ...]) -> ConvConfig:
    block_d = min(next_power_of_2(shape[2]), 256)
    return ConvConfig(min(entries // block_d, next_power_of_2(shape[1]), _SLICE_LEN), block_d)


_ELEMENTWISE = sweep(block_t=(8, 32), num_warps=(2, 4))
FORWARD = Kernel(
    f"{_KERNELS}.forward:causal_conv1d_forward",
    functools.partial(_tile, 4096),
    candidates=_ELEMENTWISE,
)
BACKWARD_INPUTS = Kernel(
    f"{_KERNELS}.backward_inputs:causal_conv1d_backward_inputs",
    functools.partial(_tile, 4096),
    candidates=_ELEMENTWISE,
)
BACKWARD_WEIGHTS = Kernel(
    f"{_KERNELS}.backward_weights:causal_conv1d_backward_weights",
    functools.partial(_tile, 512),  # Each entry keeps a sum for each row of the weight.
    candidates=sweep(block_t=(1, 2, 4), slice_len=(64, 256)),
)
STEP = Kernel(
    f"{_KERNELS}.step:causal_conv1d_step",
    lambda _, shape: ConvConfig(1, min(next_power_of_2(shape[1]), 1024)),
    in_place={"new_state": "state"},
    only_kept=["new_state"],
)
