"""Plans the launch of a binary: its grid, its buffers and the value of each parameter."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax_fused._device.scalars import Symbol
from jax_fused._kernel import binaries
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.specialization import in_entry_order, specialize
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.plan import Parameter, Plan, Pointer, Scalar, Stamp, TensorMap
from jax_fused._runtime.targets import Target

_TENSOR_MAP_TYPES = {"u8": 0, "fp16": 6, "fp32": 7, "bf16": 9}  # CUtensorMapDataType
_SCALAR_TYPES = {"i32": "<i4", "u32": "<u4", "i64": "<i8", "fp32": "<f4"}


def plan_launch(call: KernelCall, target: Target, *, prefilled: tuple[Buffer, ...] = ()) -> Plan:
    """The operands end with one buffer for each `prefilled` output, aliased to it."""
    specialization, values = specialize(call)
    binary = binaries.read_or_compile(specialization, target)
    check_fits(binary, call, target)
    buffers = call.inputs + prefilled + call.results
    index_of = {buffer.name: index for index, buffer in enumerate(buffers)}
    parameters = [
        *_of_arrays(in_entry_order(call), index_of, binary),
        *map(_scalar, specialization.arguments.symbols, values),
    ]
    sizes = [buffer.nbytes for buffer in buffers]
    plan = bare_plan(binary, target, (call.grid.total, 1, 1), sizes, parameters)
    return dataclasses.replace(plan, programs_per_sm=int(call.persistent))


def check_fits(binary: Binary, call: KernelCall, target: Target) -> None:
    shapes = ", ".join(f"{buffer.name} {buffer.layout.shape}" for buffer in call.inputs)
    check_shared_memory(binary, target, f'Use implementation="xla" for {shapes}.')


def bare_plan(
    binary: Binary,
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


def check_shared_memory(binary: Binary, target: Target, advice: str) -> None:
    if binary.shared_bytes > target.shared_memory:
        raise ValueError(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory, but "
            f"{target.architecture} has {target.shared_memory}. {advice}"
        )


def _of_arrays(
    buffers: Sequence[Buffer], index_of: dict[str, int], binary: Binary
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
            element_type=_TENSOR_MAP_TYPES[buffer.element_type],
            swizzle=swizzle,
            sizes=sizes[::-1],
            byte_strides=tuple(stride * buffer.dtype.itemsize for stride in strides[::-1]),
            box=box[::-1],
        )
        yield from map(Scalar, sizes + strides)


def _scalar(symbol: Symbol, value: float) -> Scalar:
    with np.errstate(over="ignore"):  # A float past float32's range is infinite, as in JAX.
        bits = np.array(value + 0, _SCALAR_TYPES[symbol.type]).tobytes()
    return Scalar(int.from_bytes(bits, "little"))


def descriptor_axes(buffer: Buffer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides in the order: vmap element, the other axes, rows, columns."""
    assert buffer.box is not None
    axes = list(zip(map(int, buffer.layout.shape), map(int, buffer.layout.strides), strict=True))
    axes.insert(-1, axes.pop(buffer.box.row_axis))
    if buffer.box.windowed:
        (rows, stride), window = axes[-2], buffer.box.rows
        axes[-2:-1] = (rows - window + 1, stride), (window, stride)
    sizes, strides = zip((buffer.copies, math.prod(buffer.layout.shape)), *axes, strict=True)
    return sizes, strides
