"""Turns a kernel call into a binary for an explicit target, and a plan to launch it."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from jax_fused._abi.plan import Parameter, Plan, Pointer, Scalar, Stamp, TensorMap
from jax_fused._abi.targets import Target
from jax_fused._triton import compat
from jax_fused._triton.arguments import Box, Buffer, KernelCall, View

_TYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_TENSOR_MAP_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}  # CUtensorMapDataType
_SCRATCH_POINTERS = (Scalar(0), Scalar(0))  # Triton appends two; our kernels use neither.


def plan_launch(call: KernelCall, target: Target, *, prefilled: bool = False) -> Plan:
    """With `prefilled`, the operands end with one buffer for each output, aliased to it."""
    binary = compile_call(call, target)
    if binary.shared_bytes > target.shared_memory:
        shapes = ", ".join(f"{buffer.name} {buffer.layout.shape}" for buffer in call.inputs)
        raise ValueError(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory for {shapes}, but "
            f'{target.architecture} has {target.shared_memory}. Use implementation="xla".'
        )
    buffers = call.buffers + (call.outputs if prefilled else ())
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
        programs=call.grid.total,
        programs_per_processor=int(call.persistent),
        threads=binary.warps * binary.warp_size,
        buffer_bytes=tuple(buffer.nbytes for buffer in buffers),
        parameters=(*_parameters(call, buffers, binary), *_SCRATCH_POINTERS),
    )


@functools.lru_cache(maxsize=1024)
def compile_call(call: KernelCall, target: Target) -> compat.Binary:
    """Cached here for the process, and by Triton on disk."""
    kernel = compat.kernel_named(call.kernel)
    buffers = {buffer.name: buffer for buffer in call.buffers}
    others = call.other_arguments()
    signature: dict[str, Any] = {}
    constants: dict[tuple[int, ...], Any] = {}
    promises: dict[tuple[int, ...], Any] = {}
    for position, name in enumerate(kernel.arg_names):
        if name in others:
            signature[name], constants[position,] = "constexpr", others[name]
            continue
        buffer = buffers[name]
        signature[name], constants[position, 1] = View(_type(buffer), "constexpr"), buffer.layout
        if buffer.box is None:
            promises[position, 0] = [["tt.divisibility", 16]]  # The handler checks it.
    options = {"num_warps": call.warps, "num_stages": call.stages}
    return compat.compile_kernel(kernel, signature, constants, promises, target, options)


def _type(buffer: Buffer) -> str:
    element = _TYPE_NAMES[buffer.dtype.name]
    if buffer.box is None:
        return f"*{element}"
    block = [1] * (len(buffer.layout.shape) - 1) + [buffer.box.rows, buffer.box.columns]
    return compat.descriptor_type(element, block)


def _parameters(
    call: KernelCall, buffers: tuple[Buffer, ...], binary: compat.Binary
) -> Iterator[Parameter]:
    index_of = {buffer.name: index for index, buffer in enumerate(buffers)}
    descriptors = iter(binary.descriptors)
    names = compat.kernel_named(call.kernel).arg_names
    for index in (index_of[name] for name in names if name in index_of):
        buffer = buffers[index]
        if buffer.box is None:
            yield Pointer(index)
            continue
        sizes, strides = _descriptor_axes(buffer, buffer.box)
        swizzle, box = next(descriptors)
        yield TensorMap(
            buffer=index,
            element_type=_TENSOR_MAP_TYPES[buffer.dtype.name],
            swizzle=swizzle,
            sizes=sizes[::-1],
            byte_strides=tuple(stride * buffer.dtype.itemsize for stride in strides[::-1]),
            box=box[::-1],
        )
        yield from map(Scalar, sizes + strides)


def _descriptor_axes(buffer: Buffer, box: Box) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides in the order: vmap element, the other axes, rows, columns."""
    axes = list(zip(buffer.layout.shape, buffer.layout.strides, strict=True))
    axes.insert(-1, axes.pop(box.row_axis))
    sizes, strides = zip((buffer.copies, math.prod(buffer.layout.shape)), *axes, strict=True)
    return sizes, strides
