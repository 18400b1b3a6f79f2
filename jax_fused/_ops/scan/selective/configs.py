"""The selective scan's kernels, and their heuristics. A problem is x's shape and the state size.

One warp holds a whole tile where it can, since sums across warps are slow. A call splits time to
fill the GPU. Narrower tiles would do that too, but each width is another binary.
"""

import dataclasses
import functools

from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, sweep
from jax_fused._kernel.layouts import Multiples
from jax_fused._ops.scan.common.time_slices import slice_length
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target

# The forward pass saves the state before each chunk of this many steps. It fixes the shape of a
# result, so it cannot depend on the target.
CHUNK = 16

_KERNELS = "jax_fused._ops.scan.selective.kernels"
_RESIDENT_WARPS_PER_SM = 8  # As many as its registers hold.
_SHORTEST_SLICE = 32
_STATE_PER_THREAD = 16
_MAXNREG = 255  # With fewer, ptxas would spill or make one load wait for another.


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
    block_d = max(min(target.warp_size, per_warp // block_n, next_power_of_2(x_shape[-1])), 4)
    block_t = 8 if block_d * block_n >= per_warp else CHUNK
    warps = max(block_d * block_n // per_warp, 1)
    slice_len = _slice_length(target, x_shape, block_d, warps, repeated=0.85)
    return ScanConfig(
        slice_len, block_t, block_d, block_n, num_warps=warps, num_stages=4, maxnreg=_MAXNREG
    )


def _backward(backend: Backend, x_shape: tuple[int, ...], state_size: int) -> ScanConfig:
    """Each thread takes one channel and one entry of n at a time."""
    threads = backend.target.warp_size
    block_d = min(threads, next_power_of_2(x_shape[-1], at_least=8))
    slice_len = _slice_length(backend.target, x_shape, block_d, warps=1, repeated=0.25)
    return ScanConfig(
        slice_len, CHUNK, block_d, threads // block_d, state_loop_stages=4, num_warps=1
    )


def _slice_length(
    target: Target, x_shape: tuple[int, ...], block_d: int, warps: int, repeated: float
) -> int:
    batch, length, groups, channels = x_shape
    return slice_length(
        length,
        batch * groups * cdiv(channels, block_d),
        filling=_RESIDENT_WARPS_PER_SM * target.sms // warps,
        repeated=repeated,
        chunk=CHUNK,
        shortest=_SHORTEST_SLICE,
    )


def _whole_chunks(*_: object) -> Multiples:
    """Masks cost the forward kernel 4%, and the backward one 15%."""
    return {"slice_len": [CHUNK], "t": [CHUNK], "w": [CHUNK]}


# b is the batch, t time, c its chunks and s its slices.
_scan_kernel = functools.partial(
    Kernel,
    axes={
        "bt": "x dt B C z marks y ungated d_y d_x d_dt d_z",
        "bc": "checkpoints BC",
        ".bc": "d_BC",
        "bs": "entering d_entering d_state sums slice_decays",
        "b": "final_state",
        "*": "d_A d_D d_dt_bias",
        "**": "grid",
    },
    multiples=lambda *_: {"slice_len": [CHUNK]},
    scalars=["slice_len"],
)
_SLICES = sweep(slice_len=(256, 1024, 4096))
FORWARD = _scan_kernel(
    f"{_KERNELS}.forward:selective_scan_forward",
    _forward,
    candidates=[*sweep(block_t=(4, 8, 16), block_d=(16, 32), num_stages=(2, 4)), *_SLICES],
    multiples=_whole_chunks,
    only_kept=["checkpoints", "ungated"],
)
SUMMARY = _scan_kernel(f"{_KERNELS}.summary:selective_scan_summary", _forward)
BACKWARD = _scan_kernel(
    f"{_KERNELS}.backward:selective_scan_backward",
    _backward,
    candidates=[
        *sweep(block_d=(16,), block_n=(2,), state_loop_stages=(3, 4)),
        *sweep(block_d=(32,), block_n=(1,), state_loop_stages=(2, 3, 5)),
        *sweep(block_d=(64,), block_n=(1,), num_warps=(2,), state_loop_stages=(2, 3)),
        *_SLICES,
    ],
    multiples=_whole_chunks,
)
