"""Flags in global memory, by which a CTA tells others that its TMA stores are done.

Flags are zeroed int32. CUDA starts CTAs in no promised order, so roles go by `arrival_order`. A CTA
that sets flags must wait for none, and must arrive before those that do. Then it is running
whenever they are, and no wait can deadlock.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_fused._device.addressing import address
from jax_fused._device.view import View


@gluon.jit
def _execute(assembly: gl.constexpr) -> None:
    gl.inline_asm_elementwise(assembly, "=r", [], gl.int32, False, 1)


@gluon.jit
def arrival_order(flags: View) -> gl.tensor:
    """How many CTAs started before this one. The first vmap element's last flag counts them."""
    order = gl.atomic_add(flags.data + (flags.layout.size - 1), 1, sem="relaxed")
    # The result reaches other warps through shared memory that TMA later writes. Without one
    # fence here, Triton 3.9 puts one before each TMA load in the producer's loop.
    fence_async_shared()
    return order


@gluon.jit
def set_flag(flags: View, index: gl.tensor, work: gl.tensor) -> None:
    # `tma.store_wait` waits only until the shared tile has been read.
    _execute("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
    tl.debug_barrier()
    gl.atomic_xchg(address(flags, (index,), work), 1, sem="release")


@gluon.jit
def wait_flag(flags: View, index: gl.tensor, work: gl.tensor) -> None:
    flag = address(flags, (index,), work)
    while gl.atomic_add(flag, 0, sem="acquire") == 0:
        pass
    _execute("fence.proxy.async.global;")
