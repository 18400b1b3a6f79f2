"""Flags in global memory, by which a CTA tells others that its TMA stores are done.

Flags are zeroed int32. CUDA starts CTAs in no promised order, so `take_role` gives the setting of
flags to the first CTAs to start, which must wait for none. They are then running whenever another
CTA waits, and no wait can deadlock.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.addressing import address
from jax_fused._device.view import View


@gluon.jit
def _execute(assembly: gl.constexpr) -> None:
    gl.inline_asm_elementwise(assembly, "=r", [], gl.int32, False, 1)


@gluon.jit
def take_role(flags: View, first: gl.tensor, setters: gl.tensor) -> gl.tensor:
    """This CTA's index, in a permutation where the earliest to start have those below `setters`.

    It uses 1 + `setters` flags of the first vmap element, from `first` on. A later CTA keeps its
    program id unless a setter took it. Numbering all CTAs by arrival would move tiles to other SMs
    than the launch order does, which makes some GEMMs 1.6 times slower.
    """
    count, program_ids = flags.data + first, flags.data + first + 1
    role, order = gl.program_id(0), gl.atomic_add(count, 1, sem="relaxed")
    if order < setters:
        gl.atomic_xchg(program_ids + order, role + 1, sem="relaxed")
        role = order
    while order >= setters and role < setters:
        # Inherit the id of the setter that took this one. It is running, so it will publish it.
        taker = gl.atomic_add(program_ids + role, 0, sem="relaxed")
        role = gl.where(taker > 0, taker - 1, role)
    return role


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
