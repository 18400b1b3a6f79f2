"""The selective scan's kernels, and their heuristics. A problem is x's shape and the state size.

One warp holds a whole tile where it can, since sums across warps are slow. A call splits time to
fill the GPU, and takes narrower tiles if it is still too small.
"""

import dataclasses

from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, sweep
from jax_fused._ops.scan.common.time_slices import slice_length
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target

# The forward pass saves the state before each chunk of this many steps. It fixes the shape of a
# result, so it cannot depend on the target.
CHUNK = 16

_KERNELS = "jax_fused._ops.scan.selective.kernels"
_SCHEDULERS_PER_SM = 4
_RESIDENT_WARPS_PER_SM = 8  # As many as its registers hold.
_SHORTEST_SLICE = 128
_STATE_PER_THREAD = 16


@dataclasses.dataclass(frozen=True)
class ScanConfig(Config):
    slice_len: int  # The steps that one program takes.
    block_t: int  # Steps that are loaded at once.
    block_d: int  # Channels.
    block_n: int  # Entries of each channel's state.
    state_loop_stages: int = 1  # Backward, where only the loop over n may be pipelined.

    def __post_init__(self) -> None:
        if self.slice_len % CHUNK or CHUNK % self.block_t:
            raise ValueError(f"{CHUNK} must divide slice_len, and block_t divide it, in {self}.")


def _forward(backend: Backend, x_shape: tuple[int, ...], state_size: int) -> ScanConfig:
    block_n, target = next_power_of_2(state_size), backend.target
    per_warp = _STATE_PER_THREAD * target.warp_size
    widest = max(min(target.warp_size, per_warp // block_n), 4)
    warps = max(widest * block_n // per_warp, 1)
    slice_len, block_d = _split(target, x_shape, widest, warps, repeated=0.85)
    block_d = max(block_d, 4)
    block_t = 8 if block_d * block_n >= per_warp else CHUNK
    warps = max(block_d * block_n // per_warp, 1)
    return ScanConfig(slice_len, block_t, block_d, block_n, num_warps=warps, num_stages=4)


def _backward(backend: Backend, x_shape: tuple[int, ...], state_size: int) -> ScanConfig:
    """Each thread takes one channel and one entry of n at a time."""
    threads = backend.target.warp_size
    slice_len, block_d = _split(backend.target, x_shape, threads, warps=1, repeated=0.25)
    block_d = max(block_d, 8)
    return ScanConfig(
        slice_len, CHUNK, block_d, threads // block_d, state_loop_stages=4, num_warps=1
    )


def _split(
    target: Target, x_shape: tuple[int, ...], widest: int, warps: int, repeated: float
) -> tuple[int, int]:
    """The length of a time slice, and a `block_d` that gives each warp scheduler a program."""
    batch, length, groups, channels = x_shape
    slice_len = slice_length(
        length,
        batch * groups * cdiv(channels, widest),
        filling=_RESIDENT_WARPS_PER_SM * target.sms // warps,
        repeated=repeated,
        chunk=CHUNK,
        shortest=_SHORTEST_SLICE,
    )
    in_all = batch * cdiv(length, slice_len) * groups * channels
    each = cdiv(in_all, _SCHEDULERS_PER_SM * target.even_sms)
    return slice_len, min(next_power_of_2(each), next_power_of_2(channels), widest)


_SLICES = sweep(slice_len=(256, 1024, 4096))
FORWARD = Kernel(
    f"{_KERNELS}.forward:selective_scan_forward",
    _forward,
    candidates=[*sweep(block_t=(4, 8, 16), block_d=(16, 32), num_stages=(2, 4)), *_SLICES],
    only_kept=["checkpoints", "ungated"],
)
SUMMARY = Kernel(f"{_KERNELS}.summary:selective_scan_summary", _forward)
BACKWARD = Kernel(
    f"{_KERNELS}.backward:selective_scan_backward",
    _backward,
    candidates=[
        *sweep(block_d=(16,), block_n=(2,), state_loop_stages=(3, 4)),
        *sweep(block_d=(32,), block_n=(1,), state_loop_stages=(2, 3, 5)),
        *sweep(block_d=(64,), block_n=(1,), num_warps=(2,), state_loop_stages=(2, 3)),
        *_SLICES,
    ],
)
