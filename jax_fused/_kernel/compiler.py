"""Turns a kernel call into a binary for an explicit target, and a plan to launch it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jax_fused._kernel import compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.entry import entry_for
from jax_fused._runtime.plan import Parameter, Plan, Pointer, Scalar, Stamp, TensorMap
from jax_fused._runtime.targets import Target

_TENSOR_MAP_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}  # CUtensorMapDataType


def plan_launch(call: KernelCall, target: Target, *, prefilled: tuple[Buffer, ...] = ()) -> Plan:
    """The operands end with one buffer for each `prefilled` output, aliased to it."""
    binary = compile_call(call, target)
    buffers = call.inputs + prefilled + call.results
    index_of = {buffer.name: index for index, buffer in enumerate(buffers)}
    parameters = _parameters(entry_for(call, target.platform).buffers, index_of, binary)
    sizes = [buffer.nbytes for buffer in buffers]
    plan = bare_plan(binary, target, (call.grid.total, 1, 1), sizes, list(parameters))
    return dataclasses.replace(plan, programs_per_sm=int(call.persistent))


def bare_plan(
    binary: compat.Binary,
    target: Target,
    grid: Sequence[int],
    buffer_bytes: Sequence[int],
    parameters: Sequence[Parameter],
) -> Plan:
    """One program for each point of `grid`. Any scratch is the last buffer."""
    scratch = Pointer(len(buffer_bytes) - 1) if binary.scratch_bytes else Scalar(0)
    return Plan(
        stamp=Stamp(
            target.platform,
            target.architecture,
            binary.toolchain,
            binary.warp_size,
            binary.shared_bytes,
        ),
        kernel_name=binary.name,
        image=binary.image,
        programs=grid[0],
        programs_per_sm=0,
        threads=binary.warps * binary.warp_size,
        buffer_bytes=tuple(buffer_bytes),
        parameters=(*parameters, scratch, Scalar(0)),  # Triton appends the profiler's too.
        programs_yz=(grid[1], grid[2]),
        cluster=binary.cluster,
        is_cooperative=binary.is_cooperative,
        uses_pdl=binary.uses_pdl,
    )


def check_shared_memory(binary: compat.Binary, target: Target, advice: str) -> None:
    if binary.shared_bytes > target.shared_memory:
        raise ValueError(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory, but "
            f"{target.architecture} has {target.shared_memory}. {advice}"
        )


@functools.lru_cache(maxsize=1024)
def compile_call(call: KernelCall, target: Target) -> compat.Binary:
    """Cached here for the process, and by Triton on disk."""
    entry = entry_for(call, target.platform)
    signature = {buffer.name: _type(buffer) for buffer in entry.buffers}
    signature |= dict.fromkeys(entry.constants, "constexpr")
    aligned = [i for i, buffer in enumerate(entry.buffers) if buffer.box is None]
    promises = {(i,): [["tt.divisibility", 16]] for i in aligned}  # The handler checks it.
    options = {"num_warps": call.config.num_warps, "num_stages": call.config.num_stages}
    if call.config.maxnreg and target.platform == "cuda":
        options["maxnreg"] = call.config.maxnreg
    if any(buffer.layout.checked_as for buffer in entry.buffers):
        # Rounding to TF32 may wrap. One stage, for the reason in `addressing.loop_stages`.
        options |= {"debug": True, "sanitize_overflow": False, "num_stages": 1}
    binary = compat.compile_kernel(
        entry.function, signature, entry.constants, promises, target, options
    )
    shapes = ", ".join(f"{buffer.name} {buffer.layout.shape}" for buffer in call.inputs)
    check_shared_memory(binary, target, f'Use implementation="xla" for {shapes}.')
    if binary.scratch_bytes:
        raise NotImplementedError(f"{binary.name} got scratch. Turn off Triton's instrumentation.")
    return binary


def _type(buffer: Buffer) -> str:
    if buffer.box is None:
        return f"*{buffer.element_type}"
    layout = compat.descriptor_layout(buffer.element_type, buffer.block)
    return f"tensordesc<{buffer.element_type}[{','.join(map(str, buffer.block))}],{layout!r}>"


def _parameters(
    buffers: tuple[Buffer, ...], index_of: dict[str, int], binary: compat.Binary
) -> Iterator[Parameter]:
    descriptors = iter(binary.descriptors)
    for buffer in buffers:
        if buffer.box is None:
            yield Pointer(index_of[buffer.name])
            continue
        sizes, strides = descriptor_axes(buffer)
        swizzle, box = next(descriptors)
        yield TensorMap(
            buffer=index_of[buffer.name],
            element_type=_TENSOR_MAP_TYPES[buffer.dtype.name],
            swizzle=swizzle,
            sizes=sizes[::-1],
            byte_strides=tuple(stride * buffer.dtype.itemsize for stride in strides[::-1]),
            box=box[::-1],
        )
        yield from map(Scalar, sizes + strides)


def descriptor_axes(buffer: Buffer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides in the order: vmap element, the other axes, rows, columns."""
    assert buffer.box is not None
    axes = list(zip(buffer.layout.shape, buffer.layout.strides, strict=True))
    axes.insert(-1, axes.pop(buffer.box.row_axis))
    sizes, strides = zip((buffer.copies, math.prod(buffer.layout.shape)), *axes, strict=True)
    return sizes, strides
