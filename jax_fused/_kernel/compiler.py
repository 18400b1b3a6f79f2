"""Compiles a specialization of a kernel for an explicit target."""

import dataclasses
import functools

from jax_fused._kernel import compat
from jax_fused._kernel.entry import entry_for
from jax_fused._kernel.specialization import Array, Specialization
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.targets import Target

_MOST_DIVISIBILITY = 2**30


@functools.lru_cache(maxsize=1024)
def compile_specialization(specialization: Specialization, target: Target) -> Binary:
    """Cached here for the process, and by Triton on disk."""
    entry = entry_for(specialization, target.platform)
    arrays, symbols = specialization.arrays, specialization.arguments.symbols
    types = [*map(_type, arrays), *(x.type for x in symbols), *["constexpr"] * len(entry.constants)]
    signature = dict(zip(entry.function.arg_names, types, strict=True))
    multiples = [1 if x.block else 16 for x in arrays]  # The handler checks each pointer's.
    multiples += [min(x.multiple_of & -x.multiple_of, _MOST_DIVISIBILITY) for x in symbols]
    promises = {(i,): [["tt.divisibility", x]] for i, x in enumerate(multiples) if x > 1}
    warps, stages, maxnreg, own_shared_bytes = specialization.options
    options = {"num_warps": warps, "num_stages": stages}
    if maxnreg and target.platform == "cuda":
        options["maxnreg"] = maxnreg
    if specialization.checks_bounds:
        # Rounding to TF32 may wrap. One stage, for the reason in `addressing.loop_stages`.
        options |= {"debug": True, "sanitize_overflow": False, "num_stages": 1}
    binary = compat.compile_kernel(
        entry.function, signature, entry.constants, promises, target, options
    )
    if binary.scratch_bytes:
        raise NotImplementedError(f"{binary.name} got scratch. Turn off Triton's instrumentation.")
    return dataclasses.replace(binary, shared_bytes=binary.shared_bytes + own_shared_bytes)


def _type(array: Array) -> str:
    if array.block is None:
        return f"*{array.element_type}"
    layout = compat.descriptor_layout(array.element_type, array.block)
    return f"tensordesc<{array.element_type}[{','.join(map(str, array.block))}],{layout!r}>"
